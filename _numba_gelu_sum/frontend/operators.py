"""The operators that PyTorch sees: schemas, kernels, fake kernels and autograd.

Exported programs name these operators, so their schemas must not change. `divisor` is 1 for a
sum and None for a mean; a shard of a mean is given the count of the whole. Each weighted operator
appends to the arguments of the plain one, so one function serves both.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from ..core.jobs import OUT
from ..core.operands import result_shape
from ..core.passes import Request
from . import arguments, tensors, torch_internals, unfused
from .arguments import present
from .torch_internals import entry_point, intercepted_in_python

Maybe = Tensor | None
_OPTIONS = "SymInt? divisor, int[] dim, bool keepdim, str approximate"
_FORWARD = f"Tensor x, {_OPTIONS}, ScalarType dtype"
_BACKWARD = f"Tensor incoming, Tensor x, {_OPTIONS}"
_WEIGHTED = "Tensor? weight, Tensor? bias"
library = torch.library.Library("numba_gelu_sum", "DEF")


def _define(name: str, parameters: str, results: str = "Tensor") -> Any:
    library.define(f"{name}({parameters}) -> {results}", tags=(torch.Tag.pt2_compliant_tag,))
    return getattr(torch.ops.numba_gelu_sum, name).default


gelu_reduce = _define("gelu_reduce", _FORWARD)
gelu_reduce_backward = _define("gelu_reduce_backward", _BACKWARD)
gelu_reduce_weighted = _define("gelu_reduce_weighted", f"{_FORWARD}, {_WEIGHTED}")
# These give the gradient `of` "x", "weight" or "bias". The pair adds x's, for one read of x.
_OF = f"{_BACKWARD}, {_WEIGHTED}, str of"
gelu_reduce_weighted_backward = _define("gelu_reduce_weighted_backward", _OF)
gelu_reduce_weighted_backward_pair = _define(
    "gelu_reduce_weighted_backward_pair", _OF, "(Tensor, Tensor)"
)


def forward(x: Tensor, weight: Maybe, bias: Maybe, request: Request, dtype: torch.dtype) -> Tensor:
    if weight is None and bias is None:
        return gelu_reduce(x, *_options(request), dtype)
    return gelu_reduce_weighted(x, *_options(request), dtype, weight, bias)


def backward(
    incoming: Tensor, x: Tensor, weight: Maybe, bias: Maybe, request: Request, of: str, pair: bool
) -> Sequence[Tensor]:
    """The gradient `of` one input and, for a `pair`, then x's."""
    if weight is None and bias is None:
        return [gelu_reduce_backward(incoming, x, *_options(request))]
    args = incoming, x, *_options(request), weight, bias
    if pair and not hasattr(x, "device_mesh"):  # DTensor has no rules for that operator
        return gelu_reduce_weighted_backward_pair(*args, of)
    return [gelu_reduce_weighted_backward(*args, name) for name in _names(of, pair)]


def _names(of: str, pair: bool) -> tuple[str, ...]:
    return (of, "x") if pair else (of,)


