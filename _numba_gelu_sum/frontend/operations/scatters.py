"""`gelu_scatter_sum` and `gelu_scatter_mean`: the operation of `segments`, with indices."""

from typing import Any

from torch import Tensor

from ..arguments import check_dense, checked_size, may_hold
from ..grouping import Grouping, check_index, grouped, within_range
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
    if not isinstance(index, Grouping) or not (source is None or isinstance(source, Grouping)):
        index, source = _from_plain(x, index, size, source)
    # In the order of the operator's schema, so that every route saves them alike for a checkpoint.
    arrays = {"x": x, "offsets": index._offsets, "index": index._index, "order": index._order}
    if isinstance(source, Grouping):
        arrays["source"], arrays["source_order"] = source._index, source._order
        arrays["source_offsets"] = source._offsets
    elif source is not None:  # only x's gradient needs it sorted
        arrays["source"] = source
    mean, approximate, empty, dtype = options
    return segments.reduce(arrays, weight, bias, mean, approximate, False, empty, dtype)


def _from_plain(x: Tensor, index: Any, size: Any, source: Any) -> tuple[Grouping, Any]:
    """Both are checked together, so that a GPU is waited for once."""
    check_dense(x, "x")
    segments.check_rows(x.shape)
    given = {"index": index, "source": source} if source is not None else {"index": index}
    plain = {name: one for name, one in given.items() if not isinstance(one, Grouping)}
    for name, one in plain.items():
        check_index(one, name)
        if one.device != x.device:
            raise ValueError(f"{name} must be on {x.device}, as x is, got {one.device}")
    if len(plain) == 2:
        segments.check_edges(source.shape, index.shape[0], "source")
    size = checked_size(size) if "index" in plain else 0
    checked = within_range(plain.get("index"), size, plain.get("source"), x.shape[0])
    index = grouped(checked[0], size) if "index" in plain else index
    return index, checked[1] if "source" in plain else source
