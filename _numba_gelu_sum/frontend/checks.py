"""The checks of single arguments, and of the overlap of `out`. torch.compile traces this file.

A compiled call checks every global that was traced, and a module that is reached by two names takes
much the longest. So traced code imports these functions, and not this module.
"""

import math
import operator
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..core.layout import FLOATS, ITEMSIZE, VECTOR_BYTES, Shape, View, dense_strides, extent
from .torch_internals import constant_for_dynamo, is_jit_tracing

NAMES = {getattr(torch, name): name for name in ITEMSIZE}
DTYPES = {name: dtype for dtype, name in NAMES.items() if name in FLOATS}
MAX_ROWS = (1 << 31) - 2  # A graph's rows and edges must be numbered in 32 bits.
_INTEGERS = [dtype for dtype, name in NAMES.items() if "int" in name]
_MISREADS_DTYPES = torch.__version__ < "2.13"


class Accepted(NamedTuple):
    """The dtypes that an argument may have."""

    names: frozenset[str]
    in_words: str


FLOAT = Accepted(frozenset(FLOATS), "float16, bfloat16, float32 or float64")
REAL = Accepted(frozenset(ITEMSIZE), f"bool, an integer, {FLOAT.in_words}")
INDEX = Accepted(frozenset(["int32", "int64"]), "int32 or int64")


def dtype_name(dtype: Any, argument: str, accepted: Accepted) -> str:
    """The name of a PyTorch or NumPy dtype, which must be one of those `accepted`."""
    if isinstance(dtype, torch.dtype):
        name = NAMES.get(dtype, "")
    elif isinstance(dtype, str) and dtype in DTYPES:
        name = dtype
    else:
        try:
            name = np.dtype(dtype).name
        except (TypeError, ValueError):
            name = ""
    if name not in accepted.names:
        raise TypeError(f"{argument} must be {accepted.in_words}, got {dtype}")
    return name


def check_dense(tensor: Any, argument: str) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{argument} must be a tensor, as x is, got {type(tensor).__name__}")
    if tensor.is_nested:
        raise TypeError(f"{argument} must be a dense tensor, got a nested one")
    if type(tensor) is not Tensor and isinstance(tensor, torch.masked.MaskedTensor):
        raise TypeError(f"{argument} must be a dense tensor, got a masked one")
    if tensor.layout != torch.strided:
        raise TypeError(f"{argument} must be a dense tensor, got layout {tensor.layout}")


def may_hold(condition: Any) -> bool:
    """Test a condition on sizes. If it depends on traced data it passes: operators check again."""
    if is_dynamo_compiling() or isinstance(condition, torch.SymBool):
        from torch.fx.experimental.symbolic_shapes import guard_or_true

        return guard_or_true(condition)
    return condition


def surely_holds(condition: Any) -> bool:
    """Test a condition on sizes. Unlike `may_hold`, never restrict a traced program's sizes."""
    if is_dynamo_compiling() or isinstance(condition, torch.SymBool):
        from torch.fx.experimental.symbolic_shapes import statically_known_true

        return statically_known_true(condition)
    return condition


def same_shape(shape: Sequence[int], wanted: Sequence[int]) -> bool:
    return len(shape) == len(wanted) and all(may_hold(n == wanted[d]) for d, n in enumerate(shape))


def check_edges(shape: Sequence[int], edges: int, argument: str) -> None:
    if not same_shape(shape, (edges,)):
        raise ValueError(f"{argument} must have the index's length, {edges}, got {tuple(shape)}")


def check_broadcasts(
    shape: Sequence[int], x_shape: Sequence[int], argument: str, whose: str = "x's"
) -> None:
    if broadcasts(shape, x_shape):
        return
    missing = len(x_shape) - len(shape)
    message = f"{argument} must broadcast to {whose} shape {tuple(x_shape)}, got {tuple(shape)}"
    for added in range(missing, 0, -1):  # It may be meant for earlier axes.
        if broadcasts(shape, x_shape[:-added]):
            raise ValueError(f"{message}; did you mean {argument}[...{', None' * added}]?")
    raise ValueError(message)


