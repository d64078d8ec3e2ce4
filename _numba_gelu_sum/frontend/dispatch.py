"""Chooses, for each call of any operation, how it reaches a kernel.

plain tensors, with nothing intercepting   a direct launch, from `tensors`
any other CPU, CUDA or meta tensors        the registered operators, from `library`
tensors on another device, ONNX export     PyTorch's own expression
NumPy, CuPy and other arrays               `other_arrays`

A *cache key* is all of a call but its arrays: (operation, dtype, the arrays' names, *options).
Plans are kept under it, so two keys may be equal only if they mean the same.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.autograd.graph import increment_version
from torch.compiler import is_dynamo_compiling

from . import library, other_arrays, tensors, torch_internals
from .autograd import record
from .checks import overlap_check
from .operation import Call, Tensors, check_tensors, unfused_results, unpack
from .tensors import PLAIN, exporting_to_onnx, find_plan, has_kernels, run
from .torch_internals import in_a_mode


@torch_internals.opaque_to_dynamo
def eager(cache_key: tuple[Any, ...], arrays: tuple[Any, ...]) -> Any:
    """Make a call. A repeated one spends all its time here and in `tensors`, so keep this flat."""
    ready = None
    if type(arrays[0]) not in PLAIN:
        if not isinstance(arrays[0], Tensor):
            return other_arrays.run(cache_key, arrays)
    elif not in_a_mode():
        ready = find_plan(cache_key, arrays)
    elif (result := torch_internals.past_default_device(eager, cache_key, arrays)) is not None:
        return result
    if ready is None:
        call, given = unpack(cache_key, arrays)
        if not tensors.can_launch_directly(arrays):
            checked, _ = check_tensors(call, given)
            _check_memory(given)
            library.prepare_for_dtensors(arrays)
            return through_pytorch(_for_torchscript(call, checked, given["x"]), given)
        ready = tensors.plan_first_call(cache_key, call, given)

    call_class, plan, addresses = ready
    if plan.overlap:  # The call has an `out`.
        if call_class.requires_grad:
            _check_recording(arrays)
        _check_writable(out := arrays[plan.overlap.out_index])
        plan.overlap.check(addresses)
        run(ready)
        increment_version(out)
        return out
    if call_class.requires_grad and is_grad_enabled():
        if call_class.has_inference:  # Autograd cannot save an inference tensor as it is.
            return through_pytorch(call_class.call, unpack(cache_key, arrays)[1])
        return record((call_class.call, call_class.names, run, ready), *arrays)
    return run(ready)


def traced(cache_key: tuple[Any, ...], arrays: tuple[Any, ...]) -> Any:
    """What torch.compile traces in place of `eager`."""
    if not isinstance(arrays[0], Tensor):
        return torch.compiler.disable(eager)(cache_key, arrays)
    call, given = unpack(cache_key, arrays)
    return through_pytorch(check_tensors(call, given)[0], given)


def through_pytorch(call: Call, arrays: Tensors) -> Tensor:
    """Make a checked call by a route that modes and tracers can see."""
    if "out" in arrays:
        _check_recording(arrays.values())
        inputs = {name: tensor for name, tensor in arrays.items() if name != "out"}
        return arrays["out"].copy_(through_pytorch(call, inputs))
    if not has_kernels(arrays["x"]) or exporting_to_onnx():
        return unfused_results(call, arrays, accurate=False)
    return call.operation.through_operator(arrays, call)


def _for_torchscript(call: Call, checked: Call, x: Tensor) -> Call:
    """A TorchScript trace takes any rank and dtype, so keep a negative dim and a default dtype."""
    if not tensors.traces_our_operators(x):
        return checked
    follows_x = call.dtype is None and checked.dtype == x.dtype  # Autocast has not widened it.
    return call._replace(dtype=None if follows_x else checked.dtype)


def _check_memory(arrays: Tensors) -> None:
    """Check what the operators cannot: `out`, and negated views, which PyTorch copies first."""
    if "out" in arrays and tensors.has_bytes(arrays["out"]):
        _check_writable(arrays["out"])
        addresses, views = zip(*tensors.check_memory(arrays).values(), strict=True)
        overlap_check(views).check(addresses)
    tensors.check_memory({name: tensor for name, tensor in arrays.items() if tensor.is_neg()})


def _check_recording(given: Iterable[Tensor]) -> None:
    for tensor in given if is_grad_enabled() else ():
        if tensor.requires_grad and (is_dynamo_compiling() or not tensor.is_inference()):
            raise RuntimeError(
                "out cannot be given while a gradient is recorded: leave it out, or use "
                "torch.no_grad()"
            )


def _check_writable(out: Tensor) -> None:
    if out.is_inference() and not torch.is_inference_mode_enabled():
        raise ValueError("out must be writable, got an inference tensor outside inference mode")
