"""Checks each operation and gradient against float64, for the benchmark and the tests."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from _numba_gelu_sum.reference import TOLERANCE, exact_sum, gate, share_of_bound
from _numba_gelu_sum.reference import gelu as gelu


def derivative(x: Tensor, approximate: str = "none") -> Tensor:
    x = x.double().clamp(-50, 50)
    if approximate == "tanh":
        steepness = 2 * math.sqrt(2 / math.pi) * (1 + 3 * 0.044715 * x * x)
        density = gate(x, approximate) * gate(-x, approximate) * steepness
    else:
        density = torch.exp(-x * x / 2) / math.sqrt(2 * math.pi)
    return gate(x, approximate) + x * density


def sum_error(
    result: Tensor,
    x: Tensor,
    dim: Any = 0,
    *,
    approximate: str = "none",
    mean: bool = False,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    empty: float = math.nan,
) -> float:
    """The worst error of `result` as a fraction of the bound: it is right up to 1."""
    z, size, w = _operands(x, weight, bias)
    exact = exact_sum(_masked(w, gelu(z, approximate)), dim, x.dtype)
    size = (w.abs() * size).sum(dim, True)
    total = exact_sum(w.expand(x.shape), dim, x.dtype) if mean else w.new_ones(())
    exact = torch.where(total == 0, empty, exact / total)
    return share_of_bound(
        result.reshape(exact.shape), exact, TOLERANCE[x.dtype] * size.div(total).abs().nan_to_num(0)
    )


def gradient_error(
    result: Tensor,
    x: Tensor,
    grad_output: Tensor,
    dim: Any = 0,
    *,
    approximate: str = "none",
    mean: bool = False,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    of: str = "x",
) -> float:
    """The same for the gradient `of` "x", "weight" or "bias"."""
    z, size, w = _operands(x, weight, bias)
    total = exact_sum(w.expand(x.shape), dim, x.dtype)
    share = grad_output.detach().double().reshape(total.shape) / (total if mean else 1)
    if of == "weight":
        exact = gelu(torch.where((w == 0) & ~z.isfinite(), 0, z), approximate)
        if mean:
            share, total = torch.where(total == 0, 0, share), torch.where(total == 0, 1, total)
            exact = exact - exact_sum(_masked(w, exact), dim, x.dtype) / total
            size = size + (w.abs() * size).sum(dim, keepdim=True) / total.abs()
        exact, size = share * exact, share.abs() * size
    else:
        exact, size = _masked(w, share * derivative(z, approximate)), _masked(w, share).abs()
    exact, size = _shared_sums(exact, size, result.shape, x)
    return share_of_bound(result, exact, TOLERANCE[x.dtype] * size)


def rescale_errors(
    x: Tensor, dim: Any, found: Mapping[str, Tensor], statistic: str, approximate: str = "none"
) -> dict[str, float]:
    """`sum_error` for each pass of `gelu_rescale`, given what that pass was given.

    `found` has the "statistic", "scale", "result" and any "shift". Their gradients, and x's, may
    follow as "of statistic" and so on.
    """
    got = {name: tensor.detach().double() for name, tensor in found.items()}
    (z, size, _), s, scale = _operands(x, None, None), got["statistic"], got["scale"]
    g, count = gelu(z, approximate), exact_sum(z.new_ones(()).expand_as(z), dim, x.dtype)
    if statistic == "mean":
        wanted = {"statistic": (exact_sum(g, dim, x.dtype) / count, size.sum(dim, True) / count)}
    else:
        wanted = {
            "statistic": (exact_sum(g * g, dim, x.dtype).sqrt(), (size**2).sum(dim, True).sqrt())
        }
    shift = got.get("shift", z.new_zeros(()))
    wanted["result"] = g * scale + shift, size * scale.abs() + shift.abs()
    if "of result" in got:
        outer, pull = got["of result"], got.get("of statistic", z.new_zeros(()))
        wanted["of scale"] = _shared_sums(outer * g, outer.abs() * size, scale.shape, x)
        wanted["of shift"] = _shared_sums(outer, outer.abs(), shift.shape, x)
        pull = pull / count if statistic == "mean" else torch.where(s == 0, 0, pull / s)
        through, reach = (
            (pull, pull.abs()) if statistic == "mean" else (pull * g, pull.abs() * size)
        )
        exact = derivative(z, approximate) * (outer * scale + through)
        wanted["of x"] = exact, (outer * scale).abs() + reach
    return {
        name: share_of_bound(found[name], exact, TOLERANCE[x.dtype] * bound.nan_to_num(0))
        for name, (exact, bound) in wanted.items()
        if name in found
    }


def segment_error(
    result: Tensor, x: Tensor, offsets: Tensor, empty: float = math.nan, **options: Any
) -> float:
    """`sum_error` for the worst segment. The mean of an empty one must be `empty`."""
    worst, empty = 0.0, empty if options.get("mean") else 0
    for segments, rows in _by_length(offsets):
        got = result[segments]
        if rows.numel():
            worst = max(worst, sum_error(got, x[rows], 1, **options))
        elif not got.isclose(got.new_tensor(empty), 0, 0, equal_nan=True).all():
            return math.inf
    return worst


def segment_gradient_error(
    result: Tensor, x: Tensor, offsets: Tensor, grad_output: Tensor, **options: Any
) -> float:
    """`gradient_error` for the worst segment. Rows outside them all must have 0."""
    if result[: offsets[0]].any() or result[offsets[-1] :].any():
        return math.inf
    errors = (
        gradient_error(result[rows], x[rows], grad_output[segments], 1, **options)
        for segments, rows in _by_length(offsets)
    )
    return max(errors, default=0.0)


def edge_errors(
    found: Mapping[str, Tensor],
    given: Mapping[str, Tensor],
    approximate: str = "none",
    mean: bool = False,
    empty: float = 0.0,
) -> dict[str, float]:
    """`sum_error` for a scatter's "result", and for the gradients that `found` has beside it.

    `given` has x, the index and any source, weight, bias and grad_output. An edge whose
    index is negative lies in no segment.
    """
    x, index, source = given["x"], given["index"].long(), given.get("source")
    z, size, w = _operands(x if source is None else x[source], *map(given.get, ("weight", "bias")))
    inside, rows = (index >= 0).view(-1, *[1] * (x.dim() - 1)), len(found["result"])
    w, index = torch.where(inside, w, 0).expand_as(z), index.clamp(min=0)

    def add_at(where: Tensor, terms: Tensor, rows: int = rows) -> Tensor:
        zeros = terms.new_zeros(rows + 1, *terms.shape[1:])
        grid = (4 * zeros.index_add(0, where, terms.abs())).log2().ceil().exp2().nan_to_num(0, 0)
        coarse = terms + grid[where] - grid[where]  # as in `exact_sum`
        rest = (terms - coarse).nan_to_num(0)
        return (zeros.index_add(0, where, coarse) + zeros.index_add(0, where, rest))[:rows]

    g = gelu(torch.where((w == 0) & ~z.isfinite(), 0, z), approximate)
    total = add_at(index, w) if mean else w.new_ones(rows, *x.shape[1:])
    divisor = torch.where(total == 0, math.inf, total)
    mean_value, reach = (
        add_at(index, _masked(w, g)) / divisor,
        add_at(index, w.abs() * size) / divisor,
    )
    wanted = {"result": (torch.where(total == 0, empty, mean_value), reach.abs())}
    if "grad_output" in given:
        share = torch.where(total == 0, 0, given["grad_output"].double() / divisor)
        share, mean_value, reach = (
            torch.cat([t, t.new_zeros(1, *t.shape[1:])])[index] for t in (share, mean_value, reach)
        )
        share = torch.where(inside, share, 0)
        terms = _masked(w, share * derivative(z, approximate)), _masked(w, share).abs()
        wanted["x"] = terms
        if source is not None:
            wanted["x"] = add_at(source, terms[0], len(x)), add_at(source, terms[1], len(x))
        if "bias" in found:
            wanted["bias"] = _shared_sums(*terms, given["bias"].shape, z.to(x.dtype))
        if "weight" in found:
            terms = share * (g - mean * mean_value), share.abs() * (size + mean * reach.abs())
            wanted["weight"] = _shared_sums(*terms, given["weight"].shape, z.to(x.dtype))
    return {
        n: share_of_bound(found[n], wanted[n][0], TOLERANCE[x.dtype] * wanted[n][1]) for n in found
    }


def _by_length(offsets: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """The segments of each length, and a matrix of their rows."""
    lengths = offsets.diff()
    for length in lengths.unique().tolist():
        (segments,) = torch.where(lengths == length)
        yield segments, offsets[segments, None] + torch.arange(length, device=offsets.device)


def _operands(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> tuple[Tensor, ...]:
    """x + bias, abs(x) + abs(bias) where that is finite, and the weight, all in float64."""
    z = x.detach().double()
    size, w = z.abs(), z.new_ones(()) if weight is None else weight.detach().double()
    if bias is not None:
        b = bias.detach().double()
        z, size = z + b, size + b.abs()
    return z, size.nan_to_num(0, 0), w


def _shared_sums(terms: Tensor, sizes: Tensor, shape: Any, x: Tensor) -> tuple[Tensor, Tensor]:
    """Both, added up over the elements of x that share one of an operand with this shape."""
    padded = (1,) * (x.dim() - len(shape)) + shape
    terms, sizes = terms.expand(x.shape), sizes.expand(x.shape)
    if shared := [d for d, length in enumerate(padded) if length != x.shape[d]]:
        terms, sizes = exact_sum(terms, shared, x.dtype), sizes.sum(shared, True)
    return terms.reshape(shape), sizes.reshape(shape)


def _masked(weight: Tensor, terms: Tensor) -> Tensor:
    return torch.where(weight == 0, 0, weight * terms)
