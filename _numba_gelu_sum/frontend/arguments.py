"""The checks of a call that need no address. torch.compile traces this file."""

import inspect
import operator
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..core.operands import FLOATS, ITEMSIZE, result_shape
from ..core.passes import Request

NAMES = {getattr(torch, name): name for name in ITEMSIZE}
DTYPES = {name: dtype for dtype, name in NAMES.items() if name in FLOATS}
_ACCEPTED = "float16, bfloat16, float32 or float64"


def present(x: Any, out: Any = None, weight: Any = None, bias: Any = None) -> dict[str, Any]:
    """A call's arrays by their names, in the order in which a program takes their addresses."""
    arrays = {"x": x}
    if out is not None:
        arrays["out"] = out
    if weight is not None:
        arrays["weight"] = weight
    if bias is not None:
        arrays["bias"] = bias
    return arrays


def check_tensor_call(
    arrays: Mapping[str, Any], dim: Any, keepdim: Any, mean: bool, form: Any, dtype: Any
) -> tuple[Request, torch.dtype]:
    """The request, and the result's dtype. `arrays` holds the call's arrays by their names."""
    x = arrays["x"]
    check_dense(x, "x")
    dtype_name(x.dtype, "x's dtype")
    checked = request(x.dim(), dim, keepdim, mean, form)
    dtype = result_dtype(x, mean, dtype)
    check_weight_and_bias(arrays)
    if "out" in arrays:
        out = arrays["out"]
        check_beside(x, out, "out")
        shape = result_shape(x.shape, checked.dims, checked.keepdim)
        check_out_matches(out.shape, out.dtype, shape, dtype)
    return checked, dtype


def result_dtype(x: Tensor, mean: bool, dtype: Any) -> torch.dtype:
    if dtype is not None:
        return DTYPES[dtype_name(dtype, "dtype")]
    if not mean and x.is_cuda and torch.is_autocast_enabled("cuda") and x.dtype != torch.float64:
        return torch.float32  # CUDA's autocast widens a sum, and leaves a mean alone
    return x.dtype


def check_operator_call(given: Mapping[str, Tensor], options: Sequence[Any]) -> Request:
    """Anyone can call an operator, so it checks again."""
    x, (divisor, dim, keepdim, form) = given["x"], options
    dtype_name(x.dtype, "x's dtype")
    check_weight_and_bias(given)
    return request(x.dim(), dim, keepdim, False, form)._replace(divisor=divisor)


def check_backward_call(given: Mapping[str, Tensor], options: Sequence[Any], of: str) -> Request:
    """Also for autograd's own calls: `x.data` may have been replaced since the forward pass."""
    checked, x, incoming = check_operator_call(given, options), given["x"], given["incoming"]
    check_incoming(incoming, result_shape(x.shape, checked.dims, checked.keepdim), x)
    if of == "incoming" or of not in given or not given[of].is_floating_point():
        raise ValueError(f'of must be "x", or a float "weight" or "bias" that is given, got {of!r}')
    return checked


def check_incoming(incoming: Tensor, shape: tuple[int, ...], x: Tensor) -> None:
    dtype_name(incoming.dtype, "incoming's dtype")
    if (incoming.shape, incoming.device) != (shape, x.device):
        raise ValueError(
            f"incoming must have shape {shape} on {x.device}, to match x as it is now, "
            f"got {tuple(incoming.shape)} on {incoming.device}"
        )


def check_weight_and_bias(tensors: Mapping[str, Any]) -> None:
    for argument in ("weight", "bias"):
        if argument in tensors:
            x, tensor = tensors["x"], tensors[argument]
            check_beside(x, tensor, argument)
            dtype_name(tensor.dtype, f"{argument}'s dtype")
            check_broadcasts(tensor.shape, x.shape, argument)


def check_broadcasts(shape: Sequence[int], x_shape: Sequence[int], argument: str) -> None:
    missing = len(x_shape) - len(shape)
    if missing >= 0 and _broadcasts(shape, x_shape[missing:]):
        return
    message = f"{argument} must broadcast to x's shape {tuple(x_shape)}, got {tuple(shape)}"
    for added in range(missing, 0, -1):  # it may be meant for earlier axes
        if _broadcasts(shape, x_shape[missing - added : -added]):
            raise ValueError(f"{message}; did you mean {argument}[...{', None' * added}]?")
    raise ValueError(message)


def _broadcasts(shape: Sequence[int], target: Sequence[int]) -> bool:
    # Equality first: it is what a compiler knows of two sizes that it leaves open.
    return all(size == target[d] or size == 1 for d, size in enumerate(shape))


