"""The jobs that an operation asks a back end to do.

A *job* is some operands, the axes that they share, and the terms to sum or store. A *term* is what
is computed from one element of each operand. Sizes and strides may be `symbolic`.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from enum import StrEnum
from typing import Literal, NamedTuple

import numpy as np

from .layout import ITEMSIZE, Operand, Role, View, accumulator, dense_strides
from .symbolic import maximum

X, OUT = 0, 1  # Every job's operands start with these two. `position` finds the others.
# No caller sees these arrays. SCRATCH is passed between jobs, PARTIALS between one job's launches.
SCRATCH, PARTIALS = "scratch", "partials"
# The eighths of `memory_budget` that each use may take. The rest is for an allocator's rounding.
SCRATCH_EIGHTHS, PARTIALS_EIGHTHS, SEGMENTS_EIGHTHS = 3, 4, 6
_MIN_FEATURES, _MIN_POOLED_ELEMENTS = 64, 1 << 11  # A smaller batch is not a real model's.


class Axis(NamedTuple):
    size: int
    strides: tuple[int, ...]  # one for each operand


class Term(StrEnum):
    """The formulas are in `numerics.terms`. Stored models hold these values, so keep them."""

    IDENTITY = "identity"
    GELU = "gelu"
    WEIGHT = "weight"  # the weight alone, which a weighted mean adds up beside its terms
    X_GRAD = "x grad"  # the gradient of x or the bias
    WEIGHT_GRAD = "weight grad"  # the gradient of the weight
    SQUARE = "square"
    RESCALED = "rescaled"
    SCALE_GRAD = "gain slope"  # the gradient of a rescaling's scale
    SHIFT_GRAD = "shift slope"  # the gradient of a rescaling's shift
    X_GRAD_VIA_MEAN = "mean slope"  # the gradient of a rescaling's x, if its statistic is a mean
    X_GRAD_VIA_NORM = "norm slope"  # the gradient of a rescaling's x, if its statistic is a norm
    ROOT = "root"  # the square root of a sum of squares
    RESPONSE = "response"  # GRN's scale
    RESPONSE_X_GRAD = "response x grad"  # twice its gradient for the sums of squares
    RESPONSE_WEIGHT_GRAD = "response weight grad"  # its gradient for GRN's weight
    SCALED = "scaled"  # a product, which those gradients need the mean of


class Terms(NamedTuple):
    """A job has a term to sum, a term to store for each element of x, or both."""

    summed: Term | None
    stored: Term | None
    approximate: str  # "none" or "tanh", as in `F.gelu`
    dtype: str  # the dtype whose accuracy the terms keep
    also_summed: Term | None = None  # the term of a second sum, if the back end `fuses` the two

    @property
    def sums(self) -> tuple[Term, ...]:
        return tuple([term for term in (self.summed, self.also_summed) if term])

    @property
    def sums_weights(self) -> bool:
        """Whether the second sum is that of the weights, and divides the first."""
        return self.also_summed == Term.WEIGHT

    @property
    def maskable(self) -> bool:
        """Whether the terms vanish where the weight is zero, so that x need not be read there."""
        return self.summed != Term.WEIGHT_GRAD


class Reduction(NamedTuple):
    """out[kept] = repeats * sum(term[kept, reduced]) / divisor.

    Both groups hold at least one axis, in x's memory order, and no stride of x is negative. A
    stored term goes to STORED, which is laid out as x is. A weighted mean adds up its weights as
    it goes or, if the back end does not fuse that, has their sums as a last operand, DIVISOR.
    """

    operands: tuple[Operand, ...]
    terms: Terms
    kept: tuple[Axis, ...]
    reduced: tuple[Axis, ...]
    repeats: int = 1  # the length of the reduced axes along which no operand varies
    divisor: int = 1
    alpha: float = 1.0  # the factor of each term, in a job that stores one
    empty: float = math.nan  # the result where a sum and the sum of its weights are both 0
    second_offset: int = 0  # the bytes from each sum to the one that is `also_summed`
    kind: Literal["reduction"] = "reduction"


class Elementwise(NamedTuple):
    """out[i] = alpha * term[i], for a dense and aligned out.

    Each operand has `axes` of its own, in out's memory order, merged as far as its strides allow.
    """

    operands: tuple[Operand, ...]
    terms: Terms
    axes: tuple[tuple[Axis, ...], ...]
    unmerged: tuple[tuple[int, tuple[int, ...]], ...]  # each axis's size, and all its strides
    alpha: float
    kind: Literal["elementwise"] = "elementwise"


class Segmented(NamedTuple):
    """Sums over runs of rows, or a result for each row: see `ops.segments`."""

    operands: tuple[Operand, ...]
    terms: Terms
    columns: tuple[Axis, ...]  # all axes but the first: any summed ones, then in out's memory order
    row_strides: tuple[int, ...]  # the strides along the first axis
    rows: int
    sums: int  # the number of runs that the rows are cut into, or 0 for a result for each row
    summed_columns: int  # the number of neighbouring columns that each row's result adds up
    sources: int  # the length of x
    segments: int
    mean: bool  # whether each sum is divided by its length
    divides_terms: bool  # whether each term is divided by that length, as in a mean's gradient
    empty: float = 0.0  # the result of no rows, or where a sum and its DIVISOR are both 0
    checkers: int = 0  # how many workers share the check of the offsets, or 0 for no check
    kind: Literal["segmented"] = "segmented"


# Tell them apart by `kind`: after a reload, a job may meet a planner that has new classes.
Job = Reduction | Elementwise | Segmented


# ---- Forming and inspecting jobs ----


def reduction(
    views: Mapping[Role, View], terms: Terms, dims: Sequence[int], divisor: int | None
) -> Reduction:
    """The job that sums over `dims`, or averages if `divisor` is None. Views have x's rank."""
    operands, operand_strides = [], []
    for role, (array, dtype, _, strides, misalignment, offset) in views.items():
        operands.append(Operand(role, array, dtype, misalignment, offset))
        operand_strides.append(strides)

    kept: list[tuple[int, tuple[int, ...]]] = []
    reduced: list[tuple[int, tuple[int, ...]]] = []
    repeats, shape = 1, views[Role.X].shape
    for d, strides in enumerate(zip(*operand_strides)):  # noqa: B905 (`strict` is slow to pass)
        if (size := shape[d]) == 1:
            continue
        if strides[X] < 0:  # Walk the axis from its other end.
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


