"""A job is some operands, the axes that they share, and the terms to compute from them.

Sizes and strides here, and in the planners, may be `symbolic`.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from enum import StrEnum
from typing import Literal, NamedTuple

from .operands import ITEMSIZE, Operand, Role, View, accumulator, dense_strides
from .symbolic import maximum

X, OUT = 0, 1  # every job's operands start with these two. Find the others by their roles.
# Two arrays that no caller sees: temporaries between jobs, and between the launches of one job.
SCRATCH, PARTIALS = "scratch", "partials"
# Their eighths of the memory that a call may take. The rest is for an allocator's rounding.
SCRATCH_SHARE, PARTIALS_SHARE, SEGMENTS_SHARE = 3, 4, 6
_LEAST_FEATURES, _LEAST_POOLED = 64, 1 << 11  # in a real model's batch; the second is elements


class Axis(NamedTuple):
    size: int
    strides: tuple[int, ...]  # one for each operand


class Term(StrEnum):
    """What is computed from one element of each operand: see `numerics.terms`."""

    IDENTITY = "identity"
    GELU = "gelu"
    WEIGHT = "weight"  # itself, which a weighted mean adds up beside its terms
    SLOPE = "slope"  # the derivative by x or the bias
    WEIGHT_SLOPE = "weight slope"  # the derivative by the weight
    SQUARE = "square"
    RESCALED = "rescaled"
    GAIN_SLOPE = "gain slope"  # the derivatives of a rescaled term: by the gain,
    SHIFT_SLOPE = "shift slope"  # by the shift,
    MEAN_SLOPE = "mean slope"  # and by x, with the share that passes through either statistic
    NORM_SLOPE = "norm slope"
    ROOT = "root"  # of a sum of squares
    RESPONSE = "response"  # GRN's gain


class Terms(NamedTuple):
    """A job has a term to sum, a term to store for each element of x, or both."""

    summed: Term | None
    stored: Term | None
    form: str  # "none" or "tanh", as in `approximate`
    dtype: str  # whose accuracy they keep
    also_summed: Term | None = None  # into a second result, by a back end that `fuses` the two

    @property
    def sums(self) -> tuple[Term, ...]:
        return tuple([term for term in (self.summed, self.also_summed) if term])

    @property
    def counts(self) -> bool:
        """Whether the second sum is that of the weights, and divides the first."""
        return self.also_summed == Term.WEIGHT

    @property
    def maskable(self) -> bool:
        """Whether they vanish with the weight, so that x need not be read where that is zero."""
        return self.summed != Term.WEIGHT_SLOPE


class Reduction(NamedTuple):
    """out[kept] = repeats * sum(term[kept, reduced]) / divisor.

    Both groups hold at least one axis, in x's memory order, and no stride of x is negative. A
    stored term goes to STORED, which is laid out as x is. A weighted mean `counts` its weights as
    it goes, or if the back end does not fuse that, has their totals as a last operand, DIVISOR.
    """

    operands: tuple[Operand, ...]
    terms: Terms
    kept: tuple[Axis, ...]
    reduced: tuple[Axis, ...]
    repeats: int = 1
    divisor: int = 1
    scale: float = 1.0  # of each term, in a job that stores one
    empty: float = math.nan  # the result where a sum and the total of its weights are both 0
    second_offset: int = 0  # from each sum to the one that is `also_summed`, in memory
    kind: Literal["reduction"] = "reduction"


class Elementwise(NamedTuple):
    """out[i] = scale * term[i], for a dense and aligned out.

    Each operand has `axes` of its own, in out's memory order, merged as far as its strides allow.
    """

    operands: tuple[Operand, ...]
    terms: Terms
    axes: tuple[tuple[Axis, ...], ...]
    unmerged: tuple[tuple[int, tuple[int, ...]], ...]  # the same, with every operand's stride
    scale: float
    kind: Literal["elementwise"] = "elementwise"


class Segmented(NamedTuple):
    """Sums over runs of rows, or a result for each row: see `segments`."""

    operands: tuple[Operand, ...]
    terms: Terms
    columns: tuple[Axis, ...]  # all axes but the first: those that are folded, then in out's order
    steps: tuple[int, ...]  # the strides along the first
    rows: int
    sums: int  # the runs that the rows are cut into, or 0 for a result for each row
    fold: int  # neighbouring columns that such a result adds up
    sources: int  # the length of x
    segments: int
    mean: bool  # whether each sum is divided by its length,
    spread: bool  # or each term by its segment's
    empty: float = 0.0  # the result of no rows, or where a sum and its DIVISOR are both 0
    checkers: int = 0  # that share the check of the offsets, if there is one
    kind: Literal["segmented"] = "segmented"


# Tell them apart by `kind`: after a reload, a job may meet a planner that has new classes.
Job = Reduction | Elementwise | Segmented


def bare_sum(dtype: str) -> Terms:
    """For adding up weights or partial sums, in the type that elements of `dtype` are added in."""
    return Terms(Term.IDENTITY, None, "none", accumulator(dtype))


def position(operands: Iterable[Operand], role: Role) -> int:
    """Which of a job's operands has this role, or -1."""
    for k, operand in enumerate(operands):
        if operand.role == role:
            return k
    return -1


