"""The CUDA back end, which launches a compiled kernel straight through the driver.

Numba's own launch inspects and packs every argument on every call, which takes longer than all
of eager PyTorch. Here they are packed once, and a call adds only the addresses and the stream.
"""

import ctypes
import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any

from ...core import process, symbolic
from ...core.jobs import Job, Reduction, Segmented
from ...core.program import INVALID, MAX_CHECKERS, PENDING, Command, Sources
from ..launches import Launch, Variant, parameters_of
from ..planner import fuses, plan
from ..tuning import Tuning
from . import compiler, driver

# A message to the driver is a CUlaunchConfig (grid, block, shared bytes, stream and no
# attributes), the length of the kernel's parameters, and then those.
_HEADER = "IIIIIIIQQQQ"
_HEADER_BYTES, _STREAM_SLOT = struct.calcsize(_HEADER), 4
_MAX_PARAMETER_BYTES, _MAX_BLOCKS = 4096, (1 << 31) - 1  # the driver's limits
_BUFFER_POINTER, _BUFFER_SIZE, _END = 1, 2, 0  # the driver's CU_LAUNCH_PARAM_ keys
_ALL_PENDING = bytes([PENDING] * MAX_CHECKERS)
_QUICK_POLLS = 200  # These take some 20 microseconds, by when an idle GPU has set the statuses.
_idle_buffers: list[tuple[Any, ...]] = []  # Each call takes one, so threads never share a buffer.


class Gpu:
    """The `Backend` of one device."""

    def __init__(self, index: int, plain_kernel: compiler.PlainKernel) -> None:
        self.device = driver.Device(index)
        self.tuning = Tuning(self.device.multiprocessors)
        self._plain_kernel = plain_kernel
        self._kernels: dict[Variant, tuple[Any, Any, Any]] = {}
        self._idle_statuses: list[Any] = []
        # With no declared argument types, ctypes passes ready-made objects without converting.
        self._launch_kernel: Any = ctypes.CFUNCTYPE(ctypes.c_int)(driver.launch_address())

    def plan(self, job: Job) -> tuple[Launch, ...]:
        return plan(job, self.tuning)

    def fuses(self, job: Reduction | Segmented) -> bool:
        return fuses(job, self.tuning)

    def load(self, launch: Launch, sources: Sources) -> Command:
        if launch.grid[0] > _MAX_BLOCKS:
            raise ValueError(f"x is too large: it needs {launch.grid[0]:,} blocks, over 2**31 - 1")
        function, layout, slots = self._kernels.get(launch.variant) or self._compile(launch)
        length, operands = struct.calcsize(layout.codes), launch.operands
        header = *launch.grid, 1, *launch.block, 1, launch.shared_bytes, 0, 0, 0, length
        message = symbolic.pack(_HEADER + layout.codes, (*header, *layout.values(launch)))
        slots = tuple([(slots[operands[k].role], *source) for k, source in enumerate(sources)])
        return function, slice(_HEADER_BYTES + length), message, slots

    def run(self, commands: Sequence[Command], stream: int, addresses: Sequence[int]) -> None:
        """Launch each command. This device must be current, unless the thread has no context."""
        try:
            buffer = _idle_buffers.pop()
        except IndexError:
            buffer = _new_buffer()
        as_bytes, as_words, config, extra = buffer
        for function, span, message, slots in commands:
            as_bytes[span] = message
            as_words[_STREAM_SLOT] = stream
            for slot, array, offset in slots:
                as_words[slot] = addresses[array] + offset
            if self._launch_kernel(config, function, None, extra):
                self.device.adopt()  # A new thread, such as autograd's, starts with no context.
                with self.device:
                    driver.checked((self._launch_kernel(config, function, None, extra),))
        _idle_buffers.append(buffer)  # The driver has copied the message.

    def start_check(
        self, commands: Sequence[Command], checkers: int, stream: int, addresses: Sequence[int]
    ) -> Callable[[], bool]:
        if stream:  # The default stream cannot be captured.
            with self.device:
                if driver.is_capturing(stream):
                    raise RuntimeError(
                        "offsets and indices cannot be checked while a CUDA graph is captured: "
                        "for offsets pass check=False, and for indices call group() beforehand"
                    )
        try:
            statuses = self._idle_statuses.pop()
        except IndexError:
            with self.device:
                statuses = driver.mapped_bytes(MAX_CHECKERS)
        statuses.raw = _ALL_PENDING
        self.run(commands, stream, [ctypes.addressof(statuses), *addresses])
        return functools.partial(self._found_fault, statuses, checkers, stream)

    def _found_fault(self, statuses: Any, checkers: int, stream: int) -> bool:
        """Poll the statuses, which is cheaper than an event and needs no extra launch."""
        is_idle, polls = False, 0
        while PENDING in (seen := statuses[:checkers]):
            assert not is_idle, "every checker reports its status"
            if (polls := polls + 1) > _QUICK_POLLS:
                with self.device:  # A query reveals a crash, and lets other threads run.
                    is_idle = driver.is_idle(stream)
        # An interrupted wait must not recycle the statuses, since a kernel may yet write them.
        self._idle_statuses.append(statuses)
        if INVALID in seen:
            with self.device:  # The caller will raise, and free what the kernels are writing.
                driver.await_stream(stream)
        return INVALID in seen

    def read(self, address: int, length: int) -> bytes:
        with self.device:
            return driver.read(address, length)

    def _compile(self, launch: Launch) -> tuple[Any, Any, Any]:
        """The kernel's handle, its parameters' layout, and where each address goes in those."""
        variant, device = launch.variant, self.device
        with process.uninterrupted():
            if variant not in self._kernels:
                code = compiler.cubin(launch, device.capability, self._plain_kernel)
                layout = parameters_of(launch)
                pairs = zip(variant.accesses, layout.address_slots, strict=True)
                slots = {access.role: _HEADER_BYTES // 8 + slot for access, slot in pairs}
                self._kernels[variant] = _argument(device.load(*code)), layout, slots
        return self._kernels[variant]


def _new_buffer() -> tuple[Any, ...]:
    """Room for a message, as bytes and as words, and the two pointers that the driver wants."""
    memory = ctypes.create_string_buffer(_HEADER_BYTES + _MAX_PARAMETER_BYTES)
    parameters = ctypes.addressof(memory) + _HEADER_BYTES
    extra = (ctypes.c_void_p * 5)(_BUFFER_POINTER, parameters, _BUFFER_SIZE, parameters - 8, _END)
    as_bytes = memoryview(memory).cast("B")
    return as_bytes, as_bytes.cast("Q"), ctypes.byref(memory), ctypes.byref(extra)


def _argument(address: int) -> Any:
    """A pointer that ctypes can pass without converting it on each call."""
    return ctypes.c_void_p.from_param(address)
