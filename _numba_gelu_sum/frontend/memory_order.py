"""The strides that `torch.empty_like` gives, worked out so that a trace can follow them."""

from ..core.operands import is_dense


def strides_like(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[int, ...]:
    """A dense tensor keeps its own. Any other keeps the order of its axes, and loses its gaps."""
    if 0 in shape or is_dense(shape, strides, 1):
        return strides
    inner_first = [*reversed(range(len(shape)))]
    for end in range(1, len(shape)):  # an insertion sort, which expanded axes take no part in
        at = end
        for place in reversed(range(end)):
            moving, other = inner_first[at], inner_first[place]
            if strides[moving] == 0 or strides[other] == 0:
                continue
            if strides[moving] > strides[other]:
                break
            if strides[moving] < strides[other] or shape[moving] < shape[other]:
                inner_first[place], inner_first[at], at = moving, other, place
    result, stride = [0] * len(shape), 1
    for d in inner_first:
        result[d], stride = stride, stride * shape[d]
    return tuple(result)
