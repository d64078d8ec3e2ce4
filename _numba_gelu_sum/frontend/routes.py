"""Chooses, for each call, how it reaches a kernel.

plain tensors, with nothing intercepting   a direct launch, from `tensors`
any other CPU, CUDA or meta tensors        the registered `operators`
tensors on another device, ONNX export     PyTorch's own expression
NumPy, CuPy and other arrays               `other_arrays`
jagged tensors                             `segments`
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.autograd.graph import increment_version
from torch.compiler import is_dynamo_compiling

from ..core.passes import Request
from . import (
    arguments,
    batching,  # noqa: F401
    operator_kernels,  # noqa: F401
    operators,
    other_arrays,
    tensors,
    torch_internals,
    unfused,
)
from .arguments import present
from .autograd import record
from .overlap import Overlap
from .segments import jagged
from .segments import routes as segment_routes
from .tensors import PLAIN, recall
from .torch_internals import in_a_mode


def traced(
    x: Any,
    dim: Any,
    keepdim: Any,
    mean: bool,
    form: Any,
    dtype: Any,
    out: Any,
    weight: Any,
    bias: Any,
) -> Any:
    """What torch.compile traces in place of `eager`."""
    if not isinstance(x, Tensor):
        return torch.compiler.disable(eager)(x, dim, keepdim, mean, form, dtype, out, weight, bias)
    arrays = present(x, out, weight, bias)
    if x.is_nested:
        return jagged.reduce(segment_routes.traced, arrays, dim, keepdim, mean, form, dtype)
    request, dtype = arguments.check_tensor_call(arrays, dim, keepdim, mean, form, dtype)
    return _through_pytorch(arrays, request, dtype)


@torch_internals.entry_point
def eager(
    x: Any,
    dim: Any,
    keepdim: Any,
    mean: bool,
    form: Any,
    dtype: Any,
    out: Any,
    weight: Any,
    bias: Any,
) -> Any:
    question: Any = None
    call = None
    if type(x) not in PLAIN:
        if not isinstance(x, Tensor):
            return other_arrays.reduce(
                present(x, out, weight, bias), dim, keepdim, mean, form, dtype
            )
    elif in_a_mode():
        given = x, dim, keepdim, mean, form, dtype, out, weight, bias
        if (result := torch_internals.past_default_device(eager, *given)) is not None:
            return result
    else:
        try:
            axes = dim if type(dim) is int else arguments.integers(dim)  # 1.0 is no axis
            question = axes, type(keepdim), keepdim, mean, form, dtype
            if out is None and weight is None and bias is None:
                call = recall(question, (x,))
            else:
                arrays = present(x, out, weight, bias)
                question += (*arrays,)
                call = recall(question, (*arrays.values(),))
        except TypeError:  # a bad argument, which the checks below will name
            question = None

    if call is None:
        arrays = present(x, out, weight, bias)
        if x.is_nested:
            return jagged.reduce(segment_routes.eager, arrays, dim, keepdim, mean, form, dtype)
        request, dtype = arguments.check_tensor_call(arrays, dim, keepdim, mean, form, dtype)
        # An odd keepdim gets no plan, so that every call warns of it.
        if not (question and keepdim in (0, 1) and tensors.can_launch_directly(arrays.values())):
            _check_memory(arrays)
            return _through_pytorch(arrays, request, dtype)
        call = tensors.plan_forward(question, arrays, request, dtype)

    plan, addresses = call
    if out is not None:
        if plan.requires_grad:
            _check_recording(x, weight, bias, out)
        _check_writable(out)
        plan.run(addresses)
        increment_version(out)
        return out
    if plan.requires_grad and is_grad_enabled():
        if plan.has_inference:  # autograd cannot save that as it is
            dtype = arguments.result_dtype(x, mean, dtype)
            return operators.forward(x, weight, bias, plan.request, dtype)
        return record(x, weight, bias, (plan.request, plan.run, addresses))
    return plan.run(addresses)


def _through_pytorch(arrays: Mapping[str, Tensor], request: Request, dtype: torch.dtype) -> Tensor:
    """The routes that an interceptor can see."""
    x, out, weight, bias = arrays["x"], arrays.get("out"), arrays.get("weight"), arrays.get("bias")
    if out is not None:
        _check_recording(*arrays.values())
    if not tensors.has_kernels(x) or tensors.exporting_to_onnx():
        result = unfused.plain_expression(x, weight, bias, request, dtype)
    elif any(hasattr(tensor, "device_mesh") for tensor in arrays.values()):
        from . import dtensor

        result = dtensor.forward(x, weight, bias, request, dtype)
    else:
        result = operators.forward(x, weight, bias, request, dtype)
    return result if out is None else out.copy_(result)


def _check_memory(arrays: Mapping[str, Tensor]) -> None:
    """What the operators cannot check: `out`, and a negated view, which PyTorch copies first."""
    if "out" in arrays and tensors.has_bytes(arrays["out"]):
        _check_writable(arrays["out"])
        real = {name: tensor for name, tensor in arrays.items() if tensors.has_bytes(tensor)}
        addresses, views = zip(*map(tensors.check_memory, real.values(), real), strict=True)
        Overlap(views).check(addresses)
    for name, tensor in arrays.items():
        if tensor.is_neg() and tensors.has_bytes(tensor):
            tensors.check_memory(tensor, name)


def _check_recording(*given: Tensor | None) -> None:
    if is_grad_enabled() and any(map(_has_gradient, given)):
        raise RuntimeError(
            "out cannot be given while a gradient is recorded: leave it out, or use torch.no_grad()"
        )


def _has_gradient(tensor: Tensor | None) -> bool:
    if tensor is None or not tensor.requires_grad:
        return False
    return is_dynamo_compiling() or not tensor.is_inference()


def _check_writable(out: Tensor) -> None:
    if out.is_inference() and not torch.is_inference_mode_enabled():
        raise ValueError("out must be writable, got an inference tensor outside inference mode")
