"""Gives a loop a stretch of an operand: the operand's own memory, or else a copy in a buffer.

`start` is the address of an operand's first element, `layout` that of its layout in the table,
`axes` that of the layout's axes, and `size` is its itemsize. A `buffer` is on the stack, and has a
header of two words that say what it holds: the operand's `start`, and where the stretch ends. No
copy touches a byte outside the operand, but one may run up to a vector past its end in the buffer.
"""

from typing import Any

import numpy as np

from ..core.jobs import X
from ..numerics import Address, Function, Word
from . import simd
from .launches import AHEAD, ALPHA, BLOCK, MAX_OPERANDS, PAIR_BYTES, TILE_SIZE, type_codes
from .numba_internals import on_integers
from .simd import call_loop, pairs_at, store_vector, words_at

HEADER = 64  # bytes before a buffer's elements
BUFFER_BYTES = HEADER + 8 * (TILE_SIZE + BLOCK)
STRETCHES_BYTES = 8 * (ALPHA + 1)

_VECTOR = 32  # bytes that a copy moves at once
_load = simd.loader(np.int8, _VECTOR)
_WORDS = np.int8, np.int16, np.int32, np.int64
_at1, _at2, _at4, _at8 = map(simd.pointer_to, _WORDS)
_repeat1, _repeat2, _repeat4, _repeat8 = (simd.repeater(word, _VECTOR) for word in _WORDS)


def arguments_reader(arguments: Any) -> tuple[Function, int]:
    """A function from a kernel's `call` to its arguments, and the table's offset in `call`."""
    fields = zip(arguments._fields, type_codes(arguments), strict=True)
    record = np.dtype([("addresses", np.int64, MAX_OPERANDS), *fields])
    return simd.record_at(record), record.itemsize


# ---- Stretches ----


@on_integers
def mark_empty(buffer: Address) -> None:
    words_at(buffer)[0] = 0


@on_integers
def fetch(start: Address, layout: Address, buffer: Address, first: int, length: int) -> Address:
    """The address of `length` contiguous elements of an operand, from position `first`."""
    (size, rank), (columns, stride) = pairs_at(layout)[0], pairs_at(layout)[1]
    axes = layout + PAIR_BYTES
    if stride == size and length >= BLOCK:
        if first + length <= columns:
            return start + first * size
        if first % columns + length <= columns:
            return address(start, layout, first)
    header = words_at(buffer)
    if header[0] != start or header[1] != first + length:  # The last fetch may have been the same.
        header[0], header[1] = start, first + length
        gather(buffer + HEADER, start, axes, rank, first, length, size)
    return buffer + HEADER


@on_integers
def look_ahead(stretches: Address, x_buffer: Address, next_x: Address) -> None:
    """Has the loop prefetch from `next_x`, unless x is gathered and so may be mostly gaps."""
    stretch = words_at(stretches)[X]
    words_at(stretches)[AHEAD] = stretch if stretch == x_buffer + HEADER else next_x


@on_integers
def put(
    loop: Address,
    stretches: Address,
    start: Address,
    layout: Address,
    buffer: Address,
    first: int,
    length: int,
) -> None:
    """Has a storing `loop` write `length` elements of a result, from position `first`."""
    (size, rank), (columns, stride) = pairs_at(layout)[0], pairs_at(layout)[1]
    if stride == size and length >= BLOCK and first + length <= columns:
        call_loop(loop, start + first * size, stretches, length)
    else:
        call_loop(loop, buffer + HEADER, stretches, length)
        scatter(buffer + HEADER, start, layout + PAIR_BYTES, rank, first, length, size)


@on_integers
def is_zero(stretch: Address, layout: Address, length: int) -> bool:
    """Whether every bit of a fetched stretch is 0."""
    size = pairs_at(layout)[0][0]
    set_bits = _at1(stretch)[size - 1]
    if set_bits == 0:
        for i in range(length * size):  # An early exit would stop this from being vectorised.
            set_bits |= _at1(stretch)[i]
    return set_bits == 0


@on_integers
def address(start: Address, layout: Address, position: int) -> Address:
    return start + offset(position, layout + PAIR_BYTES, pairs_at(layout)[0][1])


