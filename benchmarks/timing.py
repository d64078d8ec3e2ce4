"""Clocks. Contenders take turns, so drift in the machine touches them alike."""

import contextlib
import ctypes
import itertools
import platform
import statistics
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

Call = Callable[[], object]
_MOST_CALLS = 200  # a GPU's queue holds about a thousand launches before the host must wait
_SLEEPS = 1, 3, 9  # as multiples of what should be enough
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from glibc's malloc.h


def measure(
    calls: Mapping[str, Call], device: str, rounds: int = 7, device_time: bool = True
) -> dict[str, dict[str, float]]:
    """Median microseconds a call: `wall`, and on a GPU also `host` and `device`."""
    on_gpu = device == "cuda"
    budget = 0.005 if on_gpu else 0.01
    repeats = {}
    for name, call in calls.items():
        once = min(wall_time(call, 1, on_gpu)[1] for _ in range(3))
        repeats[name] = max(3, min(_MOST_CALLS, int(budget / once)))

    samples: dict[str, list[dict[str, float]]] = {name: [] for name in calls}
    names = list(calls)
    for turn, place in itertools.product(range(rounds), range(len(names))):
        name = names[(turn + place) % len(names)]  # each round starts with another
        call = calls[name]
        host, wall = wall_time(call, repeats[name], on_gpu)
        sample = {"wall": wall}
        if on_gpu and device_time:
            sample |= {"host": host, "device": _device(call, min(repeats[name], 50), host)}
        samples[name].append(sample)
    return {
        name: {clock: 1e6 * statistics.median(row[clock] for row in rows) for clock in rows[0]}
        for name, rows in samples.items()
    }


def compiled_peers(
    eager: Callable[..., torch.Tensor], device: str, autotuned: bool = False
) -> dict[str, Callable[..., torch.Tensor]]:
    torch.compiler.reset()  # compiling is lazy, so this forgets only earlier cases
    settings: dict[str, dict[str, Any]] = {"compile": {}}
    if device == "cpu":  # or PyTorch 2.11 reuses code that it cached for another thread count
        settings["compile"] = {"options": {"cpp.threads": torch.get_num_threads()}}
    elif autotuned:  # on a CPU only matrix products are tuned
        settings["autotune"] = {"mode": "max-autotune-no-cudagraphs"}
    return {name: torch.compile(eager, dynamic=False, **each) for name, each in settings.items()}


def as_graph(call: Call) -> Call:
    """The replay of a CUDA graph of the call."""
    with torch.cuda.stream(side := torch.cuda.Stream()):
        call()
    side.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=side):
        call()
    return graph.replay


@contextlib.contextmanager
def deterministic() -> Iterator[None]:
    """PyTorch's deterministic algorithms, without the filling of new tensors that they add."""
    options: Any = torch.utils.deterministic
    torch.use_deterministic_algorithms(True, warn_only=True)
    options.fill_uninitialized_memory = False
    try:
        yield
    finally:
        options.fill_uninitialized_memory = True
        torch.use_deterministic_algorithms(False)


def keep_freed_memory() -> bool:
    """Spare eager PyTorch the page faults of its temporaries, if the allocator is glibc's."""
    if platform.libc_ver()[0] != "glibc":
        return False
    mallopt = ctypes.CDLL(None).mallopt
    return bool(mallopt(_M_MMAP_MAX, 0) and mallopt(_M_TRIM_THRESHOLD, -1))


def peak_bytes(call: Call) -> int:
    """GPU memory that one call takes at its peak, its result included."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return torch.cuda.max_memory_allocated() - before


def copy_rate(device: str) -> float:
    """Bytes read plus bytes written, a second, of a copy far larger than any cache."""
    source = torch.randn(1 << (28 if device == "cuda" else 26), device=device)
    target = torch.empty_like(source)
    times = measure({"copy": lambda: target.copy_(source)}, device)["copy"]
    return 2e6 * source.nbytes / times.get("device", times["wall"])


def wall_time(call: Call, repeats: int, on_gpu: bool) -> tuple[float, float]:
    """Seconds a call until the last one has returned, and until its work is done."""
    if on_gpu:
        torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    returned = time.perf_counter()
    if on_gpu:
        torch.cuda.synchronize()
    return (returned - start) / repeats, (time.perf_counter() - start) / repeats


def _device(call: Call, repeats: int, host: float) -> float:
    """Seconds a call on the GPU alone, which is kept busy while the host queues the calls."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for margin in _SLEEPS:
        torch.cuda._sleep(int(3e9 * margin * (repeats * host + 1e-4)))
        start.record()
        for _ in range(repeats):
            call()
        end.record()
        woke_early = start.query()
        end.synchronize()
        if not woke_early:
            break
    else:
        warnings.warn("a call waits for the GPU, so its device time has gaps", stacklevel=2)
    return start.elapsed_time(end) / 1e3 / repeats
