"""DTensor's rules for the operators. None takes a partial input, since GELU is not linear."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any

from torch.distributed.tensor import Partial, Placement, Replicate, Shard
from torch.distributed.tensor.experimental import register_sharding

_registered: set[Any] = set()


def register(operators: Iterable[Any]) -> None:
    for operator in operators:
        if operator.operation.sharded and operator not in _registered:
            register_sharding(operator.overload)(functools.partial(_rules, operator))
            _registered.add(operator)


def _rules(operator: Any, *args: Any) -> list[Any]:
    call, specs = operator.parse(args)
    rules = []
    for placed, result in _placements(call, specs):
        placed["grad_output"] = Replicate() if result.is_partial() else result
        # Every shard of x adds to the gradient of an input that all of them share.
        shared = [name for name in call.wrt if placed[name].is_replicate()]
        split = not placed["x"].is_replicate()
        gradients = [Partial() if split and name in shared else placed[name] for name in call.wrt]
        inputs = [placed[name] if name in specs else None for name in operator.names]
        rules.append((gradients or [result], inputs))
    return rules


def _placements(call: Any, specs: Any) -> Iterator[tuple[dict[str, Placement], Placement]]:
    """Each way to place x, with the placements of the other inputs and the result that follow."""
    x, operation = specs["x"], call.operation
    options, _ = operation.check({name: spec.shape for name, spec in specs.items()}, call.options)
    axes = operation.sharded(x.ndim, options)

    def along(shard: Any, spec: Any) -> Placement:
        axis = shard.dim - x.ndim + spec.ndim
        varies = axis >= 0 and spec.shape[axis] == x.shape[shard.dim]
        return _moved(shard, axis) if varies else Replicate()

    yield dict.fromkeys(specs, Replicate()), Replicate()
    # Flattening leaves shards that interleave, which no fixed list of rules could name.
    interleaved = [shard for shard in x.placements if hasattr(shard, "split_factor")]
    for shard in [*map(Shard, range(x.ndim)), *interleaved]:
        if shard.dim in axes:
            result = Partial() if (axis := axes[shard.dim]) is None else _moved(shard, axis)
            yield {name: along(shard, spec) for name, spec in specs.items()}, result


def _moved(shard: Any, axis: int) -> Placement:
    if hasattr(shard, "split_factor"):
        return type(shard)(axis, split_factor=shard.split_factor)
    return Shard(axis)
