"""The few things asked of the CUDA driver: devices, contexts, modules, streams and memory."""

import ctypes
import queue
import threading
from typing import Any

from cuda.bindings import driver


def checked(returned: tuple[Any, ...]) -> Any:
    """The value of a driver call's (status, value), or a `RuntimeError` if it failed."""
    if returned[0]:
        raise RuntimeError(f"the CUDA driver failed with {driver.CUresult(returned[0]).name}")
    return returned[1] if len(returned) > 1 else None


class Device:
    """One GPU. A `with` block makes current the context that PyTorch, CuPy and Numba share."""

    def __init__(self, index: int) -> None:
        checked(driver.cuInit(0))
        handle = checked(driver.cuDeviceGet(index))

        def attribute(name: str) -> int:
            which = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return int(checked(driver.cuDeviceGetAttribute(which, handle)))

        self.index = index
        self.capability = (
            attribute("COMPUTE_CAPABILITY_MAJOR"),
            attribute("COMPUTE_CAPABILITY_MINOR"),
        )
        self.multiprocessors = attribute("MULTIPROCESSOR_COUNT")
        self._context = checked(driver.cuDevicePrimaryCtxRetain(handle))

    def __enter__(self) -> None:
        checked(driver.cuCtxPushCurrent(self._context))

    def __exit__(self, *exception: object) -> None:
        driver.cuCtxPopCurrent()

    def adopt(self) -> None:
        """Give a thread with no context this one, as its first CUDA runtime call would."""
        if not int(checked(driver.cuCtxGetCurrent())):
            checked(driver.cuCtxSetCurrent(self._context))

    def load(self, name: bytes, cubin: bytes) -> int:
        """Load a kernel and return its handle. A captured graph may use it, so it stays loaded."""
        with self:
            module = checked(driver.cuModuleLoadData(cubin))
            return int(checked(driver.cuModuleGetFunction(module, name)))


def launch_address() -> int:
    return int(checked(driver.cuGetProcAddress(b"cuLaunchKernelEx", 12000, 0)))


def owner(pointer: int) -> int | None:
    """The index of the GPU that owns an address, if any does."""
    checked(driver.cuInit(0))
    ordinal = driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    status, index = driver.cuPointerGetAttribute(ordinal, pointer)
    return int(index) if status == driver.CUresult.CUDA_SUCCESS else None


def current_index() -> int:
    checked(driver.cuInit(0))
    status, handle = driver.cuCtxGetDevice()
    return int(handle) if status == driver.CUresult.CUDA_SUCCESS else 0


def record(stream: int) -> Any:
    """Record an event after all that is queued on a stream of the current context."""
    flags = driver.CUevent_flags
    event = checked(
        driver.cuEventCreate(flags.CU_EVENT_DISABLE_TIMING | flags.CU_EVENT_BLOCKING_SYNC)
    )
    checked(driver.cuEventRecord(event, stream))
    return event


def order_streams(earlier: int, later: int) -> None:
    """Make what is queued on `later` from now on wait for what `earlier` holds now."""
    if earlier != later:
        event = record(earlier)
        try:
            checked(driver.cuStreamWaitEvent(later, event, 0))
        finally:
            driver.cuEventDestroy(event)


def await_event(event: Any) -> None:
    """Block until an event has happened, and destroy it."""
    driver.cuEventSynchronize(event)
    driver.cuEventDestroy(event)


def await_stream(stream: int) -> None:
    checked(driver.cuStreamSynchronize(stream))


def is_idle(stream: int) -> bool:
    returned = driver.cuStreamQuery(stream)
    return returned[0] != driver.CUresult.CUDA_ERROR_NOT_READY and not checked(returned)


def ignore_captures() -> None:
    """Let this thread wait for the GPU without upsetting a graph capture in another."""
    relaxed = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    driver.cuThreadExchangeStreamCaptureMode(relaxed)


def allocate(size: int, stream: int) -> int:
    """Allocate in stream order. A graph that captures this and the `free` owns the memory."""
    return int(checked(driver.cuMemAllocAsync(size, stream)))


def free(address: int, stream: int) -> None:
    checked(driver.cuMemFreeAsync(address, stream))


def mapped_bytes(length: int) -> Any:
    """Allocate pinned host memory that a kernel can write. It is never freed."""
    flags = driver.CU_MEMHOSTALLOC_PORTABLE | driver.CU_MEMHOSTALLOC_DEVICEMAP
    return (ctypes.c_char * length).from_address(int(checked(driver.cuMemHostAlloc(length, flags))))


def read(address: int, length: int) -> bytes:
    copy = ctypes.create_string_buffer(length)
    checked(driver.cuMemcpyDtoH(ctypes.addressof(copy), address, length))
    return copy.raw


def is_capturing(stream: int) -> bool:
    status = checked(driver.cuStreamIsCapturing(stream))
    return bool(status != driver.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_NONE)


_waiting: queue.SimpleQueue[tuple[Any, object]] = queue.SimpleQueue()
_started = threading.Event()


def keep_until_done(stream: int, owners: object) -> None:
    """Keep `owners` alive until the work queued on a stream of the current context has run.

    An array interface does not keep its memory alive while the GPU is using it.
    """
    event = record(stream)
    if not _started.is_set():
        try:
            # An executor would refuse work once the main thread has ended, so this is a daemon.
            threading.Thread(target=_release, name="numba_gelu_sum_lifetimes", daemon=True).start()
        except RuntimeError:  # No thread can be started, as happens at exit.
            await_event(event)
            return
        _started.set()
    _waiting.put((event, owners))


def _release() -> None:
    ignore_captures()
    while True:
        event, owners = _waiting.get()
        await_event(event)
        del owners
