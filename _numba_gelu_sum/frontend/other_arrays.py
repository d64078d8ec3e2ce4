"""Arrays that are not tensors: NumPy's, and any with a `__cuda_array_interface__`."""

import functools
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import torch

from ..core import jobs
from ..core.jobs import PACKET, Request, View
from . import arguments, backends, interfaces, tensors, torch_internals


class Foreign(NamedTuple):
    array: Any
    view: View
    device: int
    stream: int | None  # where its producer's work is queued
    read_only: bool


def describe(array: Any, argument: str = "x") -> Foreign:
    if isinstance(array, np.ndarray):
        interface = array.__array_interface__
    elif (interface := _cuda_interface(array)) is None:
        raise TypeError(
            f"{argument} must be a tensor, a NumPy array or an object with "
            f"__cuda_array_interface__, got {type(array).__name__}"
        )
    view = interfaces.interface_view(array, interface, argument)
    device = backends.CPU if isinstance(array, np.ndarray) else _owner(view, argument)
    return Foreign(array, view, device, interface.get("stream"), bool(interface["data"][1]))


def reduce(x: Any, dim: Any, keepdim: Any, mean: bool, form: Any, dtype: Any, out: Any) -> Any:
    source = describe(x)
    request = arguments.request(len(source.view.shape), dim, keepdim, mean, form)
    shape = jobs.result_shape(source.view.shape, request.dims, request.keepdim)
    name = source.view.dtype if dtype is None else arguments.dtype_name(dtype, "dtype")
    result = jobs.dense_view(shape, name)
    target = None if out is None else _checked_out(source, out, result)
    compiled = _program(source, target.view if target else result, request)
    if source.device != backends.CPU:
        return _run_on_gpu(compiled, source, target, result)
    if out is None:
        out = np.empty(shape, _numpy_dtype(name))
    scratch = np.empty(compiled.scratch_bytes, np.uint8) if compiled.scratch_bytes else out
    compiled.run(source.view.pointer, out.ctypes.data, scratch.ctypes.data, 0)
    return out


def _cuda_interface(array: Any) -> Any:
    if isinstance(array, torch.Tensor):
        return None
    return getattr(array, "__cuda_array_interface__", None)


def _owner(view: View, argument: str) -> int:
    driver = backends.cuda_driver()
    index: int | None = driver.owner(view.pointer) if view.pointer else driver.current_index()
    if index is None:
        raise ValueError(f"{argument} must be in a GPU's memory, got address {view.pointer:#x}")
    return index


def _checked_out(source: Foreign, out: Any, result: View) -> Foreign:
    if isinstance(out, torch.Tensor):
        raise TypeError(
            f"out must be an array of x's kind, {type(source.array).__name__}, got a tensor"
        )
    if isinstance(out, np.ndarray) != (source.device == backends.CPU) and hasattr(out, "shape"):
        raise ValueError(f"out must be on x's device, got a {type(out).__name__} on another")
    if (dtype := getattr(out, "dtype", None)) is not None and getattr(dtype, "kind", "f") in "biuc":
        raise ValueError(f"out must have dtype {result.dtype}, got {dtype}")
    target = describe(out, "out")
    interfaces.check_out_matches(target.view.shape, target.view.dtype, result.shape, result.dtype)
    if target.device != source.device and source.view.pointer and target.view.pointer:
        raise ValueError(f"out must be on GPU {source.device}, as x is, got GPU {target.device}")
    if target.read_only:
        raise ValueError("out must be writable, got a read-only array")
    interfaces.check_no_overlap(source.view, target.view)
    return target


def _program(source: Foreign, out: View, request: Request) -> backends.Program:
    x = source.view
    key = x[1:], x.pointer % PACKET, out[1:], out.pointer % PACKET, source.device, request
    compiled: backends.Program = tensors.plans.get(key) or tensors.remember(
        key, backends.reduction(jobs.reduction(x, out, request), source.device)
    )
    return compiled


def _numpy_dtype(name: str) -> np.dtype[Any]:
    try:
        return np.dtype(name)
    except TypeError:
        raise TypeError(
            "dtype must be float16, float32 or float64 for this kind of array unless ml_dtypes "
            f"is imported, got {name}"
        ) from None


def _run_on_gpu(
    compiled: backends.Program, source: Foreign, target: Foreign | None, result: View
) -> Any:
    """Launch on the producer's stream, which orders the kernel with its work before and after."""
    driver = backends.cuda_driver()
    stream = source.stream or (target and target.stream) or driver.LEGACY_STREAM
    with backends.gpu(source.device).current():
        if target is None:
            target = describe(_empty_like(source, result.shape, result.dtype), "out")
        scratch = target
        if compiled.scratch_bytes:
            scratch = describe(_empty_like(source, (compiled.scratch_bytes // 4,), "float32"))
        others = {array.stream or stream for array in (target, scratch)}
        for other in others:
            driver.order(other, stream)
        compiled.run(source.view.pointer, target.view.pointer, scratch.view.pointer, stream)
        for other in others:
            driver.order(stream, other)
        # CuPy's pool reuses memory in stream order. Of other producers nothing is known.
        if not _is_cupy(source.array) and not driver.is_capturing(stream):
            _keeper().submit(_hold, driver.record(stream), (source, target, scratch))
    return target.array


def _is_cupy(array: Any) -> bool:
    return isinstance(array, getattr(sys.modules.get("cupy"), "ndarray", ()))


def _empty_like(source: Foreign, shape: tuple[int, ...], dtype: str) -> Any:
    if _is_cupy(source.array):
        return sys.modules["cupy"].empty(shape, _numpy_dtype(dtype))
    torch_internals.load_numba_cuda()
    from numba import cuda

    # An unknown producer's stream may be destroyed before the result is read.
    own_stream = source.array.stream if cuda.devicearray.is_cuda_ndarray(source.array) else 0
    stream = own_stream or cuda.legacy_default_stream()
    return cuda.device_array(shape, _numpy_dtype(dtype), stream=stream)


@functools.cache
def _keeper() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, "numba_gelu_sum_keeper")


def _hold(event: Any, owners: object) -> None:
    """An interface keeps nothing alive, so `owners` are held here until the kernel has run."""
    backends.cuda_driver().await_event(event)
