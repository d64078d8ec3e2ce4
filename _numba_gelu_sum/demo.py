"""`python -m numba_gelu_sum`: run one job, check it and time it."""

import argparse
import ctypes
import re
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from . import reference
from .frontend.checks import DTYPES


def main(gelu_sum: Callable[..., Any], explain: Callable[..., str], argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        "python -m numba_gelu_sum", description="Run gelu_sum once, check it and time it."
    )
    parser.add_argument("--shape", nargs="+", default=["4,14,40"], help="such as 4,14,40")
    parser.add_argument("--dim", nargs="+", default=["0"], help="such as 0, or 1,2, or all")
    parser.add_argument("--dtype", choices=list(DTYPES), default="float32")
    parser.add_argument("--device", help="by default cuda, if PyTorch can use it, and else cpu")
    options = parser.parse_args(argv)
    with warnings.catch_warnings(record=True) as complaints:
        warnings.simplefilter("always")
        has_gpu = torch.cuda.is_available()
    if not has_gpu and options.device != "cpu":
        _explain_unused_gpu([str(complaint.message) for complaint in complaints])
    try:
        shape = _integers(options.shape, "--shape")
        dim = () if options.dim[0].lower() in ("all", "none") else _integers(options.dim, "--dim")
        device = torch.device(options.device or ("cuda" if has_gpu else "cpu"))
        if device.type == "cuda" and not has_gpu:
            raise ValueError("--device is cuda, but PyTorch finds no CUDA GPU")
        torch.manual_seed(0)
        x = torch.randn(shape, dtype=DTYPES[options.dtype], device=device)
        result = gelu_sum(x, dim)
    except (ValueError, IndexError, RuntimeError, ImportError) as error:
        parser.error(str(error))

    exact = reference.exact_sum(reference.gelu(x), dim, x.dtype).view(result.shape)
    allowed = reference.TOLERANCE[x.dtype] * x.double().abs().sum(dim)
    error_share = reference.share_of_bound(result, exact, allowed)
    difference = (result - exact).abs()
    worst = float(difference.max()) if difference.numel() else 0.0
    ours, eager = _microseconds([lambda: gelu_sum(x, dim), lambda: F.gelu(x).sum(dim)], device)
    verdict = "right" if error_share <= 1 else "WRONG"
    print(f"device:      {torch.cuda.get_device_name(device) if x.is_cuda else device}")
    print(explain(x, dim))
    print(f"error:       {worst:.1e} against float64, {error_share:.0%} of the bound: {verdict}")
    print(f"time:        {ours:.1f} us a call, eager PyTorch {eager:.1f} us ({eager / ours:.2f}x)")
    return 0 if error_share <= 1 else 1


def _explain_unused_gpu(complaints: list[str]) -> None:
    driver = _driver_with_a_gpu()
    if not driver and not any("driver" in complaint for complaint in complaints):
        return
    built = f"for CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"
    supports = f", and the driver supports CUDA {driver}" if driver else ""
    print(
        f"note:        this machine's GPU goes UNUSED. PyTorch was built {built}{supports}.",
        *complaints,
        "Update the NVIDIA driver, or install a PyTorch for its CUDA and the matching extra,",
        'such as: pip install "torch==2.10.*" ".[cu12]"',
        sep="\n             ",
    )


def _driver_with_a_gpu() -> str | None:
    """The newest CUDA version that the driver supports, or None without a driver or a GPU."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None
    version = ctypes.c_int()
    if driver.cuInit(0) or driver.cuDriverGetVersion(ctypes.byref(version)):
        return None  # cuInit fails if no GPU is visible.
    return f"{version.value // 1000}.{version.value % 1000 // 10}"


def _integers(words: Sequence[str], flag: str) -> tuple[int, ...]:
    text = " ".join(words)
    try:
        return tuple(int(word) for word in re.split(r"[\s,x()\[\]]+", text) if word)
    except ValueError:
        raise ValueError(f"{flag} must be integers such as 4,14,40, got {text}") from None


def _microseconds(calls: Sequence[Callable[[], object]], device: torch.device) -> list[float]:
    """Each call's median time. The calls take turns, so that drift affects them alike."""

    def seconds_per_call(call: Callable[[], object], times: int) -> float:
        start = time.perf_counter()
        for _ in range(times):
            call()
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        return (time.perf_counter() - start) / times

    slowest = max(min(seconds_per_call(call, 1) for _ in range(3)) for call in calls)
    times = max(1, min(1000, int(0.02 / slowest)))
    rounds = [[seconds_per_call(call, times) for call in calls] for _ in range(9)]
    return [1e6 * statistics.median(column) for column in zip(*rounds, strict=True)]
