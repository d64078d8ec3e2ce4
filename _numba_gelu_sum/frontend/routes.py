"""Chooses, for each call of any operation, how it reaches a kernel.

plain tensors, with nothing intercepting   a direct launch, from `tensors`
any other CPU, CUDA or meta tensors        the registered `operators`
tensors on another device, ONNX export     PyTorch's own expression
NumPy, CuPy and other arrays               `other_arrays`

A *question* is all of a call but its arrays: (operation, dtype, the arrays' names, *the fields of
its request). Plans are kept under it, so two may be equal only if they mean the same.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.autograd.graph import increment_version
from torch.compiler import is_dynamo_compiling

from . import operators, other_arrays, overlap, tensors, torch_internals
from .autograd import record
from .operation import Call, Tensors, check_tensors, unfused_results, unpack
from .tensors import PLAIN, exporting_to_onnx, has_kernels, recall, run
from .torch_internals import in_a_mode


@torch_internals.entry_point
def eager(question: tuple[Any, ...], arrays: tuple[Any, ...]) -> Any:
    """A repeated call spends all its time here and in `tensors`, so this is kept flat."""
    ready = None
    if type(arrays[0]) not in PLAIN:
        if not isinstance(arrays[0], Tensor):
            return other_arrays.run(question, arrays)
    elif not in_a_mode():
        ready = recall(question, arrays)
    elif (result := torch_internals.past_default_device(eager, question, arrays)) is not None:
        return result
    if ready is None:
        call, given = unpack(question, arrays)
        if not tensors.can_launch_directly(arrays):
            checked, _ = check_tensors(call, given)
            _check_memory(given)
            operators.prepare_for_dtensors(arrays)
            return through_pytorch(_for_torchscript(call, checked, given["x"]), given)
        ready = tensors.plan_anew(question, call, given)

    found, plan, addresses = ready
    if plan.overlap:  # the call has an `out`
        if found.requires_grad:
            _check_recording(arrays)
        _check_writable(out := arrays[plan.overlap.out_index])
        plan.overlap.check(addresses)
        run(ready)
        increment_version(out)
        return out
    if found.requires_grad and is_grad_enabled():
        if found.has_inference:  # autograd cannot save that as it is
            return through_pytorch(found.call, unpack(question, arrays)[1])
        return record((found.call, found.names, run, ready), *arrays)
    return run(ready)


def traced(question: tuple[Any, ...], arrays: tuple[Any, ...]) -> Any:
    """What torch.compile traces in place of `eager`."""
    if not isinstance(arrays[0], Tensor):
        return torch.compiler.disable(eager)(question, arrays)
    call, given = unpack(question, arrays)
    return through_pytorch(check_tensors(call, given)[0], given)


def through_pytorch(call: Call, arrays: Tensors) -> Tensor:
    """The routes that an interceptor can see."""
    if "out" in arrays:
        _check_recording(arrays.values())
        inputs = {name: tensor for name, tensor in arrays.items() if name != "out"}
        return arrays["out"].copy_(through_pytorch(call, inputs))
    if not has_kernels(arrays["x"]) or exporting_to_onnx():
        return unfused_results(call, arrays, accurate=False)
    return call.operation.through_operator(arrays, call)


def _for_torchscript(call: Call, checked: Call, x: Tensor) -> Call:
    """Its traces take any rank and dtype, so they must keep a negative dim and a default dtype."""
    if not tensors.traces_our_operators(x):
        return checked
    follows_x = call.dtype is None and checked.dtype == x.dtype  # autocast has not widened it
    return call._replace(dtype=None if follows_x else checked.dtype)


def _check_memory(arrays: Tensors) -> None:
    """What the operators cannot check: `out`, and a negated view, which PyTorch copies first."""
    if "out" in arrays and tensors.has_bytes(arrays["out"]):
        _check_writable(arrays["out"])
        addresses, views = zip(*tensors.check_memory(arrays).values(), strict=True)
        overlap.of(views).check(addresses)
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
