"""The operators that PyTorch sees: schemas, fake kernels, autograd and vmap.

Exported programs name these operators, so their schemas must not change. `divisor` is 1 for a
sum and None for a mean; a shard of a mean is given the count of the whole.
"""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from ..core.jobs import PACKET, Request, result_shape
from . import arguments, plan_cache, tensors, torch_internals, unfused
from .torch_internals import watching_from_python

_OPTIONS = "SymInt? divisor, int[] dim, bool keepdim, str approximate"
_library = torch.library.Library("numba_gelu_sum", "DEF")
for _schema in (
    f"gelu_reduce(Tensor x, {_OPTIONS}, ScalarType dtype) -> Tensor",
    f"gelu_reduce_backward(Tensor incoming, Tensor x, {_OPTIONS}) -> Tensor",
):
    _library.define(_schema, tags=(torch.Tag.pt2_compliant_tag,))
gelu_reduce = torch.ops.numba_gelu_sum.gelu_reduce.default
gelu_reduce_backward = torch.ops.numba_gelu_sum.gelu_reduce_backward.default

PLAIN = (Tensor, torch.nn.Parameter)


def forward(x: Tensor, request: Request, dtype: torch.dtype) -> Tensor:
    result: Tensor = gelu_reduce(x, *_options(request), dtype)
    return result


def is_plain(x: Tensor) -> bool:
    """Whether x's bytes are its values, in memory that a kernel can read."""
    return (
        type(x) in PLAIN
        and (x.is_cuda or x.is_cpu)
        and not x.is_neg()
        and torch_internals.has_bytes(x)
    )


