"""Arrays that are not tensors: NumPy's, and any with a `__cuda_array_interface__`.

Their interfaces are read and checked on every call, and only plans are remembered.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ..core import operands
from ..core.dynamic import DynamicPlanner
from . import backends, interfaces, plans, producers
from .arguments import FLOAT, NAMES, Accepted
from .backends import CPU
from .operation import Call, Operation, check_shapes, unpack
from .plans import Plan


class Described(NamedTuple):
    array: Any
    address: int
    dtype: str
    layout: interfaces.Layout
    device: int
    stream: int | None  # where its producer's work is queued


def run(question: tuple[Any, ...], given: tuple[Any, ...]) -> Any:
    operation, _, names = question[:3]
    arrays, addresses = describe_all(operation, names, given), []
    key: tuple[Any, ...] = question, (device := arrays[0].device)
    layouts: tuple[Any, ...] = ()
    for _, address, dtype, layout, _, _ in arrays:
        addresses.append(address)
        layouts += layout
        key += dtype, len(layout[0]), len(layout[1])
    try:
        planner = plans.classes[key][0]
    except (KeyError, TypeError):  # a new class, or a bad argument, which the checks will name
        planner = None
    if planner:
        plan = planner.plan(*layouts)
    else:
        dtypes = {names[k]: one.dtype for k, one in enumerate(arrays)}
        planner = DynamicPlanner(
            functools.partial(_plan, unpack(question, given)[0], dtypes, device)
        )
        plan = planner.plan(*layouts)
        plans.add(key, planner)

    out = None
    if plan.overlap:
        plan.overlap.check(addresses)
        out = given[plan.overlap.out_index]
    return (_run_on_cpu if device == CPU else _run_on_gpu)(plan, arrays, addresses, out)


def _plan(call: Call, dtypes: dict[str, str], device: int, *layouts: Any) -> Plan:
    views = {
        name: interfaces.view_of(name, dtype, *layouts[3 * k : 3 * k + 3])
        for k, (name, dtype) in enumerate(dtypes.items())
    }
    call, shape = check_shapes(call, views, dtypes["x"] if call.dtype is None else call.dtype)
    results = (
        {} if "out" in views else {"out": operands.dense_view("out", NAMES[call.dtype], shape)}
    )
    return plans.make(call, views, results, device, (shape, NAMES[call.dtype]))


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
    interface = array.__array_interface__ if on_cpu else producers.interface_of(array)
    if interface is None:
        raise TypeError(
            f"{argument} must be a tensor, a NumPy array or an object with "
            f"__cuda_array_interface__, got {type(array).__name__}"
        )
    address, dtype, layout = interfaces.read_array(array, interface, argument, accepted)
    if argument == "out" and interface["data"][1]:
        raise ValueError("out must be writable, got a read-only array")
    if on_cpu:
        return Described(array, address, dtype, layout, CPU, None)
    stream = producers.stream_of(array, interface, argument)
    device = producers.device_of(array, address, argument)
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


def _run_on_cpu(plan: Plan, arrays: list[Described], addresses: list[int], out: Any) -> Any:
    for one in arrays:
        if type(one.array) is not np.ndarray:
            producers.await_gpu(one.array)
    if out is None:
        shape, dtype = plan.results
        out = np.empty(shape, producers.numpy_dtype(dtype))
        addresses.append(out.__array_interface__["data"][0])
    if plan.scratch_bytes:
        scratch = np.empty(plan.scratch_bytes, np.uint8)
        addresses.append(scratch.__array_interface__["data"][0])
    plan.run(plan.commands, 0, addresses)
    return out


def _run_on_gpu(plan: Plan, arrays: list[Described], addresses: list[int], out: Any) -> Any:
    """Launch on x's stream, which orders the kernel with its producer's work before and after."""
    streams, owners = [one.stream for one in arrays if one.stream], [one.array for one in arrays]
    stream = streams[0] if streams else producers.LEGACY_STREAM
    with backends.gpu(arrays[0].device).device:
        if out is None:
            shape, dtype = plan.results
            out, address, own_stream = producers.empty_like(owners[0], shape, dtype, stream)
            addresses.append(address)
            streams.append(own_stream)
            owners.append(out)
        if not plan.scratch_bytes and streams.count(stream) == len(streams):
            plan.run(plan.commands, stream, addresses)
        else:
            _launch_with_care(plan, addresses, stream, set(streams), owners)
        producers.keep_alive(owners, stream)
    return out


def _launch_with_care(
    plan: Plan, addresses: list[int], stream: int, streams: set[int], owners: list[Any]
) -> None:
    """With scratch, which is added to `owners`, and in order with the other arrays' `streams`."""
    driver, scratch_bytes = backends.cuda_driver(), plan.scratch_bytes
    # A graph outlives this call, so it must own its scratch.
    in_graph = scratch_bytes and driver.is_capturing(stream)
    if in_graph:
        addresses.append(driver.allocate(scratch_bytes, stream))
    elif scratch_bytes:
        shape = (operands.ceil_div(scratch_bytes, 4),)
        scratch, address, own_stream = producers.empty_like(owners[0], shape, "float32", stream)
        addresses.append(address)
        streams.add(own_stream)
        owners.append(scratch)
    for other in streams:
        driver.order(other, stream)
    plan.run(plan.commands, stream, addresses)
    if in_graph:
        driver.free(addresses[-1], stream)
    for other in streams:
        driver.order(stream, other)
