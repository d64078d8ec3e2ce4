"""The jobs that a forward or a backward pass over whole axes consists of.

The result sums GELU over the reduced axes. The gradient of an input sums a slope over the axes
where that input is constant, so x's is stored as it is. A weighted mean's gradient first adds
up the weights.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from . import jobs
from .jobs import Job, Reduction, Term, Terms
from .operands import Role, View, broadcast, result_shape, working_dtype
from .scratch import Roles, Scratch, Shape, constant_axes
from .symbolic import maximum

Fuses = Callable[[Reduction], bool]  # see `program.Backend`
_LARGE = 1 << 18  # elements of x, from which two stages pay
_LONG_SUM, _FEW_SUMS = 16, 1 << 16  # either makes the first stage's results cheap to store


class Request(NamedTuple):
    """What the caller asked for, named as in the operators' schemas."""

    divisor: int | None  # 1 for a sum and None for a mean. A shard of a mean gets the whole count.
    dim: tuple[int, ...]  # once checked, in rising order
    keepdim: bool
    approximate: str
    empty: float = math.nan  # the mean of no weight

    @property
    def mean(self) -> bool:
        return self.divisor is None


def forward(views: Mapping[str, View], request: Request, fuses: Fuses) -> list[Job]:
    """From x, and any weight and bias, to out."""
    x = views["x"]
    if 0 in views["out"].shape:
        return []
    terms = Terms(Term.GELU, None, request.approximate, working_dtype(x, views.values()))
    roles = {Role.X: x, Role.OUT: _along_x(views["out"], request)}
    if 0 not in x.shape:
        roles |= _optional_roles(views)
    elif request.mean and not math.isnan(request.empty):  # only a weighted mean knows `empty`
        roles[Role.WEIGHT] = x._replace(strides=(0,) * len(x.shape))
    if not (request.mean and Role.WEIGHT in roles):
        return [jobs.reduction(roles, terms, request.dim, request.divisor)]
    if fuses(job := _counting_mean(roles, terms, request)):
        return [job]
    scratch = Scratch(x, terms.dtype)

    def in_two_jobs(part: Roles) -> list[Job]:
        totals = scratch.take(_totals_shape(part, request))
        return [_add_weights(part, totals, request, scratch), _mean(part, terms, totals, request)]

    return scratch.in_pieces(roles, lambda part: [_totals_shape(part, request)], in_two_jobs)


def backward(
    views: Mapping[str, View],
    request: Request,
    of: str,
    fuses: Fuses,
) -> list[Job]:
    """From those and the incoming gradient to out, the gradient `of` "x", "weight" or "bias".

    A further view, "stored", gets x's as well: in the same job if the back end `fuses` that.
    """
    x, out = views["x"], broadcast(views["out"], len(views["x"].shape))
    gelu = Terms(Term.GELU, None, request.approximate, working_dtype(x, views.values()))
    scratch = Scratch(x, gelu.dtype)
    if 0 in out.shape:
        return []
    if 0 in x.shape:  # a sum of no terms
        return [scratch.add_up(x, out)]
    roles = {Role.X: x, Role.OUT: out, Role.INCOMING: _along_x(views["incoming"], request)}
    roles |= _optional_roles(views)
    weighted_mean = request.mean and Role.WEIGHT in roles
    # A weighted mean is divided by its totals instead.
    divisor = 1 if weighted_mean else request.divisor or math.prod(x.shape[d] for d in request.dim)

    def temporaries(part: Roles) -> list[Shape]:
        if not weighted_mean:
            return []
        centres = [_collapsed(part[Role.X].shape, request.dim)] if of == "weight" else []
        return [_totals_shape(part, request), *centres]

    def gradient(part: Roles, of: str) -> Sequence[Job]:
        if of == "x" and part[Role.X] is x:  # of a slice, it would not be dense
            terms = gelu._replace(summed=None, stored=Term.SLOPE)
            return [jobs.elementwise(part, terms, 1 / divisor)]
        terms = gelu._replace(summed=Term.WEIGHT_SLOPE if of == "weight" else Term.SLOPE)
        if Role.STORED not in part:
            return _sum_into_out(part, terms, request, divisor, scratch)
        used = scratch.used
        both, *rest = _sum_into_out(part, terms._replace(stored=Term.SLOPE), request, 1, scratch)
        if _alike(part[Role.STORED], part[Role.X]) and fuses(both):
            return [both._replace(scale=1 / divisor), *rest]
        scratch.used, alone = used, _without(part, Role.STORED)
        of_x = _without(alone, Role.CENTRE) | {Role.OUT: part[Role.STORED]}
        return [*gradient(of_x, "x"), *gradient(alone, of)]

    def work(part: Roles) -> list[Job]:
        first, added = (
            _totals(part, gelu, request, of, scratch, fuses) if weighted_mean else ([], {})
        )
        return [*first, *gradient(part | added, of)]

    return scratch.in_pieces(roles, temporaries, work)


