"""A layer of a graph network, which averages the messages that reach each node."""

import torch
import torch.nn.functional as F
from compare import compare
from torch import Tensor, nn

from numba_gelu_sum import gelu_segment_mean

NODES, EDGES, FEATURES, HIDDEN = 2048, 32768, 32, 128  # for each graph of a batch


def sort_edges(targets: Tensor, nodes: int) -> tuple[Tensor, Tensor]:
    """The order that groups edges by target, and the offsets of the groups. Once for a graph."""
    in_order, order = targets.sort(stable=True)
    return order, torch.searchsorted(in_order, torch.arange(nodes + 1, device=targets.device))


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.message = nn.Linear(FEATURES, HIDDEN)
        self.update = nn.Linear(HIDDEN, FEATURES)

    def forward(self, edges: Tensor, targets: Tensor, offsets: Tensor, fused: bool) -> Tensor:
        messages = self.message(edges)
        if fused:  # `sort_edges` made the offsets, so there is no need to wait for a check
            return self.update(gelu_segment_mean(messages, offsets, empty=0, check=False))
        # In half precision, `index_add_` would lose the messages of a node that has many.
        terms = F.gelu(messages).to(torch.promote_types(messages.dtype, torch.float32))
        sums = terms.new_zeros(len(offsets) - 1, HIDDEN).index_add_(0, targets, terms)
        return self.update((sums / offsets.diff().clamp(min=1)[:, None]).to(messages.dtype))


def batch(size: int) -> tuple[Tensor, Tensor, Tensor]:
    """A few nodes have thousands of edges, and some have none."""
    edges = torch.randn(size * EDGES, FEATURES)
    targets = (size * NODES * torch.rand(size * EDGES) ** 4).long()
    order, offsets = sort_edges(targets, size * NODES)
    return edges[order], targets[order], offsets


if __name__ == "__main__":
    compare(Layer(), batch, full_size=64)
