"""`gelu_sum` and `gelu_mean`: sums over whole axes, with a weight and a bias or without."""

import math
from collections.abc import Container, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ...core import passes, program
from ...core.operands import View, result_shape
from ...core.passes import Request
from .. import unfused
from ..arguments import (
    REAL,
    as_text,
    check_broadcasts,
    checked_axes,
    checked_form,
    checked_keepdim,
    exports_dtype_as_text,
    integers,
)
from ..operation import Call, Operation, Shape, Tensors, as_returned, unpack
from ..operators import define
from ..routes import eager, traced
from . import segments


def reduce(
    x: Any,
    divisor: int | None,
    dim: Any,
    keepdim: Any,
    approximate: Any,
    empty: float,
    dtype: Any,
    out: Any,
    weight: Any,
    bias: Any,
) -> Any:
    if type(dim) is not int:  # as a key, 1.0 would equal 1
        dim = integers(dim)
    if type(keepdim) is not bool:
        keepdim = checked_keepdim(keepdim)
    names: Any = ("x",)
    arrays: Any = (x,)
    if out is not None:
        names, arrays = ("x", "out"), (x, out)
    if weight is not None:
        names, arrays = names + ("weight",), arrays + (weight,)  # noqa: RUF005 (`*` is slower)
    if bias is not None:
        names, arrays = names + ("bias",), arrays + (bias,)  # noqa: RUF005
    question = REDUCE, dtype, names, divisor, dim, keepdim, approximate, empty
    if type(x) is not Tensor and isinstance(x, Tensor) and x.layout == torch.jagged:
        return segments.over_ragged_axis(*unpack(question, arrays))
    return (traced if is_dynamo_compiling() else eager)(question, arrays)


def _check(shapes: Mapping[str, Shape], request: Request) -> tuple[Request, Shape]:
    divisor, dim, keepdim, approximate, empty = request
    form, dims = checked_form(approximate), checked_axes(dim, len(shapes["x"]))
    for name in ("weight", "bias"):
        if name in shapes:
            check_broadcasts(shapes[name], shapes["x"], name)
    request = Request(divisor, dims, keepdim, form, empty)
    return request, result_shape(shapes["x"], dims, keepdim)


def _program(backend: program.Backend, views: Mapping[str, View], call: Call) -> program.Program:
    if call.of:
        jobs = passes.backward(views, call.request, call.of[0], backend.fuses)
    else:
        jobs = passes.forward(views, call.request, backend.fuses)
    return program.build(backend, jobs, views)


def _through_operator(tensors: Tensors, call: Call) -> Any:
    (divisor, dim, keepdim, form, empty), x, of = call.request, tensors["x"], call.of
    if divisor is None and not of and hasattr(x, "device_mesh"):
        return _sharded_mean(tensors, call)
    options = divisor, list(integers(dim)), keepdim, form
    others = tensors.get("weight"), tensors.get("bias")
    dense = "weight" not in tensors and "bias" not in tensors
    if of and dense:
        return gelu_reduce_backward(tensors["incoming"], x, *options)
    if of:
        operator = weighted_backward if len(of) == 1 else weighted_backward_pair
        return operator(tensors["incoming"], x, *options, *others, of[0])
    if empty == empty or call.dtype is None or exports_dtype_as_text():
        text = as_text(empty, call.dtype)
        if dense:
            return with_text(x, *options, *text)
        return weighted_with_text(x, *options, *others, *text)
    if dense:
        return gelu_reduce(x, *options, call.dtype)
    return gelu_reduce_weighted(x, *options, call.dtype, *others)


def _sharded_mean(tensors: Tensors, call: Call) -> Tensor:
    """A shard must divide by the count, or the weights, of the whole."""
    x, request, weight = tensors["x"], call.request, tensors.get("weight")
    count = math.prod([x.shape[d] for d in request.dim])
    if weight is None and count:
        return _through_operator(tensors, call._replace(request=request._replace(divisor=count)))
    wide = torch.promote_types(unfused.working_dtype(tensors), call.dtype)
    sums = _through_operator(tensors, Call(REDUCE, request._replace(divisor=1), wide))
    totals = unfused.with_rank(sums.new_zeros(()) if weight is None else weight, x.dim())
    for d in reversed(request.dim):  # an axis at a time, and never expanded to x's size
        repeats = x.shape[d] if totals.shape[d] == 1 else 1
        totals = totals.sum(d, request.keepdim, dtype=wide) * repeats
    return unfused.quotient(sums, totals, request.empty).to(call.dtype)


