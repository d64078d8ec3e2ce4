"""Launches kernels directly on tensors. Every route that reaches a kernel with a tensor ends here.

The first call of a call class (see `plan_cache`) is checked in full, and the class is kept under
the caller's cache key: the arguments that are not tensors. The checks of shapes are part of
planning, so a trace has them among its guards. The tensors' memory is checked in every call.
"""

import sys
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from ..core.layout import ITEMSIZE, VECTOR_BYTES, Shape, View, dense_strides, extent, strides_like
from . import backends, plan_cache, torch_internals
from .checks import DTYPES, NAMES, check_dense, checked_address, view_of
from .operation import Call, Tensors, check_shapes, check_tensors
from .plan_cache import DynamicPlanner, Plan, classes
from .torch_internals import allocate_on_cpu, allocate_on_gpu, current_device, current_stream

PLAIN = (Tensor, torch.nn.Parameter)
_QUICK_TO_TRY = 4  # A call class that is further back than this under its key moves to the front.


class TensorClass:
    """A call class: the calls that differ only in their tensors' sizes, strides and addresses."""

    __slots__ = (
        *("allocate", "call", "device", "dtypes", "has_inference", "names", "plan"),
        *("matches", "requires_grad", "several_gpus"),
    )

    def __init__(self, call: Call, tensors: Tensors) -> None:
        self.call, _ = check_tensors(call, tensors)
        for name, tensor in tensors.items():
            check_storage(tensor, describe_tensor(tensor, name)[1])
        self.names, self.device = (*tensors,), tensors["x"].get_device()
        self.dtypes = [NAMES[tensor.dtype] for tensor in tensors.values()]
        self.matches = torch_internals.tensor_guard(*tensors.values())
        self.requires_grad = any([tensor.requires_grad for tensor in tensors.values()])
        self.has_inference = self.requires_grad and any(map(Tensor.is_inference, tensors.values()))
        self.several_gpus = self.device != backends.CPU and torch.cuda.device_count() > 1
        self.allocate = allocate_on_cpu if self.device == backends.CPU else allocate_on_gpu
        self.plan = DynamicPlanner(self._plan).plan

    def _plan(self, *layouts: Any) -> Plan:
        views, strides, extents = {}, {}, []
        for k, (name, dtype) in enumerate(zip(self.names, self.dtypes, strict=True)):
            shape, strides[name], misalignment = layouts[3 * k : 3 * k + 3]
            views[name] = view = in_bytes(name, dtype, (*shape,), strides[name], misalignment)
            if 0 not in shape:
                extents.append((k, ITEMSIZE[dtype], extent(view)[1]))
        call, shape = check_shapes(self.call, views, self.call.dtype)

        to_allocate = []  # the shape, strides and dtype of each result
        for name, keeps_order in call.result_models(views):
            _, dtype, sizes, *_ = views[name]
            same_order = strides_like(sizes, strides[name]) if keeps_order else None
            to_allocate.append((sizes, same_order or dense_strides(sizes, 1), DTYPES[dtype]))
        if not to_allocate and "out" not in views:
            to_allocate.append((shape, dense_strides(shape, 1), call.dtype))
        results = {}
        for name, (sizes, out_strides, dt) in zip(("out", "stored"), to_allocate, strict=False):
            results[name] = in_bytes(name, NAMES[dt], sizes, out_strides, 0)
        return plan_cache.make_plan(call, views, results, self.device, to_allocate, extents)


Ready = tuple[TensorClass, Plan, list[int]]  # a call class, its plan, and the addresses to run on


def run(ready: Ready) -> Any:
    """Launch, and return any new results. This and `find_plan` are all that a small call costs."""
    call_class, (launch, commands, scratch_bytes, to_allocate, _, _), addresses = ready
    device, allocate = call_class.device, call_class.allocate
    results: Any = None
    if call_class.several_gpus and current_device() != device:
        with torch.cuda.device(device):
            return run(ready)
    for shape, strides, dtype in to_allocate:
        result = allocate(shape, strides, dtype)
        addresses.append(result.data_ptr())
        results = result if results is None else (results, result)
    if scratch_bytes:  # Each call allocates its own, so that streams never share it.
        scratch = allocate((scratch_bytes,), (1,), torch.uint8)
        addresses.append(scratch.data_ptr())
    launch(commands, 0 if device < 0 else current_stream(device), addresses)
    return results


def find_plan(
    cache_key: Hashable, tensors: Sequence[Tensor], known: Any = None, sizes: Any = None
) -> Ready | None:
    """The plan for these tensors, or None if no call class fits or a tensor lacks its memory.

    The classes tried are those `known`, or else those under the key. Any further `sizes` that the
    plan depends on go to the planner as one more layout.
    """
    layouts: Any
    try:
        known = known or classes[cache_key]
        # The layouts come first: a nested tensor raises here, where a tensor guard would abort.
        if len(tensors) == 1:  # The loop would add a twentieth to the commonest call.
            x = tensors[0]
            addresses = [address := x.data_ptr()]
            layouts = x.shape, x.stride(), address % VECTOR_BYTES
        else:
            addresses, layouts = [], []
            for x in tensors:
                addresses.append(address := x.data_ptr())
                layouts += x.shape, x.stride(), address % VECTOR_BYTES
        for call_class in known:
            if call_class.matches(*tensors):
                break
        else:
            return None
    except (AttributeError, KeyError, RuntimeError, TypeError):  # The checks name a bad argument.
        return None
    if call_class is not known[0] and call_class not in known[:_QUICK_TO_TRY]:
        plan_cache.add_class(cache_key, call_class)
    plan = call_class.plan(*layouts, sizes, (), 0) if sizes else call_class.plan(*layouts)
    for index, itemsize, length in plan.extents:  # This is `check_storage`, inlined for speed.
        x = tensors[index]
        start = x.storage_offset() * itemsize
        if addresses[index] <= start or start + length > x.untyped_storage().nbytes():
            return None
    return call_class, plan, addresses


