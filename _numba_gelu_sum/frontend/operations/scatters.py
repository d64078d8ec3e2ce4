"""`gelu_scatter_sum` and `gelu_scatter_mean`: the operation of `segments`, with indices."""

from typing import Any

from torch import Tensor

from ..arguments import check_dense, checked_size, may_hold
from ..grouping import Grouping, start_grouping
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
    if type(x) is not Tensor and (not isinstance(x, Tensor) or hasattr(x, "device_mesh")):
        raise TypeError(f"x must be a tensor on one device, got {type(x).__name__}")
    plain, found_fault = {}, None
    if isinstance(index, Grouping):
        if size is not None and not may_hold((size := checked_size(size)) == index.size):
            raise ValueError(f"size must be the grouping's, {index.size}, got {size}")
        size, parts = 0, (index._index, index._order, index._offsets)
    else:
        plain["index"], size = index, checked_size(size)
    if source is not None and not isinstance(source, Grouping):
        plain["source"] = source
    if plain:
        check_dense(x, "x")
        segments.check_rows(shape := x.shape)
        limits = size, shape[0]
        copy, source_copy, order, offsets, found_fault = start_grouping(plain, limits, x.device)
        parts = (copy, order, offsets) if "index" in plain else parts
        source = source_copy if "source" in plain else source

    # In the order of the operator's schema, so that every route saves them alike for a checkpoint.
    arrays = {"x": x, "offsets": parts[2], "index": parts[0], "order": parts[1]}
    if isinstance(source, Grouping):
        arrays["source"], arrays["source_order"] = source._index, source._order
        arrays["source_offsets"] = source._offsets
    elif source is not None:  # only x's gradient needs it sorted
        arrays["source"] = source
    mean, approximate, empty, dtype = options
    if not found_fault:
        return segments.reduce(arrays, weight, bias, mean, approximate, False, empty, dtype)
    try:  # the sum is queued first, so that the GPU has work while the host waits
        return segments.reduce(arrays, weight, bias, mean, approximate, False, empty, dtype)
    finally:
        finish_check(found_fault, plain, limits)