def _unfused(tensors: Tensors, request: Request, accurate: bool) -> Tensor:
    z, weight = unfused.biased(tensors), tensors.get("weight")
    gelu = unfused.gelu_for(tensors["x"], accurate)
    terms = gelu(unfused.without_masked(z, weight), request.approximate)
    terms = terms if weight is None else terms * weight.to(z.dtype)
    # The axes stay until the end, since ONNX's older exporter computes 0-d tensors in float32.
    sums = unfused.add_up(terms, request.dim, accurate)
    divisor = _divisor(z, weight, request, accurate)
    result = unfused.quotient(sums, divisor, request.empty) if request.mean else sums / divisor
    return result if request.keepdim else result.reshape(result_shape(z.shape, request.dim, False))


def _unfused_gradient(tensors: Tensors, request: Request, of: str) -> Tensor:
    z, weight = unfused.biased(tensors), tensors.get("weight")
    z, incoming = unfused.without_masked(z, weight), tensors["incoming"].to(z.dtype)
    for d in () if request.keepdim else request.dim:
        incoming = incoming.unsqueeze(d)
    request = request._replace(keepdim=True, empty=0.0)
    divisor = _divisor(z, weight, request, True).to(z.dtype)
    centre = None
    if of == "weight" and request.mean:
        centre = _unfused(tensors, request, True).to(z.dtype)
    terms = unfused.gradient_terms(z, weight, incoming, divisor, centre, request.approximate, of)
    return unfused.summed_to(tensors[of], terms)


def _divisor(z: Tensor, weight: Tensor | None, request: Request, accurate: bool) -> Tensor:
    if request.mean and weight is not None:
        weights = weight.to(z.dtype).expand_as(z)
        return unfused.add_up(weights, request.dim, accurate)
    count = math.prod([z.shape[d] for d in request.dim])
    return z.new_ones(()) * (count if request.divisor is None else request.divisor)


def _batched(tensors: Tensors, call: Call, varying: Container[str]) -> tuple[Any, int]:
    """The batch is one more kept axis. A 0-d sample gets an axis to reduce."""
    request, rank = call.request, tensors["x"].dim()
    dims = tuple([d + 1 for d in request.dim]) or (1,)
    call = call._replace(request=request._replace(dim=dims, keepdim=request.keepdim and rank > 1))
    aligned = {  # so that their batches meet
        name: one if name == "incoming" else unfused.with_rank(one, max(rank, 2), at=1)
        for name, one in tensors.items()
    }
    results = _through_operator(aligned, call)
    named = zip(call.of, results if len(call.of) > 1 else [results], strict=False)
    return as_returned([one.reshape(tensors[name].shape) for name, one in named] or [results]), 0


def _sharded(rank: int, request: Request) -> dict[int, int | None]:
    kept = [d for d in range(rank) if d not in request.dim]
    partial = () if request.mean else request.dim  # or each shard would divide by its own count
    return {d: d if request.keepdim else k for k, d in enumerate(kept)} | dict.fromkeys(partial)


REDUCE = Operation(
    request=Request,
    dtypes={"weight": REAL},
    check=_check,
    program=_program,
    through_operator=_through_operator,
    unfused=_unfused,
    unfused_gradient=_unfused_gradient,
    batched=_batched,
    sharded=_sharded,
)
_SHARED = "Tensor x, SymInt? divisor, int[] dim, bool keepdim, str approximate"
_FORWARD, _OTHERS = f"{_SHARED}, ScalarType dtype", "Tensor? weight, Tensor? bias"
_TEXT = "str empty, str dtype"
_WEIGHTED_BACKWARD = f"Tensor incoming, {_SHARED}, {_OTHERS}, str of"
gelu_reduce = define(REDUCE, "gelu_reduce", _FORWARD)
gelu_reduce_backward = define(REDUCE, "gelu_reduce_backward", f"Tensor incoming, {_SHARED}")
gelu_reduce_weighted = define(REDUCE, "gelu_reduce_weighted", f"{_FORWARD}, {_OTHERS}")
with_text = define(REDUCE, "gelu_reduce.text", f"{_SHARED}, {_TEXT}")
weighted_with_text = define(REDUCE, "gelu_reduce_weighted.text", f"{_SHARED}, {_OTHERS}, {_TEXT}")
weighted_backward = define(REDUCE, "gelu_reduce_weighted_backward", _WEIGHTED_BACKWARD)
weighted_backward_pair = define(REDUCE, "gelu_reduce_weighted_backward_pair", _WEIGHTED_BACKWARD, 2)
