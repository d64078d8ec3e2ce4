"""The operators that PyTorch sees: schemas, kernels, fake kernels and autograd.

Exported programs name these operators, so their schemas must not change. `divisor` is 1 for a
sum and None for a mean; a shard of a mean is given the count of the whole.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from ..core.jobs import OUT
from ..core.operands import result_shape
from ..core.passes import Request
from . import arguments, tensors, torch_internals, unfused
from .torch_internals import entry_point, intercepted, intercepted_in_python

_OPTIONS = "SymInt? divisor, int[] dim, bool keepdim, str approximate"
library = torch.library.Library("numba_gelu_sum", "DEF")
for _schema in (
    f"gelu_reduce(Tensor x, {_OPTIONS}, ScalarType dtype) -> Tensor",
    f"gelu_reduce_backward(Tensor incoming, Tensor x, {_OPTIONS}) -> Tensor",
):
    library.define(_schema, tags=(torch.Tag.pt2_compliant_tag,))
gelu_reduce = torch.ops.numba_gelu_sum.gelu_reduce.default
gelu_reduce_backward = torch.ops.numba_gelu_sum.gelu_reduce_backward.default


def forward(x: Tensor, request: Request, dtype: torch.dtype) -> Tensor:
    result: Tensor = gelu_reduce(x, *_options(request), dtype)
    return result


def backward(incoming: Tensor, x: Tensor, request: Request) -> Tensor:
    gradient: Tensor = gelu_reduce_backward(incoming, x, *_options(request))
    return gradient


def can_launch_directly(given: Iterable[Tensor]) -> bool:
    return not intercepted() and all(map(tensors.is_plain, given))


class GeluReduce(torch.autograd.Function):
    """Records a forward pass by any route: `job` is (request, function, its argument)."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, job: tuple[Request, Callable[[Any], Tensor], Any]) -> Any:
        ctx.save_for_backward(x)
        ctx.request, compute, argument = job
        return compute(argument)

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor, None]:
        route = backward if is_dynamo_compiling() or is_grad_enabled() else _eager_backward
        (x,) = ctx.saved_tensors
        return route(incoming, x, ctx.request), None


@entry_point
def _eager_backward(incoming: Tensor, x: Tensor, request: Request) -> Tensor:
    if type(x) in tensors.PLAIN and not intercepted_in_python():
        question = "backward", request
        call = tensors.recall(question, (x, incoming))
        if call or can_launch_directly((x, incoming)):
            return _launch_backward(question, call, {"x": x, "incoming": incoming}, request)
    return backward(incoming, x, request)


record = torch_internals.apply(GeluReduce)


def _options(request: Request) -> tuple[Any, ...]:
    return request.divisor, list(request.dims), request.keepdim, request.form


def _request(x: Tensor, divisor: Any, dim: Sequence[int], keepdim: bool, form: str) -> Request:
    # Anyone can call an operator, so it checks again.
    arguments.dtype_name(x.dtype, "x's dtype")
    return arguments.request(x.dim(), dim, keepdim, False, form)._replace(divisor=divisor)


def _backward_request(incoming: Tensor, x: Tensor, *options: Any) -> Request:
    """Also for autograd's own calls: `x.data` may have been replaced since the forward pass."""
    request = _request(x, *options)
    arguments.dtype_name(incoming.dtype, "incoming's dtype")
    shape = result_shape(x.shape, request.dims, request.keepdim)
    if (incoming.shape, incoming.device) != (shape, x.device):
        raise ValueError(
            f"incoming must have shape {shape} on {x.device}, to match x as it is now, "
            f"got {tuple(incoming.shape)} on {incoming.device}"
        )
    return request


@entry_point
def _forward_kernel(
    x: Tensor, divisor: Any, dim: Sequence[int], keepdim: bool, form: str, dtype: torch.dtype
) -> Tensor:
    question = "operator", divisor, tuple(dim), keepdim, form, dtype
    call = tensors.recall(question, (x,))
    if call is None:
        arguments.dtype_name(dtype, "dtype")
        request = _request(x, divisor, dim, keepdim, form)
        call = tensors.plan_forward(question, {"x": x}, request, dtype)
    return call[0].run(call[1])


