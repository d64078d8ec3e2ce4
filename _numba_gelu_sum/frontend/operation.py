"""Describes an operation, and checks a call of one. torch.compile traces this file.

An *operation* is what a user calls; PyTorch sees it as several *operators*. Its arrays travel in a
dict, by the names of their arguments. A backward pass has one more, "grad_output".
"""

from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core.layout import Shape, View
from ..core.program import Backend, Program
from .checks import DTYPES, FLOAT, Accepted, check_dense, dtype_name, same_shape

Tensors = Mapping[str, Tensor]


def _as_a_sum(x: Tensor, options: Any) -> torch.dtype:
    """The default dtype of a result. CUDA's autocast widens a sum, and leaves a mean alone."""
    widened = x.is_cuda and torch.is_autocast_enabled("cuda") and not options.mean
    return torch.float32 if widened and x.dtype != torch.float64 else x.dtype


@dataclass(frozen=True, eq=False)
class Operation:
    """All that an operation's routes, fake kernels, autograd and lowering are derived from."""

    # The named tuple of its options, whose fields are named as in its schemas.
    options: Callable[..., Any]
    # The dtypes of each array that may hold something other than floats.
    dtypes: Mapping[str, Accepted]
    # (the arrays' shapes, options) -> the options in their normal form, and the result's shape.
    check: Callable[[Mapping[str, Shape], Any], tuple[Any, Shape]]
    # Plans a call's kernels. The results are the views "out" and, if there are two, "stored".
    program: Callable[[Backend, Mapping[str, View], "Call"], Program]
    # Makes a call through the one of its operators that fits.
    through_operator: Callable[[Tensors, "Call"], Any]
    # (tensors, options, accurate) -> the result in PyTorch operations. See `unfused`.
    unfused: Callable[[Tensors, Any, bool], Tensor]
    # vmap's rule: (tensors with the batch first, call, the names that vary) -> results, their axis.
    batched: Callable[[Tensors, "Call", Container[str]], tuple[Any, int]]
    # (tensors, options, an input's name) -> its gradient, unfused, for a backward operator.
    unfused_gradient: Any = None
    # In place of a backward operator: (tensors, options, the names wanted) -> their gradients.
    gradients: Callable[[Tensors, Any, list[str]], Tensors] | None = None
    # Adds any tensors that only x's gradient needs.
    for_gradient_of_x: Callable[[Tensors], Tensors] | None = None
    # (the arrays' names, an input's name) -> whether a result of its shape has its memory order.
    keeps_order: Callable[[Container[str], str], bool] = lambda names, name: True
    # (x, options) -> the result's dtype, if the call names none.
    default_dtype: Callable[[Tensor, Any], torch.dtype] = _as_a_sum
    # options -> whether the result has x's shape, dtype and memory order. If not, it is contiguous.
    like_x: Callable[[Any], bool] = lambda options: False
    # DTensor's rule: (x's rank, options) -> for each axis of x that may be sharded, the result's
    # axis, or None if the shards give partial sums.
    sharded: Callable[[int, Any], Mapping[int, int | None]] | None = None


class Call(NamedTuple):
    """All of a call but its arrays."""

    operation: Operation
    options: Any
    dtype: Any  # the result's dtype, or None for the default
    wrt: tuple[str, ...] = ()  # in a backward pass, the one or two inputs whose gradients it gives

    def result_models(self, arrays: Container[str]) -> list[tuple[str, bool]]:
        """The inputs that its results are shaped like, and whether each keeps its memory order.

        If there are none, its one result is contiguous.
        """
        names = self.wrt or (("x",) if self.operation.like_x(self.options) else ())
        return [(name, self.operation.keeps_order(arrays, name)) for name in names]


def unpack(cache_key: tuple[Any, ...], arrays: tuple[Any, ...]) -> tuple[Call, dict[str, Any]]:
    """Turn the arguments of `dispatch.eager` into an unchecked call, and its arrays by name."""
    operation, dtype, names = cache_key[:3]
    given = {name: arrays[k] for k, name in enumerate(names)}
    return Call(operation, operation.options(*cache_key[3:]), dtype), given


def check_tensors(call: Call, tensors: Tensors) -> tuple[Call, Shape]:
    """Check a call. Return its normal form, and the shape of the forward pass's result."""
    x = tensors["x"]
    for name, tensor in tensors.items():
        check_dense(tensor, name)
        if tensor.device != x.device and name == "grad_output":
            raise ValueError(f"grad_output must have x's present device, got {tensor.device}")
        if tensor.device != x.device:
            raise ValueError(f"{name} must be on {x.device}, as x is, got {tensor.device}")
        if name != "out":
            dtype_name(tensor.dtype, name, call.operation.dtypes.get(name, FLOAT))
    for name in call.wrt:
        if name == "grad_output" or name not in tensors or not tensors[name].is_floating_point():
            raise ValueError(f"of must name a float input that is given, got {name!r}")
    dtype = call.operation.default_dtype(x, call.options) if call.dtype is None else call.dtype
    return check_shapes(call, tensors, dtype)


def check_shapes(call: Call, arrays: Mapping[str, Any], dtype: Any) -> tuple[Call, Shape]:
    """The part of `check_tensors` that needs only shapes and dtypes, and so takes `View`s too."""
    operation, dtype = call.operation, DTYPES[dtype_name(dtype, "dtype", FLOAT)]
    shapes = {name: array.shape for name, array in arrays.items()}
    options, shape = operation.check(shapes, call.options)
    # `x.data` may have been replaced since the forward pass, so even autograd's calls are checked.
    for name in ("out", "grad_output"):
        if name in arrays and not same_shape(arrays[name].shape, shape):
            raise ValueError(f"{name} must have shape {shape}, got {tuple(arrays[name].shape)}")
    if "out" in arrays and DTYPES.get(arrays["out"].dtype, arrays["out"].dtype) != dtype:
        raise ValueError(f"out must have dtype {dtype}, got {arrays['out'].dtype}")
    return Call(operation, options, dtype, call.wrt), shape


def unfused_results(call: Call, tensors: Tensors, accurate: bool) -> Any:
    """A checked call's results, computed by PyTorch operations, as its operator returns them."""
    operation, options, dtype, wrt = call
    if not wrt:
        if dtype == torch.float64:  # `unfused.working_dtype` must see the result's dtype too.
            tensors = {**tensors, "out": tensors["x"].new_empty(0, dtype=dtype)}
        result = operation.unfused(tensors, options, accurate).to(dtype)
        return result if operation.like_x(options) else result.contiguous()
    grads = [operation.unfused_gradient(tensors, options, name) for name in wrt]
    return as_returned([grad.to(tensors[wrt[k]].dtype) for k, grad in enumerate(grads)])


def as_returned(results: list[Tensor]) -> Any:
    return results[0] if len(results) == 1 else tuple(results)
