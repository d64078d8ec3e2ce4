"""Loops whose sizes change at every step, with default arguments, beside eager PyTorch.

The steps run in bursts. Eager runs a burst once untimed, so that the allocator and cuDNN know its
sizes. Then we run it, on `new` sizes, and eager does. Last we run a burst whose sizes are
`repeated`: fresh tensors, in the last few of those sizes. Where eager adds with atomics, it
also runs as `deterministic`, which repeats its bits as we do. The README's loop is also compiled.
"""

import collections
import copy
import functools
import importlib.util
import itertools
import random
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from numba_gelu_sum import fuse_grn, gelu_mean, gelu_segment_sum, gelu_sum

from . import convnext, mini_batches, timing
from .cases import agrees

Inputs = tuple[Tensor, ...]
_FEW = 16


class Loop(NamedTuple):
    name: str
    ranges: tuple[range, range]  # of the two sizes that change
    inputs: Callable[[int, int], Inputs]
    ours: Callable[..., Any]
    eager: Callable[..., Any]
    bursts: int = 20
    burst: int = 128
    has_atomics: bool = False
    has_compiled_peer: bool = False
    # cuDNN takes seconds to plan for an image's size, so few are drawn, and the loop goes round
    # them. Each is still new to us, because a lap has more layouts than we remember.
    laps: int = 1


def measure(device: str, seed: int, with_compile: bool = False) -> Iterator[dict[str, Any]]:
    for loop in _loops(device):
        has_peer = with_compile and loop.has_compiled_peer
        compiled = torch.compile(loop.eager, dynamic=True) if has_peer else None
        steps = loop.bursts * loop.burst
        sizes = random.Random(seed).sample([*itertools.product(*loop.ranges)], 2 * steps)
        yield _run(loop, compiled, sizes[:steps] * loop.laps, device, backward=False)
        yield _run(loop, compiled, sizes[steps:] * loop.laps, device, backward=True)


def summary(row: dict[str, Any]) -> str:
    times = "  ".join(f"{n} {r['wall']:.1f} ({r['mean']:.1f})" for n, r in row["results"].items())
    return f"loops: {row['name']}{', training' * row['backward']}: median (mean) {times} us"


def _loops(device: str) -> Iterator[Loop]:
    def dense(name: str, batches: range, lengths: range, width: int) -> Loop:
        def inputs(batch: int, length: int) -> Inputs:
            return (torch.randn(batch, length, width),)

        ours, eager = lambda x: gelu_sum(x, 1), lambda x: F.gelu(x).sum(1)
        return Loop(
            f"{name} {_shape(batches, lengths, width)}", (batches, lengths), inputs, ours, eager
        )

    def padded(batches: range, lengths: range, width: int, dtype: torch.dtype) -> Loop:
        def inputs(batch: int, length: int) -> Inputs:
            mask = torch.arange(length) < torch.randint(1, length + 1, (batch, 1))
            return torch.randn(batch, length, width, dtype=dtype), mask[..., None]

        return Loop(
            f"masked mean of {_shape(batches, lengths, width)}",
            (batches, lengths),
            inputs,
            lambda x, mask: gelu_mean(x, 1, weight=mask),
            lambda x, mask: (F.gelu(x) * mask).sum(1) / mask.sum(1),
            has_compiled_peer=device == "cuda",
        )

    yield dense("small sum of", range(2, 50), range(5, 120), 4)
    yield dense("sum of", range(2, 49), range(5, 401), 96)
    yield from _mini_batches(device)
    if device == "cpu":
        yield padded(range(2, 50), range(5, 120), 64, torch.float32)
        return
    yield dense("sum of", range(1, 33), range(10, 600), 384)
    yield padded(range(8, 65), range(16, 301), 640, torch.bfloat16)
    for library in filter(importlib.util.find_spec, ("timm", "transformers")):
        plain = convnext.build(library, "nano").to(device)
        fuse_grn(fused := copy.deepcopy(plain))
        sides, image = (range(96, 385),) * 2, functools.partial(torch.randn, 1, 3)
        name = f"ConvNeXt V2 nano of {library}, one image"
        loop = Loop(name, sides, lambda *sides, image=image: (image(*sides),), fused, plain)
        yield loop._replace(bursts=16, burst=1, laps=6)


