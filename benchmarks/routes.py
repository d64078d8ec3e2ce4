"""Small calls by each way of reaching a kernel, beside the code that they replace."""

import contextlib
import functools
import importlib
import importlib.util
import itertools
import random
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from numba_gelu_sum import gelu_mean, gelu_segment_sum, gelu_sum

from . import timing

Calls = dict[str, timing.Call]
_WARM_UP = 500
_ROUNDS = 41  # of 200 calls, so that the unseen shapes do not run out


def measure(device: str, seed: int, with_compile: bool) -> Iterator[dict[str, Any]]:
    for route, calls, context in _routes(device, seed, with_compile):
        with context:
            _check(route, calls)
            times = timing.measure(calls, device, _ROUNDS, device_time=False)
        yield {"route": route, **{name: round(row["wall"], 2) for name, row in times.items()}}
    yield {"route": "one more call in a training step of fifty", **_in_a_long_step(device)}


def _routes(device: str, seed: int, with_compile: bool) -> Iterator[tuple[str, Calls, Any]]:
    x, out = torch.randn(4, 14, 40, device=device), torch.empty(14, 40, device=device)
    plainly = contextlib.nullcontext()

    def eager() -> Tensor:
        return F.gelu(x).sum(0)

    def ours() -> Tensor:
        return gelu_sum(x)

    yield "a repeated call", {"ours": ours, "eager": eager}, plainly

    sizes = list(itertools.product(range(1, 33), range(5, 513)))
    random.Random(seed).shuffle(sizes)
    storage = torch.randn(32 * 512 * 64, device=device)
    batches = [storage[: b * t * 64].view(b, t, 64) for b, t in sizes]
    for batch in batches[:_WARM_UP]:
        gelu_sum(batch, 1)
    for_us, for_eager = iter(batches[_WARM_UP:]), iter(batches[_WARM_UP:])
    unseen: Calls = {
        "ours": lambda: gelu_sum(next(for_us), 1),
        "eager": lambda: F.gelu(next(for_eager)).sum(1),
    }
    yield "a shape never seen", unseen, plainly

    mask = torch.rand(4, 14, 1, device=device) > 0.3
    masked: Calls = {
        "ours": lambda: gelu_sum(x, weight=mask),
        "eager": lambda: (mask * F.gelu(x)).sum(0),
    }
    yield "a masked sum", masked, plainly
    mask[0] = True
    masked = {
        "ours": lambda: gelu_mean(x, weight=mask),
        "eager": lambda: (mask * F.gelu(x)).sum(0) / mask.sum(0),
    }
    yield "a masked mean", masked, plainly

    rows, offsets = torch.randn(300, 64, device=device), torch.arange(0, 301, 30, device=device)
    index = torch.arange(300, device=device) // 30
    for check in (False, True):
        in_segments: Calls = {
            "ours": functools.partial(gelu_segment_sum, rows, offsets, check=check),
            "eager": lambda: rows.new_zeros(10, 64).index_add_(0, index, F.gelu(rows)),
        }
        yield f"segments of (300, 64), `check={check}`", in_segments, plainly

    # Packed batches keep their rows, and change their number of segments.
    indices = [torch.arange(300, device=device) * count // 300 for count in range(10, 110)]
    all_offsets = [F.pad(one.bincount().cumsum(0), (1, 0)) for one in indices]
    packed, plain_packed = itertools.cycle(all_offsets), itertools.cycle(enumerate(indices, 10))

    def index_add() -> Tensor:
        count, index = next(plain_packed)
        return rows.new_zeros(count, 64).index_add_(0, index, F.gelu(rows))

    in_segments = {
        "ours": lambda: gelu_segment_sum(rows, next(packed), check=False),
        "eager": index_add,
    }
    yield "100 numbers of segments in rotation, `check=False`", in_segments, plainly

    into: Calls = {
        "ours": lambda: gelu_sum(x, out=out),
        "eager": lambda: torch.sum(F.gelu(x), 0, out=out),
    }
    yield "`out=`", into, plainly
    yield "under `with torch.device(...)`", {"ours": ours, "eager": eager}, torch.device(device)

    if device == "cpu":
        array = x.numpy()
        yield "a NumPy array", {"ours": lambda: gelu_sum(array), "eager": eager}, plainly
    elif importlib.util.find_spec("cupy"):
        array = importlib.import_module("cupy").asarray(x)
        yield "a CuPy array", {"ours": lambda: gelu_sum(array), "eager": eager}, plainly

    if with_compile:
        torch.compiler.reset()
        fused = torch.compile(lambda x: gelu_sum(x), dynamic=False)
        plain = torch.compile(lambda x: F.gelu(x).sum(0), dynamic=False)
        compiled: Calls = {"ours": lambda: fused(x), "eager": lambda: plain(x)}
        yield "both inside `torch.compile`", compiled, plainly


def _in_a_long_step(device: str) -> dict[str, float]:
    """A model wakes autograd's thread only once, however many calls it makes."""
    xs = [torch.randn(4, 14, 40, device=device, requires_grad=True) for _ in range(50)]
    grad_output = torch.randn(14, 40, device=device)

    def step(function: Callable[[Tensor], Tensor], length: int) -> object:
        return torch.autograd.grad(
            [*map(function, xs[:length])], xs[:length], [grad_output] * length
        )

    functions: dict[str, Any] = {"ours": gelu_sum, "eager": lambda x: F.gelu(x).sum(0)}
    calls = {
        f"{name} {length}": functools.partial(step, function, length)
        for name, function in functions.items()
        for length in (1, 50)
    }
    times = timing.measure(calls, device, _ROUNDS, device_time=False)
    return {
        n: round((times[f"{n} 50"]["wall"] - times[f"{n} 1"]["wall"]) / 49, 2) for n in functions
    }


def _check(route: str, calls: Calls) -> None:
    result, wanted = (torch.as_tensor(call()).clone() for call in calls.values())
    if not torch.allclose(result, wanted, rtol=1e-4, atol=1e-3):
        raise ArithmeticError(f"our result is wrong for {route}")
