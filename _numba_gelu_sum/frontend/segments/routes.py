"""Chooses how a call on segments reaches a kernel, as `frontend.routes` does for a dense sum."""

from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from ...core import operands, segments
from ...core.segments import SegmentRequest
from .. import backends, other_arrays, tensors, torch_internals
from ..arguments import dtype_name, result_dtype
from ..other_arrays import ArrayPlan, Described
from . import arguments, operators, unfused
from .tensors import plan_forward


def traced(x: Any, offsets: Any, request: SegmentRequest, dtype: Any) -> Any:
    """What torch.compile traces in place of `eager`."""
    if not isinstance(x, Tensor):
        return torch.compiler.disable(eager)(x, offsets, request, dtype)
    arguments.check_tensors(x, offsets)
    dtype = result_dtype(x, request.mean, dtype)
    if tensors.exporting_to_onnx():
        return unfused.plain_expression(x, offsets, request, dtype)
    if tensors.has_kernels(x):
        return operators.gelu_segment_reduce(x, offsets, *request, dtype)
    if request.check:
        segments.check_offsets(offsets.cpu().numpy(), x.shape[0])
    return unfused.plain_expression(x, offsets, request, dtype)


@torch_internals.entry_point
def eager(x: Any, offsets: Any, request: SegmentRequest, dtype: Any) -> Any:
    if not isinstance(x, Tensor):
        arrays = other_arrays.describe_all({"x": x, "offsets": offsets})
        name = arrays[0].view.dtype if dtype is None else dtype_name(dtype, "dtype")
        return other_arrays.run(_plan_for_arrays, (request, name), arrays, None)
    if torch_internals.in_a_mode():
        result = torch_internals.past_default_device(eager, x, offsets, request, dtype)
        return traced(x, offsets, request, dtype) if result is None else result

    question = "segments", request, dtype if dtype is None else dtype_name(dtype, "dtype")
    plain = type(x) in tensors.PLAIN and type(offsets) in tensors.PLAIN
    call = tensors.recall(question, (x, offsets)) if plain else None
    if call is None:
        arguments.check_tensors(x, offsets)
        if not tensors.can_launch_directly((x, offsets)):
            return traced(x, offsets, request, dtype)
        call = plan_forward(question, x, offsets, request, result_dtype(x, request.mean, dtype))
    plan, addresses = call
    if plan.requires_grad and is_grad_enabled():
        if plan.has_inference:  # autograd cannot save that as it is
            return traced(x, offsets, request, dtype)
        return operators.record(x, offsets, (request, plan.run, addresses))
    return plan.run(addresses)


def _plan_for_arrays(arrays: list[Described], request: SegmentRequest, dtype: str) -> ArrayPlan:
    x, offsets = (one.view for one in arrays)
    out = operands.dense_view("out", dtype, arguments.result_shape(x.shape, offsets.shape))
    views = {"x": x, "out": out, "offsets": offsets}
    return ArrayPlan(
        segments.forward(backends.backend(arrays[0].device), views, request), out, None
    )
