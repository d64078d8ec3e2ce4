"""`gelu_grn`: GELU, and then global response normalisation (GRN).

It is `gelu_rescale` with a small function of the norms. In eager mode, the host would spend longer
on that function and its autograd graph than a small layer's kernels take. So there, our own kernels
compute it, and one node does the whole backward pass. The profiler and other modes get that node
too, since a checkpoint must save the same tensors whether or not a mode is active.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from ..frontend import torch_internals
from ..frontend.tensors import PLAIN
from ..frontend.torch_internals import can_record_node_for, intercepted
from ..frontend.unfused import response
from .rescale import (
    GRN,
    RESCALED,
    RESPONSE,
    RESPONSE_GRAD,
    SQUARE,
    X_GRAD_VIA_NORM,
    rescale,
    run_pass,
    scale_and_shift_gradients,
)


class _Layer(NamedTuple):
    channel_axis: int
    spatial: tuple[int, ...]
    eps: float
    approximate: str


def check_arguments(weight: Any, bias: Any, eps: Any) -> None:
    for name, value in (("weight", weight), ("bias", weight if bias is None else bias)):
        if not isinstance(value, Tensor) or not value.is_floating_point():
            raise TypeError(
                f"{name} must be a float tensor, got {getattr(value, 'dtype', type(value))}"
            )
    if not isinstance(eps, (float, int, np.floating)):
        raise TypeError(f"eps must be a number, got {eps!r}")


def gelu_grn(
    x: Any, weight: Tensor, bias: Any, eps: float, channels_last: bool, approximate: str
) -> Tensor:
    if not isinstance(x, Tensor):
        raise TypeError(f"x must be a tensor, got {type(x).__name__}")
    axis, rank, channels = -1 if channels_last else 1, x.dim(), weight.numel()
    if rank < 2 or x.shape[axis] != channels:
        raise ValueError(
            f"x must have 2 or more axes, with {channels} channels on axis {axis}, "
            f"got {tuple(x.shape)}"
        )
    if rank == 2:  # With no spatial axis, each norm is over one value.
        return gelu_grn(x[:, None], weight, bias, eps, True, approximate)[:, 0]
    weight = _along_channels(weight, "weight", channels, rank, channels_last)
    bias = None if bias is None else _along_channels(bias, "bias", channels, rank, channels_last)
    spatial = (*(range(1, rank - 1) if channels_last else range(2, rank)),)
    is_plain = not is_dynamo_compiling() and type(x) in PLAIN
    if not is_plain or (intercepted() and not can_record_node_for(x, weight, bias)):
        return _by_rescale(x, weight, bias, _Layer(axis, spatial, eps, approximate))
    trains = x.requires_grad or weight.requires_grad or (bias is not None and bias.requires_grad)
    if not (trains and is_grad_enabled()):
        return run_pass(GRN, spatial, approximate, float(eps), x=x, scale=weight, **_as_shift(bias))
    layer = _Layer(axis, spatial, float(eps), approximate)
    return (_by_rescale if x.is_inference() else _record)(x, weight, bias, layer)


def _along_channels(
    parameter: Tensor, name: str, channels: int, rank: int, channels_last: bool
) -> Tensor:
    """Align a parameter with x's channels. A view costs an autograd node, so it is avoided."""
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

    return rescale(x, layer.spatial, function, "norm", layer.approximate)


class _GeluGrn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Any, layer: _Layer) -> Tensor:
        _, spatial, eps, approximate = ctx.layer = layer
        squares = run_pass(SQUARE, spatial, approximate, x=x)
        scale = run_pass(RESPONSE, spatial, approximate, eps, x=squares, scale=weight)
        ctx.save_for_backward(x, weight, bias, squares, scale)
        return run_pass(RESCALED, spatial, approximate, x=x, scale=scale, **_as_shift(bias))

    @staticmethod
    def backward(ctx: Any, grad_rescaled: Tensor) -> tuple[Tensor | None, ...]:
        """The weight's and the bias's gradients keep the batch axis, which autograd then sums."""
        x, weight, bias, squares, scale = ctx.saved_tensors
        _, spatial, eps, approximate = ctx.layer
        needs_x, _, needs_bias, _ = ctx.needs_input_grad
        if is_grad_enabled():  # A higher derivative would take the saved norms for constants.
            given = (x, weight) if bias is None else (x, weight, bias)
            inputs = [tensor.view_as(tensor).requires_grad_() for tensor in given]
            result = _by_rescale(inputs[0], inputs[1], [*inputs, None][2], ctx.layer)
            gradients = torch.autograd.grad(result, inputs, grad_rescaled, create_graph=True)
            return (*gradients, None, None)[:4]
        grad_scale, grad_bias = scale_and_shift_gradients(
            x, grad_rescaled, spatial, approximate, needs_bias
        )
        small = {"x": squares, "grad_rescaled": grad_scale, "scale": weight}
        via_norm, grad_weight = run_pass(RESPONSE_GRAD, spatial, approximate, eps, **small).unbind()
        arrays = {"x": x, "grad_rescaled": grad_rescaled, "scale": scale, "shift": via_norm}
        grad_x = run_pass(X_GRAD_VIA_NORM, spatial, approximate, **arrays) if needs_x else None
        return grad_x, grad_weight, grad_bias, None


_record: Any = torch_internals.apply(_GeluGrn)
