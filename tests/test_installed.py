"""The library as its users have it: installed from a wheel, and used outside the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
TYPED = """
from typing import Any, assert_type

import numpy as np
import torch
from numpy.typing import NDArray

from numba_gelu_sum import GeluMean, gelu_scatter_sum, gelu_segment_mean, gelu_sum, group

x = torch.ones(2, 3)
array: NDArray[np.float32] = np.ones((2, 3), np.float32)
assert_type(gelu_sum(x, (0, 1), weight=x > 0), torch.Tensor)
assert_type(GeluMean(1, empty=0)(x), torch.Tensor)
assert_type(gelu_segment_mean(x, x.long(), empty=0), torch.Tensor)
assert_type(gelu_scatter_sum(x, group(x.long(), 2), bias=x), torch.Tensor)
assert_type(gelu_sum(array, dtype=np.float64), NDArray[np.floating[Any]])
gelu_sum(x, approximate="tahn")  # type: ignore
gelu_sum(x, weight=array)  # type: ignore
GeluMean(approximate="tahn")  # type: ignore
"""


@pytest.fixture(scope="module")
def outside(tmp_path_factory):
    """Runs `python -m ...` in an empty folder, with the library installed."""
    source, site, folder = map(tmp_path_factory.mktemp, ("source", "site", "outside"))
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*"), dirs_exist_ok=True)
    (folder / "typed.py").write_text(TYPED)

    def run(*words):
        environment = {**os.environ, "PYTHONPATH": str(site)}
        command = [sys.executable, "-m", *words]
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
        return done.stdout

    pytest.importorskip("setuptools", "77", reason="needs setuptools to build a wheel")
    run("pip", "install", "--no-index", "--no-deps", "--no-build-isolation", "-t", site, source)
    return run


def test_the_main_job_runs(outside):
    assert "right" in outside("numba_gelu_sum")


@pytest.mark.thorough
def test_mypy_knows_the_kinds_of_result_and_refuses_slips(outside):
    pytest.importorskip("mypy", reason="needs mypy")
    assert "Success" in outside("mypy", "--strict", "typed.py")


@pytest.mark.thorough
def test_the_stub_matches_the_module(outside):
    pytest.importorskip("mypy", reason="needs mypy")
    assert "Success" in outside("mypy.stubtest", "numba_gelu_sum")
