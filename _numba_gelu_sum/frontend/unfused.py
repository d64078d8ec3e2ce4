"""GELU and sums in PyTorch operations, which can be differentiated to any order in either mode.

With `accurate`, they follow `numerics.gelu` and keep the library's error bounds. Without, they are
PyTorch's own, for exports and for devices that may lack float64. Both keep the limits at inf.
"""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .checks import may_hold

_FAR = 40  # Beyond this, both forms of the tail are 0, even in float64.
_LINEAR = 2 * math.sqrt(2 / math.pi)
_CUBIC = 0.044715 * _LINEAR
BLOCK = 32  # the most float64 terms that an accurate sum adds one after another


def working_dtype(tensors: Mapping[str, Tensor]) -> torch.dtype:
    """As in the kernels, one float64 tensor gives the whole call that range."""
    wide = any([tensor.dtype == torch.float64 for tensor in tensors.values()])
    return torch.float64 if wide else torch.float32


def biased(tensors: Mapping[str, Tensor]) -> Tensor:
    x = tensors["x"].to(working_dtype(tensors))
    return x + tensors["bias"].to(x.dtype) if "bias" in tensors else x


def in_range(values: Tensor, size: int) -> Tensor:
    """The same values, by a lookup that fails outside range(size). ONNX has no assertion."""
    values = values.long()
    table = torch.arange(size, device=values.device)
    return table.index_select(0, torch.where(values < 0, size, values))


def without_masked(values: Tensor, weight: Tensor | None) -> Tensor:
    """The values, with no inf or NaN passing forward or backward where the weight is zero.

    A float weight has derivatives of its own there, so finite values must still pass.
    """
    if weight is None:
        return values
    masked = weight == 0
    if not weight.is_floating_point():
        return torch.where(masked, 0, values)

    def finite(tensor: Any) -> Any:
        return None if tensor is None else torch.where(masked & ~tensor.isfinite(), 0, tensor)

    values = finite(values)
    if values.requires_grad:
        values.register_hook(finite)
    return values


def gelu_for(x: Tensor, accurate: bool) -> Callable[[Tensor, str], Tensor]:
    """The function gelu(z, approximate) to use, where z is x plus any bias."""
    precision = torch.promote_types(x.dtype, torch.float32)
    return gelu if accurate else functools.partial(_pytorchs_gelu, precision=precision)


def gelu(z: Tensor, approximate: str) -> Tensor:
    t = _magnitude(z)
    return torch.where(z < 0, 0, z) - t * _tail(t, approximate)


def _pytorchs_gelu(z: Tensor, approximate: str, precision: torch.dtype) -> Tensor:
    """`F.gelu`, in no more precision than x needs, since ONNX Runtime has no erf in float64."""
    near = torch.where(z.abs() > _FAR, 0, z)  # F.gelu is NaN at -inf, and may overflow near inf.
    terms = F.gelu(near.to(precision), approximate=approximate).to(z.dtype)
    if precision != z.dtype:
        terms = torch.where(near.abs() < torch.finfo(precision).eps, near / 2, terms)
    return torch.where(z > _FAR, z, terms)


def derivative(z: Tensor, approximate: str) -> Tensor:
    t = _magnitude(z)
    tail = _tail(t, approximate)
    if approximate == "tanh":
        density = tail * (1 - tail) * (_LINEAR + 3 * _CUBIC * t * t)
    else:
        density = torch.exp(-0.5 * t * t) / math.sqrt(2 * math.pi)
    lower = tail - t * density
    return torch.where(z < 0, lower, 1 - lower)


def _magnitude(z: Tensor) -> Tensor:
    """min(|z|, _FAR). `abs` and `clamp` would give the wrong derivatives at 0 and at NaN."""
    t = torch.where(z < 0, -z, z)
    return torch.where(t > _FAR, _FAR, t)


def _tail(t: Tensor, approximate: str) -> Tensor:
    if approximate == "tanh":
        return torch.sigmoid(-t * (_LINEAR + _CUBIC * t * t))
    return 0.5 * torch.erfc(t * math.sqrt(0.5))


def add_up(terms: Tensor, dims: tuple[int, ...], accurate: bool) -> Tensor:
    """Sum with keepdim. PyTorch's own sum may drift, so an accurate one is widened or in blocks."""
    if not dims:
        return terms
    if not accurate or terms.dtype != torch.float64:
        return terms.sum(dims, True, dtype=torch.float64 if accurate else None)
    for d in dims:
        terms = terms.movedim(d, -1)
        while terms.shape[-1] > BLOCK:
            terms = F.pad(terms, (0, -terms.shape[-1] % BLOCK)).unflatten(-1, (-1, BLOCK)).sum(-1)
        terms = terms.sum(-1, True).movedim(-1, d)
    return terms


def root(squares: Tensor) -> Tensor:
    """The square root. At 0, where its derivative is infinite, it passes no gradient."""
    dead = squares == 0
    return squares.masked_fill(dead, 1).sqrt().masked_fill(dead, 0)


def response(norm: Tensor, weight: Tensor, channel_axis: int, eps: float) -> Tensor:
    """What GRN multiplies each channel by."""
    return norm / (norm.mean(channel_axis, True) + eps) * weight + 1


def quotient(sums: Tensor, divisors: Tensor, empty: float) -> Tensor:
    """Divide, with `empty` in place of 0 / 0, which then passes no gradient."""
    nothing = (divisors == 0) & (sums == 0)
    return torch.where(nothing, empty, sums / torch.where(nothing, 1, divisors))


def gradient_terms(
    z: Tensor,
    weight: Any,
    grad_output: Tensor,
    divisor: Tensor,
    mean_value: Any,
    approximate: str,
    wrt: str,
) -> Tensor:
    """What each term adds to the gradient of input `wrt`. `mean_value` is a mean's own result."""
    if wrt == "weight":
        terms = gelu(z, approximate)
        if mean_value is not None:
            nothing = (divisor == 0) & (mean_value == 0)
            grad_output = torch.where(nothing, 0, grad_output)
            divisor = torch.where(nothing, 1, divisor)
            terms = terms - mean_value
        return terms * (grad_output / divisor)
    if weight is None:
        return derivative(z, approximate) * (grad_output / divisor)
    grad_gelu = quotient(weight.to(z.dtype), divisor, 0.0) * without_masked(grad_output, weight)
    return derivative(z, approximate) * grad_gelu


def summed_to(like: Tensor, terms: Tensor) -> Tensor:
    """Sum the terms over the axes along which `like` was broadcast, to its shape."""
    shape = with_rank(like, terms.dim()).shape
    shared = [d for d, size in enumerate(shape) if not may_hold(size != 1)]
    return add_up(terms, tuple(shared), True).reshape(like.shape)


def with_rank(tensor: Tensor, rank: int, at: int = 0) -> Tensor:
    for _ in range(rank - tensor.dim()):
        tensor = tensor.unsqueeze(at)
    return tensor
