"""Checks of the arguments that are not arrays. torch.compile traces this file."""

import operator
from typing import Any

import numpy as np
import torch

from ..core.jobs import Request

NAMES = {
    torch.float16: "float16",
    torch.bfloat16: "bfloat16",
    torch.float32: "float32",
    torch.float64: "float64",
}
DTYPES = {name: dtype for dtype, name in NAMES.items()}
ACCEPTED = "float16, bfloat16, float32 or float64"


def request(rank: int, dim: Any, keepdim: Any, mean: bool, approximate: Any) -> Request:
    check_options(keepdim, approximate)
    return Request(_dims(dim, rank), bool(keepdim), None if mean else 1, approximate)


def check_options(keepdim: Any, approximate: Any) -> None:
    if not isinstance(keepdim, (int, np.bool_)):
        raise TypeError(f"keepdim must be a bool, got {keepdim!r}")
    if not isinstance(approximate, str) or approximate not in ("none", "tanh"):
        raise ValueError(f'approximate must be "none" or "tanh", got {approximate!r}')


def integers(dim: Any) -> list[int]:
    if dim is None:
        return []
    given = dim if isinstance(dim, (tuple, list)) else [dim]
    if not any(isinstance(one, bool) for one in given):
        try:
            return [operator.index(one) for one in given]
        except TypeError:
            pass
    raise TypeError(f"dim must be an integer, a tuple or list of them, or None, got {dim!r}")


def dtype_name(dtype: Any, argument: str) -> str:
    """A PyTorch or NumPy float dtype by name."""
    if isinstance(dtype, torch.dtype):
        name = NAMES.get(dtype)
    elif isinstance(dtype, str) and dtype in DTYPES:
        name = dtype
    else:
        try:
            name = np.dtype(dtype).name
        except (TypeError, ValueError):
            name = None
    if name is None or name not in DTYPES:
        raise TypeError(f"{argument} must be {ACCEPTED}, got {dtype}")
    return name


def _dims(dim: Any, rank: int) -> tuple[int, ...]:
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
