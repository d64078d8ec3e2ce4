"""The examples, the notebook and the published figures."""

import doctest
import re
import shlex
import shutil
import subprocess
import sys

import pytest
import torch
from checkout import ROOT

import numba_gelu_sum
from benchmarks import report

PAGES = {
    page.relative_to(ROOT).as_posix(): page.read_text("utf-8")
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}
FENCE = re.compile(r"```(\w*)\n(.*?)```", re.DOTALL)


def test_docstrings():
    outcome = doctest.testmod(numba_gelu_sum)
    assert outcome.attempted and not outcome.failed


def blocks(language):
    found = [(page, *block) for page, text in PAGES.items() for block in FENCE.findall(text)]
    assert {kind for _, kind, _ in found} == {"python", "sh"}  # any other would not be run
    return [(page, code) for page, kind, code in found if kind == language]


@pytest.mark.parametrize(("page", "code"), blocks("python"), ids=lambda text: text[:30])
def test_python_blocks(page, code, caplog):
    """Each may use the names of its page's first."""
    for package in re.findall(r"^from (torch_geometric|transformers)", code, re.MULTILINE):
        pytest.importorskip(package, reason=f"needs {package}")
    first, names = next(one for where, one in blocks("python") if where == page), {}
    with caplog.at_level("WARNING", "numba_gelu_sum"):  # puts back the level that one block sets
        exec(first, names)
        exec(code, names)
    assert all(one.isfinite().all() for one in names.values() if type(one) is torch.Tensor)


@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
@pytest.mark.parametrize("line", [line for _, code in blocks("sh") for line in code.splitlines()])
def test_shell_blocks(line, tmp_path):
    """With this Python in place of a new environment, and the long ones cut short."""
    command, python = shlex.split(line, comments=True), tmp_path / "python"
    python.write_text(f'#!/bin/sh\nexec "{sys.executable}" "$@"\n')
    python.chmod(0o700)
    quick_bench = f"--groups small --no-compile --threads 1 --output {tmp_path}/out"
    needed, arguments, printed = {
        "run": ("numba", "", "right"),
        "test": ("xdist", "-n0 tests/test_docs.py::test_docstrings", "1 passed"),
        "bench": ("tqdm", quick_bench, "eager"),
    }[command[1]]
    pytest.importorskip(needed, reason=f"needs {needed}")
    command += [f"BIN={tmp_path}", "READY=", "DEV_READY=", f"ARGS={arguments}"]
    assert printed in subprocess.check_output(command, cwd=ROOT, text=True)


@pytest.mark.parametrize("page", PAGES)
def test_links(page):
    for name, anchor in re.findall(r"\]\(([^)#: ]*)(?:#([^)]*))?\)", PAGES[page]):
        target = (ROOT / page).parent / name if name else ROOT / page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w ]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_manual_is_short_and_names_everything():
    assert sum(len(text.split()) for text in PAGES.values()) <= 8300
    assert all(name in PAGES["docs/api.md"] for name in numba_gelu_sum.__all__)


@pytest.mark.parametrize("page", report.PAGES)
def test_figures_are_those_of_the_stored_runs(page):
    assert report.rendered(page) == (ROOT / page).read_text("utf-8")


def test_the_notebook_runs_without_a_gpu(monkeypatch):
    nbclient = pytest.importorskip("nbclient", reason="needs Jupyter")
    nbformat = pytest.importorskip("nbformat", reason="needs Jupyter")
    path = ROOT / "notebooks" / "walkthrough.ipynb"
    assert path.stat().st_size < 1_000_000
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    notebook = nbformat.read(path, 4)
    nbclient.execute(notebook, cwd=path.parent, timeout=900)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("Simulator" in output.get("text", "") for output in outputs)
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 3
