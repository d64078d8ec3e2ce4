"""`gelu_scatter_sum` and `gelu_scatter_mean`: sums over segments of edges sorted by index."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..frontend.checks import check_dense, checked_size, may_hold
from .indices import finish_check, start_grouping
from .segments import check_rows, reduce_segments


# It is not frozen, because libraries such as Lightning copy a dataclass by assigning its fields.
@dataclass(eq=False, repr=False)
class Grouping:
    """An index, with its edges listed by the row that they name. `group` makes one."""

    __module__ = "numba_gelu_sum"  # Pickles hold this name and those of the fields.
    _index: Tensor
    _order: Tensor
    _offsets: Tensor  # where each row's edges start in `_order`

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
torch.serialization.add_safe_globals([Grouping])  # The kernels are safe whatever it holds.


def group(index: Any, size: Any) -> Grouping:
    ends, limits = {"index": index}, (checked_size(size), 0)
    copy, _, order, offsets, found_fault = start_grouping(ends, limits, None)
    if found_fault:
        finish_check(found_fault, ends, limits)
    return Grouping(copy, order, offsets)


def scatter(
    x: Any,
    index: Any,
    size: Any,
    source: Any,
    weight: Any,
    bias: Any,
    options: tuple[bool, Any, float, Any],
) -> Tensor:
    """Group any plain indices, and sum. `options` is (mean, approximate, empty, dtype)."""
    if type(x) is not Tensor and (not isinstance(x, Tensor) or hasattr(x, "device_mesh")):
        raise TypeError(f"x must be a tensor on one device, got {type(x).__name__}")
    ungrouped, found_fault = {}, None
    if isinstance(index, Grouping):
        if size is not None and not may_hold((size := checked_size(size)) == index.size):
            raise ValueError(f"size must be the grouping's, {index.size}, got {size}")
        size, parts = 0, (index._index, index._order, index._offsets)
    else:
        ungrouped["index"], size = index, checked_size(size)
    if source is not None and not isinstance(source, Grouping):
        ungrouped["source"] = source
    if ungrouped:
        check_dense(x, "x")
        check_rows(shape := x.shape)
        limits = size, shape[0]
        copy, source_copy, order, offsets, found_fault = start_grouping(ungrouped, limits, x.device)
        parts = (copy, order, offsets) if "index" in ungrouped else parts
        source = source_copy if "source" in ungrouped else source

    # A checkpoint needs every route to save these alike, so they follow the operator's schema.
    arrays = {"x": x, "offsets": parts[2], "index": parts[0], "order": parts[1]}
    if isinstance(source, Grouping):
        arrays["source"], arrays["source_order"] = source._index, source._order
        arrays["source_offsets"] = source._offsets
    elif source is not None:  # Only x's gradient needs the source sorted, so that can wait.
        arrays["source"] = source
    mean, approximate, empty, dtype = options
    if not found_fault:
        return reduce_segments(arrays, weight, bias, mean, approximate, False, empty, dtype)
    try:  # The sum is queued first, so that the GPU has work while the host waits for the check.
        return reduce_segments(arrays, weight, bias, mean, approximate, False, empty, dtype)
    finally:
        finish_check(found_fault, ungrouped, limits)
