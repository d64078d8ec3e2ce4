"""The jobs of `gelu_rescale`. Each *step* is one pass over x, and is named after its term.

forward    the statistic: a plain mean, or SQUARE; then RESCALED
backward   GAIN_SLOPE, or SHIFT_SLOPE with it; then MEAN_SLOPE or NORM_SLOPE, for x's gradient
"""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

from . import jobs
from .jobs import Job, Reduction, Term, Terms
from .operands import PACKET, Role, View, broadcast, working_dtype

ROLES = {"outer": Role.INCOMING, "scale": Role.GAIN, "shift": Role.SHIFT, "norm": Role.NORM}
# The arrays that each step may be given beside x. "outer" is the gradient of the rescaled result.
ARRAYS: dict[str, list[tuple[str, ...]]] = {
    Term.IDENTITY: [()],  # for the gradient of a scale or a shift that was broadcast
    Term.SQUARE: [()],
    Term.RESCALED: [("scale",), ("scale", "shift")],
    Term.GAIN_SLOPE: [("outer",)],
    Term.SHIFT_SLOPE: [("outer",)],
    Term.MEAN_SLOPE: [("outer", "scale", "shift")],
    Term.NORM_SLOPE: [("outer", "scale", "shift", "norm")],
}
STORED = Term.RESCALED, Term.MEAN_SLOPE, Term.NORM_SLOPE  # the others are summed over `dim`


class Step(NamedTuple):
    """Named as in the operator's schema."""

    term: str
    dim: tuple[int, ...]
    approximate: str


def jobs_of(views: Mapping[str, View], step: Step, fuses: Callable[[Reduction], bool]) -> list[Job]:
    """A summed step keeps x's rank. SHIFT_SLOPE adds a first axis: the gain's sums, and its own."""
    x, out, term = views["x"], views["out"], Term(step.term)
    if 0 in out.shape:
        return []
    rank, second_offset, dtype = len(x.shape), 0, working_dtype(x, views.values())
    if term == Term.SHIFT_SLOPE:
        out, second_offset = (
            out._replace(shape=out.shape[1:], strides=out.strides[1:]),
            out.strides[0],
        )
    roles = {Role.X: x, Role.OUT: broadcast(out, rank)}
    roles |= {role: broadcast(views[name], rank) for name, role in ROLES.items() if name in views}
    if term in STORED:
        count = math.prod([x.shape[d] for d in step.dim])
        return [jobs.elementwise(roles, Terms(None, term, step.approximate, dtype), 1 / count)]
    terms = Terms(Term.GAIN_SLOPE if second_offset else term, None, step.approximate, dtype)
    first = jobs.reduction(roles, terms, step.dim, 1)
    if not second_offset:
        return [first]
    both = first._replace(terms=terms._replace(also_summed=term), second_offset=second_offset)
    if fuses(both):
        return [both]
    second = roles[Role.OUT]._replace(phase=second_offset % PACKET, offset=second_offset)
    alone = {Role.X: views["outer"], Role.OUT: second}
    return [first, jobs.reduction(alone, jobs.bare_sum(dtype), step.dim, 1)]