def pools_sequences(operands: Sequence[Operand], axes: Sequence[Axis]) -> bool:
    """Whether these are the features, length and batch of a model's pooling over that length.

    Any weight is then one number for each position, and any bias one for each feature. The length
    changes at every step, so such a job is planned alike at all sizes, to compile few kernels.
    """
    if len(axes) not in (2, 3):
        return False
    features, length = axes[:2]
    for k, operand in enumerate(operands):
        if operand.role == Role.WEIGHT and (features.strides[k] or not length.strides[k]):
            return False
        per_feature = operand.role in (Role.BIAS, Role.INCOMING)
        if per_feature and (length.strides[k] or not features.strides[k]):
            return False
    is_toy = (features.size < _LEAST_FEATURES) | (count(axes) < _LEAST_POOLED)
    return not is_toy and 0 < features.strides[X] < length.strides[X]


def is_pooling(job: Reduction) -> bool:
    if job.terms.summed not in (Term.GELU, Term.SLOPE) or len(job.reduced) > 1:
        return False
    return pools_sequences(job.operands, (job.kept[0], *job.reduced, *job.kept[1:]))


def memory_budget(x_bytes: int, eighths: int) -> int:
    """A share of what the docs promise: 8 MiB or 1% of x, whichever is more."""
    return maximum(8 << 20, x_bytes // 100) * eighths // 8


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
    views: Mapping[Role, View], terms: Terms, dims: Sequence[int], divisor: int | None
) -> Reduction:
    """`views` gives each role a stride for every axis of x. No divisor means a mean."""
    operands, columns = [], []
    for role, (array, dtype, _, strides, phase, offset) in views.items():
        operands.append(Operand(role, array, dtype, phase, offset))
        columns.append(strides)

    kept: list[tuple[int, tuple[int, ...]]] = []
    reduced: list[tuple[int, tuple[int, ...]]] = []
    repeats, shape = 1, views[Role.X].shape
    for d, strides in enumerate(zip(*columns)):  # noqa: B905 (`strict` is slow to pass)
        if (size := shape[d]) == 1:
            continue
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
    return Reduction(tuple(operands), terms, merge(kept, len(operands)), summed, repeats, divisor)


