"""Messages along unsorted edges, `out[dst] += w * gelu(x[src] + e)`, beside `index_add`."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from numba_gelu_sum import gelu_scatter_sum, group

from . import reference, timing
from .cases import agrees

_CHECKED_ELEMENTS = 1 << 22
_HEADS = {"none": 0, "edge": 1, "edge and head": 8}


class Graph(NamedTuple):
    degrees: str  # at both ends of the edges
    width: int
    edges: int
    weights: str = "none"  # which are learned

    def draw(self, device: str) -> tuple[Tensor, int]:
        """Its `edge_index` and number of nodes."""
        nodes = self.edges // (int(self.degrees) if self.degrees.isdigit() else 12)
        if self.degrees.isdigit():
            ends = [torch.randperm(self.edges, device=device) % nodes for _ in range(2)]
        else:  # the kth commonest node has a share of about k ** -0.8
            ranks = (nodes * torch.rand(2, self.edges, device=device).double() ** 5).long()
            ends = [torch.randperm(nodes, device=device)[each] for each in ranks]
        return torch.stack(ends), nodes


def cases(device: str) -> list[Graph]:
    """On a GPU, `e` has 220 to 310 MB in bfloat16."""
    degrees = "3", "30", "power law"
    if device == "cpu":
        return [Graph(one, 128, 120_000) for one in degrees]
    sizes = (64, 1_800_000), (128, 1_200_000), (256, 430_000)
    return [
        *(Graph(one, *size) for one, size in itertools.product(degrees, sizes)),
        *(Graph(one, *sizes[1], weights) for one in degrees[:2] for weights in [*_HEADS][1:]),
    ]


def measure(device: str, with_compile: bool) -> Iterator[dict[str, Any]]:
    dtypes = ["float32", "bfloat16"] if device == "cuda" else ["float32"]
    for case, dtype in itertools.product(cases(device), dtypes):
        for backward in (False, True) if case.weights == "none" else (True,):
            yield run_case(case, dtype, backward, device, with_compile and device == "cuda")


def _index_add(edge_index: Tensor, dtype: torch.dtype, x: Tensor, e: Tensor, *w: Tensor) -> Tensor:
    messages = F.gelu(x.index_select(0, edge_index[0]) + e)
    messages = (messages * w[0] if w else messages).to(dtype)
    return messages.new_zeros(x.shape).index_add_(0, edge_index[1], messages).to(x.dtype)


def _fused(ends: Any, x: Tensor, e: Tensor, w: Tensor | None = None) -> Tensor:
    return gelu_scatter_sum(x, ends[1], len(x), source=ends[0], weight=w, bias=e)


def run_case(
    case: Graph, dtype: str, backward: bool, device: str, with_compile: bool
) -> dict[str, Any]:
    (edge_index, nodes), real, heads = (
        case.draw(device),
        getattr(torch, dtype),
        _HEADS[case.weights],
    )
    row = (heads, case.width // heads) if heads else (case.width,)
    shapes = [(nodes, *row), (case.edges, *row), (case.edges, heads, 1)][: 3 if heads else 2]
    inputs = [torch.randn(s, dtype=real, device=device, requires_grad=backward) for s in shapes]
    grad_output = torch.randn_like(inputs[0])
    functions: dict[str, Callable[..., Tensor]] = {
        "ours": functools.partial(_fused, [group(ends, nodes) for ends in edge_index]),
        "plain indices": functools.partial(_fused, edge_index),
        "eager": functools.partial(_index_add, edge_index, real),
    }
    if with_compile:  # a half sum is tried in both dtypes
        compiled = timing.compiled_peers(_index_add, device)["compile"]
        for sums, name in {torch.float32: "compile wide", real: "compile"}.items():
            functions[name] = functools.partial(compiled, edge_index, sums)

    def step(function: Callable[..., Tensor]) -> list[Tensor]:
        result = function(*inputs)
        return [result, *(torch.autograd.grad(result, inputs, grad_output) if backward else ())]

    calls = {name: functools.partial(step, function) for name, function in functions.items()}
    _check(calls, edge_index, inputs)
    # Plain indices make the host wait, so only the wall clock can time them.
    results = timing.measure({"plain indices": calls.pop("plain indices")}, device, 5, False)
    results |= timing.measure(calls, device, 5)
    for name in calls if device == "cuda" else ():
        results[name]["MiB"] = timing.peak_bytes(calls[name]) / 2**20
    return {
        "group": "graphs",
        **case._asdict(),
        "dtype": dtype,
        "backward": backward,
        "results": {name: {k: round(v, 2) for k, v in r.items()} for name, r in results.items()},
    }


def _check(calls: dict[str, Any], edge_index: Tensor, inputs: list[Tensor]) -> None:
    """Ours must keep its bound on the first nodes, and every peer must agree on the whole.

    Not one that adds in half precision, whose sums stop growing.
    """
    ours, (x, *others) = calls["ours"](), inputs
    first = len(x) * _CHECKED_ELEMENTS // max(others[0].numel(), _CHECKED_ELEMENTS)
    kept = edge_index[1] < first
    given = {"x": x, "source": edge_index[0, kept], "index": edge_index[1, kept]}
    given |= {name: one[kept] for name, one in zip(("bias", "weight"), others, strict=False)}
    if (error := reference.edge_errors({"result": ours[0][:first]}, given)["result"]) > 1:
        raise ArithmeticError(f"our result is {error:.3g} times the bound")
    for name, call in calls.items():
        exact = x.itemsize > 2 or name == "plain indices"
        if not all(map(agrees, call()[: None if exact else name == "compile wide"], ours)):
            raise ArithmeticError(f"{name} disagrees with us")


def summary(row: dict[str, Any]) -> str:
    job = " ".join(str(value) for name, value in row.items() if name != "results")
    times = (f"{name} {r.get('device', r['wall']):.0f}" for name, r in row["results"].items())
    return f"{job}: {'  '.join(times)} us"
