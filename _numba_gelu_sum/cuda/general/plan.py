"""A job as data for the general kernel."""

import functools
from typing import NamedTuple

from ...core import jobs
from ...core.jobs import PARTIALS, Axis, Elementwise, Reduction, Term, Terms, X
from ...core.operands import FLOATS, ITEMSIZE, Role, accumulator, ceil_div
from ...core.symbolic import maximum, where
from .. import walks
from ..launches import Access, Axes, Index, Int32, Int64, Launch, Real, Variant, index_bits
from ..tuning import Tuning

# The kernel knows each dtype by its position, as it does roles and terms.
BATCH_DTYPES = *FLOATS, "bool", "int64"
DTYPES = *BATCH_DTYPES, *[dtype for dtype in ITEMSIZE if dtype not in BATCH_DTYPES]
FIELD_BITS = 4  # for each role, in `dtypes` and `itemsizes`
_RANK = 4  # each group is padded to a multiple of so many axes


class Repertoire(NamedTuple):
    """All that one variant can do. One for everything would be slower to compile and to run."""

    terms: tuple[Term, ...]
    read: tuple[Role, ...]  # for each term
    depth: int = 1  # steps in a batch. Batches are quicker, but know one term and one reduced axis.

    @property
    def roles(self) -> tuple[Role, ...]:
        return *self.read, Role.OUT, Role.STORED


_SUMS = Repertoire(
    (Term.SLOPE, Term.WEIGHT_SLOPE, Term.GELU, Term.IDENTITY),
    (Role.X, Role.WEIGHT, Role.BIAS, Role.INCOMING, Role.TOTAL, Role.CENTRE),
)
_RESCALING = Repertoire(
    (
        *(Term.SQUARE, Term.RESCALED, Term.GAIN_SLOPE, Term.MEAN_SLOPE, Term.NORM_SLOPE),
        *(Term.ROOT, Term.RESPONSE),
    ),
    (Role.X, Role.INCOMING, Role.GAIN, Role.SHIFT, Role.NORM),
)
_BARE = Repertoire((Term.IDENTITY,), (Role.X, Role.WEIGHT), depth=8)  # second passes, and counts
_FORWARD = Repertoire((Term.GELU,), (Role.X, Role.WEIGHT, Role.BIAS), depth=4)
REPERTOIRES: dict[Term | None, Repertoire] = {
    one.terms[0]: one for one in (_SUMS, _RESCALING, _BARE, _FORWARD)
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
    summed: Int32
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
    repertoire = _repertoire(job, work, tuning)
    most_steps = tuning.most_small_steps if repertoire.depth > 1 else tuning.most_single_steps
    # A second pass reads the only scratch there is, and so cannot be split again.
    most_parts = 1 if job.operands[X].array == PARTIALS else jobs.most_parts(job)
    walk = walks.small(work, repertoire.depth, most_steps, most_parts, tuning)
    if walk.parts == 1:
        return (_launch(job, repertoire, work, walk, tuning),)
    first, second = jobs.split(job, walk.parts)
    first_pass = _launch(first, repertoire, work, walk, tuning, jobs.partial_bytes(job))
    return first_pass, *plan(second, tuning)


def _repertoire(job: Reduction, work: walks.Work, tuning: Tuning) -> Repertoire:
    term = job.terms.summed
    if len(job.reduced) == 1 and all([one.dtype in BATCH_DTYPES for one in job.operands]):
        if term == Term.IDENTITY:
            return _BARE
        # Tiny sums keep to the kernel that their gradients need anyway.
        many = work.slots * work.terms > tuning.single_elements
        if term == Term.GELU and (work.terms > tuning.single_terms) | many:
            return _FORWARD
    return _SUMS if term in _SUMS.terms else _RESCALING


def _as_sums_of_one_term(job: Elementwise) -> Reduction:
    terms, operands = job.terms._replace(summed=job.terms.stored, stored=None), job.operands
    kept, one_step = (jobs.merge(axes, len(operands)) for axes in (job.unmerged, ()))
    return Reduction(operands, terms, kept, one_step, scale=job.scale)


def _launch(
    job: Reduction,
    repertoire: Repertoire,
    work: walks.Work,
    walk: walks.Walk,
    tuning: Tuning,
    part_stride: int = 0,
) -> Launch:
    (summed, stored, form, dtype, _), (_, _, across, slices, groups, parts, cuts) = job.terms, walk
    terms, roles, real = repertoire.terms, repertoire.roles, accumulator(dtype)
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
            *(terms.index(summed), terms.index(stored or summed), job.terms.counts),
            *(job.repeats, job.divisor, job.scale, job.empty),
        ),
        parts * part_stride,
    )


@functools.cache
def _variant(repertoire: Repertoire, form: str, real: str, bits: int, rank: int) -> Variant:
    """The first of its terms stands for a repertoire."""
    accesses = tuple([Access(role, real) for role in repertoire.roles])
    terms = Terms(repertoire.terms[0], None, form, real)
    return Variant("general", terms, accesses, 1, 1, repertoire.depth, bits, (rank, rank))