def broadcasts(shape: Sequence[int], target: Sequence[int]) -> bool:
    missing = len(target) - len(shape)
    # Test equality first, since that is what a compiler knows of two symbolic sizes.
    return missing >= 0 and all(
        may_hold(size == target[missing + d]) or may_hold(size == 1) for d, size in enumerate(shape)
    )


def flag(value: Any, argument: str) -> bool:
    if not isinstance(value, (int, np.bool_)):
        raise TypeError(f"{argument} must be a bool, got {value!r}")
    return bool(value)


def checked_size(size: Any) -> int:
    """Check a number of rows. A traced one stays a symbol, or for TorchScript a tensor."""
    if not is_dynamo_compiling() and type(size) is int and 0 <= size <= MAX_ROWS:
        return size
    if isinstance(size, Tensor):
        is_integer = size.dtype in _INTEGERS and size.numel() == 1
    else:
        is_integer = isinstance(size, (int, torch.SymInt, np.integer)) and type(size) is not bool
    if not is_integer:
        raise TypeError(f"size must be an integer, the rows of the result, got {size!r}")
    if not isinstance(size, (int, torch.SymInt, Tensor)):
        size = operator.index(size)
    elif isinstance(size, Tensor) and not is_jit_tracing():
        size = size.item()
    if not may_hold(size >= 0):
        raise ValueError(f"size must not be negative, got {size}")
    if surely_holds(size > MAX_ROWS):
        raise ValueError(f"size must be at most {MAX_ROWS:,}, got {size}")
    return size


def checked_keepdim(keepdim: Any) -> bool:
    if not isinstance(keepdim, (bool, np.bool_)):
        raise TypeError(
            f"keepdim must be a bool, got {keepdim!r}. To reduce several axes, give dim as a tuple"
        )
    return bool(keepdim)


def checked_approximate(approximate: Any) -> str:
    if not isinstance(approximate, str) or approximate not in ("none", "tanh"):
        raise ValueError(f'approximate must be "none" or "tanh", got {approximate!r}')
    return approximate


def checked_empty(empty: Any) -> float:
    if not isinstance(empty, (float, int, np.floating, np.integer)):
        raise TypeError(f"empty must be a number, got {empty!r}")
    if isinstance(empty, int) and empty.bit_length() > 1023:
        raise ValueError(f"empty must fit in a float, got an integer of {empty.bit_length()} bits")
    # Use one NaN and one zero, so that options are equal exactly if their results are.
    return float(empty) + 0.0 if empty == empty else math.nan


def as_text(empty: float, dtype: torch.dtype | None) -> tuple[str, str]:
    """`empty` and `dtype` for an operator's `.text` overload, which AOTInductor can store.

    It stores arguments as JSON, which has no inf or NaN. The default dtype becomes "".
    """
    if is_dynamo_compiling():  # Dynamo makes a number symbolic once it has changed.
        empty = torch.fx.experimental.symbolic_shapes.guard_scalar(empty)
    return str(empty), "" if dtype is None else NAMES[dtype]


@constant_for_dynamo  # An older Dynamo would take any compile for an export.
def exports_dtype_as_text() -> bool:
    """An older AOTInductor would hand our operator another dtype, and then misread its result."""
    return _MISREADS_DTYPES and torch.compiler.is_exporting()


def dim_tuple(dim: Any) -> tuple[int, ...]:
    """`dim` as a tuple of integers, which is empty for None."""
    if dim is None:
        return ()
    given = dim if isinstance(dim, (tuple, list)) else (dim,)
    try:
        axes = [operator.index(axis) for axis in given if type(axis) is not bool]
    except TypeError:
        axes = []
    if len(axes) != len(given):
        raise TypeError(f"dim must be an integer, a tuple or list of them, or None, got {dim!r}")
    return tuple(axes)


