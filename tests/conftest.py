import contextlib
import importlib
import os
import subprocess
import sys
import textwrap
from unittest import mock

import pytest
import torch
from checkout import ROOT, import_without

# Its thread for a GPU aborts a process that exits just after a backward pass: pytorch#38228.
LET_AUTOGRAD_FINISH = "\nimport time\ntime.sleep(0.1)\n"


def compile_for(capability):
    """PTX for an older GPU assembles for a newer one, which can so run the older one's paths."""
    from _numba_gelu_sum.cuda.runtime import compiler

    cubin, ptx, fetch = compiler.cubin, compiler.ptx, compiler.disk_cache.fetch
    older = {
        "ptx": lambda launch, _, plain: ptx(launch, capability, plain),
        "disk_cache": mock.Mock(fetch=lambda key, *rest: fetch((key, capability), *rest)),
    }
    compiler.cubin = mock.patch.multiple(compiler, **older)(cubin)


def pytest_addoption(parser):
    parser.addoption("--without-private-names", action="store_true", help="test the fallbacks")
    parser.addoption("--thorough", action="store_true", help="run slow variations on few cores too")
    parser.addoption("--capability", help="build the GPU's kernels for an older one, such as 7.5")


def pytest_configure(config):
    if config.getoption("--without-private-names"):
        import_without(lambda name: True)
    if capability := config.getoption("--capability"):
        compile_for(tuple(map(int, capability.split("."))))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    few_cores = (os.cpu_count() or 1) < 8
    if item.get_closest_marker("thorough") and few_cores and not item.config.getoption("thorough"):
        pytest.skip("too slow for so few cores; pass --thorough")
    torch.manual_seed(0)


def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames:
        gpus = (
            ["cuda", "tuned"] if metafunc.definition.get_closest_marker("tuned_too") else ["cuda"]
        )
        devices = ["cpu", *(pytest.param(name, marks=pytest.mark.gpu) for name in gpus)]
        metafunc.parametrize("device", devices, indirect=True)


@pytest.fixture
def fresh_compiler():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


@pytest.fixture
def device(request):
    from cases import tuned

    with tuned(general_elements=0) if request.param == "tuned" else contextlib.nullcontext():
        yield "cpu" if request.param == "cpu" else "cuda"


@pytest.fixture
def a(device):
    """From 8 up GELU is exactly x, so a dropped or doubled term cannot hide in a tolerance."""
    return torch.tensor([[8.0, 9, 10], [11, 12, 13]], device=device)


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def python(tmp_path):
    """Run a script in a new process, require it to succeed, and return what it printed."""

    def run(script, *flags, **environment):
        path = tmp_path / f"script{abs(hash(script))}.py"
        path.write_text(textwrap.dedent(script) + LET_AUTOGRAD_FINISH * torch.cuda.is_available())
        search = os.pathsep.join(
            [str(ROOT), str(ROOT / "tests" / "support"), os.environ.get("PYTHONPATH", "")]
        )
        done = subprocess.run(
            [sys.executable, *flags, path],
            env={**os.environ, "PYTHONPATH": search, **environment},
            capture_output=True,
            text=True,
            timeout=600,
        )
        assert done.returncode == 0, done.stderr[-4000:]
        return done.stdout.strip()

    return run


@pytest.fixture
def emulator():
    return importlib.import_module("emulator")
