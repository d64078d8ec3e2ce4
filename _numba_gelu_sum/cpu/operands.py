"""Gives an inner loop a contiguous stretch of each operand: its own memory, or else a buffer.

A `layout` is the address of the operand's rows in the plan's table. Its `buffer` is on the stack,
and starts with two words that say what it holds.
"""

from typing import Any

import numpy as np

from ..core.jobs import X
from . import copies
from .intrinsics import call_loop, pairs_at, pointer_to, words_at
from .jit import on_integers
from .launches import AHEAD, BLOCK, LANES, PAIR_BYTES

HEADER = 64
BUFFER_BYTES = HEADER + 8 * (LANES + BLOCK)
_bytes_at = pointer_to(np.int8)


@on_integers
def mark_empty(buffer: Any) -> None:
    words_at(buffer)[0] = 0


@on_integers
def address(start: Any, layout: Any, position: Any) -> Any:
    return start + copies.offset(position, layout + PAIR_BYTES, pairs_at(layout)[0][1])


@on_integers
def fetch(start: Any, layout: Any, buffer: Any, first: Any, length: Any) -> Any:
    """The address of `length` elements from the `first`."""
    (size, rank), (columns, step) = pairs_at(layout)[0], pairs_at(layout)[1]
    axes = layout + PAIR_BYTES
    if step == size and length >= BLOCK:
        if first + length <= columns:
            return start + first * size
        if first % columns + length <= columns:
            return address(start, layout, first)
    held = words_at(buffer)
    if held[0] != start or held[1] != first + length:  # else an earlier step left it there
        held[0], held[1] = start, first + length
        copies.gather(buffer + HEADER, start, axes, rank, first, length, size)
    return buffer + HEADER


@on_integers
def look_ahead(stretches: Any, x_buffer: Any, following: Any) -> None:
    """Tell the loop where x's next stretch starts. If x is gathered, that may be mostly gaps."""
    stretch = words_at(stretches)[X]
    words_at(stretches)[AHEAD] = stretch if stretch == x_buffer + HEADER else following


@on_integers
def put(
    write: Any, stretches: Any, start: Any, layout: Any, buffer: Any, first: Any, length: Any
) -> None:
    """Have the loop `write` fill `length` elements of the result from the `first`."""
    (size, rank), (columns, step) = pairs_at(layout)[0], pairs_at(layout)[1]
    if step == size and length >= BLOCK and first + length <= columns:
        call_loop(write, start + first * size, stretches, length)
    else:
        call_loop(write, buffer + HEADER, stretches, length)
        copies.scatter(buffer + HEADER, start, layout + PAIR_BYTES, rank, first, length, size)


@on_integers
def is_zero(stretch: Any, layout: Any, length: Any) -> Any:
    """Whether every bit of a fetched stretch is 0."""
    size = pairs_at(layout)[0][0]
    found = _bytes_at(stretch)[size - 1]
    if found == 0:
        for i in range(length * size):  # with no early exit, so that it is vectorised
            found |= _bytes_at(stretch)[i]
    return found == 0
