"""Runs a CPU kernel on the calling thread and, for large inputs, on helpers from one pool.

The pool is Python's, not OpenMP's: it survives a fork, and any number of callers may share it.
"""

import contextlib
import ctypes
import os
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from ..program import Launcher
from . import compiler
from .plan import Launch

_BATCHES_PER_THREAD = 2  # waking a helper for less costs more than it saves
_pool: ThreadPoolExecutor


def _new_pool() -> None:
    global _pool
    _pool = ThreadPoolExecutor(os.cpu_count() or 1, "numba_gelu_sum")


_new_pool()  # threads start on demand
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_new_pool)


def launcher(launch: Launch) -> Launcher:
    kernel = compiler.load(launch.variant)
    arguments = launch.arguments.ctypes.data_as(ctypes.c_void_p)  # keeps the array alive
    most_threads = launch.batches // _BATCHES_PER_THREAD
    x_offset, out_offset = launch.x_offset, launch.out_offset

    def run(x: int, out: int, stream: int, incoming: int = 0) -> None:
        counter = ctypes.c_int64()
        call = (x + x_offset, out + out_offset, incoming, arguments, ctypes.byref(counter))
        if most_threads < 2:
            kernel(*call)
            return
        helpers: list[Future[None]] = []
        try:
            # With no thread to be had (at exit, or at a limit) the caller does all the work.
            with contextlib.suppress(RuntimeError):
                for _ in range(min(torch.get_num_threads(), most_threads) - 1):
                    helpers.append(_pool.submit(kernel, *call))
        finally:
            # Even on Ctrl-C, no helper may outlive the arrays.
            try:
                kernel(*call)
            finally:
                for helper in helpers:
                    if not helper.cancel():
                        helper.result()

    return run
