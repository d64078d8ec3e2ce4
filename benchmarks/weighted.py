"""Inputs with a mask, weights or a bias, against the floor of the dense input."""

import functools
import itertools
import math
import random
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from numba_gelu_sum import gelu_mean, gelu_sum

from . import reference, timing
from .cases import CPU_MEDIUM, Case, agrees, random_job

Operands = dict[str, Tensor]


class Weighted(NamedTuple):
    shape: tuple[int, ...]
    dim: tuple[int, ...]
    kind: str  # "mask" (a tenth False), "lengths" (uniform), "weights" or "bias" (with a mean)
    operand_shape: tuple[int, ...]
    layout: str = "contiguous"

    def operands(self, x: Tensor) -> Operands:
        shape, device = self.operand_shape, x.device
        if self.kind == "mask":
            return {"weight": torch.rand(shape, device=device) > 0.1}
        if self.kind == "lengths":
            lengths = torch.randint(1, shape[1] + 1, (shape[0], 1, 1), device=device)
            return {"weight": torch.arange(shape[1], device=device)[:, None] < lengths}
        operand = torch.rand(shape, dtype=x.dtype, device=device, requires_grad=x.requires_grad)
        return {"bias" if self.kind == "bias" else "weight": operand}


CASES = [
    Weighted((32, 1024, 48, 128), (2,), "mask", (32, 1024, 48, 1)),
    Weighted((256, 512, 1024), (1,), "lengths", (256, 512, 1)),
    Weighted((512, 256, 1024), (1,), "weights", (512, 256, 1)),
    Weighted((2097152, 128), (1,), "weights", (128,)),
    Weighted((128, 64, 254, 254), (2, 3), "bias", (64, 1, 1)),
    Weighted((128, 64, 254, 254), (2, 3), "bias", (64, 1, 1), "channels-last"),
]
SMALL_CASES = [  # long sums, whose device time the host's does not hide
    Weighted((7000,), (0,), "weights", (7000,)),
    Weighted((30, 3000), (1,), "weights", (30, 3000)),
    Weighted((4, 1200, 50), (1,), "mask", (4, 1200, 1)),
    Weighted((60, 61, 62), (1,), "weights", (61, 1)),
]
CPU_CASES = [  # each mask varies along the first axis and the reduced ones
    Weighted(shape, dim, "mask", tuple(n if d in (0, *dim) else 1 for d, n in enumerate(shape)))
    for shape, dim in CPU_MEDIUM
]


def random_cases(seed: int, number: int) -> Iterator[tuple[str, Weighted, bool]]:
    """(dtype, case, backward) from 256 MB up, with an operand that varies along some axes."""
    generator = random.Random(seed)
    for i in range(number):
        dtype, kind = ("float32", "bfloat16")[i % 2], ("mask", "weights", "bias")[i % 3]
        elements = 2 ** generator.uniform(28, 29) / getattr(torch, dtype).itemsize
        shape, dim = random_job(generator, elements)
        varying = generator.sample(range(len(shape)), generator.randint(1, max(1, len(shape) - 1)))
        operand_shape = tuple(size if d in varying else 1 for d, size in enumerate(shape))
        yield dtype, Weighted(shape, dim, kind, operand_shape), i % 4 > 1


def measure(
    device: str, seed: int, copy_rate: float, with_compile: bool
) -> Iterator[dict[str, Any]]:
    on_gpu = itertools.product(("float32", "bfloat16"), CASES, (False, True))
    on_cpu = itertools.product(["float32"], CPU_CASES, [False])
    for dtype, case, backward in on_gpu if device == "cuda" else on_cpu:
        yield run_case(case, dtype, backward, device, copy_rate, with_compile)
    for dtype, case, backward in random_cases(seed, 12) if device == "cuda" else ():
        yield run_case(case, dtype, backward, device, copy_rate, with_compile) | {
            "group": "random weighted"
        }


def measure_small(copy_rate: float) -> Iterator[dict[str, Any]]:
    for case in SMALL_CASES:
        yield run_case(case, "float32", False, "cuda", copy_rate, False) | {
            "group": "small weighted"
        }


def run_case(
    case: Weighted, dtype: str, backward: bool, device: str, copy_rate: float, with_compile: bool
) -> dict[str, Any]:
    dense = Case("weighted", case.shape, case.dim, dtype, case.layout, backward=backward)
    x, dim, mean = dense.tensor(device), case.dim, case.kind == "bias"
    operands, grad_output = case.operands(x), torch.randn_like(x.sum(dim).contiguous())
    trained = {name: t for name, t in {"x": x, **operands}.items() if t.requires_grad}

    def eager(x: Tensor, weight: Any = None, bias: Any = None) -> Tensor:
        return F.gelu(x + bias).mean(dim) if mean else (weight * F.gelu(x)).sum(dim)

    functions: dict[str, Callable[..., Tensor]]
    functions = {
        "ours": functools.partial(gelu_mean if mean else gelu_sum, dim=dim),
        "eager": eager,
    }
    if with_compile:
        functions |= timing.compiled_peers(eager, device, autotuned=case in CASES)

    def call(function: Callable[..., Tensor]) -> Operands:
        result = function(x, **operands)
        gradients = (
            torch.autograd.grad(result, [*trained.values()], grad_output) if backward else ()
        )
        return {"result": result, **dict(zip(trained, gradients, strict=True))}

    calls = {name: functools.partial(call, function) for name, function in functions.items()}
    _check(case, x, operands, grad_output, calls)
    times = timing.measure(calls, device)
    return {
        "group": "weighted",
        **case._asdict(),
        "dtype": dtype,
        "backward": backward,
        "floor": 1e6 * dense.least_bytes / copy_rate,
        "results": {name: {k: round(v, 2) for k, v in row.items()} for name, row in times.items()},
    }


def _check(
    case: Weighted, x: Tensor, operands: Operands, grad_output: Tensor, calls: dict[str, Any]
) -> None:
    """Ours must keep its bound on a slice, and every peer must agree with ours on the whole."""
    ours, rows = calls["ours"](), ... if 0 in case.dim else slice(math.ceil(len(x) / 32))
    options: dict[str, Any] = {"mean": case.kind == "bias"}
    options |= {name: t[rows] if t.dim() == x.dim() else t for name, t in operands.items()}
    errors = [reference.sum_error(ours["result"][rows], x[rows], case.dim, **options)]
    if "x" in ours:
        errors += [
            reference.gradient_error(
                ours["x"][rows], x[rows], grad_output[rows], case.dim, **options
            )
        ]
    if max(errors) > 1:
        raise ArithmeticError(f"our result is {max(errors):.3g} times the bound for {case}")
    for name, call in calls.items():
        for part, got in call().items():
            if not agrees(ours[part], got):
                raise ArithmeticError(f"{name} disagrees with us on {part} for {case}")
