"""Time numba_gelu_sum beside eager PyTorch and torch.compile, and write the figures as JSON."""

import argparse
import functools
import itertools
import json
import os
import platform
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

from _numba_gelu_sum.core.layout import ceil_div
from _numba_gelu_sum.numerics.coefficients import FITS
from numba_gelu_sum import __version__, explain, gelu_sum

from . import (
    blocks,
    convnext,
    examples,
    graphs,
    loops,
    reference,
    rescale,
    routes,
    segments,
    timing,
    waits,
    weighted,
)
from .cases import Case, cpu_cases, gpu_cases, step

Piece = tuple[Tensor, ...]
_ROTATED_BYTES = 256 << 20  # several times any cache
_CHECKED_ELEMENTS = 1 << 26  # at once: the float64 reference is large
_AUTOTUNED = "small", "forward", "training"  # for every group, it would double the run
_FIRST_CALL = """
import time, torch
x = torch.randn({shape}, device="{device}")
x.sum().item()
start = time.perf_counter()
from numba_gelu_sum import gelu_sum
gelu_sum(x).cpu()
print(time.perf_counter() - start)
"""


def fitted_gelu(x: Tensor) -> Tensor:
    """Our formula for half inputs, to tell its share of the gain from the kernel's."""
    clamp, lowest_first, _ = FITS["none", "half"]
    t = x.float().abs().clamp(max=clamp)
    power = torch.full_like(t, lowest_first[-1])
    for coefficient in lowest_first[-2::-1]:
        power = power * t + coefficient
    return x.float().relu() - t * torch.exp2(power)


def contenders(
    case: Case, device: str, with_compile: bool
) -> dict[str, Callable[[Tensor], Tensor]]:
    dim, form = case.dim[0] if len(case.dim) == 1 else case.dim, case.form

    def eager(x: Tensor) -> Tensor:
        return F.gelu(x, approximate=form).sum(dim)

    functions: dict[str, Callable[[Tensor], Tensor]]
    functions = {"ours": lambda x: gelu_sum(x, dim, approximate=form), "eager": eager}
    if with_compile and case.compiled_peers:
        functions |= timing.compiled_peers(eager, device, case.group in _AUTOTUNED)
        if (device, case.group, case.dtype) == ("cuda", "forward", "bfloat16"):
            fitted = timing.compiled_peers(lambda x: fitted_gelu(x).sum(dim).to(x.dtype), device)
            functions["polynomial"] = fitted["compile"]
    return functions


def in_pieces(case: Case, x: Tensor, grad_output: Tensor, outcome: Tensor) -> Iterator[Piece]:
    """Matching slices of the three, along a kept axis."""
    kept = [d for d in range(x.dim()) if d not in case.dim]
    axis = max(kept, key=lambda d: x.shape[d], default=0)
    pieces = ceil_div(x.numel(), _CHECKED_ELEMENTS) if kept else 1
    broadcast = [1 if d in case.dim else size for d, size in enumerate(x.shape)]
    tensors = (
        x.detach(),
        grad_output.view(broadcast),
        outcome if case.backward else outcome.view(broadcast),
    )
    return zip(*(t.chunk(pieces, axis) for t in tensors), strict=True)


def check_peer(case: Case, name: str, piece: Piece) -> None:
    """A peer must only be computing the same thing."""
    part, weight, got = piece
    if case.backward:
        exact = reference.derivative(part, case.form) * weight
    else:
        exact = reference.gelu(part, case.form).sum(case.dim, True)
    if not (got - exact.to(got.dtype)).nan_to_num().double().norm() <= 0.05 * exact.norm():
        raise ArithmeticError(f"{name} computes something else for {case}")


def check_ours(case: Case, pieces: Iterator[Piece]) -> None:
    """Ours must keep its promised bound everywhere."""
    for part, weight, got in pieces:
        if case.backward:
            error = reference.gradient_error(got, part, weight, case.dim, approximate=case.form)
        else:
            error = reference.sum_error(got, part, case.dim, approximate=case.form)
        if error > 1:
            raise ArithmeticError(f"our result is {error:.3g} times the bound for {case}")


