"""How long a new user waits for compilers. Each figure is from a new process with empty caches."""

import contextlib
import json
import logging
import logging.handlers
import math
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from numba_gelu_sum import gelu_mean, gelu_scatter_sum, gelu_segment_sum, gelu_sum

from . import mini_batches

_CACHES = "NUMBA_GELU_SUM_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"
_PAUSE = 0.3  # seconds that a user notices
Arguments = tuple[Any, ...]


class Scenario(NamedTuple):
    steps: int
    draw: Callable[[random.Random], Arguments]
    ours: Callable[..., Tensor]
    plain: Callable[..., Tensor]
    has_peer: bool  # `torch.compile` gives up on calls that have nothing in common


def _padded_batch(rng: random.Random) -> Arguments:
    length = rng.randint(4, 700)
    mask = torch.arange(length) < torch.randint(1, length + 1, (32, 1))
    x, bias = (torch.randn(shape, dtype=torch.bfloat16) for shape in ((32, length, 768), 768))
    return x.requires_grad_(), mask[..., None], bias.requires_grad_()


def _packed_batch(rng: random.Random) -> Arguments:
    longest = rng.randint(4, 700)
    lengths = torch.randint(1, longest + 1, (32,))
    index, offsets = torch.repeat_interleave(lengths), F.pad(lengths.cumsum(0), (1, 0))
    return torch.randn(len(index), 768, dtype=torch.bfloat16).requires_grad_(), offsets, index


def _molecules(rng: random.Random) -> Arguments:
    x, _, source, target = mini_batches.molecules(rng.randint(2600, 3400), rng.randrange(100), 160)
    return x.requires_grad_(), torch.randn(len(source), 160, requires_grad=True), source, target


def _messages(x: Tensor, e: Tensor, source: Tensor, target: Tensor) -> Tensor:
    return torch.zeros_like(x).index_add_(0, target, F.gelu(x.index_select(0, source) + e))


def _any_call(rng: random.Random, longest: int, most_elements: int) -> Arguments:
    """Of any axes, with or without a broadcast weight or mask, and a bias."""
    shape = [most_elements]
    while math.prod(shape) >= most_elements:
        shape = [round(longest ** rng.random()) for _ in range(rng.randint(1, 4))]
    dim = tuple(rng.sample(range(len(shape)), rng.randint(1, len(shape))))
    weight, bias = (torch.rand([rng.choice([size, 1]) for size in shape]) for _ in range(2))
    weights = [None, weight > 0.3, weight.requires_grad_()]
    x = torch.randn(shape, requires_grad=True)
    return x, dim, rng.choice(weights), rng.choice([None, bias.requires_grad_()])


def _our_sum(x: Tensor, dim: tuple[int, ...], weight: Tensor | None, bias: Tensor | None) -> Tensor:
    return gelu_sum(x, dim, weight=weight, bias=bias)


def _sum(x: Tensor, dim: tuple[int, ...], weight: Tensor | None, bias: Tensor | None) -> Tensor:
    terms = F.gelu(x if bias is None else x + bias)
    return (terms if weight is None else terms * weight).sum(dim)


def _segment_sum(x: Tensor, offsets: Tensor, index: Tensor) -> Tensor:
    sums = x.new_zeros(len(offsets) - 1, x.shape[1], dtype=torch.float32)
    return sums.index_add(0, index, F.gelu(x).float()).to(x.dtype)


SCENARIOS = {
    "200 training steps with a mask and a bias": Scenario(
        200,
        _padded_batch,
        lambda x, mask, bias: gelu_mean(x, 1, weight=mask, bias=bias),
        lambda x, mask, bias: (F.gelu(x + bias) * mask).sum(1) / mask.sum(1),
        has_peer=True,
    ),
    "200 training steps with segments": Scenario(
        200,
        _packed_batch,
        lambda x, offsets, index: gelu_segment_sum(x, offsets),
        _segment_sum,
        has_peer=True,
    ),
    "200 training steps with molecules": Scenario(
        200,
        _molecules,
        lambda x, e, source, target: gelu_scatter_sum(x, target, len(x), source=source, bias=e),
        _messages,
        has_peer=True,
    ),
    "25 tiny calls": Scenario(25, lambda rng: _any_call(rng, 40, 10**7), _our_sum, _sum, False),
    "300 small calls": Scenario(300, lambda r: _any_call(r, 4000, 250_000), _our_sum, _sum, False),
}


def measure(device: str, seed: int, with_compile: bool) -> Iterator[dict[str, Any]]:
    for name, scenario in SCENARIOS.items():
        contenders = ["ours", "compile"] if with_compile and scenario.has_peer else ["ours"]
        results = {
            one: in_a_new_process(__name__, name, one, device, str(seed)) for one in contenders
        }
        yield {"scenario": name, **results}


def in_a_new_process(module: str, *arguments: str) -> dict[str, Any]:
    """What the module prints last, as JSON, when it is run with empty caches."""
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {cache: str(Path(folder, cache)) for cache in _CACHES}
        command = [sys.executable, "-m", module, *arguments]
        printed = subprocess.check_output(command, env=environment, cwd=Path(__file__).parents[1])
    return json.loads(printed.splitlines()[-1])


@contextlib.contextmanager
def logged_compiles() -> Iterator[list[Any]]:
    """The log's records. Each has a compile's seconds as its last argument."""
    log, compiles = logging.getLogger("numba_gelu_sum"), logging.handlers.BufferingHandler(10**6)
    log.setLevel(logging.INFO)
    log.addHandler(compiles)
    try:
        yield compiles.buffer
    finally:
        log.removeHandler(compiles)


def run(scenario: Scenario, contender: str, device: str, seed: int) -> dict[str, Any]:
    """A step's wait is the time that it takes beyond that of a repeat."""
    ours = contender == "ours"
    function = scenario.ours if ours else torch.compile(scenario.plain, dynamic=True)
    rng, waits = random.Random(seed), []
    torch.manual_seed(seed)
    with logged_compiles() as compiles:
        for _ in range(scenario.steps):
            with torch.device(device):
                arguments = scenario.draw(rng)
            _, wanted = _step(scenario.plain, arguments)  # first, to leave out PyTorch's start
            (first, result), (repeat, _) = (_step(function, arguments) for _ in range(2))
            if not (result - wanted).norm() <= 0.02 * wanted.norm() + 1e-5:
                raise ArithmeticError(f"{contender} computes something else")
            waits.append(first - repeat)
    pauses = [step for step, wait in enumerate(waits) if wait > _PAUSE]
    counted = {"kernels": len(compiles)} if ours else {}
    return {"seconds": round(sum(waits), 2), "pauses at": pauses, **counted}


def _step(function: Callable[..., Tensor], arguments: Arguments) -> tuple[float, Tensor]:
    """The seconds of a forward and a backward pass, and the result."""
    inputs = [one for one in arguments if getattr(one, "requires_grad", False)]
    inputs[0].flatten()[0].item()  # waits for the device
    start = time.perf_counter()
    result = function(*arguments)
    torch.autograd.grad(result, inputs, torch.ones_like(result))[0].flatten()[0].item()
    return time.perf_counter() - start, result.detach().double()


if __name__ == "__main__":
    chosen, who, where, drawn_from = sys.argv[1:]
    print(json.dumps(run(SCENARIOS[chosen], who, where, int(drawn_from))))
