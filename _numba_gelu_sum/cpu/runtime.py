"""The CPU back end, which runs a kernel on the calling thread and on helpers from one pool.

The pool is Python's, not OpenMP's: it survives a fork, and any number of callers may share it.
"""

import contextlib
import ctypes
import mmap
import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from ..core.jobs import OUT, Job, Reduction
from ..core.program import Launcher
from . import compiler
from .plan import Launch, plan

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


class Cpu:
    """The `Backend`. `thread_count` is asked at each call."""

    def __init__(self, thread_count: Callable[[], int]) -> None:
        self._thread_count = thread_count

    def plan(self, job: Job) -> tuple[Launch, ...]:
        return plan(job)

    def fuses(self, job: Reduction) -> bool:
        return False

    def load(self, launch: Launch) -> Launcher:
        kernel, arguments = compiler.load(launch.variant), launch.packed()
        most_threads, dense_out_bytes = (
            launch.batches // _BATCHES_PER_THREAD,
            launch.dense_out_bytes,
        )
        new_call = ctypes.c_int64 * (len(launch.operands) + 1)

        def run(stream: int, addresses: Sequence[int]) -> None:
            call = new_call(*addresses)
            if most_threads < 2:
                kernel(call, arguments)
                return
            if dense_out_bytes >= _HUGE_PAGE * 2:
                _ask_for_huge_pages(addresses[OUT], dense_out_bytes)
            _share(lambda: kernel(call, arguments), min(self._thread_count(), most_threads))

        return run
