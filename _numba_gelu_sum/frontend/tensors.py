"""Kernels on tensors, launched directly: the bottom of every route for a tensor.

The first call of a class is checked in full, and the class is kept under the caller's *question*:
the arguments that are not tensors. The checks of shapes are part of planning, so a trace has them
among its guards. The tensors' memory is checked in every call.
"""

import sys
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..core import operands
from ..core.dynamic import DynamicPlanner
from ..core.operands import ITEMSIZE, PACKET, View
from . import backends, interfaces, plans, torch_internals
from .arguments import DTYPES, NAMES
from .memory_order import strides_like
from .operation import Call, Tensors, check_shapes, check_tensors
from .plans import Plan, classes
from .torch_internals import allocate_on_cpu, allocate_on_gpu, current_device, current_stream

PLAIN = (Tensor, torch.nn.Parameter)
_QUICK_TO_TRY = 4  # classes under one question. One that is further back moves to the front.


class TensorClass:
    """The calls that differ only in their tensors' sizes, strides and addresses."""

    __slots__ = (
        *("allocate", "call", "device", "dtypes", "has_inference", "names", "plan"),
        *("recognises", "requires_grad", "several_gpus"),
    )

    def __init__(self, call: Call, tensors: Tensors) -> None:
        self.call, _ = check_tensors(call, tensors)
        for name, tensor in tensors.items():
            check_storage(tensor, interfaces.describe_tensor(tensor, name)[1])
        self.names, self.device = (*tensors,), tensors["x"].get_device()
        self.dtypes = [NAMES[tensor.dtype] for tensor in tensors.values()]
        self.recognises = torch_internals.recogniser(*tensors.values())
        self.requires_grad = any([tensor.requires_grad for tensor in tensors.values()])
        self.has_inference = self.requires_grad and any(map(Tensor.is_inference, tensors.values()))
        self.several_gpus = self.device != backends.CPU and torch.cuda.device_count() > 1
        self.allocate = allocate_on_cpu if self.device == backends.CPU else allocate_on_gpu
        self.plan = DynamicPlanner(self._plan).plan

    def _plan(self, *layouts: Any) -> Plan:
        views, strides, extents = {}, {}, []
        for k, (name, dtype) in enumerate(zip(self.names, self.dtypes, strict=True)):
            shape, strides[name], phase = layouts[3 * k : 3 * k + 3]
            views[name] = view = interfaces.in_bytes(name, dtype, (*shape,), strides[name], phase)
            if 0 not in shape:
                extents.append((k, ITEMSIZE[dtype], operands.extent(view)[1]))
        call, shape = check_shapes(self.call, views, self.call.dtype)

        to_allocate = []  # the shape, strides and dtype of each result
        for name, keeps_order in call.result_models(views):
            _, dtype, own_shape, *_ = views[name]
            own = strides_like(own_shape, strides[name]) if keeps_order else None
            to_allocate.append(
                (own_shape, own or operands.dense_strides(own_shape, 1), DTYPES[dtype])
            )
        if not to_allocate and "out" not in views:
            to_allocate.append((shape, operands.dense_strides(shape, 1), call.dtype))
        results = {
            name: interfaces.in_bytes(name, NAMES[dtype], own_shape, own, 0)
            for name, (own_shape, own, dtype) in zip(("out", "stored"), to_allocate, strict=False)
        }
        return plans.make(call, views, results, self.device, to_allocate, extents)


Ready = tuple[TensorClass, Plan, list[int]]  # with the addresses to run the plan on


def run(ready: Ready) -> Any:
    """The new results, if there are any. With `recall`, this is the whole cost of a small call."""
    found, (launch, commands, scratch_bytes, to_allocate, _, _), addresses = ready
    device, allocate = found.device, found.allocate
    results: Any = None
    if found.several_gpus and current_device() != device:
        with torch.cuda.device(device):
            return run(ready)
    for shape, strides, dtype in to_allocate:
        result = allocate(shape, strides, dtype)
        addresses.append(result.data_ptr())
        results = result if results is None else (results, result)
    if scratch_bytes:  # its own, in stream order, so that other streams never share it
        scratch = allocate((scratch_bytes,), (1,), torch.uint8)
        addresses.append(scratch.data_ptr())
    launch(commands, 0 if device < 0 else current_stream(device), addresses)
    return results