class GeluReduce(torch.autograd.Function):
    """Records a forward pass by any route: `job` is (request, function, its argument)."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Maybe,
        bias: Maybe,
        job: tuple[Request, Callable[..., Any], Any],
    ) -> Any:
        ctx.save_for_backward(x, weight, bias)
        ctx.request, compute, argument = job
        return compute(argument)

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Maybe, Maybe, Maybe, None]:
        route = backward if is_dynamo_compiling() or is_grad_enabled() else _eager_backward
        (x, weight, bias), (for_x, for_weight, for_bias, _) = (
            ctx.saved_tensors,
            ctx.needs_input_grad,
        )
        given = incoming, x, weight, bias, ctx.request
        gradients: dict[str, Tensor] = {}
        # x's gradient goes with the bias's if it can, since they have the same terms.
        for of, needed in (("bias", for_bias), ("weight", for_weight), ("x", for_x)):
            if needed and of not in gradients:
                pair = for_x and of != "x" and "x" not in gradients
                gradients.update(zip((of, "x"), route(*given, of, pair)))  # noqa: B905
        return gradients.get("x"), gradients.get("weight"), gradients.get("bias"), None


record = torch_internals.apply(GeluReduce)


@entry_point
def _eager_backward(
    incoming: Tensor, x: Tensor, weight: Maybe, bias: Maybe, request: Request, of: str, pair: bool
) -> Sequence[Tensor]:
    if type(x) in tensors.PLAIN and not intercepted_in_python():
        given = present(x, None, weight, bias)
        given["incoming"] = incoming
        question = "backward", request, of, pair, weight is None, bias is None
        call = tensors.recall(question, (*given.values(),))
        if call or tensors.can_launch_directly(given.values()):
            return _launch_backward(question, call, given, request, of, pair)
    return backward(incoming, x, weight, bias, request, of, pair)


def _launch_backward(
    question: Any, call: Any, given: Mapping[str, Tensor], request: Request, of: str, pair: bool
) -> list[Tensor]:
    if not call:
        request = _checked_backward(given, _options(request), of)
    gradients = [torch.empty_like(given[of])]
    if pair:
        gradients.append(torch.empty_like(given["x"]))
    plan, addresses = call or tensors.plan_backward(question, given, request, of, gradients)
    addresses.insert(OUT, gradients[0].data_ptr())
    if pair:
        addresses.append(gradients[1].data_ptr())
    plan.run(addresses)
    return gradients


def _options(request: Request) -> tuple[Any, ...]:
    return request.divisor, list(request.dims), request.keepdim, request.form


def _checked(given: Mapping[str, Tensor], options: Sequence[Any]) -> Request:
    """Anyone can call an operator, so it checks again."""
    x, (divisor, dim, keepdim, form) = given["x"], options
    arguments.dtype_name(x.dtype, "x's dtype")
    arguments.check_weight_and_bias(given)
    return arguments.request(x.dim(), dim, keepdim, False, form)._replace(divisor=divisor)


def _checked_backward(given: Mapping[str, Tensor], options: Sequence[Any], of: str) -> Request:
    """Also for autograd's own calls: `x.data` may have been replaced since the forward pass."""
    request, x, incoming = _checked(given, options), given["x"], given["incoming"]
    arguments.dtype_name(incoming.dtype, "incoming's dtype")
    shape = result_shape(x.shape, request.dims, request.keepdim)
    if (incoming.shape, incoming.device) != (shape, x.device):
        raise ValueError(
            f"incoming must have shape {shape} on {x.device}, to match x as it is now, "
            f"got {tuple(incoming.shape)} on {incoming.device}"
        )
    if of == "incoming" or of not in given or not given[of].is_floating_point():
        raise ValueError(f'of must be "x", or a float "weight" or "bias" that is given, got {of!r}')
    return request


def forward_arguments(
    x: Tensor,
    divisor: Any,
    dim: Sequence[int],
    keepdim: bool,
    form: str,
    dtype: torch.dtype,
    weight: Maybe = None,
    bias: Maybe = None,
) -> tuple[dict[str, Tensor], tuple[Any, ...], torch.dtype]:
    """The arguments of either forward operator as (tensors, options, dtype)."""
    return present(x, None, weight, bias), (divisor, tuple(dim), keepdim, form), dtype


def backward_arguments(
    incoming: Tensor,
    x: Tensor,
    divisor: Any,
    dim: Sequence[int],
    keepdim: bool,
    form: str,
    weight: Maybe = None,
    bias: Maybe = None,
    of: str = "x",
) -> tuple[dict[str, Tensor], tuple[Any, ...], str]:
    """The arguments of either backward operator as (tensors, options, of)."""
    given = present(x, None, weight, bias) | {"incoming": incoming}
    return given, (divisor, tuple(dim), keepdim, form), of


def inputs(given: Mapping[str, Any]) -> tuple[Any, Any, Any]:
    return given["x"], given.get("weight"), given.get("bias")


def _forward_kernel(given: Mapping[str, Tensor], options: Any, dtype: torch.dtype) -> Tensor:
    question = options, dtype, *given
    call = tensors.recall(question, (*given.values(),))
    if call is None:
        arguments.dtype_name(dtype, "dtype")
        call = tensors.plan_forward(question, given, _checked(given, options), dtype)
    return call[0].run(call[1])


