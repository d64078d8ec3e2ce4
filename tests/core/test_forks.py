"""A forked child computes, whatever its parent was doing."""

import os

import pytest

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")

IN_A_CHILD = """
        import os, signal

        def in_a_child(work):
            if not (child := os.fork()):
                signal.alarm(120)
                print(work(), flush=True)
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0
"""


@pytest.mark.parametrize("parent_runs_it", [True, False])
def test_forked_workers(python, parent_runs_it):
    script = f"""
        import torch

        def job(threads):
            from numba_gelu_sum import gelu_sum
            torch.set_num_threads(threads)
            return set(gelu_sum(x).tolist())

        x = torch.full((512, 8192), 8.0).abs()  # PyTorch's own threads have started
        if {parent_runs_it}:
            job(2)
        workers = dict(num_workers=2, multiprocessing_context="fork", timeout=200)
        loader = torch.utils.data.DataLoader([1, 2, 4, 1], None, collate_fn=job, **workers)
        print(list(loader))
    """
    assert python(script) == str([{4096.0}] * 4)


def test_a_bare_fork_before_and_after_the_import(python):
    script = """
        import torch

        def work():
            from numba_gelu_sum import gelu_sum
            return gelu_sum(x)[0].item()

        torch.set_num_threads(3)
        x = torch.full((512, 8192), 8.0).abs()
        in_a_child(work)
        import numba_gelu_sum
        in_a_child(work)
        work()
        in_a_child(work)
    """
    assert python(IN_A_CHILD + script).split() == ["4096.0"] * 3


def test_each_sign_of_a_fork_is_right_on_its_own(python):
    script = """
        import multiprocessing, sys
        from _numba_gelu_sum.core import process

        def signs():
            by_linux = process._flagged_by_linux() or process._started_like_its_parent()
            return by_linux or sys.platform != "linux", process._forked_by_multiprocessing()

        if __name__ == "__main__":
            print(process.is_forked(), flush=True)
            in_a_child(signs)
            with multiprocessing.get_context("fork").Pool(1) as pool:
                print(pool.apply(signs)[1])
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(pool.apply(process.is_forked))
    """
    assert python(IN_A_CHILD + script).splitlines() == ["False", "(True, False)", "True", "False"]


def test_a_fork_while_another_thread_makes_the_first_call(python):
    script = """
        import sys, threading, time, torch
        from numba_gelu_sum import gelu_sum

        importing = threading.Event()

        def linger(event, arguments):
            if event == "import" and "llvmlite" in arguments[0] and not importing.is_set():
                importing.set()
                time.sleep(0.2)

        sys.addaudithook(linger)
        x = torch.full((2, 1), 8.0)
        threading.Thread(target=gelu_sum, args=[x]).start()
        assert importing.wait(120)
        in_a_child(lambda: gelu_sum(x).item())
    """
    assert python(IN_A_CHILD + script) == "16.0"


def test_no_first_call_imports_a_module_where_a_fork_could_strike(python):
    script = """
        import sys, numpy as np, torch
        from numba_gelu_sum import explain, gelu_mean, gelu_sum, load_kernel
        from _numba_gelu_sum.core import process

        def watch(event, arguments):
            if event == "import" and not process._lock._is_owned():
                exposed.append(arguments[0])

        exposed, x = [], torch.ones(512, 128, requires_grad=True)
        x.sum(0).backward(x[0])  # PyTorch imports more for its own first backward pass
        sys.addaudithook(watch)
        explain(x)
        gelu_mean(x, weight=x > 0).sum().backward()
        gelu_sum(np.ones((4, 3), "f4"), out=np.ones(3, "f4"))
        load_kernel()
        print(exposed)
    """
    assert python(script) == "[]"


def test_a_fork_in_the_middle_of_another_threads_build(python, tmp_path):
    script = """
        import threading, time
        from _numba_gelu_sum.core import disk_cache, process

        building = threading.Event()
        fetch = process.uninterrupted()(disk_cache.fetch)

        def build():
            building.set(), time.sleep(0.3)
            return b"parent's"

        threading.Thread(target=fetch, args=["key", build]).start()
        assert building.wait(120)
        in_a_child(lambda: (fetch("key", bytes) + fetch("other", lambda: b" own")).decode())
    """
    assert python(IN_A_CHILD + script, NUMBA_GELU_SUM_CACHE_DIR=str(tmp_path)) == "parent's own"


@pytest.mark.parametrize("parent_imports_it", [True, False])
def test_a_scatter_with_plain_indices(python, parent_imports_it):
    script = f"""
        import torch

        def work():
            from numba_gelu_sum import gelu_scatter_sum
            result = gelu_scatter_sum(x, index, 50_000, source=index)
            return torch.autograd.grad(result, x, x.detach())[0][0].item(), torch.get_num_threads()

        torch.set_num_threads(2)
        x, index = torch.full((50_000, 1), 8.0).abs().requires_grad_(), torch.randperm(50_000)
        if {parent_imports_it}:
            work()
        in_a_child(work)
    """
    # Where PyTorch sees a GPU, it refuses any backward pass in a child whose parent has run one.
    assert python(IN_A_CHILD + script, CUDA_VISIBLE_DEVICES="") == "(8.0, 2)"


def test_pytorch_keeps_its_threads_on_both_sides_of_a_fork(python):
    script = """
        import numpy as np, torch
        from numba_gelu_sum import GeluGRN, gelu_sum

        def work():
            dead = GeluGRN(512)(torch.zeros(128, 2, 512)).sum().item()
            return dead, torch.ones(1 << 20).abs().sum().item(), torch.get_num_threads()

        torch.set_num_threads(2)
        gelu_sum(np.ones((512, 8192), "f4"))
        in_a_child(work)
        print(work(), flush=True)
        in_a_child(lambda: (work(), in_a_child(work))[0])
    """
    assert python(IN_A_CHILD + script).splitlines() == ["(0.0, 1048576.0, 2)"] * 4
