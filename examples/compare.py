"""Checks a model that uses the library against the plain one, and times a training step of each."""

import argparse
import copy
import itertools
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

sys.path.insert(0, str(Path(__file__).parent.parent))  # so that a checkout needs no install
from benchmarks import timing


def compare(
    model: nn.Module, batch: Callable[[int], Sequence[Any]], full_size: int, argv: list[str]
) -> dict[str, dict[str, float]]:
    """Prints and returns each step's time and peak memory.

    `model(*batch(size), fused=...)` must compute the same thing both ways.
    """
    parser = argparse.ArgumentParser(description=sys.modules["__main__"].__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--dtype", choices=["float64", "float32", "bfloat16", "float16"])
    parser.add_argument("--batch", type=int, help=f"by default {full_size} on a GPU, and else 2")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile")
    options = parser.parse_args(argv)
    device = options.device
    dtype = options.dtype or ("bfloat16" if device == "cuda" else "float32")
    size = options.batch or (full_size if device == "cuda" else 2)

    def step_of(size: int, dtype: torch.dtype) -> Callable[..., Callable[[], list[Tensor]]]:
        moved = copy.deepcopy(model).to(device, dtype)
        with torch.device(device):
            inputs = [t.to(dtype) if _is_float(t) else t for t in batch(size)]

        def step(fused: bool, compiled: bool = False) -> Callable[[], list[Tensor]]:
            forward: Any = torch.compile(moved, dynamic=False) if compiled else moved

            def run() -> list[Tensor]:
                result = forward(*inputs, fused=fused)
                return [result, *torch.autograd.grad(result, list(moved.parameters()), result)]

            return run

        return step

    exact = step_of(2, torch.float64)
    torch.testing.assert_close(exact(fused=True)(), exact(fused=False)())
    print("In float64, the result and every gradient match the plain model's.")

    step = step_of(size, getattr(torch, dtype))
    steps = {"eager": step(False), "numba_gelu_sum": step(True)}
    if not options.no_compile:
        steps |= {"torch.compile": step(False, True), "both": step(True, True)}
    wanted = steps["eager"]()
    for name, run in steps.items():
        for got, plain in zip(run(), wanted, strict=True):
            if not (got - plain).float().norm() <= 0.05 * plain.float().norm():
                raise ArithmeticError(f"{name} disagrees with eager PyTorch in {dtype}")

    where = torch.cuda.get_device_name() if device == "cuda" else "the CPU"
    print(f"A forward and backward pass, batch {size}, {dtype}, on {where}:")
    figures = {}
    for name, times in timing.measure(steps, device, rounds=5).items():
        peak = timing.peak_bytes(steps[name]) if device == "cuda" else _cpu_peak(steps[name])
        milliseconds = times.get("device", times["wall"]) / 1e3
        print(f"  {name:15} time {milliseconds:8.3f} ms   peak memory {peak / 2**20:8.1f} MiB")
        figures[name] = {"ms": round(milliseconds, 3), "MiB": round(peak / 2**20, 1)}
    return figures


def _is_float(given: Any) -> bool:
    return isinstance(given, Tensor) and given.is_floating_point()


def _cpu_peak(run: Callable[[], object]) -> int:
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        run()
    events = sorted(profile.function_events, key=lambda event: event.time_range.start)
    return max(itertools.accumulate(event.self_cpu_memory_usage for event in events))
