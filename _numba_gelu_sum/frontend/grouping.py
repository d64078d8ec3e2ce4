"""A graph's indices, checked and sorted by PyTorch. Two operators keep that whole when traced."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from . import operators, tensors
from .arguments import INDEX, MOST_ROWS, check_dense, checked_size, dtype_name
from .tensors import exporting_to_onnx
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
    check_index(index, "index")
    size = checked_size(size)
    return grouped(within_range(index, size, None, 0)[0], size)


def check_index(index: Any, argument: str) -> None:
    if not isinstance(index, Tensor) or hasattr(index, "device_mesh"):
        raise TypeError(f"{argument} must be a tensor on one device, got {type(index).__name__}")
    check_dense(index, argument)
    dtype_name(index.dtype, argument, INDEX)
    if index.dim() != 1:
        raise ValueError(f"{argument} must be 1-d, got shape {tuple(index.shape)}")


def within_range(index: Tensor | None, size: int, source: Tensor | None, rows: int) -> Any:
    """Copies of both as int32, once they are known to lie below `size` and `rows`."""
    return (_looked_up if exporting_to_onnx() else check_indices)(index, size, source, rows)


def grouped(index: Tensor, size: int) -> Grouping:
    """Of an index that is `within_range`."""
    return Grouping(index, *(_counted if exporting_to_onnx() else sort_edges)(index, size))


def _checked(index: Tensor | None, size: int, source: Tensor | None, rows: int) -> Any:
    limits = {"index": size, "source": rows}
    given = {name: one for name, one in (("index", index), ("source", source)) if one is not None}
    tensors.check_memory(given)
    copies = _narrowed(index, size, source, rows)
    extremes: list[Tensor] = []
    for name, one in given.items():
        if max(len(one), limits[name]) > MOST_ROWS:
            raise ValueError(f"{name} must have at most {MOST_ROWS:,} edges and rows")
        if one.is_cuda and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                f"{name} cannot be checked while a CUDA graph is captured: call group() beforehand"
            )
        extremes += one.aminmax() if len(one) else ()
    found = torch.stack(extremes).tolist() if extremes else []  # the one wait
    for (name, one), low, high in zip(given.items(), found[::2], found[1::2], strict=False):
        if low < 0 or high >= limits[name]:
            at = int(((one < 0) | (one >= limits[name])).nonzero()[0])
            raise ValueError(
                f"{name} must lie in range({limits[name]}), got {name}[{at}] = {int(one[at])}"
            )
    return copies


def _narrowed(index: Any, size: int, source: Any, rows: int) -> tuple[Tensor, ...]:
    """An operator cannot return None, so an absent one is empty."""
    either = source if index is None else index
    both = [either.new_empty(0) if one is None else one for one in (index, source)]
    return both[0].to(torch.int32, copy=True), both[1].to(torch.int32, copy=True)


def _looked_up(index: Any, size: int, source: Any, rows: int) -> tuple[Tensor, ...]:
    """The check in operations that ONNX has."""
    index = None if index is None else in_range(index, size)
    return _narrowed(index, size, None if source is None else in_range(source, rows), rows)


def _sorted(index: Tensor, size: int) -> tuple[Tensor, Tensor]:
    in_order, order = index.sort(stable=True)
    rows = torch.arange(size + 1, dtype=index.dtype, device=index.device)
    return order.int(), torch.searchsorted(in_order, rows, out_int32=True)


def _counted(index: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """The same in operations that ONNX has."""
    rows, edges = index.long(), torch.arange(index.shape[0], device=index.device)
    counts = rows.new_zeros(size + 1).scatter_add(0, rows + 1, torch.ones_like(rows))
    return (rows * index.shape[0] + edges).argsort().int(), counts.cumsum(0).int()


check_indices = operators.define_helper(
    "check_indices(Tensor? index, SymInt size, Tensor? source, SymInt rows) -> (Tensor, Tensor)",
    _checked,
    _narrowed,
    _looked_up,
    torch.Tag.cudagraph_unsafe,
)
sort_edges = operators.define_helper(
    "sort_edges(Tensor index, SymInt size) -> (Tensor, Tensor)", _sorted, _counted, _counted
)
