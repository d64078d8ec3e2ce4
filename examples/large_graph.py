"""A GINE layer on an unsorted `edge_index`: each node adds up `gelu(neighbour + edge)`."""

import sys

import torch
import torch.nn.functional as F
from compare import compare
from torch import Tensor, nn

from numba_gelu_sum import Grouping, gelu_scatter_sum, group

NODES, EDGES, FEATURES, HIDDEN = 2048, 32768, 16, 128  # for each graph of a batch


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.nodes, self.edges = nn.Linear(FEATURES, HIDDEN), nn.Linear(FEATURES, HIDDEN)
        self.update = nn.Sequential(nn.Linear(HIDDEN, HIDDEN), nn.GELU(), nn.Linear(HIDDEN, HIDDEN))

    def forward(
        self,
        nodes: Tensor,
        edges: Tensor,
        edge_index: Tensor,
        sources: Grouping,
        targets: Grouping,
        fused: bool,
    ) -> Tensor:
        x, e = self.nodes(nodes), self.edges(edges)
        if fused:
            return self.update(x + gelu_scatter_sum(x, targets, source=sources, bias=e))
        # In half precision, `index_add` would lose the messages of a node that has many.
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        messages = F.gelu(wide.index_select(0, edge_index[0]) + e)
        return self.update(wide.index_add(0, edge_index[1], messages).to(x.dtype))


def batch(size: int) -> tuple[Tensor, Tensor, Tensor, Grouping, Grouping]:
    """In each graph a few nodes have hundreds of edges."""
    starts = NODES * torch.arange(size).repeat_interleave(EDGES)
    edge_index = starts + (NODES * torch.rand(2, size * EDGES) ** 2).long()
    sources, targets = (group(ends, size * NODES) for ends in edge_index)  # once for all layers
    nodes, edges = torch.randn(size * NODES, FEATURES), torch.randn(size * EDGES, FEATURES)
    return nodes, edges, edge_index, sources, targets


def main(argv: list[str]) -> dict[str, dict[str, float]]:
    return compare(Layer(), batch, full_size=64, argv=argv)


if __name__ == "__main__":
    main(sys.argv[1:])
