"""Runs a CPU kernel on the calling thread and, for large inputs, on helpers from one pool.

The pool is Python's, not OpenMP's: it survives a fork, and any number of callers may share it.
"""

import contextlib
import ctypes
import mmap
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from ..frontend.backends import Launcher
from . import compiler
from .plan import Launch

_BATCHES_PER_THREAD = 2  # waking a helper for less costs more than it saves
_HUGE_PAGE = 2 << 20
_pool: ThreadPoolExecutor


def _new_pool() -> None:
    global _pool
    _pool = ThreadPoolExecutor(os.cpu_count() or 1, "numba_gelu_sum")


_new_pool()  # threads start on demand
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_new_pool)


def _share(work: Callable[[], None], threads: int) -> None:
    """Run `work` here and on helpers. Whatever happens, no helper runs after the return."""

    def assist(ticket: Future[None]) -> None:
        if ticket.set_running_or_notify_cancel():
            try:
                work()
            finally:
                ticket.set_result(None)

    tickets: list[Future[None]] = [Future() for _ in range(threads - 1)]
    try:
        # With no thread to be had (at exit, or at a limit) the caller does all the work.
        with contextlib.suppress(RuntimeError):
            for ticket in tickets:
                _pool.submit(assist, ticket)
        work()
    finally:
        for ticket in [ticket for ticket in tickets if not ticket.cancel()]:
            ticket.result()


def _ask_for_huge_pages(address: int, length: int) -> None:
    """Faulting in a fresh gradient 4 KiB at a time takes longer than computing it."""
    if hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -address % _HUGE_PAGE
        start, size = (
            ctypes.c_void_p(address + skipped),
            (length - skipped) // _HUGE_PAGE * _HUGE_PAGE,
        )
        ctypes.CDLL(None).madvise(start, ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)  # only a hint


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
        if launch.dense_out_bytes >= _HUGE_PAGE * 2:
            _ask_for_huge_pages(out, launch.dense_out_bytes)
        _share(lambda: kernel(*call), min(torch.get_num_threads(), most_threads))

    return run
