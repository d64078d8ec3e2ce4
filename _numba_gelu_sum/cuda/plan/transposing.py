"""When the transposing kernels are used, and with which patches."""

from ...core.jobs import OUT, Axis, Elementwise, Reduction, X, count
from ...core.operands import ITEMSIZE, PACKET
from . import patches, sweep
from .backward import INCOMING
from .launches import Launch
from .patches import FULL_HEIGHT, SECTOR, Plane

_SMALL_PLANE = 1024  # elements, that only a few warps share
_FEW_COLUMNS, _CACHED_COLUMNS, _CACHED_BYTES = 64, 256, 192 << 10  # of an incoming gradient
_FEW_STEPS, _MOST_STEPS, _LONG_SUM = 4, 12, 16
_MOST_TERMS = 64  # that keep the error bound without compensation
_MANY_COLUMNS = 60_000  # from which a sweep's stores to one sector are too far apart to meet in L2
_FILLING = 32 << 10  # elements in the blocks that each multiprocessor should get, at one step each
_NEAR = 256  # blocks, that run at about the same time


def forward(job: Reduction, whole_packets: bool) -> Launch | None:
    """For short sums, which one block can finish. A sweep could read x in `whole_packets`."""
    outputs, steps = count(job.kept), count(job.reduced)
    if len(job.operands) > 2 or not sweep.is_large(_FEW_STEPS * outputs):
        return None
    plane = patches.find_plane(job, job.kept, job.reduced)
    if not plane or not 0 < steps <= _MOST_TERMS:
        return None
    # A block takes whole sums, so longer ones need more outputs to fill the GPU evenly. With long
    # sums, only a sweep over packets of halves keeps up.
    length = steps if whole_packets and plane.columns.strides[X] == 2 else min(steps, _LONG_SUM)
    plenty = sweep.is_large(_LONG_SUM * outputs // length)
    if sweep.scatters_stores(job):
        pays = not whole_packets or (plenty and not _sweep_will_do(plane))
    else:  # float64 is bound by arithmetic, wherever its stores go
        far_apart = plane.columns.strides[X] == 4 and plane.columns.size >= _MANY_COLUMNS
        pays = far_apart and sweep.is_large(2 * outputs)
    if not pays:
        return None

    # A cut through a row of the result may leave part of a sector on either side.
    height = plane.rows.size if plane.rows.size < 2 * FULL_HEIGHT else FULL_HEIGHT
    stores_matter = steps <= _FEW_STEPS and plane.columns.strides[1] % SECTOR != 0
    shape = patches.full_shape(plane) if plenty else None
    shape = shape or patches.fitted_shape(plane, plane.lanes // (1 if plenty else 2), height)
    return patches.launch(job, plane, shape, steps, _NEAR if stores_matter else 0)


def backward(job: Elementwise, multiprocessors: int) -> Launch | None:
    if len(job.operands) > 3 or job.axes[X] != job.axes[OUT]:
        return None
    axes, stride = [], ITEMSIZE[job.operands[X].dtype]
    for size, (step,) in job.axes[INCOMING]:
        axes.append(Axis(size, (stride, step)))
        stride *= size
    kept = tuple([axis for axis in axes if axis.strides[1]])
    reduced = tuple([axis for axis in axes if not axis.strides[1]]) or (Axis(1, (0, 0)),)
    plane = patches.find_plane(job, kept, reduced)
    if not plane:
        return None
    mostly_set_up = count(reduced) <= 2 or plane.area < _SMALL_PLANE
    if mostly_set_up and plane.columns.size < _FEW_COLUMNS:  # even halves are gathered sooner
        return None

    # Flat patches write long runs. They pay with many steps, and where runs end within sectors.
    height = FULL_HEIGHT if count(reduced) <= _FEW_STEPS else FULL_HEIGHT // 2
    if plane.alignment < SECTOR:
        height = FULL_HEIGHT // 4
    # With more steps, a block would fall behind the neighbours that it shares sectors with.
    part_steps = max(_FEW_STEPS, min(count(axes) // (_FILLING * multiprocessors), _MOST_STEPS))
    return patches.launch(job, plane, patches.fitted_shape(plane, plane.lanes, height), part_steps)


def gathers_at_full_speed(job: Elementwise) -> bool:
    """Whether the backward kernel would, from an incoming gradient that is a transpose of x."""
    if ITEMSIZE[job.operands[X].dtype] == 2:  # it has twice as much to gather
        return False
    (columns, (stride,)), *others = job.axes[INCOMING]
    uses = count(axis for axis in others if axis.strides == (0,))
    # L1 serves a small plane well, unless round strides make the loads meet in few banks.
    spread = stride % PACKET != 0 and columns <= _CACHED_COLUMNS and uses > 2 * _FEW_STEPS
    cached = columns * stride <= _CACHED_BYTES and (stride < SECTOR or spread)
    return columns < _FEW_COLUMNS or cached


def _sweep_will_do(plane: Plane) -> bool:
    """Whether a side is so short that a warp's loads and stores are hardly scattered."""
    columns, rows, steps = plane.columns, plane.rows, count(plane.reduced)
    few_columns = columns.size * columns.strides[X] <= (2 if steps >= _FEW_STEPS else 1) * SECTOR
    few_rows = rows.size * rows.strides[1] <= PACKET and rows.size <= 2 * steps
    return few_columns or (few_rows and plane.alignment == SECTOR) or plane.area < _SMALL_PLANE
