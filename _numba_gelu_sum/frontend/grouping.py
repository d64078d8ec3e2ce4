"""A graph's indices, checked and sorted. Two operators keep that whole when it is traced."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from . import indices, operators
from .arguments import check_edges, checked_size
from .indices import BOTH, Ends, Limits, Started, check_index, finish_check, launch, repeat, sort
from .tensors import can_launch_directly, exporting_to_onnx
from .unfused import in_range


# It is not frozen, because libraries such as Lightning copy a dataclass by assigning its fields.
@dataclass(eq=False, repr=False)
class Grouping:
    """An index, with its edges listed by the row that they name. `group` makes one."""

    __module__ = "numba_gelu_sum"  # pickles name the public module, and these fields
    _index: Tensor
    _order: Tensor
    _offsets: Tensor  # into the order

    @property
    def size(self) -> int:
        return self._offsets.shape[0] - 1

    @property
    def device(self) -> torch.device:
        return self._index.device

    def to(self, device: Any, non_blocking: bool = False) -> "Grouping":
        return self._moved(lambda part: part.to(device=device, non_blocking=non_blocking))

    def cpu(self) -> "Grouping":
        return self.to("cpu")

    def cuda(self, device: Any = None, non_blocking: bool = False) -> "Grouping":
        return self._moved(lambda part: part.cuda(device, non_blocking))

    def pin_memory(self) -> "Grouping":
        return self._moved(Tensor.pin_memory)

    def _moved(self, move: Callable[[Tensor], Tensor]) -> "Grouping":
        return Grouping(move(self._index), move(self._order), move(self._offsets))

    def __repr__(self) -> str:
        return f"Grouping(edges={self._index.shape[0]}, size={self.size}, device='{self.device}')"


torch.export.register_dataclass(Grouping, serialized_type_name="numba_gelu_sum.Grouping")
torch.serialization.add_safe_globals([Grouping])  # the kernels are safe whatever one holds


def group(index: Any, size: Any) -> Grouping:
    ends, limits = {"index": index}, (checked_size(size), 0)
    copy, _, order, offsets, found_fault = start_grouping(ends, limits, None)
    if found_fault:
        finish_check(found_fault, ends, limits)
    return Grouping(copy, order, offsets)


def start_grouping(ends: Ends, limits: Limits, device: torch.device | None) -> Started:
    """Both ends are checked together, so that a GPU is waited for once. The device is x's."""
    if not is_dynamo_compiling() and (started := repeat(ends, limits, (device,))):
        return started
    for name, one in ends.items():
        check_index(one, name)
        if device is not None and one.device != device:
            raise ValueError(f"{name} must be on {device}, as x is, got {one.device}")
    index, source, (size, rows) = ends.get("index"), ends.get("source"), limits
    if index is not None and source is not None:
        check_edges(source.shape, index.shape[0], "source")
    if _launches_directly([*ends.values()]):
        return launch(BOTH, ends, limits, (device,))
    copy, source = (_looked_up if exporting_to_onnx() else check_indices)(index, size, source, rows)
    order, offsets = (None, None) if index is None else order_and_offsets(copy, size)
    return [copy, source, order, offsets, None]


def order_and_offsets(index: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Of an index that has been checked."""
    if _launches_directly([index]):
        return sort(index, size)
    return (_counted if exporting_to_onnx() else sort_edges)(index, size)


def _launches_directly(given: list[Tensor]) -> bool:
    return not is_dynamo_compiling() and indices.has_kernel(given[0]) and can_launch_directly(given)


def _looked_up(index: Any, size: int, source: Any, rows: int) -> tuple[Tensor, ...]:
    """The check in operations that ONNX has."""
    index = None if index is None else in_range(index, size)
    return indices.narrowed(index, size, None if source is None else in_range(source, rows), rows)


def _counted(index: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """The sort in operations that ONNX has."""
    rows, edges = index.long(), torch.arange(index.shape[0], device=index.device)
    counts = rows.new_zeros(size + 1).scatter_add(0, rows + 1, torch.ones_like(rows))
    return (rows * index.shape[0] + edges).argsort().int(), counts.cumsum(0).int()


check_indices = operators.define_helper(
    "check_indices(Tensor? index, SymInt size, Tensor? source, SymInt rows) -> (Tensor, Tensor)",
    indices.check,
    indices.narrowed,
    _looked_up,
    torch.Tag.cudagraph_unsafe,
)
sort_edges = operators.define_helper(
    "sort_edges(Tensor index, SymInt size) -> (Tensor, Tensor)", sort, _counted, _counted
)
