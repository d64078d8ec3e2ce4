"""A convolution, GELU and a global mean: KernelBench's level 2, problem 67."""

import sys

import torch
import torch.nn.functional as F
from compare import compare
from torch import Tensor, nn

from numba_gelu_sum import gelu_mean


class ConvPool(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.filters = nn.Parameter(0.1 * torch.randn(64, 8, 3, 3))
        self.bias = nn.Parameter(0.1 * torch.randn(64))

    def forward(self, images: Tensor, fused: bool) -> Tensor:
        if fused:  # on a GPU, PyTorch would add the bias in a pass of its own
            return gelu_mean(F.conv2d(images, self.filters), (2, 3), bias=self.bias[:, None, None])
        return F.gelu(F.conv2d(images, self.filters, self.bias)).mean((2, 3))


def batch(size: int) -> tuple[Tensor]:
    # The layout in which convolutions are fastest, and which torch.compile would choose.
    return (torch.randn(size, 8, 256, 256).contiguous(memory_format=torch.channels_last),)


def main(argv: list[str]) -> dict[str, dict[str, float]]:
    return compare(ConvPool(), batch, full_size=128, argv=argv)


if __name__ == "__main__":
    main(sys.argv[1:])
