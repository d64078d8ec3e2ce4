"""The jobs that a forward or a backward pass consists of."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from . import jobs
from .jobs import Job, Term
from .operands import View


class Request(NamedTuple):
    """What the caller asked for, checked."""

    dims: tuple[int, ...]  # in rising order
    keepdim: bool
    divisor: int | None  # 1 for a sum; None for the number of terms
    form: str


def forward(views: Mapping[str, View], request: Request) -> list[jobs.Reduction]:
    """From x to out."""
    x = views["x"]
    if 0 in views["out"].shape:
        return []
    roles = {"x": x, "out": _along_x(views["out"], request)}
    term = Term("gelu", request.form, x.dtype)
    return [jobs.reduction(roles, term, request.dims, request.divisor)]


def backward(views: Mapping[str, View], request: Request) -> list[Job]:
    """From x and the incoming gradient to out, which is x's gradient."""
    x, divisor = views["x"], request.divisor
    if 0 in x.shape:
        return []
    if divisor is None:
        divisor = math.prod([x.shape[d] for d in request.dims])
    roles = {"x": x, "out": views["out"], "incoming": _along_x(views["incoming"], request)}
    return [jobs.elementwise(roles, Term("slope", request.form, x.dtype), 1 / max(divisor, 1))]


def _along_x(result: View, request: Request) -> View:
    """An array of the result's shape, with a stride for every axis of x: 0 where reduced."""
    array, dtype, shape, strides, phase, offset = result
    for d in request.dims:
        after = d + request.keepdim
        shape, strides = (*shape[:d], 1, *shape[after:]), (*strides[:d], 0, *strides[after:])
    return View(array, dtype, shape, strides, phase, offset)
