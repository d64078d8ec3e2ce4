"""The families for an x whose result, or grad_output, is its transpose.

That result or grad_output is the *small* array. Two kept axes make up the *plane*: x is contiguous
along its *columns*, and the small array along its *rows*. A block takes a *patch* of the plane, and
transposes it in shared memory. At each step a thread makes `items` narrow loads.
"""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ..core.jobs import OUT, Axis, Elementwise, Reduction, X, bare_sum, count
from ..core.layout import ITEMSIZE, VECTOR_BYTES, Role, accumulator, alignment, ceil_div
from ..core.symbolic import maximum, minimum
from ..numerics import Address, Function, Registers
from . import launches
from .launches import SECTOR, WARP, Access, Axes, Index, Int64, Launch, Real, Variant
from .sweep import scatters_stores
from .tuning import Tuning

if TYPE_CHECKING:
    from .common.intrinsics import CudaArithmetic
    from .common.operands import Operands


_MAX_TERMS = 64  # A sum of up to this many terms keeps its error bound without carries.
_FULL_HEIGHT = 32  # rows in a full patch
_THREADS = 256
_MAX_LOAD_BYTES = 8  # Wider loads would be staged in too few banks of shared memory.
_MAX_ITEMS = 8
_MAX_STEP_BYTES = 32  # the most that a thread loads at one step
_UNROLL = 4
_SMALL = 1  # the small array's position in an axis's strides, after X


# ---- The plan ----


class Arguments(NamedTuple):
    row_stride: Int64  # bytes between rows, in x and in its gradient
    column_stride: Int64  # bytes between columns, in the small array
    blocks: Axes  # map a block to its first column and row, and to its plane in each array
    reduced: Axes
    along_x: Axes  # a patch's two axes, with strides in loads of x and in bytes of shared memory
    along_small: Axes  # those axes in the small array's order, with its strides in elements
    load_bytes: Index
    small_bytes: Index  # the small array's itemsize
    last_column: Index  # where the last patch starts, so that it overlaps the one before
    last_row: Index
    steps: Index
    part_steps: Index
    factor: Real  # a sum's `repeats`, or a gradient's `alpha`
    divisor: Real


