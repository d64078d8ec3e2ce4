"""How a sweep's threads share out its slots and steps."""

from typing import NamedTuple

from ...core import jobs
from ...core.jobs import OUT, PARTIALS, Axis, Reduction, X, count, merge, position, scaled
from ...core.operands import ITEMSIZE, PACKET, Role, accumulator, ceil_div, floor_power_of_two
from .. import launches
from ..launches import WARP, Axes, Index, Int64, Launch, Real, Variant
from ..tuning import Tuning

_COLUMNS = "columns", "shifted"
_MOST_THREADS = 512  # in a block, given its registers
_MOST_PARTS = 1 << 15  # so that gridDim.y holds them after a taper


class Arguments(NamedTuple):
    part_stride: Int64  # bytes between the sums of one part and the next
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


class Work(NamedTuple):
    """A job as a family sees it."""

    family: str
    size: int  # bytes in an element
    width: int
    slot_outputs: int
    slots: int
    inner: int  # slots that lie side by side
    terms: int  # in one sum
    steps: int
    least_slices: int  # that let a warp read whole runs of memory

    @property
    def x_bytes(self) -> int:
        return self.slots * self.steps * self.width * self.size


class Walk(NamedTuple):
    lanes: int
    depth: int
    across: int  # blockDim.x: neighbouring slots
    slices: int
    groups: int  # further slots; blockDim.y is slices * groups
    parts: int
    cuts: tuple[int, int, int]  # long_parts, long_steps, short_steps


def plan(job: Reduction, family: str, tuning: Tuning) -> tuple[Launch, ...]:
    work = measure(job, family, tuning)
    small = count(job.kept) * work.terms <= tuning.small_elements and not _is_second_pass(job)
    walk = (_walk_small if small else walk_large)(job, work, tuning)
    if walk.parts == 1:
        return (launch(job, work, walk, tuning),)
    first, second = jobs.split(job, walk.parts)
    first_pass = launch(first, work, walk, tuning, jobs.partial_bytes(job))
    return first_pass, *plan(second, "strided", tuning)


