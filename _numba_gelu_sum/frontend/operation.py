"""The description of an operation, and the checks that follow from it. torch.compile traces these.

Arrays travel in a dict, by the names of their arguments. A backward pass has one more, "incoming".
"""

from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core.operands import View
from ..core.program import Backend, Program
from .arguments import DTYPES, FLOAT, Accepted, check_dense, dtype_name, same_shape

Tensors = Mapping[str, Tensor]
Shape = tuple[int, ...]


def _as_a_sum(x: Tensor, request: Any) -> torch.dtype:
    """CUDA's autocast widens a sum, and leaves a mean alone."""
    widened = x.is_cuda and torch.is_autocast_enabled("cuda") and not request.mean
    return torch.float32 if widened and x.dtype != torch.float64 else x.dtype


@dataclass(frozen=True, eq=False)
class Operation:
    """Its routes, fake kernels, autograd, plan keys and lowering are all derived from this."""

    # A named tuple of its options, named as in its schemas.
    request: Callable[..., Any]
    # What its arrays may hold, where that is not floats.
    dtypes: Mapping[str, Accepted]
    # (the arrays' shapes, request) -> the request in its normal form, and the result's shape.
    check: Callable[[Mapping[str, Shape], Any], tuple[Any, Shape]]
    # The kernels of a call. Its results are the views "out" and, if it has two, "stored".
    program: Callable[[Backend, Mapping[str, View], "Call"], Program]
    # Makes a call through the one of its operators that fits.
    through_operator: Callable[[Tensors, "Call"], Any]
    # (tensors, request, accurate) -> the result in PyTorch operations. See `unfused`.
    unfused: Callable[[Tensors, Any, bool], Tensor]
    # vmap's rule: (tensors with the batch first, call, the names that vary) -> results, their axis.
    batched: Callable[[Tensors, "Call", Container[str]], tuple[Any, int]]
    # (tensors, request, an input's name) -> its gradient, unfused, for a backward operator.
    unfused_gradient: Any = None
    # In place of a backward operator: (tensors, request, the names wanted) -> their gradients.
    gradients: Callable[[Tensors, Any, list[str]], Tensors] | None = None
    # Adds any tensors that only x's gradient needs.
    for_gradient_of_x: Callable[[Tensors], Tensors] | None = None
    # (the arrays' names, an input's) -> whether a result like it has its memory order.
    keeps_order: Callable[[Container[str], str], bool] = lambda names, name: True
    # (x, request) -> the result's dtype, if the call names none.
    default_dtype: Callable[[Tensor, Any], torch.dtype] = _as_a_sum
    # request -> whether the result has x's shape, dtype and memory order. If not, it is contiguous.
    like_x: Callable[[Any], bool] = lambda request: False
    # DTensor's: (x's rank, request) -> for each axis that may be sharded, the result's or None.
    sharded: Callable[[int, Any], Mapping[int, int | None]] | None = None


class Call(NamedTuple):
    """All of a call but its arrays."""

    operation: Operation
    request: Any
    dtype: Any  # of the result; None for the default
    of: tuple[str, ...] = ()  # in a backward pass, the one or two inputs whose gradients it gives

    def result_models(self, arrays: Container[str]) -> list[tuple[str, bool]]:
        """The inputs that its results are shaped like, and whether each keeps its memory order.

        If there are none, its one result is contiguous.
        """
        names = self.of or (("x",) if self.operation.like_x(self.request) else ())
        return [(name, self.operation.keeps_order(arrays, name)) for name in names]


def unpack(question: tuple[Any, ...], arrays: tuple[Any, ...]) -> tuple[Call, dict[str, Any]]:
    """What `routes` is given."""
    operation, dtype, names = question[:3]
    given = {name: arrays[k] for k, name in enumerate(names)}
    return Call(operation, operation.request(*question[3:]), dtype), given


def check_tensors(call: Call, tensors: Tensors) -> tuple[Call, Shape]:
    """The call in its normal form, and the shape of the forward pass's result."""
    x = tensors["x"]
    for name, tensor in tensors.items():
        check_dense(tensor, name)
        if tensor.device != x.device and name == "incoming":
            raise ValueError(f"incoming must have x's present device, got {tensor.device}")
        if tensor.device != x.device:
            raise ValueError(f"{name} must be on {x.device}, as x is, got {tensor.device}")
        if name != "out":
            dtype_name(tensor.dtype, name, call.operation.dtypes.get(name, FLOAT))
    for name in call.of:
        if name == "incoming" or name not in tensors or not tensors[name].is_floating_point():
            raise ValueError(f"of must name a float input that is given, got {name!r}")
    dtype = call.operation.default_dtype(x, call.request) if call.dtype is None else call.dtype
    return check_shapes(call, tensors, dtype)


def check_shapes(call: Call, arrays: Mapping[str, Any], dtype: Any) -> tuple[Call, Shape]:
    """The part of that which serves `View`s too."""
    operation, dtype = call.operation, DTYPES[dtype_name(dtype, "dtype", FLOAT)]
    shapes = {name: one.shape for name, one in arrays.items()}
    request, shape = operation.check(shapes, call.request)
    # `x.data` may have been replaced since the forward pass, so even autograd's calls are checked.
    for name in ("out", "incoming"):
        if name in arrays and not same_shape(arrays[name].shape, shape):
            raise ValueError(f"{name} must have shape {shape}, got {tuple(arrays[name].shape)}")
    if "out" in arrays and DTYPES.get(arrays["out"].dtype, arrays["out"].dtype) != dtype:
        raise ValueError(f"out must have dtype {dtype}, got {arrays['out'].dtype}")
    return Call(operation, request, dtype, call.of), shape


def unfused_results(call: Call, tensors: Tensors, accurate: bool) -> Any:
    """Of a checked call, as its operator returns them."""
    operation, request, dtype, of = call
    if not of:
        if dtype == torch.float64:  # the result's range counts too, for `unfused.working_dtype`
            tensors = {**tensors, "out": tensors["x"].new_empty(0, dtype=dtype)}
        result = operation.unfused(tensors, request, accurate).to(dtype)
        return result if operation.like_x(request) else result.contiguous()
    found = [operation.unfused_gradient(tensors, request, name) for name in of]
    return as_returned([one.to(tensors[of[k]].dtype) for k, one in enumerate(found)])


def as_returned(results: list[Tensor]) -> Any:
    return results[0] if len(results) == 1 else tuple(results)