def check_dense(tensor: Tensor, argument: str) -> None:
    if tensor.is_nested:
        raise TypeError(f"{argument} must be a dense tensor, got a nested one")
    if type(tensor) is not Tensor and isinstance(tensor, torch.masked.MaskedTensor):
        raise TypeError(f"{argument} must be a dense tensor, got a masked one")
    if tensor.layout != torch.strided:
        raise TypeError(f"{argument} must be a dense tensor, got layout {tensor.layout}")


def check_beside(x: Tensor, tensor: Any, argument: str) -> None:
    """Another array of the call must be a dense tensor on x's device."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{argument} must be a tensor, as x is, got {type(tensor).__name__}")
    check_dense(tensor, argument)
    if tensor.device != x.device:
        raise ValueError(f"{argument} must be on {x.device}, as x is, got {tensor.device}")


def check_out_matches(shape: Any, dtype: Any, wanted_shape: Any, wanted_dtype: Any) -> None:
    if tuple(shape) != tuple(wanted_shape):
        raise ValueError(f"out must have shape {tuple(wanted_shape)}, got {tuple(shape)}")
    if dtype != wanted_dtype:
        raise ValueError(f"out must have dtype {wanted_dtype}, got {dtype}")


def request(rank: int, dim: Any, keepdim: Any, mean: bool, approximate: Any) -> Request:
    check_options(keepdim, approximate)
    return Request(_dims(dim, rank), bool(keepdim), None if mean else 1, approximate)


def check_options(keepdim: Any, approximate: Any) -> None:
    if not isinstance(keepdim, (int, np.bool_)):
        raise TypeError(f"keepdim must be a bool, got {keepdim!r}")
    if keepdim not in (0, 1) and not is_dynamo_compiling():  # it cannot trace a warning
        _warn_caller(
            f"keepdim={keepdim} is taken as True. To reduce several axes, give dim as a tuple, "
            f"such as ({keepdim - 1}, {keepdim})"
        )
    check_form(approximate)


def _warn_caller(message: str) -> None:
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").lstrip("_").startswith("numba_gelu_sum"):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


def check_form(approximate: Any) -> None:
    if not isinstance(approximate, str) or approximate not in ("none", "tanh"):
        raise ValueError(f'approximate must be "none" or "tanh", got {approximate!r}')


def integers(dim: Any) -> tuple[int, ...]:
    if dim is None:
        return ()
    given = dim if isinstance(dim, (tuple, list)) else (dim,)
    try:
        axes = [operator.index(one) for one in given if not isinstance(one, bool)]
    except TypeError:
        axes = []
    if len(axes) != len(given):
        raise TypeError(f"dim must be an integer, a tuple or list of them, or None, got {dim!r}")
    return tuple(axes)


def dtype_name(dtype: Any, argument: str) -> str:
    """A PyTorch or NumPy dtype by name. Only a weight's and offsets' are other than floats."""
    if isinstance(dtype, torch.dtype):
        name = NAMES.get(dtype)
    elif isinstance(dtype, str) and dtype in DTYPES:
        name = dtype
    else:
        try:
            name = np.dtype(dtype).name
        except (TypeError, ValueError):
            name = None
    if argument == "offsets's dtype":
        if name not in ("int32", "int64"):
            raise TypeError(f"offsets must be int32 or int64, got {dtype}")
        return name
    if name is not None and name in DTYPES:
        return name
    if argument != "weight's dtype":
        raise TypeError(f"{argument} must be {_ACCEPTED}, got {dtype}")
    if name is None or name not in ITEMSIZE:
        raise TypeError(f"{argument} must be bool, an integer, {_ACCEPTED}, got {dtype}")
    return name


def _dims(dim: Any, rank: int) -> tuple[int, ...]:
    if type(dim) is int and 0 <= dim < rank:
        return (dim,)
    limit = max(rank, 1)  # as in PyTorch, a 0-d input takes 0 and -1
    # Flags, because torch.compile can get `in` wrong for an integer that came from NumPy.
    named = [False] * limit
    for one in integers(dim):
        if not -limit <= one < limit:
            raise IndexError(f"dim must be in [{-limit}, {limit - 1}] for a {rank}-d x, got {one}")
        if named[one]:
            raise ValueError(f"dim must name each axis once, got {dim!r}")
        named[one] = True
    return tuple(d for d in range(rank) if named[d] or not any(named))
