"""Copies between an operand and a contiguous buffer.

No copy touches a byte outside the operand, but one may run a vector past its end in the buffer.
"""

from typing import Any

import numpy as np

from . import vectors
from .intrinsics import as_written, not_inlined, pairs_at, pointer_to, stack_memory
from .jit import on_integers
from .launches import PAIR_BYTES
from .vectors import store

_VECTOR = 32  # bytes
_load = vectors.loader(np.int8, _VECTOR)
_WORDS = np.int8, np.int16, np.int32, np.int64
_at1, _at2, _at4, _at8 = map(pointer_to, _WORDS)
_repeat1, _repeat2, _repeat4, _repeat8 = (vectors.repeater(word, _VECTOR) for word in _WORDS)


@on_integers
def offset(index: Any, axes: Any, rank: Any) -> Any:
    """Of the `index`th position along `rank` axes, whose sizes and strides are at that address."""
    distance = 0
    while rank > 0:
        size, stride = pairs_at(axes)[0]
        if index < size:
            return distance + index * stride
        distance += index % size * stride
        index, axes, rank = index // size, axes + PAIR_BYTES, rank - 1
    return distance


@on_integers
def _copy_each(target: Any, to_next: Any, source: Any, step: Any, count: Any, size: Any) -> None:
    if size == 4:
        for i in range(count):
            _at4(target + i * to_next)[0] = _at4(source + i * step)[0]
    elif size == 2:
        for i in range(count):
            _at2(target + i * to_next)[0] = _at2(source + i * step)[0]
    elif size == 1:
        for i in range(count):
            _at1(target + i * to_next)[0] = _at1(source + i * step)[0]
    else:
        for i in range(count):
            _at8(target + i * to_next)[0] = _at8(source + i * step)[0]
    not_inlined()


@on_integers
def copy_rows(buffer: Any, source: Any, axes: Any, run: Any, rows: Any, size: Any) -> None:
    as_written()
    step, row_step, run_bytes = pairs_at(axes)[0][1], pairs_at(axes)[1][1], run * size
    end = buffer + rows * run_bytes
    if step == 0:
        while buffer < end:
            if size < 4:
                same = _repeat1(source) if size == 1 else _repeat2(source)
            else:
                same = _repeat4(source) if size == 4 else _repeat8(source)
            for done in range(0, run_bytes, _VECTOR):
                store(buffer + done, same)
            buffer, source = buffer + run_bytes, source + row_step
    elif step == size and run_bytes >= _VECTOR:
        last = run_bytes - _VECTOR  # this vector may overlap the one before
        while buffer < end:
            for done in range(0, last, _VECTOR):
                store(buffer + done, _load(source + done))
            store(buffer + last, _load(source + last))
            buffer, source = buffer + run_bytes, source + row_step
    elif row_step == 0 and run_bytes <= _VECTOR:
        _copy_each(buffer, size, source, step, run, size)
        same = _load(buffer)
        while buffer < end:
            store(buffer, same)
            buffer += run_bytes
    elif run >= rows:
        for row in range(rows):
            _copy_each(buffer + row * run_bytes, size, source + row * row_step, step, run, size)
    else:
        for i in range(run):
            _copy_each(buffer + i * size, run_bytes, source + i * step, row_step, rows, size)


@on_integers
def gather(
    buffer: Any, start: Any, axes: Any, rank: Any, first: Any, length: Any, size: Any
) -> None:
    as_written()
    (columns, step), rows = pairs_at(axes)[0], pairs_at(axes)[1][0]
    line, column = divmod(first, columns)
    while length > 0:
        source = start + offset(line, axes + PAIR_BYTES, rank - 1) + column * step
        run = min(columns - column, length)
        runs = min(rows - line % rows, length // run) if run == columns else 1
        copy_rows(buffer, source, axes, run, runs, size)
        buffer, length = buffer + runs * run * size, length - runs * run
        line, column = line + runs, 0


@on_integers
def scatter(
    buffer: Any, start: Any, axes: Any, rank: Any, first: Any, length: Any, size: Any
) -> None:
    columns, step = pairs_at(axes)[0]
    line, column = (0, first) if first < columns else divmod(first, columns)
    while length > 0:
        target = start + offset(line, axes + PAIR_BYTES, rank - 1) + column * step
        run = min(columns - column, length)
        _copy_each(target, step, buffer, size, run, size)
        buffer, length, line, column = buffer + run * size, length - run, line + 1, 0


@on_integers
def fill(target: Any, bits: Any, length: Any, size: Any) -> None:
    """Set adjacent elements to the one that is repeated in 64 `bits`."""
    source = stack_memory(8)
    _at8(source)[0], last = bits, length * size - _VECTOR
    if last < 0:
        _copy_each(target, size, source, 0, length, size)
        return
    same = _repeat8(source)
    for done in range(0, last, _VECTOR):
        store(target + done, same)
    store(target + last, same)
    not_inlined()  # or the caller's stack would grow with each call
