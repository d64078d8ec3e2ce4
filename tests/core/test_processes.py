"""Imports, threads and long runs. Most need a new process."""

import os
import sys

import pytest
import torch

from numba_gelu_sum import gelu_sum


def test_import_and_a_cpu_call_leave_the_process_alone(python, tmp_path):
    script = """
        import os, sys, torch
        torch.set_num_threads(3)
        from numba_gelu_sum import gelu_sum

        assert "numba" not in sys.modules
        assert not os.path.exists(os.environ["NUMBA_GELU_SUM_CACHE_DIR"])
        gelu_sum(torch.ones(64, 65536))
        print(torch.cuda.is_initialized(), "numba.cuda" in sys.modules, torch.get_num_threads())
    """
    assert python(script, NUMBA_GELU_SUM_CACHE_DIR=str(tmp_path / "cache")) == "False False 3"


def test_no_warning_and_no_changed_setting(python, device, tmp_path):
    script = f"""
        import numba, numpy, torch

        def settings():
            config = {{k: v for k, v in vars(numba.config).items() if k.isupper()}}
            return config, "row_stack" in vars(numpy), numpy.geterr()

        before = settings()
        from numba_gelu_sum import gelu_sum
        a = torch.tensor([[8.0, 9, 10], [11, 12, 13]], device="{device}")
        print(gelu_sum(a).tolist(), gelu_sum(a.half()).tolist()[0])
        after = settings()
        assert after[1:] == before[1:]
        # Importing numba.cuda makes settings of its own.
        assert all(after[0][k] == v for k, v in before[0].items() if "CUDA_DEFAULT" not in k)
    """
    printed = python(script, "-W", "error", NUMBA_GELU_SUM_CACHE_DIR=str(tmp_path))
    assert printed == "[19.0, 21.0, 23.0] 19.0"


def test_planning_for_either_device_needs_no_numba(python):
    """A process whose kernels are all cached would otherwise wait for that import."""
    pytest.importorskip("cuda.bindings", reason="needs numba-cuda")
    script = """
        import sys, numba_gelu_sum
        import _numba_gelu_sum.cpu.backend, _numba_gelu_sum.cuda.runtime.backend
        print("numba" in sys.modules)
    """
    assert python(script) == "False"


def test_without_numba_cuda_the_cpu_works_and_the_gpu_says_what_to_install(python, tmp_path):
    script = """
        import sys, types, pytest, torch
        from unittest.mock import patch
        sys.modules["numba_cuda"] = sys.modules["numba.cuda"] = sys.modules["cuda.bindings"] = None
        from numba_gelu_sum import gelu_sum

        interface = {"version": 3, "shape": (0, 3), "typestr": "<f4", "data": (0, False)}
        with pytest.raises(ImportError, match="Python 3.15"), patch("sys.version_info", (3, 15)):
            gelu_sum(types.SimpleNamespace(__cuda_array_interface__=interface))
        with patch("sys.version_info", (3, 14)), pytest.raises(ImportError, match="pip install"):
            gelu_sum(types.SimpleNamespace(__cuda_array_interface__=interface))
        print(gelu_sum(torch.full((2, 1), 8.0)).item())
    """
    assert python(script, NUMBA_GELU_SUM_CACHE_DIR=str(tmp_path)) == "16.0"


def test_eight_threads_at_once_from_the_first_call(python, device, tmp_path):
    script = f"""
        import contextlib, sys, threading, torch
        from concurrent.futures import ThreadPoolExecutor
        from numba_gelu_sum import gelu_sum

        sys.setswitchinterval(1e-5)
        barrier = threading.Barrier(8)

        def work(value):
            on_gpu = "{device}" == "cuda"
            with torch.cuda.stream(torch.cuda.Stream()) if on_gpu else contextlib.nullcontext():
                xs = [torch.full((rows, 8), value, device="{device}") for rows in (4, 50_000)]
                barrier.wait()
                results = [(len(x), gelu_sum(x)) for _ in range(200) for x in xs]
                return all((result == rows * value).all() for rows, result in results)

        with ThreadPoolExecutor(8) as pool:
            print(all(pool.map(work, map(float, range(8, 16)))))
    """
    assert python(script, NUMBA_GELU_SUM_CACHE_DIR=str(tmp_path)) == "True"


@pytest.mark.parametrize("first_call", [False, True])
def test_a_thread_that_outlives_the_main_one(python, device, first_call):
    script = f"""
        import threading, numpy as np
        from numba_gelu_sum import gelu_sum, load_kernel

        x = np.full((512, 8192), 8, "f4")
        if "{device}" == "cuda":
            load_kernel()
            from numba import cuda
            x = cuda.to_device(x)
        if not {first_call}:
            gelu_sum(x)

        def work():
            threading.main_thread().join()
            print(gelu_sum(x)[0])

        threading.Thread(target=work).start()
    """
    assert python(script) == "4096.0"


def test_a_call_at_exit(python):
    script = """
        import atexit, torch
        from numba_gelu_sum import gelu_sum

        x = torch.full((512, 8192), 8.0)
        gelu_sum(x)
        atexit.register(lambda: print(gelu_sum(x)[0].item()))
    """
    assert python(script) == "4096.0"


@pytest.mark.skipif(sys.platform != "linux", reason="reads the resident size from /proc")
def test_memory_stays_bounded_over_many_calls_and_shapes(device):
    def resident():
        with open("/proc/self/statm") as statm:
            return int(statm.read().split()[1]) * os.sysconf("SC_PAGESIZE")

    def run(widths, repeats):
        for width in widths:
            x = storage[: 2 * width].view(2, width)
            for _ in range(repeats):
                result = gelu_sum(x)
        assert (result == 16).all()
        return resident(), torch.cuda.memory_allocated() if device == "cuda" else 0

    storage = torch.full((20_000,), 8.0, device=device)
    before, after = run(range(1, 2500), 1), run(range(2500, 7500), 20)
    assert after[0] - before[0] < 16 << 20 and after[1] <= before[1] + (1 << 20)
