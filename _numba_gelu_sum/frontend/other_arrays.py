"""Launches kernels on arrays that are not tensors: NumPy's, and any with a CUDA array interface.

Their interfaces are read and checked on every call, and only plans are remembered. An array's
*producer* is the library that made it, such as CuPy, Numba or JAX.
"""

import functools
import math
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ..core.layout import ITEMSIZE, VECTOR_BYTES, Shape, ceil_div, dense_view
from . import backends, plan_cache
from .backends import CPU
from .checks import FLOAT, NAMES, Accepted, checked_address, dtype_name, view_of
from .operation import Call, Operation, check_shapes, unpack
from .plan_cache import DynamicPlanner, Plan

Layout = tuple[Shape, tuple[int, ...], int]  # the shape, the strides and the misalignment
LEGACY_STREAM = 1  # the interface's number for the legacy default stream


class Described(NamedTuple):
    array: Any
    address: int
    dtype: str
    layout: Layout
    device: int
    stream: int | None  # the stream on which its producer's work is queued


def run(cache_key: tuple[Any, ...], given: tuple[Any, ...]) -> Any:
    operation, _, names = cache_key[:3]
    arrays, addresses = describe_all(operation, names, given), []
    key: tuple[Any, ...] = cache_key, (device := arrays[0].device)
    layouts: tuple[Any, ...] = ()
    for _, address, dtype, layout, _, _ in arrays:
        addresses.append(address)
        layouts += layout
        key += dtype, len(layout[0]), len(layout[1])
    try:
        planner = plan_cache.classes[key][0]
    except (KeyError, TypeError):  # The class is new, or the checks will name a bad argument.
        planner = None
    if planner:
        plan = planner.plan(*layouts)
    else:
        dtypes = {names[k]: array.dtype for k, array in enumerate(arrays)}
        planner = DynamicPlanner(
            functools.partial(_plan, unpack(cache_key, given)[0], dtypes, device)
        )
        plan = planner.plan(*layouts)
        plan_cache.add_class(key, planner)

    out = None
    if plan.overlap:
        plan.overlap.check(addresses)
        out = given[plan.overlap.out_index]
    return (_run_on_cpu if device == CPU else _run_on_gpu)(plan, arrays, addresses, out)


def _plan(call: Call, dtypes: dict[str, str], device: int, *layouts: Any) -> Plan:
    views = {
        name: view_of(name, dtype, *layouts[3 * k : 3 * k + 3])
        for k, (name, dtype) in enumerate(dtypes.items())
    }
    call, shape = check_shapes(call, views, dtypes["x"] if call.dtype is None else call.dtype)
    results = {} if "out" in views else {"out": dense_view("out", NAMES[call.dtype], shape)}
    return plan_cache.make_plan(call, views, results, device, (shape, NAMES[call.dtype]))


def _run_on_cpu(plan: Plan, arrays: list[Described], addresses: list[int], out: Any) -> Any:
    for described in arrays:
        if type(described.array) is not np.ndarray:
            await_gpu(described.array)
    if out is None:
        shape, dtype = plan.results
        out = np.empty(shape, numpy_dtype(dtype))
        addresses.append(out.__array_interface__["data"][0])
    if plan.scratch_bytes:
        scratch = np.empty(plan.scratch_bytes, np.uint8)
        addresses.append(scratch.__array_interface__["data"][0])
    plan.run(plan.commands, 0, addresses)
    return out


def _run_on_gpu(plan: Plan, arrays: list[Described], addresses: list[int], out: Any) -> Any:
    """Launch on x's stream, which orders the kernel with its producer's work before and after."""
    streams = [described.stream for described in arrays if described.stream]
    owners = [described.array for described in arrays]
    stream = streams[0] if streams else LEGACY_STREAM
    with backends.gpu(arrays[0].device).device:
        if out is None:
            shape, dtype = plan.results
            out, address, out_stream = empty_like(owners[0], shape, dtype, stream)
            addresses.append(address)
            streams.append(out_stream)
            owners.append(out)
        if not plan.scratch_bytes and streams.count(stream) == len(streams):
            plan.run(plan.commands, stream, addresses)
        else:
            _launch_in_stream_order(plan, addresses, stream, set(streams), owners)
        keep_alive(owners, stream)
    return out


def _launch_in_stream_order(
    plan: Plan, addresses: list[int], stream: int, streams: set[int], owners: list[Any]
) -> None:
    """Launch in order with the other arrays' `streams`. Any scratch is added to `owners`."""
    driver, scratch_bytes = backends.cuda_driver(), plan.scratch_bytes
    # A graph outlives this call, so it must own its scratch.
    in_graph = scratch_bytes and driver.is_capturing(stream)
    if in_graph:
        addresses.append(driver.allocate(scratch_bytes, stream))
    elif scratch_bytes:
        shape = (ceil_div(scratch_bytes, 4),)
        scratch, address, scratch_stream = empty_like(owners[0], shape, "float32", stream)
        addresses.append(address)
        streams.add(scratch_stream)
        owners.append(scratch)
    for other in streams:
        driver.order_streams(other, stream)
    plan.run(plan.commands, stream, addresses)
    if in_graph:
        driver.free(addresses[-1], stream)
    for other in streams:
        driver.order_streams(stream, other)


# ---- Reading an array's interface ----


def describe_all(
    operation: Operation, names: Sequence[str], given: Sequence[Any]
) -> list[Described]:
    arrays = [x := _describe(given[0], "x", FLOAT)]
    for k in range(1, len(names)):
        _check_kind(x, given[k], name := names[k])
        arrays.append(other := _describe(given[k], name, operation.dtypes.get(name, FLOAT)))
        if other.device != x.device and x.address and other.address:
            raise ValueError(f"{name} must be on GPU {x.device}, as x is, got GPU {other.device}")
    return arrays


