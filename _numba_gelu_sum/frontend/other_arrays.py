"""Arrays that are not tensors: NumPy's, and any with a `__cuda_array_interface__`.

Their interfaces are read and checked on every call, and only the plan is remembered.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from ..core import operands, passes, program
from ..core.jobs import OUT
from ..core.operands import View
from . import arguments, backends, interfaces, plan_cache, producers
from .backends import CPU
from .overlap import Overlap


class Described(NamedTuple):
    array: Any
    address: int
    view: View
    device: int
    stream: int | None  # where its producer's work is queued


class ArrayPlan(plan_cache.Plan):
    __slots__ = ("compiled", "overlap", "result")

    def __init__(self, compiled: program.Program, result: View, overlap: Overlap | None) -> None:
        self.compiled, self.result, self.overlap = compiled, result, overlap


def reduce(
    given: Mapping[str, Any], dim: Any, keepdim: Any, mean: bool, form: Any, dtype: Any
) -> Any:
    arrays, out = describe_all(given), given.get("out")
    arguments.check_options(keepdim, form)
    name = arrays[0].view.dtype if dtype is None else arguments.dtype_name(dtype, "dtype")
    question = arguments.integers(dim), bool(keepdim), mean, form, name
    return run(_plan, question, arrays, out)


def run(
    make_plan: Callable[..., ArrayPlan],
    question: tuple[Any, ...],
    arrays: list[Described],
    out: Any,
) -> Any:
    """The result of make_plan(arrays, *question), which is remembered."""
    key = question, arrays[0].device, *[one.view for one in arrays]
    if found := plan_cache.plans.get(key):
        plan = found[0]
        plan.used = True
    else:
        plan = make_plan(arrays, *question)
        plan_cache.add(key, plan)

    addresses = [one.address for one in arrays]
    if plan.overlap:
        plan.overlap.check(addresses)
    return (_run_on_cpu if arrays[0].device == CPU else _run_on_gpu)(plan, arrays, addresses, out)


def describe_all(given: Mapping[str, Any]) -> list[Described]:
    arrays = [_describe(given["x"], "x")]
    if len(given) > 1:
        arrays += [_describe_beside(arrays[0], given[name], name) for name in given if name != "x"]
    return arrays


def checked_request(
    views: Mapping[str, View], dim: Any, keepdim: bool, mean: bool, form: str
) -> passes.Request:
    for argument in ("weight", "bias"):
        if argument in views:
            arguments.check_broadcasts(views[argument].shape, views["x"].shape, argument)
    return arguments.request(len(views["x"].shape), dim, keepdim, mean, form)


def _describe(array: Any, argument: str) -> Described:
    on_cpu = isinstance(array, np.ndarray)
    interface = array.__array_interface__ if on_cpu else _cuda_interface(array)
    if interface is None:
        raise TypeError(
            f"{argument} must be a tensor, a NumPy array or an object with "
            f"__cuda_array_interface__, got {type(array).__name__}"
        )
    address, view = interfaces.describe_array(array, interface, argument)
    if argument == "out" and interface["data"][1]:
        raise ValueError("out must be writable, got a read-only array")
    if on_cpu:
        return Described(array, address, view, CPU, None)
    stream = producers.stream_of(array, interface, argument)
    return Described(array, address, view, producers.device_of(array, address, argument), stream)


def _cuda_interface(array: Any) -> Any:
    return getattr(array, "__cuda_array_interface__", None)


def _describe_beside(x: Described, array: Any, argument: str) -> Described:
    """Another array of the call, which must be of x's kind and on its device."""
    elsewhere = isinstance(array, np.ndarray) != (x.device == CPU)
    if isinstance(array, torch.Tensor) or (elsewhere and argument != "out"):
        kind, other_kind = type(x.array).__name__, type(array).__name__
        raise TypeError(f"{argument} must be an array of x's kind, {kind}, got {other_kind}")
    if elsewhere and hasattr(array, "shape"):
        raise ValueError(f"out must be on x's device, got a {type(array).__name__} on another")
    if argument == "out" and getattr(getattr(array, "dtype", None), "kind", "f") in "biuc":
        raise ValueError(f"out must have the result's float dtype, got {array.dtype}")
    other = _describe(array, argument)
    if other.device != x.device and x.address and other.address:
        raise ValueError(f"{argument} must be on GPU {x.device}, as x is, got GPU {other.device}")
    return other


def _plan(
    arrays: list[Described], dim: Any, keepdim: bool, mean: bool, form: str, dtype: str
) -> ArrayPlan:
    views = {one.view.array: one.view for one in arrays}
    request = checked_request(views, dim, keepdim, mean, form)
    shape = operands.result_shape(views["x"].shape, request.dims, keepdim)
    result, overlap = operands.dense_view("out", dtype, shape), None
    if "out" in views:
        arguments.check_out_matches(views["out"].shape, views["out"].dtype, shape, dtype)
        overlap = Overlap(list(views.values()))
    views = {"x": views["x"], "out": result} | views
    backend = backends.backend(arrays[0].device)
    return ArrayPlan(program.build(backend, passes.forward(views, request), views), result, overlap)


def _run_on_cpu(plan: ArrayPlan, arrays: list[Described], addresses: list[int], out: Any) -> Any:
    for one in arrays:
        if type(one.array) is not np.ndarray:
            producers.await_gpu(one.array)
    if out is None:
        out = np.empty(plan.result.shape, producers.numpy_dtype(plan.result.dtype))
        addresses.insert(OUT, out.__array_interface__["data"][0])
    if plan.compiled.scratch_bytes:
        scratch = np.empty(plan.compiled.scratch_bytes, np.uint8)
        addresses.append(scratch.__array_interface__["data"][0])
    plan.compiled.run(0, addresses)
    return out


def _run_on_gpu(plan: ArrayPlan, arrays: list[Described], addresses: list[int], out: Any) -> Any:
    """Launch on x's stream, which orders the kernel with its producer's work before and after."""
    x, (launch, scratch_bytes) = arrays[0], plan.compiled
    streams, owners = [one.stream for one in arrays if one.stream], [one.array for one in arrays]
    stream = streams[0] if streams else producers.LEGACY_STREAM
    with backends.gpu(x.device).device:
        if out is None:
            out, address, own_stream = producers.empty_like(x.array, plan.result, stream)
            addresses.insert(OUT, address)
            streams.append(own_stream)
            owners.append(out)
        if not scratch_bytes and streams.count(stream) == len(streams):
            launch(stream, addresses)
        else:
            _launch_with_care(plan.compiled, addresses, stream, set(streams), owners)
        producers.keep_alive(owners, stream)
    return out


def _launch_with_care(
    compiled: program.Program,
    addresses: list[int],
    stream: int,
    streams: set[int],
    owners: list[Any],
) -> None:
    """With scratch, which is added to `owners`, and in order with the other arrays' `streams`."""
    driver, (launch, scratch_bytes) = backends.cuda_driver(), compiled
    # A graph outlives this call, so it must own its scratch.
    in_graph = scratch_bytes and driver.is_capturing(stream)
    if in_graph:
        addresses.append(driver.allocate(scratch_bytes, stream))
    elif scratch_bytes:
        words = operands.dense_view("scratch", "float32", (operands.ceil_div(scratch_bytes, 4),))
        scratch, address, own_stream = producers.empty_like(owners[0], words, stream)
        addresses.append(address)
        streams.add(own_stream)
        owners.append(scratch)
    for other in streams:
        driver.order(other, stream)
    launch(stream, addresses)
    if in_graph:
        driver.free(addresses[-1], stream)
    for other in streams:
        driver.order(stream, other)
