"""GELU and sums in PyTorch operations, which can be differentiated to any order in either mode.

*Accurate* ones follow `numerics.gelu` and keep the library's error bounds. The others are PyTorch's
own, for exported programs and for devices that may lack float64. Both keep the limits at inf.
"""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .arguments import may_hold

_FAR = 40  # both tails are 0 here, even in float64
_LINEAR = 2 * math.sqrt(2 / math.pi)
_CUBIC = 0.044715 * _LINEAR
BLOCK = 32  # float64 terms that are added in a row


def working_dtype(tensors: Mapping[str, Tensor]) -> torch.dtype:
    """As in the kernels, one float64 tensor gives the whole call that range."""
    wide = any([one.dtype == torch.float64 for one in tensors.values()])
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
    """Where the weight is zero, no inf or NaN passes, in either direction.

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
    """gelu(z, form), where z is x with any bias."""
    precision = torch.promote_types(x.dtype, torch.float32)
    return gelu if accurate else functools.partial(_pytorchs_gelu, precision=precision)


def gelu(z: Tensor, form: str) -> Tensor:
    t = _magnitude(z)
    return torch.where(z < 0, 0, z) - t * _tail(t, form)


def _pytorchs_gelu(z: Tensor, form: str, precision: torch.dtype) -> Tensor:
    """It is no more precise than x needs, since ONNX Runtime has no erf in float64."""
    near = torch.where(z.abs() > _FAR, 0, z)  # F.gelu is NaN at -inf, and may overflow near inf
    terms = F.gelu(near.to(precision), approximate=form).to(z.dtype)
    if precision != z.dtype:
        terms = torch.where(near.abs() < torch.finfo(precision).eps, near / 2, terms)
    return torch.where(z > _FAR, z, terms)


def slope(z: Tensor, form: str) -> Tensor:
    t = _magnitude(z)
    tail = _tail(t, form)
    if form == "tanh":
        density = tail * (1 - tail) * (_LINEAR + 3 * _CUBIC * t * t)
    else:
        density = torch.exp(-0.5 * t * t) / math.sqrt(2 * math.pi)
    lower = tail - t * density
    return torch.where(z < 0, lower, 1 - lower)


def _magnitude(z: Tensor) -> Tensor:
    """Clamped. `abs` and `clamp` would give the wrong derivatives at 0 and at NaN."""
    t = torch.where(z < 0, -z, z)
    return torch.where(t > _FAR, _FAR, t)


def _tail(t: Tensor, form: str) -> Tensor:
    if form == "tanh":
        return torch.sigmoid(-t * (_LINEAR + _CUBIC * t * t))
    return 0.5 * torch.erfc(t * math.sqrt(0.5))


def add_up(terms: Tensor, dims: tuple[int, ...], accurate: bool) -> Tensor:
    """Keeps `dims`. PyTorch's own sum may drift, so an accurate one is widened or in blocks."""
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
    """A root of 0, whose derivative is infinite, passes no gradient."""
    dead = squares == 0
    return squares.masked_fill(dead, 1).sqrt().masked_fill(dead, 0)


def response(norm: Tensor, weight: Tensor, channel_axis: int, eps: float) -> Tensor:
    """What GRN multiplies each channel by."""
    return norm / (norm.mean(channel_axis, True) + eps) * weight + 1


def quotient(sums: Tensor, totals: Tensor, empty: float) -> Tensor:
    """With `empty` in place of 0 / 0, which then passes no gradient."""
    nothing = (totals == 0) & (sums == 0)
    return torch.where(nothing, empty, sums / torch.where(nothing, 1, totals))


def gradient_terms(
    z: Tensor, weight: Any, incoming: Tensor, divisor: Tensor, centre: Any, form: str, of: str
) -> Tensor:
    """What each term adds to the gradient `of` an input. A mean's own value is its `centre`."""
    if of == "weight":
        terms = gelu(z, form)
        if centre is not None:
            nothing = (divisor == 0) & (centre == 0)
            incoming, divisor = torch.where(nothing, 0, incoming), torch.where(nothing, 1, divisor)
            terms = terms - centre
        return terms * (incoming / divisor)
    if weight is None:
        return slope(z, form) * (incoming / divisor)
    share = quotient(weight.to(z.dtype), divisor, 0.0) * without_masked(incoming, weight)
    return slope(z, form) * share


def summed_to(model: Tensor, terms: Tensor) -> Tensor:
    """Over the axes along which that was broadcast."""
    shape = with_rank(model, terms.dim()).shape
    shared = [d for d, size in enumerate(shape) if not may_hold(size != 1)]
    return add_up(terms, tuple(shared), True).reshape(model.shape)


def with_rank(tensor: Tensor, rank: int, at: int = 0) -> Tensor:
    for _ in range(rank - tensor.dim()):
        tensor = tensor.unsqueeze(at)
    return tensor
