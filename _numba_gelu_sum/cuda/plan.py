"""Which kernel, and which grid. Pure: the same layout on the same GPU gives the same plan."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from ..layout import (
    ITEMSIZE,
    PACKET,
    Axis,
    Gradient,
    Operand,
    Reduction,
    accumulator,
    ceil_div,
    count,
    most_parts,
    split,
)
from ..private import array_arguments

_WARP = 32
_THREADS = 256
_FEW_THREADS = 128  # for wide loads and tiles: a small block frees its registers sooner
_RESIDENT = 1536  # threads that a multiprocessor holds, roughly, at these kernels' register use
_WAVES = 32  # times the GPU should be filled over, so that the last wave's idling is small
_BATCHES = 4  # of loads for each thread, below which its set-up starts to show
_RUN = 128  # bytes that neighbouring threads should read side by side
_SPLIT_BLOCKS = 24  # for each multiprocessor, at most, from splitting a reduction
_SPLIT_SHARE = 400  # bytes of x for each byte of partial sums, at least, once the GPU is full
_CACHED = 32 << 20  # bytes of x, up to which a second launch costs more than short runs
_TAPER = 4  # how much shorter the last parts of a split are
_PLAIN_OUTPUTS, _PLAIN_TERMS = 1 << 15, 8  # up to here the launch takes longer than any kernel
_TILE_BYTES = 160  # that a thread should take from a tile
_TILE_MOST = 376  # bytes in one output's terms: a tile must fit in 48 KiB
_TILE_LEAST = 8  # bytes between outputs, up to which direct loads lie close enough together
_TILE_TERMS = 8  # in one turn of a thread's loop
_RAGGED_LEAST = 256  # bytes in a row, below which its two edges cost too much
_SHEET = 1 << 20  # bytes of incoming gradient that are worth keeping in L2
_BACKWARD_DEPTH = 2
_INT32_LIMIT = (1 << 31) - (1 << 27)  # leaves room for indices that overshoot by a block

# (lanes, depth) by the most steps that a thread takes: lanes make up for a short walk.
_WIDE_SHAPES = ((1, (4, 1)), (2, (2, 2)), (math.inf, (1, 4)))
_STRIDED_SHAPES = ((4, (8, 4)), (math.inf, (4, 8)))
_FEW_OUTPUTS_SHAPE = (1, 16)


class Variant(NamedTuple):
    """What is fixed when a kernel is compiled. No size is."""

    family: str
    source: str
    other: str  # the dtype of the result, or of the incoming gradient
    form: str
    width: int = 1  # elements in a load
    lanes: int = 1  # slots that a thread owns
    depth: int = 1  # steps whose loads are in flight together
    index_bits: int = 64
    ranks: tuple[int, ...] = ()
    reads: tuple[str, ...] = ()


class Launch(NamedTuple):
    variant: Variant
    grid: tuple[int, int]
    block: tuple[int, int]
    shared_bytes: int
    arguments: tuple[Any, ...]  # NumPy scalars, in tuples as the kernel takes them
    pointer_slots: tuple[int, ...] = (0, 1)  # the arguments that get x, out and incoming
    x_offset: int = 0
    out_offset: int = 0

    @property
    def parts(self) -> int:
        return self.grid[1]

    def describe(self) -> dict[str, str]:
        variant = self.variant
        width = PACKET if variant.family == "tiles" else variant.width * ITEMSIZE[variant.source]
        return {
            "kernel": "plain (gelu_sum_kernel)" if variant.family == "plain" else variant.family,
            "grid": "{} x {} blocks of {} x {} threads".format(*self.grid, *self.block),
            "load width": f"{width} bytes",
        }


def plan_reduction(job: Reduction, multiprocessors: int) -> tuple[Launch, ...]:
    family = _family(job)
    if family in ("plain", "tiles"):
        return (_plain(job) if family == "plain" else _tiles(job),)
    walk = _walk(job, family, multiprocessors, most_parts(job))
    if walk.parts == 1:
        return (_sweep(job, walk),)
    first, second = split(job, walk.parts)
    return _sweep(first, walk), _sweep(second, _walk(second, "strided", multiprocessors, 1))


def plan_gradient(job: Gradient) -> Launch:
    x, incoming = job.x, job.incoming
    elements, width = count(x.axes), PACKET // ITEMSIZE[x.dtype]
    bits = _index_bits(x.axes, incoming.axes)
    block_elements = _FEW_THREADS * _BACKWARD_DEPTH * width

    # Blocks that need the same stretch of a large incoming gradient run at the same time, so
    # that it comes from memory once and not once for every position of the reduced axis.
    sheet = count(_leading(incoming.axes))
    sheets = elements // sheet if sheet * ITEMSIZE[incoming.dtype] >= _SHEET else 1
    sheet_blocks = ceil_div(elements, sheets * block_elements)
    order = (Axis(sheets, sheet_blocks * block_elements), Axis(sheet_blocks, block_elements))

    variant = Variant(
        "backward",
        x.dtype,
        incoming.dtype,
        job.form,
        width,
        depth=_BACKWARD_DEPTH,
        index_bits=bits,
        ranks=(len(x.axes), len(incoming.axes)),
        reads=(_way_to_read(x, width), _way_to_read(incoming, width)),
    )
    arguments = (
        *[np.int64(0)] * 3,
        *(_pack(axes, bits) for axes in (x.axes, incoming.axes, order)),
        _integer(elements, bits),
        _real(job.scale, x.dtype),
    )
    return Launch(variant, (sheets * sheet_blocks, 1), (_FEW_THREADS, 1), 0, arguments, (0, 1, 2))


def _family(job: Reduction) -> str:
    size, column, row = ITEMSIZE[job.source], job.kept[0], job.reduced[0]
    if (
        job.source == job.target == accumulator(job.source)
        and (job.form, job.repeats, job.divisor, len(job.reduced)) == ("none", 1, 1, 1)
        and len(job.kept) <= 2
        and count(job.kept) <= _PLAIN_OUTPUTS
        and row.size <= _PLAIN_TERMS
    ):
        return "plain"
    if _in_packets(job.kept + job.reduced, size, job.x_phase):
        return "columns"
    if _fits_tiles(job):
        return "tiles"
    if _in_packets(job.reduced + job.kept, size, job.x_phase):
        return "rows"
    if (
        len(job.reduced) == 1
        and row.stride == size != column.stride
        and row.size * size >= _RAGGED_LEAST
    ):
        return "ragged"
    return "strided"


def _in_packets(axes: tuple[Axis, ...], size: int, phase: int) -> bool:
    """Whether aligned packets along the first axis cover the array exactly."""
    first, *others = axes
    offsets = [phase, first.size * size, *(axis.stride for axis in others)]
    return first.stride == size and all(offset % PACKET == 0 for offset in offsets)


def _inner(job: Reduction) -> int:
    """The outputs that lie between one term of a sum and the next."""
    return count(axis for axis in job.kept if 0 < axis.stride < job.reduced[0].stride)


def _fits_tiles(job: Reduction) -> bool:
    expected = size = ITEMSIZE[job.source]
    for axis in sorted(job.kept + job.reduced, key=lambda axis: axis.stride):
        if axis.size > 1 and axis.stride != expected:
            return False
        expected *= axis.size
    inner, terms_bytes = _inner(job), job.reduced[0].size * size
    if len(job.reduced) > 1 or inner >= _WARP or not size < terms_bytes <= _TILE_MOST:
        return False
    if inner > 1:
        return inner * terms_bytes > _TILE_LEAST
    # Rows whose length is a power of two share out evenly, and would meet in the same banks.
    conflicts = math.gcd(terms_bytes, 128) // max(4, _tile_width(job) * size)
    return terms_bytes > _TILE_LEAST and terms_bytes.bit_count() > 1 and conflicts <= 4


def _tile_width(job: Reduction) -> int:
    """Terms in one read of shared memory."""
    size = ITEMSIZE[job.source]
    aligned = math.gcd(PACKET, job.reduced[0].size * size, job.x_phase)
    return aligned // size if aligned >= 8 and _inner(job) == 1 else 1


def _plain(job: Reduction) -> Launch:
    (d, b, *_), r = (*job.kept, Axis(1, 0)), job.reduced[0]
    size = ITEMSIZE[job.source]
    x, x_slot = array_arguments((r.size, b.size, d.size), (r.stride, b.stride, d.stride), size)
    out, out_slot = array_arguments((b.size, d.size), (b.out_stride, d.out_stride), size)
    return Launch(
        Variant("plain", job.source, job.target, job.form),
        (ceil_div(count(job.kept), 128), 1),
        (128, 1),
        0,
        tuple(np.int64(value) for value in x + out),
        (x_slot, len(x) + out_slot),
        job.x_offset,
        job.out_offset,
    )


class _Walk(NamedTuple):
    """How the threads of a sweep share out slots and steps."""

    family: str
    width: int
    lanes: int
    depth: int
    across: int  # blockDim.x: neighbouring slots
    slices: int
    groups: int  # further slots; blockDim.y is slices * groups
    parts: int
    cuts: tuple[int, int, int]  # so many parts have so many steps, and the rest have this many


def _walk(job: Reduction, family: str, multiprocessors: int, part_limit: int) -> _Walk:
    size, resident = ITEMSIZE[job.source], multiprocessors * _RESIDENT
    width = 1 if family == "strided" else PACKET // size
    slot_outputs = width if family == "columns" else 1
    slots, inner = count(job.kept) // slot_outputs, max(1, _inner(job) // slot_outputs)
    steps = count(job.reduced) // (width // slot_outputs)

    # Slices fill out the run of memory that a narrow row of slots leaves.
    run = min(_RUN // (width * size), _WARP)
    affordable = max(steps // 4, min(steps // 2, 2))
    coalescing = _floor_power_of_two(min(ceil_div(run, inner), affordable))
    lanes, depth = _thread_shape(job, family, slots, steps // coalescing)
    owners = ceil_div(slots, lanes)

    # Threads to a slot: enough to fill the GPU once at any price, and to fill it many times over
    # while each still has several batches to do.
    once = min(ceil_div(resident, owners), steps // depth)
    often = min(_WAVES * resident // owners, steps // (depth * _BATCHES))
    sharing = max(coalescing, once, often)

    across = min(inner, owners, _WARP)
    if across < min(inner, owners) and owners < _THREADS:
        across = ceil_div(owners, ceil_div(owners, across))  # no nearly empty last block
    small = count(job.kept) * count(job.reduced) * size <= _CACHED and steps <= 2048
    if (small and width > 1) or job.form == "identity":
        # Rather than split, spread the slots over more blocks.
        filling = max(ceil_div(owners * _THREADS, resident), _THREADS * depth // max(steps, 1))
        across = min(across, max(2, filling))
    if job.form == "identity":
        sharing *= 2
    plenty = across * sharing < _THREADS or owners * (_FEW_THREADS // across) >= 5 * resident
    threads = _FEW_THREADS if width > 1 and plenty else _THREADS
    slices = _floor_power_of_two(min(sharing, threads * 3 // 2 // across))
    groups = max(1, min(threads // (across * slices), ceil_div(owners, across)))

    # What one block cannot share out goes to several, and costs scratch and a second pass.
    blocks, batch = ceil_div(owners, across * groups), slices * depth
    cheap = count(job.reduced) * size // (_SPLIT_SHARE * ITEMSIZE[accumulator(job.source)])
    many = min(often // slices, _SPLIT_BLOCKS * multiprocessors // blocks, cheap)
    parts = max(1, min(max(once // slices, many), part_limit, 65535))
    if steps <= batch * 2 * _BATCHES:
        parts = 1  # a second launch would take longer than finishing alone
    part_steps = max(1, ceil_div(steps, parts * batch)) * batch
    long_parts = parts = max(1, ceil_div(steps, part_steps))
    short_steps = ceil_div(part_steps, _TAPER * batch) * batch
    if parts * blocks * threads > resident and parts >= 4 and 2 * parts <= part_limit:
        # The last blocks are short, so that the GPU does not idle while a few long ones finish.
        long_parts = parts * 3 // 4
        parts = long_parts + ceil_div(steps - long_parts * part_steps, short_steps)
    cuts = long_parts, part_steps, short_steps
    return _Walk(family, width, lanes, depth, across, slices, groups, parts, cuts)


def _thread_shape(job: Reduction, family: str, slots: int, steps: int) -> tuple[int, int]:
    if family == "strided" and (slots < 64 or job.form == "identity"):
        return _FEW_OUTPUTS_SHAPE
    shapes = _STRIDED_SHAPES if family == "strided" else _WIDE_SHAPES
    if family == "ragged":  # rows differ in their edges, so a thread takes only one
        return shapes[-1][1]
    return next(shape for most, shape in shapes if steps <= most)


def _sweep(job: Reduction, walk: _Walk) -> Launch:
    kept, reduced, column = job.kept, job.reduced, job.kept[0]
    bits = _index_bits(kept, reduced, scale=walk.width)
    slot_outputs = walk.width if walk.family == "columns" else 1
    if walk.family == "columns":
        kept = _in_units_of(walk.width, kept)
    elif walk.family != "strided":
        reduced = _in_units_of(walk.width, reduced)
    steps = count(job.reduced if walk.family == "ragged" else reduced)

    target_size = ITEMSIZE[job.target]
    store = min(PACKET, slot_outputs * target_size)
    offsets = [job.out_phase, *(axis.out_stride for axis in kept)]
    wide_store = column.out_stride == target_size and all(o % store == 0 for o in offsets)

    threads = walk.across * walk.slices * walk.groups
    sums = threads * walk.lanes * slot_outputs if walk.slices > 1 else 0
    integers = (
        count(kept),
        steps,
        *walk.cuts,
        walk.slices.bit_length() - 1,
        column.out_stride,
        wide_store,
    )
    return _launch(
        job,
        Variant(
            *(walk.family, job.source, job.target, job.form),
            width=walk.width,
            lanes=walk.lanes,
            depth=walk.depth,
            index_bits=bits,
            ranks=(len(kept), len(reduced)),
        ),
        grid=(ceil_div(count(kept), walk.across * walk.groups * walk.lanes), walk.parts),
        block=(walk.across, walk.slices * walk.groups),
        shared_bytes=sums * ITEMSIZE[accumulator(job.source)],
        arguments=(
            np.int64(count(job.kept) * target_size),
            _pack(kept, bits),
            _pack(reduced, bits),
            *(_integer(value, bits) for value in integers),
        ),
    )


def _tiles(job: Reduction) -> Launch:
    size, inner, length = ITEMSIZE[job.source], _inner(job), job.reduced[0].size
    outputs, bits = count(job.kept), _index_bits(job.kept, job.reduced)
    width = _tile_width(job)
    rounds = max(1, min(_TILE_BYTES // (length * size), outputs >> 17))
    tile_outputs = _FEW_THREADS * rounds // inner * inner
    integers = tile_outputs, length * size, inner * width * size, inner * length * size
    return _launch(
        job,
        Variant(
            *("tiles", job.source, job.target, job.form),
            width=width,
            depth=max(1, _TILE_TERMS // width),
            index_bits=bits,
            ranks=(len(job.kept),),
        ),
        grid=(ceil_div(outputs, tile_outputs), 1),
        block=(_FEW_THREADS, 1),
        shared_bytes=tile_outputs * length * size + PACKET,
        arguments=(_pack(job.kept, bits), _integer(outputs, bits), *map(np.int32, integers)),
    )


def _launch(
    job: Reduction,
    variant: Variant,
    grid: tuple[int, int],
    block: tuple[int, int],
    shared_bytes: int,
    arguments: tuple[Any, ...],
) -> Launch:
    """A launch of kernel(x, out, *arguments, repeats, divisor)."""
    scale = _real(job.repeats, job.source), _real(job.divisor, job.source)
    arguments = (np.int64(0), np.int64(0), *arguments, *scale)
    return Launch(
        variant, grid, block, shared_bytes, arguments, (0, 1), job.x_offset, job.out_offset
    )


def _way_to_read(operand: Operand, width: int) -> str:
    size, (first, *others) = ITEMSIZE[operand.dtype], operand.axes
    if others and first.size % width:
        return "gather"
    if first.stride == 0:
        return "repeat"
    alignment = min(PACKET, width * size)
    aligned = all(o % alignment == 0 for o in (operand.phase, *(a.stride for a in others)))
    return "wide" if first.stride == size and aligned else "gather"


def _leading(axes: tuple[Axis, ...]) -> tuple[Axis, ...]:
    """The axes before the first one that repeats."""
    return axes[: next((a for a, axis in enumerate(axes) if axis.stride == 0), len(axes))]


def _in_units_of(width: int, axes: tuple[Axis, ...]) -> tuple[Axis, ...]:
    size, stride, out_stride = axes[0]
    return (Axis(size // width, stride * width, out_stride * width), *axes[1:])


def _floor_power_of_two(n: int) -> int:
    return 1 << max(n, 1).bit_length() - 1


def _index_bits(*groups: tuple[Axis, ...], scale: int = 1) -> int:
    """32 where every count and stride fits. Offsets, their products, always have 64 bits."""
    strides = (abs(s) for axes in groups for axis in axes for s in axis[1:])
    packed = (abs(axes[0].out_stride) * scale for axes in groups)
    return 32 if max(*map(count, groups), *strides, *packed) < _INT32_LIMIT else 64


def _integer(value: int, bits: int) -> Any:
    return (np.int32 if bits == 32 else np.int64)(value)


def _real(value: float, dtype: str) -> Any:
    return getattr(np, accumulator(dtype))(value)


def _pack(axes: Iterable[Axis], bits: int) -> tuple[tuple[Any, ...], ...]:
    """Axes for `intrinsics.locate`, which takes n // size as high_half(2n * magic) >> shift."""
    packed = []
    for size, stride, out_stride in axes:
        shift = (max(size, 1) - 1).bit_length()
        magic = ceil_div(1 << bits - 1 + shift, max(size, 1)) - (1 << bits)  # as a signed number
        packed.append(tuple(_integer(v, bits) for v in (size, magic, shift, stride, out_stride)))
    return tuple(packed)
