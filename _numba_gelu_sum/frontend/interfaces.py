"""Every kind of array as an address and a `View`, by way of the array interfaces."""

import functools
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from ..core.operands import ITEMSIZE, PACKET, View, dense_strides
from .arguments import NAMES, Accepted, dtype_name


def describe_tensor(tensor: Tensor, argument: str) -> tuple[int, View]:
    """A CUDA x gives its `__cuda_array_interface__`. For the others, strides are quicker."""
    if argument != "x" or not tensor.is_cuda:
        return describe_by_strides(tensor, argument)
    # The interface refuses a tensor that requires grad.
    interface = (tensor.detach() if tensor.requires_grad else tensor).__cuda_array_interface__
    address, shape, strides = interface["data"][0], interface["shape"], interface["strides"]
    return _describe(argument, NAMES[tensor.dtype], address, shape, strides)


def describe_by_strides(tensor: Tensor, argument: str) -> tuple[int, View]:
    """Runs no operator, so an interceptor has nothing to record."""
    size, shape = tensor.itemsize, tuple(map(int, tensor.shape))
    strides = [stride * size for stride in tensor.stride()]
    return _describe(argument, NAMES[tensor.dtype], tensor.data_ptr(), shape, strides)


def describe_array(
    array: Any, interface: Mapping[str, Any], argument: str, accepted: Accepted
) -> tuple[int, View]:
    """`interface` is its `__cuda_array_interface__` or NumPy's `__array_interface__`."""
    masked = getattr(sys.modules.get("numpy.ma"), "MaskedArray", ())  # `np.ma` would import it
    if interface.get("mask") is not None or isinstance(array, masked):
        raise TypeError(f"{argument} must be a dense array, got a masked one")
    typestr, address = interface["typestr"], int(interface["data"][0] or 0)
    # bfloat16 has no type string of its own: it goes as two opaque bytes.
    if typestr[1:] == "V2" and str(getattr(array, "dtype", "")).endswith("bfloat16"):
        typestr = "bfloat16"
    # Numba exports a broadcast array as if it were contiguous.
    strides = array.strides if is_numba_array(array) else interface.get("strides")
    layout = tuple(interface["shape"]), tuple(strides or ())
    dtype = _dtype_name(typestr, argument, accepted)
    view = _array_view(argument, dtype, *layout, address and PACKET + address % PACKET)
    return address if 0 not in view.shape else 0, view


@functools.lru_cache(256)
def _array_view(
    argument: str, dtype: str, shape: tuple[int, ...], strides: tuple[int, ...], address: int
) -> View:
    """`address` need only be null or aligned as the real one is, so that calls share a result."""
    if (strides and len(strides) != len(shape)) or min(shape, default=0) < 0:
        raise ValueError(f"{argument} must have a stride for each size, got {strides} for {shape}")
    return _describe(argument, dtype, address, tuple(map(int, shape)), strides)[1]


def is_numba_array(array: Any) -> bool:
    """Of numba-cuda or of its successor, numba-cuda-mlir."""
    return getattr(array, "__cuda_ndarray__", False)


@functools.cache
def _dtype_name(typestr: str, argument: str, accepted: Accepted) -> str:
    name = dtype_name(typestr, argument, accepted)
    if name != "bfloat16" and not np.dtype(typestr).isnative:
        raise ValueError(f"{argument} must be in native byte order, got {typestr}")
    return name


def _describe(
    argument: str, dtype: str, address: int, shape: tuple[int, ...], given: Sequence[int] | None
) -> tuple[int, View]:
    """No strides means a contiguous array."""
    size = ITEMSIZE[dtype]
    if 0 in shape:
        return 0, View(argument, dtype, shape, dense_strides(shape, size))
    if address == 0:
        raise ValueError(f"{argument} must have memory for its elements, got a null pointer")
    strides = tuple(map(int, given)) if given else dense_strides(shape, size)
    if address % size or (given and any(s % size and shape[d] > 1 for d, s in enumerate(strides))):
        raise ValueError(
            f"{argument}'s elements must be aligned to {size} bytes, "
            f"got an address of {address % PACKET} modulo {PACKET} and strides {strides}"
        )
    return address, View(argument, dtype, shape, strides, address % PACKET)
