"""A job as data for the general kernel."""

import functools
from typing import NamedTuple

from ...core import jobs
from ...core.jobs import PARTIALS, Axis, Elementwise, Reduction, Term, Terms, X
from ...core.operands import ITEMSIZE, Role, accumulator, ceil_div
from ...core.symbolic import maximum, where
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
        return *self.read, Role.OUT, Role.STORED


# Second passes and the counts of masks, for which a large input should wait as little as it can.
BARE = Repertoire((Term.IDENTITY,), (Role.X,))
_SUMS = Repertoire(
    (Term.GELU, Term.IDENTITY, Term.SLOPE, Term.WEIGHT_SLOPE),
    (Role.X, Role.WEIGHT, Role.BIAS, Role.INCOMING, Role.TOTAL, Role.CENTRE),
)
_RESCALING = Repertoire(
    (Term.SQUARE, Term.RESCALED, Term.GAIN_SLOPE, Term.MEAN_SLOPE, Term.NORM_SLOPE),
    (Role.X, Role.INCOMING, Role.GAIN, Role.SHIFT, Role.NORM),
)
REPERTOIRES: dict[Term | None, Repertoire] = {
    one.terms[0]: one for one in (BARE, _SUMS, _RESCALING)
}


class Arguments(NamedTuple):
    part_stride: Int64  # bytes between the sums of one part and the next
    second_offset: Int64  # from a partial sum to the total of its weights
    dtypes: Int64
    itemsizes: Int64  # 0 for an operand that the job lacks
    kept: Axes
    reduced: Axes
    slots: Index
    steps: Index
    part_steps: Index
    slices_log2: Int32
    summed: Int32  # which term, or for `BARE` which dtype
    stored: Int32
    counts: Int32
    repeats: Real
    divisor: Real
    scale: Real
    empty: Real


def plan(job: Reduction | Elementwise, tuning: Tuning) -> tuple[Launch, ...]:
    if job.kind == "elementwise":
        job = _as_sums_of_one_term(job)
    work = walks.measure(job, "strided", tuning)
    depth, most_steps = 1, tuning.most_general_steps
    if _repertoire(job) is BARE:
        depth, most_steps = BARE_DEPTH, tuning.most_small_steps
    # A second pass reads the only scratch there is, and so cannot be split again.
    most_parts = 1 if job.operands[X].array == PARTIALS else jobs.most_parts(job)
    walk = walks.small(work, depth, most_steps, most_parts, tuning)
    if walk.parts == 1:
        return (_launch(job, work, walk, tuning),)
    first, second = jobs.split(job, walk.parts)
    return _launch(first, work, walk, tuning, jobs.partial_bytes(job)), *plan(second, tuning)


def bare_dtypes(real: str) -> tuple[str, ...]:
    """Those of partial sums and of the usual masks."""
    return real, "bool", "int64", "bfloat16"


def _repertoire(job: Reduction) -> Repertoire:
    if job.terms.summed == Term.IDENTITY:
        is_bare = len(job.reduced) == 1 and job.operands[X].dtype in bare_dtypes(job.terms.dtype)
        return BARE if is_bare else _SUMS
    return _SUMS if job.terms.summed in _SUMS.terms else _RESCALING


def _as_sums_of_one_term(job: Elementwise) -> Reduction:
    terms, operands = job.terms._replace(summed=job.terms.stored, stored=None), job.operands
    kept, one_step = (jobs.merge(axes, len(operands)) for axes in (job.unmerged, ()))
    return Reduction(operands, terms, kept, one_step, scale=job.scale)


def _launch(
    job: Reduction, work: walks.Work, walk: walks.Walk, tuning: Tuning, part_stride: int = 0
) -> Launch:
    (summed, stored, form, dtype, _), (_, _, across, slices, groups, parts, cuts) = job.terms, walk
    repertoire, real = _repertoire(job), accumulator(dtype)
    terms, roles = repertoire.terms, repertoire.roles
    dtypes = itemsizes = 0
    columns = [-1] * len(roles)  # of a job's strides, to which a 0 is added for those it lacks
    for k, operand in enumerate(job.operands):
        at = roles.index(operand.role)
        columns[at] = k
        dtypes |= DTYPES.index(operand.dtype) << FIELD_BITS * at
        itemsizes |= ITEMSIZE[operand.dtype] << FIELD_BITS * at
    rank = ceil_div(max(len(job.kept), len(job.reduced)), _RANK) * _RANK
    case = (
        bare_dtypes(real).index(job.operands[X].dtype)
        if repertoire is BARE
        else terms.index(summed)
    )

    def for_all_roles(axes: tuple[Axis, ...]) -> tuple[Axis, ...]:
        own = [Axis(size, (*map((*strides, 0).__getitem__, columns),)) for size, strides in axes]
        return *own, *[Axis(1, (0,) * len(roles))] * (rank - len(axes))

    bits = index_bits(maximum(work.slots, work.terms), job.kept + job.reduced, tuning)
    return Launch(
        _variant(repertoire, form, real, bits, rank),
        job.operands,
        (ceil_div(work.slots, across * groups), parts),
        (across, slices * groups),
        where(slices > 1, across * (slices * groups) * (2 * ITEMSIZE[real]), 0),
        Arguments(
            *(part_stride, job.second_offset, dtypes, itemsizes),
            *(for_all_roles(job.kept), for_all_roles(job.reduced)),
            *(work.slots, work.steps, cuts[1], slices.bit_length() - 1),
            *(case, terms.index(stored or summed), job.terms.counts),
            *(job.repeats, job.divisor, job.scale, job.empty),
        ),
        parts * part_stride,
    )


@functools.cache
def _variant(repertoire: Repertoire, form: str, real: str, bits: int, rank: int) -> Variant:
    """The first of its terms stands for a repertoire."""
    accesses = tuple([Access(role, real) for role in repertoire.roles])
    terms = Terms(repertoire.terms[0], None, form, real)
    return Variant("general", terms, accesses, index_bits=bits, ranks=(rank, rank))