def run_case(case: Case, device: str, copy_rate: float, with_compile: bool) -> dict[str, Any]:
    copies = min(ceil_div(_ROTATED_BYTES, case.x_bytes), 64) if device == "cuda" else 1
    inputs = [case.tensor(device) for _ in range(copies)]
    grad_output = torch.randn_like(inputs[0].sum(case.dim), memory_format=torch.contiguous_format)

    def prepared(function: Callable[[Tensor], Tensor]) -> Callable[[], Tensor]:
        rotation = itertools.cycle(inputs)
        if case.backward:
            return lambda: step(function, next(rotation), grad_output, True)
        return lambda: function(next(rotation))

    functions = contenders(case, device, with_compile)
    calls: dict[str, Any] = {name: prepared(function) for name, function in functions.items()}
    for name, call in calls.items():
        pieces = in_pieces(case, inputs[0], grad_output, call().contiguous())
        if name == "ours":
            check_ours(case, pieces)
        else:
            check_peer(case, name, next(pieces))
        del pieces  # it holds the outcome, which may be as large as x
    if device == "cpu" and not case.backward and case.group != "random":
        calls["sum"] = prepared(lambda x: x.sum(case.dim))  # what reading x takes
    if device == "cuda" and case.group == "small":
        fresh = case.tensor(device)  # autograd ties a leaf to the stream of its first use
        eager = functools.partial(step, functions["eager"], fresh, grad_output, case.backward)
        calls["CUDA graph"] = timing.as_graph(eager)
    # A small call's time is the host's, which is far noisier than the GPU's.
    results = timing.measure(calls, device, rounds=41 if case.group == "small" else 7)
    if device == "cuda":
        outcome_bytes = case.result_bytes + case.backward * case.x_bytes
        for name, call in calls.items():
            results[name]["extra_bytes"] = max(0, timing.peak_bytes(call) - outcome_bytes)
    return {
        **case._asdict(),
        "kernel": explain(inputs[0], case.dim).splitlines()[1].split()[1],
        "x_bytes": case.x_bytes,
        "floor": 1e6 * case.least_bytes / copy_rate,
        "results": {
            name: {k: round(v, 2) for k, v in row.items()} for name, row in results.items()
        },
    }


def first_calls(device: str) -> list[dict[str, Any]]:
    """Seconds for the import and a first call in a new process, with an empty and a warm cache."""
    rows = []
    for shape in ((4, 14, 40), (65536, 4, 32)):
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, "-c", _FIRST_CALL.format(shape=shape, device=device)]
            environment = {**os.environ, "NUMBA_GELU_SUM_CACHE_DIR": folder}
            cold, warm = (
                float(subprocess.check_output(command, env=environment)) for _ in range(2)
            )
        rows.append({"shape": shape, "cold": round(cold, 2), "warm": round(warm, 2)})
    return rows


def machine(device: str) -> dict[str, Any]:
    processor = platform.processor()
    if (info := Path("/proc/cpuinfo")).exists():
        names = (line for line in info.read_text().splitlines() if line.startswith("model name"))
        processor = next(names, f": {processor}").partition(": ")[2]
    packages = ["torch", "numba", "numpy"] + ["numba-cuda"] * (device == "cuda")
    return {
        "device": torch.cuda.get_device_name() if device == "cuda" else processor,
        "threads": torch.get_num_threads(),
        "versions": {"numba_gelu_sum": __version__, "Python": platform.python_version()}
        | {p: metadata.version(p) for p in packages},
    }


