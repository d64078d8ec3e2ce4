"""The checks of single arguments. torch.compile traces this file.

A compiled call checks every global that was traced, and a module that is reached by two names takes
much the longest. So traced code imports these functions, and not this module.
"""

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..core.operands import FLOATS, ITEMSIZE
from .torch_internals import constant_for_dynamo, is_jit_tracing

NAMES = {getattr(torch, name): name for name in ITEMSIZE}
DTYPES = {name: dtype for dtype, name in NAMES.items() if name in FLOATS}
MOST_ROWS = (1 << 31) - 2  # of a graph's result, and its edges, so that 32 bits number them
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
    """A PyTorch or NumPy dtype by name."""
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
    """Of sizes. While a program is traced they may depend on data; its operators check again."""
    if is_dynamo_compiling() or isinstance(condition, torch.SymBool):
        from torch.fx.experimental.symbolic_shapes import guard_or_true

        return guard_or_true(condition)
    return condition


def surely_holds(condition: Any) -> bool:
    """Of sizes. Unlike `may_hold`, it never restricts the sizes that a traced program takes."""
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
    for added in range(missing, 0, -1):  # it may be meant for earlier axes
        if broadcasts(shape, x_shape[:-added]):
            raise ValueError(f"{message}; did you mean {argument}[...{', None' * added}]?")
    raise ValueError(message)


def broadcasts(shape: Sequence[int], target: Sequence[int]) -> bool:
    missing = len(target) - len(shape)
    # Equality first: it is what a compiler knows of two sizes that it leaves open.
    return missing >= 0 and all(
        may_hold(size == target[missing + d]) or may_hold(size == 1) for d, size in enumerate(shape)
    )


def flag(value: Any, argument: str) -> bool:
    if not isinstance(value, (int, np.bool_)):
        raise TypeError(f"{argument} must be a bool, got {value!r}")
    return bool(value)


def checked_size(size: Any) -> int:
    """A size that a tracer leaves open stays open: a symbol, or for TorchScript a tensor."""
    if not is_dynamo_compiling() and type(size) is int and 0 <= size <= MOST_ROWS:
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
    if surely_holds(size > MOST_ROWS):
        raise ValueError(f"size must be at most {MOST_ROWS:,}, got {size}")
    return size


def checked_keepdim(keepdim: Any) -> bool:
    if not isinstance(keepdim, (bool, np.bool_)):
        raise TypeError(
            f"keepdim must be a bool, got {keepdim!r}. To reduce several axes, give dim as a tuple"
        )
    return bool(keepdim)


def checked_form(approximate: Any) -> str:
    if not isinstance(approximate, str) or approximate not in ("none", "tanh"):
        raise ValueError(f'approximate must be "none" or "tanh", got {approximate!r}')
    return approximate


def checked_empty(empty: Any) -> float:
    if not isinstance(empty, (float, int, np.floating, np.integer)):
        raise TypeError(f"empty must be a number, got {empty!r}")
    if isinstance(empty, int) and empty.bit_length() > 1023:
        raise ValueError(f"empty must fit in a float, got an integer of {empty.bit_length()} bits")
    # One NaN and one zero, so that requests are equal exactly if their results are.
    return float(empty) + 0.0 if empty == empty else math.nan


def as_text(empty: float, dtype: torch.dtype | None) -> tuple[str, str]:
    """For an operator's `.text` overload, which AOTInductor can store and read back.

    It stores arguments as JSON, which has no inf or NaN. An empty dtype is the default one.
    """
    if is_dynamo_compiling():  # it leaves a number open once that has changed
        empty = torch.fx.experimental.symbolic_shapes.guard_scalar(empty)
    return str(empty), "" if dtype is None else NAMES[dtype]


@constant_for_dynamo  # an older one would take any compile for an export
def exports_dtype_as_text() -> bool:
    """An older AOTInductor would hand our operator another dtype, and then misread its result."""
    return _MISREADS_DTYPES and torch.compiler.is_exporting()


def integers(dim: Any) -> tuple[int, ...]:
    if dim is None:
        return ()
    given = dim if isinstance(dim, (tuple, list)) else (dim,)
    try:
        axes = [operator.index(one) for one in given if type(one) is not bool]
    except TypeError:
        axes = []
    if len(axes) != len(given):
        raise TypeError(f"dim must be an integer, a tuple or list of them, or None, got {dim!r}")
    return tuple(axes)


def checked_axes(dim: Any, rank: int) -> tuple[int, ...]:
    """In rising order, counted from 0."""
    if type(dim) is int and 0 <= dim < rank:
        return (dim,)
    limit = max(rank, 1)  # as in PyTorch, a 0-d input takes 0 and -1
    # Flags, because torch.compile can get `in` wrong for an integer that came from NumPy.
    named = [False] * limit
    for one in integers(dim):
        if not -limit <= one < limit:
            raise IndexError(f"dim must be in [{-limit}, {limit - 1}] for a {rank}-d x, got {one}")
        if named[one]:
            raise ValueError(f"dim must name each axis once, got {dim!r}")
        named[one] = True
    return tuple(d for d in range(rank) if named[d] or not any(named))
