import subprocess
import sys

import pytest
from checkout import ROOT

from _numba_gelu_sum import demo
from numba_gelu_sum import explain, gelu_sum


def test_the_command_runs_the_small_job():
    command = [sys.executable, "-m", "numba_gelu_sum"]
    printed = subprocess.check_output(command, cwd=ROOT, text=True)
    assert all(word in printed for word in ("device:", "kernel:", "(4, 14, 40)", "right", "eager"))


def test_flags(device, capsys):
    flags = f"--shape 3,5,7 --dim 0 -1 --dtype bfloat16 --device {device}"
    assert demo.main(gelu_sum, explain, flags.split()) == 0
    assert "(3, 5, 7) bfloat16" in capsys.readouterr().out


def test_a_wrong_result_fails(capsys):
    assert demo.main(lambda x, dim: gelu_sum(x, dim) + 1e-3, explain, []) == 1
    assert "WRONG" in capsys.readouterr().out


@pytest.mark.parametrize("flags", ["--shape big", "--dim 7", "--dtype int8", "--device abacus"])
def test_bad_flags_give_a_message(flags, capsys):
    with pytest.raises(SystemExit, match="2"):
        demo.main(gelu_sum, explain, flags.split())
    assert "error:" in capsys.readouterr().err


@pytest.mark.parametrize("driver", [None, "12.4"])
def test_a_gpu_that_goes_unused_is_named_with_the_cure(driver, monkeypatch, capsys):
    monkeypatch.setattr(demo.torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(demo, "_driver_with_a_gpu", lambda: driver)
    assert demo.main(gelu_sum, explain, []) == 0
    printed = capsys.readouterr().out
    assert all((words in printed) == bool(driver) for words in ("UNUSED", "12.4", "[cu12]"))


@pytest.mark.gpu
def test_the_drivers_cuda_is_found():
    assert float(demo._driver_with_a_gpu()) >= 12
