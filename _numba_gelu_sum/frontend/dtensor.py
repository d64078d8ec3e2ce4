"""DTensor's rules for both operators. Importing this registers them, and is slow.

No rule takes a partial x, since GELU is not linear: DTensor reduces it first.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from torch.distributed.tensor import Partial, Placement, Replicate, Shard
from torch.distributed.tensor.experimental import register_sharding

from . import arguments, operators


def _placements(
    rank: int, divisor: int | None, dim: Sequence[int], keepdim: bool, form: str
) -> Iterator[tuple[Placement, Placement]]:
    """Each way to place x, with the placement of the result that follows from it."""
    dims = arguments.request(rank, dim, keepdim, False, form).dims
    yield Replicate(), Replicate()
    for d in range(rank):
        if d not in dims:
            yield Shard(d), Shard(d if keepdim else d - sum(reduced < d for reduced in dims))
        elif divisor is not None:  # otherwise each shard would divide by its own count
            yield Shard(d), Partial()


def _forward(x: Any, *options: Any) -> list[Any]:
    return [
        ([result], [placed, *[None] * len(options)])
        for placed, result in _placements(x.ndim, *options[:-1])
    ]


def _backward(incoming: Any, x: Any, *options: Any) -> list[Any]:
    return [
        ([placed], [Replicate() if result.is_partial() else result, placed, *[None] * len(options)])
        for placed, result in _placements(x.ndim, *options)
    ]


register_sharding(operators.gelu_reduce)(_forward)
register_sharding(operators.gelu_reduce_backward)(_backward)
