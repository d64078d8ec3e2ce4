"""Chooses, for each call, how it reaches a kernel.

a plain tensor that nothing is watching   a direct launch
any other CPU, CUDA or meta tensor        the registered operator
a tensor on another device                PyTorch's own expression
NumPy, CuPy and other arrays              `foreign`
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from ..core.jobs import PACKET, Request, result_shape
from . import arguments, interfaces, operators, other_arrays, plan_cache, tensors, torch_internals
from .operators import PLAIN
from .plan_cache import known
from .torch_internals import pytorch_is_watching, watching_from_python


def reduce(x: Any, dim: Any, keepdim: Any, mean: bool, form: Any, dtype: Any, out: Any) -> Any:
    key: Any = None
    job = None
    if (
        not is_dynamo_compiling()
        and type(x) in PLAIN
        and out is None
        and not watching_from_python()
    ):
        try:
            address = x.data_ptr()
            axes = dim if type(dim) is int else tuple(arguments.integers(dim))  # 1.0 is no axis
            phase = address % PACKET if address else None
            key = (x.shape, phase, axes, type(keepdim), keepdim, mean, form, dtype)
            for recognises, candidate in known.get(key, ()):
                if recognises(x):
                    job = candidate
                    break
        except (RuntimeError, TypeError):  # no address, no shape or no hash: sorted out below
            key = None
    if job is None:
        if not isinstance(x, Tensor):
            run = (
                torch.compiler.disable(other_arrays.reduce)
                if is_dynamo_compiling()
                else other_arrays.reduce
            )
            return run(x, dim, keepdim, mean, form, dtype, out)
        request, dtype = check_tensor_call(x, dim, keepdim, mean, form, dtype)
        if out is not None:
            return _into(x, request, dtype, out)
        if key is None or pytorch_is_watching() or not operators.is_plain(x):
            return _in_sight(x, request, dtype)
        job = tensors.forward(x, request, dtype), request, [] if x.requires_grad else None
        plan_cache.add(key, (x,), job)
    launch, request, backward_shortcuts = job
    if backward_shortcuts is not None and is_grad_enabled():
        return operators.record(x, (request, backward_shortcuts, launch, address))
    return launch(address)


def check_tensor_call(
    x: Tensor, dim: Any, keepdim: Any, mean: bool, form: Any, dtype: Any
) -> tuple[Request, torch.dtype]:
    _check_dense(x, "x")
    arguments.dtype_name(x.dtype, "x's dtype")
    request = arguments.request(x.dim(), dim, keepdim, mean, form)
    if dtype is not None:
        return request, arguments.DTYPES[arguments.dtype_name(dtype, "dtype")]
    # CUDA's autocast widens a sum, and leaves a mean alone.
    widened = (
        x.is_cuda and torch.is_autocast_enabled("cuda") and not mean and x.dtype != torch.float64
    )
    return request, torch.float32 if widened else x.dtype


def has_kernels(x: Tensor) -> bool:
    return x.device.type in ("cuda", "cpu", "meta")


def _check_dense(tensor: Tensor, argument: str) -> None:
    if tensor.is_nested:
        raise TypeError(f"{argument} must be a dense tensor, got a nested one")
    if isinstance(tensor, torch.masked.MaskedTensor):
        raise TypeError(f"{argument} must be a dense tensor, got a masked one")
    if tensor.layout != torch.strided:
        raise TypeError(f"{argument} must be a dense tensor, got layout {tensor.layout}")


def _in_sight(x: Tensor, request: Request, dtype: torch.dtype) -> Tensor:
    """The routes that PyTorch can see."""
    if not has_kernels(x):
        terms = F.gelu(x, approximate=request.form)
        reducer = terms.mean if request.divisor is None else terms.sum
        return reducer(request.dims, request.keepdim, dtype=dtype)
    if hasattr(x, "device_mesh"):
        from . import dtensor  # noqa: F401

        if request.divisor is None:
            request = request._replace(divisor=math.prod([x.shape[d] for d in request.dims]))
    return operators.forward(x, request, dtype)


def _into(x: Tensor, request: Request, dtype: torch.dtype, out: Any) -> Tensor:
    if not isinstance(out, Tensor):
        raise TypeError(f"out must be a tensor, as x is, got {type(out).__name__}")
    _check_dense(out, "out")
    if is_grad_enabled() and (x.requires_grad or out.requires_grad):
        raise RuntimeError(
            "out cannot be given while a gradient is recorded: leave it out, or use torch.no_grad()"
        )
    if out.device != x.device:
        raise ValueError(f"out must be on {x.device}, as x is, got {out.device}")
    shape = result_shape(x.shape, request.dims, request.keepdim)
    interfaces.check_out_matches(out.shape, out.dtype, shape, dtype)

    if (
        not is_dynamo_compiling()
        and torch_internals.has_bytes(x)
        and torch_internals.has_bytes(out)
    ):
        if out.is_inference() and not torch.is_inference_mode_enabled():
            raise ValueError("out must be writable, got an inference tensor outside inference mode")
        with torch_internals.unwatched():
            interfaces.check_no_overlap(
                interfaces.tensor_view(x), interfaces.tensor_view(out, "out")
            )
        if operators.is_plain(x) and operators.is_plain(out) and not pytorch_is_watching():
            tensors.forward_into(x, request, out)
            return out
    return out.copy_(_in_sight(x, request, dtype))
