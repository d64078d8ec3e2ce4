"""Tensors and array interfaces as `View`s, and the checks that need their addresses."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from ..core.jobs import ITEMSIZE, View, dense_strides
from .arguments import NAMES, dtype_name


def tensor_view(x: torch.Tensor, argument: str = "x") -> View:
    dtype = NAMES[x.dtype]
    if x.is_cuda:
        # The interface refuses a tensor that requires grad.
        view = _view(x.detach().__cuda_array_interface__, dtype, argument)
    else:
        strides = tuple(stride * ITEMSIZE[dtype] for stride in x.stride())
        interface = {"data": (x.data_ptr(), False), "shape": x.shape, "strides": strides}
        view = _view(interface, dtype, argument)
    if 0 not in view.shape:
        span = sum((n - 1) * s for n, s in zip(view.shape, view.strides, strict=True))
        needed = span + (int(x.storage_offset()) + 1) * ITEMSIZE[dtype]
        if x.untyped_storage().nbytes() < needed:
            raise ValueError(f"{argument} must have memory for its elements, got a freed storage")
    return view


def interface_view(array: Any, interface: Mapping[str, Any], argument: str) -> View:
    """`interface` is `__cuda_array_interface__` or NumPy's `__array_interface__`."""
    if interface.get("mask") is not None or isinstance(array, np.ma.MaskedArray):
        raise TypeError(f"{argument} must be a dense array, got a masked one")
    if interface.get("stream") == 0:
        raise ValueError(
            f"{argument}'s interface must name a stream by None, 1, 2 or its handle, got 0"
        )
    described = np.dtype(interface["typestr"])
    # bfloat16 has no type string of its own: it goes as two opaque bytes.
    bfloat16 = described == "V2" and str(getattr(array, "dtype", "")).endswith("bfloat16")
    dtype = "bfloat16" if bfloat16 else dtype_name(described, f"{argument}'s dtype")
    if not described.isnative:
        raise ValueError(f"{argument} must be in native byte order, got {interface['typestr']}")
    return _view(interface, dtype, argument)


def check_out_matches(shape: Any, dtype: Any, wanted_shape: Any, wanted_dtype: Any) -> None:
    if tuple(shape) != tuple(wanted_shape):
        raise ValueError(f"out must have shape {tuple(wanted_shape)}, got {tuple(shape)}")
    if dtype != wanted_dtype:
        raise ValueError(f"out must have dtype {wanted_dtype}, got {dtype}")


def check_no_overlap(x: View, out: View) -> None:
    """Exact, so that `out` may lie between the elements of x, or interleave its own axes."""
    if 0 in out.shape:
        return
    written = _stand_in(out)
    if 0 not in x.shape and np.shares_memory(_stand_in(x), written):
        raise ValueError("out must lie apart from x, got one that overlaps it")
    # Shift two colliding elements to where their indices first differ, and one of them to 0.
    while written.ndim:
        if np.shares_memory(written[:1], written[1:]):
            raise ValueError(f"out must not overlap itself, got strides of {out.strides} bytes")
        written = written[0, ...]


def _view(interface: Mapping[str, Any], dtype: str, argument: str) -> View:
    size, pointer = ITEMSIZE[dtype], int(interface["data"][0] or 0)
    shape = tuple(map(int, interface["shape"]))
    strides = tuple(map(int, interface.get("strides") or dense_strides(shape, size)))
    if len(strides) != len(shape) or min(shape, default=0) < 0:
        raise ValueError(f"{argument} must have a stride for each size, got {strides} for {shape}")
    if 0 in shape:
        return View(0, shape, dense_strides(shape, size), dtype)
    if pointer == 0:
        raise ValueError(f"{argument} must have memory for its elements, got a null pointer")
    if pointer % size or any(n > 1 and s % size for n, s in zip(shape, strides, strict=True)):
        raise ValueError(
            f"{argument}'s elements must be aligned to {size} bytes, "
            f"got address {pointer:#x} and strides {strides}"
        )
    return View(pointer, shape, strides, dtype)


def _stand_in(view: View) -> np.ndarray[Any, Any]:
    """A NumPy array at the same addresses, which may be a GPU's: it must never be read."""
    interface = {
        "version": 3,
        "typestr": f"|V{ITEMSIZE[view.dtype]}",
        "data": (view.pointer, True),
        "shape": view.shape,
        "strides": view.strides,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