def _backward_kernel(given: Mapping[str, Tensor], options: Any, of: str, pair: bool) -> Any:
    question, (divisor, dim, keepdim, form) = (options, of, pair, *given), options
    call, request = (
        tensors.recall(question, (*given.values(),)),
        Request(dim, keepdim, divisor, form),
    )
    return as_returned(_launch_backward(question, call, given, request, of, pair))


def as_returned(gradients: Sequence[Tensor]) -> Any:
    return tuple(gradients) if len(gradients) > 1 else gradients[0]


def _forward_fake(given: Mapping[str, Tensor], options: Any, dtype: torch.dtype) -> Tensor:
    x, request = given["x"], _checked(given, options)
    return x.new_empty(result_shape(x.shape, request.dims, request.keepdim), dtype=dtype)


def _backward_fake(given: Mapping[str, Tensor], options: Any, of: str, pair: bool) -> Any:
    return as_returned([torch.empty_like(given[name]) for name in _names(of, pair)])


def _needs_unfused(given: Mapping[str, Tensor], direct: bool) -> bool:
    """An autograd.Function inside an operator cannot serve torch.func or a dual tensor."""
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
            return True
    return False


def _is_recorded(given: Mapping[str, Tensor]) -> bool:
    return is_grad_enabled() and any(tensor.requires_grad for tensor in given.values())


def _check_memory(given: Mapping[str, Tensor]) -> None:
    for argument, tensor in given.items():
        if tensors.has_bytes(tensor):
            tensors.check_memory(tensor, argument)


def _below_autograd(operator: Any, keys: Any, args: Sequence[Any]) -> Any:
    return operator.redispatch(keys.remove(keys.highestPriorityTypeId()), *args)


def _forward_autograd(operator: Any, keys: Any, args: Sequence[Any]) -> Any:
    given, options, dtype = forward_arguments(*args)
    # A second trip through the dispatcher would cost a compiled graph more than the launch.
    direct = tensors.can_launch_directly(given.values())

    def compute(_: None) -> Any:
        if direct:
            return _forward_kernel(given, options, dtype)
        return _below_autograd(operator, keys, args)

    if _needs_unfused(given, direct):
        _check_memory(given)
        return unfused.forward(*inputs(given), _checked(given, options), dtype)
    if _is_recorded(given):
        return record(*inputs(given), (_checked(given, options), compute, None))
    return compute(None)


def _backward_autograd(operator: Any, keys: Any, args: Sequence[Any]) -> Any:
    (given, options, of), pair = backward_arguments(*args), is_pair(operator)
    direct = tensors.can_launch_directly(given.values())
    if _is_recorded(given) or _needs_unfused(given, direct):
        request = _checked_backward(given, options, of)
        _check_memory(given)
        gradient = functools.partial(unfused.backward, given["incoming"], *inputs(given), request)
        return as_returned([gradient(name) for name in _names(of, pair)])
    if direct:
        return _backward_kernel(given, options, of, pair)
    return _below_autograd(operator, keys, args)


def is_pair(operator: Any) -> bool:
    return operator is gelu_reduce_weighted_backward_pair


def _register(operator: Any, parse: Any, kernel: Any, fake: Any, autograd: Any, *more: Any) -> None:
    for device in ("CPU", "CUDA"):
        library.impl(operator, entry_point(lambda *args: kernel(*parse(*args), *more)), device)
    with_keys = entry_point(lambda keys, *args: autograd(operator, keys, args))
    library.impl(operator, with_keys, "Autograd", with_keyset=True)
    torch.library.register_fake(operator, lambda *args: fake(*parse(*args), *more), lib=library)


FORWARD = gelu_reduce, gelu_reduce_weighted
BACKWARD = gelu_reduce_backward, gelu_reduce_weighted_backward, gelu_reduce_weighted_backward_pair
for _operator in FORWARD:
    _register(_operator, forward_arguments, _forward_kernel, _forward_fake, _forward_autograd)
for _operator in BACKWARD:
    _functions = backward_arguments, _backward_kernel, _backward_fake, _backward_autograd
    _register(_operator, *_functions, is_pair(_operator))