class GeluReduce(torch.autograd.Function):
    """Records a forward pass by any route: `job` is (request, shortcuts, function, its argument).

    Calls that repeat one another share their list of shortcuts to a backward kernel. The steps are
    written inline because at small sizes Python's calls are the whole cost.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, job: tuple[Request, list[Any] | None, Any, Any]) -> Any:
        ctx.save_for_backward(x)
        ctx.request, ctx.shortcuts, compute, argument = job
        return compute(argument)

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor, None]:
        (x,), known = ctx.saved_tensors, ctx.shortcuts
        if not (
            known is None or is_dynamo_compiling() or is_grad_enabled() or watching_from_python()
        ):
            launch = None
            for recognises, candidate in known:
                if recognises(x, incoming):
                    launch = candidate
                    break
            if launch or (
                is_plain(x) and is_plain(incoming) and not torch_internals.pytorch_is_watching()
            ):
                address, weights = x.data_ptr(), incoming.data_ptr()
                # A recogniser is blind to addresses, so shortcuts serve aligned ones alone.
                aligned = address and weights and not (address | weights) % PACKET
                if not (launch and aligned):
                    launch = tensors.backward(incoming, x, ctx.request)
                    if aligned:
                        known[:] = plan_cache.extended(known, (x, incoming), launch)
                return launch(address, weights), None
        return gelu_reduce_backward(incoming, x, *_options(ctx.request)), None


record = torch_internals.apply(GeluReduce)


def _options(request: Request) -> tuple[Any, ...]:
    return request.divisor, list(request.dims), request.keepdim, request.form


def _request(x: Tensor, divisor: Any, dim: Sequence[int], keepdim: bool, form: str) -> Request:
    # Anyone can call an operator, so it checks again.
    arguments.dtype_name(x.dtype, "x's dtype")
    return arguments.request(x.dim(), dim, keepdim, False, form)._replace(divisor=divisor)


def _forward_kernel(x: Tensor, *options: Any) -> Tensor:
    arguments.dtype_name(options[-1], "dtype")
    return tensors.forward(x, _request(x, *options[:-1]), options[-1])(x.data_ptr())


def _forward_fake(x: Tensor, *options: Any) -> Tensor:
    request = _request(x, *options[:-1])
    return x.new_empty(result_shape(x.shape, request.dims, request.keepdim), dtype=options[-1])


def _backward_kernel(incoming: Tensor, x: Tensor, *options: Any) -> Tensor:
    request = _request(x, *options)
    arguments.dtype_name(incoming.dtype, "incoming's dtype")
    shape = result_shape(x.shape, request.dims, request.keepdim)
    if (incoming.shape, incoming.device) != (shape, x.device):
        raise ValueError(
            f"incoming must have shape {shape} on {x.device}, "
            f"got {tuple(incoming.shape)} on {incoming.device}"
        )
    return tensors.backward(incoming, x, request)(x.data_ptr(), incoming.data_ptr())


def _backward_fake(incoming: Tensor, x: Tensor, *options: Any) -> Tensor:
    return torch.empty_like(x)


def _needs_composite(x: Tensor) -> bool:
    """An autograd.Function inside an operator cannot serve torch.func or a dual tensor."""
    if torch_internals.is_transformed(x):
        return True
    # The level is named because a compiled graph enters it without telling `forward_ad`.
    with torch_internals.unwatched() if type(x) in PLAIN else contextlib.nullcontext():
        return forward_ad.unpack_dual(x, level=0).tangent is not None


def _forward_autograd(x: Tensor, *options: Any) -> Any:
    def compute(x: Tensor) -> Any:
        with torch_internals.below_autograd():
            return gelu_reduce(x, *options)

    if _needs_composite(x):
        return unfused.forward(x, _request(x, *options[:-1]), options[-1])
    if x.requires_grad and is_grad_enabled():
        return record(x, (_request(x, *options[:-1]), None, compute, x))
    return compute(x)


def _backward_autograd(incoming: Tensor, x: Tensor, *options: Any) -> Any:
    recording = is_grad_enabled() and (x.requires_grad or incoming.requires_grad)
    if recording or _needs_composite(x) or _needs_composite(incoming):
        return unfused.backward(incoming, x, _request(x, *options))
    with torch_internals.below_autograd():
        return gelu_reduce_backward(incoming, x, *options)


def _batch_first(tensor: Tensor, batch_dim: int | None, size: int) -> Tensor:
    return tensor.expand(size, *tensor.shape) if batch_dim is None else tensor.movedim(batch_dim, 0)


def _sample(tensor: Tensor, batch_dim: int | None, size: int) -> Tensor:
    """The batch first, then the axes of one sample; a 0-d sample gets one to reduce."""
    tensor = _batch_first(tensor, batch_dim, size)
    return tensor.unsqueeze(1) if tensor.dim() == 1 else tensor


def _batch_request(
    rank: int, divisor: Any, dim: Sequence[int], keepdim: bool, form: str
) -> Request:
    dims = arguments.request(rank, dim, keepdim, False, form).dims
    return Request(tuple(d + 1 for d in dims) or (1,), keepdim and rank > 0, divisor, form)


def _forward_vmap(info: Any, batch_dims: Any, x: Tensor, *options: Any) -> tuple[Tensor, int]:
    request = _batch_request(x.dim() - 1, *options[:-1])
    return forward(_sample(x, batch_dims[0], info.batch_size), request, options[-1]), 0


def _backward_vmap(
    info: Any, batch_dims: Any, incoming: Tensor, x: Tensor, *options: Any
) -> tuple[Tensor, int]:
    incoming = _batch_first(incoming, batch_dims[0], info.batch_size)
    x = _batch_first(x, batch_dims[1], info.batch_size)
    request = _batch_request(x.dim() - 1, *options)
    result = gelu_reduce_backward(incoming, _sample(x, 0, info.batch_size), *_options(request))
    return result.reshape(x.shape), 0


for _op, _kernel, _fake, _autograd, _vmap in (
    (gelu_reduce, _forward_kernel, _forward_fake, _forward_autograd, _forward_vmap),
    (gelu_reduce_backward, _backward_kernel, _backward_fake, _backward_autograd, _backward_vmap),
):
    _library.impl(_op, _kernel, "CPU")
    _library.impl(_op, _kernel, "CUDA")
    _library.impl(_op, _autograd, "Autograd")
    torch.library.register_fake(_op, _fake, lib=_library)
    torch.library.register_vmap(_op, _vmap, lib=_library)
