"""The checks of a call on segments that need no address. torch.compile traces this file."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from ...core.segments import SegmentRequest
from .. import arguments


def request(mean: bool, form: Any, check: Any, empty: Any) -> SegmentRequest:
    arguments.check_form(form)
    if not isinstance(check, (int, np.bool_)):
        raise TypeError(f"check must be a bool, got {check!r}")
    if not isinstance(empty, (float, int, np.floating, np.integer)):
        raise TypeError(f"empty must be a number, got {empty!r}")
    # One NaN and one zero, so that requests are equal exactly if their results are.
    return SegmentRequest(
        mean, form, bool(check), float(empty) + 0.0 if empty == empty else math.nan
    )


def result_shape(x_shape: Sequence[int], offsets_shape: Sequence[int]) -> tuple[int, ...]:
    if len(x_shape) == 0:
        raise ValueError("x must have an axis of rows, got a 0-d array")
    if len(offsets_shape) != 1 or offsets_shape[0] == 0:
        raise ValueError(
            f"offsets must be 1-d, with at least one entry, got shape {tuple(offsets_shape)}"
        )
    return offsets_shape[0] - 1, *x_shape[1:]


def check_tensors(x: Tensor, offsets: Any, incoming: Tensor | None = None) -> tuple[int, ...]:
    """The result's shape."""
    arguments.check_dense(x, "x")
    arguments.dtype_name(x.dtype, "x's dtype")
    arguments.check_beside(x, offsets, "offsets")
    arguments.dtype_name(offsets.dtype, "offsets's dtype")
    shape = result_shape(x.shape, offsets.shape)
    if incoming is not None:
        arguments.check_incoming(incoming, shape, x)
    return shape
