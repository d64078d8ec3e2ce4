"""The two operators for segments, and their autograd node. Importing this registers them.

Exported programs name these operators, so their schemas must not change.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from ...core.segments import SegmentRequest
from .. import operator_kernels, tensors, torch_internals
from ..arguments import dtype_name
from ..batching import batch_first, register_rule
from ..operator_kernels import below_autograd, check_memory, is_recorded, needs_unfused, savable
from ..operators import define
from . import arguments, unfused
from . import tensors as direct

_SHARED = "Tensor x, Tensor offsets, bool mean, str approximate"
gelu_segment_reduce = define(
    "gelu_segment_reduce", f"{_SHARED}, bool check, float empty, ScalarType dtype"
)
gelu_segment_reduce_backward = define("gelu_segment_reduce_backward", f"Tensor incoming, {_SHARED}")


class GeluSegmentReduce(torch.autograd.Function):
    """`job` is (request, the function that gives the result, its argument)."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, offsets: Tensor, job: tuple[SegmentRequest, Callable[..., Any], Any]
    ) -> Any:
        ctx.save_for_backward(x, offsets)
        ctx.request, compute, argument = job
        return compute(argument)

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor, None, None]:
        traced = is_dynamo_compiling() or is_grad_enabled()
        route = gelu_segment_reduce_backward if traced else _eager_backward
        return route(incoming, *ctx.saved_tensors, ctx.request.mean, ctx.request.form), None, None


record = torch_internals.apply(GeluSegmentReduce)


@torch_internals.entry_point
def _eager_backward(*args: Any) -> Tensor:
    if tensors.can_launch_directly(args[:3]):
        return direct.backward(*args)
    return gelu_segment_reduce_backward(*args)


def _forward_arguments(x: Tensor, offsets: Tensor, *options: Any) -> tuple[Any, ...]:
    *asked, dtype = options
    dtype_name(dtype, "dtype")
    return x, offsets, arguments.request(*asked), dtype


def _forward_kernel(
    x: Tensor, offsets: Tensor, request: SegmentRequest, dtype: torch.dtype
) -> Tensor:
    question = "segments operator", request, dtype
    call = tensors.recall(question, (x, offsets))
    plan, addresses = call or direct.plan_forward(question, x, offsets, request, dtype)
    return plan.run(addresses)


def _forward_fake(
    x: Tensor, offsets: Tensor, request: SegmentRequest, dtype: torch.dtype
) -> Tensor:
    return x.new_empty(arguments.check_tensors(x, offsets), dtype=dtype)


def _backward_fake(incoming: Tensor, x: Tensor, *others: Any) -> Tensor:
    return torch.empty_like(x)


def _forward_autograd(operator: Any, keys: Any, args: Sequence[Any]) -> Any:
    x, offsets, request, dtype = _forward_arguments(*args)
    is_direct = tensors.can_launch_directly((x, offsets))

    def compute(_: None) -> Any:
        if is_direct:
            return _forward_kernel(x, offsets, request, dtype)
        return below_autograd(operator, keys, args)

    if needs_unfused({"x": x}, is_direct):
        arguments.check_tensors(x, offsets)
        check_memory({"x": x, "offsets": offsets})
        if request.check:  # a call with no columns does nothing else
            below_autograd(operator, keys, (x.new_empty((x.shape[0], 0)), *args[1:]))
        return unfused.forward(x, offsets, request, dtype)
    if is_recorded({"x": x}):
        return record(*savable((x, offsets)), (request, compute, None))
    return compute(None)


def _backward_autograd(operator: Any, keys: Any, args: Sequence[Any]) -> Any:
    incoming, x, offsets, mean, form = args
    floats, is_direct = {"x": x, "incoming": incoming}, tensors.can_launch_directly(args[:3])
    if is_recorded(floats) or needs_unfused(floats, is_direct):
        arguments.check_tensors(x, offsets, incoming)
        check_memory(floats | {"offsets": offsets})
        return unfused.backward(incoming, x, offsets, arguments.request(mean, form, False, 0))
    return direct.backward(*args) if is_direct else below_autograd(operator, keys, args)


def _batched(operator: Any, offsets_at: int) -> Callable[..., tuple[Tensor, int]]:
    """vmap's rule. A batch that shares its offsets is one more axis of columns."""

    def rule(info: Any, batch_dims: Any, *args: Any) -> tuple[Tensor, int]:
        moved = batch_first(info, batch_dims, args)[: offsets_at + 1]
        options = args[offsets_at + 1 :]
        if batch_dims[offsets_at] is not None:
            return torch.stack([operator(*one, *options) for one in zip(*moved, strict=True)]), 0
        arguments.result_shape(moved[offsets_at - 1].shape[1:], args[offsets_at].shape)
        return operator(*[one.movedim(0, 1) for one in moved[:-1]], args[offsets_at], *options), 1

    return rule


operator_kernels.register(
    gelu_segment_reduce, _forward_arguments, _forward_kernel, _forward_fake, _forward_autograd
)
operator_kernels.register(
    gelu_segment_reduce_backward,
    lambda *args: args,
    direct.backward,
    _backward_fake,
    _backward_autograd,
)
for _operator, _offsets_at in ((gelu_segment_reduce, 1), (gelu_segment_reduce_backward, 2)):
    register_rule(_operator, _batched(_operator, _offsets_at))
