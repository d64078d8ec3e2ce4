"""Kernels on tensors, launched directly: the bottom of every route for a tensor.

The first call with some layout is checked in full, and its plan is kept under the caller's
*question*: the arguments that are not tensors. A later call may reuse the plan only if nothing
that those checks looked at has changed.
"""

import sys
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..core import operands
from ..core.operands import ITEMSIZE, PACKET, View
from . import backends, interfaces, plans, torch_internals
from .arguments import NAMES
from .operation import Call, Tensors, check_tensors
from .plans import by_layout, latest
from .torch_internals import allocate_on_cpu, allocate_on_gpu, current_device, current_stream

PLAIN = (Tensor, torch.nn.Parameter)


class TensorPlan(plans.Plan):
    __slots__ = (
        *("allocate", "has_inference", "memory", "recognises"),
        *("requires_grad", "results", "several_gpus"),
    )

    def __init__(self, call: Call, tensors: Tensors) -> None:
        (call, shape), x = check_tensors(call, tensors), tensors["x"]
        views, memory = {}, []  # each tensor's index, phase, itemsize and extent
        for name, tensor in tensors.items():
            views[name] = view = interfaces.describe_tensor(tensor, name)[1]
            extent = check_storage(tensor, view)
            memory.append((len(views) - 1, view.phase, ITEMSIZE[view.dtype], extent))
        results, layouts = {}, []  # the shape, strides and dtype of each, to allocate
        # These are made only to learn PyTorch's choice of strides.
        for name, alike in zip(("out", "stored"), call.empty_results(tensors), strict=False):
            results[name] = interfaces.describe_by_strides(alike, name)[1]
            layouts.append((tuple(alike.shape), alike.stride(), alike.dtype))
        if not results and "out" not in tensors:
            results["out"] = operands.dense_view("out", NAMES[call.dtype], shape)
            layouts.append((shape, operands.dense_strides(shape, 1), call.dtype))
        super().__init__(call, views, results, x.get_device())

        self.memory, self.results = tuple(memory), tuple(layouts)
        self.recognises = torch_internals.recogniser(*tensors.values())
        self.requires_grad = any([tensor.requires_grad for tensor in tensors.values()])
        self.has_inference = self.requires_grad and any(map(Tensor.is_inference, tensors.values()))
        self.several_gpus = self.device != backends.CPU and torch.cuda.device_count() > 1
        self.allocate = allocate_on_cpu if self.device == backends.CPU else allocate_on_gpu

    def run(self, addresses: list[int]) -> Any:
        """The new results, if there are any. At small sizes this is the whole cost of a call."""
        device, allocate = self.device, self.allocate
        results: Any = None
        if self.several_gpus and current_device() != device:
            with torch.cuda.device(device):
                return self.run(addresses)
        for shape, strides, dtype in self.results:
            result = allocate(shape, strides, dtype)
            addresses.append(result.data_ptr())
            results = result if results is None else (results, result)
        if self.scratch_bytes:  # its own, in stream order, so that other streams never share it
            scratch = allocate((self.scratch_bytes,), (1,), torch.uint8)
            addresses.append(scratch.data_ptr())
        self.launch(0 if device < 0 else current_stream(device), addresses)
        return results


Ready = tuple[TensorPlan, list[int]]  # a plan, and the addresses to run it on


def recall(question: Hashable, tensors: Sequence[Tensor], plan: Any = None) -> Ready | None:
    """The plan whose first call's checks would have found the same in these tensors, if any.

    It tries `plan` alone, or else the latest few of this size, and then all of this layout.
    """
    try:
        # The number of elements is much cheaper to ask for than the shape.
        hint = question, tensors[0].numel()
        for found in (plan,) if plan else latest.get(hint, ()):
            if found.recognises(*tensors):
                addresses = []
                for index, phase, itemsize, extent in found.memory:
                    tensor = tensors[index]
                    address, start = tensor.data_ptr(), tensor.storage_offset() * itemsize
                    if extent and not (  # `check_storage` again, inline for speed
                        address % PACKET == phase
                        and start < address
                        and start + extent <= tensor.untyped_storage().nbytes()
                    ):
                        break
                    addresses.append(address)
                else:
                    found.used = True
                    return found, addresses
        others = () if plan else by_layout.get(_key(question, tensors), ())
    except (AttributeError, RuntimeError, TypeError):  # a bad argument, which the checks will name
        return None
    for other in others:  # they differ in little but their devices and PyTorch's state
        if ready := recall(question, tensors, other):
            plans.note_latest(hint, other)
            return ready
    return None


def plan_anew(question: Hashable, call: Call, tensors: Tensors) -> Ready:
    plan, given = TensorPlan(call, tensors), [*tensors.values()]
    question = plans.shared(question)
    plans.add(_key(question, given), plan)
    plans.note_latest((question, given[0].numel()), plan)
    return plan, [tensor.data_ptr() for tensor in given]


def _key(question: Hashable, tensors: Sequence[Tensor]) -> Hashable:
    """A hash saves memory, and will do because `recall` checks each plan that it finds."""
    layouts = [(t.dtype, t.shape, t.stride(), t.data_ptr() % PACKET) for t in tensors]
    return hash((question, *layouts)), question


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
