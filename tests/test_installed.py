"""The library as its users have it: from a wheel or git, and used outside the checkout."""

import os
import shutil
import subprocess
import sys

import pytest
from checkout import ROOT

import numba_gelu_sum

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
INSTALL = "pip", "install", "--no-index", "--no-deps", "--no-build-isolation", "-t"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    pytest.importorskip("setuptools", "77", reason="needs setuptools to build a wheel")
    copy = tmp_path_factory.mktemp("source")
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*"), dirs_exist_ok=True)
    return copy


def in_folder(folder):
    """Runs `python -m ...` there, where only its subfolder "site" can supply the library."""

    def run(*words):
        environment = {**os.environ, "PYTHONPATH": str(folder / "site")}
        command = [sys.executable, "-m", *words]
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
        return done.stdout

    return run


@pytest.fixture(scope="module")
def outside(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("outside")
    (folder / "typed.py").write_text(TYPED)
    run = in_folder(folder)
    run("pip", "wheel", "--no-index", "--no-deps", "--no-build-isolation", source)
    run(*INSTALL, "site", f"numba_gelu_sum-{numba_gelu_sum.__version__}-py3-none-any.whl")
    return run


def test_a_wheel_runs_the_main_job(outside):
    assert "right" in outside("numba_gelu_sum")


@pytest.mark.thorough
@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_a_git_url_runs_the_main_job(source, tmp_path):
    shutil.copy(ROOT / ".gitignore", source)
    git = ["git", "-c", "user.name=test", "-c", "user.email=", "-c", "commit.gpgsign=false"]
    for words in (["init"], ["add", "."], ["commit", "-m", "All"]):
        subprocess.run([*git, *words], cwd=source, check=True, capture_output=True)
    run = in_folder(tmp_path)
    run(*INSTALL, "site", f"git+{source.as_uri()}")
    assert "right" in run("numba_gelu_sum")


@pytest.mark.thorough
def test_mypy_knows_the_kinds_of_result_and_refuses_slips(outside):
    pytest.importorskip("mypy", reason="needs mypy")
    assert "Success" in outside("mypy", "--strict", "typed.py")


@pytest.mark.thorough
def test_the_stub_matches_the_module(outside):
    pytest.importorskip("mypy", reason="needs mypy")
    assert "Success" in outside("mypy.stubtest", "numba_gelu_sum")
