"""A sum over the ragged axis of a `torch.jagged` tensor, which is a sum over segments."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from ...core.segments import SegmentRequest
from .. import arguments, torch_internals


def reduce(
    route: Callable[..., Tensor],
    arrays: Mapping[str, Any],
    dim: Any,
    keepdim: Any,
    mean: bool,
    form: Any,
    dtype: Any,
) -> Tensor:
    x = arrays["x"]
    if x.layout != torch.jagged:
        raise TypeError("x must be dense or have layout torch.jagged, got a strided nested tensor")
    if len(arrays) > 1:
        raise TypeError("x must be dense to go with out, weight or bias, got a jagged tensor")
    if x.lengths() is not None:
        raise TypeError("x must have no gaps, got a jagged tensor with some: use x.contiguous()")
    ragged = torch_internals.ragged_axis(x)
    if arguments.request(x.dim(), dim, keepdim, mean, form).dims != (ragged,):
        raise TypeError(f"x is jagged, so dim must be its ragged axis, {ragged}, got {dim!r}")
    request = SegmentRequest(mean, form, False, math.nan if mean else 0.0)
    result = route(x.values().movedim(ragged - 1, 0), x.offsets(), request, dtype)
    return result.unsqueeze(ragged) if keepdim else result
