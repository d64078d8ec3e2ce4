"""The training steps of `examples/`, as those scripts time them."""

import runpy
import sys
from pathlib import Path
from typing import Any
from unittest import mock

import torch

FOLDER = Path(__file__).parent.parent / "examples"
NAMES = ("masked_mean", "neighbour_sum", "large_graph", "conv_pool")


def run(name: str, dtype: str, *flags: str) -> dict[str, Any]:
    torch.compiler.reset()
    with mock.patch.object(sys, "path", [str(FOLDER), *sys.path]):  # as when it runs as a script
        main = runpy.run_path(str(FOLDER / f"{name}.py"))["main"]
    results = main(["--dtype", dtype, *flags])
    return {"group": "examples", "name": name, "dtype": dtype, "results": results}
