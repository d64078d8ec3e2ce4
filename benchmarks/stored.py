"""Reads the runs in benchmarks/results/."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

Row = dict[str, Any]
_COMPILED = "compile", "autotune", "compile wide"


def run(name: str) -> Row:
    return json.loads((Path(__file__).parent / "results" / f"{name}.json").read_text())


def select(run: Row, *groups: str, **wanted: object) -> list[Row]:
    rows = (row for row in run["cases"] if row["group"] in groups)
    return [row for row in rows if all(row[key] == value for key, value in wanted.items())]


def figure(row: Row, name: str, unit: str = "device") -> float:
    """`compile` stands for the best of torch.compile's forms."""
    names = _COMPILED if name == "compile" else (name,)
    return min(row["results"][n][unit] for n in names if n in row["results"])


def gains(rows: Iterable[Row], peer: str, unit: str = "device", of: str = "ours") -> list[float]:
    compared = (row for row in rows if peer in row["results"])
    return [figure(row, peer, unit) / figure(row, of, unit) for row in compared]


def headline(gpu: Row) -> dict[str, dict[str, tuple[float, float]]]:
    """For each job and contender, the milliseconds and the peak MiB."""
    (net,) = select(gpu, "convnext", library="timm", batch=128)
    (layer,) = select(gpu, "examples", name="large_graph", dtype="float32")
    (call,) = select(gpu, "forward", shape=[64, 1024, 4096], dtype="bfloat16")
    names = {"eager": "eager", "compile": "torch.compile", "ours": "numba_gelu_sum", "both": "both"}
    result_bytes = call["x_bytes"] / call["shape"][0]
    return {
        "ConvNeXt V2 tiny, training, bfloat16": {
            name: (figure(net, name, "wall ms"), net["results"][name]["MiB"]) for name in names
        },
        "A GINE layer, training, float32": {
            name: (figure(layer, printed, "ms"), figure(layer, printed, "MiB"))
            for name, printed in names.items()
        },
        "gelu_sum of 512 MiB, bfloat16": {
            name: (
                figure(call, name) / 1e3,
                (figure(call, name, "extra_bytes") + result_bytes) / 2**20,
            )
            for name in ("eager", "compile", "ours")
        },
    }
