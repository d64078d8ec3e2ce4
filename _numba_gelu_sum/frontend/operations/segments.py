"""`gelu_segment_sum` and `gelu_segment_mean`, which also serve a jagged tensor's ragged axis."""

import math
from collections.abc import Container, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ...core import segments
from ...core.operands import View
from ...core.program import Backend, Program
from ...core.segments import SegmentRequest
from .. import torch_internals, unfused
from ..arguments import (
    INDEX,
    as_text,
    checked_axes,
    checked_form,
    exports_dtype_as_text,
    flag,
    may_hold,
)
from ..operation import Call, Operation, Shape, Tensors
from ..operators import define
from ..routes import eager, traced
from ..tensors import has_kernels
from ..unfused import BLOCK


def reduce(
    x: Any, offsets: Any, mean: bool, approximate: Any, check: Any, empty: float, dtype: Any
) -> Any:
    check = check if type(check) is bool else flag(check, "check")
    question = SEGMENTS, dtype, ("x", "offsets"), mean, approximate, check, empty
    return (traced if is_dynamo_compiling() else eager)(question, (x, offsets))


def over_ragged_axis(dense: Call, arrays: Tensors) -> Tensor:
    """In place of a call that was made as for a dense x."""
    x: Any = arrays["x"]
    (_, dim, keepdim, approximate, empty), mean = dense.request, dense.request.mean
    if len(arrays) > 1:
        raise TypeError("x must be dense to go with out, weight or bias, got a jagged tensor")
    if x.lengths() is not None:
        raise TypeError(
            "x must have no gaps, got a jagged tensor with some, as torch.nested.narrow makes: "
            "pass the padded tensor itself, with a mask as its weight"
        )
    ragged = torch_internals.ragged_axis(x)
    if checked_axes(dim, x.dim()) != (ragged,):
        raise TypeError(f"x is jagged, so dim must be its ragged axis, {ragged}, got {dim!r}")
    rows, empty = x.values().movedim(ragged - 1, 0), empty if mean else 0.0
    result = reduce(rows, x.offsets(), mean, approximate, False, empty, dense.dtype)
    return result.unsqueeze(ragged) if keepdim else result


def _check(shapes: Mapping[str, Shape], request: SegmentRequest) -> tuple[SegmentRequest, Shape]:
    x, offsets, (mean, approximate, check, empty) = shapes["x"], shapes["offsets"], request
    if len(x) == 0:
        raise ValueError("x must have an axis of rows, got a 0-d array")
    if len(offsets) != 1 or not may_hold(offsets[0] != 0):
        raise ValueError(f"offsets must be 1-d, with at least one entry, got {tuple(offsets)}")
    form = checked_form(approximate)
    return SegmentRequest(mean, form, check, empty), (offsets[0] - 1, *x[1:])


def _program(backend: Backend, views: Mapping[str, View], call: Call) -> Program:
    return (segments.backward if call.of else segments.forward)(backend, views, call.request)


def _through_operator(tensors: Tensors, call: Call) -> Tensor:
    mean, form, check, empty = call.request
    shared = tensors["x"], tensors["offsets"], mean, form
    if call.of:
        return gelu_segment_reduce_backward(tensors["incoming"], *shared)
    if -math.inf < empty < math.inf and not exports_dtype_as_text():
        return gelu_segment_reduce(*shared, check, empty, call.dtype)
    return with_text(*shared, check, *as_text(empty, call.dtype))


def _unfused(tensors: Tensors, request: SegmentRequest, accurate: bool) -> Tensor:
    x, offsets = tensors["x"], tensors["offsets"]
    if request.check and not has_kernels(x):
        segments.check_offsets(offsets.cpu().numpy(), x.shape[0])
    (groups, z), length = _grouped(x, offsets), offsets.shape[0] + 1
    terms = unfused.gelu(z, request.approximate, accurate)
    if not accurate:  # ONNX's older exporter would make `scatter_add` overwrite, before opset 16
        sums = terms.new_zeros((length, *x.shape[1:]))
        sums = sums.scatter_reduce(0, _as_rows(groups, x).expand_as(x), terms, "sum")
    elif x.dtype == torch.float64:
        sums = _add_at(*_in_blocks(groups, terms, length), length)
    else:
        sums = _add_at(groups, terms.double(), length)
    if not request.mean:
        return sums[1:-1]
    return unfused.quotient(sums[1:-1], _as_rows(offsets[1:] - offsets[:-1], x), request.empty)


