"""Packed and graph mini-batches, and a stack of GINE-like layers, for `loops` and `waits`."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from numba_gelu_sum import gelu_scatter_sum, group

EDGE_FEATURES = 16
_ATOMS = 25  # in a molecule


def packed(segments: int, seed: int, width: int) -> tuple[Tensor, Tensor, Tensor]:
    """Rows in segments of 1 to 120, their offsets, and for the peer each row's segment."""
    generator = torch.Generator().manual_seed(seed * 1000 + segments)
    lengths = torch.randint(1, 121, (segments,), generator=generator, device="cpu")
    x = torch.randn(int(lengths.sum()), width)
    index, offsets = torch.repeat_interleave(lengths), F.pad(lengths.cumsum(0), (1, 0))
    return x, offsets.to(x.device), index.to(x.device)


def segment_sum(x: Tensor, offsets: Tensor, index: Tensor) -> Tensor:
    return x.new_zeros(len(offsets) - 1, x.shape[1]).index_add_(0, index, F.gelu(x))


def molecules(nodes: int, more_edges: int, width: int) -> tuple[Tensor, ...]:
    """Each atom has about 2.2 bonds, to others of its molecule."""
    edges = nodes * 11 // 5 + more_edges
    source = torch.arange(edges) * nodes // edges
    target = source // _ATOMS * _ATOMS + torch.randint(_ATOMS, (edges,))
    features = torch.randn(nodes, width), torch.randn(edges, EDGE_FEATURES)
    return *features, source, target.clamp(max=nodes - 1)


def sampled(nodes: int, more_edges: int, width: int) -> tuple[Tensor, ...]:
    """Each node has about 9 edges, from anywhere and in no order."""
    edges = 9 * nodes + more_edges
    features = torch.randn(nodes, width), torch.randn(edges, EDGE_FEATURES)
    return *features, *torch.randint(nodes, (2, edges))


class Layers(nn.Module):
    """`way` is "eager", "plain indices" or "grouped"."""

    def __init__(self, layers: int, width: int) -> None:
        super().__init__()
        self.way = "eager"
        self.edges = nn.ModuleList(nn.Linear(EDGE_FEATURES, width) for _ in range(layers))
        self.nodes = nn.ModuleList(nn.Linear(width, width) for _ in range(layers))

    def forward(self, x: Tensor, e: Tensor, source: Tensor, target: Tensor) -> Tensor:
        nodes, way = x.shape[0], self.way
        ends = (
            (group(source, nodes), group(target, nodes)) if way == "grouped" else (source, target)
        )
        for edge, node in zip(self.edges, self.nodes, strict=True):
            if way == "eager":
                messages = F.gelu(x.index_select(0, source) + edge(e))
                sums = torch.zeros_like(x).index_add_(0, target, messages)
            else:
                sums = gelu_scatter_sum(x, ends[1], nodes, source=ends[0], bias=edge(e))
            x = node(x + sums)
        return x
