"""Which segment a row lies in, once for both devices.

The rows before the first offset count as segment -1, and those from the last as one past the last
segment. `offsets` is (address, stride, entries, rows), where rows is the length of x.
"""

from collections.abc import Callable
from typing import Any

from .arithmetic import Function

NOT_STARTED = -2  # in place of the segment of an earlier row


def finder(read: Function, index: Any, jit: Callable[[Function], Function]) -> Function:
    """find(offsets, earlier, its end, row) -> (segment, start, end), for a row from that end on.

    Even if the offsets are in no order, 0 <= start <= row < end <= rows. `read` takes an address
    and `offsets`, and `index` is the cast to the type of all these numbers.
    """

    @jit
    def bound(offsets: Any, at: Any) -> Any:
        address, stride, entries, rows = offsets[:4]
        if at == entries:
            return rows
        return index(max(0, min(read(address + at * stride, offsets), rows)))

    def find(offsets: Any, earlier: Any, earlier_end: Any, row: Any) -> Any:
        entries, low, start = offsets[2], index(earlier + 1), earlier_end
        # It is mostly the next segment. Doubling the reach passes a run of empty ones quickly.
        high, reach = entries if earlier == NOT_STARTED else index(low + 1), index(1)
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
