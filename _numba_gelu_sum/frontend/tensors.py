"""Kernels on plain tensors, unseen by PyTorch: the bottom of every route for a tensor.

A tensor is described when its layout is first seen. The plan is kept, and later calls supply only
the addresses and the stream.
"""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..core import jobs
from ..core.jobs import PACKET, Request
from . import backends, torch_internals
from .arguments import NAMES
from .interfaces import tensor_view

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
    launch = plans.get(key)
    if launch is None:
        job = jobs.reduction(tensor_view(x), tensor_view(out, "out"), request)
        launch = remember(key, _with_scratch(backends.reduction(job, x.get_device()), x.device))
    if x.is_cuda:
        with torch.cuda.device(x.device):
            launch(x.data_ptr(), out.data_ptr(), torch_internals.raw_stream(x.get_device()))
    else:
        launch(x.data_ptr(), out.data_ptr(), 0)
    torch.autograd.graph.increment_version(out)


def _plan_forward(x: Tensor, request: Request, dtype: torch.dtype) -> Forward:
    view, device = tensor_view(x), x.device
    shape = jobs.result_shape(view.shape, request.dims, request.keepdim)
    job = jobs.reduction(view, jobs.dense_view(shape, NAMES[dtype]), request)
    compiled = backends.reduction(job, x.get_device())
    launch = compiled.passes[0] if len(compiled.passes) == 1 else _with_scratch(compiled, device)
    return _allocating(launch, shape, jobs.dense_strides(shape, 1), dtype, device)


def _plan_backward(incoming: Tensor, x: Tensor, request: Request) -> Backward:
    view, weights = tensor_view(x), tensor_view(incoming, "the incoming gradient")
    strides = torch.empty_like(x).stride()  # dense, in x's memory order
    out = view._replace(strides=tuple(stride * x.element_size() for stride in strides))
    launch = backends.gradient(jobs.gradient(view, weights, out, request), x.get_device())
    return _allocating(launch, view.shape, strides, x.dtype, x.device)


def _allocating(
    launch: backends.Launcher,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device,
) -> Callable[..., Tensor]:
    """One launch into a new tensor. At small sizes this is the whole cost, so it is kept bare."""
    allocate, index = torch_internals.quick_allocator(device.type), device.index
    raw_stream, current_device = torch_internals.raw_stream, torch_internals.current_device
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


def _with_scratch(compiled: backends.Program, device: torch.device) -> backends.Launcher:
    """Each call allocates its own, in stream order, so calls on other streams never share it."""
    allocate, size = torch_internals.quick_allocator(device.type), (compiled.scratch_bytes,)

    def launch(x: int, out: int, stream: int, incoming: int = 0) -> None:
        if compiled.scratch_bytes:
            scratch = allocate(size, (1,), torch.uint8)
            compiled.run(x, out, scratch.data_ptr(), stream)
        else:
            compiled.run(x, out, 0, stream)

    return launch


def _layout_key(x: Tensor) -> Hashable:
    address = x.data_ptr()
    return x.shape, x.stride(), x.dtype, x.device, address % PACKET if address else None
