"""The shape of a transposing kernel's patches, and its grid."""

from typing import NamedTuple

from ...core.jobs import Axis, Elementwise, Reduction, X, count
from ...core.operands import ITEMSIZE, accumulator, alignment, ceil_div
from ...core.symbolic import maximum, minimum
from .. import launches
from ..launches import SECTOR, WARP, Axes, Index, Int64, Launch, Real, Variant
from ..tuning import Tuning

FULL_HEIGHT = 32
_THREADS = 256
_WIDEST_LOAD = 8  # bytes. Wider ones would meet in few banks of shared memory.
_MOST_LANES, _STEP_BYTES, _DEPTH = 8, 32, 4  # for a thread


class Arguments(NamedTuple):
    """The *small* array is the result, or the incoming gradient."""

    row_stride: Int64  # in x, and in its gradient
    column_stride: Int64  # in the small array
    blocks: Axes  # lead to a patch's first column and row, and to its plane in either array
    reduced: Axes
    along_x: Axes  # a patch's two axes, with strides in loads of x and in bytes of shared memory
    along_small: Axes  # the same in the small array's order, and in its elements
    load_bytes: Index
    small_bytes: Index
    last_column: Index  # where the last patch starts: it overlaps the one before
    last_row: Index
    steps: Index
    part_steps: Index
    factor: Real
    divisor: Real


class Plane(NamedTuple):
    """A job's axes, each with its strides in x and in the small array."""

    columns: Axis
    rows: Axis
    others: tuple[Axis, ...]  # the rest of the kept ones
    reduced: tuple[Axis, ...]
    alignment: int  # of where x's rows start and end, up to a sector

    @property
    def area(self) -> int:
        return self.columns.size * self.rows.size

    @property
    def load_bytes(self) -> int:
        return min(self.alignment, _WIDEST_LOAD)

    @property
    def width(self) -> int:
        """The elements in a load."""
        return self.load_bytes // self.columns.strides[X]

    @property
    def lanes(self) -> int:
        """The most loads that a thread should make at each step."""
        return min(_MOST_LANES, _STEP_BYTES // self.load_bytes)


class Shape(NamedTuple):
    lanes: int
    loads: int  # across a patch
    height: int
    full: bool = False  # every thread is busy, and the sides are powers of two


def find_plane(
    job: Reduction | Elementwise, kept: tuple[Axis, ...], reduced: tuple[Axis, ...], tuning: Tuning
) -> Plane | None:
    """None if the small array is no transpose of x, or the plane is too small for a patch."""
    (columns, *others), x, small = kept, job.operands[X], job.operands[-1]
    rows = next((axis for axis in others if axis.strides[1] == ITEMSIZE[small.dtype]), None)
    if rows is None or columns.strides[X] != ITEMSIZE[x.dtype]:
        return None
    others.remove(rows)
    ends = [columns.size * columns.strides[X], *[axis.strides[X] for axis in kept[1:] + reduced]]
    plane = Plane(columns, rows, tuple(others), reduced, alignment(SECTOR, x.phase, *ends))
    return plane if plane.area >= tuning.least_plane else None


def full_shape(plane: Plane, tuning: Tuning) -> Shape | None:
    """If such patches cover the plane without much overlap."""
    columns, rows, loads = plane.columns.size, plane.rows.size, full_loads(plane.lanes)
    breadth = loads * plane.width
    covered = ceil_div(columns, breadth) * breadth * ceil_div(rows, FULL_HEIGHT) * FULL_HEIGHT
    if columns < breadth or rows < FULL_HEIGHT or covered > tuning.most_overlap * plane.area:
        return None
    return Shape(plane.lanes, loads, FULL_HEIGHT, full=True)


def full_loads(lanes: int) -> int:
    return _THREADS * lanes // FULL_HEIGHT


def fitted_shape(plane: Plane, lanes: int, height: int) -> Shape:
    """Patches that divide the plane almost evenly: at most `height` rows, unless it is narrow."""
    columns, rows, room = plane.columns, plane.rows, _THREADS * lanes
    row_unit = alignment(SECTOR, columns.strides[1]) // rows.strides[1]
    height = _even_piece(rows.size, height, row_unit)
    row_loads = columns.size // plane.width
    loads = _even_piece(row_loads, room // height, plane.alignment // plane.load_bytes)
    if loads == row_loads:
        height = _even_piece(rows.size, room // loads, row_unit)
    return Shape(lanes, loads, height)


def _even_piece(length: int, most: int, unit: int) -> int:
    """The length of the fewest equal pieces that cover `length`: whole units, if several fit."""
    if length <= most:
        return length
    unit = unit if most >= 2 * unit else 1
    pieces = ceil_div(length, most // unit * unit)
    return ceil_div(length, pieces * unit) * unit


def staged_strides(loads: int, width: int, dtype: str) -> tuple[int, int, int]:
    """Bytes to the next column, load and row in shared memory. Each row starts in another bank."""
    size = ITEMSIZE[accumulator(dtype)]
    return size, width * size, (loads | 1) * width * size


def launch(
    job: Reduction | Elementwise,
    plane: Plane,
    shape: Shape,
    part_steps: int,
    tuning: Tuning,
    down_first: int = 0,
) -> Launch:
    """Blocks take the plane's shorter side first, or a side of up to `down_first` patches down."""
    (columns, rows, others, reduced, _), (lanes, loads, height, full) = plane, shape
    breadth, steps, small_bytes = loads * plane.width, count(reduced), rows.strides[1]
    to_column, to_load, to_row = staged_strides(loads, plane.width, job.terms.dtype)
    x_pitch, small_pitch = rows.strides[X] // plane.load_bytes, columns.strides[1] // small_bytes
    along_x = Axis(loads, (1, to_load)), Axis(height, (x_pitch, to_row))
    along_small = Axis(height, (1, to_row)), Axis(breadth, (small_pitch, to_column))
    reaches = loads + height * x_pitch, height + breadth * abs(small_pitch)

    # Neighbouring patches share sectors, so they must run at about the same time.
    across = Axis(ceil_div(columns.size, breadth), (breadth, 0, 0, 0))
    down = Axis(ceil_div(rows.size, height), (0, height, 0, 0))
    sides = (down, across) if down.size < max(across.size, down_first) else (across, down)
    planes = [Axis(size, (0, 0, *strides)) for size, strides in others]
    blocks = launches.padded((*sides, *planes), 3)
    parts = minimum(ceil_div(steps, part_steps), 65535)

    family = "transposing" if job.kind == "reduction" else "transposing backward"
    positions = maximum(count(blocks), steps, columns.size, rows.size, *reaches)
    variant = Variant(
        *(family, job.terms, launches.wide_accesses(job.operands), plane.width, lanes, _DEPTH),
        launches.index_bits(positions, blocks + reduced, tuning),
        ranks=(len(blocks), len(reduced)),
        full_patch=full,
    )
    arguments = Arguments(
        rows.strides[X],
        columns.strides[1],
        *(blocks, reduced, along_x, along_small),
        *(plane.load_bytes, small_bytes),
        *(columns.size - breadth, rows.size - height, steps, ceil_div(steps, parts)),
        *((job.repeats, job.divisor) if job.kind == "reduction" else (job.scale, 1)),
    )
    block = WARP, ceil_div(loads * height, lanes * WARP)
    return Launch(variant, job.operands, (count(blocks), parts), block, height * to_row, arguments)
