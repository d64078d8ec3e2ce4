"""The CPU's `Backend`, which runs kernels on the calling thread or on PyTorch's threads.

A launch is one native call, and every thread has finished when it returns. So an exception, as from
Ctrl-C, can never leave a thread writing to memory that has been freed.
"""

import ctypes
import functools
import mmap
import struct
from collections.abc import Callable, Sequence
from operator import add, itemgetter
from typing import Any

from ..core import symbolic
from ..core.jobs import OUT, Job, Reduction, Segmented, position
from ..core.layout import Role
from ..core.process import is_forked, libc
from ..core.program import Command, Sources
from . import compiler, elementwise, reduce, segments
from .launches import MAX_OPERANDS, Launch

_HUGE_PAGE = 2 << 20
# With no declared argument types, ctypes converts nothing.
_kernel_at = functools.cache(ctypes.CFUNCTYPE(None))
_word: Any = ctypes.c_int64.from_param  # Makes a 64-bit argument for such a function.
_picker = functools.cache(itemgetter)  # It picks a launch's addresses faster than a loop would.
_ZERO, _ONE = _word(0), _word(1)


class Cpu:
    """parallel_for(begin, end, grain, kernel, call) is a C function that shares out the tasks."""

    def __init__(self, parallel_for: Callable[..., int] | None) -> None:
        self._parallel_for = parallel_for

    def plan(self, job: Job) -> tuple[Launch, ...]:
        return plan_job(job)

    def fuses(self, job: Reduction | Segmented) -> bool:
        return job.kind == "segmented" and job.sums > 0 and job.terms.summed == job.terms.stored

    def load(self, launch: Launch, sources: Sources) -> Command:
        arrays, offsets = zip(*sources, strict=True)
        filled = max(OUT, position(launch.operands, Role.STORED))
        return (
            _kernel_at(compiler.load(launch.kernel)),
            *(_picker(*arrays), offsets if any(offsets) else (), _address_packer(len(arrays))),
            launch.packed([compiler.load(loop) for loop in launch.loops]),
            *(symbolic.call(_word, launch.tasks), launch.shared, filled, launch.dense_out_bytes),
        )

    def run(self, commands: Sequence[Command], stream: int, addresses: Sequence[int]) -> None:
        for kernel, pick, offsets, pack, arguments, tasks, shared, filled, new_bytes in commands:
            starts = [*map(add, pick(addresses), offsets)] if offsets else pick(addresses)
            call = pack(*starts) + arguments
            if new_bytes >= _HUGE_PAGE * 2:
                _ask_for_huge_pages(starts[filled], new_bytes)
            # After a fork, OpenMP may wait for ever for the parent's threads.
            if not shared or self._parallel_for is None or is_forked():
                kernel(_ZERO, tasks, call)
            elif self._parallel_for(_ZERO, tasks, _ONE, kernel, call):
                raise RuntimeError("PyTorch's threads could not run the kernel")

    def start_check(
        self, commands: Sequence[Command], checkers: int, stream: int, addresses: Sequence[int]
    ) -> Callable[[], bool]:
        """All tasks share one status word, and write to it only if they find a fault."""
        status = ctypes.c_int32()
        self.run(commands, stream, [ctypes.addressof(status), *addresses])
        return status.value.__bool__

    def read(self, address: int, length: int) -> bytes:
        return bytes((ctypes.c_char * length).from_address(address))


def plan_job(job: Job) -> tuple[Launch, ...]:
    if job.kind == "elementwise":
        return (elementwise.plan(job),)
    return segments.plan(job) if job.kind == "segmented" else reduce.plan(job)


@functools.cache
def _address_packer(operands: int) -> Callable[..., bytes]:
    return struct.Struct(f"{operands}Q{8 * (MAX_OPERANDS - operands)}x").pack


def _ask_for_huge_pages(address: int, length: int) -> None:
    """Only a hint. Faulting in a fresh array 4 KiB at a time takes longer than computing it."""
    if hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -address % _HUGE_PAGE
        size = (length - skipped) // _HUGE_PAGE * _HUGE_PAGE
        libc().madvise(_word(address + skipped), _word(size), mmap.MADV_HUGEPAGE)