def checked_axes(dim: Any, rank: int) -> tuple[int, ...]:
    """The axes that `dim` names, in rising order and counted from 0. Naming none means all."""
    if type(dim) is int and 0 <= dim < rank:
        return (dim,)
    limit = max(rank, 1)  # As in PyTorch, a 0-d input takes 0 and -1.
    # These are flags because torch.compile can get `in` wrong for an integer that came from NumPy.
    named = [False] * limit
    for axis in dim_tuple(dim):
        if not -limit <= axis < limit:
            raise IndexError(f"dim must be in [{-limit}, {limit - 1}] for a {rank}-d x, got {axis}")
        if named[axis]:
            raise ValueError(f"dim must name each axis once, got {dim!r}")
        named[axis] = True
    return tuple(d for d in range(rank) if named[d] or not any(named))


def view_of(
    argument: str, dtype: str, shape: Shape, strides: Sequence[int], misalignment: int
) -> View:
    """Check a layout and return its view. Empty `strides` mean a contiguous array."""
    size = ITEMSIZE[dtype]
    if (strides and len(strides) != len(shape)) or any([length < 0 for length in shape]):
        raise ValueError(f"{argument} must have a stride for each size, got {strides} for {shape}")
    if 0 in shape:
        return View(argument, dtype, shape, dense_strides(shape, size))
    strides = tuple(strides) or dense_strides(shape, size)
    if misalignment % size or any([shape[d] > 1 and s % size for d, s in enumerate(strides)]):
        raise ValueError(
            f"{argument}'s elements must be aligned to {size} bytes, "
            f"got an address of {misalignment} modulo {VECTOR_BYTES} and strides {strides}"
        )
    return View(argument, dtype, shape, strides, misalignment)


def checked_address(argument: str, address: int, shape: Shape) -> int:
    """Refuse a null pointer, except for an empty array, whose address is taken as 0."""
    if 0 in shape:
        return 0
    if address == 0:
        raise ValueError(f"{argument} must have memory for its elements, got a null pointer")
    return address


# ---- The overlap of `out` with an input or with itself ----
# The checks are exact, so `out` may lie between the elements of x, or interleave its own axes. The
# usual cases are settled by arithmetic, and the rest by NumPy, within a limit on its work.

_MAX_WORK = 1_000_000  # the candidates for a shared byte that NumPy tries, in some milliseconds


class Overlap(NamedTuple):
    """The check that `out` shares no byte with an input, for one layout of a call's arrays."""

    out_index: int
    views: Sequence[View]
    # For each input, its index and the distances to `out` between which their bytes may meet.
    inputs: Sequence[tuple[int, int, int]]

    def check(self, addresses: Sequence[int]) -> None:
        out_index, views, inputs = self
        out = addresses[out_index]
        for index, low, high in inputs:
            if low < out - addresses[index] < high and _share_memory(
                _stand_in(addresses[index], views[index]), _stand_in(out, views[out_index])
            ):
                name = views[index].array
                raise ValueError(f"out must lie apart from {name}, got one that overlaps it")


def overlap_check(views: Sequence[View]) -> Overlap:
    """Check `out` against itself now, and return the check against the inputs for each call."""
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
        if _share_memory(written[:1], written[1:]):
            raise ValueError(f"out must not overlap itself, got strides of {out.strides} bytes")
        written = written[0, ...]


def _share_memory(a: np.ndarray[Any, Any], b: np.ndarray[Any, Any]) -> bool:
    try:
        return np.shares_memory(a, b, cast(Any, _MAX_WORK))
    except np.exceptions.TooHardError:
        raise ValueError(
            f"out must have strides so simple that {_MAX_WORK:,} steps can rule out an overlap: "
            "give a contiguous out in memory of its own"
        ) from None


def _nests(view: View) -> bool:
    """Whether each axis's stride spans all the axes with smaller strides."""
    span = ITEMSIZE[view.dtype]
    for stride, size in sorted(
        [(abs(view.strides[d]), n) for d, n in enumerate(view.shape) if n > 1]
    ):
        if stride < span:
            return False
        span += stride * (size - 1)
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
