"""Sums over segments, beside `index_add`, the same compiled, and `torch.segment_reduce`."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from numba_gelu_sum import gelu_segment_sum

from . import reference, timing
from .cases import agrees, step

_CHECKED_SEGMENTS, _CHECKED_ELEMENTS = 200, 1 << 24


class Segments(NamedTuple):
    lengths: str
    width: int
    elements: int  # of a float32 x; a half one has as many bytes
    all_peers: bool = False  # or only eager `index_add`, which is also all without compiling

    def draw_lengths(self, rows: int) -> Tensor:
        """About that many rows in all."""
        uniform = torch.rand(rows // 4 + 1, generator=torch.Generator().manual_seed(rows))
        lengths = {
            "20 to 40": lambda: 20 + 21 * uniform,
            "power law, 4 to 40,000": lambda: (4 / (1 - uniform)).clamp(max=40_000),
            "1,000 to 20,000": lambda: 1000 + 19_000 * uniform,
            "one of all rows": lambda: torch.tensor([rows]),
            "99% empty": lambda: (uniform.repeat(8) < 0.01) * 50,
        }[self.lengths]().long()
        return lengths[lengths.cumsum(0) - lengths < rows]


def cases(elements: int) -> list[Segments]:
    return [
        Segments("20 to 40", 128, elements, True),
        Segments("power law, 4 to 40,000", 128, elements, True),
        Segments("1,000 to 20,000", 512, elements, True),
        Segments("one of all rows", 128, elements),
        *(Segments("20 to 40", width, elements // 4) for width in (1, 3, 100)),
        Segments("power law, 4 to 40,000", 1, elements // 4),
        Segments("99% empty", 128, elements // 4),
        Segments("20 to 40", 64, 1 << 14),
    ]


def measure(device: str, copy_rate: float, with_compile: bool) -> Iterator[dict[str, Any]]:
    on_gpu = itertools.product(("float32", "bfloat16"), cases(1 << 27), (False, True))
    on_cpu = itertools.product(["float32"], cases(1 << 22), (False, True))
    for dtype, case, backward in on_gpu if device == "cuda" else on_cpu:
        yield run_case(case, dtype, backward, device, copy_rate, with_compile)


def measure_check(device: str, elements: int = 1 << 27) -> Iterator[dict[str, Any]]:
    """The default check makes the host wait, so only the wall clock can time it."""
    for case, backward in itertools.product(cases(elements)[:3], (False, True)):
        lengths = case.draw_lengths(elements // case.width).to(device)
        offsets, grad_output = (
            F.pad(lengths.cumsum(0), (1, 0)),
            torch.randn(len(lengths), case.width),
        )
        x = torch.randn(int(offsets[-1]), case.width, device=device, requires_grad=backward)
        calls = {}
        for name, check in (("checked", True), ("unchecked", False)):
            function = functools.partial(gelu_segment_sum, offsets=offsets, check=check)
            calls[name] = functools.partial(step, function, x, grad_output.to(device), backward)
        results = timing.measure(calls, device, 15, device_time=False)
        yield {"group": "check", "lengths": case.lengths, "backward": backward, "results": results}


def run_case(
    case: Segments, dtype: str, backward: bool, device: str, copy_rate: float, with_compile: bool
) -> dict[str, Any]:
    real = getattr(torch, dtype)
    lengths = case.draw_lengths(case.elements * 4 // real.itemsize // case.width).to(device)
    # The peers get their index ready-made, and a single column as the vector that suits them.
    offsets, index = F.pad(lengths.cumsum(0), (1, 0)), torch.repeat_interleave(lengths)
    row = (case.width,) if case.width > 1 else ()
    x = torch.randn(len(index), *row, dtype=real, device=device, requires_grad=backward)
    grad_output = x.new_empty(len(lengths), *row).normal_()

    def index_add(x: Tensor) -> Tensor:
        return x.new_zeros(grad_output.shape).index_add_(0, index, F.gelu(x))

    functions: dict[str, Callable[[Tensor], Tensor]] = {
        "ours": lambda x: gelu_segment_sum(x, offsets, check=False),
        "eager": index_add,
    }
    if case.all_peers and with_compile:
        functions["segment_reduce"] = lambda x: torch.segment_reduce(
            F.gelu(x), "sum", offsets=offsets, unsafe=True
        )
        functions |= timing.compiled_peers(index_add, device)

    calls = {n: functools.partial(step, f, x, grad_output, backward) for n, f in functions.items()}
    _check(calls, x, offsets, grad_output if backward else None)
    times = timing.measure(calls, device)
    least_bytes = (x.nbytes + grad_output.nbytes) * (1 + backward) + x.nbytes * backward
    return {
        "group": "segments",
        **case._asdict(),
        "rows": len(x),
        "segments": len(lengths),
        "dtype": dtype,
        "backward": backward,
        "floor": 1e6 * least_bytes / copy_rate,
        "results": {name: {k: round(v, 2) for k, v in row.items()} for name, row in times.items()},
    }


def summary(row: dict[str, Any]) -> str:
    job = (
        "segments: {lengths}, {rows} x {width} {dtype}".format(**row)
        + " backward" * row["backward"]
    )
    times = (f"{name} {r.get('device', r['wall']):.1f}" for name, r in row["results"].items())
    return f"{job}: floor {row['floor']:.1f}  {'  '.join(times)} us"


def _check(calls: dict[str, Any], x: Tensor, offsets: Tensor, grad_output: Tensor | None) -> None:
    """Ours must keep its bound on the first segments, and every peer must agree on the whole.

    Not in a half forward pass, where a peer's sums stop growing.
    """
    ours, first = calls["ours"](), offsets[: _CHECKED_SEGMENTS + 1]
    first = first[first * x[0].numel() <= _CHECKED_ELEMENTS]
    if grad_output is None:
        error = reference.segment_error(ours, x, first)
    else:
        error = reference.segment_gradient_error(ours[: first[-1]], x, first, grad_output)
    if error > 1:
        raise ArithmeticError(f"our result is {error:.3g} times the bound")
    for name, call in calls.items() if grad_output is not None or x.itemsize > 2 else ():
        if not agrees(call(), ours):
            raise ArithmeticError(f"{name} disagrees with us")