def elementwise(views: Mapping[Role, View], terms: Terms, scale: float) -> Elementwise:
    shape = views[Role.X].shape
    order = [d for d, size in enumerate(shape) if size != 1]
    order.sort(key=views[Role.OUT].strides.__getitem__)
    operands, axes = [], []
    for role, (array, dtype, _, strides, phase, offset) in views.items():
        operands.append(Operand(role, array, dtype, phase, offset))
        axes.append(merge([(shape[d], (strides[d],)) for d in order], 1))
    unmerged = [(shape[d], tuple([view.strides[d] for view in views.values()])) for d in order]
    return Elementwise(tuple(operands), terms, tuple(axes), tuple(unmerged), scale)


def partial_bytes(job: Reduction) -> int:
    """The scratch that one part of a split reduction fills."""
    sums = count(job.kept) * (2 if job.terms.also_summed else 1)
    return sums * ITEMSIZE[accumulator(job.terms.dtype)]


def scratch_end(job: Job) -> int:
    """How much of the scratch must exist for this job to write its result."""
    out = job.operands[OUT]
    if out.array != SCRATCH:
        return 0
    if job.kind == "elementwise":
        return out.offset + count(job.axes[OUT]) * ITEMSIZE[out.dtype]
    axes = job.kept if job.kind == "reduction" else (*job.columns, Axis(job.sums, job.steps))
    reach = sum([(size - 1) * maximum(strides[OUT], 0) for size, strides in axes])
    return out.offset + reach + ITEMSIZE[out.dtype]


def most_parts(job: Reduction) -> int:
    """How far a reduction may be split within the memory budget."""
    x_bytes = count(job.kept) * count(job.reduced) * ITEMSIZE[job.operands[X].dtype]
    return maximum(memory_budget(x_bytes, PARTIALS_SHARE) // partial_bytes(job), 1)


def split(job: Reduction, parts: int) -> tuple[Reduction, Reduction]:
    """Two passes: into `parts` dense arrays of partial sums, and from those into the result."""
    dtype = accumulator(job.terms.dtype)
    dense = dense_strides([axis.size for axis in job.kept[::-1]], ITEMSIZE[dtype])[::-1]
    # The operands of the term go to the first pass, and a divisor to the second.
    end = len(job.operands) - (job.operands[-1].role == Role.DIVISOR)
    into_partials, from_partials = [], []
    for a, (size, strides) in enumerate(job.kept):
        into_partials.append(Axis(size, (strides[X], dense[a], *strides[OUT + 1 : end])))
        from_partials.append((size, (dense[a], strides[OUT], *strides[end:])))
    second_offset = count(job.kept) * ITEMSIZE[dtype] if job.terms.also_summed else 0
    if job.terms.also_summed and not job.terms.counts:  # the two results become one more axis
        from_partials.append((2, (second_offset, job.second_offset)))
    first = Reduction(
        (job.operands[X], Operand(Role.OUT, PARTIALS, dtype), *job.operands[OUT + 1 : end]),
        job.terms,
        tuple(into_partials),
        tuple([Axis(size, strides[:end]) for size, strides in job.reduced]),
        scale=job.scale,
        second_offset=second_offset,
    )
    operands = Operand(Role.X, PARTIALS, dtype), job.operands[OUT], *job.operands[end:]
    terms, to_next_part = bare_sum(dtype), (partial_bytes(job), *[0] * (len(operands) - 1))
    if job.terms.counts:  # the partial totals lie as the partial sums do
        operands += (Operand(Role.WEIGHT, PARTIALS, dtype).moved(second_offset),)
        terms, to_next_part = (
            terms._replace(also_summed=Term.WEIGHT),
            (*to_next_part, to_next_part[X]),
        )
        from_partials = [(size, (*strides, strides[X])) for size, strides in from_partials]
    kept, reduced = merge(from_partials, len(operands)), (Axis(parts, to_next_part),)
    return first, job._replace(operands=operands, terms=terms, kept=kept, reduced=reduced)


def memory_order(axis: tuple[int, tuple[int, ...]]) -> float:
    # An expanded axis goes last, so that neighbours in the order are neighbours in memory.
    return axis[1][X] or math.inf
