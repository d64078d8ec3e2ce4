"""`gelu_scatter_sum` and `gelu_scatter_mean`: the operation of `segments`, with indices."""

from typing import Any

from torch import Tensor

from ..arguments import check_dense, checked_size, may_hold
from ..grouping import Grouping, check_index, start_grouping
from ..indices import finish_check
from . import segments


def reduce(
    x: Any,
    index: Any,
    size: Any,
    source: Any,
    weight: Any,
    bias: Any,
    options: tuple[bool, Any, float, Any],
) -> Tensor:
    """The options are `mean`, `approximate`, `empty` and `dtype`."""
    if not isinstance(x, Tensor) or hasattr(x, "device_mesh"):
        raise TypeError(f"x must be a tensor on one device, got {type(x).__name__}")
    if isinstance(index, Grouping) and size is not None:
        size = checked_size(size)
        if not may_hold(size == index.size):
            raise ValueError(f"size must be the grouping's, {index.size}, got {size}")
    if isinstance(index, Grouping) and (source is None or isinstance(source, Grouping)):
        return _reduce_grouped(x, index, source, weight, bias, options)
    plain_index, _, plain_source, _ = plain = _plain_ends(x, index, size, source)
    grouping, source_copy, found_fault = start_grouping(*plain)
    index = index if plain_index is None else grouping
    source = source if plain_source is None else source_copy
    if not found_fault:
        return _reduce_grouped(x, index, source, weight, bias, options)
    try:  # the sum is queued first, so that the GPU has work while the host waits
        return _reduce_grouped(x, index, source, weight, bias, options)
    finally:
        finish_check(found_fault, *plain)


def _reduce_grouped(
    x: Tensor, index: Grouping, source: Any, weight: Any, bias: Any, options: tuple[Any, ...]
) -> Tensor:
    # In the order of the operator's schema, so that every route saves them alike for a checkpoint.
    arrays = {"x": x, "offsets": index._offsets, "index": index._index, "order": index._order}
    if isinstance(source, Grouping):
        arrays["source"], arrays["source_order"] = source._index, source._order
        arrays["source_offsets"] = source._offsets
    elif source is not None:  # only x's gradient needs it sorted
        arrays["source"] = source
    mean, approximate, empty, dtype = options
    return segments.reduce(arrays, weight, bias, mean, approximate, False, empty, dtype)


def _plain_ends(x: Tensor, index: Any, size: Any, source: Any) -> tuple[Any, int, Any, int]:
    """Each end of the edges, or None if it is absent or grouped, and the rows that it may name."""
    check_dense(x, "x")
    segments.check_rows(shape := x.shape)
    if isinstance(index, Grouping):
        index, size = None, 0
    else:
        _check_end(index, "index", x)
        size = checked_size(size)
    if source is None or isinstance(source, Grouping):
        return index, size, None, shape[0]
    _check_end(source, "source", x)
    if index is not None:
        segments.check_edges(source.shape, index.shape[0], "source")
    return index, size, source, shape[0]


def _check_end(end: Any, name: str, x: Tensor) -> None:
    check_index(end, name)
    if end.device != x.device:
        raise ValueError(f"{name} must be on {x.device}, as x is, got {end.device}")
