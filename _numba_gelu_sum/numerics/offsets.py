"""Finds the segment that a row lies in, on either device.

Rows before the first offset count as segment -1, and rows from the last offset on count as the
segment after the last.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

from . import Function, Index

# (address, stride, entries, rows), where `rows` is how many rows the offsets cut into segments.
Offsets: TypeAlias = Any
NO_SEGMENT = -2


def bounder(read: Function, index: Any, jit: Callable[[Function], Function]) -> Function:
    """bound(offsets, at) reads that offset, clamped to [0, rows]. After the last comes `rows`.

    read(address, offsets) loads one offset, and `index` casts to the kernel's integer type.
    """

    def bound(offsets: Offsets, at: Index) -> Index:
        address, stride, entries, rows = offsets[:4]
        if at == entries:
            return rows
        return index(max(0, min(read(address + at * stride, offsets), rows)))

    return jit(bound)


def finder(bound: Function, index: Any, jit: Callable[[Function], Function]) -> Function:
    """find(offsets, earlier, earlier_end, row) returns the row's segment, and its start and end.

    The search starts after the segment `earlier`, which must end at or before the row. If none is
    known, pass NO_SEGMENT and 0. Even for unsorted offsets, 0 <= start <= row < end <= rows.
    """

    def find(offsets: Offsets, earlier: Index, earlier_end: Index, row: Index) -> tuple[Index, ...]:
        entries, low, start = offsets[2], index(earlier + 1), earlier_end
        # The row is usually in the next segment. Doubling the jump passes empty ones quickly.
        high, jump = index(low + 1), index(1)
        end = bound(offsets, high)
        while end <= row:
            low, start, jump = high, end, index(jump + jump)
            high = index(low + min(jump, index(entries - low)))
            end = bound(offsets, high)
        while index(high - low) > 1:
            middle = index(low + index(index(high - low) >> 1))
            value = bound(offsets, middle)
            if value <= row:
                low, start = middle, value
            else:
                high, end = middle, value
        return low, start, end

    return jit(find)