def _mini_batches(device: str) -> Iterator[Loop]:
    on_gpu = device == "cuda"
    yield Loop(
        "20..200 packed segments, 192 wide",
        (range(20, 201), range(1000)),
        functools.partial(mini_batches.packed, width=192),
        lambda x, offsets, index: gelu_segment_sum(x, offsets),
        mini_batches.segment_sum,
        burst=64 if on_gpu else 16,
        has_atomics=on_gpu,
    )
    graphs = [("3,000 atoms, 4 layers", mini_batches.molecules, range(2600, 3400), 4, 160, 16)]
    if on_gpu:
        nodes = range(17_000, 23_000)
        graphs.append(("20,000 sampled nodes, 3 layers", mini_batches.sampled, nodes, 3, 128, 8))
    for name, draw, nodes, layers, width, burst in graphs:
        plain = mini_batches.Layers(layers, width).to(device)
        for way in ("plain indices", "grouped"):
            fused, inputs = copy.deepcopy(plain), functools.partial(draw, width=width)
            fused.way, ranges = way, (nodes, range(100))
            yield Loop(
                f"{name}, {way}", ranges, inputs, fused, plain, 20, burst if on_gpu else 1, on_gpu
            )


def _shape(batches: range, lengths: range, width: int) -> str:
    return f"({batches[0]}..{batches[-1]}, {lengths[0]}..{lengths[-1]}, {width})"


def _run(
    loop: Loop, compiled: Any, sizes: Sequence[Any], device: str, backward: bool
) -> dict[str, Any]:
    ours, eager = (_step(function, backward) for function in (loop.ours, loop.eager))
    times: dict[str, list[float]] = collections.defaultdict(list)

    def prepared(each: Sequence[Any]) -> list[Inputs]:
        with torch.device(device):
            burst = [loop.inputs(*one) for one in each]
        for x, *_ in burst:
            x.requires_grad_(backward and x.dim() < 4)  # an image is data
        _time(eager, burst)
        return burst

    with torch.set_grad_enabled(backward):
        for start in range(0, len(sizes), loop.burst):
            burst = prepared(new := sizes[start : start + loop.burst])
            times["new"].append(_time(ours, burst))
            times["eager"].append(_time(eager, burst))
            if compiled:
                times["compile"].append(_time(_step(compiled, backward), burst))
            if loop.has_atomics:
                with timing.deterministic():
                    times["deterministic"].append(min(_time(eager, burst) for _ in range(2)))
            burst = prepared([*itertools.islice(itertools.cycle(new[-_FEW:]), len(new))])
            times["repeated"].append(_time(ours, burst))
            if not agrees(ours(*burst[0]), eager(*burst[0])):
                raise ArithmeticError(f"our result is wrong in the loop of {loop.name}")
    results = {}
    for name, each in times.items():
        warm = each[len(each) // 4 :]  # the first bursts wait for the compiler
        figures = {"wall": statistics.median(warm), "mean": statistics.mean(warm)}
        results[name] = {clock: round(1e6 * seconds, 2) for clock, seconds in figures.items()}
    return {"group": "loops", "name": loop.name, "backward": backward, "results": results}


def _step(function: Callable[..., Any], backward: bool) -> Callable[..., Tensor]:
    parameters = [*function.parameters()] if isinstance(function, nn.Module) else None

    def train(x: Tensor, *others: Tensor) -> Tensor:
        y = forward(x, *others)
        if not parameters:
            return torch.autograd.grad(y, x, y.detach())[0]
        # A model may end in a normalisation, which passes no gradient along its own output.
        return torch.autograd.grad(y, parameters + [x] * x.requires_grad, y.detach().cos())[0]

    def of_model(*inputs: Tensor) -> Tensor:
        output = function(*inputs)
        return getattr(output, "pooler_output", output)

    forward: Callable[..., Tensor] = of_model if parameters else function
    return train if backward else forward


def _time(step: Callable[..., Tensor], burst: list[Inputs]) -> float:
    """Seconds a step, until its work is done."""

    def all_steps() -> None:
        for inputs in burst:
            step(*inputs)

    return timing.wall_time(all_steps, 1, burst[0][0].is_cuda)[1] / len(burst)
