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


@dataclass(frozen=True, eq=False)
class Operation:
    """Its routes, fake kernels, autograd, plan keys and lowering are all derived from this."""

    # A named tuple of its options, named as in its schemas. It also tells whether it is a `mean`.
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
    # (tensors, request, an input's name) -> its gradient, likewise.
    unfused_gradient: Callable[[Tensors, Any, str], Tensor]
    # vmap's rule: (tensors with the batch first, call, the names that vary) -> results, their axis.
    batched: Callable[[Tensors, "Call", Container[str]], tuple[Any, int]]
    # DTensor's: (x's rank, request) -> for each axis that may be sharded, the result's or None.
    sharded: Callable[[int, Any], Mapping[int, int | None]] | None = None


class Call(NamedTuple):
    """All of a call but its arrays."""

    operation: Operation
    request: Any
    dtype: Any  # of the result; None for the default
    of: tuple[str, ...] = ()  # in a backward pass, the one or two inputs whose gradients it gives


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
    dtype = x.dtype if call.dtype is None else call.dtype
    if call.dtype is None and x.is_cuda and torch.is_autocast_enabled("cuda"):
        # CUDA's autocast widens a sum, and leaves a mean alone.
        dtype = dtype if call.request.mean or dtype == torch.float64 else torch.float32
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
        return operation.unfused(tensors, request, accurate).to(dtype).contiguous()
    found = [operation.unfused_gradient(tensors, request, name) for name in of]
    return as_returned([one.to(tensors[of[k]].dtype) for k, one in enumerate(found)])


def as_returned(results: list[Tensor]) -> Any:
    return results[0] if len(results) == 1 else tuple(results)