def _totals(
    roles: Roles, gelu: Terms, request: Request, of: str, scratch: Scratch, fuses: Fuses
) -> tuple[list[Job], Roles]:
    """The jobs that a weighted mean's gradient starts with, and the operands that they add."""
    totals = scratch.take(_totals_shape(roles, request))
    planned, added = [_add_weights(roles, totals, request, scratch)], {Role.TOTAL: totals}
    if of == "weight":  # the mean is computed again, since the result itself was rounded
        added[Role.CENTRE] = scratch.take(_collapsed(roles[Role.X].shape, request.dim))
        inputs = _without(roles, Role.INCOMING, Role.STORED) | {Role.OUT: added[Role.CENTRE]}
        request = request._replace(empty=0.0)
        counting = _counting_mean(inputs, gelu, request)
        planned.append(counting if fuses(counting) else _mean(inputs, gelu, totals, request))
    return planned, added


def _totals_shape(roles: Roles, request: Request) -> Shape:
    """Sums that have the same weights share a total."""
    _, _, shape, strides, _, _ = roles[Role.WEIGHT]
    return _collapsed(shape, [*request.dim, *(d for d, s in enumerate(strides) if s == 0)])


def _add_weights(roles: Roles, totals: View, request: Request, scratch: Scratch) -> Job:
    shape = [roles[Role.X].shape[d] if d in request.dim else n for d, n in enumerate(totals.shape)]
    return scratch.add_up(roles[Role.WEIGHT]._replace(shape=tuple(shape)), totals)


def _mean(roles: Roles, terms: Terms, totals: View, request: Request) -> Job:
    job = jobs.reduction(roles | {Role.DIVISOR: totals}, terms, request.dim, 1)
    return job._replace(empty=request.empty)


def _counting_mean(roles: Roles, terms: Terms, request: Request) -> Reduction:
    """The same with no totals. An axis that only repeats would multiply both of its sums."""
    job = jobs.reduction(roles, terms._replace(also_summed=Term.WEIGHT), request.dim, 1)
    return job._replace(repeats=1, empty=request.empty)


def _sum_into_out(
    roles: Roles, terms: Terms, request: Request, divisor: int, scratch: Scratch
) -> list[Reduction]:
    """Where that is cheap, first along the axes where g is constant, as the forward pass walks."""
    x, out = roles[Role.X], roles[Role.OUT]
    dims = constant_axes(out)
    first = [d for d in dims if d in request.dim]
    shape = _collapsed(x.shape, first)
    if (
        shape != out.shape
        and math.prod(shape) <= maximum(_FEW_SUMS, math.prod(x.shape) // _LONG_SUM)
        and scratch.used + scratch.bytes_for(shape) <= scratch.room
    ):
        used, partial = scratch.used, scratch.take(shape)
        stage = jobs.reduction(roles | {Role.OUT: partial}, terms, first, 1)
        if jobs.is_pooling(stage) or math.prod(x.shape) >= _LARGE:
            return [stage, scratch.add_up(partial, out, divisor)]
        scratch.used = used
    return [jobs.reduction(roles, terms, dims, divisor)]


def _optional_roles(views: Mapping[str, View]) -> Roles:
    rank = len(views["x"].shape)
    roles = Role.WEIGHT, Role.BIAS, Role.STORED
    return {role: broadcast(views[role], rank) for role in roles if role in views}


def _without(roles: Roles, *unwanted: Role) -> Roles:
    return {role: view for role, view in roles.items() if role not in unwanted}


def _alike(a: View, b: View) -> bool:
    return a.phase == b.phase and all(
        a.strides[d] == b.strides[d] for d, n in enumerate(a.shape) if n > 1
    )


def _along_x(result: View, request: Request) -> View:
    """An array of the result's shape, with a stride for every axis of x: 0 where reduced."""
    array, dtype, shape, strides, phase, offset = result
    for d in request.dim:
        after = d + request.keepdim
        shape, strides = (*shape[:d], 1, *shape[after:]), (*strides[:d], 0, *strides[after:])
    return View(array, dtype, shape, strides, phase, offset)


def _collapsed(shape: Shape, dims: Sequence[int]) -> Shape:
    return result_shape(shape, dims, keepdim=True)
