"""How the threads of a sweep, or of the general kernel, share out slots and steps.

`sweep` defines slots, steps, items, slices, parts and batches, and `tuning` waves and runs.
"""

from typing import NamedTuple

from ..core import jobs
from ..core.jobs import Reduction, X, count, position
from ..core.layout import (
    ITEMSIZE,
    VECTOR_BYTES,
    Role,
    accumulator,
    ceil_div,
    ceil_power_of_two,
    floor_power_of_two,
)
from ..core.symbolic import maximum, minimum, where
from .launches import WARP, inner_outputs
from .tuning import Tuning

COLUMNS = "columns", "shifted"  # the families whose loads run along a kept axis
_MAX_THREADS = 512  # A larger block would run out of registers.
_MAX_PARTS = 1 << 15  # Tapering adds more, and gridDim.y must still hold them all.


class Workload(NamedTuple):
    """A job as a family sees it."""

    family: str
    size: int  # bytes in an element
    width: int  # elements in a load
    slot_outputs: int  # outputs in a slot
    slots: int
    inner: int  # slots that lie side by side in x
    terms: int  # terms in one sum
    steps: int
    min_slices: int  # the slices that a warp needs to read whole runs

    @property
    def x_bytes(self) -> int:
        return self.slots * self.steps * self.width * self.size


class Grid(NamedTuple):
    """How a workload is divided among threads and blocks."""

    items: int
    unroll: int
    block_x: int  # blockDim.x: neighbouring slots
    slices: int
    groups: int  # sets of `block_x` slots in a block; blockDim.y is slices * groups
    parts: int
    cuts: tuple[int, int, int]  # long_parts, long_steps, short_steps


