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
_Plan = TypeVar("_Plan")
_MOST_PLANS = 1024
plans: dict[Hashable, Any] = {}


def remember(key: Hashable, plan: _Plan) -> _Plan:
    if len(plans) >= _MOST_PLANS:
        plans.clear()  # one step, so safe under threads; compiled kernels are kept elsewhere
    plans[key] = plan
    return plan


def forward(x: Tensor, request: Request, dtype: torch.dtype) -> Tensor:
    key = request, dtype, _layout_key(x)
    run: Forward = plans.get(key) or remember(key, plan_forward(x, request, dtype))
    return run(x.data_ptr())


def plan_forward(x: Tensor, request: Request, dtype: torch.dtype) -> Forward:
    view, device, index = tensor_view(x), x.device, x.get_device()
    shape = layout.result_shape(view.shape, request.dims, request.keepdim)
    job = layout.reduction(view, layout.dense_view(shape, NAMES[dtype]), request)
    compiled = program.reduction(job, index)

    def run_anywhere(address: int) -> Tensor:
        out = torch.empty(shape, dtype=dtype, device=device)
        _run(compiled, address, out)
        return out

    if len(compiled.passes) != 1:
        return run_anywhere

    # At small sizes the call is all overhead, so the common case has a path of its own.
    (launch,) = compiled.passes
    allocate, strides = private.quick_allocator(device.type), layout.dense_strides(shape, 1)
    raw_stream, current_device = private.raw_stream, private.current_device
    several_gpus = x.is_cuda and torch.cuda.device_count() > 1

    def run_on_cpu(address: int) -> Tensor:
        out = allocate(shape, strides, dtype)
        launch(address, out.data_ptr(), 0)
        return out

    def run_on_gpu(address: int) -> Tensor:
        if several_gpus and current_device() != index:
            return run_anywhere(address)
        out = allocate(shape, strides, dtype)
        launch(address, out.data_ptr(), raw_stream(index))
        return out

    return run_on_gpu if x.is_cuda else run_on_cpu


def forward_into(x: Tensor, request: Request, out: Tensor) -> None:
    key = request, _layout_key(x), _layout_key(out)
    compiled = plans.get(key)
    if compiled is None:
        job = layout.reduction(tensor_view(x), tensor_view(out, "out"), request)
        compiled = remember(key, program.reduction(job, x.get_device()))
    _run(compiled, x.data_ptr(), out)
    torch.autograd.graph.increment_version(out)


def backward(incoming: Tensor, x: Tensor, request: Request) -> Tensor:
    out = torch.empty_like(x)  # dense, in x's memory order
    key, index = (_layout_key(incoming), _layout_key(x), request), x.get_device()
    launch = plans.get(key)
    if launch is None:
        views = tensor_view(x), tensor_view(incoming, "the incoming gradient"), tensor_view(out)
        launch = remember(key, program.gradient(layout.gradient(*views, request), index))
    if index == program.CPU:
        launch(x.data_ptr(), out.data_ptr(), 0, incoming.data_ptr())
    elif private.current_device() == index:
        launch(x.data_ptr(), out.data_ptr(), private.raw_stream(index), incoming.data_ptr())
    else:
        with torch.cuda.device(index):
            return backward(incoming, x, request)
    return out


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
