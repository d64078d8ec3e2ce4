"""The float64 reference and the promised error bound, by which the demo checks its result.

It shares no formula with the kernels. `F.gelu` would not do: it is NaN at -inf.
"""

import math
from typing import Any

import torch
from torch import Tensor

TOLERANCE = {torch.float16: 1e-5, torch.bfloat16: 1e-5, torch.float32: 2e-6, torch.float64: 1e-14}


def gelu(x: Tensor, approximate: str = "none") -> Tensor:
    x = x.double()
    return torch.where(x == -math.inf, 0, x * gate(x, approximate))


def exact_sum(terms: Tensor, dim: Any, judged: torch.dtype) -> Tensor:
    """Sum over `dim`, with keepdim, accurately enough to judge a result of dtype `judged`.

    PyTorch's own sum can drift by more than the bound for float64. So each term is split into a
    part so coarse that any sum of such parts is exact, and a tiny remainder.
    """
    if judged != torch.float64:
        return terms.sum(dim, True)
    grid = (4 * terms.abs().sum(dim, True)).log2().ceil().exp2().nan_to_num(0, 0)
    coarse = terms + grid - grid
    return coarse.sum(dim, True) + (terms - coarse).nan_to_num(0).sum(dim, True)


def gate(x: Tensor, approximate: str) -> Tensor:
    """The factor by which GELU multiplies x."""
    if approximate == "tanh":
        return torch.sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))
    return torch.erfc(-x / math.sqrt(2)) / 2


def share_of_bound(result: Tensor, exact: Tensor, allowed: Tensor) -> float:
    """The worst ratio of an error to `allowed` plus one rounding. Up to 1, the result is right."""
    info, result = torch.finfo(result.dtype), result.detach()
    rounding = info.eps / 2 * (exact.abs() + allowed).clamp(min=info.tiny)
    underflow = torch.finfo(torch.promote_types(result.dtype, torch.float32)).tiny
    bound = allowed + rounding + underflow
    ratio = ((result - exact).abs() / bound).nan_to_num(math.inf, math.inf)
    same = (result == exact.to(result.dtype)) & result.isinf() | result.isnan() & exact.isnan()
    return float(ratio.masked_fill(same, 0).max()) if ratio.numel() else 0.0
