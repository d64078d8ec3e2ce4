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
NAMES = ("masked_mean", "neighbour_sum", "message_passing", "conv_pool")
_LINE = re.compile(r"  (\S+) +time +([\d.]+) ms +peak memory +([\d.]+) MiB")


def run(name: str, dtype: str, *flags: str) -> dict[str, Any]:
    torch.compiler.reset()
    with (
        mock.patch.multiple(
            sys, argv=[name, "--dtype", dtype, *flags], path=[str(FOLDER), *sys.path]
        ),
        contextlib.redirect_stdout(io.StringIO()) as printed,
    ):
        runpy.run_path(str(FOLDER / f"{name}.py"), run_name="__main__")
    lines = _LINE.findall(printed.getvalue())
    results = {step: {"ms": float(time), "MiB": float(peak)} for step, time, peak in lines}
    return {"group": "examples", "name": name, "dtype": dtype, "results": results}
