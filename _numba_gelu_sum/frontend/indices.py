"""Checks and sorts a graph's indices, as plain tensors: the kernels of `grouping`'s operators.

On a GPU one launch checks both ends of the edges and, unless the graph is large, sorts one. All
else is left to PyTorch.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, int32, int64

from ..core.dynamic import DynamicPlanner
from ..cuda.grouping.plan import End, can_sort, plan
from . import backends, plans, tensors
from .arguments import MOST_ROWS
from .torch_internals import allocate_on_gpu, current_device, current_stream, entry_point

_STRIDES = (1,)


def has_kernel(index: Tensor) -> bool:
    return index.is_cuda and not torch.version.hip


def check(index: Tensor | None, size: int, source: Tensor | None, rows: int) -> tuple[Any, Any]:
    """Copies of both as int32, once they are known to lie below `size` and `rows`."""
    either: Any = source if index is None else index
    if has_kernel(either):
        *copies, _, _, found_fault = launch(index, size, source, rows, True, False)
        finish_check(found_fault, index, size, source, rows)
        return narrowed(copies[0], size, copies[1], rows, copy=False)
    for name, one, limit in (("index", index, size), ("source", source, rows)):
        if one is not None:
            _describe(one, name, limit)
            _check_values(one, name, limit)
    return narrowed(index, size, source, rows)


def narrowed(index: Any, size: int, source: Any, rows: int, copy: bool = True) -> tuple[Any, Any]:
    """An operator cannot return None, so an absent one is empty."""
    either = source if index is None else index
    both = [either.new_empty(0) if one is None else one for one in (index, source)]
    return both[0].to(int32, copy=copy), both[1].to(int32, copy=copy)


@entry_point
def sort(index: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """The edges in the order of their rows, and the offset of each row in that order."""
    if has_kernel(index):
        return launch(index, size, None, 0, False, True)[2:4]
    return _sort_with_pytorch(index, size)


@entry_point
def launch(
    index: Tensor | None, size: int, source: Tensor | None, rows: int, checks: bool, sorts: bool
) -> tuple[Any, Any, Any, Any, Any]:
    """Both copies, the order, the offsets, and what `finish_check` needs. This does not wait."""
    either: Any = source if index is None else index
    if (device := either.get_device()) != current_device():
        with torch.cuda.device(device):
            return launch(index, size, source, rows, checks, sorts)
    address, edges, stride, is_long = _describe(index, "index", size)
    source_address, source_edges, source_stride, source_is_long = _describe(source, "source", rows)
    key = launch, device, is_long, source_is_long, checks, sorts
    if not (known := plans.classes.get(key)):
        plans.add(key, *(known := (DynamicPlanner(functools.partial(_plan, *key[1:])),)))
    sizes = edges, stride, size, source_edges, source_stride, rows
    gpu, commands, checkers, sorts_too = known[0].plan(sizes, (), 0)

    made: list[Any] = [None] * 4
    if checks and index is not None:
        made[0] = allocate_on_gpu((edges,), _STRIDES, int32)
    if checks and source is not None:
        made[1] = allocate_on_gpu((source_edges,), _STRIDES, int32)
    if sorts_too:
        made[2] = allocate_on_gpu((edges,), _STRIDES, int32)
        made[3] = allocate_on_gpu((size + 1,), _STRIDES, int32)
    addresses = [address, source_address, *[0 if one is None else one.data_ptr() for one in made]]
    found_fault = None
    if checks:
        found_fault = gpu.start_check(commands, checkers, current_stream(device), addresses)
    elif sorts_too:
        gpu.run(commands, current_stream(device), [0, *addresses])
    if sorts and not sorts_too:
        made[2:] = _sort_with_pytorch(made[0] if checks else either, size)
    return made[0], made[1], made[2], made[3], found_fault


@entry_point
def finish_check(
    found_fault: Callable[[], bool], index: Any, size: int, source: Any, rows: int
) -> None:
    """Wait for the check alone. Work that was queued behind it is safe whatever it finds."""
    if found_fault():
        for name, one, limit in (("index", index, size), ("source", source, rows)):
            if one is not None:
                _check_values(one, name, limit)
        raise ValueError("index and source must not change while a call reads them")


def _plan(
    device: int, is_long: bool, source_is_long: bool, checks: bool, sorts: bool, sizes: Any, *_: Any
) -> tuple[Any, ...]:
    gpu, index = backends.gpu(device), End._make((*sizes[:3], is_long))
    sorts = sorts and bool(can_sort(index, gpu.tuning))
    if not (checks or sorts):
        return gpu, (), 0, False
    planned = plan(index, End._make((*sizes[3:], source_is_long)), checks, sorts, gpu.tuning)
    command = gpu.load(planned, [(k, 0) for k in range(len(planned.operands))])
    return gpu, (command,), planned.arguments.checkers, sorts


def _describe(index: Tensor | None, name: str, limit: int) -> tuple[int, int, int, bool]:
    """Its address, length and stride in bytes, and whether it is int64."""
    if index is None:
        return 0, 0, 0, False
    (edges,), (stride,), address, dtype = index.shape, index.stride(), index.data_ptr(), index.dtype
    if dtype is not int64 and dtype is not int32:  # anyone can call an operator
        raise TypeError(f"{name} must be int32 or int64, got {dtype}")
    if edges > MOST_ROWS or not 0 <= limit <= MOST_ROWS:
        raise ValueError(f"{name} must have at most {MOST_ROWS:,} edges and rows")
    itemsize = 8 if dtype is int64 else 4
    start = index.storage_offset() * itemsize
    end = start + ((edges - 1) * stride + 1) * itemsize
    if address <= start or address % itemsize or end > index.untyped_storage().nbytes():
        tensors.check_memory({name: index})  # it names the fault, if there is one
    return address, edges, stride * itemsize, dtype is int64


def _check_values(index: Tensor, name: str, limit: int) -> None:
    low, high = index.aminmax() if len(index) else (0, -1)
    if int(low) < 0 or int(high) >= limit:
        at = int(((index < 0) | (index >= limit)).nonzero()[0])
        raise ValueError(f"{name} must lie in range({limit}), got {name}[{at}] = {int(index[at])}")


def _sort_with_pytorch(index: Tensor, size: int) -> tuple[Tensor, Tensor]:
    in_order, order = index.sort(stable=True)
    rows = torch.arange(size + 1, dtype=index.dtype, device=index.device)
    return order.int(), torch.searchsorted(in_order, rows, out_int32=True)
