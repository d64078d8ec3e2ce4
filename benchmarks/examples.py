"""The training steps of `examples/`, as those scripts time them."""

import contextlib
import io
import re
import runpy
import sys
from pathlib import Path
from typing import Any
from unittest import mock

import torch

FOLDER = Path(__file__).parent.parent / "examples"
NAMES = ("masked_mean", "neighbour_sum", "large_graph", "conv_pool")
_LINE = re.compile(r"  (\S+) +time +([\d.]+) ms +peak memory +([\d.]+) MiB")


def printed_by(name: str, dtype: str, *flags: str) -> str:
    torch.compiler.reset()
    with (
        mock.patch.multiple(
            sys, argv=[name, "--dtype", dtype, *flags], path=[str(FOLDER), *sys.path]
        ),
        contextlib.redirect_stdout(io.StringIO()) as printed,
    ):
        runpy.run_path(str(FOLDER / f"{name}.py"), run_name="__main__")
    return printed.getvalue()


def figures(printed: str) -> dict[str, dict[str, float]]:
    return {step: {"ms": float(ms), "MiB": float(mib)} for step, ms, mib in _LINE.findall(printed)}


def run(name: str, dtype: str) -> dict[str, Any]:
    results = figures(printed_by(name, dtype))
    return {"group": "examples", "name": name, "dtype": dtype, "results": results}
