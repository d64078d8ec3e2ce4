import runpy
import sys
from pathlib import Path

import pytest

from benchmarks import timing

EXAMPLES = Path(__file__).parent.parent / "examples"


@pytest.mark.parametrize("name", ["neighbour_sum", "masked_mean", "conv_pool", "message_passing"])
def test_an_example_checks_itself_and_reports(device, name, monkeypatch, capsys):
    flags = ["--device", device, "--batch", "1"]
    if device == "cpu":  # Inductor would take a minute, and so would five rounds
        flags += ["--no-compile"]
        measure = timing.measure
        monkeypatch.setattr(timing, "measure", lambda calls, on, rounds: measure(calls, on, 1))
    monkeypatch.setattr(sys, "argv", [name, *flags])
    monkeypatch.syspath_prepend(EXAMPLES)
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert "match the plain model" in printed
    assert printed.count("peak memory") == (2 if device == "cpu" else 4)
