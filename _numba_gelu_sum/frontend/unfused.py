"""The same results from PyTorch operations, for derivatives that the kernels do not supply.

These follow `numerics.gelu`, so they keep the library's accuracy and limits where `F.gelu` does
not, and they can be differentiated to any order in either mode.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..core.passes import Request

Maybe = Tensor | None
_FAR = 40
_LINEAR = 2 * math.sqrt(2 / math.pi)
_CUBIC = 0.044715 * _LINEAR
BLOCK = 32  # float64 terms that are added in a row


def forward(x: Tensor, weight: Maybe, bias: Maybe, request: Request, dtype: torch.dtype) -> Tensor:
    terms = gelu(_without_masked(biased(x, bias), weight), request.form)
    if weight is not None:
        terms = terms * weight.to(terms.dtype)
    mean = _sum(terms, request.dims) / _divisor(x, weight, request)
    return (mean if request.keepdim else mean.squeeze(request.dims)).to(dtype).contiguous()


def backward(
    incoming: Tensor, x: Tensor, weight: Maybe, bias: Maybe, request: Request, of: str
) -> Tensor:
    z, divisor = biased(x, bias), _divisor(x, weight, request)
    if not request.keepdim:
        for d in request.dims:
            incoming = incoming.unsqueeze(d)
    incoming = incoming.to(z.dtype)
    if isinstance(divisor, Tensor):
        divisor = divisor.to(z.dtype)

    if of == "weight":
        terms = gelu(z, request.form)
        if request.divisor is None:
            terms = terms - forward(x, weight, bias, request._replace(keepdim=True), z.dtype)
        terms = terms * (incoming / divisor)
    elif weight is None:
        terms = slope(z, request.form) * (incoming / divisor)
    else:
        if isinstance(divisor, Tensor):  # a row with no weight at all must not divide by 0
            divisor = torch.where((divisor == 0) & (weight == 0), 1, divisor)
        share = _without_masked(incoming, weight) * (weight.to(z.dtype) / divisor)
        terms = slope(_without_masked(z, weight), request.form) * share

    like: Any = {"x": x, "weight": weight, "bias": bias}[of]
    if of != "x":
        shape = _with_rank(like, x.dim()).shape
        terms = _sum(terms, tuple(d for d, size in enumerate(shape) if size == 1)).reshape(
            like.shape
        )
    return terms.to(like.dtype)


def plain_expression(
    x: Tensor, weight: Maybe, bias: Maybe, request: Request, dtype: torch.dtype
) -> Tensor:
    """For export, and for a device that has no kernels of ours and perhaps no float64."""
    dims = list(request.dims)
    if weight is None and bias is None and request.divisor in (None, 1):
        terms = F.gelu(x, approximate=request.form)
        reducer = terms.mean if request.divisor is None else terms.sum
        return reducer(dims, request.keepdim, dtype=dtype)
    terms = F.gelu(_without_masked(biased(x, bias), weight), approximate=request.form)
    if weight is None:
        result = (terms.mean if request.divisor is None else terms.sum)(dims, request.keepdim)
    else:
        weight = weight.to(terms.dtype).expand_as(terms)
        result = (terms * weight).sum(dims, request.keepdim)
        if request.divisor is None:
            result = result / weight.sum(dims, request.keepdim)
    return (result if request.divisor in (None, 1) else result / request.divisor).to(dtype)


def total_weight(x: Tensor, weight: Tensor, dims: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """The sum of the broadcast weights over `dims`, which stay with size 1."""
    weight, varying, repeats = _spread(x, weight, dims)
    return (weight.sum(varying, True, dtype=dtype) if varying else weight.to(dtype)) * repeats


def _spread(
    x: Tensor, weight: Tensor, dims: tuple[int, ...]
) -> tuple[Tensor, tuple[int, ...], Any]:
    """The weight at x's rank, those of `dims` along which it varies, and how often it repeats."""
    weight = _with_rank(weight, x.dim())
    varying = tuple([d for d in dims if weight.shape[d] != 1])
    return weight, varying, math.prod([x.shape[d] for d in dims if weight.shape[d] == 1])


def _with_rank(tensor: Tensor, rank: int) -> Tensor:
    for _ in range(rank - tensor.dim()):
        tensor = tensor.unsqueeze(0)
    return tensor


def biased(x: Tensor, bias: Maybe) -> Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return wide if bias is None else wide + bias.to(wide.dtype)


def _without_masked(values: Tensor, weight: Maybe) -> Tensor:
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


def gelu(z: Tensor, form: str) -> Tensor:
    t = _magnitude(z)
    return torch.where(z < 0, 0, z) - t * _tail(t, form)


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


def _sum(terms: Tensor, dims: tuple[int, ...]) -> Tensor:
    """Keeps `dims`. PyTorch's own sum may drift with the length, so widen it or use blocks."""
    if not dims:
        return terms.double()
    if terms.dtype != torch.float64:
        return terms.sum(dims, True, dtype=torch.float64)
    for d in dims:
        terms = terms.movedim(d, -1)
        while terms.shape[-1] > BLOCK:
            terms = F.pad(terms, (0, -terms.shape[-1] % BLOCK)).unflatten(-1, (-1, BLOCK)).sum(-1)
        terms = terms.sum(-1, True).movedim(-1, d)
    return terms


def _divisor(x: Tensor, weight: Maybe, request: Request) -> Any:
    if request.divisor is not None:
        return request.divisor
    if weight is None:
        return math.prod(x.shape[d] for d in request.dims)
    weight, varying, repeats = _spread(x, weight, request.dims)
    return _sum(weight, varying) * repeats
