"""Checks and sorts a graph's indices. A tracer sees the check and the sort as one operator each.

The *ends* of the edges are `index`, which names rows of the result, and `source`, which names rows
of x. On a GPU one launch checks both and, unless the graph is large, sorts the edges by `index`.
Its plans are cached by call class, as in `frontend.tensors`. PyTorch does everything else.
"""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor, int32
from torch.compiler import is_dynamo_compiling

from ..cuda.grouping import EdgeIndex, can_sort, plan
from ..frontend import backends, library, plan_cache, tensors, torch_internals
from ..frontend.checks import INDEX, MAX_ROWS, check_dense, check_edges, dtype_name
from ..frontend.plan_cache import DynamicPlanner
from ..frontend.tensors import can_launch_directly, exporting_to_onnx
from ..frontend.torch_internals import (
    allocate_on_gpu,
    current_device,
    current_stream,
    in_a_mode,
    opaque_to_dynamo,
)
from ..frontend.unfused import in_range

Ends = dict[str, Any]  # "index", "source" or both
Limits = tuple[int, int]  # the number of rows that `index` and `source` each choose from
# int32 copies of both ends, the order, the offsets, and any `found_fault` for `finish_check`.
Started = list[Any]
_CHECK, _SORT, _CHECK_AND_SORT = (True, False), (False, True), (True, True)  # the kernel's tasks


def start_grouping(ends: Ends, limits: Limits, device: torch.device | None) -> Started:
    """Check both ends together, so as to wait for a GPU once, and sort. `device` is x's."""
    if not is_dynamo_compiling() and (started := _launch_again(ends, limits, (device,))):
        return started
    for name, end in ends.items():
        _check_index(end, name)
        if device is not None and end.device != device:
            raise ValueError(f"{name} must be on {device}, as x is, got {end.device}")
    index, source, (size, rows) = ends.get("index"), ends.get("source"), limits
    if index is not None and source is not None:
        check_edges(source.shape, index.shape[0], "source")
    if _launches_directly([*ends.values()]):
        return _launch(_CHECK_AND_SORT, ends, limits, (device,))
    check = _check_for_onnx if exporting_to_onnx() else check_indices
    copy, source = check(index, size, source, rows)
    order, offsets = (None, None) if index is None else order_and_offsets(copy, size)
    return [copy, source, order, offsets, None]


@opaque_to_dynamo
def finish_check(found_fault: Callable[[], bool], ends: Ends, limits: Limits) -> None:
    """Wait for the check alone. Work that was queued behind it is safe whatever it finds."""
    if found_fault():
        _check_values(ends, limits)
        raise ValueError("index and source must not change while a call reads them")


