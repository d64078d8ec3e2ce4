"""Checks and sorts a graph's indices, as plain tensors: the kernels of `grouping`'s operators.

On a GPU one launch checks both ends of the edges and, unless the graph is large, sorts one. Its
plans are kept by class, as those of `tensors` are. All else is left to PyTorch.
"""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor, int32

from ..core.dynamic import DynamicPlanner
from ..cuda.grouping.plan import End, can_sort, plan
from . import backends, plans, tensors, torch_internals
from .arguments import INDEX, MOST_ROWS, check_dense, dtype_name
from .torch_internals import allocate_on_gpu, current_device, current_stream, entry_point, in_a_mode

Ends = dict[str, Any]  # "index", "source" or both
Limits = tuple[int, int]  # the rows that each of those two may name
# Copies of both ends, the order, the offsets, and for a check what `finish_check` needs.
Started = list[Any]
_CHECK, _SORT, BOTH = (True, False), (False, True), (True, True)


def check_index(index: Any, argument: str) -> None:
    if not isinstance(index, Tensor) or hasattr(index, "device_mesh"):
        raise TypeError(f"{argument} must be a tensor on one device, got {type(index).__name__}")
    check_dense(index, argument)
    dtype_name(index.dtype, argument, INDEX)
    if index.dim() != 1:
        raise ValueError(f"{argument} must be 1-d, got shape {tuple(index.shape)}")


def has_kernel(index: Tensor) -> bool:
    return index.is_cuda and not torch.version.hip


def check(index: Tensor | None, size: int, source: Tensor | None, rows: int) -> tuple[Any, Any]:
    """Copies of both as int32, once they are known to lie below `size` and `rows`."""
    ends = {name: one for name, one in (("index", index), ("source", source)) if one is not None}
    if not has_kernel(next(iter(ends.values()))):
        _check_ends(ends)
        _check_limits(size, rows, *map(len, ends.values()))
        _check_values(ends, (size, rows))
        return narrowed(index, size, source, rows)
    index, source, _, _, found_fault = launch(_CHECK, ends, (size, rows))
    finish_check(found_fault, ends, (size, rows))
    return narrowed(index, size, source, rows, copy=False)


def narrowed(index: Any, size: int, source: Any, rows: int, copy: bool = True) -> tuple[Any, Any]:
    """An operator cannot return None, so an absent one is empty."""
    either = source if index is None else index
    both = [either.new_empty(0) if one is None else one for one in (index, source)]
    return both[0].to(int32, copy=copy), both[1].to(int32, copy=copy)