class Plane(NamedTuple):
    """A job's axes, each with its strides in x and in the small array."""

    columns: Axis
    rows: Axis
    others: tuple[Axis, ...]  # the other kept axes
    reduced: tuple[Axis, ...]
    alignment: int  # the alignment in bytes of both ends of x's rows, up to a sector

    @property
    def area(self) -> int:
        return self.columns.size * self.rows.size

    @property
    def load_bytes(self) -> int:
        return min(self.alignment, _MAX_LOAD_BYTES)

    @property
    def width(self) -> int:
        """The elements in a load."""
        return self.load_bytes // self.columns.strides[X]

    @property
    def items(self) -> int:
        """The most loads that a thread should make at each step."""
        return min(_MAX_ITEMS, _MAX_STEP_BYTES // self.load_bytes)


class _PatchShape(NamedTuple):
    items: int
    loads: int  # loads in one row
    height: int  # in rows
    full: bool = False  # whether every thread is busy, and the sides are powers of two


def plan_forward(job: Reduction, whole_vectors: bool, tuning: Tuning) -> Launch | None:
    """The launch for short sums, which one block can finish, or None if a sweep is better.

    `whole_vectors` says whether a sweep could read x in whole vectors.
    """
    outputs, steps = count(job.kept), count(job.reduced)
    if len(job.operands) > 2 or outputs <= tuning.patch_outputs or not 0 < steps <= _MAX_TERMS:
        return None
    plane = _find_plane(job, job.kept, job.reduced, tuning)
    if not plane:
        return None
    # A block takes whole sums, so longer ones need more outputs to fill the GPU evenly.
    size = plane.columns.strides[X]
    length = steps if whole_vectors and size == 2 else min(steps, tuning.patch_long_sum)
    fills_evenly = outputs > tuning.patch_outputs_per_step * length
    if scatters_stores(job, tuning):
        pays = not whole_vectors or (fills_evenly and not _has_a_short_side(plane, tuning))
    else:  # A float64 sum is bound by arithmetic, wherever its stores go.
        far_apart = size == 4 and plane.columns.size >= tuning.far_columns
        pays = far_apart and outputs > tuning.far_outputs
    if not pays:
        return None

    # A cut through a row of the result may leave part of a sector on either side.
    height = plane.rows.size if plane.rows.size < 2 * _FULL_HEIGHT else _FULL_HEIGHT
    split_sectors = steps <= tuning.patch_few_steps and plane.columns.strides[_SMALL] % SECTOR != 0
    shape = _full_shape(plane, tuning) if fills_evenly else None
    shape = shape or _fitted_shape(plane, plane.items // (1 if fills_evenly else 2), height)
    down_first = tuning.near_blocks if split_sectors else 0
    return _launch(job, plane, shape, steps, tuning, down_first)


def plan_backward(job: Elementwise, grad_output: int, tuning: Tuning) -> Launch | None:
    """The launch for x's gradient, or None if patches do not suit the job."""
    if len(job.operands) > 3 or job.axes[X] != job.axes[OUT]:
        return None
    axes, stride = [], ITEMSIZE[job.operands[X].dtype]
    for size, (grad_stride,) in job.axes[grad_output]:
        axes.append(Axis(size, (stride, grad_stride)))
        stride *= size
    kept = tuple([axis for axis in axes if axis.strides[_SMALL]])
    reduced = tuple([axis for axis in axes if not axis.strides[_SMALL]]) or (Axis(1, (0, 0)),)
    plane = _find_plane(job, kept, reduced, tuning)
    if not plane:
        return None

    # Flat patches write long runs. They pay with many steps, and where runs end within sectors.
    height = _FULL_HEIGHT if count(reduced) <= tuning.patch_few_steps else _FULL_HEIGHT // 2
    height = _FULL_HEIGHT // 4 if plane.alignment < SECTOR else height
    to_fill = count(axes) // (tuning.patch_filling * tuning.multiprocessors)
    part_steps = max(tuning.patch_few_steps, min(to_fill, tuning.patch_max_steps))
    shape = _fitted_shape(plane, plane.items, height)
    return _launch(job, plane, shape, part_steps, tuning)


def _has_a_short_side(plane: Plane, tuning: Tuning) -> bool:
    """Whether the plane is so narrow or small that a sweep's accesses are hardly scattered."""
    columns, rows, steps = plane.columns, plane.rows, count(plane.reduced)
    sectors = 2 if steps >= tuning.patch_few_steps else 1
    few_columns = columns.size * columns.strides[X] <= sectors * SECTOR
    few_rows = rows.size * rows.strides[_SMALL] <= VECTOR_BYTES and rows.size <= 2 * steps
    small = plane.area < tuning.small_plane
    return few_columns or (few_rows and plane.alignment == SECTOR) or small


def _find_plane(
    job: Reduction | Elementwise, kept: tuple[Axis, ...], reduced: tuple[Axis, ...], tuning: Tuning
) -> Plane | None:
    """The plane, or None if the small array is no transpose of x or a patch would be too empty."""
    (columns, *others), x, small = kept, job.operands[X], job.operands[-1]
    rows = next((axis for axis in others if axis.strides[_SMALL] == ITEMSIZE[small.dtype]), None)
    if rows is None or columns.strides[X] != ITEMSIZE[x.dtype]:
        return None
    others.remove(rows)
    ends = [columns.size * columns.strides[X], *[axis.strides[X] for axis in kept[1:] + reduced]]
    plane = Plane(columns, rows, tuple(others), reduced, alignment(SECTOR, x.misalignment, *ends))
    return plane if plane.area >= tuning.min_plane else None


def _full_shape(plane: Plane, tuning: Tuning) -> _PatchShape | None:
    """The shape of a full patch, or None if such patches would not fit or overlap too much."""
    columns, rows, loads = plane.columns.size, plane.rows.size, _full_loads(plane.items)
    breadth = loads * plane.width
    covered = ceil_div(columns, breadth) * breadth * ceil_div(rows, _FULL_HEIGHT) * _FULL_HEIGHT
    if columns < breadth or rows < _FULL_HEIGHT or covered > tuning.max_overlap * plane.area:
        return None
    return _PatchShape(plane.items, loads, _FULL_HEIGHT, full=True)


def _full_loads(items: int) -> int:
    return _THREADS * items // _FULL_HEIGHT


def _fitted_shape(plane: Plane, items: int, height: int) -> _PatchShape:
    """A patch that divides the plane almost evenly. Only a narrow one exceeds `height` rows."""
    columns, rows, max_loads = plane.columns, plane.rows, _THREADS * items
    row_unit = alignment(SECTOR, columns.strides[_SMALL]) // rows.strides[_SMALL]
    height = _even_piece(rows.size, height, row_unit)
    row_loads = columns.size // plane.width
    loads = _even_piece(row_loads, max_loads // height, plane.alignment // plane.load_bytes)
    if loads == row_loads:
        height = _even_piece(rows.size, max_loads // loads, row_unit)
    return _PatchShape(items, loads, height)


def _even_piece(length: int, max_piece: int, unit: int) -> int:
    """The length of the fewest equal pieces that cover `length`: whole units, if several fit."""
    if length <= max_piece:
        return length
    unit = unit if max_piece >= 2 * unit else 1
    pieces = ceil_div(length, max_piece // unit * unit)
    return ceil_div(length, pieces * unit) * unit


def _staged_strides(loads: int, width: int, dtype: str) -> tuple[int, int, int]:
    """Bytes to the next column, load and row in shared memory. Each row starts in another bank."""
    size = ITEMSIZE[accumulator(dtype)]
    return size, width * size, (loads | 1) * width * size


def _launch(
    job: Reduction | Elementwise,
    plane: Plane,
    shape: _PatchShape,
    part_steps: int,
    tuning: Tuning,
    down_first: int = 0,
) -> Launch:
    """Consecutive blocks follow the side of the plane that has fewer patches.

    They go down the rows regardless, if that takes fewer than `down_first` patches.
    """
    (columns, rows, others, reduced, _), (items, loads, height, full) = plane, shape
    breadth, steps, small_bytes = loads * plane.width, count(reduced), rows.strides[_SMALL]
    to_column, to_load, to_row = _staged_strides(loads, plane.width, job.terms.dtype)
    x_pitch = rows.strides[X] // plane.load_bytes
    small_pitch = columns.strides[_SMALL] // small_bytes
    along_x = Axis(loads, (1, to_load)), Axis(height, (x_pitch, to_row))
    along_small = Axis(height, (1, to_row)), Axis(breadth, (small_pitch, to_column))
    max_offsets = loads + height * x_pitch, height + breadth * abs(small_pitch)

    # Neighbouring patches share sectors, so they must run at about the same time.
    across = Axis(ceil_div(columns.size, breadth), (breadth, 0, 0, 0))
    down = Axis(ceil_div(rows.size, height), (0, height, 0, 0))
    sides = (down, across) if down.size < max(across.size, down_first) else (across, down)
    planes = [Axis(size, (0, 0, *strides)) for size, strides in others]
    blocks = launches.padded((*sides, *planes), 3)
    parts = minimum(ceil_div(steps, part_steps), 65535)

    family = "transposing" if job.kind == "reduction" else "transposing backward"
    positions = maximum(count(blocks), steps, columns.size, rows.size, *max_offsets)
    variant = Variant(
        *(family, job.terms, launches.wide_accesses(job.operands), plane.width, items, _UNROLL),
        launches.index_bits(positions, blocks + reduced, tuning),
        ranks=(len(blocks), len(reduced)),
        full_patch=full,
    )
    arguments = Arguments(
        rows.strides[X],
        columns.strides[_SMALL],
        *(blocks, reduced, along_x, along_small),
        *(plane.load_bytes, small_bytes),
        *(columns.size - breadth, rows.size - height, steps, ceil_div(steps, parts)),
        *((job.repeats, job.divisor) if job.kind == "reduction" else (job.alpha, 1)),
    )
    block = WARP, ceil_div(loads * height, items * WARP)
    return Launch(variant, job.operands, (count(blocks), parts), block, height * to_row, arguments)


# ---- The kernels ----


def build_forward(variant: Variant, arithmetic: "CudaArithmetic") -> Function:
    from numba import cuda

    from .common import blocks, intrinsics
    from .common.operands import Load, at_addresses

    patch = _Patch(variant, arithmetic)
    corner, find_in_x, find_in_out = patch.corner, patch.find_in_x, patch.find_in_small
    width, outputs = variant.width, variant.items * variant.width
    jit, real, advance = arithmetic.jit, arithmetic.real, intrinsics.advance
    (read_shared, write_shared), sum_size = blocks.shared_sums(arithmetic), np.dtype(real).itemsize
    operands = at_addresses(variant.accesses, width, variant.terms, arithmetic)
    add, write = operands.add, blocks.writer(variant.out_dtype, 1, arithmetic)

    # In float32 a batch is added up in registers of its own, after the totals, so that the totals
    # are rounded less often. The other dtypes' error bounds allow for a rounding at every term.
    batch_sums = outputs if variant.x_dtype == "float32" else 0
    sums = outputs + batch_sums

    @jit
    def add_terms(load: Load, address: Address) -> None:
        # The forward kernel has no invariant operands, and passes its totals in their place.
        totals, first = load.invariant, batch_sums + load.item * width
        for j in range(width):
            totals[first + j] = add(totals[first + j], load, j)

    @jit
    def carry(totals: Registers) -> None:
        for k in range(batch_sums):
            totals[k] += totals[batch_sums + k]
            totals[batch_sums + k] = real(0)

    @jit
    def stage(item: Index, totals: Registers, plan: Arguments) -> None:
        exists, _, staged = find_in_x(item, plan.along_x)
        if exists:
            for j in range(width):
                write_shared(staged + j * sum_size, totals[item * width + j])

    @jit
    def store(k: Index, totals: Registers, plan: Arguments, out: Address) -> None:
        _, offset, staged = find_in_out(k, plan.along_small)
        totals[k] = read_shared(staged)
        write(advance(out, offset, plan.small_bytes), totals, k)

    walk = patch.walker(operands, add_terms, carry)
    stage_all = intrinsics.unrolled(variant.items, stage)
    store_all = intrinsics.unrolled(outputs, store)

    def gelu_sum_transposing(addresses: Any, plan: Arguments) -> None:
        (in_x, in_out), totals = corner(plan), intrinsics.registers(sums, real)
        for k in range(sums):
            totals[k] = real(0)
        # The planner keeps the sums short enough to need no compensation.
        walk(totals, plan, addresses[X] + in_x, 0)
        if plan.factor != real(1) or plan.divisor != real(1):
            for k in range(outputs):
                totals[k] = totals[k] / plan.divisor * plan.factor
        stage_all((totals, plan))
        cuda.syncthreads()
        store_all((totals, plan, addresses[OUT] + in_out))

    return gelu_sum_transposing


def build_backward(variant: Variant, arithmetic: "CudaArithmetic") -> Function:
    from numba import cuda

    from .common import blocks, intrinsics
    from .common.operands import Load, at_addresses

    patch = _Patch(variant, arithmetic)
    corner, find_in_x, find_in_grad = patch.corner, patch.find_in_x, patch.find_in_small
    width, items, sums_dtype = variant.width, variant.items, accumulator(variant.terms.dtype)
    jit, advance = arithmetic.jit, intrinsics.advance
    _, write_shared = blocks.shared_sums(arithmetic)

    # The grad_output is copied to shared memory, and read from there as an invariant operand.
    (x, out, given), grad_at = variant.accesses, variant.position(Role.GRAD_OUTPUT)
    grad_output = at_addresses([given._replace(role=Role.X)], 1, bare_sum(sums_dtype), arithmetic)
    load_grad, value = grad_output.load_rest, grad_output.elements[Role.X]
    staged = Access(Role.GRAD_OUTPUT, sums_dtype, "staged", invariant=True)
    operands = at_addresses([x, out, staged], width, variant.terms, arithmetic)
    grad_words = items * width * grad_output.words
    invariant_words = items * operands.invariant_words
    walk = patch.walker(operands, operands.store, jit(lambda invariant: None))
    load_invariants = operands.load_invariants

    @jit
    def fetch(k: Index, words: Registers, plan: Arguments, first: Address) -> None:
        offset = find_in_grad(k, plan.along_small)[1]
        load_grad(Load(words, 0, words, k), advance(first, offset, plan.small_bytes))

    @jit
    def stage(k: Index, words: Registers, plan: Arguments) -> None:
        exists, _, staged = find_in_grad(k, plan.along_small)
        if exists:
            write_shared(staged, value(Load(words, 0, words, k), 0))

    fetch_all, stage_all = (intrinsics.unrolled(items * width, each) for each in (fetch, stage))

    def gelu_sum_transposing_backward(addresses: Any, plan: Arguments) -> None:
        (in_x, in_grad), words = corner(plan), intrinsics.registers(grad_words, np.int32)
        fetch_all((words, plan, addresses[grad_at] + in_grad))
        stage_all((words, plan))
        cuda.syncthreads()
        invariant = intrinsics.registers(invariant_words, np.int32)
        for item in range(items):
            load_invariants(Load(invariant, item, invariant, 0), find_in_x(item, plan.along_x)[2])
        walk(invariant, plan, addresses[X] + in_x, addresses[OUT] + in_x)

    return gelu_sum_transposing_backward


class _Patch:
    """Builds the device functions with which a block's threads share out a patch, and walk x.

    The patch is counted through line by line, in the order of whichever array is accessed. Each
    warp takes one stretch of that count, so it touches neighbouring elements whatever the shape.

    `find_in_x(k, order)` and `find_in_small(k, order)` find a thread's kth load or element. They
    give whether it exists, its offset in the array, and its address in shared memory. There, the
    next one in a line is `near` bytes on, and the next line is `far` bytes on.
    """

    def __init__(self, variant: Variant, arithmetic: "CudaArithmetic") -> None:
        from numba import cuda

        from .common import intrinsics

        self.variant, self.arithmetic = variant, arithmetic
        self._index = index = intrinsics.integer(variant.index_bits)
        locate, size = intrinsics.locate, ITEMSIZE[variant.x_dtype]

        def corner(plan: Arguments) -> Any:
            """The offsets of the block's patch in x and in the small array."""
            column, row, in_x, in_small = locate(index(cuda.blockIdx.x), plan.blocks)
            column, row = min(column, plan.last_column), min(row, plan.last_row)
            in_x += row * plan.row_stride + column * size
            return in_x, in_small + column * plan.column_stride + row * plan.small_bytes

        self.corner = arithmetic.jit(corner)
        items, elements = variant.items, variant.items * variant.width
        if variant.full_patch:
            loads = _full_loads(items)
            to_column, to_load, to_row = _staged_strides(loads, variant.width, variant.terms.dtype)
            self.find_in_x = self._full_finder(items, loads, to_load, to_row)
            self.find_in_small = self._full_finder(elements, _FULL_HEIGHT, to_row, to_column)
        else:
            self.find_in_x, self.find_in_small = map(self._finder, (items, elements))

    def _finder(self, each: int) -> Function:
        """Builds find(k, order) for a patch of any shape, with `each` values of k for a thread."""
        from numba import cuda

        from .common import blocks, intrinsics

        index, int32 = self._index, intrinsics.integer(32)
        divide = blocks.divider(self.variant.index_bits, self.arithmetic)
        shared_memory = intrinsics.shared_memory()

        def find(k: Index, order: Any) -> Any:
            (length, _, _, _, near), (lines, _, _, pitch, far) = order
            first = index(cuda.threadIdx.y * each * WARP + cuda.threadIdx.x)
            wanted, end = index(first + k * WARP), index(length * lines)
            at = min(wanted, index(end - 1))  # Repeat the last, so that no load needs a test.
            line = divide(at, order[0])[0]
            staged = shared_memory() + at * near + line * index(far - length * near)
            return wanted < end, index(at + line * index(pitch - length)), int32(staged)

        return self.arithmetic.jit(find)

    def _full_finder(self, each: int, length: int, near: int, far: int) -> Function:
        """Builds find(k, order) for a full patch.

        It avoids the division, which would take as long as a very short sum.
        """
        from numba import cuda

        from .common import intrinsics

        index, int32, lines = self._index, intrinsics.integer(32), each * WARP // length
        shared_memory = intrinsics.shared_memory()

        def find(k: Index, order: Any) -> Any:
            at, line = cuda.threadIdx.x, int32(cuda.threadIdx.y * lines)
            along, down, pitch = k * WARP % length, k * WARP // length, order[1][3]
            staged = int32(shared_memory() + at * near + line * far) + along * near + down * far
            return True, index(index(at + line * pitch) + down * pitch + along), int32(staged)

        return self.arithmetic.jit(find)

    def walker(self, operands: "Operands", action: Function, after_batch: Function) -> Function:
        """Builds walk(invariant, plan, x, out), which loads the patch at address x, step by step.

        For each load it calls action(load, the address as far from `out` as the load is from x),
        and after every `unroll` steps after_batch(invariant).
        """
        from numba import cuda

        from .common import intrinsics

        jit, unroll, items = self.arithmetic.jit, self.variant.unroll, self.variant.items
        index, find, batch_words = self._index, self.find_in_x, unroll * items * operands.words
        load_steps, use_steps = map(self._for_each_load, (operands.load_rest, action))

        def walk(invariant: Registers, plan: Arguments, x: Address, out: Address) -> None:
            offsets = intrinsics.registers(items, index)
            words = intrinsics.registers(batch_words, np.int32)
            for item in range(items):
                offsets[item] = find(item, plan.along_x)[1]
            step = index(cuda.blockIdx.y * plan.part_steps)
            end = min(index(step + plan.part_steps), plan.steps)
            while step < end:
                load_steps((step, end, x, plan, (offsets, invariant, words)))
                use_steps((step, end, out, plan, (offsets, invariant, words)))
                after_batch(invariant)
                step = index(step + unroll)

        return jit(walk)

    def _for_each_load(self, action: Function) -> Function:
        """Calls action(load, address) for each item, at each step of a batch that exists."""
        from .common import intrinsics
        from .common.operands import Load

        jit, index, items = self.arithmetic.jit, self._index, self.variant.items
        locate, advance = intrinsics.locate, intrinsics.advance

        @jit
        def at_item(item: Index, u: Index, first: Address, plan: Arguments, registers: Any) -> None:
            offsets, invariant, words = registers
            load = Load(invariant, item, words, u * items + item, plan.factor)
            action(load, advance(first, offsets[item], plan.load_bytes))

        at_items = intrinsics.unrolled(items, at_item)

        @jit
        def at_step(
            u: Index, step: Index, end: Index, first: Address, plan: Arguments, registers: Any
        ) -> None:
            if index(step + u) < end:
                at_items((u, first + locate(index(step + u), plan.reduced)[X], plan, registers))

        return intrinsics.unrolled(self.variant.unroll, at_step)