def workload(job: Reduction, family: str, tuning: Tuning) -> Workload:
    size, terms = ITEMSIZE[job.operands[X].dtype], count(job.reduced)
    width = 1 if family == "strided" else VECTOR_BYTES // size
    slot_outputs = width if family in COLUMNS else 1
    slots = ceil_div(job.kept[0].size, slot_outputs) * count(job.kept[1:])
    inner = ceil_div(inner_outputs(job), slot_outputs)
    steps = terms // (width // slot_outputs)

    # If too few slots lie side by side to fill a run, slices fill it, while each has enough steps.
    run, min_slices = min(tuning.run_bytes // (width * size), WARP), 1
    if inner < run:
        min_steps = tuning.min_steps * (1 if len(job.operands) == 2 else 2)
        affordable = maximum(steps // min_steps, minimum(steps // 2, 2))
        min_slices = floor_power_of_two(minimum(ceil_div(run, inner), affordable))
    return Workload(family, size, width, slot_outputs, slots, inner, terms, steps, min_slices)


def small_grid(work: Workload, unroll: int, max_steps: int, max_parts: int, tuning: Tuning) -> Grid:
    """The grid for a job bound by latency: one batch a thread, however narrow that makes a block.

    The sums are split if one block would leave each of its threads more than `max_steps`.
    """
    slots, steps = work.slots, work.steps
    max_block_x = minimum(work.inner, WARP, slots)
    to_fill = tuning.multiprocessors * tuning.resident_threads // slots
    sharing = maximum(work.min_slices, minimum(ceil_div(steps, unroll), to_fill))
    slices = ceil_power_of_two(sharing)
    block_x = minimum(max_block_x, maximum(2, tuning.threads // slices))
    slices, parts = minimum(slices, floor_power_of_two(_MAX_THREADS // block_x)), 1
    if (steps > slices * max_steps) & (sharing >= 2 * slices) and max_parts > 1:
        block_x, slices = max_block_x, floor_power_of_two(tuning.few_threads // max_block_x)
        parts = minimum(ceil_div(sharing, slices), max_parts)
    groups = maximum(minimum(tuning.few_threads // (block_x * slices), ceil_div(slots, block_x)), 1)
    return Grid(1, unroll, block_x, slices, groups, *_cut(steps, parts, slices * unroll, 1))


def large_grid(job: Reduction, work: Workload, tuning: Tuning) -> Grid:
    """The grid for a job bound by bandwidth. It keeps the GPU full, and set-up from showing."""
    items, unroll = _thread_shape(job, work, tuning)
    owners, steps = ceil_div(work.slots, items), work.steps  # `owners` threads cover all slots.
    resident = tuning.multiprocessors * tuning.resident_threads

    # Enough threads should share a slot to fill the GPU, even if each gets only one batch, and to
    # refill it many times, as long as each still gets several.
    to_fill = minimum(ceil_div(resident, owners), steps // unroll)
    to_refill = minimum(tuning.waves * resident // owners, steps // (unroll * tuning.batches))
    sharing = maximum(work.min_slices, to_fill, to_refill)
    block_x, threads = _block(job, work, owners, unroll, sharing, tuning)
    slices = floor_power_of_two(minimum(sharing, threads * 3 // 2 // block_x))
    groups = maximum(1, minimum(threads // (block_x * slices), ceil_div(owners, block_x)))

    # What one block cannot share out goes to parts, which cost scratch and a second pass.
    batch, blocks = slices * unroll, ceil_div(owners, block_x * groups)
    wanted = minimum(to_refill // slices, tuning.split_blocks * tuning.multiprocessors // blocks)
    # With this many parts, the partial sums would be as large as x.
    as_large_as_x = work.terms * work.size // ITEMSIZE[accumulator(job.terms.dtype)]
    parts = maximum(1, to_fill // slices, minimum(wanted, as_large_as_x // tuning.split_ratio))
    if _leaves_a_tail(job, work, parts * blocks * block_x * slices * groups / resident, tuning):
        parts = maximum(parts, minimum(wanted, as_large_as_x // tuning.tail_ratio))
    # One block finishes a sum of few batches sooner than two passes would.
    if (parts == 1) | (steps <= 2 * tuning.batches * batch):
        return Grid(items, unroll, block_x, slices, groups, *_cut(steps, 1, batch, 1))
    parts = minimum(parts, jobs.max_parts(job), _MAX_PARTS)
    # If some blocks must wait their turn, short last parts keep the GPU from idling behind them.
    waiting = parts * blocks * threads > resident
    tapered = waiting & (tuning.taper <= parts) & (parts <= jobs.max_parts(job) // 2)
    cut = _cut(steps, parts, batch, where(tapered, tuning.taper, 1))
    return Grid(items, unroll, block_x, slices, groups, *cut)


def _thread_shape(job: Reduction, work: Workload, tuning: Tuning) -> tuple[int, int]:
    """A thread's items and unroll."""
    shapes = tuning.wide_shapes
    if work.family == "ragged":  # Rows differ in their edges, so a thread takes only one.
        return shapes[-1][1:]
    if work.family == "strided":
        # Finding a step's address among several axes costs more than a load of a few bytes.
        small_loads = work.size == 2 or job.reduced[0].size * work.size < tuning.run_bytes
        costly = len(job.reduced) > 1 and work.inner == 1 and small_loads
        few_slots = tuning.few_slots_if_steps_are_costly if costly else tuning.few_slots
        if work.slots < few_slots:
            return 1, tuning.max_unroll
        only_x = len(job.operands) == 2
        shapes = tuning.narrow_shapes if only_x else tuning.narrow_shapes_with_operands
    return next(shape[1:] for shape in shapes if work.steps // work.min_slices <= shape[0])


def _block(
    job: Reduction, work: Workload, owners: int, unroll: int, sharing: int, tuning: Tuning
) -> tuple[int, int]:
    """A block's `block_x` and rough number of threads, if `sharing` threads share each slot."""
    resident = tuning.multiprocessors * tuning.resident_threads
    pieces = _pieces_to_join(job, work.x_bytes, tuning)
    block_x, threads = minimum(work.inner * pieces, WARP, owners), tuning.threads
    # Even out the blocks of a job with few slots, so that the last one is not nearly empty.
    uneven = ((block_x < minimum(work.inner, owners)) | (pieces > 1)) & (owners < threads)
    block_x = where(uneven, ceil_div(owners, ceil_div(owners, block_x)), block_x)
    if work.width > 1:
        # A medium job fills the GPU with narrower blocks, and so needs no second pass.
        medium = (work.x_bytes <= tuning.medium_bytes) & (work.steps <= tuning.medium_steps)
        one_batch = threads * unroll // maximum(work.steps, 1)
        to_fill = maximum(2, ceil_div(owners * threads, resident), one_batch)
        block_x = where(medium, minimum(block_x, to_fill), block_x)
        many_waves = owners * (tuning.few_threads // block_x) >= tuning.few_waves * resident
        threads = where((block_x * sharing < threads) | many_waves, tuning.few_threads, threads)
    masked = position(job.operands, Role.WEIGHT) > 0 and job.terms.maskable
    if masked and work.family in COLUMNS and not job.terms.stored:
        # Masks make the blocks' work uneven, and smaller blocks share it out better.
        narrow = maximum(tuning.run_bytes // VECTOR_BYTES, tuning.threads // sharing)
        block_x, threads = minimum(block_x, floor_power_of_two(narrow)), tuning.few_threads
    return block_x, threads


def _leaves_a_tail(job: Reduction, work: Workload, waves: float, tuning: Tuning) -> bool:
    """Whether a few blocks would run on alone after the rest, while most of the GPU idles."""
    if len(job.operands) > 2 or work.size == 8:  # These vary in registers, and so in waves.
        return False
    if work.size == 2 or work.width == 1:  # Only two thirds as many threads are resident.
        waves *= 1.5
    return work.x_bytes >= tuning.tail_bytes and (waves > 1) & (waves <= tuning.tail_waves)


def _pieces_to_join(job: Reduction, x_bytes: int, tuning: Tuning) -> int:
    """How many neighbouring sums a block takes, where each is made of short pieces far apart.

    An example is (N, C, 3, 3) summed over all axes but C. Alone, each sum would use only a fraction
    of every run that it fetches.
    """
    inner, outer, run = job.reduced[0].strides[X], job.reduced[-1].strides[X], tuning.run_bytes
    piece = min([strides[X] for _, strides in job.kept if inner < strides[X] < outer], default=run)
    worthwhile = piece <= run // 2 and x_bytes > piece * tuning.many_pieces
    return floor_power_of_two(2 * run // piece) if worthwhile else 1


def _cut(steps: int, parts: int, batch: int, taper: int) -> tuple[int, tuple[int, int, int]]:
    """Cut the steps into about `parts` parts of whole batches, and give a grid's (parts, cuts).

    The last quarter of the steps is cut `taper` times as finely.
    """
    if parts == 1:
        return 1, (0, steps, steps)
    long_steps = ceil_div(steps, parts * batch) * batch
    long_parts = ceil_div(steps, long_steps) * 3 // 4
    short_steps = ceil_div(long_steps, taper * batch) * batch
    parts = long_parts + ceil_div(steps - long_parts * long_steps, short_steps)
    return parts, (long_parts, long_steps, short_steps)