@entry_point
def sort(index: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """The edges in the order of their rows, and the offset of each row in that order."""
    if not has_kernel(index):
        return _sort_with_pytorch(index, size)
    _, _, order, offsets, _ = launch(_SORT, {"index": index}, (size, 0))
    return order, offsets


@entry_point
def launch(task: tuple[bool, bool], ends: Ends, limits: Limits, asker: Hashable = None) -> Started:
    """The task says whether to check, and whether to sort. This does not wait."""
    question, given = (task, asker, *ends), [*ends.values()]
    if not (ready := tensors.recall(question, given, None, limits)):
        ready = tensors.recall(question, given, [new := _IndexClass(ends, *task)], limits)
        plans.add(question, new)
    return _run(ready, ends, limits)


@entry_point
def repeat(ends: Ends, limits: Limits, asker: Hashable) -> Started | None:
    """`launch` for both tasks, if this asker has launched such tensors, and so has checked them."""
    if type(limits[0]) is not int or type(limits[1]) is not int or in_a_mode():
        return None
    ready = tensors.recall((BOTH, asker, *ends), [*ends.values()], None, limits)
    return ready and _run(ready, ends, limits)


@entry_point
def finish_check(found_fault: Callable[[], bool], ends: Ends, limits: Limits) -> None:
    """Wait for the check alone. Work that was queued behind it is safe whatever it finds."""
    if found_fault():
        _check_values(ends, limits)
        raise ValueError("index and source must not change while a call reads them")


class _Plan(NamedTuple):
    commands: Any
    checkers: int
    shapes: Any  # of the four results, or None for each that the kernel does not write
    needs_pytorch: bool  # to sort
    extents: Any  # for `tensors.recall`


class _IndexClass:
    """The calls that differ only in their sizes, strides and addresses."""

    def __init__(self, ends: Ends, checks: bool, sorts: bool) -> None:
        _check_ends(ends)
        self.checks, self.sorts = checks, sorts and "index" in ends
        self.itemsizes = {name: one.itemsize for name, one in ends.items()}
        self.recognises = torch_internals.recogniser(*ends.values())
        self.device = next(iter(ends.values())).get_device()
        self.gpu, self.plan = backends.gpu(self.device), DynamicPlanner(self._plan).plan

    def _plan(self, *layouts: Any) -> _Plan:
        ends, extents, tuning = {}, [], self.gpu.tuning
        limits = dict(zip(("index", "source"), layouts[-3], strict=True))
        for k, (name, itemsize) in enumerate(self.itemsizes.items()):
            (edges,), (stride,), phase = layouts[3 * k : 3 * k + 3]
            _check_limits(limits[name], edges)
            if phase % itemsize:
                raise ValueError(f"{name} must have aligned elements")
            ends[name] = End(edges, stride * itemsize, limits[name], itemsize == 8)
            extents += [(k, itemsize, ((edges - 1) * stride + 1) * itemsize)] if edges else []
        index, source = ends.get("index", End()), ends.get("source", End())
        sorts = self.sorts and bool(can_sort(index, tuning))
        shapes = [(ends[n].edges,) if self.checks and n in ends else None for n in limits]
        shapes += [(index.edges,), (index.rows + 1,)] if sorts else [None, None]
        planned = plan(index, source, self.checks, sorts, tuning)
        # A call gives the address of the verdicts, of each end that it has, and of the results.
        positions = [0, 1, len(ends), *range(len(ends) + 1, len(ends) + 5)]
        commands = [self.gpu.load(planned, [(k, 0) for k in positions])] if any(shapes) else []
        return _Plan(
            commands, planned.arguments.checkers, shapes, self.sorts and not sorts, extents
        )


def _run(ready: Any, ends: Ends, limits: Limits) -> Started:
    found, (commands, checkers, shapes, needs_pytorch, _), addresses = ready
    if (device := found.device) != current_device():
        with torch.cuda.device(device):
            return _run(ready, ends, limits)
    started: Started = [None] * 5
    for k, shape in enumerate(shapes):
        if shape:
            started[k] = allocate_on_gpu(shape, (1,), int32)
        addresses.append(started[k].data_ptr() if shape else 0)
    if found.checks:
        started[4] = found.gpu.start_check(commands, checkers, current_stream(device), addresses)
    else:
        found.gpu.run(commands, current_stream(device), [0, *addresses])
    if needs_pytorch:
        started[2:4] = _sort_with_pytorch(started[0] if found.checks else ends["index"], limits[0])
    return started


def _check_ends(ends: Ends) -> None:
    """Anyone can call an operator, so its kernel checks them too."""
    for name, one in ends.items():
        check_index(one, name)
    if len({one.device for one in ends.values()}) > 1:
        raise ValueError(f"source must be on {ends['index'].device}, as index is")
    tensors.check_memory(ends)


def _check_limits(*numbers: int) -> None:
    for number in numbers:
        if number < 0:
            raise ValueError(f"size must not be negative, got {number}")
        if number > MOST_ROWS:
            raise ValueError(f"size and the edges must number at most {MOST_ROWS:,}, got {number}")


def _check_values(ends: Ends, limits: Limits) -> None:
    for name, one in ends.items():
        (low, high), limit = one.aminmax() if len(one) else (0, -1), limits[name == "source"]
        if int(low) < 0 or int(high) >= limit:
            at = int(((one < 0) | (one >= limit)).nonzero()[0])
            raise ValueError(
                f"{name} must lie in range({limit}), got {name}[{at}] = {int(one[at])}"
            )


def _sort_with_pytorch(index: Tensor, size: int) -> tuple[Tensor, Tensor]:
    in_order, order = index.sort(stable=True)
    rows = torch.arange(size + 1, dtype=index.dtype, device=index.device)
    return order.int(), torch.searchsorted(in_order, rows, out_int32=True)
