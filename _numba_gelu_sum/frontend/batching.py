"""vmap's rules for the operators: a batch is one more kept axis. Importing this registers them."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..core.passes import Request
from . import arguments, operators


def batch_first(info: Any, batch_dims: Sequence[int | None], args: Sequence[Any]) -> list[Any]:
    """Every tensor gets the batch as its first axis; expanding one costs nothing."""

    def moved(tensor: Tensor, dim: int | None) -> Tensor:
        return (
            tensor.expand(info.batch_size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)
        )

    pairs = zip(args, batch_dims, strict=True)
    return [moved(one, dim) if isinstance(one, Tensor) else one for one, dim in pairs]


def _aligned(given: dict[str, Tensor], options: Sequence[Any]) -> tuple[Any, ...]:
    """x, weight and bias with one rank, so that their batches meet, and the request for those."""
    (divisor, dim, keepdim, form), rank = options, given["x"].dim() - 1
    dims = arguments.request(rank, dim, keepdim, False, form).dims

    def padded(tensor: Tensor) -> Tensor:  # a 0-d sample gets an axis to reduce
        return tensor[(slice(None), *[None] * (max(rank, 1) + 1 - tensor.dim()))]

    for name in given.keys() & {"weight", "bias"}:
        arguments.check_broadcasts(given[name].shape[1:], given["x"].shape[1:], name)
    request = Request(tuple(d + 1 for d in dims) or (1,), keepdim and rank > 0, divisor, form)
    return *(None if one is None else padded(one) for one in operators.inputs(given)), request


def _forward(info: Any, batch_dims: Any, *args: Any) -> tuple[Tensor, int]:
    given, options, dtype = operators.forward_arguments(*batch_first(info, batch_dims, args))
    x, weight, bias, request = _aligned(given, options)
    return operators.forward(x, weight, bias, request, dtype), 0


def _backward(pair: bool, info: Any, batch_dims: Any, *args: Any) -> tuple[Any, int]:
    given, options, of = operators.backward_arguments(*batch_first(info, batch_dims, args))
    x, weight, bias, request = _aligned(given, options)
    gradients = operators.backward(given["incoming"], x, weight, bias, request, of, pair)
    named = zip((of, "x"), gradients, strict=False)
    return operators.as_returned([one.reshape(given[name].shape) for name, one in named]), 0


def register_rule(operator: Any, rule: Any) -> None:
    if operators.FIRST_IMPORT:
        torch.library.register_vmap(operator, rule, lib=operators.library)


for _operator in operators.FORWARD:
    register_rule(_operator, _forward)
for _operator in operators.BACKWARD:
    _rule = functools.partial(_backward, operators.is_pair(_operator))
    register_rule(_operator, _rule)
