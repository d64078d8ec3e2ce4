"""The mean over each set of a padded batch, as in Deep Sets."""

import sys

import torch
import torch.nn.functional as F
from compare import compare
from torch import Tensor, nn

from numba_gelu_sum import gelu_mean

LONGEST, FEATURES, HIDDEN = 512, 64, 1024


class SetClassifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Linear(FEATURES, HIDDEN)
        self.classify = nn.Linear(HIDDEN, 16)

    def forward(self, members: Tensor, mask: Tensor, fused: bool) -> Tensor:
        mask = mask[..., None]
        if fused:  # divides by each set's own size, and never reads the padding
            hidden = F.linear(members, self.embed.weight)
            pooled = gelu_mean(hidden, 1, weight=mask, bias=self.embed.bias)
        else:
            pooled = (mask * F.gelu(self.embed(members))).sum(1) / mask.sum(1)
        return self.classify(pooled)


def batch(size: int) -> tuple[Tensor, Tensor]:
    lengths = torch.randint(1, LONGEST + 1, (size, 1))
    return torch.randn(size, LONGEST, FEATURES), torch.arange(LONGEST) < lengths


def main(argv: list[str]) -> dict[str, dict[str, float]]:
    return compare(SetClassifier(), batch, full_size=256, argv=argv)


if __name__ == "__main__":
    main(sys.argv[1:])
