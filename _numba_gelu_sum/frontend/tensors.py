"""Kernels on tensors, launched directly: the bottom of every route for a tensor.

The first call with some layout is checked in full, and its plan is kept under the caller's
*question*: the arguments that are not tensors. A later call may reuse the plan only if `recall`
finds that nothing those checks looked at has changed.
"""

import sys
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..core import operands, passes, program
from ..core.jobs import OUT, Job
from ..core.operands import ITEMSIZE, PACKET, View
from ..core.passes import Request
from . import arguments, backends, interfaces, plan_cache, torch_internals
from .arguments import NAMES
from .overlap import Overlap
from .plan_cache import plans
from .torch_internals import current_device, current_stream

PLAIN = (Tensor, torch.nn.Parameter)
Memory = tuple[int, int, int, int]  # a tensor's place in the call, its phase, itemsize and extent


class TensorPlan(plan_cache.Plan):
    __slots__ = (
        *("allocate", "device", "launch", "memory", "overlap", "recognises", "request"),
        *("has_inference", "requires_grad", "result", "scratch_bytes", "several_gpus"),
    )
    recognises: Callable[..., bool]
    memory: list[Memory]
    requires_grad: bool
    has_inference: bool  # among its tensors; known only if one requires grad

    def __init__(self, request: Any, compiled: program.Program, device: int) -> None:
        self.request, self.device = request, device
        self.launch, self.scratch_bytes = compiled
        self.result: tuple[Any, ...] | None = None  # the shape, strides and dtype to allocate
        self.overlap: Overlap | None = None  # set instead for a call with `out`
        on_gpu = device != backends.CPU
        self.several_gpus = on_gpu and torch.cuda.device_count() > 1
        self.allocate = (
            torch_internals.allocate_on_gpu if on_gpu else torch_internals.allocate_on_cpu
        )

    def run(self, addresses: list[int]) -> Any:
        """The new result, if there is one. At small sizes this is the whole cost of a call."""
        device, allocate, result = self.device, self.allocate, None
        if self.several_gpus and current_device() != device:
            with torch.cuda.device(device):
                return self.run(addresses)
        if self.result:
            shape, strides, dtype = self.result
            result = allocate(shape, strides, dtype)
            addresses.insert(OUT, result.data_ptr())
        elif self.overlap:
            self.overlap.check(addresses)
        if self.scratch_bytes:  # its own, in stream order, so that other streams never share it
            scratch = allocate((self.scratch_bytes,), (1,), torch.uint8)
            addresses.append(scratch.data_ptr())
        self.launch(0 if device < 0 else current_stream(device), addresses)
        return result


Call = tuple[TensorPlan, list[int]]  # a plan, and the addresses to run it on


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


def is_plain(x: Tensor) -> bool:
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


def check_memory(tensor: Tensor, argument: str) -> tuple[int, View]:
    """For a tensor with bytes that PyTorch's own kernels will touch, since they check nothing."""
    address, view = interfaces.describe_by_strides(tensor, argument)
    check_storage(tensor, view)
    return address, view


def recall(question: Hashable, tensors: Sequence[Tensor]) -> Call | None:
    # The key holds x's number of elements because that is much cheaper to ask for than its shape.
    for plan in plans.get((question, tensors[0].numel()), ()):
        if plan.recognises(*tensors):
            addresses = []
            for index, phase, itemsize, extent in plan.memory:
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
                plan.used = True
                return plan, addresses
    return None


def plan_forward(
    question: Hashable, tensors: Mapping[str, Tensor], request: Request, dtype: torch.dtype
) -> Call:
    """`tensors` starts with x, and then with `out` if the caller gave one."""
    addresses, views, memory = describe(tensors)
    result = overlap = None
    if "out" in views:
        overlap = Overlap(list(views.values()))
    else:
        shape = operands.result_shape(views["x"].shape, request.dims, request.keepdim)
        views = {"x": views["x"], "out": operands.dense_view("out", NAMES[dtype], shape)} | views
        result = shape, operands.dense_strides(shape, 1), dtype
    plan = _plan(passes.forward(views, request), views, request, tensors["x"].get_device())
    plan.result, plan.overlap = result, overlap
    return remembered(question, plan, tensors.values(), memory), addresses


def _plan_backward(
    question: Hashable,
    tensors: Mapping[str, Tensor],
    request: Request,
    of: str,
    gradients: Sequence[Tensor],
) -> Call:
    """For the gradient `of` one input, and perhaps then x's.

    A call inserts the address of the first at OUT, and appends that of the second.
    """
    addresses, inputs, memory = describe(tensors)
    named = zip(("out", "gradient"), gradients, strict=False)
    outputs = {name: interfaces.describe_by_strides(tensor, name)[1] for name, tensor in named}
    views = {"x": inputs["x"], "out": outputs["out"]} | inputs | outputs
    device = gradients[0].get_device()
    jobs = passes.backward(views, request, of, backends.backend(device).fuses)
    plan = _plan(jobs, views, request, device)
    return remembered(question, plan, tensors.values(), memory), addresses


def run_backward(
    question: Hashable,
    call: Call | None,
    given: Mapping[str, Tensor],
    request: Request,
    of: str,
    pair: bool,
) -> list[Tensor]:
    """The gradient `of` one input and, for a `pair`, x's. `call` is what `recall` gave."""
    if not call:
        request = arguments.check_backward_call(given, request.options(), of)
    gradients = [torch.empty_like(given[of])]
    if pair:
        gradients.append(torch.empty_like(given["x"]))
    plan, addresses = call or _plan_backward(question, given, request, of, gradients)
    addresses.insert(OUT, gradients[0].data_ptr())
    if pair:
        addresses.append(gradients[1].data_ptr())
    plan.run(addresses)
    return gradients


def describe(tensors: Mapping[str, Tensor]) -> tuple[list[int], dict[str, View], list[Memory]]:
    addresses: list[int] = []
    views, memory = {}, []
    for argument, tensor in tensors.items():
        address, view = interfaces.describe_tensor(tensor, argument)
        extent = check_storage(tensor, view)
        memory.append((len(addresses), view.phase, ITEMSIZE[view.dtype], extent))
        addresses.append(address)
        views[argument] = view
    return addresses, views, memory


def _plan(jobs: Sequence[Job], arrays: Iterable[str], request: Request, device: int) -> TensorPlan:
    return TensorPlan(request, program.build(backends.backend(device), jobs, arrays), device)


def remembered(
    question: Hashable, plan: TensorPlan, tensors: Iterable[Tensor], memory: list[Memory]
) -> TensorPlan:
    x, *others = tensors
    plan.recognises, plan.memory = torch_internals.recogniser(x, *others), memory
    plan.requires_grad = x.requires_grad or any(tensor.requires_grad for tensor in others)
    plan.has_inference = plan.requires_grad and any(map(Tensor.is_inference, (x, *others)))
    plan_cache.add((question, x.numel()), plan)
    return plan
