"""A masked sum of messages over each residue's neighbours, as in ProteinMPNN."""

import sys

import torch
import torch.nn.functional as F
from compare import compare
from torch import Tensor, nn

from numba_gelu_sum import gelu_sum

RESIDUES, NEIGHBOURS, HIDDEN = 1024, 48, 128


class Messages(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first = nn.Linear(3 * HIDDEN, HIDDEN)
        self.second = nn.Linear(HIDDEN, HIDDEN)
        self.last = nn.Linear(HIDDEN, HIDDEN)

    def forward(self, edges: Tensor, mask: Tensor, fused: bool) -> Tensor:
        hidden, mask = F.gelu(self.first(edges)), mask[..., None]
        if fused:
            messages = F.linear(hidden, self.second.weight)
            summed = gelu_sum(messages, 2, weight=mask, bias=self.second.bias)
        else:
            summed = (mask * F.gelu(self.second(hidden))).sum(2)
        # The last Linear is moved past the sum, where it does 48 times less. Its bias then counts
        # once for each neighbour.
        return F.linear(summed, self.last.weight) + mask.sum(2) * self.last.bias


def batch(size: int) -> tuple[Tensor, Tensor]:
    shape = size, RESIDUES, NEIGHBOURS
    return torch.randn(*shape, 3 * HIDDEN), torch.rand(shape) > 0.1


def main(argv: list[str]) -> dict[str, dict[str, float]]:
    return compare(Messages(), batch, full_size=16, argv=argv)


if __name__ == "__main__":
    main(sys.argv[1:])
