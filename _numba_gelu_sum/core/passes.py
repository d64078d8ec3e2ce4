"""The jobs that a forward or a backward pass consists of.

With g the incoming gradient and z = x + bias, each result is a sum of one term:

    result               weight * gelu(z)         over the reduced axes
    x's gradient         g * weight * gelu'(z)    over nothing
    the bias's           the same                 over the axes where the bias is constant
    the weight's         g * gelu(z)              over those where the weight is

A weighted mean first adds up the weights. It divides the result, or g, by that *total*, and the
weight's gradient takes the mean itself, the *centre*, from gelu(z).
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from . import jobs
from .jobs import Job, Reduction, Term
from .operands import View, result_shape
from .scratch import Roles, Scratch, Shape

_LONG_SUM, _LARGE = 16, 1 << 18  # terms, and elements of x, from which two stages pay


class Request(NamedTuple):
    """What the caller asked for, checked."""

    dims: tuple[int, ...]  # in rising order
    keepdim: bool
    divisor: int | None  # 1 for a sum; None for a mean
    form: str

    def options(self) -> tuple[int | None, list[int], bool, str]:
        """As the operators take them."""
        return self.divisor, list(self.dims), self.keepdim, self.form


def forward(views: Mapping[str, View], request: Request) -> list[Job]:
    """From x, and any weight and bias, to out."""
    x = views["x"]
    if 0 in views["out"].shape:
        return []
    roles = {"x": x, "out": _along_x(views["out"], request)}
    if len(views) > 2 and 0 not in x.shape:
        roles |= _optional_roles(views)
        if request.divisor is None and "weight" in roles:
            scratch = Scratch(x)
            mean = functools.partial(_weighted_mean, request=request, scratch=scratch)
            return scratch.in_pieces(roles, lambda part: [_totals_shape(part, request)], mean)
    return [
        jobs.reduction(roles, Term("gelu", request.form, x.dtype), request.dims, request.divisor)
    ]


def backward(
    views: Mapping[str, View],
    request: Request,
    of: str = "x",
    fuses: Callable[[Reduction], bool] = lambda job: False,
) -> list[Job]:
    """From those and the incoming gradient to out, the gradient `of` "x", "weight" or "bias".

    A further view, "gradient", gets x's as well: in the same job if the back end `fuses` that.
    """
    x, out = views["x"], _broadcast(views["out"], len(views["x"].shape))
    if 0 in out.shape:
        return []
    if 0 in x.shape:  # a sum of no terms
        return [jobs.reduction({"x": x, "out": out}, Term("gelu", "none", x.dtype), _ones(out), 1)]
    roles = {"x": x, "out": out, "incoming": _along_x(views["incoming"], request)}
    roles |= _optional_roles(views)
    scratch = Scratch(x)

    def needs(part: Roles) -> list[Shape]:
        if request.divisor is not None or "weight" not in part:
            return []
        centres = [_collapsed(part["x"].shape, request.dims)] if of == "weight" else []
        return [_totals_shape(part, request), *centres]

    def gradient(part: Roles, of: str, divisor: int) -> list[Job]:
        term = Term("gelu" if of == "weight" else "slope", request.form, x.dtype)
        if "gradient" in part:
            used, fused = scratch.used, _sum_into_out(part, term, request, 1, scratch)
            if _alike(part["gradient"], part["x"]) and fuses(fused[0]):
                return [fused[0]._replace(scale=1 / divisor), *fused[1:]]
            scratch.used, rest = used, _without(part, "gradient")
            of_x = _without(rest, "centre") | {"out": part["gradient"]}
            return gradient(of_x, "x", divisor) + gradient(rest, of, divisor)
        if of == "x" and part["x"] is x:  # of a slice, it would not be dense
            return [jobs.elementwise(part, term, 1 / divisor)]
        part = _without(part, "weight") if of == "weight" else part
        return [*_sum_into_out(part, term, request, divisor, scratch)]

    def work(part: Roles) -> list[Job]:
        if needs(part):
            first, part = _with_totals(part, request, of == "weight", scratch)
            return first + gradient(part, of, 1)
        return gradient(part, of, request.divisor or math.prod([x.shape[d] for d in request.dims]))

    return scratch.in_pieces(roles, needs, work)


def _weighted_mean(roles: Roles, request: Request, scratch: Scratch) -> list[Job]:
    totals = scratch.take(_totals_shape(roles, request))
    return [_add_weights(roles, totals, request, scratch), _mean(roles, totals, request)]


def _with_totals(
    roles: Roles, request: Request, centred: bool, scratch: Scratch
) -> tuple[list[Job], Roles]:
    """The jobs that a weighted mean's gradient starts with, and the operands that they add."""
    added = {"total": scratch.take(_totals_shape(roles, request))}
    planned = [_add_weights(roles, added["total"], request, scratch)]
    if centred:  # computed again, since the result itself was rounded
        added["centre"] = scratch.take(_collapsed(roles["x"].shape, request.dims))
        inputs = _without(roles, "incoming", "gradient")
        planned.append(_mean(inputs | {"out": added["centre"]}, added["total"], request))
    return planned, roles | added