def elementwise(views: Mapping[Role, View], terms: Terms, alpha: float) -> Elementwise:
    shape = views[Role.X].shape
    order = [d for d, size in enumerate(shape) if size != 1]
    order.sort(key=views[Role.OUT].strides.__getitem__)
    operands, axes = [], []
    for role, (array, dtype, _, strides, misalignment, offset) in views.items():
        operands.append(Operand(role, array, dtype, misalignment, offset))
        axes.append(merge([(shape[d], (strides[d],)) for d in order], 1))
    unmerged = [(shape[d], tuple([view.strides[d] for view in views.values()])) for d in order]
    return Elementwise(tuple(operands), terms, tuple(axes), tuple(unmerged), alpha)


def bare_sum(dtype: str) -> Terms:
    """The terms of a plain sum of weights or partial sums, kept in `dtype`'s accumulator."""
    return Terms(Term.IDENTITY, None, "none", accumulator(dtype))


def position(operands: Iterable[Operand], role: Role) -> int:
    """Which of a job's operands has this role, or -1."""
    for k, operand in enumerate(operands):
        if operand.role == role:
            return k
    return -1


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
            inner, inner_strides = merged[-1]
            if strides[X] == inner * inner_strides[X] and strides == scaled(inner_strides, inner):
                merged[-1] = Axis(inner * size, inner_strides)
                continue
        merged.append(Axis(size, strides))
    return tuple(merged) or (Axis(1, (0,) * operands),)


def scaled(strides: tuple[int, ...], factor: int) -> tuple[int, ...]:
    return tuple([stride * factor for stride in strides])


def memory_order(axis: tuple[int, tuple[int, ...]]) -> float:
    # An expanded axis goes last, so that neighbours in the order are neighbours in memory.
    return axis[1][X] or math.inf


def pools_sequences(operands: Sequence[Operand], axes: Sequence[Axis]) -> bool:
    """Whether the axes are the features, length and batch of a model's pooling over that length.

    Any weight is then one number for each position, and any bias one for each feature. The length
    changes with every batch, so such a job is planned alike at all sizes, to compile few kernels.
    """
    if len(axes) not in (2, 3):
        return False
    features, length = axes[:2]
    for k, operand in enumerate(operands):
        if operand.role == Role.WEIGHT and (features.strides[k] or not length.strides[k]):
            return False
        per_feature = operand.role in (Role.BIAS, Role.GRAD_OUTPUT)
        if per_feature and (length.strides[k] or not features.strides[k]):
            return False
    is_toy = (features.size < _MIN_FEATURES) | (count(axes) < _MIN_POOLED_ELEMENTS)
    return not is_toy and 0 < features.strides[X] < length.strides[X]


def is_pooling(job: Reduction) -> bool:
    if job.terms.summed not in (Term.GELU, Term.X_GRAD) or len(job.reduced) > 1:
        return False
    return pools_sequences(job.operands, (job.kept[0], *job.reduced, *job.kept[1:]))