def recall(
    question: Hashable, tensors: Sequence[Tensor], known: Any = None, sizes: Any = None
) -> Ready | None:
    """By one of the classes that are `known`. None if none fits, or a tensor lacks its memory.

    Any further `sizes` that the plan depends on go to the planner as one more layout.
    """
    layouts: Any
    try:
        known = known or classes[question]
        # The layouts come first: a nested tensor raises here, where a recogniser would abort.
        if len(tensors) == 1:  # the loop would add a twentieth to the commonest call
            x = tensors[0]
            addresses = [address := x.data_ptr()]
            layouts = x.shape, x.stride(), address % PACKET
        else:
            addresses, layouts = [], []
            for x in tensors:
                addresses.append(address := x.data_ptr())
                layouts += x.shape, x.stride(), address % PACKET
        for found in known:
            if found.recognises(*tensors):
                break
        else:
            return None
    except (AttributeError, KeyError, RuntimeError, TypeError):  # the checks name a bad argument
        return None
    if found is not known[0] and found not in known[:_QUICK_TO_TRY]:
        plans.add(question, found)
    plan = found.plan(*layouts, sizes, (), 0) if sizes else found.plan(*layouts)
    for index, itemsize, extent in plan.extents:  # `check_storage` again, inline for speed
        x = tensors[index]
        start = x.storage_offset() * itemsize
        if addresses[index] <= start or start + extent > x.untyped_storage().nbytes():
            return None
    return found, plan, addresses


def plan_anew(question: Hashable, call: Call, tensors: Tensors) -> Ready:
    new = TensorClass(call, tensors)
    ready = recall(question, [*tensors.values()], [new])
    assert ready, "a new class has checked the tensors' memory"
    plans.add(question, new)
    return ready


def can_launch_directly(tensors: Iterable[Tensor]) -> bool:
    return not torch_internals.intercepted() and all(map(is_plain, tensors))


def has_kernels(x: Tensor) -> bool:
    """A ROCm build calls its GPUs "cuda" too."""
    return x.is_cpu or x.is_meta or (x.is_cuda and not torch.version.hip)


def exporting_to_onnx() -> bool:
    """Neither exporter knows our operators. Importing torch.onnx just to ask would be slow."""
    return (
        not is_dynamo_compiling() and "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()
    )


def traces_our_operators(x: Tensor) -> bool:
    """Whether TorchScript is tracing, and will record a call on x as one of them."""
    return torch_internals.is_jit_tracing() and has_kernels(x) and not exporting_to_onnx()


def is_plain(x: Any) -> bool:
    """Whether x's bytes are its values, in memory that a kernel can read."""
    return type(x) in PLAIN and has_kernels(x) and not x.is_neg() and has_bytes(x)


def has_bytes(x: Tensor) -> bool:
    """Whether x has a real storage, if an empty one. Wrappers, fakes and lazy zeros do not."""
    if type(x).__torch_dispatch__ is not Tensor.__torch_dispatch__ or x.is_meta:
        return False
    try:
        storage = x.untyped_storage()
        return bool(storage.data_ptr()) or not storage.nbytes()
    except RuntimeError:
        return False


def check_storage(tensor: Tensor, view: View) -> int:
    """A storage can shrink under its tensor, as FSDP frees one. Returns the view's extent."""
    extent = operands.extent(view)[1]
    start = int(tensor.storage_offset()) * ITEMSIZE[view.dtype]
    storage = tensor.untyped_storage()
    if extent and (start + extent > storage.nbytes() or not storage.data_ptr()):
        raise ValueError(f"{view.array} must have memory for its elements, got a freed storage")
    return extent


def check_memory(tensors: Tensors) -> dict[str, tuple[int, View]]:
    """For PyTorch's own kernels, which check nothing. Describes each tensor that has memory."""
    described = {}
    for name, tensor in tensors.items():
        while torch_internals.is_transformed(tensor):
            tensor = torch.func.debug_unwrap(tensor, recurse=False)
        if has_bytes(tensor):
            described[name] = interfaces.describe_by_strides(tensor, name)
            check_storage(tensor, described[name][1])
    return described
