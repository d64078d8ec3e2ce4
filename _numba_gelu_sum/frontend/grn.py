"""GELU and then global response normalisation.

It is `gelu_rescale` with a small function of the norms. In eager mode the host would spend longer
on that function and its graph than a small layer's kernels take. So there, kernels of our own
compute it, and one node does the whole backward pass. That holds under the profiler and other modes
too, since a checkpoint must save the same tensors whether or not its passes are watched.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy
from torch.overrides import handle_torch_function

from ..core.rescale import GRN
from . import torch_internals
from .operations.rescale import (
    NORM_SLOPE,
    RESCALED,
    RESPONSE,
    SQUARE,
    scale_and_shift_gradients,
    step,
)
from .rescaling import rescale
from .tensors import PLAIN
from .torch_internals import intercepted, takes_an_autograd_function
from .unfused import response


class _Layer(NamedTuple):
    channel_axis: int
    spatial: tuple[int, ...]
    eps: float
    form: str


def check_arguments(weight: Any, bias: Any, eps: Any) -> None:
    for name, one in (("weight", weight), ("bias", weight if bias is None else bias)):
        if not isinstance(one, Tensor) or not one.is_floating_point():
            raise TypeError(
                f"{name} must be a float tensor, got {getattr(one, 'dtype', type(one))}"
            )
    if not isinstance(eps, (float, int, np.floating)):
        raise TypeError(f"eps must be a number, got {eps!r}")


def gelu_grn(
    x: Any, weight: Tensor, bias: Any, eps: float, channels_last: bool, form: str, rank: Any
) -> Tensor:
    """Saved torch.fx graphs name this function. In those of 0.3.0, x must have this `rank`."""
    if not isinstance(x, Tensor):
        if isinstance(x, Proxy):
            arguments = x, weight, bias, eps, channels_last, form, rank
            return handle_torch_function(gelu_grn, [x], *arguments)
        raise TypeError(f"x must be a tensor, got {type(x).__name__}")
    axis, axes = -1 if channels_last else 1, x.dim()
    if axes < 2 or axes != (rank or axes) or x.shape[axis] != weight.numel():
        raise ValueError(
            f"x must have {rank or '2 or more'} axes, with {weight.numel()} channels on axis "
            f"{axis}, got {tuple(x.shape)}"
        )
    if axes == 2:  # the norm of one value
        return gelu_grn(x[:, None], weight, bias, eps, True, form, None)[:, 0]
    layout = weight.numel(), axes, channels_last
    weight = _along_channels(weight, "weight", *layout)
    bias = None if bias is None else _along_channels(bias, "bias", *layout)
    spatial = (*(range(1, axes - 1) if channels_last else range(2, axes)),)
    is_plain = not is_dynamo_compiling() and type(x) in PLAIN
    if not is_plain or (intercepted() and not takes_an_autograd_function(x, weight, bias)):
        return _by_rescale(x, weight, bias, _Layer(axis, spatial, eps, form))
    is_trained = (
        x.requires_grad or weight.requires_grad or (bias is not None and bias.requires_grad)
    )
    if not (is_trained and is_grad_enabled()):
        return step(GRN, spatial, form, float(eps), x=x, scale=weight, **_as_shift(bias))
    layer = _Layer(axis, spatial, float(eps), form)
    return (_by_rescale if x.is_inference() else _record)(x, weight, bias, layer)


def _along_channels(
    parameter: Tensor, name: str, channels: int, rank: int, channels_last: bool
) -> Tensor:
    """A view costs the host a node of the graph, so one is made only if it is needed."""
    shape, later_axes = parameter.shape, 0 if channels_last else rank - 2
    if parameter.numel() != channels or not (channels in shape or channels == 1):
        raise ValueError(
            f"{name} must have one axis of {channels} channels, and any others of size 1, "
            f"got {tuple(shape)}"
        )
    if later_axes < len(shape) <= rank and shape[-1 - later_axes] == channels:
        return parameter
    return parameter.view(-1, *[1] * later_axes)


def _as_shift(bias: Tensor | None) -> dict[str, Any]:
    return {} if bias is None else {"shift": bias}


def _by_rescale(x: Tensor, weight: Tensor, bias: Any, layer: _Layer) -> Tensor:
    def function(norm: Tensor) -> tuple[Tensor, Tensor]:
        return response(norm, weight, layer.channel_axis, layer.eps), bias

    return rescale(x, layer.spatial, function, "norm", layer.form)


class _GeluGrn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Any, layer: _Layer) -> Tensor:
        _, spatial, eps, form = ctx.layer = layer
        squares = step(SQUARE, spatial, form, x=x)
        scale = step(RESPONSE, spatial, form, eps, x=squares, scale=weight)
        ctx.save_for_backward(x, weight, bias, squares, scale)
        return step(RESCALED, spatial, form, x=x, scale=scale, **_as_shift(bias))

    @staticmethod
    def backward(ctx: Any, outer: Tensor) -> tuple[Tensor | None, ...]:
        """Autograd adds up the weight's and the bias's over the batch."""
        x, weight, bias, squares, scale = ctx.saved_tensors
        (axis, spatial, eps, form), (for_x, _, for_bias, _) = ctx.layer, ctx.needs_input_grad
        if is_grad_enabled():  # for a higher derivative, to which the saved norms would be constant
            given = (x, weight) if bias is None else (x, weight, bias)
            inputs = [one.view_as(one).requires_grad_() for one in given]
            result = _by_rescale(inputs[0], inputs[1], [*inputs, None][2], ctx.layer)
            return (*torch.autograd.grad(result, inputs, outer, create_graph=True), None, None)[:4]
        of_scale, of_bias = scale_and_shift_gradients(x, outer, spatial, form, for_bias)
        norm = squares.sqrt()
        divisor = norm.mean(axis, True).add_(eps)
        of_numerator = of_scale / divisor
        of_weight, of_x = of_numerator * norm, None
        if for_x:
            through_divisor = (of_weight * weight).mean(axis, True)
            of_norm = torch.addcdiv(of_numerator * weight, through_divisor, divisor, value=-1)
            arrays = {"x": x, "outer": outer, "scale": scale, "shift": of_norm, "norm": norm}
            of_x = step(NORM_SLOPE, spatial, form, **arrays)
        return of_x, of_weight, of_bias, None


_record: Any = torch_internals.apply(_GeluGrn)
