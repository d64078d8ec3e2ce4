"""A job is a list of operands, the axes that they share, and a term to compute from them.

A call with a new shape pays for this file and a planner, so both prefer loops to generators.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

from .operands import ITEMSIZE, Operand, View, accumulator, dense_strides

X, OUT = 0, 1  # every job's operands start with these two
OFFSETS, INCOMING = 2, 3  # and those of a job on segments go on with these
# Two arrays that no caller sees: temporaries between jobs, and between the launches of one job.
SCRATCH, PARTIALS = "scratch", "partials"


class Axis(NamedTuple):
    size: int
    strides: tuple[int, ...]  # one for each operand


class Term(NamedTuple):
    """What is computed from one element of each operand: see `numerics.terms`."""

    function: str  # "gelu", its "slope", or "identity"
    form: str  # "none" or "tanh", as in `approximate`
    dtype: str  # whose accuracy it keeps


class Reduction(NamedTuple):
    """out[kept] = repeats * sum(term[kept, reduced]) / divisor.

    Both groups hold at least one axis, in x's memory order, and no stride of x is negative. Two
    roles are no part of the term. A last operand "divisor" divides each sum as well. An operand
    "gradient", laid out as x is, is written: it gets x's gradient on the way.
    """

    operands: tuple[Operand, ...]
    term: Term
    kept: tuple[Axis, ...]
    reduced: tuple[Axis, ...]
    repeats: int = 1
    divisor: int = 1
    scale: float = 1.0  # of each term, in a job with a "gradient"
    kind: Literal["reduction"] = "reduction"


class Elementwise(NamedTuple):
    """out[i] = scale * term[i], for a dense and aligned out.

    Each operand has axes of its own, in out's memory order, merged as far as its strides allow.
    """

    operands: tuple[Operand, ...]
    term: Term
    axes: tuple[tuple[Axis, ...], ...]
    scale: float
    kind: Literal["elementwise"] = "elementwise"


class Segmented(NamedTuple):
    """Sums of runs of x's rows or, if the term is a "slope", x's gradient: see `segments`."""

    operands: tuple[Operand, ...]
    term: Term
    columns: tuple[Axis, ...]  # all axes but the first, in out's memory order
    steps: tuple[int, ...]  # the strides along the first
    rows: int
    segments: int
    mean: bool
    empty: int = 0  # the bits of an empty segment's result, repeated to fill 64
    kind: Literal["segmented"] = "segmented"


# Tell them apart by `kind`: after a reload, a job may meet a planner that has new classes.
Job = Reduction | Elementwise | Segmented


def count(axes: Iterable[Axis]) -> int:
    positions = 1
    for axis in axes:
        positions *= axis.size
    return positions


def merge(axes: Iterable[tuple[int, tuple[int, ...]]], operands: int) -> tuple[Axis, ...]:
    """Join each axis to the one before it where, in every operand, one stride walks both."""
    merged: list[Axis] = []
    for size, strides in axes:
        if size == 0:
            return (Axis(0, (0,) * operands),)
        if size == 1:
            continue
        if merged:
            inner, steps = merged[-1]
            if strides[X] == inner * steps[X] and strides == scaled(steps, inner):
                merged[-1] = Axis(inner * size, steps)
                continue
        merged.append(Axis(size, strides))
    return tuple(merged) or (Axis(1, (0,) * operands),)


def scaled(strides: tuple[int, ...], factor: int) -> tuple[int, ...]:
    return tuple([stride * factor for stride in strides])


def reduction(
    views: Mapping[str, View], term: Term, dims: Sequence[int], divisor: int | None
) -> Reduction:
    """`views` gives each role a stride for every axis of x. No divisor means a mean."""
    operands, columns = [], []
    for role, (array, dtype, _, strides, phase, offset) in views.items():
        operands.append(Operand(role, array, dtype, phase, offset))
        columns.append(strides)

    kept: list[tuple[int, tuple[int, ...]]] = []
    reduced: list[tuple[int, tuple[int, ...]]] = []
    repeats, shape = 1, views["x"].shape
    for d, strides in enumerate(zip(*columns)):  # noqa: B905 (`strict` is slow to pass)
        size = shape[d]
        if strides[X] < 0:  # walk it from its other end
            operands = [o.moved((size - 1) * s) for o, s in zip(operands, strides, strict=True)]
            strides = scaled(strides, -1)
        if d not in dims:
            kept.append((size, strides))
        elif size and not any(strides):
            repeats *= size
        else:
            reduced.append((size, strides))

    kept.sort(key=memory_order)
    reduced.sort(key=memory_order)
    summed = merge(reduced, len(operands))
    if divisor is None:
        repeats, divisor = 1, count(summed)
    return Reduction(tuple(operands), term, merge(kept, len(operands)), summed, repeats, divisor)


def elementwise(views: Mapping[str, View], term: Term, scale: float) -> Elementwise:
    shape = views["x"].shape
    order = sorted(range(len(shape)), key=views["out"].strides.__getitem__)
    operands, axes = [], []
    for role, (array, dtype, _, strides, phase, offset) in views.items():
        operands.append(Operand(role, array, dtype, phase, offset))
        axes.append(merge([(shape[d], (strides[d],)) for d in order], 1))
    return Elementwise(tuple(operands), term, tuple(axes), scale)


def partial_bytes(job: Reduction) -> int:
    """The scratch that one part of a split reduction fills."""
    return count(job.kept) * ITEMSIZE[accumulator(job.term.dtype)]


def scratch_end(job: Job) -> int:
    """How much of the scratch must exist for this job to write its result."""
    out = job.operands[OUT]
    if out.array != SCRATCH or job.kind != "reduction":
        return 0
    reach = sum([(size - 1) * max(strides[OUT], 0) for size, strides in job.kept])
    return out.offset + reach + ITEMSIZE[out.dtype]


def most_parts(job: Reduction) -> int:
    """How far a reduction may be split within the memory promise, with room for rounding."""
    x_bytes = count(job.kept) * count(job.reduced) * ITEMSIZE[job.operands[X].dtype]
    return max(4 << 20, x_bytes // 200) // partial_bytes(job) or 1


def split(job: Reduction, parts: int) -> tuple[Reduction, Reduction]:
    """Two passes: into `parts` dense arrays of partial sums, and from those into the result."""
    dtype = accumulator(job.term.dtype)
    dense = dense_strides([axis.size for axis in job.kept[::-1]], ITEMSIZE[dtype])[::-1]
    # The operands of the term go to the first pass, and a divisor to the second.
    end = len(job.operands) - (job.operands[-1].role == "divisor")
    into_partials, from_partials = [], []
    for a, (size, strides) in enumerate(job.kept):
        into_partials.append(Axis(size, (strides[X], dense[a], *strides[OUT + 1 : end])))
        from_partials.append((size, (dense[a], strides[OUT], *strides[end:])))
    first = Reduction(
        (job.operands[X], Operand("out", PARTIALS, dtype), *job.operands[OUT + 1 : end]),
        job.term,
        tuple(into_partials),
        tuple([Axis(size, strides[:end]) for size, strides in job.reduced]),
        scale=job.scale,
    )
    operands = Operand("x", PARTIALS, dtype), job.operands[OUT], *job.operands[end:]
    second = Reduction(
        operands,
        Term("identity", "none", dtype),
        merge(from_partials, len(operands)),
        (Axis(parts, (partial_bytes(job), *[0] * (len(operands) - 1))),),
        job.repeats,
        job.divisor,
    )
    return first, second


def memory_order(axis: tuple[int, tuple[int, ...]]) -> float:
    # An expanded axis goes last, so that neighbours in the order are neighbours in memory.
    return axis[1][X] or math.inf
