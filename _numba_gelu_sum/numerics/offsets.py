"""Which segment a row lies in, once for both devices.

The rows before the first offset count as segment -1, and those from the last as one past the last
segment. `offsets` is (address, stride, entries, rows), where rows is the length of x.
"""

from collections.abc import Callable
from typing import Any

from .lowering import Function

NO_SEGMENT = -2


def bounder(read: Function, index: Any, jit: Callable[[Function], Function]) -> Function:
    """bound(offsets, at) -> that offset, forced within x. After the last comes the end of x.

    `read` takes an address and `offsets`, and `index` is the cast to the type of these numbers.
    """

    def bound(offsets: Any, at: Any) -> Any:
        address, stride, entries, rows = offsets[:4]
        if at == entries:
            return rows
        return index(max(0, min(read(address + at * stride, offsets), rows)))

    return jit(bound)


def finder(bound: Function, index: Any, jit: Callable[[Function], Function]) -> Function:
    """find(offsets, earlier, its end, row) -> (segment, start, end), for a row from that end on.

    With no earlier segment, give NO_SEGMENT and 0. Even if the offsets are in no order, the result
    has 0 <= start <= row < end <= rows.
    """

    def find(offsets: Any, earlier: Any, earlier_end: Any, row: Any) -> Any:
        entries, low, start = offsets[2], index(earlier + 1), earlier_end
        # It is mostly the next segment. Doubling the reach passes a run of empty ones quickly.
        high, reach = index(low + 1), index(1)
        end = bound(offsets, high)
        while end <= row:
            low, start, reach = high, end, index(reach + reach)
            high = index(low + min(reach, index(entries - low)))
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