def summary(row: dict[str, Any], device: str) -> str:
    clock = "device" if device == "cuda" and row["group"] != "small" else "wall"
    job = "{group}: {shape} dim {dim} {dtype} {layout} ".format(**row)
    job += row.get("kind", row.get("kernel")) + " backward" * row["backward"]
    job += f", {torch.get_num_threads()} thread(s)" * (device == "cpu")
    times = "  ".join(f"{name} {r[clock]:.1f}" for name, r in row["results"].items())
    return f"{job}: floor {row['floor']:.1f}  {times} us"


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"])
    parser.add_argument(
        "--groups",
        nargs="+",
        help="small routes examples forward training weighted segments medium forms awkward random "
        "scaling start loops check blocks graphs rescale convnext; "
        "and waits, which is not run otherwise",
    )
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile")
    parser.add_argument(
        "--threads", nargs="+", type=int, default=[1, 16], help="on a CPU, at most its cores"
    )
    parser.add_argument("--seed", type=int, default=0, help="of the random cases")
    parser.add_argument("--output", type=Path, default=Path("benchmark.json"))
    options = parser.parse_args()

    def wanted(group: str) -> bool:
        return not options.groups or group in options.groups

    device = options.device or ("cuda" if torch.cuda.is_available() else "cpu")
    cases = (gpu_cases if device == "cuda" else cpu_cases)(options.seed)
    cases = [case for case in cases if wanted(case.group)]
    with_compile, thread_counts = not options.no_compile, [torch.get_num_threads()]
    if device == "cpu":
        thread_counts = sorted({min(count, thread_counts[0]) for count in options.threads})
        torch.set_num_threads(thread_counts[-1])
        if not timing.keep_freed_memory():
            print("Eager PyTorch may pay for page faults with this allocator.")

    torch.manual_seed(0)
    copy_rate = timing.copy_rate(device)
    report = {**machine(device), "copy_rate": round(copy_rate), "seed": options.seed, "cases": []}
    if wanted("start"):
        report["first_calls"] = first_calls(device)
    try:
        if "waits" in (options.groups or ()):  # only by name, since no cache can shorten it
            report["waits"] = []
            for row in waits.measure(device, options.seed, with_compile):
                report["waits"].append(row)
                print(row, flush=True)
            if device == "cuda":
                report["waits"].append(convnext.first_step("transformers", device, 128))
        if wanted("routes"):
            report["routes"] = []
            for row in routes.measure(device, options.seed, with_compile):
                report["routes"].append(row)
                print("{route}: ours {ours:.1f}  eager {eager:.1f} us".format(**row), flush=True)
        if device == "cuda" and wanted("small"):
            for row in weighted.measure_small(copy_rate):
                report["cases"].append(row)
                print(summary(row, device), flush=True)
        if wanted("loops"):
            for row in loops.measure(device, options.seed, with_compile):
                report["cases"].append(row | {"threads": thread_counts[-1]})
                print(loops.summary(row), flush=True)
        if device == "cuda" and wanted("check"):
            for row in segments.measure_check(device):
                report["cases"].append(row)
                print(row, flush=True)
        if device == "cuda" and wanted("blocks"):
            for row in blocks.measure(device):
                report["cases"].append(row)
                print(row, flush=True)
        if device == "cuda" and with_compile and wanted("examples"):
            for dtype, name in itertools.product(("bfloat16", "float32"), examples.NAMES):
                report["cases"].append(examples.run(name, dtype))
                print(report["cases"][-1], flush=True)
        for threads in reversed(thread_counts):
            torch.set_num_threads(threads)
            compiled = with_compile and threads == thread_counts[-1]  # it takes most of the run
            if wanted("weighted"):
                for row in weighted.measure(device, options.seed, copy_rate, compiled):
                    report["cases"].append(row | {"threads": threads})
                    print(summary(row, device), flush=True)
            if wanted("segments"):
                for row in segments.measure(device, copy_rate, compiled):
                    report["cases"].append(row | {"threads": threads})
                    print(segments.summary(row), flush=True)
            if wanted("graphs"):
                for row in graphs.measure(device, with_compile):
                    report["cases"].append(row | {"threads": threads})
                    print(graphs.summary(row), flush=True)
            if wanted("rescale"):
                for row in rescale.measure(device, copy_rate, with_compile):
                    report["cases"].append(row | {"threads": threads})
                    print(rescale.summary(row), flush=True)
            for case in tqdm(cases, unit="case", mininterval=1):
                row = run_case(case, device, copy_rate, compiled)
                report["cases"].append(row | {"threads": threads})
                tqdm.write(summary(row, device))
        if device == "cuda" and wanted("convnext"):
            for row in convnext.measure(with_compile):
                report["cases"].append(row)
                print(row, flush=True)
    finally:
        options.output.write_text(json.dumps(report).replace('{"group"', '\n{"group"') + "\n")


if __name__ == "__main__":
    main()
