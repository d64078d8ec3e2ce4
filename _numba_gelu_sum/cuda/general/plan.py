"""A job as data for the general kernel."""

import functools
from bisect import bisect_right
from itertools import accumulate, pairwise
from operator import mul
from typing import NamedTuple

from ...core import jobs
from ...core.jobs import PARTIALS, Axis, Elementwise, Reduction, Term, Terms, X, count
from ...core.operands import ITEMSIZE, Role, accumulator, ceil_div
from .. import walks
from ..launches import Access, Axes, Index, Int32, Int64, Launch, Real, Variant, index_bits
from ..tuning import Tuning

DTYPES = (*ITEMSIZE,)  # the kernel knows each by its position, as it does roles and terms
FIELD_BITS = 4  # for each role, in `dtypes` and `itemsizes`
BARE_DEPTH = 8  # loads in flight, where there is nothing to do but add them up
_RANK = 4  # each group is padded to a multiple of so many axes


class Repertoire(NamedTuple):
    """All that one variant can do. One for everything would be slower to compile and to run."""

    terms: tuple[Term, ...]
    read: tuple[Role, ...]  # for each term

    @property
    def roles(self) -> tuple[Role, ...]:
        return *self.read, Role.DIVISOR, Role.OUT, Role.STORED


_SUMS = Repertoire(
    (Term.IDENTITY, Term.GELU, Term.SLOPE, Term.WEIGHT_SLOPE),
    (Role.X, Role.WEIGHT, Role.BIAS, Role.INCOMING, Role.TOTAL, Role.CENTRE),
)
_RESCALING = Repertoire(
    (Term.SQUARE, Term.RESCALED, Term.GAIN_SLOPE, Term.MEAN_SLOPE, Term.NORM_SLOPE),
    (Role.X, Role.INCOMING, Role.GAIN, Role.SHIFT, Role.NORM),
)
REPERTOIRES: dict[Term | None, Repertoire] = {
    term: one for one in (_SUMS, _RESCALING) for term in one.terms
}


class Arguments(NamedTuple):
    part_stride: Int64  # bytes between the sums of one part and the next
    dtypes: Int64
    itemsizes: Int64  # 0 for an operand that the job lacks
    kept: Axes
    reduced: Axes
    slots: Index
    steps: Index
    part_steps: Index
    slices_log2: Int32
    summed: Int32
    stored: Int32
    bare_loop: Int32
    repeats: Real
    divisor: Real
    scale: Real
    empty: Real


def plan(job: Reduction | Elementwise, tuning: Tuning) -> tuple[Launch, ...]:
    if job.kind == "elementwise":
        job = _as_sums_of_one_term(job)
    work = walks.measure(job, "strided", tuning)
    depth = BARE_DEPTH if _bare_loop(job) >= 0 else 1
    # A second pass reads the only scratch there is, and so cannot be split again.
    most_parts = 1 if job.operands[X].array == PARTIALS else jobs.most_parts(job)
    walk = walks.small(work, depth, most_parts, tuning)
    if walk.parts == 1:
        return (_launch(job, work, walk, tuning),)
    first, second = jobs.split(job, walk.parts)
    return _launch(first, work, walk, tuning, jobs.partial_bytes(job)), *plan(second, tuning)


def bare_dtypes(real: str) -> tuple[str, ...]:
    """Those of partial sums and of the usual masks, for which the kernel has a quicker loop."""
    return real, "bool", "int64", "bfloat16"


def _bare_loop(job: Reduction) -> int:
    """Which of those loops can do the job, or -1."""
    dtypes, x = bare_dtypes(job.terms.dtype), job.operands[X].dtype
    bare = job.terms.summed == Term.IDENTITY and len(job.reduced) == 1 and x in dtypes
    return dtypes.index(x) if bare else -1


def _as_sums_of_one_term(job: Elementwise) -> Reduction:
    terms, operands = job.terms._replace(summed=job.terms.stored, stored=None), job.operands
    kept, one_step = (jobs.merge(axes, len(operands)) for axes in (_shared_axes(job), []))
    return Reduction(operands, terms, kept, one_step, scale=job.scale)


def _shared_axes(job: Elementwise) -> list[tuple[int, tuple[int, ...]]]:
    """With a stride for every operand. One ends wherever one of any operand's own axes does."""
    starts = [[*accumulate([axis.size for axis in own], mul, initial=1)] for own in job.axes]
    shared = []
    for start, end in pairwise(sorted({start for own in starts for start in own})):
        strides = []
        for own, axes in zip(starts, job.axes, strict=True):
            a = bisect_right(own, start) - 1
            strides.append(axes[a].strides[0] * (start // own[a]))
        shared.append((end // start, tuple(strides)))
    return shared


def _launch(
    job: Reduction, work: walks.Work, walk: walks.Walk, tuning: Tuning, part_stride: int = 0
) -> Launch:
    (summed, stored, form, dtype, _), (_, _, across, slices, groups, parts, cuts) = job.terms, walk
    terms, roles, real = REPERTOIRES[summed].terms, REPERTOIRES[summed].roles, accumulator(dtype)
    dtypes = itemsizes = 0
    columns = [-1] * len(roles)  # of a job's strides, to which a 0 is added for those it lacks
    for k, operand in enumerate(job.operands):
        at = roles.index(operand.role)
        columns[at] = k
        dtypes |= DTYPES.index(operand.dtype) << FIELD_BITS * at
        itemsizes |= ITEMSIZE[operand.dtype] << FIELD_BITS * at
    rank = ceil_div(max(len(job.kept), len(job.reduced)), _RANK) * _RANK

    def for_all_roles(axes: tuple[Axis, ...]) -> tuple[Axis, ...]:
        own = [Axis(size, (*map((*strides, 0).__getitem__, columns),)) for size, strides in axes]
        return *own, *[Axis(1, (0,) * len(roles))] * (rank - len(axes))

    bits = index_bits(max(work.slots, count(job.reduced)), job.kept + job.reduced, tuning)
    return Launch(
        _variant(terms[0], form, real, bits, rank),
        job.operands,
        (ceil_div(work.slots, across * groups), parts),
        (across, slices * groups),
        across * slices * groups * ITEMSIZE[real] if slices > 1 else 0,
        Arguments(
            *(part_stride, dtypes, itemsizes, for_all_roles(job.kept), for_all_roles(job.reduced)),
            *(work.slots, work.steps, cuts[1], slices.bit_length() - 1),
            *(terms.index(summed), terms.index(stored or summed), _bare_loop(job)),
            *(job.repeats, job.divisor, job.scale, job.empty),
        ),
        parts * part_stride,
    )


@functools.cache
def _variant(first: Term, form: str, real: str, bits: int, rank: int) -> Variant:
    """The first of its terms stands for a repertoire."""
    accesses = tuple([Access(role, real) for role in REPERTOIRES[first].roles])
    terms = Terms(first, None, form, real)
    return Variant("general", terms, accesses, index_bits=bits, ranks=(rank, rank))
