import re
import runpy
import sys

import pytest
from cases import thorough

from benchmarks import examples, timing


@pytest.mark.parametrize("name", [examples.NAMES[0], *map(thorough, examples.NAMES[1:])])
def test_an_example_checks_itself_and_reports(device, name, monkeypatch, capsys):
    flags = ["--device", device, "--batch", "1"]
    if device == "cpu":  # Inductor would take a minute, and so would five rounds
        flags += ["--no-compile"]
        measure = timing.measure
        monkeypatch.setattr(timing, "measure", lambda calls, on, rounds: measure(calls, on, 1))
    results = examples.run(name, "bfloat16" if device == "cuda" else "float32", *flags)["results"]
    printed = capsys.readouterr().out
    assert "match the plain model" in printed and printed.count("peak memory") == len(results)
    assert len(results) == (2 if device == "cpu" else 4)
    assert all(step["ms"] > 0 and step["MiB"] > 0 for step in results.values())


def test_the_mini_batch_example_trains_as_the_plain_model_does(device, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["", "--device", device, "--batch", "16", "--steps", "8"])
    runpy.run_path(str(examples.FOLDER / "message_passing.py"), run_name="__main__")
    first, last = re.search(
        r"plain model's: ([\d.]+) to ([\d.]+)\.", capsys.readouterr().out
    ).groups()
    assert float(last) < float(first)


@pytest.mark.thorough
def test_convnext_v2_checks_itself_and_reports(device, python):
    pytest.importorskip("transformers", reason="needs transformers")
    script = f"""
        import runpy, sys
        from benchmarks import timing
        timing.measure = lambda calls, *args, **options: dict.fromkeys(calls, dict(wall=1e3))
        sys.argv[1:] = ["--device", "{device}", "--batch", "2"]
        runpy.run_path({str(examples.FOLDER / "convnext_v2.py")!r}, run_name="__main__")
    """
    printed = python(script)
    assert "Fused 18 blocks" in printed and "match the plain model" in printed
