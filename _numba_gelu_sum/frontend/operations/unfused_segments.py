"""Sums over segments or edges, and their gradients, in PyTorch operations. See `unfused`.

An edge's *group* is one more than its segment. The first and last groups are no segments.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ...core.segments import SegmentRequest, check_offsets
from .. import unfused
from ..operation import Tensors
from ..tensors import has_kernels
from ..torch_internals import is_jit_tracing
from ..unfused import BLOCK


def result(tensors: Tensors, request: SegmentRequest, accurate: bool) -> Tensor:
    x = tensors["x"]
    if request.check and not has_kernels(x):
        check_offsets(tensors["offsets"].cpu().numpy(), x.shape[0])
    elif request.check and not accurate:  # a lowered program must check them itself
        tensors = {**tensors, "offsets": _checked(tensors["offsets"], x.shape[0])}
    groups, z, weight = _edges(tensors, accurate)
    terms = unfused.gelu_for(x, accurate)(z, request.approximate)
    sums = _add_up(tensors, groups, terms if weight is None else terms * weight, accurate)
    if not request.mean:
        return sums
    return unfused.quotient(sums, _totals(tensors, groups, z, weight, accurate), request.empty)


def gradient(tensors: Tensors, request: SegmentRequest, of: str) -> Tensor:
    groups, z, weight = _edges(tensors, True)

    def of_each_edge(rows: Tensor) -> Tensor:
        return F.pad(rows.to(z.dtype), (0, 0) * (z.dim() - 1) + (1, 1))[groups]

    incoming, divisor = of_each_edge(tensors["incoming"]), z.new_ones(())
    if request.mean:
        divisor = of_each_edge(_totals(tensors, groups, z, weight, True))
    centre = None
    if request.mean and of == "weight":
        centre = of_each_edge(result(tensors, request._replace(check=False, empty=0.0), True))
    elif request.mean and weight is None:
        divisor = divisor.clamp(min=1)
    terms = unfused.gradient_terms(z, weight, incoming, divisor, centre, request.approximate, of)
    if of == "x" and "source" in tensors:
        return _add_at(tensors["source"].long(), terms.double(), tensors["x"].shape[0])
    return unfused.summed_to(tensors[of], terms)


def _checked(offsets: Tensor, rows: int) -> Tensor:
    """Bad ones lead to a lookup that is out of range."""
    faults = (offsets[1:] < offsets[:-1]).sum() + (offsets[0] != 0) + (offsets[-1] != rows)
    return unfused.in_range(torch.where(faults > 0, -1, offsets), rows + 1)


def _edges(tensors: Tensors, accurate: bool) -> tuple[Tensor, Tensor, Tensor | None]:
    """Each edge's group, x + bias and weight. Outside the segments those two are 0."""
    x, offsets, weight = tensors["x"], tensors["offsets"], tensors.get("weight")
    wide = unfused.working_dtype(tensors)
    if "source" in tensors:  # its gradient is a sum, which must not drift either
        x = x.to(torch.float64 if accurate else wide)[tensors["source"].long()].to(wide)
    z = unfused.biased({**tensors, "x": x})
    weight = None if weight is None else unfused.with_rank(weight, z.dim())
    if "index" in tensors:
        groups = tensors["index"].long() + 1
    else:
        starts = offsets.long().clamp(0, x.shape[0])  # counted, since ONNX has no `searchsorted`
        counts = starts.new_zeros(x.shape[0] + 1).scatter_add(0, starts, torch.ones_like(starts))
        groups = counts.cumsum(0)[:-1]
        inside = _as_rows((groups > 0) & (groups < offsets.shape[0]), x)
        z = torch.where(inside, z, 0)
        weight = None if weight is None else torch.where(inside, weight, torch.zeros_like(weight))
    return groups, unfused.without_masked(z, weight), None if weight is None else weight.to(wide)


def _totals(
    tensors: Tensors, groups: Tensor, z: Tensor, weight: Tensor | None, accurate: bool
) -> Tensor:
    if weight is None:
        return _as_rows(tensors["offsets"][1:] - tensors["offsets"][:-1], z)
    return _add_up(tensors, groups, weight.expand(z.shape[0], *weight.shape[1:]), accurate)


def _add_up(tensors: Tensors, groups: Tensor, terms: Tensor, accurate: bool) -> Tensor:
    length = tensors["offsets"].shape[0] + 1
    if not accurate:
        return _scatter_add(groups, terms, length)[1:-1]
    if terms.dtype == torch.float64:
        if "order" in tensors:
            groups, terms = groups[tensors["order"]], terms[tensors["order"]]
        groups, terms = _in_blocks(groups, terms, length)
    return _add_at(groups, terms.double(), length)[1:-1]


def _scatter_add(groups: Tensor, terms: Tensor, length: int) -> Tensor:
    sums, rows = terms.new_zeros((length, *terms.shape[1:])), _as_rows(groups, terms)
    if not is_jit_tracing():
        return sums.scatter_add(0, rows.expand_as(terms), terms)
    # ONNX's older exporter makes `scatter_add` overwrite before opset 16, where it refuses
    # `scatter_reduce`. But it declares that one's result to be 1-d, so we make that true.
    columns = torch.arange(sums[0].numel(), device=terms.device)
    positions = groups[:, None] * columns.shape[0] + columns
    flat = sums.flatten().scatter_reduce(0, positions.flatten(), terms.flatten(), "sum")
    return flat.view(sums.shape)


def _in_blocks(groups: Tensor, terms: Tensor, most: int) -> tuple[Tensor, Tensor]:
    """Add up neighbours until each group has few terms left, since a long sum would drift."""
    longest = terms.shape[0]
    while longest > BLOCK:
        blocks = torch.arange(terms.shape[0], device=terms.device) // BLOCK + groups
        length, longest = terms.shape[0] // BLOCK + most, longest // BLOCK + 2
        terms = _add_at(blocks, terms, length)
        # A block that gets nothing counts to the group before it, so that groups never fall.
        groups = groups.new_zeros(length).scatter(0, blocks, groups).cummax(0).values
    return groups, terms


def _add_at(positions: Tensor, terms: Tensor, length: int) -> Tensor:
    """Unlike `index_add`, this adds in the same order every time."""
    sums = terms.new_zeros((length, *terms.shape[1:]))
    return sums.index_put((positions,), terms, accumulate=True)


def _as_rows(values: Tensor, like: Tensor) -> Tensor:
    return values[(..., *[None] * (like.dim() - 1))]
