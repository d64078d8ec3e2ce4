"""`gelu_segment_sum` and `gelu_segment_mean`, which also serve jagged tensors and `scatters`."""

import math
from collections.abc import Container, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ...core import segments
from ...core.operands import View
from ...core.program import Backend, Program
from ...core.segments import SegmentRequest
from .. import torch_internals, unfused
from ..arguments import (
    INDEX,
    REAL,
    Accepted,
    as_text,
    check_broadcasts,
    check_edges,
    checked_axes,
    checked_form,
    exports_dtype_as_text,
    flag,
    may_hold,
    same_shape,
)
from ..grouping import order_and_offsets
from ..operation import Call, Operation, Shape, Tensors, as_returned
from ..operators import define
from ..routes import eager, traced
from . import unfused_segments

_INDICES = "index", "order", "source", "source_order", "source_offsets"  # from `Grouping`s
_OTHERS = *_INDICES, "weight", "bias"


def reduce(
    arrays: dict[str, Any],
    weight: Any,
    bias: Any,
    mean: bool,
    approximate: Any,
    check: Any,
    empty: float,
    dtype: Any,
) -> Any:
    check = check if type(check) is bool else flag(check, "check")
    if weight is not None:
        arrays["weight"] = weight
    if bias is not None:
        arrays["bias"] = bias
    question = SEGMENTS, dtype, (*arrays,), mean, approximate, check, empty
    return (traced if is_dynamo_compiling() else eager)(question, (*arrays.values(),))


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
    arrays = {"x": rows, "offsets": x.offsets()}
    result = reduce(arrays, None, None, mean, approximate, False, empty, dense.dtype)
    return result.unsqueeze(ragged) if keepdim else result


def check_rows(x: Sequence[int]) -> None:
    if len(x) == 0:
        raise ValueError("x must have an axis of rows, got a 0-d array")


def _check(shapes: Mapping[str, Shape], request: SegmentRequest) -> tuple[SegmentRequest, Shape]:
    x, offsets, (mean, approximate, check, empty) = shapes["x"], shapes["offsets"], request
    check_rows(x)
    if len(offsets) != 1 or not may_hold(offsets[0] != 0):
        raise ValueError(f"offsets must be 1-d, with at least one entry, got {tuple(offsets)}")
    indices = tuple([name for name in _INDICES if name in shapes])
    if indices not in ((), _INDICES[:2], _INDICES[:3], _INDICES) or (indices and check):
        raise ValueError(f"indices must be those of groupings, and unchecked, got {indices}")
    edges = math.prod(shapes["index"]) if indices else x[0]
    for name in indices[:4]:
        check_edges(shapes[name], edges, name)
    if len(indices) == 2:
        check_edges(x[:1], edges, "x")
    if indices == _INDICES and not same_shape(shapes["source_offsets"], (x[0] + 1,)):
        size = math.prod(shapes["source_offsets"]) - 1
        raise ValueError(f"source must be grouped with x's length, {x[0]}, as its size, got {size}")
    for name in ("weight", "bias"):
        if name in shapes:
            whose = "the messages'" if "source" in shapes else "x's"
            check_broadcasts(shapes[name], (edges, *x[1:]), name, whose)
    form = checked_form(approximate)
    return SegmentRequest(mean, form, check, empty), (offsets[0] - 1, *x[1:])


def _program(backend: Backend, views: Mapping[str, View], call: Call) -> Program:
    if call.of:
        return segments.backward(backend, views, call.request, call.of)
    return segments.forward(backend, views, call.request)


def _for_gradient_of_x(tensors: Tensors) -> Tensors:
    if "source" not in tensors or "source_order" in tensors:
        return tensors
    order, offsets = order_and_offsets(tensors["source"], tensors["x"].shape[0])
    return {**tensors, "source_order": order, "source_offsets": offsets}


def _through_operator(tensors: Tensors, call: Call) -> Any:
    (mean, form, check, empty), of = call.request, call.of
    shared, others = (tensors["x"], tensors["offsets"], mean, form), [*map(tensors.get, _OTHERS)]
    if any([one is not None for one in others]):
        if not of:
            return gelu_edge_reduce(*shared, *others, check, *as_text(empty, call.dtype))
        operator = edge_backward if len(of) == 1 else edge_backward_pair
        return operator(tensors["incoming"], *shared, *others, of[0])
    if of:
        return gelu_segment_reduce_backward(tensors["incoming"], *shared)
    if -math.inf < empty < math.inf and call.dtype is not None and not exports_dtype_as_text():
        return gelu_segment_reduce(*shared, check, empty, call.dtype)
    return with_text(*shared, check, *as_text(empty, call.dtype))


def _batched(tensors: Tensors, call: Call, varying: Container[str]) -> tuple[Any, int]:
    """A batch that shares its indices is one more axis of columns."""
    indices, x = [name for name in ("offsets", *_INDICES) if name in tensors], tensors["x"]
    if len(x) and any(name in varying for name in indices):
        samples = [{name: one[k] for name, one in tensors.items()} for k in range(len(x))]
        each = [_through_operator(sample, call) for sample in samples]
        stacks = zip(*each, strict=True) if len(call.of) > 1 else [each]
        return as_returned([torch.stack([*stack]) for stack in stacks]), 0
    if not len(x):  # it has no offsets to check, and zeros stand in for them
        call = call._replace(request=call.request._replace(check=False))
    columns = {}
    for name, one in tensors.items():
        if name in indices:
            columns[name] = one[0] if len(x) else one.new_zeros(one.shape[1])
        else:
            columns[name] = unfused.with_rank(one, x.dim(), at=1).movedim(0, 1)
    results = _through_operator(columns, call)
    if not call.of:
        return results, 1
    named = zip(call.of, results if len(call.of) > 1 else [results], strict=True)
    return as_returned([one.movedim(1, 0).reshape(tensors[n].shape) for n, one in named]), 0


SEGMENTS = Operation(
    request=SegmentRequest,
    dtypes={"offsets": INDEX, "weight": REAL}
    | dict.fromkeys(_INDICES, Accepted(frozenset(["int32"]), "int32")),
    check=_check,
    program=_program,
    through_operator=_through_operator,
    unfused=unfused_segments.result,
    unfused_gradient=unfused_segments.gradient,
    for_gradient_of_x=_for_gradient_of_x,
    keeps_order=lambda names, name: name != "x" or "source" not in names,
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
_EDGES = ", ".join([_SHARED, *(f"Tensor? {name}" for name in _OTHERS)])
_EDGE_BACKWARD = f"Tensor incoming, {_EDGES}, str of"
gelu_edge_reduce = define(
    SEGMENTS, "gelu_edge_reduce", f"{_EDGES}, bool check, str empty, str dtype"
)
edge_backward = define(SEGMENTS, "gelu_edge_reduce_backward", _EDGE_BACKWARD)
edge_backward_pair = define(SEGMENTS, "gelu_edge_reduce_backward_pair", _EDGE_BACKWARD, 2)