def plan_first_call(cache_key: Hashable, call: Call, tensors: Tensors) -> Ready:
    call_class = TensorClass(call, tensors)
    ready = find_plan(cache_key, [*tensors.values()], [call_class])
    assert ready, "a new class has checked the tensors' memory"
    plan_cache.add_class(cache_key, call_class)
    return ready


# ---- Which route a tensor can take ----


def can_launch_directly(tensors: Iterable[Tensor]) -> bool:
    return not torch_internals.intercepted() and all(map(is_plain, tensors))


def has_kernels(x: Tensor) -> bool:
    """Whether our operators serve x's device. A ROCm build calls its GPUs "cuda" too."""
    return x.is_cpu or x.is_meta or (x.is_cuda and not torch.version.hip)


def exporting_to_onnx() -> bool:
    """Neither exporter knows our operators. Importing torch.onnx just to ask would be slow."""
    return (
        not is_dynamo_compiling() and "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()
    )


def traces_our_operators(x: Tensor) -> bool:
    """Whether TorchScript is tracing, and will record a call on x as one of our operators."""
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


# ---- Checking and describing a tensor's memory ----


def check_storage(tensor: Tensor, view: View) -> None:
    """Check that a storage has not shrunk under its tensor, as it does when FSDP frees one."""
    length = extent(view)[1]
    start = int(tensor.storage_offset()) * ITEMSIZE[view.dtype]
    storage = tensor.untyped_storage()
    if length and (start + length > storage.nbytes() or not storage.data_ptr()):
        raise ValueError(f"{view.array} must have memory for its elements, got a freed storage")


def check_memory(tensors: Tensors) -> dict[str, tuple[int, View]]:
    """Check storages, as PyTorch's kernels do not. Return each real tensor's address and view."""
    described = {}
    for name, tensor in tensors.items():
        while torch_internals.is_transformed(tensor):
            tensor = torch.func.debug_unwrap(tensor, recurse=False)
        if has_bytes(tensor):
            described[name] = describe_by_strides(tensor, name)
            check_storage(tensor, described[name][1])
    return described


def describe_tensor(tensor: Tensor, argument: str) -> tuple[int, View]:
    """The address and view. A CUDA x gives its array interface; for others, strides are quicker."""
    if argument != "x" or not tensor.is_cuda:
        return describe_by_strides(tensor, argument)
    # The interface refuses a tensor that requires grad.
    interface = (tensor.detach() if tensor.requires_grad else tensor).__cuda_array_interface__
    address, shape, strides = interface["data"][0], interface["shape"], interface["strides"]
    return _address_and_view(argument, NAMES[tensor.dtype], address, shape, strides)


def describe_by_strides(tensor: Tensor, argument: str) -> tuple[int, View]:
    """The address and view, found without an operator that a mode or a tracer would record."""
    size, shape = tensor.itemsize, tuple(map(int, tensor.shape))
    strides = [int(stride) * size for stride in tensor.stride()]
    return _address_and_view(argument, NAMES[tensor.dtype], tensor.data_ptr(), shape, strides)


def in_bytes(
    argument: str, dtype: str, shape: Shape, strides: Sequence[int], misalignment: int
) -> View:
    """A view, from strides that count elements, as PyTorch's do."""
    byte_strides = [stride * ITEMSIZE[dtype] for stride in strides]
    return view_of(argument, dtype, shape, byte_strides, misalignment)


def _address_and_view(
    argument: str, dtype: str, address: int, shape: Shape, strides: Sequence[int] | None
) -> tuple[int, View]:
    address = checked_address(argument, address, shape)
    return address, view_of(argument, dtype, shape, strides or (), address % VECTOR_BYTES)


def check_plain_input(x: Any) -> None:
    """Check the argument of `gelu_sum_plain`, since the plain kernel itself checks nothing."""
    if not isinstance(x, torch.Tensor):
        raise TypeError(f"x must be a CUDA tensor, got {type(x).__name__}")
    check_dense(x, "x")
    if x.dtype not in (torch.float32, torch.float64):
        raise TypeError(f"x's dtype must be float32 or float64, got {x.dtype}; use gelu_sum")
    if x.dim() != 3:
        raise ValueError(f"x must be 3-D, got shape {tuple(x.shape)}; use gelu_sum")
    recording = x.requires_grad and torch.is_grad_enabled()
    if recording or forward_ad.unpack_dual(x).tangent is not None:
        raise RuntimeError("x's gradient is being recorded, and this kernel has none; use gelu_sum")
    if not (x.is_cuda and has_kernels(x)):
        raise ValueError(f"x must be on a CUDA GPU, got {x.device}; use gelu_sum")
    if not is_plain(x) or torch_internals.surely_traced():
        raise TypeError("x must be an ordinary tensor, outside any tracer or mode; use gelu_sum")
    check_memory({"x": x})
    backends.cuda_driver()  # If the compiler is missing, this says what to install.