@entry_point
def _backward_kernel(
    incoming: Tensor, x: Tensor, divisor: Any, dim: Sequence[int], keepdim: bool, form: str
) -> Tensor:
    request = Request(tuple(dim), keepdim, divisor, form)
    question, given = ("backward operator", request), {"x": x, "incoming": incoming}
    return _launch_backward(question, tensors.recall(question, (x, incoming)), given, request)


def _launch_backward(
    question: Any, call: Any, given: Mapping[str, Tensor], request: Request
) -> Tensor:
    if not call:
        request = _backward_request(given["incoming"], given["x"], *_options(request))
    gradient = torch.empty_like(given["x"])
    plan, addresses = call or tensors.plan_backward(question, given, request, gradient)
    addresses.insert(OUT, gradient.data_ptr())
    plan.run(addresses)
    return gradient


def _forward_fake(x: Tensor, *options: Any) -> Tensor:
    request = _request(x, *options[:-1])
    return x.new_empty(result_shape(x.shape, request.dims, request.keepdim), dtype=options[-1])


def _backward_fake(incoming: Tensor, x: Tensor, *options: Any) -> Tensor:
    return torch.empty_like(x)


def _needs_unfused(x: Tensor, direct: bool) -> bool:
    """An autograd.Function inside an operator cannot serve torch.func or a dual tensor."""
    # The level is named because a compiled graph enters it without telling `forward_ad`.
    if not direct:
        if torch_internals.is_transformed(x):
            return True
        if type(x) in tensors.PLAIN:
            with torch_internals.not_intercepted():
                return forward_ad.unpack_dual(x, level=0).tangent is not None
    return forward_ad.unpack_dual(x, level=0).tangent is not None


def _check_memory(**given: Tensor) -> None:
    for argument, tensor in given.items():
        if tensors.has_bytes(tensor):
            tensors.check_memory(tensor, argument)


def _below_autograd(operator: Any, keys: Any, *args: Any) -> Any:
    return operator.redispatch(keys.remove(keys.highestPriorityTypeId()), *args)


@entry_point
def _forward_autograd(keys: Any, x: Tensor, *options: Any) -> Any:
    # A second trip through the dispatcher would cost a compiled graph more than the launch.
    direct = can_launch_directly((x,))

    def compute(x: Tensor) -> Any:
        if direct:
            return _forward_kernel(x, *options)
        return _below_autograd(gelu_reduce, keys, x, *options)

    if _needs_unfused(x, direct):
        _check_memory(x=x)
        return unfused.forward(x, _request(x, *options[:-1]), options[-1])
    if x.requires_grad and is_grad_enabled():
        return record(x, (_request(x, *options[:-1]), compute, x))
    return compute(x)


@entry_point
def _backward_autograd(keys: Any, incoming: Tensor, x: Tensor, *options: Any) -> Any:
    direct = can_launch_directly((x, incoming))
    recording = is_grad_enabled() and (x.requires_grad or incoming.requires_grad)
    if recording or _needs_unfused(x, direct) or _needs_unfused(incoming, direct):
        request = _backward_request(incoming, x, *options)
        _check_memory(x=x, incoming=incoming)
        return unfused.backward(incoming, x, request)
    if direct:
        return _backward_kernel(incoming, x, *options)
    return _below_autograd(gelu_reduce_backward, keys, incoming, x, *options)


for _operator, _kernel, _fake, _autograd in (
    (gelu_reduce, _forward_kernel, _forward_fake, _forward_autograd),
    (gelu_reduce_backward, _backward_kernel, _backward_fake, _backward_autograd),
):
    library.impl(_operator, _kernel, "CPU")
    library.impl(_operator, _kernel, "CUDA")
    library.impl(_operator, _autograd, "Autograd", with_keyset=True)
    torch.library.register_fake(_operator, _fake, lib=library)