def measure(job: Reduction, family: str, tuning: Tuning) -> Work:
    size, terms = ITEMSIZE[job.operands[X].dtype], count(job.reduced)
    width = 1 if family == "strided" else PACKET // size
    slot_outputs = width if family in _COLUMNS else 1
    slots = ceil_div(job.kept[0].size, slot_outputs) * count(job.kept[1:])
    inner = ceil_div(launches.inner_outputs(job), slot_outputs)
    steps = terms // (width // slot_outputs)

    # Slices fill out the run of memory that a narrow row of slots leaves, if each has work enough.
    run, least_slices = min(tuning.run_bytes // (width * size), WARP), 1
    if inner < run:
        least_steps = tuning.least_steps * (1 if len(job.operands) == 2 else 2)
        affordable = max(steps // least_steps, min(steps // 2, 2))
        least_slices = floor_power_of_two(min(ceil_div(run, inner), affordable))
    return Work(family, size, width, slot_outputs, slots, inner, terms, steps, least_slices)


def scatters_stores(job: Reduction, tuning: Tuning) -> bool:
    """Whether the result is a transpose of x, and the sums are too short to hide that."""
    short = count(job.reduced) * ITEMSIZE[job.operands[X].dtype] <= tuning.run_bytes
    first = abs(job.kept[0].strides[OUT])
    return short and any(abs(axis.strides[OUT]) < first for axis in job.kept)


def in_patches(job: Reduction, family: str, tuning: Tuning) -> Reduction:
    """Reorder the slots of a job that `scatters_stores`.

    A warp that follows x scatters its stores, and one that follows the result scatters its loads.
    So it takes a patch: a few slots along x, and then the same few further along the result.
    """
    work, (first, *others) = measure(job, family, tuning), job.kept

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


def _walk_small(job: Reduction, work: Work, tuning: Tuning) -> Walk:
    """Latency sets the time, so a thread gets one batch of loads, however narrow its block."""
    slots, steps, (_, lanes, depth) = work.slots, work.steps, tuning.wide_shapes[-1]
    most_across = min(work.inner, slots, WARP)
    to_fill = tuning.multiprocessors * tuning.resident_threads // slots
    sharing = max(work.least_slices, min(ceil_div(steps, depth), to_fill))  # threads to a slot
    slices = floor_power_of_two(2 * sharing - 1)
    across = min(most_across, max(2, tuning.threads // slices))
    slices, parts = min(slices, floor_power_of_two(_MOST_THREADS // across)), 1
    if steps > slices * depth * tuning.batches and sharing >= 2 * slices:  # too long for a block
        across, slices = most_across, floor_power_of_two(tuning.few_threads // most_across)
        parts = min(ceil_div(sharing, slices), jobs.most_parts(job))
    groups = min(tuning.few_threads // (across * slices), ceil_div(slots, across)) or 1
    return Walk(lanes, depth, across, slices, groups, *_cut(steps, parts, slices * depth, 1))


def walk_large(job: Reduction, work: Work, tuning: Tuning) -> Walk:
    """Bandwidth sets the time, so the GPU should be full throughout, and set-up should not show."""
    lanes, depth = _thread_shape(job, work, tuning)
    owners, steps = ceil_div(work.slots, lanes), work.steps  # threads, if none shared a slot
    resident = tuning.multiprocessors * tuning.resident_threads

    # How many threads should share a slot: enough to fill the GPU even with one batch each, and to
    # refill it many times while each still has several.
    to_fill = min(ceil_div(resident, owners), steps // depth)
    to_refill = min(tuning.waves * resident // owners, steps // (depth * tuning.batches))
    sharing = max(work.least_slices, to_fill, to_refill)
    across, threads = _block(job, work, owners, depth, sharing, tuning)
    slices = floor_power_of_two(min(sharing, threads * 3 // 2 // across))
    groups = max(1, min(threads // (across * slices), ceil_div(owners, across)))

    # What one block cannot share out goes to parts, which cost scratch and a second pass.
    parts, batch, blocks = 1, slices * depth, ceil_div(owners, across * groups)
    if steps > 2 * tuning.batches * batch and not _is_second_pass(job):  # or a block ends sooner
        wanted = min(to_refill // slices, tuning.split_blocks * tuning.multiprocessors // blocks)
        # So many parts would fill as much scratch as there is x.
        as_large_as_x = work.terms * work.size // ITEMSIZE[accumulator(job.terms.dtype)]
        parts = max(1, to_fill // slices, min(wanted, as_large_as_x // tuning.split_share))
        if _leaves_a_tail(job, work, parts * blocks * across * slices * groups / resident, tuning):
            parts = max(parts, min(wanted, as_large_as_x // tuning.tail_share))
        parts = min(parts, jobs.most_parts(job), _MOST_PARTS)
    # If some blocks must wait their turn, short last parts keep the GPU from idling behind them.
    waiting = parts * blocks * threads > resident
    tapered = waiting and tuning.taper <= parts <= jobs.most_parts(job) // 2
    cut = _cut(steps, parts, batch, tuning.taper if tapered else 1)
    return Walk(lanes, depth, across, slices, groups, *cut)


def _thread_shape(job: Reduction, work: Work, tuning: Tuning) -> tuple[int, int]:
    """Its lanes and its depth."""
    shapes = tuning.wide_shapes
    if work.family == "ragged":  # rows differ in their edges, so a thread takes only one
        return shapes[-1][1:]
    if work.family == "strided":
        # Finding a step among several axes outweighs a load of a few bytes.
        small_loads = work.size == 2 or job.reduced[0].size * work.size < tuning.run_bytes
        dear = len(job.reduced) > 1 and work.inner == 1 and small_loads
        few_slots = tuning.few_slots_if_steps_are_dear if dear else tuning.few_slots
        if work.slots < few_slots or _is_second_pass(job):
            return 1, tuning.greatest_depth
        alone = len(job.operands) == 2
        shapes = tuning.narrow_shapes if alone else tuning.narrow_shapes_with_operands
    return next(shape[1:] for shape in shapes if work.steps // work.least_slices <= shape[0])


def _block(
    job: Reduction, work: Work, owners: int, depth: int, sharing: int, tuning: Tuning
) -> tuple[int, int]:
    """How many slots it has `across`, and about how many threads, if `sharing` share each slot."""
    resident = tuning.multiprocessors * tuning.resident_threads
    pieces = _pieces_to_join(job, work.x_bytes, tuning)
    across, threads = min(work.inner * pieces, owners, WARP), tuning.threads
    if (across < min(work.inner, owners) or pieces > 1) and owners < threads:
        across = ceil_div(owners, ceil_div(owners, across))  # no nearly empty last block
    medium = work.x_bytes <= tuning.medium_bytes and work.steps <= tuning.medium_steps
    if (medium and work.width > 1) or _is_second_pass(job):  # more blocks, in place of parts
        to_fill = max(ceil_div(owners * threads, resident), threads * depth // max(work.steps, 1))
        across = min(across, max(2, to_fill))

    many_waves = owners * (tuning.few_threads // across) >= tuning.few_waves * resident
    if work.width > 1 and (across * sharing < threads or many_waves):
        threads = tuning.few_threads
    masked = position(job.operands, Role.WEIGHT) > 0 and job.terms.maskable
    if masked and work.family in _COLUMNS and not job.terms.stored:
        # Masks make the blocks' work uneven, and smaller blocks share it out better.
        narrow = floor_power_of_two(max(tuning.run_bytes // PACKET, tuning.threads // sharing))
        across, threads = min(across, narrow), tuning.few_threads
    return across, threads


def _leaves_a_tail(job: Reduction, work: Work, waves: float, tuning: Tuning) -> bool:
    """Whether a few blocks would run on alone after the rest, while most of the GPU idles."""
    if len(job.operands) > 2 or work.size == 8:  # their registers, and so their waves, vary
        return False
    if work.size == 2 or work.width == 1:  # two thirds as many threads are resident
        waves *= 1.5
    return work.x_bytes >= tuning.tail_bytes and 1 < waves <= tuning.tail_waves


def _pieces_to_join(job: Reduction, x_bytes: int, tuning: Tuning) -> int:
    """How many neighbouring sums a block takes, where each is made of short pieces far apart.

    Such are the sums of (N, C, 3, 3) over all but C: alone, each would use a fraction of every
    run that it fetches.
    """
    inside, outside, run = job.reduced[0].strides[X], job.reduced[-1].strides[X], tuning.run_bytes
    piece = min([step[X] for _, step in job.kept if inside < step[X] < outside], default=run)
    worthwhile = piece <= run // 2 and x_bytes > piece * tuning.many_pieces
    return floor_power_of_two(2 * run // piece) if worthwhile else 1


def _is_second_pass(job: Reduction) -> bool:
    return job.operands[X].array == PARTIALS


def _cut(steps: int, parts: int, batch: int, taper: int) -> tuple[int, tuple[int, int, int]]:
    """Into about so many parts of whole batches. The last quarter is cut `taper` times as fine."""
    long_steps = (ceil_div(steps, parts * batch) or 1) * batch
    long_parts = ceil_div(steps, long_steps) * 3 // 4
    short_steps = ceil_div(long_steps, taper * batch) * batch
    parts = long_parts + ceil_div(steps - long_parts * long_steps, short_steps)
    return parts or 1, (long_parts, long_steps, short_steps)


def launch(job: Reduction, work: Work, walk: Walk, tuning: Tuning, part_stride: int = 0) -> Launch:
    family, _, width, slot_outputs, slots, _, terms, steps, _ = work
    lanes, depth, across, slices, groups, parts, cuts = walk
    kept, reduced, out = job.kept, job.reduced, job.operands[OUT]
    along_load = kept + reduced if family in _COLUMNS else reduced + kept
    x_way = "shifted" if family == "shifted" else "wide"
    aligned = family in ("columns", "rows")
    accesses = launches.reduction_accesses(job, x_way, width, along_load, aligned)
    kept = launches.padded(kept, 2) if len(accesses) > 2 else kept
    if family in _COLUMNS:
        kept = launches.in_units_of(width, kept)
    elif family != "strided":
        reduced = launches.in_units_of(width, reduced)

    out_size, output_stride = ITEMSIZE[out.dtype], job.kept[0].strides[OUT]
    offsets = out.phase | part_stride
    for axis in kept:
        offsets |= axis.strides[OUT]
    wide_store = output_stride == out_size and not offsets % PACKET % (slot_outputs * out_size)

    sums = across * slices * groups * lanes * slot_outputs if slices > 1 else 0
    bits = launches.index_bits(max(slots * slot_outputs, terms), kept + reduced, tuning)
    ranks, steps = (len(kept), len(reduced)), terms if family == "ragged" else steps
    return Launch(
        Variant(family, job.terms, accesses, width, lanes, depth, bits, ranks, slot_outputs),
        job.operands,
        (ceil_div(slots, across * groups * lanes), parts),
        (across, slices * groups),
        sums * ITEMSIZE[accumulator(job.terms.dtype)],
        Arguments(
            *(part_stride, kept, reduced, job.kept[0].size, slots, steps, *cuts),
            *(slices.bit_length() - 1, output_stride, wide_store),
            *(job.repeats, job.divisor, job.scale, job.empty),
        ),
        parts * part_stride,
    )
