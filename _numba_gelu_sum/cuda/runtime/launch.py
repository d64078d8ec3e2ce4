"""Launches a compiled kernel straight through the driver.

Numba's own launch inspects and packs every argument on every call, which takes longer than all
of eager PyTorch. Here they are packed once, and a call writes only the pointers and the stream.
"""

import ctypes
import functools
import struct
import threading
from collections.abc import Iterator
from typing import Any

from ...core import disk_cache
from ...frontend.backends import Launcher
from ..plan import Launch, Variant
from . import compiler, driver

_BUFFER_POINTER, _BUFFER_SIZE, _END = 1, 2, 0  # the driver's CU_LAUNCH_PARAM_ keys
_CONFIG = struct.Struct("7IQQQ")  # CUlaunchConfig: grid, block, shared bytes, stream, attributes
_STREAM_SLOT = 4
_functions: dict[tuple[Variant, int], int] = {}


def launcher(launch: Launch, device: driver.Device) -> Launcher:
    """Runs on `device`, which must be the current one unless the thread has no context yet."""
    function = ctypes.c_void_p(_function(launch, device))
    launch_kernel = _launch_kernel()
    config = _words(_CONFIG.pack(*launch.grid, 1, *launch.block, 1, launch.shared_bytes, 0, 0, 0))
    packed = pack_arguments(launch)
    arguments, size = _words(packed), ctypes.c_size_t(len(packed))
    extra = (ctypes.c_void_p * 5)(
        _BUFFER_POINTER, ctypes.addressof(arguments), _BUFFER_SIZE, ctypes.addressof(size), _END
    )
    extra.keep_alive = size  # type: ignore[attr-defined]
    x_slot, out_slot, incoming_slot = (*launch.pointer_slots, 0)[:3]
    x_offset, out_offset = launch.x_offset, launch.out_offset
    lock = threading.Lock()  # the driver has copied the buffers when it returns

    def run(x: int, out: int, stream: int, incoming: int = 0) -> None:
        with lock:
            arguments[x_slot] = x + x_offset
            arguments[out_slot] = out + out_offset
            if incoming:
                arguments[incoming_slot] = incoming
            config[_STREAM_SLOT] = stream
            if launch_kernel(config, function, None, extra):
                device.adopt()  # a new thread, autograd's too, starts with no context
                with device.current():
                    driver.checked((launch_kernel(config, function, None, extra),))

    return run


def pack_arguments(launch: Launch) -> bytes:
    scalars = list(_flatten(launch.arguments))
    return struct.pack("".join(s.dtype.char for s in scalars), *scalars)


def _flatten(arguments: tuple[Any, ...]) -> Iterator[Any]:
    for argument in arguments:
        yield from _flatten(argument) if isinstance(argument, tuple) else (argument,)


def _words(packed: bytes) -> Any:
    padded = packed + bytes(-len(packed) % 8)
    return (ctypes.c_uint64 * (len(padded) // 8)).from_buffer_copy(padded)


def _function(launch: Launch, device: driver.Device) -> int:
    key = launch.variant, device.index
    if key not in _functions:
        with disk_cache.lock:
            if key not in _functions:
                _functions[key] = device.load(*compiler.cubin(launch, device.capability))
    return _functions[key]


@functools.cache
def _launch_kernel() -> Any:
    # With no declared argument types, ctypes passes ready-made objects without converting them.
    return ctypes.CFUNCTYPE(ctypes.c_int)(driver.launch_address())
