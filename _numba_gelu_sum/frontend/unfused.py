"""The same results from PyTorch operations, for derivatives that the kernels do not supply.

These follow `numerics.gelu`, so they keep the library's accuracy and limits where `F.gelu` does
not, and they can be differentiated to any order in either mode.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ..core.passes import Request

_FAR = 40
_LINEAR = 2 * math.sqrt(2 / math.pi)
_CUBIC = 0.044715 * _LINEAR
_BLOCK = 32


def forward(x: Tensor, request: Request, dtype: torch.dtype) -> Tensor:
    wide, t = _fold(x)
    terms = torch.where(wide < 0, 0, wide) - t * _tail(t, request.form)
    total = _sum(terms, request.dims)
    if request.keepdim:
        for d in request.dims:
            total = total.unsqueeze(d)
    return (total / _divisor(x, request)).to(dtype).contiguous()


def backward(incoming: Tensor, x: Tensor, request: Request) -> Tensor:
    wide, t = _fold(x)
    tail = _tail(t, request.form)
    if request.form == "tanh":
        density = tail * (1 - tail) * (_LINEAR + 3 * _CUBIC * t * t)
    else:
        density = torch.exp(-0.5 * t * t) / math.sqrt(2 * math.pi)
    lower = tail - t * density
    if not request.keepdim:
        for d in request.dims:
            incoming = incoming.unsqueeze(d)
    weight = incoming.to(wide.dtype) / _divisor(x, request)
    return (torch.where(wide < 0, lower, 1 - lower) * weight).to(x.dtype)


def _fold(x: Tensor) -> tuple[Tensor, Tensor]:
    """x in at least float32, and its clamped magnitude.

    `abs` and `clamp` would give the wrong derivatives at 0 and at NaN.
    """
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    t = torch.where(wide < 0, -wide, wide)
    return wide, torch.where(t > _FAR, _FAR, t)


def _tail(t: Tensor, form: str) -> Tensor:
    if form == "tanh":
        return torch.sigmoid(-t * (_LINEAR + _CUBIC * t * t))
    return 0.5 * torch.erfc(t * math.sqrt(0.5))


def _sum(terms: Tensor, dims: tuple[int, ...]) -> Tensor:
    """PyTorch's own sum may drift with the length: use a wider type, or else short blocks."""
    if terms.dtype != torch.float64 or not dims:
        return terms.sum(dims, dtype=torch.float64)
    for d in reversed(dims):
        terms = terms.movedim(d, -1)
        while terms.shape[-1] > _BLOCK:
            terms = F.pad(terms, (0, -terms.shape[-1] % _BLOCK)).unflatten(-1, (-1, _BLOCK)).sum(-1)
        terms = terms.sum(-1)
    return terms


def _divisor(x: Tensor, request: Request) -> int:
    if request.divisor is None:
        return math.prod(x.shape[d] for d in request.dims)
    return request.divisor
