"""DTensor's rules for the operators. Importing this registers them, and is slow.

No rule takes a partial input, since GELU is not linear: DTensor reduces it first.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import Partial, Placement, Replicate, Shard
from torch.distributed.tensor.experimental import register_sharding

from ..core.passes import Request
from . import arguments, operators, unfused
from .operators import Maybe


def forward(x: Tensor, weight: Maybe, bias: Maybe, request: Request, dtype: torch.dtype) -> Tensor:
    """A shard of a mean must divide by the count, or the weights, of the whole."""
    if request.divisor is not None:
        return operators.forward(x, weight, bias, request, dtype)
    if weight is None:
        count = math.prod([x.shape[d] for d in request.dims])
        return operators.forward(x, None, bias, request._replace(divisor=count), dtype)
    wide = torch.promote_types(x.dtype, torch.float32)
    sums = operators.forward(x, weight, bias, request._replace(divisor=1), wide)
    totals = unfused.total_weight(x, weight, request.dims, wide)
    for d in () if request.keepdim else reversed(request.dims):
        totals = totals.squeeze(d)  # DTensor may have no rule for several at once
    return (sums / totals).to(dtype)


def _placements(
    given: Mapping[str, Any], options: Sequence[Any]
) -> Iterator[tuple[dict[str, Placement], Placement]]:
    """Each way to place x, with the placements of the other inputs and the result that follow."""
    x, (divisor, dim, keepdim, form) = given["x"], options
    dims = arguments.request(x.ndim, dim, keepdim, False, form).dims
    inputs = {name: spec for name, spec in given.items() if name != "incoming"}

    def along(d: int, spec: Any) -> Placement:
        own = d - x.ndim + spec.ndim
        return Shard(own) if own >= 0 and spec.shape[own] == x.shape[d] else Replicate()

    yield dict.fromkeys(inputs, Replicate()), Replicate()
    for d in range(x.ndim):
        placed = {name: along(d, spec) for name, spec in inputs.items()}
        if d not in dims:
            yield placed, Shard(d if keepdim else d - sum(reduced < d for reduced in dims))
        elif divisor is not None:  # otherwise each shard would divide by its own count
            yield placed, Partial()


def _forward(*args: Any) -> list[Any]:
    given, options, _ = operators.forward_arguments(*args)
    return [
        (
            [result],
            [placed["x"], *[None] * 5, placed.get("weight"), placed.get("bias")][: len(args)],
        )
        for placed, result in _placements(given, options)
    ]


def _backward(*args: Any) -> list[Any]:
    given, options, of = operators.backward_arguments(*args)
    rules = []
    for placed, result in _placements(given, options):
        # Every shard of x adds to the gradient of an input that all of them share.
        shared = placed["x"].is_shard() and not placed[of].is_shard()
        incoming = Replicate() if result.is_partial() else result
        inputs = [
            incoming,
            placed["x"],
            *[None] * 4,
            placed.get("weight"),
            placed.get("bias"),
            None,
        ]
        rules.append(([Partial() if shared else placed[of]], inputs[: len(args)]))
    return rules


for _operator in operators.FORWARD:
    register_sharding(_operator)(_forward)
for _operator in operators.BACKWARD[:2]:
    register_sharding(_operator)(_backward)
