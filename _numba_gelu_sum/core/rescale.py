"""The jobs of `gelu_rescale`. Each *step* is one pass over x, and is named after its term.

forward    the statistic: a plain mean, or SQUARE; then RESCALED
backward   GAIN_SLOPE, or SHIFT_SLOPE with it; then MEAN_SLOPE or NORM_SLOPE, for x's gradient

GRN's function of the statistic is a step too, RESPONSE. `GRN` is that with the steps on either side
of it, in one call, for when no gradient needs what lies between them.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

from . import jobs
from .jobs import Job, Term, Terms
from .operands import PACKET, Role, View, broadcast, result_shape, working_dtype
from .passes import Fuses
from .scratch import Scratch

ROLES = {"outer": Role.INCOMING, "scale": Role.GAIN, "shift": Role.SHIFT, "norm": Role.NORM}
GRN = "grn"
# The arrays that each step may be given beside x. "outer" is the gradient of the rescaled result.
ARRAYS: dict[str, list[tuple[str, ...]]] = {
    Term.IDENTITY: [()],  # for the gradient of a scale or a shift that was broadcast
    Term.SQUARE: [()],
    Term.RESCALED: [("scale",), ("scale", "shift")],
    Term.GAIN_SLOPE: [("outer",)],
    Term.SHIFT_SLOPE: [("outer",)],
    Term.MEAN_SLOPE: [("outer", "scale", "shift")],
    Term.NORM_SLOPE: [("outer", "scale", "shift", "norm")],
    Term.RESPONSE: [("scale",)],  # x is the sums of squares, and the scale is GRN's weight
    GRN: [("scale",), ("scale", "shift")],
}
# The others are summed over `dim`.
STORED = Term.RESCALED, Term.MEAN_SLOPE, Term.NORM_SLOPE, Term.RESPONSE, GRN


class Step(NamedTuple):
    """Named as in the operator's schema."""

    term: str
    dim: tuple[int, ...]
    approximate: str
    eps: float = 0.0

    def channel_axis(self, rank: int) -> int:
        """GRN's. Any other axis that its statistic keeps is a batch."""
        return max([d for d in range(rank) if d not in self.dim])


def jobs_of(views: Mapping[str, View], step: Step, fuses: Fuses) -> list[Job]:
    """A summed step keeps x's rank. SHIFT_SLOPE adds a first axis: the gain's sums, and its own."""
    x, out = views["x"], views["out"]
    if 0 in out.shape:
        return []
    if step.term == GRN:
        return _grn(views, step, fuses)
    if (term := Term(step.term)) == Term.RESPONSE:
        return _response(x, views["scale"], out, step, Scratch(x, x.dtype))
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


def _grn(views: Mapping[str, View], step: Step, fuses: Fuses) -> list[Job]:
    x, scratch = views["x"], Scratch(views["x"], views["x"].dtype)
    squares, gains = (scratch.take(result_shape(x.shape, step.dim, True)) for _ in range(2))
    return [
        *jobs_of({"x": x, "out": squares}, step._replace(term=Term.SQUARE), fuses),
        *_response(squares, views["scale"], gains, step, scratch),
        *jobs_of({**views, "scale": gains}, step._replace(term=Term.RESCALED), fuses),
    ]


def _response(squares: View, weight: View, out: View, step: Step, scratch: Scratch) -> list[Job]:
    rank = len(squares.shape)
    channels = [step.channel_axis(rank)]
    mean = scratch.take(result_shape(squares.shape, channels, True))
    roots = Terms(Term.ROOT, None, step.approximate, squares.dtype)
    gains = Terms(None, Term.RESPONSE, step.approximate, working_dtype(squares, [weight]))
    roles = {Role.X: squares, Role.OUT: out, Role.GAIN: broadcast(weight, rank), Role.NORM: mean}
    return [
        jobs.reduction({Role.X: squares, Role.OUT: mean}, roots, channels, None),
        jobs.elementwise(roles, gains, step.eps),
    ]
