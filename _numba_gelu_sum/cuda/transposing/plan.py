"""When the transposing kernels are used, and with which patches."""

from ...core.jobs import OUT, Axis, Elementwise, Reduction, X, count
from ...core.operands import ITEMSIZE, PACKET
from ..launches import SECTOR, Launch
from ..sweep.plan import scatters_stores
from ..tuning import Tuning
from . import patches
from .patches import FULL_HEIGHT, Plane

_MOST_TERMS = 64  # that keep the error bound without compensation


def forward(job: Reduction, whole_packets: bool, tuning: Tuning) -> Launch | None:
    """For short sums, which one block can finish. A sweep could read x in `whole_packets`."""
    outputs, steps = count(job.kept), count(job.reduced)
    if len(job.operands) > 2 or outputs <= tuning.patch_outputs or not 0 < steps <= _MOST_TERMS:
        return None
    plane = patches.find_plane(job, job.kept, job.reduced, tuning)
    if not plane:
        return None
    # A block takes whole sums, so longer ones need more outputs to fill the GPU evenly.
    size = plane.columns.strides[X]
    length = steps if whole_packets and size == 2 else min(steps, tuning.patch_long_sum)
    fills_evenly = outputs > tuning.patch_outputs_per_step * length
    if scatters_stores(job, tuning):
        pays = not whole_packets or (fills_evenly and not _has_a_short_side(plane, tuning))
    else:  # float64 is bound by arithmetic, wherever its stores go
        far_apart = size == 4 and plane.columns.size >= tuning.far_columns
        pays = far_apart and outputs > tuning.far_outputs
    if not pays:
        return None

    # A cut through a row of the result may leave part of a sector on either side.
    height = plane.rows.size if plane.rows.size < 2 * FULL_HEIGHT else FULL_HEIGHT
    split_sectors = steps <= tuning.patch_few_steps and plane.columns.strides[1] % SECTOR != 0
    shape = patches.full_shape(plane, tuning) if fills_evenly else None
    shape = shape or patches.fitted_shape(plane, plane.lanes // (1 if fills_evenly else 2), height)
    down_first = tuning.near_blocks if split_sectors else 0
    return patches.launch(job, plane, shape, steps, tuning, down_first)


def backward(job: Elementwise, incoming: int, tuning: Tuning) -> Launch | None:
    if len(job.operands) > 3 or job.axes[X] != job.axes[OUT]:
        return None
    axes, stride = [], ITEMSIZE[job.operands[X].dtype]
    for size, (step,) in job.axes[incoming]:
        axes.append(Axis(size, (stride, step)))
        stride *= size
    kept = tuple([axis for axis in axes if axis.strides[1]])
    reduced = tuple([axis for axis in axes if not axis.strides[1]]) or (Axis(1, (0, 0)),)
    plane = patches.find_plane(job, kept, reduced, tuning)
    if not plane:
        return None

    # Flat patches write long runs. They pay with many steps, and where runs end within sectors.
    height = FULL_HEIGHT if count(reduced) <= tuning.patch_few_steps else FULL_HEIGHT // 2
    height = FULL_HEIGHT // 4 if plane.alignment < SECTOR else height
    to_fill = count(axes) // (tuning.patch_filling * tuning.multiprocessors)
    part_steps = max(tuning.patch_few_steps, min(to_fill, tuning.patch_most_steps))
    shape = patches.fitted_shape(plane, plane.lanes, height)
    return patches.launch(job, plane, shape, part_steps, tuning)


def _has_a_short_side(plane: Plane, tuning: Tuning) -> bool:
    """Whether one is so short that a sweep's loads and stores are hardly scattered."""
    columns, rows, steps = plane.columns, plane.rows, count(plane.reduced)
    sectors = 2 if steps >= tuning.patch_few_steps else 1
    few_columns = columns.size * columns.strides[X] <= sectors * SECTOR
    few_rows = rows.size * rows.strides[1] <= PACKET and rows.size <= 2 * steps
    small = plane.area < tuning.small_plane
    return few_columns or (few_rows and plane.alignment == SECTOR) or small
