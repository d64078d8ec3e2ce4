"""Kernels on plain tensors, unseen by PyTorch: the bottom of every route for a tensor.

A tensor is described when its layout is first seen. The plan is kept, and later calls supply only
the addresses and the stream.
"""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
from torch import Tensor

from . import layout, private, program
from .arguments import NAMES
from .arrays import tensor_view
from .layout import PACKET, Request

Forward = Callable[[int], Tensor]  # the address of x -> the result
Backward = Callable[[int, int], Tensor]  # the addresses of x and the incoming gradient -> x's
_Plan = TypeVar("_Plan")
_MOST_PLANS = 1024
plans: dict[Hashable, Any] = {}


def remember(key: Hashable, plan: _Plan) -> _Plan:
    if len(plans) >= _MOST_PLANS:
        plans.clear()  # one step, so safe under threads; compiled kernels are kept elsewhere
    plans[key] = plan
    return plan


def forward(x: Tensor, request: Request, dtype: torch.dtype) -> Forward:
    """The forward pass for any tensor laid out as x is."""
    key = request, dtype, _layout_key(x)
    return plans.get(key) or remember(key, _plan_forward(x, request, dtype))


def backward(incoming: Tensor, x: Tensor, request: Request) -> Backward:
    """The backward pass for any tensors laid out as these are."""
    key = _layout_key(incoming), _layout_key(x), request
    return plans.get(key) or remember(key, _plan_backward(incoming, x, request))


def forward_into(x: Tensor, request: Request, out: Tensor) -> None:
    key = request, _layout_key(x), _layout_key(out)
    compiled = plans.get(key)
    if compiled is None:
        job = layout.reduction(tensor_view(x), tensor_view(out, "out"), request)
        compiled = remember(key, program.reduction(job, x.get_device()))
    _run(compiled, x.data_ptr(), out)
    torch.autograd.graph.increment_version(out)


def _plan_forward(x: Tensor, request: Request, dtype: torch.dtype) -> Forward:
    view, device = tensor_view(x), x.device
    shape = layout.result_shape(view.shape, request.dims, request.keepdim)
    job = layout.reduction(view, layout.dense_view(shape, NAMES[dtype]), request)
    compiled = program.reduction(job, x.get_device())
    strides = layout.dense_strides(shape, 1)
    if len(compiled.passes) == 1:
        return _allocating(compiled.passes[0], shape, strides, dtype, device)

    def run(address: int) -> Tensor:
        out = torch.empty(shape, dtype=dtype, device=device)
        _run(compiled, address, out)
        return out

    return run


def _plan_backward(incoming: Tensor, x: Tensor, request: Request) -> Backward:
    view, weights = tensor_view(x), tensor_view(incoming, "the incoming gradient")
    strides = torch.empty_like(x).stride()  # dense, in x's memory order
    out = view._replace(strides=tuple(stride * x.element_size() for stride in strides))
    launch = program.gradient(layout.gradient(view, weights, out, request), x.get_device())
    return _allocating(launch, view.shape, strides, x.dtype, x.device)


def _allocating(
    launch: program.Launcher,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device,
) -> Callable[..., Tensor]:
    """One launch into a new tensor. At small sizes this is the whole cost, so it is kept bare."""
    allocate, index = private.quick_allocator(device.type), device.index
    raw_stream, current_device = private.raw_stream, private.current_device
    on_gpu = device.type == "cuda"
    several_gpus = on_gpu and torch.cuda.device_count() > 1

    def run(x: int, incoming: int = 0) -> Tensor:
        if several_gpus and current_device() != index:
            with torch.cuda.device(index):
                return run(x, incoming)
        out = allocate(shape, strides, dtype)
        launch(x, out.data_ptr(), raw_stream(index) if on_gpu else 0, incoming)
        return out

    return run


def _run(compiled: program.Program, address: int, out: Tensor) -> None:
    index = out.get_device()
    if index != program.CPU and private.current_device() != index:
        with torch.cuda.device(index):
            return _run(compiled, address, out)
    # Scratch is allocated for each call, in stream order, so calls on other streams never share it.
    scratch = out
    if compiled.scratch_bytes:
        scratch = out.new_empty(compiled.scratch_bytes, dtype=torch.uint8)
    stream = 0 if index == program.CPU else private.raw_stream(index)
    return compiled.run(address, out.data_ptr(), scratch.data_ptr(), stream)


def _layout_key(x: Tensor) -> Hashable:
    address = x.data_ptr()
    return x.shape, x.stride(), x.dtype, x.device, address % PACKET if address else None