@on_integers
def offset(index: int, axes: Address, rank: int) -> int:
    """The distance in bytes to the position with that flat `index` along `rank` axes."""
    distance = 0
    while rank > 0:
        length, stride = pairs_at(axes)[0]
        if index < length:
            return distance + index * stride
        distance += index % length * stride
        index, axes, rank = index // length, axes + PAIR_BYTES, rank - 1
    return distance


# ---- Copies ----


@on_integers
def gather(
    buffer: Address, start: Address, axes: Address, rank: int, first: int, length: int, size: int
) -> None:
    simd.as_written()
    (columns, stride), rows = pairs_at(axes)[0], pairs_at(axes)[1][0]
    row, column = divmod(first, columns)
    while length > 0:
        source = start + offset(row, axes + PAIR_BYTES, rank - 1) + column * stride
        run = min(columns - column, length)
        runs = min(rows - row % rows, length // run) if run == columns else 1
        copy_rows(buffer, source, axes, run, runs, size)
        buffer, length = buffer + runs * run * size, length - runs * run
        row, column = row + runs, 0


@on_integers
def scatter(
    buffer: Address, start: Address, axes: Address, rank: int, first: int, length: int, size: int
) -> None:
    columns, stride = pairs_at(axes)[0]
    row, column = (0, first) if first < columns else divmod(first, columns)
    while length > 0:
        target = start + offset(row, axes + PAIR_BYTES, rank - 1) + column * stride
        run = min(columns - column, length)
        _copy_each(target, stride, buffer, size, run, size)
        buffer, length, row, column = buffer + run * size, length - run, row + 1, 0


@on_integers
def copy_rows(
    buffer: Address, source: Address, axes: Address, run: int, rows: int, size: int
) -> None:
    """Packs `run` elements from each of `rows` rows, which lie along the first two `axes`."""
    simd.as_written()
    stride, row_stride, run_bytes = pairs_at(axes)[0][1], pairs_at(axes)[1][1], run * size
    end = buffer + rows * run_bytes
    if stride == 0:
        while buffer < end:
            if size < 4:
                repeated = _repeat1(source) if size == 1 else _repeat2(source)
            else:
                repeated = _repeat4(source) if size == 4 else _repeat8(source)
            for done in range(0, run_bytes, _VECTOR):
                store_vector(buffer + done, repeated)
            buffer, source = buffer + run_bytes, source + row_stride
    elif stride == size and run_bytes >= _VECTOR:
        last = run_bytes - _VECTOR  # The last vector may overlap the one before it.
        while buffer < end:
            for done in range(0, last, _VECTOR):
                store_vector(buffer + done, _load(source + done))
            store_vector(buffer + last, _load(source + last))
            buffer, source = buffer + run_bytes, source + row_stride
    elif row_stride == 0 and run_bytes <= _VECTOR:
        _copy_each(buffer, size, source, stride, run, size)
        repeated = _load(buffer)
        while buffer < end:
            store_vector(buffer, repeated)
            buffer += run_bytes
    elif run >= rows:
        for row in range(rows):
            _copy_each(buffer + row * run_bytes, size, source + row * row_stride, stride, run, size)
    else:
        for i in range(run):
            _copy_each(buffer + i * size, run_bytes, source + i * stride, row_stride, rows, size)


@on_integers
def fill(target: Address, bits: Word, length: int, size: int) -> None:
    """Sets `length` contiguous elements to one value. `bits` is 64 bits of copies of it."""
    source = simd.stack_memory(8)
    _at8(source)[0], last = bits, length * size - _VECTOR
    if last < 0:
        _copy_each(target, size, source, 0, length, size)
        return
    repeated = _repeat8(source)
    for done in range(0, last, _VECTOR):
        store_vector(target + done, repeated)
    store_vector(target + last, repeated)
    simd.not_inlined()  # If it were inlined, the caller's stack would grow with each call.


@on_integers
def _copy_each(
    target: Address, target_stride: int, source: Address, stride: int, count: int, size: int
) -> None:
    if size == 4:
        for i in range(count):
            _at4(target + i * target_stride)[0] = _at4(source + i * stride)[0]
    elif size == 2:
        for i in range(count):
            _at2(target + i * target_stride)[0] = _at2(source + i * stride)[0]
    elif size == 1:
        for i in range(count):
            _at1(target + i * target_stride)[0] = _at1(source + i * stride)[0]
    else:
        for i in range(count):
            _at8(target + i * target_stride)[0] = _at8(source + i * stride)[0]
    simd.not_inlined()
