import pytest

from benchmarks import examples, timing


@pytest.mark.parametrize("name", examples.NAMES)
def test_an_example_checks_itself_and_reports(device, name, monkeypatch):
    flags = ["--device", device, "--batch", "1"]
    if device == "cpu":  # Inductor would take a minute, and so would five rounds
        flags += ["--no-compile"]
        measure = timing.measure
        monkeypatch.setattr(timing, "measure", lambda calls, on, rounds: measure(calls, on, 1))
    printed = examples.printed_by(name, "bfloat16" if device == "cuda" else "float32", *flags)
    assert "match the plain model" in printed
    results = examples.figures(printed)
    assert len(results) == (2 if device == "cpu" else 4)
    assert all(step["ms"] > 0 and step["MiB"] > 0 for step in results.values())
