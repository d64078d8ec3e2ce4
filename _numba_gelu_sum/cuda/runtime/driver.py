"""The few things asked of the CUDA driver: devices, contexts, modules, streams and memory."""

import ctypes
from typing import Any

from cuda.bindings import driver


def checked(returned: tuple[Any, ...]) -> Any:
    if returned[0]:
        raise RuntimeError(f"the CUDA driver failed with {driver.CUresult(returned[0]).name}")
    return returned[1] if len(returned) > 1 else None


class Device:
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
        """Use the context that PyTorch, CuPy and Numba share, and leave the thread as found."""
        checked(driver.cuCtxPushCurrent(self._context))

    def __exit__(self, *exception: object) -> None:
        driver.cuCtxPopCurrent()

    def adopt(self) -> None:
        """Give a thread with no context this one, as its first CUDA runtime call would."""
        if not int(checked(driver.cuCtxGetCurrent())):
            checked(driver.cuCtxSetCurrent(self._context))

    def load(self, name: bytes, cubin: bytes) -> int:
        """A function's handle. Its module is never unloaded: a captured graph may still use it."""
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
    """An event after all that is queued on a stream of the current context."""
    flags = driver.CUevent_flags
    event = checked(
        driver.cuEventCreate(flags.CU_EVENT_DISABLE_TIMING | flags.CU_EVENT_BLOCKING_SYNC)
    )
    checked(driver.cuEventRecord(event, stream))
    return event


def order(earlier: int, later: int) -> None:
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
    """Memory in stream order. A graph that captures this and the `free` owns the memory."""
    return int(checked(driver.cuMemAllocAsync(size, stream)))


def free(address: int, stream: int) -> None:
    checked(driver.cuMemFreeAsync(address, stream))


def mapped_bytes(length: int) -> Any:
    """In the host's memory, where a kernel can write them. They are never freed."""
    flags = driver.CU_MEMHOSTALLOC_PORTABLE | driver.CU_MEMHOSTALLOC_DEVICEMAP
    return (ctypes.c_char * length).from_address(int(checked(driver.cuMemHostAlloc(length, flags))))


def read(address: int, length: int) -> bytes:
    copy = ctypes.create_string_buffer(length)
    checked(driver.cuMemcpyDtoH(ctypes.addressof(copy), address, length))
    return copy.raw


def is_capturing(stream: int) -> bool:
    status = checked(driver.cuStreamIsCapturing(stream))
    return bool(status != driver.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_NONE)
