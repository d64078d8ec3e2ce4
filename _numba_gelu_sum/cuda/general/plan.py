"""A job as data for the general kernel."""

from bisect import bisect_right
from itertools import accumulate, pairwise
from operator import mul
from typing import NamedTuple

from ...core import jobs
from ...core.jobs import PARTIALS, Axis, Elementwise, Reduction, Term, Terms, X, count
from ...core.operands import ITEMSIZE, Role, accumulator, ceil_div
from ..launches import Access, Axes, Index, Int32, Int64, Launch, Real, Variant, index_bits
from ..sweep import walks
from ..tuning import Tuning

# The kernel knows each of these by its position here.
READ = Role.X, Role.WEIGHT, Role.BIAS, Role.INCOMING, Role.TOTAL, Role.CENTRE  # for each term
ROLES = *READ, Role.DIVISOR, Role.OUT, Role.STORED
DTYPES, TERMS = (*ITEMSIZE,), (*Term,)
FIELD_BITS = 4  # for each role, in `dtypes` and `itemsizes`
BARE_DEPTH = 8  # loads in flight, where there is nothing to do but add them up
_RANK = 4  # each group is padded to a multiple of so many axes
_NO_AXIS = Axis(1, (0,) * len(ROLES))
_ACCESSES = {real: tuple(Access(role, real) for role in ROLES) for real in ("float32", "float64")}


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
    bare: Int32  # whether x holds sums already, along one axis
    repeats: Real
    divisor: Real
    scale: Real
    empty: Real


def plan(job: Reduction | Elementwise, tuning: Tuning) -> tuple[Launch, ...]:
    if job.kind == "elementwise":
        job = _as_sums_of_one_term(job)
    work = walks.measure(job, "strided", tuning)
    depth = BARE_DEPTH if _is_bare(job) else 1
    # A second pass reads the only scratch there is, and so cannot be split again.
    most_parts = 1 if job.operands[X].array == PARTIALS else jobs.most_parts(job)
    walk = walks.small(work, depth, most_parts, tuning)
    if walk.parts == 1:
        return (_launch(job, work, walk, tuning),)
    first, second = jobs.split(job, walk.parts)
    return _launch(first, work, walk, tuning, jobs.partial_bytes(job)), *plan(second, tuning)


def _is_bare(job: Reduction) -> bool:
    summed, _, _, dtype = job.terms
    return (summed, job.operands[X].dtype, len(job.reduced)) == (Term.IDENTITY, dtype, 1)


def _as_sums_of_one_term(job: Elementwise) -> Reduction:
    """An axis ends wherever one of any operand's own does."""
    starts = [[*accumulate([axis.size for axis in own], mul, initial=1)] for own in job.axes]
    cuts, kept = sorted({cut for own in starts for cut in own}), []
    for cut, end in pairwise(cuts):
        strides = []
        for own, axes in zip(starts, job.axes, strict=True):
            a = bisect_right(own, cut) - 1
            strides.append(axes[a].strides[0] * (cut // own[a]))
        kept.append((end // cut, tuple(strides)))
    terms, operands = job.terms._replace(summed=job.terms.stored, stored=None), job.operands
    one_step = jobs.merge([], len(operands))
    return Reduction(operands, terms, jobs.merge(kept, len(operands)), one_step, scale=job.scale)


def _launch(
    job: Reduction, work: walks.Work, walk: walks.Walk, tuning: Tuning, part_stride: int = 0
) -> Launch:
    dtypes = itemsizes = 0
    columns = [-1] * len(ROLES)  # of a job's strides, to which a 0 is added for those it lacks
    for k, operand in enumerate(job.operands):
        at = ROLES.index(operand.role)
        columns[at] = k
        dtypes |= DTYPES.index(operand.dtype) << FIELD_BITS * at
        itemsizes |= ITEMSIZE[operand.dtype] << FIELD_BITS * at
    rank = ceil_div(max(len(job.kept), len(job.reduced)), _RANK) * _RANK

    def for_all_roles(axes: tuple[Axis, ...]) -> tuple[Axis, ...]:
        own = [Axis(size, (*map((*strides, 0).__getitem__, columns),)) for size, strides in axes]
        return *own, *[_NO_AXIS] * (rank - len(axes))

    (summed, stored, form, dtype), (_, _, across, slices, groups, parts, cuts) = job.terms, walk
    real = accumulator(dtype)
    bits = index_bits(max(work.slots, count(job.reduced)), job.kept + job.reduced, tuning)
    accesses, terms = _ACCESSES[real], Terms(None, None, form, real)
    return Launch(
        Variant("general", terms, accesses, index_bits=bits, ranks=(rank, rank)),
        job.operands,
        (ceil_div(work.slots, across * groups), parts),
        (across, slices * groups),
        across * slices * groups * ITEMSIZE[real] if slices > 1 else 0,
        Arguments(
            *(part_stride, dtypes, itemsizes, for_all_roles(job.kept), for_all_roles(job.reduced)),
            *(work.slots, work.steps, cuts[1], slices.bit_length() - 1),
            *(TERMS.index(summed), TERMS.index(stored or summed), _is_bare(job)),
            *(job.repeats, job.divisor, job.scale, job.empty),
        ),
        parts * part_stride,
    )