def order_and_offsets(index: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Sort a checked index: give the edges in the order of their rows, and each row's offset."""
    if _launches_directly([index]):
        return _sort(index, size)
    return (_sort_for_onnx if exporting_to_onnx() else sort_edges)(index, size)


def is_on_nvidia_gpu(index: Tensor) -> bool:
    return index.is_cuda and not torch.version.hip


def _launches_directly(given: list[Tensor]) -> bool:
    return not is_dynamo_compiling() and is_on_nvidia_gpu(given[0]) and can_launch_directly(given)


# ---- The checks ----


def _check_index(index: Any, argument: str) -> None:
    if not isinstance(index, Tensor) or hasattr(index, "device_mesh"):
        raise TypeError(f"{argument} must be a tensor on one device, got {type(index).__name__}")
    check_dense(index, argument)
    dtype_name(index.dtype, argument, INDEX)
    if index.dim() != 1:
        raise ValueError(f"{argument} must be 1-d, got shape {tuple(index.shape)}")


def _check_ends(ends: Ends) -> None:
    """Anyone can call an operator directly, so its kernel checks the tensors again."""
    for name, end in ends.items():
        _check_index(end, name)
    if len({end.device for end in ends.values()}) > 1:
        raise ValueError(f"source must be on {ends['index'].device}, as index is")
    tensors.check_memory(ends)


def _check_limits(*numbers: int) -> None:
    for number in numbers:
        if number < 0:
            raise ValueError(f"size must not be negative, got {number}")
        if number > MAX_ROWS:
            raise ValueError(f"size and the edges must number at most {MAX_ROWS:,}, got {number}")


def _check_values(ends: Ends, limits: Limits) -> None:
    for name, end in ends.items():
        (low, high), limit = end.aminmax() if len(end) else (0, -1), limits[name == "source"]
        if int(low) < 0 or int(high) >= limit:
            at = int(((end < 0) | (end >= limit)).nonzero()[0])
            raise ValueError(
                f"{name} must lie in range({limit}), got {name}[{at}] = {int(end[at])}"
            )


# ---- The GPU's kernel ----


@opaque_to_dynamo
def _launch(task: tuple[bool, bool], ends: Ends, limits: Limits, key: Hashable = None) -> Started:
    """Launch without waiting. `key` joins the cache key, so that `_launch_again` finds the plan."""
    cache_key, given = (task, key, *ends), [*ends.values()]
    if not (ready := tensors.find_plan(cache_key, given, None, limits)):
        ready = tensors.find_plan(cache_key, given, [new := _IndexClass(ends, *task)], limits)
        plan_cache.add_class(cache_key, new)
    return _run(ready, ends, limits)


@opaque_to_dynamo
def _launch_again(ends: Ends, limits: Limits, key: Hashable) -> Started | None:
    """Check and sort, if tensors like these passed the argument checks under `key`. Else None."""
    if type(limits[0]) is not int or type(limits[1]) is not int or in_a_mode():
        return None
    ready = tensors.find_plan((_CHECK_AND_SORT, key, *ends), [*ends.values()], None, limits)
    return ready and _run(ready, ends, limits)


class _Plan(NamedTuple):
    commands: Any
    checkers: int
    shapes: Any  # the four results' shapes, with None for each that the kernel does not write
    sorts_in_pytorch: bool
    extents: Any  # the storage that each end needs, which `tensors.find_plan` checks


class _IndexClass:
    """The calls that differ only in their sizes, strides and addresses."""

    def __init__(self, ends: Ends, checks: bool, sorts: bool) -> None:
        _check_ends(ends)
        self.checks, self.sorts = checks, sorts and "index" in ends
        self.itemsizes = {name: end.itemsize for name, end in ends.items()}
        self.matches = torch_internals.tensor_guard(*ends.values())
        self.device = next(iter(ends.values())).get_device()
        self.gpu, self.plan = backends.gpu(self.device), DynamicPlanner(self._plan).plan

    def _plan(self, *layouts: Any) -> _Plan:
        ends, extents, tuning = {}, [], self.gpu.tuning
        limits = dict(zip(("index", "source"), layouts[-3], strict=True))
        for k, (name, itemsize) in enumerate(self.itemsizes.items()):
            (edges,), (stride,), misalignment = layouts[3 * k : 3 * k + 3]
            _check_limits(limits[name], edges)
            if misalignment % itemsize:
                raise ValueError(f"{name} must have aligned elements")
            ends[name] = EdgeIndex(edges, stride * itemsize, limits[name], itemsize == 8)
            extents += [(k, itemsize, ((edges - 1) * stride + 1) * itemsize)] if edges else []
        index, source = ends.get("index", EdgeIndex()), ends.get("source", EdgeIndex())
        sorts = self.sorts and bool(can_sort(index, tuning))
        shapes = [(ends[n].edges,) if self.checks and n in ends else None for n in limits]
        shapes += [(index.edges,), (index.rows + 1,)] if sorts else [None, None]
        planned = plan(index, source, self.checks, sorts, tuning)
        # A call gives the addresses of the status, of each end that it has, and of the results.
        positions = [0, 1, len(ends), *range(len(ends) + 1, len(ends) + 5)]
        commands = [self.gpu.load(planned, [(k, 0) for k in positions])] if any(shapes) else []
        return _Plan(
            commands, planned.arguments.checkers, shapes, self.sorts and not sorts, extents
        )


def _run(ready: Any, ends: Ends, limits: Limits) -> Started:
    call_class, (commands, checkers, shapes, sorts_in_pytorch, _), addresses = ready
    if (device := call_class.device) != current_device():
        with torch.cuda.device(device):
            return _run(ready, ends, limits)
    started: Started = [None] * 5
    for k, shape in enumerate(shapes):
        if shape:
            started[k] = allocate_on_gpu(shape, (1,), int32)
        addresses.append(started[k].data_ptr() if shape else 0)
    stream = current_stream(device)
    if call_class.checks:
        started[4] = call_class.gpu.start_check(commands, checkers, stream, addresses)
    else:
        call_class.gpu.run(commands, stream, [0, *addresses])
    if sorts_in_pytorch:
        index = started[0] if call_class.checks else ends["index"]
        started[2:4] = _sort_with_pytorch(index, limits[0])
    return started


# ---- The two operators ----


def _check_and_wait(
    index: Tensor | None, size: int, source: Tensor | None, rows: int
) -> tuple[Any, Any]:
    """Return int32 copies of both ends, once their values are known to be in range."""
    ends = {name: end for name, end in (("index", index), ("source", source)) if end is not None}
    if not is_on_nvidia_gpu(next(iter(ends.values()))):
        _check_ends(ends)
        _check_limits(size, rows, *map(len, ends.values()))
        _check_values(ends, (size, rows))
        return _as_int32(index, size, source, rows)
    index, source, _, _, found_fault = _launch(_CHECK, ends, (size, rows))
    finish_check(found_fault, ends, (size, rows))
    return _as_int32(index, size, source, rows, copy=False)


def _as_int32(index: Any, size: int, source: Any, rows: int, copy: bool = True) -> tuple[Any, Any]:
    """This is also the fake kernel. An operator cannot return None, so an absent end is empty."""
    either = source if index is None else index
    both = [either.new_empty(0) if end is None else end for end in (index, source)]
    return both[0].to(int32, copy=copy), both[1].to(int32, copy=copy)


@opaque_to_dynamo
def _sort(index: Tensor, size: int) -> tuple[Tensor, Tensor]:
    if not is_on_nvidia_gpu(index):
        return _sort_with_pytorch(index, size)
    _, _, order, offsets, _ = _launch(_SORT, {"index": index}, (size, 0))
    return order, offsets


def _sort_with_pytorch(index: Tensor, size: int) -> tuple[Tensor, Tensor]:
    in_order, order = index.sort(stable=True)
    rows = torch.arange(size + 1, dtype=index.dtype, device=index.device)
    return order.int(), torch.searchsorted(in_order, rows, out_int32=True)


def _check_for_onnx(index: Any, size: int, source: Any, rows: int) -> tuple[Tensor, ...]:
    """`check_indices` in operations that ONNX has."""
    index = None if index is None else in_range(index, size)
    return _as_int32(index, size, None if source is None else in_range(source, rows), rows)


def _sort_for_onnx(index: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """`sort_edges` in operations that ONNX has."""
    rows, edges = index.long(), torch.arange(index.shape[0], device=index.device)
    counts = rows.new_zeros(size + 1).scatter_add(0, rows + 1, torch.ones_like(rows))
    return (rows * index.shape[0] + edges).argsort().int(), counts.cumsum(0).int()


check_indices = library.define_helper(
    "check_indices(Tensor? index, SymInt size, Tensor? source, SymInt rows) -> (Tensor, Tensor)",
    _check_and_wait,
    _as_int32,
    _check_for_onnx,
    torch.Tag.cudagraph_unsafe,
)
sort_edges = library.define_helper(
    "sort_edges(Tensor index, SymInt size) -> (Tensor, Tensor)",
    _sort,
    _sort_for_onnx,
    _sort_for_onnx,
)
