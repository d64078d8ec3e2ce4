"""The float64 reference and the promised error bound, for the demo, benchmark and tests.

It shares no formula with the kernels. `F.gelu` would not do: it is NaN at -inf.
"""

import math
from typing import Any

import torch
from torch import Tensor

TOLERANCE = {torch.float16: 1e-5, torch.bfloat16: 1e-5, torch.float32: 2e-6, torch.float64: 1e-14}


def gelu(x: Tensor, approximate: str = "none") -> Tensor:
    x = x.double()
    return torch.where(x == -math.inf, 0, x * _gate(x, approximate))


def slope(x: Tensor, approximate: str = "none") -> Tensor:
    x = x.double().clamp(-50, 50)
    if approximate == "tanh":
        steepness = 2 * math.sqrt(2 / math.pi) * (1 + 3 * 0.044715 * x * x)
        density = _gate(x, approximate) * _gate(-x, approximate) * steepness
    else:
        density = torch.exp(-x * x / 2) / math.sqrt(2 * math.pi)
    return _gate(x, approximate) + x * density


def sum_error(
    result: Tensor, x: Tensor, dim: Any = 0, *, approximate: str = "none", mean: bool = False
) -> float:
    """The worst error of `result` as a fraction of the bound: it is right up to 1."""
    x = x.detach()
    exact, size = gelu(x, approximate).sum(dim), x.double().abs().nan_to_num(0, 0).sum(dim)
    terms = x.numel() // max(exact.numel(), 1) if mean else 1
    return _error(result.reshape(exact.shape), exact / terms, TOLERANCE[x.dtype] * size / terms)


def gradient_error(result: Tensor, x: Tensor, weight: Tensor, approximate: str = "none") -> float:
    """The same for a gradient. `weight` is the incoming one, broadcastable to x."""
    weight = weight.double()
    return _error(
        result, weight * slope(x.detach(), approximate), TOLERANCE[x.dtype] * weight.abs()
    )


def _gate(x: Tensor, approximate: str) -> Tensor:
    if approximate == "tanh":
        return torch.sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))
    return torch.erfc(-x / math.sqrt(2)) / 2


def _error(result: Tensor, exact: Tensor, allowed: Tensor) -> float:
    info, result = torch.finfo(result.dtype), result.detach()
    rounding = info.eps / 2 * (exact.abs() + allowed).clamp(min=info.tiny)
    lost = torch.finfo(torch.promote_types(result.dtype, torch.float32)).tiny
    ratio = ((result - exact).abs() / (allowed + rounding + lost)).nan_to_num(math.inf, math.inf)
    same = (result == exact.to(result.dtype)) & result.isinf() | result.isnan() & exact.isnan()
    return float(ratio.masked_fill(same, 0).max()) if ratio.numel() else 0.0
