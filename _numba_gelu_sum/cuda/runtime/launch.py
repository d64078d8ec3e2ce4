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
from ...core.program import INVALID, MOST_CHECKERS, PENDING, Command, Sources
from ..launches import Launch, Variant
from ..planner import fuses, plan
from ..tuning import Tuning
from . import compiler, driver
from .parameters import Parameters

# A message to the driver is a CUlaunchConfig (grid, block, shared bytes, stream and no
# attributes), the length of the kernel's parameters, and then those.
_HEADER = "IIIIIIIQQQQ"
_HEADER_BYTES, _STREAM_SLOT = struct.calcsize(_HEADER), 4
_MOST_PARAMETER_BYTES, _MOST_BLOCKS = 4096, (1 << 31) - 1  # the driver's limits
_BUFFER_POINTER, _BUFFER_SIZE, _END = 1, 2, 0  # its CU_LAUNCH_PARAM_ keys
_ALL_PENDING = bytes([PENDING] * MOST_CHECKERS)
_QUICK_LOOKS = 200  # at the verdicts, in some 20 microseconds, by when an idle GPU has answered
_idle_buffers: list[tuple[Any, ...]] = []  # a call takes one, so threads never share it


class Gpu:
    """The `Backend` of one device."""

    def __init__(self, index: int, plain_kernel: compiler.PlainKernel) -> None:
        self.device = driver.Device(index)
        self.tuning = Tuning(self.device.multiprocessors)
        self._plain_kernel = plain_kernel
        self._kernels: dict[Variant, tuple[Any, Any, Any]] = {}
        self._idle_verdicts: list[Any] = []
        # With no declared argument types, ctypes passes ready-made objects without converting.
        self._launch_kernel: Any = ctypes.CFUNCTYPE(ctypes.c_int)(driver.launch_address())

    def plan(self, job: Job) -> tuple[Launch, ...]:
        return plan(job, self.tuning)

    def fuses(self, job: Reduction | Segmented) -> bool:
        return fuses(job, self.tuning)

    def load(self, launch: Launch, sources: Sources) -> Command:
        if launch.grid[0] > _MOST_BLOCKS:
            raise ValueError(f"x is too large: it needs {launch.grid[0]:,} blocks, over 2**31 - 1")
        function, layout, slots = self._kernels.get(launch.variant) or self._compile(launch)
        length, operands = struct.calcsize(layout.codes), launch.operands
        header = *launch.grid, 1, *launch.block, 1, launch.shared_bytes, 0, 0, 0, length
        message = symbolic.pack(_HEADER + layout.codes, (*header, *layout.values(launch)))
        slots = tuple([(slots[operands[k].role], *source) for k, source in enumerate(sources)])
        return function, slice(_HEADER_BYTES + length), message, slots

    def run(self, commands: Sequence[Command], stream: int, addresses: Sequence[int]) -> None:
        """The device must be the current one, unless the thread has no context yet."""
        try:
            buffer = _idle_buffers.pop()
        except IndexError:
            buffer = _new_buffer()
        octets, words, config, extra = buffer
        for function, span, message, slots in commands:
            octets[span] = message
            words[_STREAM_SLOT] = stream
            for slot, array, offset in slots:
                words[slot] = addresses[array] + offset
            if self._launch_kernel(config, function, None, extra):
                self.device.adopt()  # a new thread, autograd's too, starts with no context
                with self.device:
                    driver.checked((self._launch_kernel(config, function, None, extra),))
        _idle_buffers.append(buffer)  # the driver has copied it

    def start_check(
        self, commands: Sequence[Command], checkers: int, stream: int, addresses: Sequence[int]
    ) -> Callable[[], bool]:
        if stream:  # the default one cannot be captured
            with self.device:
                if driver.is_capturing(stream):
                    raise RuntimeError(
                        "offsets and indices cannot be checked while a CUDA graph is captured: "
                        "for offsets pass check=False, and for indices call group() beforehand"
                    )
        try:
            verdicts = self._idle_verdicts.pop()
        except IndexError:
            with self.device:
                verdicts = driver.mapped_bytes(MOST_CHECKERS)
        verdicts.raw = _ALL_PENDING
        self.run(commands, stream, [ctypes.addressof(verdicts), *addresses])
        return functools.partial(self._found_fault, verdicts, checkers, stream)

    def _found_fault(self, verdicts: Any, checkers: int, stream: int) -> bool:
        """Watching the verdicts costs less than an event, and needs no separate launch."""
        is_idle, looks = False, 0
        while PENDING in (found := verdicts[:checkers]):
            assert not is_idle, "every checker gives a verdict"
            if (looks := looks + 1) > _QUICK_LOOKS:
                with self.device:  # asking reveals a crash, and lets other threads run
                    is_idle = driver.is_idle(stream)
        self._idle_verdicts.append(verdicts)  # not if interrupted, since a kernel may yet write
        if INVALID in found:
            with self.device:  # the caller will raise, and free what the kernels are writing
                driver.await_stream(stream)
        return INVALID in found

    def read(self, address: int, length: int) -> bytes:
        with self.device:
            return driver.read(address, length)

    def _compile(self, launch: Launch) -> tuple[Any, Any, Any]:
        """The kernel's handle, its parameters' layout, and where each address goes in those."""
        variant, device = launch.variant, self.device
        with process.undisturbed():
            if variant not in self._kernels:
                code = compiler.cubin(launch, device.capability, self._plain_kernel)
                layout = parameters_of(launch)
                pairs = zip(variant.accesses, layout.address_slots, strict=True)
                slots = {access.role: _HEADER_BYTES // 8 + slot for access, slot in pairs}
                self._kernels[variant] = _argument(device.load(*code)), layout, slots
        return self._kernels[variant]


def parameters_of(launch: Launch) -> Parameters | compiler.PlainParameters:
    return compiler.PlainParameters() if launch.variant.family == "plain" else Parameters(launch)


def _new_buffer() -> tuple[Any, ...]:
    """Room for a message, as bytes and as words, and the two pointers that the driver wants."""
    memory = ctypes.create_string_buffer(_HEADER_BYTES + _MOST_PARAMETER_BYTES)
    parameters = ctypes.addressof(memory) + _HEADER_BYTES
    extra = (ctypes.c_void_p * 5)(_BUFFER_POINTER, parameters, _BUFFER_SIZE, parameters - 8, _END)
    octets = memoryview(memory).cast("B")
    return octets, octets.cast("Q"), ctypes.byref(memory), ctypes.byref(extra)


def _argument(address: int) -> Any:
    return ctypes.c_void_p.from_param(address)