def _describe(array: Any, argument: str, accepted: Accepted) -> Described:
    on_cpu = isinstance(array, np.ndarray)
    interface = array.__array_interface__ if on_cpu else interface_of(array)
    if interface is None:
        raise TypeError(
            f"{argument} must be a tensor, a NumPy array or an object with "
            f"__cuda_array_interface__, got {type(array).__name__}"
        )
    address, dtype, layout = read_array(array, interface, argument, accepted)
    if argument == "out" and interface["data"][1]:
        raise ValueError("out must be writable, got a read-only array")
    if on_cpu:
        return Described(array, address, dtype, layout, CPU, None)
    stream = stream_of(array, interface, argument)
    device = device_of(array, address, argument)
    return Described(array, address, dtype, layout, device, stream)


def _check_kind(x: Described, array: Any, argument: str) -> None:
    elsewhere = isinstance(array, np.ndarray) != (x.device == CPU)
    if isinstance(array, torch.Tensor) or (elsewhere and argument != "out"):
        kind, other_kind = type(x.array).__name__, type(array).__name__
        raise TypeError(f"{argument} must be an array of x's kind, {kind}, got {other_kind}")
    if elsewhere and hasattr(array, "shape"):
        raise ValueError(f"out must be on x's device, got a {type(array).__name__} on another")
    if argument == "out" and getattr(getattr(array, "dtype", None), "kind", "f") in "biuc":
        raise ValueError(f"out must have the result's float dtype, got {array.dtype}")


def read_array(
    array: Any, interface: Mapping[str, Any], argument: str, accepted: Accepted
) -> tuple[int, str, Layout]:
    """The address, dtype and layout from a `__cuda_array_interface__` or `__array_interface__`."""
    masked = getattr(sys.modules.get("numpy.ma"), "MaskedArray", ())  # `np.ma` would import it.
    if interface.get("mask") is not None or isinstance(array, masked):
        raise TypeError(f"{argument} must be a dense array, got a masked one")
    typestr, address = interface["typestr"], int(interface["data"][0] or 0)
    # bfloat16 has no type string of its own: it goes as two opaque bytes.
    if typestr[1:] == "V2" and str(getattr(array, "dtype", "")).endswith("bfloat16"):
        typestr = "bfloat16"
    # Numba exports a broadcast array as if it were contiguous.
    shape = interface["shape"]
    strides = (array.strides if is_numba_array(array) else interface.get("strides")) or ()
    if type(array) is not np.ndarray:  # They may be lists, or hold NumPy's integers.
        shape, strides = (*map(int, shape),), (*map(int, strides),)
    dtype = _dtype_name(typestr, argument, accepted)
    address = checked_address(argument, address, shape)
    layout = shape, strides, address % VECTOR_BYTES
    if math.gcd(address, *strides) % ITEMSIZE[dtype] or len(strides) not in (0, len(shape)):
        view_of(argument, dtype, *layout)  # This names any fault before the driver is asked.
    return address, dtype, layout


def is_numba_array(array: Any) -> bool:
    """Whether the array comes from numba-cuda or from its successor, numba-cuda-mlir."""
    return getattr(array, "__cuda_ndarray__", False)


@functools.cache
def _dtype_name(typestr: str, argument: str, accepted: Accepted) -> str:
    name = dtype_name(typestr, argument, accepted)
    if name != "bfloat16" and not np.dtype(typestr).isnative:
        raise ValueError(f"{argument} must be in native byte order, got {typestr}")
    return name


# ---- What the interface leaves unsaid about CuPy, Numba and JAX ----


def interface_of(array: Any) -> Any:
    """The array's `__cuda_array_interface__`, or None."""
    if _is_cupy(array):
        with array.device:  # CuPy names a stream of the current device, not of the array's.
            return array.__cuda_array_interface__
    if _hides_its_stream(array):
        array.block_until_ready()
    return getattr(array, "__cuda_array_interface__", None)


def stream_of(array: Any, interface: Mapping[str, Any], argument: str) -> int | None:
    stream: int | None = interface.get("stream")
    if stream != 0:
        return stream
    if is_numba_array(array):  # The specification forbids 0, but from Numba it can mean only this.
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
    """Wait for any GPU work on a NumPy array that is one of Numba's managed or mapped arrays."""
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
    from ..cuda.runtime import numba_internals

    numba_internals.load_numba_cuda()
    from numba import cuda

    # An unknown producer's stream may be destroyed before the result is read.
    array_stream = getattr(x, "stream", None)
    if not isinstance(array_stream, cuda.cudadrv.driver.Stream):
        array_stream = cuda.legacy_default_stream()
    array = cuda.device_array(shape, numpy_dtype(dtype), stream=array_stream)
    return array, array.__cuda_array_interface__["data"][0], int(array_stream) or LEGACY_STREAM


def keep_alive(arrays: Sequence[Any], stream: int) -> None:
    """Keep the arrays' memory from being reused until the stream's work is done.

    CuPy's pool reuses memory in stream order, so it needs no help. Of others nothing is known.
    """
    if all(map(_is_cupy, arrays)) or backends.cuda_driver().is_capturing(stream):
        return
    if any(map(_hides_its_stream, arrays)):  # JAX's next function may take the memory over.
        backends.cuda_driver().await_stream(stream)
    else:
        backends.cuda_driver().keep_until_done(stream, arrays)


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
    """JAX names no stream, so the host must wait for its work, and then for ours."""
    return hasattr(array, "block_until_ready")


def _is_cupy(array: Any) -> bool:
    return isinstance(array, getattr(sys.modules.get("cupy"), "ndarray", ()))
