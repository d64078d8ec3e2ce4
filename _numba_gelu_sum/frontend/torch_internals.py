"""Every private name and layout of PyTorch and Numba that the library relies on."""

import contextlib
import functools
import types
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.autograd import forward_ad

from ..core import disk_cache

NO_RUNTIME = {"_nrt": False}  # Numba's option for code that counts no references

_C: Any = torch._C
_dispatch_modes = _C._len_torch_dispatch_stack
_function_modes = _C._is_torch_function_mode_enabled
_jit_tracing = _C._is_tracing
_transforms_active = _C._are_functorch_transforms_active
is_transformed = _C._functorch.is_functorch_wrapped_tensor
below_autograd = _C._AutoDispatchBelowAutograd

# Absent from builds without CUDA. The public versions take 9 and 0.5 microseconds.
raw_stream: Callable[[int], int] = getattr(_C, "_cuda_getCurrentRawStream", lambda index: 0)
current_device: Callable[[], int] = getattr(_C, "_cuda_getDevice", lambda: 0)


def pytorch_is_watching() -> bool:
    """Whether a mode, a tracer, a transform or forward-mode AD would miss a direct launch."""
    return bool(
        _dispatch_modes() or _jit_tracing() or _transforms_active() or watching_from_python()
    )


def watching_from_python() -> bool:
    """The watchers that leave no mark on the dispatcher, so that a `recogniser` misses them."""
    return _function_modes() or forward_ad._current_level >= 0


def recogniser(*tensors: torch.Tensor) -> Callable[..., bool]:
    """Dynamo's test that tensors are like these, of which it keeps none alive.

    It compares type, dtype, device, shape, strides, requires_grad and the dispatch keys in force,
    which tell of negated views, autocast, inference mode, dispatch modes, tracers and transforms.
    """
    return _C._dynamo.guards.TensorGuards(
        *tensors,
        dynamic_dims_sizes=[list(tensor.shape) for tensor in tensors],
        dynamic_dims_strides=[list(tensor.stride()) for tensor in tensors],
    ).check


def has_bytes(x: torch.Tensor) -> bool:
    """Whether x has elements in memory of its own. Wrappers, fakes and lazy zeros have none."""
    if type(x).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ or x.is_meta:
        return False
    try:
        return bool(x.data_ptr()) or not (x._is_zerotensor() or torch._is_functional_tensor(x))
    except RuntimeError:
        return False


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """Look at a tensor's layout without a mode or a subclass taking it for work to record."""
    with _C.DisableTorchFunction(), _C._DisableTorchDispatch(), _C._DisableFuncTorch():
        yield


def apply(function: type[torch.autograd.Function]) -> Callable[..., torch.Tensor]:
    """`function.apply` without its Python preamble, which serves only torch.func."""
    base: Any = super(torch.autograd.Function, function)
    return base.apply


def quick_allocator(device_type: str) -> Callable[..., torch.Tensor]:
    """Inductor's (shape, strides, dtype) -> a tensor on the current device; skips dispatch."""
    allocate: Callable[..., torch.Tensor] = getattr(
        _C._dynamo.guards, f"_empty_strided_{device_type}"
    )
    return allocate


def array_arguments(
    shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int
) -> tuple[tuple[int, ...], int]:
    """The 64-bit words in which a Numba kernel takes an array, and which one is its address."""
    owner = parent = address = 0
    return (owner, parent, int(np.prod(shape)), itemsize, address, *shape, *strides), 4


@functools.cache
def load_numba_cuda() -> None:
    """Import numba-cuda and its registries, and leave NumPy as found.

    numba-cuda 0.30 uses a timedelta that NumPy 2.5 deprecates, and registers `np.row_stack`,
    which it no longer has.
    """
    with disk_cache.lock, warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        from numba import cuda

        if getattr(cuda, "implementation", None) != "NVIDIA":
            return
        missing = "row_stack" not in vars(np)
        if missing:
            vars(np)["row_stack"] = lambda arrays: np.vstack(arrays)
        try:
            import numba.cuda.np.arrayobj  # noqa: F401
        finally:
            if missing:
                del vars(np)["row_stack"]


@contextlib.contextmanager
def compiling_for(capability: tuple[int, int]) -> Iterator[None]:
    """Have device functions target `capability`; left alone, they open a context on GPU 0."""
    from numba.cuda import dispatcher
    from numba.cuda.core.compiler_lock import global_compiler_lock

    with global_compiler_lock:
        original = dispatcher.get_current_device
        dispatcher.get_current_device = lambda: types.SimpleNamespace(compute_capability=capability)
        try:
            yield
        finally:
            dispatcher.get_current_device = original


def prefer_wide_vectors(function: Any) -> None:
    """On Intel processors LLVM otherwise stops at 256 bits. llvmlite's `add` refuses the name."""
    set.add(function.attributes, '"prefer-vector-width"="512"')
