"""The operators that PyTorch sees: their schemas, and how to call them and read a call.

Exported programs name these operators, so their schemas must not change. `divisor` is 1 for a
sum and None for a mean; a shard of a mean is given the count of the whole. Each weighted operator
appends to the arguments of the plain one, so one function serves both.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..core.passes import Request
from .arguments import present

Maybe = Tensor | None
_OPTIONS = "SymInt? divisor, int[] dim, bool keepdim, str approximate"
_FORWARD = f"Tensor x, {_OPTIONS}, ScalarType dtype"
_BACKWARD = f"Tensor incoming, Tensor x, {_OPTIONS}"
_WEIGHTED = "Tensor? weight, Tensor? bias"
# A reloader may import the library again. The operators stay those of the first import.
FIRST_IMPORT = not hasattr(torch.ops.numba_gelu_sum, "gelu_reduce")
library = torch.library.Library("numba_gelu_sum", "FRAGMENT")


def define(name: str, parameters: str, results: str = "Tensor") -> Any:
    if FIRST_IMPORT:
        library.define(f"{name}({parameters}) -> {results}", tags=(torch.Tag.pt2_compliant_tag,))
    return getattr(torch.ops.numba_gelu_sum, name).default


gelu_reduce = define("gelu_reduce", _FORWARD)
gelu_reduce_backward = define("gelu_reduce_backward", _BACKWARD)
gelu_reduce_weighted = define("gelu_reduce_weighted", f"{_FORWARD}, {_WEIGHTED}")
# These give the gradient `of` "x", "weight" or "bias". The pair adds x's, for one read of x.
_OF = f"{_BACKWARD}, {_WEIGHTED}, str of"
gelu_reduce_weighted_backward = define("gelu_reduce_weighted_backward", _OF)
gelu_reduce_weighted_backward_pair = define(
    "gelu_reduce_weighted_backward_pair", _OF, "(Tensor, Tensor)"
)
FORWARD = gelu_reduce, gelu_reduce_weighted
BACKWARD = gelu_reduce_backward, gelu_reduce_weighted_backward, gelu_reduce_weighted_backward_pair


def forward(x: Tensor, weight: Maybe, bias: Maybe, request: Request, dtype: torch.dtype) -> Tensor:
    if weight is None and bias is None:
        return gelu_reduce(x, *request.options(), dtype)
    return gelu_reduce_weighted(x, *request.options(), dtype, weight, bias)


def backward(
    incoming: Tensor, x: Tensor, weight: Maybe, bias: Maybe, request: Request, of: str, pair: bool
) -> Sequence[Tensor]:
    """The gradient `of` one input and, for a `pair`, then x's."""
    if weight is None and bias is None:
        return [gelu_reduce_backward(incoming, x, *request.options())]
    args = incoming, x, *request.options(), weight, bias
    if pair and not hasattr(x, "device_mesh"):  # DTensor has no rules for that operator
        return gelu_reduce_weighted_backward_pair(*args, of)
    return [gelu_reduce_weighted_backward(*args, name) for name in names(of, pair)]


def names(of: str, pair: bool) -> tuple[str, ...]:
    return (of, "x") if pair else (of,)


def forward_arguments(
    x: Tensor,
    divisor: Any,
    dim: Sequence[int],
    keepdim: bool,
    form: str,
    dtype: torch.dtype,
    weight: Maybe = None,
    bias: Maybe = None,
) -> tuple[dict[str, Tensor], tuple[Any, ...], torch.dtype]:
    """The arguments of either forward operator as (tensors, options, dtype)."""
    return present(x, None, weight, bias), (divisor, tuple(dim), keepdim, form), dtype


def backward_arguments(
    incoming: Tensor,
    x: Tensor,
    divisor: Any,
    dim: Sequence[int],
    keepdim: bool,
    form: str,
    weight: Maybe = None,
    bias: Maybe = None,
    of: str = "x",
) -> tuple[dict[str, Tensor], tuple[Any, ...], str]:
    """The arguments of either backward operator as (tensors, options, of)."""
    given = present(x, None, weight, bias) | {"incoming": incoming}
    return given, (divisor, tuple(dim), keepdim, form), of


def inputs(given: Mapping[str, Any]) -> tuple[Any, Any, Any]:
    return given["x"], given.get("weight"), given.get("bias")


def as_returned(gradients: Sequence[Tensor]) -> Any:
    return tuple(gradients) if len(gradients) > 1 else gradients[0]


def is_pair(operator: Any) -> bool:
    return operator is gelu_reduce_weighted_backward_pair
