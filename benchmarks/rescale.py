"""GELU with response normalisation or a squeeze-excite gate, as single layers."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from numba_gelu_sum import GeluGRN, gelu_rescale

from . import timing
from .cases import agrees

Layer = Callable[[Tensor], Tensor]


class Rescaled(NamedTuple):
    kind: str  # "GRN" or "gate"
    shape: tuple[int, ...]  # (batch, channels, height, width)
    channels_last: bool


_LARGE = [(128, 384, 56, 56), (96, 1536, 28, 28), (512, 1280, 14, 14), (768, 3072, 7, 7)]
_LATE = [(128, 1536, 14, 14), (128, 3072, 7, 7)]
_ONE_IMAGE = [(1, 384, 56, 56), (1, 768, 28, 28), (1, 1536, 14, 14), (1, 3072, 7, 7)]
_CPU = [*_ONE_IMAGE, (16, 768, 28, 28)]


def measure(device: str, copy_rate: float, with_compile: bool) -> Iterator[dict[str, Any]]:
    both = True, False
    if device == "cpu":
        for shape, last in itertools.product(_CPU, both):
            yield run_case(Rescaled("GRN", shape, last), "float32", False, device, copy_rate, False)
        return
    large = map(Rescaled._make, itertools.product(("GRN", "gate"), _LARGE, both))
    for case, dtype, backward in itertools.product(large, ("float32", "bfloat16"), both):
        compiled = with_compile and backward and case.shape == _LARGE[0]
        yield run_case(case, dtype, backward, device, copy_rate, compiled)
    for shape, backward in itertools.product(_LATE + _ONE_IMAGE, both):
        row = run_case(Rescaled("GRN", shape, True), "bfloat16", backward, device, copy_rate, False)
        yield row | {"group": "small rescale"}


def _grn(channels: int, axis: int, spatial: tuple[int, int]) -> tuple[nn.Module, Layer, Layer]:
    layer: Any = GeluGRN(channels, channels_last=axis == -1)
    for parameter in layer.parameters():
        nn.init.normal_(parameter)
    shape = (-1,) if axis == -1 else (-1, 1, 1)

    def plain(x: Tensor) -> Tensor:
        g = F.gelu(x)
        norm = torch.linalg.vector_norm(g, 2, spatial, True)
        response = norm / (norm.mean(axis, True) + layer.eps)
        return g + torch.addcmul(layer.bias.view(shape), layer.weight.view(shape), g * response)

    return layer, layer, plain


def _gate(channels: int, axis: int, spatial: tuple[int, int]) -> tuple[nn.Module, Layer, Layer]:
    narrow = channels // 16
    layers = nn.Linear(channels, narrow), nn.ReLU(), nn.Linear(narrow, channels), nn.Sigmoid()
    excite = nn.Sequential(*layers)

    def gate(mean: Tensor) -> Tensor:
        return excite(mean.flatten(1).to(next(excite.parameters()).dtype)).view_as(mean)

    def plain(x: Tensor) -> Tensor:
        g = F.gelu(x)
        return g * gate(g.mean(spatial, True))

    return excite, lambda x: gelu_rescale(x, spatial, gate), plain


def run_case(
    case: Rescaled, dtype: str, backward: bool, device: str, copy_rate: float, with_compile: bool
) -> dict[str, Any]:
    (batch, channels, *sides), real = case.shape, getattr(torch, dtype)
    shape = (batch, *sides, channels) if case.channels_last else case.shape
    axes = (-1, (1, 2)) if case.channels_last else (1, (2, 3))
    module, ours, plain = (_grn if case.kind == "GRN" else _gate)(channels, *axes)
    x, outer = (torch.randn(shape, dtype=real, device=device) for _ in range(2))
    trained = [x.requires_grad_(), *module.to(device, real).parameters()]
    functions = {"ours": ours, "eager": plain}
    if with_compile:
        functions |= timing.compiled_peers(plain, device)

    def call(function: Layer) -> tuple[Tensor, ...]:
        y = function(x)
        return y, *(torch.autograd.grad(y, trained, outer) if backward else ())

    calls = {name: functools.partial(call, function) for name, function in functions.items()}
    with torch.set_grad_enabled(backward):
        for name, peer in calls.items():
            # A gate's ReLU may flip on a rounding, and so change its own parameters' gradients.
            if not all(map(agrees, calls["ours"]()[: 4 if case.kind == "GRN" else 2], peer())):
                raise ArithmeticError(f"{name} disagrees with us for {case}")
        times = timing.measure(calls, device, rounds=5 if x.nbytes > 1 << 27 else 15)
    return {
        "group": "rescale",
        **case._asdict(),
        "dtype": dtype,
        "backward": backward,
        "floor": 1e6 * (8 if backward else 3) * x.nbytes / copy_rate,
        "results": {name: {k: round(v, 2) for k, v in row.items()} for name, row in times.items()},
    }


def summary(row: dict[str, Any]) -> str:
    job = f"{row['kind']} {row['shape']} channels {'last' if row['channels_last'] else 'first'}"
    clocks = [clock for clock in ("device", "wall") if clock in row["results"]["ours"]]
    times = (f"{n} {'/'.join(f'{r[c]:.0f}' for c in clocks)}" for n, r in row["results"].items())
    job += f" {row['dtype']}" + " backward" * row["backward"]
    return f"{job}: floor {row['floor']:.0f}  {'  '.join(times)} us"
