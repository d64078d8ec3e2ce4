"""Segments in PyTorch operations, which can be differentiated to any order in either mode.

The rows outside every segment form two more, before the first and after the last.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ...core.segments import SegmentRequest
from ..unfused import BLOCK, biased, gelu, slope


def forward(x: Tensor, offsets: Tensor, request: SegmentRequest, dtype: torch.dtype) -> Tensor:
    groups, inside = _groups(x, offsets)
    terms = gelu(torch.where(inside, biased(x, None), 0), request.form).double()
    if x.dtype == torch.float64:
        terms, groups = _in_blocks(terms, groups, offsets.shape[0] + 1)
    return (
        _results(_add_at(groups, terms, offsets.shape[0] + 1), offsets, request)
        .to(dtype)
        .contiguous()
    )


def plain_expression(
    x: Tensor, offsets: Tensor, request: SegmentRequest, dtype: torch.dtype
) -> Tensor:
    """For export, and for a device that has no kernels of ours and perhaps no float64."""
    groups, inside = _groups(x, offsets)
    terms = F.gelu(torch.where(inside, biased(x, None), 0), approximate=request.form)
    sums = terms.new_zeros((offsets.shape[0] + 1, *x.shape[1:]))
    sums = sums.scatter_add(0, _as_rows(groups, x).expand_as(x), terms)
    return _results(sums, offsets, request).to(dtype)


def backward(incoming: Tensor, x: Tensor, offsets: Tensor, request: SegmentRequest) -> Tensor:
    (groups, inside), z = _groups(x, offsets), biased(x, None)
    shares = incoming.to(z.dtype)
    if request.mean:
        shares = shares / _as_rows(offsets.diff().clamp(min=1), x)
    shares = F.pad(shares, (0, 0) * (x.dim() - 1) + (1, 1))
    return (slope(torch.where(inside, z, 0), request.form) * shares[groups]).to(x.dtype)


def _groups(x: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
    """For each row, one more than its segment, and whether that is a real one."""
    starts = offsets.long().clamp(0, x.shape[0])  # counted, since ONNX has no `searchsorted`
    counts = starts.new_zeros(x.shape[0] + 1).scatter_add(0, starts, torch.ones_like(starts))
    groups = counts.cumsum(0)[:-1]
    return groups, _as_rows((groups > 0) & (groups < offsets.shape[0]), x)


def _in_blocks(terms: Tensor, groups: Tensor, most: int) -> tuple[Tensor, Tensor]:
    """Add up neighbours until each group has few terms left, since a long sum would drift."""
    longest = terms.shape[0]
    while longest > BLOCK:
        blocks = torch.arange(terms.shape[0], device=terms.device) // BLOCK + groups
        length, longest = terms.shape[0] // BLOCK + most, longest // BLOCK + 2
        terms = _add_at(blocks, terms, length)
        # A block that gets nothing counts to the group before it, so that groups never fall.
        groups = groups.new_zeros(length).scatter(0, blocks, groups).cummax(0).values
    return terms, groups


def _results(sums: Tensor, offsets: Tensor, request: SegmentRequest) -> Tensor:
    if not request.mean:
        return sums[1:-1]
    lengths = _as_rows(offsets[1:] - offsets[:-1], sums)
    return torch.where(lengths > 0, sums[1:-1] / lengths.clamp(min=1), request.empty)


def _add_at(positions: Tensor, terms: Tensor, length: int) -> Tensor:
    """Unlike `index_add`, this adds in the same order every time."""
    return terms.new_zeros((length, *terms.shape[1:])).index_put(
        (positions,), terms, accumulate=True
    )


def _as_rows(values: Tensor, like: Tensor) -> Tensor:
    return values[(..., *[None] * (like.dim() - 1))]