# ---- Scratch, and splitting a sum into parts ----


def memory_budget(x_bytes: int, eighths: int) -> int:
    """Some eighths of the scratch that the docs allow a call: 8 MiB or 1% of x, if that is more."""
    return maximum(8 << 20, x_bytes // 100) * eighths // 8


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
    axes = job.kept if job.kind == "reduction" else (*job.columns, Axis(job.sums, job.row_strides))
    span = sum([(size - 1) * maximum(strides[OUT], 0) for size, strides in axes])
    return out.offset + span + ITEMSIZE[out.dtype]


def max_parts(job: Reduction) -> int:
    """The most parts that each sum may be split into within the memory budget."""
    x_bytes = count(job.kept) * count(job.reduced) * ITEMSIZE[job.operands[X].dtype]
    return maximum(memory_budget(x_bytes, PARTIALS_EIGHTHS) // partial_bytes(job), 1)


def split(job: Reduction, parts: int) -> tuple[Reduction, Reduction]:
    """Two jobs: one into `parts` dense arrays of partial sums, and one that adds those up."""
    dtype = accumulator(job.terms.dtype)
    dense = dense_strides([axis.size for axis in job.kept[::-1]], ITEMSIZE[dtype])[::-1]
    # The operands of the term go to the first pass, and a divisor to the second.
    end = len(job.operands) - (job.operands[-1].role == Role.DIVISOR)
    into_partials, from_partials = [], []
    for a, (size, strides) in enumerate(job.kept):
        into_partials.append(Axis(size, (strides[X], dense[a], *strides[OUT + 1 : end])))
        from_partials.append((size, (dense[a], strides[OUT], *strides[end:])))
    second_offset = count(job.kept) * ITEMSIZE[dtype] if job.terms.also_summed else 0
    if job.terms.also_summed and not job.terms.sums_weights:
        # The two results become one more axis.
        from_partials.append((2, (second_offset, job.second_offset)))
    first = Reduction(
        (job.operands[X], Operand(Role.OUT, PARTIALS, dtype), *job.operands[OUT + 1 : end]),
        job.terms,
        tuple(into_partials),
        tuple([Axis(size, strides[:end]) for size, strides in job.reduced]),
        alpha=job.alpha,
        second_offset=second_offset,
    )
    operands = Operand(Role.X, PARTIALS, dtype), job.operands[OUT], *job.operands[end:]
    terms, part_strides = bare_sum(dtype), (partial_bytes(job), *[0] * (len(operands) - 1))
    if job.terms.sums_weights:  # The weights' partial sums are laid out as the terms' are.
        operands += (Operand(Role.WEIGHT, PARTIALS, dtype).moved(second_offset),)
        terms = terms._replace(also_summed=Term.WEIGHT)
        part_strides += (part_strides[X],)
        from_partials = [(size, (*strides, strides[X])) for size, strides in from_partials]
    kept, reduced = merge(from_partials, len(operands)), (Axis(parts, part_strides),)
    return first, job._replace(operands=operands, terms=terms, kept=kept, reduced=reduced)


# ---- Segmented jobs ----

# The index through which each operand's rows are read. If a job lacks it, edge k reads row k.
INDEXED_BY = {Role.X: Role.SOURCE} | dict.fromkeys(
    (Role.GRAD_OUTPUT, Role.WEIGHT_SUM, Role.MEAN), Role.INDEX
)


def seam_bytes(job: Segmented) -> int:
    """The scratch for one *seam*, where two workers' shares of rows meet: two rows of sums."""
    return 2 * count(job.columns) * ITEMSIZE[accumulator(job.terms.dtype)]


def seam_budget(job: Segmented) -> int:
    """The most bytes that the seams of a job may take."""
    itemsize = min(ITEMSIZE[job.terms.dtype], ITEMSIZE[job.operands[X].dtype])
    return memory_budget(job.rows * count(job.columns) * itemsize, SEGMENTS_EIGHTHS)


def empty_bits(job: Segmented) -> int:
    """A 64-bit word that is filled with copies of `job.empty`, in the result's dtype."""
    value, dtype = job.empty, job.operands[OUT].dtype
    with np.errstate(over="ignore"):
        element = np.array(value).astype("float32" if dtype == "bfloat16" else dtype)
    if dtype == "bfloat16":  # the upper half of a float32, rounded to nearest even
        bits = int(element.view(np.uint32))
        element = np.array((bits + 0x7FFF + (bits >> 16 & 1)) >> 16, np.uint16)
    return int.from_bytes(element.tobytes() * (8 // element.itemsize), "little", signed=True)