def _unfused_gradient(tensors: Tensors, request: SegmentRequest, of: str) -> Tensor:
    groups, z = _grouped(tensors["x"], tensors["offsets"])
    shares = tensors["incoming"].to(z.dtype)
    if request.mean:
        shares = shares / _as_rows(tensors["offsets"].diff().clamp(min=1), z)
    shares = F.pad(shares, (0, 0) * (z.dim() - 1) + (1, 1))
    return unfused.slope(z, request.approximate) * shares[groups]


def _grouped(x: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's group, and x with 0 in the first and last groups, which are no segments."""
    starts = offsets.long().clamp(0, x.shape[0])  # counted, since ONNX has no `searchsorted`
    counts = starts.new_zeros(x.shape[0] + 1).scatter_add(0, starts, torch.ones_like(starts))
    groups = counts.cumsum(0)[:-1]
    inside = _as_rows((groups > 0) & (groups < offsets.shape[0]), x)
    return groups, torch.where(inside, unfused.biased(x, None), 0)


def _in_blocks(groups: Tensor, terms: Tensor, most: int) -> tuple[Tensor, Tensor]:
    """Add up neighbours until each group has few terms left, since a long sum would drift."""
    longest = terms.shape[0]
    while longest > BLOCK:
        blocks = torch.arange(terms.shape[0], device=terms.device) // BLOCK + groups
        length, longest = terms.shape[0] // BLOCK + most, longest // BLOCK + 2
        terms = _add_at(blocks, terms, length)
        # A block that gets nothing counts to the group before it, so that groups never fall.
        groups = groups.new_zeros(length).scatter(0, blocks, groups).cummax(0).values
    return groups, terms


def _add_at(positions: Tensor, terms: Tensor, length: int) -> Tensor:
    """Unlike `index_add`, this adds in the same order every time."""
    sums = terms.new_zeros((length, *terms.shape[1:]))
    return sums.index_put((positions,), terms, accumulate=True)


def _as_rows(values: Tensor, like: Tensor) -> Tensor:
    return values[(..., *[None] * (like.dim() - 1))]


def _batched(tensors: Tensors, call: Call, varying: Container[str]) -> tuple[Tensor, int]:
    """A batch that shares its offsets is one more axis of columns."""
    offsets = tensors["offsets"]
    if "offsets" in varying and len(offsets):
        samples = [{name: one[k] for name, one in tensors.items()} for k in range(len(offsets))]
        return torch.stack([_through_operator(sample, call) for sample in samples]), 0
    columns = {name: one.movedim(0, 1) for name, one in tensors.items()}
    columns["offsets"] = offsets[0] if len(offsets) else offsets.new_zeros(offsets.shape[1])
    return _through_operator(columns, call), 1


SEGMENTS = Operation(
    request=SegmentRequest,
    dtypes={"offsets": INDEX},
    check=_check,
    program=_program,
    through_operator=_through_operator,
    unfused=_unfused,
    unfused_gradient=_unfused_gradient,
    batched=_batched,
)
_SHARED = "Tensor x, Tensor offsets, bool mean, str approximate"
_FORWARD = f"{_SHARED}, bool check, float empty, ScalarType dtype"
_WITH_TEXT = f"{_SHARED}, bool check, str empty, str dtype"
gelu_segment_reduce = define(SEGMENTS, "gelu_segment_reduce", _FORWARD)
with_text = define(SEGMENTS, "gelu_segment_reduce.text", _WITH_TEXT)
gelu_segment_reduce_backward = define(
    SEGMENTS, "gelu_segment_reduce_backward", f"Tensor incoming, {_SHARED}"
)
