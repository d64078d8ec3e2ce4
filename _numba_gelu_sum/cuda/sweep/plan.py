"""A sweep's launches."""

from typing import NamedTuple

from ...core import jobs
from ...core.jobs import OUT, Axis, Reduction, X, count, merge, scaled
from ...core.operands import ITEMSIZE, PACKET, Role, accumulator, ceil_div
from ...core.symbolic import maximum, where
from .. import launches, walks
from ..general import plan as general
from ..launches import WARP, Access, Axes, Index, Int64, Launch, Real, Variant
from ..tuning import Tuning
from ..walks import Walk, Work


class Arguments(NamedTuple):
    part_stride: Int64  # bytes between the sums of one part and the next, or 0 if there is one
    second_offset: Int64
    kept: Axes  # in slots
    reduced: Axes  # in steps
    columns: Index  # the length of the first kept axis
    slots: Index
    steps: Index  # for ragged rows, their length in elements
    long_parts: Index  # so many parts have `long_steps`, and the rest have `short_steps`
    long_steps: Index
    short_steps: Index
    slices_log2: Index
    output_stride: Index  # bytes between the outputs of a slot
    wide_store: Index  # whether one instruction can store them all
    repeats: Real
    divisor: Real
    scale: Real
    empty: Real


def plan(job: Reduction, family: str, tuning: Tuning) -> tuple[Launch, ...]:
    work, target = walks.measure(job, family, tuning), job.operands[OUT].dtype
    if count(job.kept) * work.terms <= tuning.small_elements:
        depth = tuning.wide_shapes[-1][-1]
        walk = walks.small(work, depth, tuning.most_small_steps, jobs.most_parts(job), tuning)
    else:
        walk = walks.large(job, work, tuning)
    if walk.parts == 1:
        return (launch(job, work, walk, tuning, target),)
    first, second = jobs.split(job, walk.parts)
    first_pass = launch(first, work, walk, tuning, target, jobs.partial_bytes(job))
    return first_pass, *general.plan(second, tuning)


def scatters_stores(job: Reduction, tuning: Tuning) -> bool:
    """Whether the result is a transpose of x, and the sums are too short to hide that."""
    short = count(job.reduced) * ITEMSIZE[job.operands[X].dtype] <= tuning.run_bytes
    first = abs(job.kept[0].strides[OUT])
    return any(abs(axis.strides[OUT]) < first for axis in job.kept) and short


def in_patches(job: Reduction, family: str, tuning: Tuning) -> Reduction:
    """Reorder the slots of a job that `scatters_stores`.

    A warp that follows x scatters its stores, and one that follows the result scatters its loads.
    So it takes a patch: a few slots along x, and then the same few further along the result.
    """
    work, (first, *others) = walks.measure(job, family, tuning), job.kept

    def requests(side: int) -> float:
        """To memory for each output, when the patch has `side` slots along x."""
        return work.steps / (side * work.slot_outputs) + tuning.loads_per_store * side / WARP

    sides = (n for n in range(1, WARP + 1) if first.size % (n * work.slot_outputs) == 0)
    side = min(sides, key=requests)
    if requests(side) >= requests(WARP):
        return job
    size = side * work.slot_outputs
    others.append(Axis(first.size // size, scaled(first.strides, size)))
    others.sort(key=lambda axis: abs(axis.strides[OUT]))
    return job._replace(kept=merge([(size, first.strides), *others], len(job.operands)))


def launch(
    job: Reduction, work: Work, walk: Walk, tuning: Tuning, target: str, part_stride: int = 0
) -> Launch:
    """A first pass stores sums, but with the kernel that could store the result as `target`."""
    family, _, width, slot_outputs, slots, _, terms, steps, _ = work
    lanes, depth, across, slices, groups, parts, cuts = walk
    kept, reduced, out = job.kept, job.reduced, job.operands[OUT]
    along_load = kept + reduced if family in walks.COLUMNS else reduced + kept
    x_way = "shifted" if family == "shifted" else "wide"
    aligned = family in ("columns", "rows")
    x, _, *further = launches.reduction_accesses(job, x_way, width, along_load, aligned)
    accesses = x, Access(Role.OUT, target), *further
    kept = launches.padded(kept, 2) if len(accesses) > 2 else kept
    if family in walks.COLUMNS:
        kept = launches.in_units_of(width, kept)
    elif family != "strided":
        reduced = launches.in_units_of(width, reduced)

    out_size, output_stride = ITEMSIZE[out.dtype], job.kept[0].strides[OUT]
    offsets = out.phase, part_stride, job.second_offset, *[axis.strides[OUT] for axis in kept]
    aligned = launches.all_multiples(offsets, min(PACKET, slot_outputs * out_size))
    wide_store = (output_stride == out_size) & aligned

    thread_bytes = (
        lanes * slot_outputs * len(job.terms.sums) * ITEMSIZE[accumulator(job.terms.dtype)]
    )
    bits = launches.index_bits(maximum(slots * slot_outputs, terms), kept + reduced, tuning)
    ranks, steps = (len(kept), len(reduced)), terms if family == "ragged" else steps
    return Launch(
        Variant(family, job.terms, accesses, width, lanes, depth, bits, ranks, slot_outputs),
        job.operands,
        (ceil_div(slots, across * groups * lanes), parts),
        (across, slices * groups),
        where(slices > 1, across * (slices * groups) * thread_bytes, 0),
        Arguments(
            *(part_stride, job.second_offset, kept, reduced, job.kept[0].size, slots, steps, *cuts),
            *(slices.bit_length() - 1, output_stride, wide_store),
            *(job.repeats, job.divisor, job.scale, job.empty),
        ),
        parts * part_stride,
    )
