"""How the threads of a sweep, or of the general kernel, share out slots and steps."""

from typing import NamedTuple

from ..core import jobs
from ..core.jobs import Reduction, X, count, position
from ..core.operands import (
    ITEMSIZE,
    PACKET,
    Role,
    accumulator,
    ceil_div,
    ceil_power_of_two,
    floor_power_of_two,
)
from ..core.symbolic import maximum, minimum, where
from .launches import WARP, inner_outputs
from .tuning import Tuning

COLUMNS = "columns", "shifted"
_MOST_THREADS = 512  # in a block, given its registers
_MOST_PARTS = 1 << 15  # so that gridDim.y holds them after a taper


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


def measure(job: Reduction, family: str, tuning: Tuning) -> Work:
    size, terms = ITEMSIZE[job.operands[X].dtype], count(job.reduced)
    width = 1 if family == "strided" else PACKET // size
    slot_outputs = width if family in COLUMNS else 1
    slots = ceil_div(job.kept[0].size, slot_outputs) * count(job.kept[1:])
    inner = ceil_div(inner_outputs(job), slot_outputs)
    steps = terms // (width // slot_outputs)

    # Slices fill out the run of memory that a narrow row of slots leaves, if each has work enough.
    run, least_slices = min(tuning.run_bytes // (width * size), WARP), 1
    if inner < run:
        least_steps = tuning.least_steps * (1 if len(job.operands) == 2 else 2)
        affordable = maximum(steps // least_steps, minimum(steps // 2, 2))
        least_slices = floor_power_of_two(minimum(ceil_div(run, inner), affordable))
    return Work(family, size, width, slot_outputs, slots, inner, terms, steps, least_slices)


def small(work: Work, depth: int, most_steps: int, most_parts: int, tuning: Tuning) -> Walk:
    """Latency sets the time, so a thread gets one batch of loads, however narrow its block.

    Where one block would leave its threads over `most_steps`, the sums are split.
    """
    slots, steps = work.slots, work.steps
    most_across = minimum(work.inner, WARP, slots)
    to_fill = tuning.multiprocessors * tuning.resident_threads // slots
    sharing = maximum(work.least_slices, minimum(ceil_div(steps, depth), to_fill))  # a slot
    slices = ceil_power_of_two(sharing)
    across = minimum(most_across, maximum(2, tuning.threads // slices))
    slices, parts = minimum(slices, floor_power_of_two(_MOST_THREADS // across)), 1
    if (steps > slices * most_steps) & (sharing >= 2 * slices) and most_parts > 1:
        across, slices = most_across, floor_power_of_two(tuning.few_threads // most_across)
        parts = minimum(ceil_div(sharing, slices), most_parts)
    groups = maximum(minimum(tuning.few_threads // (across * slices), ceil_div(slots, across)), 1)
    return Walk(1, depth, across, slices, groups, *_cut(steps, parts, slices * depth, 1))


def large(job: Reduction, work: Work, tuning: Tuning) -> Walk:
    """Bandwidth sets the time, so the GPU should be full throughout, and set-up should not show."""
    lanes, depth = _thread_shape(job, work, tuning)
    owners, steps = ceil_div(work.slots, lanes), work.steps  # threads, if none shared a slot
    resident = tuning.multiprocessors * tuning.resident_threads

    # How many threads should share a slot: enough to fill the GPU even with one batch each, and to
    # refill it many times while each still has several.
    to_fill = minimum(ceil_div(resident, owners), steps // depth)
    to_refill = minimum(tuning.waves * resident // owners, steps // (depth * tuning.batches))
    sharing = maximum(work.least_slices, to_fill, to_refill)
    across, threads = _block(job, work, owners, depth, sharing, tuning)
    slices = floor_power_of_two(minimum(sharing, threads * 3 // 2 // across))
    groups = maximum(1, minimum(threads // (across * slices), ceil_div(owners, across)))

    # What one block cannot share out goes to parts, which cost scratch and a second pass.
    batch, blocks = slices * depth, ceil_div(owners, across * groups)
    wanted = minimum(to_refill // slices, tuning.split_blocks * tuning.multiprocessors // blocks)
    # So many parts would fill as much scratch as there is x.
    as_large_as_x = work.terms * work.size // ITEMSIZE[accumulator(job.terms.dtype)]
    parts = maximum(1, to_fill // slices, minimum(wanted, as_large_as_x // tuning.split_share))
    if _leaves_a_tail(job, work, parts * blocks * across * slices * groups / resident, tuning):
        parts = maximum(parts, minimum(wanted, as_large_as_x // tuning.tail_share))
    if (parts == 1) | (steps <= 2 * tuning.batches * batch):  # then a block ends sooner
        return Walk(lanes, depth, across, slices, groups, *_cut(steps, 1, batch, 1))
    parts = minimum(parts, jobs.most_parts(job), _MOST_PARTS)
    # If some blocks must wait their turn, short last parts keep the GPU from idling behind them.
    waiting = parts * blocks * threads > resident
    tapered = waiting & (tuning.taper <= parts) & (parts <= jobs.most_parts(job) // 2)
    cut = _cut(steps, parts, batch, where(tapered, tuning.taper, 1))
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
        if work.slots < few_slots:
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
    across, threads = minimum(work.inner * pieces, WARP, owners), tuning.threads
    uneven = ((across < minimum(work.inner, owners)) | (pieces > 1)) & (owners < threads)
    across = where(uneven, ceil_div(owners, ceil_div(owners, across)), across)  # no thin last block
    if work.width > 1:
        # A medium job gets more blocks, in place of parts.
        medium = (work.x_bytes <= tuning.medium_bytes) & (work.steps <= tuning.medium_steps)
        one_batch = threads * depth // maximum(work.steps, 1)
        to_fill = maximum(2, ceil_div(owners * threads, resident), one_batch)
        across = where(medium, minimum(across, to_fill), across)
        many_waves = owners * (tuning.few_threads // across) >= tuning.few_waves * resident
        threads = where((across * sharing < threads) | many_waves, tuning.few_threads, threads)
    masked = position(job.operands, Role.WEIGHT) > 0 and job.terms.maskable
    if masked and work.family in COLUMNS and not job.terms.stored:
        # Masks make the blocks' work uneven, and smaller blocks share it out better.
        narrow = floor_power_of_two(maximum(tuning.run_bytes // PACKET, tuning.threads // sharing))
        across, threads = minimum(across, narrow), tuning.few_threads
    return across, threads


def _leaves_a_tail(job: Reduction, work: Work, waves: float, tuning: Tuning) -> bool:
    """Whether a few blocks would run on alone after the rest, while most of the GPU idles."""
    if len(job.operands) > 2 or work.size == 8:  # their registers, and so their waves, vary
        return False
    if work.size == 2 or work.width == 1:  # two thirds as many threads are resident
        waves *= 1.5
    return work.x_bytes >= tuning.tail_bytes and (waves > 1) & (waves <= tuning.tail_waves)


def _pieces_to_join(job: Reduction, x_bytes: int, tuning: Tuning) -> int:
    """How many neighbouring sums a block takes, where each is made of short pieces far apart.

    Such are the sums of (N, C, 3, 3) over all but C: alone, each would use a fraction of every
    run that it fetches.
    """
    inside, outside, run = job.reduced[0].strides[X], job.reduced[-1].strides[X], tuning.run_bytes
    piece = min([step[X] for _, step in job.kept if inside < step[X] < outside], default=run)
    worthwhile = piece <= run // 2 and x_bytes > piece * tuning.many_pieces
    return floor_power_of_two(2 * run // piece) if worthwhile else 1


def _cut(steps: int, parts: int, batch: int, taper: int) -> tuple[int, tuple[int, int, int]]:
    """Into about so many parts of whole batches. The last quarter is cut `taper` times as fine."""
    if parts == 1:
        return 1, (0, steps, steps)
    long_steps = ceil_div(steps, parts * batch) * batch
    long_parts = ceil_div(steps, long_steps) * 3 // 4
    short_steps = ceil_div(long_steps, taper * batch) * batch
    parts = long_parts + ceil_div(steps - long_parts * long_steps, short_steps)
    return parts, (long_parts, long_steps, short_steps)