def _totals_shape(roles: Roles, request: Request) -> Shape:
    """Sums that have the same weights share a total."""
    _, _, shape, strides, _, _ = roles["weight"]
    return _collapsed(shape, [*request.dims, *(d for d, s in enumerate(strides) if s == 0)])


def _add_weights(roles: Roles, totals: View, request: Request, scratch: Scratch) -> Job:
    shape = [roles["x"].shape[d] if d in request.dims else n for d, n in enumerate(totals.shape)]
    return scratch.add_up(roles["weight"]._replace(shape=tuple(shape)), totals)


def _mean(roles: Roles, totals: View, request: Request) -> Job:
    term = Term("gelu", request.form, roles["x"].dtype)
    return jobs.reduction(roles | {"divisor": totals}, term, request.dims, 1)


def _sum_into_out(
    roles: Roles, term: Term, request: Request, divisor: int, scratch: Scratch
) -> list[Reduction]:
    """Where that is cheap, first along the axes where g is constant, as the forward pass walks."""
    x, out = roles["x"], roles["out"]
    dims = _ones(out)
    first = [d for d in dims if d in request.dims]
    shape = _collapsed(x.shape, first)
    if (
        shape != out.shape
        and math.prod(x.shape) >= max(_LARGE, _LONG_SUM * math.prod(shape))
        and scratch.used + scratch.bytes_for(shape) <= scratch.room
    ):
        partial = scratch.take(shape)
        stage = jobs.reduction(roles | {"out": partial}, term, first, 1)
        return [stage, scratch.add_up(partial, out, divisor)]
    return [jobs.reduction(roles, term, dims, divisor)]


def _optional_roles(views: Mapping[str, View]) -> Roles:
    rank = len(views["x"].shape)
    roles = ("weight", "bias", "gradient")
    return {role: _broadcast(views[role], rank) for role in roles if role in views}


def _without(roles: Roles, *unwanted: str) -> Roles:
    return {role: view for role, view in roles.items() if role not in unwanted}


def _alike(a: View, b: View) -> bool:
    return a.phase == b.phase and all(
        a.strides[d] == b.strides[d] for d, n in enumerate(a.shape) if n > 1
    )


def _broadcast(view: View, rank: int) -> View:
    """With x's rank, and stride 0 wherever it has size 1."""
    strides = [0 if size == 1 else view.strides[d] for d, size in enumerate(view.shape)]
    added = rank - len(strides)
    shape = (1,) * added + view.shape
    return View(view.array, view.dtype, shape, (0,) * added + (*strides,), view.phase, view.offset)


def _along_x(result: View, request: Request) -> View:
    """An array of the result's shape, with a stride for every axis of x: 0 where reduced."""
    array, dtype, shape, strides, phase, offset = result
    for d in request.dims:
        after = d + request.keepdim
        shape, strides = (*shape[:d], 1, *shape[after:]), (*strides[:d], 0, *strides[after:])
    return View(array, dtype, shape, strides, phase, offset)


def _collapsed(shape: Shape, dims: Sequence[int]) -> Shape:
    return result_shape(shape, dims, keepdim=True)


def _ones(view: View) -> Sequence[int]:
    return [d for d, size in enumerate(view.shape) if size == 1]
