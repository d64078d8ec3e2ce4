"""`out` may share no byte with an input or with itself.

The checks are exact, so `out` may lie between the elements of x, or interleave its own axes. The
usual cases are settled by arithmetic, and the rest by NumPy, within a limit on its work.
"""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, cast

import numpy as np

from ..core.operands import ITEMSIZE, View, extent

_MOST_WORK = 1_000_000  # candidates for a shared byte: some milliseconds


class Overlap:
    """The check for one layout of a call's arrays. Making it checks `out` against itself."""

    __slots__ = ("_inputs", "_out", "out_index")

    def __init__(self, views: Sequence[View]) -> None:
        self.out_index = [view.array for view in views].index("out")
        self._out = views[self.out_index]
        _check_apart_from_itself(self._out)
        start, end = extent(self._out)
        # For each input, the distances to `out` at which their ranges of bytes meet.
        self._inputs = [
            (index, view, range(extent(view)[0] - end + 1, extent(view)[1] - start))
            for index, view in enumerate(views)
            if index != self.out_index and 0 not in view.shape + self._out.shape
        ]

    def check(self, addresses: Sequence[int]) -> None:
        out = addresses[self.out_index]
        for index, view, close in self._inputs:
            if out - addresses[index] in close and _overlap(
                _stand_in(addresses[index], view), _stand_in(out, self._out)
            ):
                raise ValueError(f"out must lie apart from {view.array}, got one that overlaps it")


def _check_apart_from_itself(out: View) -> None:
    if 0 in out.shape or _nests(out):
        return
    # Shift two colliding elements to where their indices first differ, and one of them to 0.
    written = _stand_in(1 << 62, out)
    while written.ndim:
        if _overlap(written[:1], written[1:]):
            raise ValueError(f"out must not overlap itself, got strides of {out.strides} bytes")
        written = written[0, ...]


def _overlap(a: np.ndarray[Any, Any], b: np.ndarray[Any, Any]) -> bool:
    try:
        return np.shares_memory(a, b, cast(Any, _MOST_WORK))
    except np.exceptions.TooHardError:
        raise ValueError(
            f"out must have strides so simple that {_MOST_WORK:,} steps can rule out an overlap: "
            "give a contiguous out in memory of its own"
        ) from None


def _nests(view: View) -> bool:
    """Whether each axis steps over all the axes with smaller strides."""
    reach = ITEMSIZE[view.dtype]
    for stride, size in sorted(zip(map(abs, view.strides), view.shape, strict=True)):
        if size > 1 and stride < reach:
            return False
        reach += stride * (size - 1)
    return True


def _stand_in(address: int, view: View) -> np.ndarray[Any, Any]:
    """A NumPy array at the same addresses, which may be a GPU's: it must never be read."""
    # NumPy allows only 64 axes.
    axes = [axis for axis in zip(view.shape, view.strides, strict=True) if axis[0] > 1]
    interface = {
        "version": 3,
        "typestr": f"|V{ITEMSIZE[view.dtype]}",
        "data": (address, True),
        "shape": tuple([size for size, _ in axes]),
        "strides": tuple([stride for _, stride in axes]),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
