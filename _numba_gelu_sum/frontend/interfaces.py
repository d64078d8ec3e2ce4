"""Every kind of array as an address and a `View`, by way of the array interfaces."""

import functools
import math
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from ..core.operands import ITEMSIZE, PACKET, View, dense_strides
from .arguments import NAMES, Accepted, dtype_name

Shape = tuple[int, ...]
Layout = tuple[Shape, tuple[int, ...], int]  # the shape, the strides and the phase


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
    strides = [int(stride) * size for stride in tensor.stride()]
    return _describe(argument, NAMES[tensor.dtype], tensor.data_ptr(), shape, strides)


def read_array(
    array: Any, interface: Mapping[str, Any], argument: str, accepted: Accepted
) -> tuple[int, str, Layout]:
    """Its address, dtype and layout, from `__cuda_array_interface__` or `__array_interface__`."""
    masked = getattr(sys.modules.get("numpy.ma"), "MaskedArray", ())  # `np.ma` would import it
    if interface.get("mask") is not None or isinstance(array, masked):
        raise TypeError(f"{argument} must be a dense array, got a masked one")
    typestr, address = interface["typestr"], int(interface["data"][0] or 0)
    # bfloat16 has no type string of its own: it goes as two opaque bytes.
    if typestr[1:] == "V2" and str(getattr(array, "dtype", "")).endswith("bfloat16"):
        typestr = "bfloat16"
    # Numba exports a broadcast array as if it were contiguous.
    shape = interface["shape"]
    strides = (array.strides if is_numba_array(array) else interface.get("strides")) or ()
    if type(array) is not np.ndarray:  # they may be lists, or hold NumPy's integers
        shape, strides = (*map(int, shape),), (*map(int, strides),)
    dtype = _dtype_name(typestr, argument, accepted)
    address = _checked_address(argument, address, shape)
    layout = shape, strides, address % PACKET
    if math.gcd(address, *strides) % ITEMSIZE[dtype] or len(strides) not in (0, len(shape)):
        view_of(argument, dtype, *layout)  # names any fault, before a driver is asked about it
    return address, dtype, layout


def in_bytes(argument: str, dtype: str, shape: Shape, strides: Sequence[int], phase: int) -> View:
    """From strides that count elements, as PyTorch's do."""
    return view_of(argument, dtype, shape, [stride * ITEMSIZE[dtype] for stride in strides], phase)


def view_of(argument: str, dtype: str, shape: Shape, strides: Sequence[int], phase: int) -> View:
    """No strides means a contiguous array."""
    size = ITEMSIZE[dtype]
    if (strides and len(strides) != len(shape)) or any([length < 0 for length in shape]):
        raise ValueError(f"{argument} must have a stride for each size, got {strides} for {shape}")
    if 0 in shape:
        return View(argument, dtype, shape, dense_strides(shape, size))
    strides = tuple(strides) or dense_strides(shape, size)
    if phase % size or any([shape[d] > 1 and s % size for d, s in enumerate(strides)]):
        raise ValueError(
            f"{argument}'s elements must be aligned to {size} bytes, "
            f"got an address of {phase} modulo {PACKET} and strides {strides}"
        )
    return View(argument, dtype, shape, strides, phase)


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
    argument: str, dtype: str, address: int, shape: Shape, strides: Sequence[int] | None
) -> tuple[int, View]:
    address = _checked_address(argument, address, shape)
    return address, view_of(argument, dtype, shape, strides or (), address % PACKET)


def _checked_address(argument: str, address: int, shape: Shape) -> int:
    """That of an empty array is 0."""
    if 0 in shape:
        return 0
    if address == 0:
        raise ValueError(f"{argument} must have memory for its elements, got a null pointer")
    return address
