"""What the operators do: kernels, fake kernels and autograd. Importing this registers them."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.autograd import forward_ad

from ..core.operands import result_shape
from ..core.passes import Request
from . import arguments, operators, tensors, torch_internals, unfused
from .arguments import present
from .autograd import record
from .operators import Maybe, as_returned, backward_arguments, forward_arguments, inputs, library
from .torch_internals import entry_point, in_a_mode

# A compiled graph can make a dual tensor that only a slow test reveals. It showed us one while it
# was traced, though, and until then `_repeat` need not look.
_has_met_tangents = False


def _forward_kernel(
    given: Mapping[str, Tensor], options: Any, dtype: torch.dtype, direct: bool = False
) -> Tensor:
    question = options, dtype, direct, "weight" in given, "bias" in given
    call = tensors.recall(question, (*given.values(),))
    if call is None:
        arguments.dtype_name(dtype, "dtype")
        call = tensors.plan_forward(
            question, given, arguments.check_operator_call(given, options), dtype
        )
    return call[0].run(call[1])


def _backward_kernel(given: Mapping[str, Tensor], options: Any, of: str, pair: bool) -> Any:
    question, (divisor, dim, keepdim, form) = (options, of, pair, *given), options
    call = tensors.recall(question, (*given.values(),))
    request = Request(dim, keepdim, divisor, form)
    return as_returned(tensors.run_backward(question, call, given, request, of, pair))


def _forward_fake(given: Mapping[str, Tensor], options: Any, dtype: torch.dtype) -> Tensor:
    x, request = given["x"], arguments.check_operator_call(given, options)
    return x.new_empty(result_shape(x.shape, request.dims, request.keepdim), dtype=dtype)


def _backward_fake(given: Mapping[str, Tensor], options: Any, of: str, pair: bool) -> Any:
    return as_returned([torch.empty_like(given[name]) for name in operators.names(of, pair)])


def needs_unfused(given: Mapping[str, Tensor], direct: bool) -> bool:
    """An autograd.Function inside an operator cannot serve torch.func or a dual tensor."""
    global _has_met_tangents
    for tensor in given.values():
        if not direct and torch_internals.is_transformed(tensor):
            return True
        # The level is named because a compiled graph enters it without telling `forward_ad`.
        if direct or type(tensor) not in tensors.PLAIN:
            tangent = forward_ad.unpack_dual(tensor, level=0).tangent
        else:
            with torch_internals.not_intercepted():
                tangent = forward_ad.unpack_dual(tensor, level=0).tangent
        if tangent is not None:
            _has_met_tangents = True
            return True
    return False


def is_recorded(given: Mapping[str, Tensor]) -> bool:
    return is_grad_enabled() and any(tensor.requires_grad for tensor in given.values())


def savable(args: Sequence[Any]) -> Sequence[Any]:
    """With a copy of each inference tensor. As in `F.gelu`, such an x has no gradient."""
    return [
        (one.detach() if at == 0 else one).clone() if _is_inference(one) else one
        for at, one in enumerate(args)
    ]


def _is_inference(argument: Any) -> bool:
    return type(argument) in tensors.PLAIN and argument.is_inference()


def check_memory(given: Mapping[str, Tensor]) -> None:
    for argument, tensor in given.items():
        if tensors.has_bytes(tensor):
            tensors.check_memory(tensor, argument)


def below_autograd(operator: Any, keys: Any, args: Sequence[Any]) -> Any:
    return operator.redispatch(keys.remove(keys.highestPriorityTypeId()), *args)


def _forward_autograd(operator: Any, keys: Any, args: Sequence[Any]) -> Any:
    given, options, dtype = forward_arguments(*args)
    # A second trip through the dispatcher would cost a compiled graph more than the launch.
    direct = tensors.can_launch_directly(given.values())

    def compute(_: None) -> Any:
        if direct:
            return _forward_kernel(given, options, dtype, direct)
        return below_autograd(operator, keys, args)

    if needs_unfused(given, direct):
        check_memory(given)
        return unfused.forward(*inputs(given), arguments.check_operator_call(given, options), dtype)
    if is_recorded(given):
        request = arguments.check_operator_call(given, options)
        return record(*savable(inputs(given)), (request, compute, None))
    return compute(None)


def _backward_autograd(operator: Any, keys: Any, args: Sequence[Any]) -> Any:
    (given, options, of), pair = backward_arguments(*args), operators.is_pair(operator)
    direct = tensors.can_launch_directly(given.values())
    if is_recorded(given) or needs_unfused(given, direct):
        request = arguments.check_backward_call(given, options, of)
        check_memory(given)
        gradient = functools.partial(unfused.backward, given["incoming"], *inputs(given), request)
        return as_returned([gradient(name) for name in operators.names(of, pair)])
    if direct:
        return _backward_kernel(given, options, of, pair)
    return below_autograd(operator, keys, args)


def _repeat(
    x: Tensor,
    divisor: Any,
    dim: Sequence[int],
    keepdim: bool,
    form: str,
    dtype: torch.dtype,
    weight: Maybe = None,
    bias: Maybe = None,
) -> Maybe:
    """The result of a forward operator, if `_forward_autograd` launched just such a call directly.

    This spares a compiled graph the dispatcher, which costs several times the launch.
    """
    if type(x) not in tensors.PLAIN or _has_met_tangents or in_a_mode():
        return None
    question = (
        (divisor, tuple(dim), keepdim, form),
        dtype,
        True,
        weight is not None,
        bias is not None,
    )
    given = (x,) if weight is None and bias is None else (*present(x, None, weight, bias).values(),)
    call = tensors.recall(question, given)
    if call is None or (call[0].requires_grad and is_grad_enabled()):
        return None
    return call[0].run(call[1])


def register(operator: Any, parse: Any, kernel: Any, fake: Any, autograd: Any, *more: Any) -> None:
    if not operators.FIRST_IMPORT:
        return
    for device in ("CPU", "CUDA"):
        library.impl(operator, entry_point(lambda *args: kernel(*parse(*args), *more)), device)
    with_keys = entry_point(lambda keys, *args: autograd(operator, keys, args))
    library.impl(operator, with_keys, "Autograd", with_keyset=True)
    torch.library.register_fake(operator, lambda *args: fake(*parse(*args), *more), lib=library)


for _operator in operators.FORWARD:
    register(_operator, forward_arguments, _forward_kernel, _forward_fake, _forward_autograd)
    if operators.FIRST_IMPORT:
        torch_internals.try_before_dispatch(_operator, _repeat)
for _operator in operators.BACKWARD:
    _functions = backward_arguments, _backward_kernel, _backward_fake, _backward_autograd
    register(_operator, *_functions, operators.is_pair(_operator))
