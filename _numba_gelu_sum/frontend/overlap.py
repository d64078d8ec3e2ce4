"""`out` may share no byte with an input or with itself.

The checks are exact, so `out` may lie between the elements of x, or interleave its own axes. The
usual cases are settled by arithmetic, and the rest by NumPy, within a limit on its work.
"""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple, cast

import numpy as np

from ..core.operands import ITEMSIZE, View, extent

_MOST_WORK = 1_000_000  # candidates for a shared byte: some milliseconds


class Overlap(NamedTuple):
    """The check for one layout of a call's arrays."""

    out_index: int
    views: Sequence[View]
    # For each input, its index and the distances to `out` between which their bytes may meet.
    inputs: Sequence[tuple[int, int, int]]

    def check(self, addresses: Sequence[int]) -> None:
        out_index, views, inputs = self
        out = addresses[out_index]
        for index, low, high in inputs:
            if low < out - addresses[index] < high and _overlap(
                _stand_in(addresses[index], views[index]), _stand_in(out, views[out_index])
            ):
                name = views[index].array
                raise ValueError(f"out must lie apart from {name}, got one that overlaps it")


def of(views: Sequence[View]) -> Overlap:
    """This checks `out` against itself."""
    out_index = [view.array for view in views].index("out")
    _check_apart_from_itself(out := views[out_index])
    start, end = extent(out)
    inputs = [
        (index, extent(view)[0] - end, extent(view)[1] - start)
        for index, view in enumerate(views)
        if index != out_index and 0 not in view.shape + out.shape
    ]
    return Overlap(out_index, views, inputs)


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
    for stride, size in sorted(
        [(abs(view.strides[d]), n) for d, n in enumerate(view.shape) if n > 1]
    ):
        if stride < reach:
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
