"""What the interface leaves unsaid about CuPy, Numba and other producers of GPU arrays."""

import functools
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from . import backends
from .interfaces import is_numba_array

LEGACY_STREAM = 1  # as the interface names it


def interface_of(array: Any) -> Any:
    """Its `__cuda_array_interface__`, or None."""
    if _is_cupy(array):
        with array.device:  # it names a stream of the current device, whichever owns the array
            return array.__cuda_array_interface__
    if _hides_its_stream(array):
        array.block_until_ready()
    return getattr(array, "__cuda_array_interface__", None)


def stream_of(array: Any, interface: Mapping[str, Any], argument: str) -> int | None:
    stream: int | None = interface.get("stream")
    if stream != 0:
        return stream
    if is_numba_array(array):  # the specification forbids 0, but Numba's can mean only this
        return LEGACY_STREAM
    raise ValueError(
        f"{argument}'s interface must name a stream by None, 1, 2 or its handle, got 0"
    )


def device_of(array: Any, address: int, argument: str) -> int:
    if _is_cupy(array) and (known := array.data.device_id) >= 0:
        return int(known)
    driver = backends.cuda_driver()
    index: int | None = driver.owner(address) if address else driver.current_index()
    if index is None:
        raise ValueError(f"{argument} must be in a GPU's memory, got address {address:#x}")
    return index


def await_gpu(array: Any) -> None:
    """Numba's managed and mapped arrays are NumPy arrays that a GPU may still be working on."""
    # A view of one has no interface of its own.
    while isinstance(array, np.ndarray):
        if interface := getattr(array, "__cuda_array_interface__", None):
            stream = stream_of(array, interface, "x") or LEGACY_STREAM
            with backends.gpu(device_of(array, interface["data"][0], "x")).device:
                backends.cuda_driver().await_stream(stream)
            return
        array = array.base


def empty_like(x: Any, shape: tuple[int, ...], dtype: str, stream: int) -> tuple[Any, int, int]:
    """A new array of the kind that x gives, its address, and the stream that it belongs to."""
    if _is_cupy(x):
        cupy = sys.modules["cupy"]
        array = cupy.ndarray(shape, numpy_dtype(dtype))
        return array, array.data.ptr, cupy.cuda.get_current_stream().ptr or stream
    from ..cuda.runtime import internals

    internals.load_numba_cuda()
    from numba import cuda

    # An unknown producer's stream may be destroyed before the result is read.
    own = getattr(x, "stream", None)
    own = own if isinstance(own, cuda.cudadrv.driver.Stream) else cuda.legacy_default_stream()
    array = cuda.device_array(shape, numpy_dtype(dtype), stream=own)
    return array, array.__cuda_array_interface__["data"][0], int(own) or LEGACY_STREAM


def keep_alive(arrays: Sequence[Any], stream: int) -> None:
    """CuPy's pool reuses memory in stream order. Of other producers nothing is known."""
    if all(map(_is_cupy, arrays)) or backends.cuda_driver().is_capturing(stream):
        return
    if any(map(_hides_its_stream, arrays)):  # its next function may take the memory over
        backends.cuda_driver().await_stream(stream)
    else:
        from ..cuda.runtime import lifetimes

        lifetimes.hold(stream, arrays)


@functools.cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    try:
        return np.dtype(name)
    except TypeError:
        raise TypeError(
            "dtype must be float16, float32 or float64 for this kind of array unless ml_dtypes "
            f"is imported, got {name}"
        ) from None


def _hides_its_stream(array: Any) -> bool:
    """JAX does, so the host must wait for its work, and then for ours."""
    return hasattr(array, "block_until_ready")


def _is_cupy(array: Any) -> bool:
    return isinstance(array, getattr(sys.modules.get("cupy"), "ndarray", ()))
