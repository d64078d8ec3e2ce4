"""A user can see that a call waits for the compiler, and why."""

import io
import logging
import re
import sys

import pytest
from checkout import ROOT

from _numba_gelu_sum.core import disk_cache


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def said_to(tmp_path, monkeypatch):
    """What a new process writes to this standard error stream as it builds two kernels."""
    monkeypatch.setenv("NUMBA_GELU_SUM_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("NUMBA_GELU_SUM_QUIET", raising=False)
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)

    def run(stream):
        with monkeypatch.context() as patch:
            patch.setattr(disk_cache, "_announced", False)
            patch.setattr(sys, "stderr", stream)
            assert [disk_cache.fetch(key, key.encode) for key in "ab"] == [b"a", b"b"]
        return stream

    return run


def test_a_terminal_gets_one_line_and_none_once_all_is_cached(said_to, tmp_path):
    (line,) = said_to(Terminal()).getvalue().splitlines()
    assert "compiling" in line and f"are cached in {tmp_path}" in line
    assert said_to(Terminal()).getvalue() == ""


def test_a_pipe_gets_nothing(said_to):
    assert said_to(io.StringIO()).getvalue() == ""


def test_it_can_be_silenced_and_that_costs_no_compile(said_to, monkeypatch):
    monkeypatch.setenv("NUMBA_GELU_SUM_QUIET", "1")
    assert said_to(Terminal()).getvalue() == ""
    monkeypatch.delenv("NUMBA_GELU_SUM_QUIET")
    assert disk_cache.fetch("a", lambda: b"rebuilt") == b"a"


def test_it_promises_no_cache_that_cannot_be_written(said_to, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("NUMBA_GELU_SUM_CACHE_DIR", str(tmp_path / "file" / "cache"))
    assert "cannot be cached" in said_to(Terminal()).getvalue()


def test_a_missing_stream_does_not_fail_the_call(said_to):
    assert said_to(None) is None


def test_each_compile_is_logged_once_with_its_seconds(said_to, caplog):
    with caplog.at_level(logging.INFO, "numba_gelu_sum"):
        said_to(io.StringIO()), said_to(io.StringIO())
    assert [record.name for record in caplog.records] == ["numba_gelu_sum"] * 2
    assert all(re.fullmatch(r"compiled .* in \d+\.\d\d s", line) for line in caplog.messages)


def test_a_notebook_gets_the_line(tmp_path, monkeypatch):
    nbclient = pytest.importorskip("nbclient", reason="needs Jupyter")
    v4 = pytest.importorskip("nbformat.v4", reason="needs Jupyter")
    monkeypatch.setenv("NUMBA_GELU_SUM_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("NUMBA_GELU_SUM_QUIET", raising=False)
    code = "from _numba_gelu_sum.core.disk_cache import fetch; fetch(1, bytes); fetch(2, bytes);"
    notebook = v4.new_notebook(cells=[v4.new_code_cell(code)])
    nbclient.execute(notebook, cwd=ROOT)
    (output,) = notebook.cells[0].outputs
    assert output.text.count("numba_gelu_sum: compiling") == 1
