"""`fuse_grn` on a 1-D block, as in speech models, and a 3-D one, as in medical imaging."""

import copy
import functools
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from numba_gelu_sum import fuse_grn

from . import convnext, timing
from .cases import agrees

# The shape of a block's input, with channels first, and the width between its two projections.
BLOCKS = {"1-D": ((32, 512, 1500), 1024), "3-D": ((2, 64, 64, 64, 64), 256)}


class GRN(nn.Module):
    def __init__(self, shape: tuple[int, ...], channel_axis: int) -> None:
        super().__init__()
        self.channel_axis = channel_axis
        self.spatial = tuple(d for d in range(1, len(shape)) if d != channel_axis)
        self.gamma, self.beta = (nn.Parameter(0.3 * torch.randn(shape)) for _ in range(2))

    def forward(self, x: Tensor) -> Tensor:
        norm = torch.linalg.vector_norm(x, 2, self.spatial, True)
        response = norm / (norm.mean(self.channel_axis, True) + 1e-6)
        return x + torch.addcmul(self.beta, self.gamma, x * response)


class Block1d(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.mix, self.norm = nn.Conv1d(width, width, 7, 1, 3, groups=width), nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, hidden), nn.Linear(hidden, width)
        self.site = nn.Sequential(nn.GELU(), GRN((1, 1, hidden), 2))

    def before_site(self, x: Tensor) -> Tensor:
        return self.up(self.norm(self.mix(x).mT))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.down(self.site(self.before_site(x))).mT


class Block3d(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.mix = nn.Conv3d(width, width, 3, 1, 1, groups=width)
        self.norm = nn.GroupNorm(width, width)
        self.up, self.down = nn.Conv3d(width, hidden, 1), nn.Conv3d(hidden, width, 1)
        self.site = nn.Sequential(nn.GELU(), GRN((1, hidden, 1, 1, 1), 1))

    def before_site(self, x: Tensor) -> Tensor:
        return self.up(self.norm(self.mix(x)))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.down(self.site(self.before_site(x)))


def measure(device: str) -> Iterator[dict[str, Any]]:
    for name, (shape, hidden) in BLOCKS.items():
        yield from run(name, shape, hidden, device)
    model, start = convnext.build("transformers"), time.perf_counter()
    fuse_grn(model)
    yield {"group": "fusing", "seconds": round(time.perf_counter() - start, 2)}


def run(name: str, shape: tuple[int, ...], hidden: int, device: str) -> Iterator[dict[str, Any]]:
    """Training in bfloat16, of the GELU and the GRN alone, and of the whole block."""
    plain = (Block1d if len(shape) == 3 else Block3d)(shape[1], hidden).to(device, torch.bfloat16)
    fuse_grn(fused := copy.deepcopy(plain))
    x = torch.randn(shape, dtype=torch.bfloat16, device=device)
    for part, (ours, eager, given) in {
        "GELU and GRN": (fused.site, plain.site, plain.before_site(x).detach()),
        "block": (fused, plain, x),
    }.items():
        inputs = given.requires_grad_(), torch.randn_like(given)
        calls = {
            n: functools.partial(_step, m, *inputs) for n, m in [("ours", ours), ("eager", eager)]
        }
        if not all(map(agrees, calls["ours"]()[:2], calls["eager"]())):
            raise ArithmeticError(f"the fused {name} block disagrees with the plain one")
        results = timing.measure(calls, device, 15)
        yield {"group": "blocks", "name": name, "part": part, "results": results}


def _step(module: nn.Module, x: Tensor, grad_output: Tensor) -> tuple[Tensor, ...]:
    y = module(x)
    return y, *torch.autograd.grad(y, [x, *module.parameters()], grad_output)
