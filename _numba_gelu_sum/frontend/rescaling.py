"""`gelu_rescale`: a statistic of GELU, the user's function of that, and GELU rescaled.

As two independent nodes, autograd would compute two gradients of x and add them, in three more
passes. So the first node also returns two *links*, placeholders that the second takes. As their
"gradients" the second sends back its incoming gradient and the scale, and the first does the rest.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy
from torch.overrides import handle_torch_function

from . import torch_internals
from .arguments import (
    FLOAT,
    broadcasts,
    check_dense,
    checked_axes,
    checked_form,
    dtype_name,
    integers,
)
from .operations.reductions import reduce
from .operations.rescale import (
    MEAN_SLOPE,
    NORM_SLOPE,
    RESCALED,
    SQUARE,
    scale_and_shift_gradients,
    step,
    summed_to,
)
from .tensors import traces_our_operators
from .torch_internals import intercepted, takes_an_autograd_function, takes_autograd_functions
from .unfused import root

Axes = tuple[int, ...]


def rescale(x: Any, dim: Any, function: Callable[..., Any], statistic: Any, form: Any) -> Tensor:
    if type(x) is not Tensor and isinstance(x, Proxy):
        found = statistic_alone(x, dim, statistic, form)
        return rescaled_alone(x, dim, form, function(found), found)
    dims = _checked(x, dim, statistic, form)
    if not callable(function):
        raise TypeError(f"function must be callable, got {type(function).__name__}")
    if not (x.requires_grad and is_grad_enabled() and takes_an_autograd_function(x)):
        found = _statistic(x, dims, statistic, form)
        return _rescaled(x, dims, form, *_scale_and_shift(function(found), found))
    first, second = (_Statistic.apply, _Rescaled.apply) if is_dynamo_compiling() else _APPLY
    found, outer_link, scale_link = first(x, dims, statistic, form)
    scale, shift = _scale_and_shift(function(found), scale_link)
    too_wide = scale.dtype == torch.float64 != scale_link.dtype  # for its link to carry
    if too_wide or not takes_an_autograd_function(scale, shift):
        return _rescaled(x, dims, form, scale, shift)
    return second(x, scale, shift, outer_link, scale_link, dims, form)


def statistic_alone(x: Any, dim: Any, statistic: Any, form: Any) -> Tensor:
    """torch.fx records this and the next, and saved graphs name them."""
    if isinstance(x, Proxy):
        return handle_torch_function(statistic_alone, [x], x, dim, statistic, form)
    return _statistic(x, _checked(x, dim, statistic, form), statistic, form)


def rescaled_alone(x: Any, dim: Any, form: str, returned: Any, statistic: Tensor) -> Tensor:
    if isinstance(x, Proxy):
        return handle_torch_function(rescaled_alone, [x], x, dim, form, returned, statistic)
    return _rescaled(x, _axes(x, dim), form, *_scale_and_shift(returned, statistic))


def _checked(x: Any, dim: Any, statistic: Any, form: Any) -> Axes:
    if type(x) is not Tensor and (not isinstance(x, Tensor) or hasattr(x, "device_mesh")):
        raise TypeError(f"x must be a tensor on one device, got {type(x).__name__}")
    check_dense(x, "x")
    dtype_name(x.dtype, "x", FLOAT)
    if not isinstance(statistic, str) or statistic not in ("mean", "norm"):
        raise ValueError(f'statistic must be "mean" or "norm", got {statistic!r}')
    checked_form(form)
    return _axes(x, dim)


def _axes(x: Tensor, dim: Any) -> Axes:
    """A TorchScript trace takes any rank, so it must keep a negative dim."""
    axes = checked_axes(dim, x.dim())
    return integers(dim) if traces_our_operators(x) else axes


def _scale_and_shift(returned: Any, statistic: Tensor) -> tuple[Tensor, Tensor | None]:
    is_pair = isinstance(returned, (tuple, list)) and len(returned) == 2
    scale, shift = returned if is_pair else (returned, None)
    _check_returned(scale, "scale", statistic)
    if shift is not None:
        _check_returned(shift, "shift", statistic)
    return scale, shift


def _check_returned(tensor: Any, name: str, statistic: Tensor) -> None:
    is_tensor = isinstance(tensor, Tensor) and not hasattr(tensor, "device_mesh")
    is_float = is_tensor and tensor.is_floating_point()
    if is_float and tensor.device == statistic.device and broadcasts(tensor.shape, statistic.shape):
        return
    got = f"{tuple(tensor.shape)} {tensor.dtype} on {tensor.device}" if is_tensor else type(tensor)
    raise (ValueError if is_float else TypeError)(
        f"function's {name} must be a float tensor on {statistic.device} that broadcasts to the "
        f"statistic's shape {tuple(statistic.shape)}, got {got}"
    )


def _statistic(x: Tensor, dims: Axes, statistic: str, form: str) -> Tensor:
    if statistic == "mean":
        dtype = torch.float64 if x.dtype == torch.float64 else torch.float32
        return reduce(x, None, dims, True, form, math.nan, dtype, None, None, None)
    squares = step(SQUARE, dims, form, x=x)
    # What a tracer records may be differentiated later, even if it needs no gradient now.
    traced = not takes_autograd_functions() if is_dynamo_compiling() else intercepted()
    return root(squares) if squares.requires_grad or traced else squares.sqrt()


def _rescaled(x: Tensor, dims: Axes, form: str, scale: Tensor, shift: Tensor | None) -> Tensor:
    if shift is None:
        return step(RESCALED, dims, form, x=x, scale=scale)
    return step(RESCALED, dims, form, x=x, scale=scale, shift=shift)


class _Statistic(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dims: Axes, statistic: str, form: str) -> tuple[Tensor, ...]:
        found = _statistic(x, dims, statistic, form)
        ctx.save_for_backward(x, found if statistic == "norm" else None)
        ctx.dims, ctx.form = dims, form
        if not is_dynamo_compiling():
            ctx.set_materialize_grads(False)  # or a missing gradient would be zeros of x's size
        return found, x.new_empty_strided(x.shape, (0,) * x.dim()), torch.empty_like(found)

    @staticmethod
    def backward(ctx: Any, shift: Any, outer: Any, scale: Any) -> tuple[Tensor | None, ...]:
        x, norm = ctx.saved_tensors
        if outer is None or scale is None:  # the loss uses the statistic alone
            scale = x.new_zeros(())
            outer = scale.expand_as(x)
        if shift is None:  # or the function does not use it
            shift, norm = x.new_zeros(()), None
        arrays = {"x": x, "outer": outer, "scale": scale, "shift": shift}
        if norm is None:
            return step(MEAN_SLOPE, ctx.dims, ctx.form, **arrays), None, None, None
        return step(NORM_SLOPE, ctx.dims, ctx.form, **arrays, norm=norm), None, None, None


class _Rescaled(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        scale: Tensor,
        shift: Any,
        _: Tensor,
        link: Tensor,
        dims: Axes,
        form: str,
    ) -> Tensor:
        ctx.save_for_backward(x, scale)
        ctx.shift_shape = None if shift is None else shift.shape
        ctx.dims, ctx.form, ctx.shape, ctx.dtype = dims, form, link.shape, link.dtype
        return _rescaled(x, dims, form, scale, shift)

    @staticmethod
    def backward(ctx: Any, outer: Tensor) -> tuple[Tensor | None, ...]:
        (x, scale), (_, for_scale, for_shift, *_) = ctx.saved_tensors, ctx.needs_input_grad
        of_scale = of_shift = None
        if for_scale or for_shift:
            sums = scale_and_shift_gradients(x, outer, ctx.dims, ctx.form, for_shift)
            of_scale = summed_to(scale.shape, sums[0]) if for_scale else None
            of_shift = summed_to(ctx.shift_shape, sums[1]) if for_shift else None
        # A copy, since a hook may step a parameter before the first node has used it.
        scale = scale.expand(ctx.shape).to(ctx.dtype, copy=True)
        return None, of_scale, of_shift, outer, scale, None, None


_APPLY: Any = torch_internals.apply(_Statistic), torch_internals.apply(_Rescaled)
