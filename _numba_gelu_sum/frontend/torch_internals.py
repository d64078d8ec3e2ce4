"""Every private name of PyTorch that we use. Each has a fallback that is slower but right.

To *intercept* is to record or replace operators, as a mode, a tracer, the profiler or a transform
does. An interceptor cannot see a kernel that is launched directly, so it must get our operators.
"""

import contextlib
import functools
import pkgutil
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

_Function = TypeVar("_Function", bound=Callable[..., Any])
NAMES: list[str] = []  # The tests take each of these away, to try its fallback.


def _find(name: str, fallback: Any = None) -> Any:
    NAMES.append(name)
    try:
        return pkgutil.resolve_name(name)
    except (AttributeError, ImportError):
        return fallback


# ---- Interceptors ----


def _perhaps() -> bool:
    return True


_dispatch_modes = _find("torch._C:_len_torch_dispatch_stack", _perhaps)
_function_modes = _find("torch._C:_is_torch_function_mode_enabled", _perhaps)
_transforms = _find("torch._C:_are_functorch_transforms_active", _perhaps)
_profiling = _find("torch._C:_autograd._profiler_enabled", _perhaps)
_jit_tracing = _find("torch._C:_is_tracing", cast(Any, torch.jit).is_tracing)
_forward_ad: Any = forward_ad
if _find("torch.autograd.forward_ad:_current_level") is None:
    _forward_ad = SimpleNamespace(_current_level=0)


def intercepted() -> bool:
    """Whether anything may be intercepting operators."""
    return bool(in_a_mode() or _transforms() or _jit_tracing())


def is_jit_tracing() -> bool:
    """Whether `torch.jit.trace` is recording, as it also does for the older ONNX exporter."""
    return not is_dynamo_compiling() and _jit_tracing()


def in_a_mode() -> bool:
    """Whether a mode, the profiler or forward-mode AD is on. A `tensor_guard` can miss these."""
    return _function_modes() or _dispatch_modes() or _profiling() or _forward_ad._current_level >= 0


def surely_traced() -> bool:
    """Whether a tracer or a dispatch mode is known to be active."""
    return _jit_tracing() or (_dispatch_modes is not _perhaps and bool(_dispatch_modes()))


_pop_mode = _find("torch._C:_pop_torch_function_stack")
_push_mode = _find("torch._C:_push_on_torch_function_stack")
_DefaultDevice = _find("torch.utils._device:DeviceContext")


def past_default_device(function: Callable[..., Any], *arguments: Any) -> Any:
    """function(*arguments) with the mode of `torch.device(...)` lifted, if that is the top one.

    That mode only tells new tensors where to live, and our results say so themselves. Returns None
    without calling in any other case.
    """
    if not (_pop_mode and _push_mode and _function_modes is not _perhaps and _function_modes()):
        return None
    mode = _pop_mode()
    try:
        return function(*arguments) if type(mode) is _DefaultDevice else None
    finally:
        _push_mode(mode)


_TensorGuards = _find("torch._C:_dynamo.guards.TensorGuards")


def tensor_guard(*tensors: Tensor) -> Callable[..., bool]:
    """A test of whether tensors are like these in all but their layout and memory.

    Dynamo's guard compares, in one native call, type, dtype, device, rank, requires_grad and the
    dispatch keys, which tell of negated views, autocast and most interceptors. It keeps no tensor.
    """
    # Dynamo's guard would never pass a tensor that is given twice.
    if _TensorGuards is None or len({*map(id, tensors)}) < len(tensors):
        state = _state(tensors)
        return lambda *others: _state(others) == state
    unknown = [[None] * tensor.dim() for tensor in tensors]
    return _TensorGuards(*tensors, dynamic_dims_sizes=unknown, dynamic_dims_strides=unknown).check


def _state(tensors: tuple[Any, ...]) -> object:
    try:
        layouts = [(t.dtype, t.device, t.layout, len(t.stride())) for t in tensors]
        kinds = [
            (type(t), t.requires_grad, t.is_neg(), t.is_inference(), not t.data_ptr())
            for t in tensors
        ]
    except (AttributeError, RuntimeError, TypeError):  # One is not a dense tensor with an address.
        return object()
    return layouts, kinds, intercepted(), torch.is_autocast_enabled("cuda")


is_transformed: Callable[[Tensor], bool] = _find(
    "torch._C:_functorch.is_functorch_wrapped_tensor",
    lambda x: torch.func.debug_unwrap(x, recurse=False) is not x,
)

_OFF_SWITCHES = [
    _find(f"torch._C:{name}", contextlib.nullcontext)
    for name in ("DisableTorchFunction", "_DisableTorchDispatch", "_DisableFuncTorch")
]


@contextlib.contextmanager
def not_intercepted() -> Iterator[None]:
    """Look at a tensor without an interceptor taking that for work to record."""
    with _OFF_SWITCHES[0](), _OFF_SWITCHES[1](), _OFF_SWITCHES[2]():
        yield


# ---- Dynamo, autograd and other tracers ----

_set_strategy = _find("torch._C:_dynamo.eval_frame.set_code_exec_strategy")
_Strategy = _find("torch._C:_dynamo.eval_frame._FrameExecStrategy")
_SKIP = _find("torch._C:_dynamo.eval_frame._FrameAction.SKIP")


def opaque_to_dynamo(function: _Function) -> _Function:
    """While `function` runs, Dynamo leaves it and all that it calls alone, at no cost to a call.

    Dynamo runs what it cannot trace, but goes on compiling each function called from there, and
    would garble a planner or Numba. Code that Dynamo is tracing must not call `function`.
    """
    if not (_set_strategy and _Strategy and _SKIP is not None):
        return cast(_Function, torch.compiler.disable(function))
    _set_strategy(function.__code__, _Strategy(_SKIP, _SKIP))
    return function


def never_traced(function: _Function) -> _Function:
    """`torch.compiler.disable`, without the seconds that importing Dynamo takes."""

    @opaque_to_dynamo
    def call(*args: Any, **kwargs: Any) -> Any:
        run = torch.compiler.disable(function) if is_dynamo_compiling() else function
        return run(*args, **kwargs)

    return cast(_Function, functools.wraps(function)(call))


def constant_for_dynamo(function: _Function) -> _Function:
    """Have Dynamo run `function`, not trace it: `assume_constant_result` without the import."""
    cast(Any, function)._dynamo_marked_constant = True
    return function


def _is_transforming_or_exporting() -> bool:
    return bool(_transforms() or _jit_tracing() or torch.compiler.is_exporting())


@constant_for_dynamo
def can_record_nodes() -> bool:
    """Whether an `autograd.Function` can be used here.

    Transforms and forward mode refuse a plain one, and an export loses its backward pass.
    """
    return _forward_ad._current_level < 0 and not _is_transforming_or_exporting()


def can_record_node_for(*tensors: Any) -> bool:
    """As `can_record_nodes`, but forward mode counts only if one of `tensors` is dual."""
    if is_dynamo_compiling() or _forward_ad._current_level < 0:
        return can_record_nodes()
    if _is_transforming_or_exporting():
        return False
    return all(t is None or forward_ad.unpack_dual(t).tangent is None for t in tensors)


has_global_hooks = _find("torch.nn.modules.module:_has_any_global_hook", _perhaps)


@constant_for_dynamo
def is_traced_call_from(qualified_name: str) -> bool:
    """Whether the function that Dynamo is tracing was called by one of this name."""
    try:
        translator = pkgutil.resolve_name("torch._dynamo.symbolic_convert:InstructionTranslator")
        return translator.current_tx().output.current_tx.parent.f_code.co_qualname == qualified_name
    except (AttributeError, ImportError):
        return False


def is_loading_a_graph(proxy: Any) -> bool:
    """torch.fx opens a stored graph by tracing its code again, with a tracer of this name."""
    return type(proxy.tracer).__name__ == "KeepModules"


def try_before_dispatch(operator: Any, attempt: Callable[[Any], Any]) -> None:
    """Have a call of our `operator` from Python return what `attempt` does, unless that is None."""
    dispatch = vars(operator).get("_op")
    if dispatch is None:
        return

    @opaque_to_dynamo
    def call(*args: Any, **kwargs: Any) -> Any:
        result = None if kwargs else attempt(args)
        return dispatch(*args, **kwargs) if result is None else result

    operator._op = functools.wraps(dispatch)(call)


_bare_apply = _find("torch._C:_FunctionBase.__dict__", {}).get("apply")


def apply(function: type[torch.autograd.Function]) -> Callable[..., Tensor]:
    """`function.apply` without its Python preamble, which serves only torch.func."""
    return _bare_apply.__get__(None, function) if _bare_apply else function.apply


def ragged_axis(jagged: Tensor) -> int:
    """A jagged tensor's ragged axis. Only its size is symbolic, unless a compiler is tracing."""
    if hasattr(jagged, "_ragged_idx"):
        return cast(Any, jagged)._ragged_idx
    return next(d for d in range(1, jagged.dim()) if not isinstance(jagged.shape[d], int))


# ---- Allocation and streams ----


def _allocator(device: str) -> Callable[..., Tensor]:
    def allocate(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    return _find(f"torch._C:_dynamo.guards._empty_strided_{device}", allocate)


# Inductor's allocators take (shape, strides, dtype), use the current device and skip dispatch.
allocate_on_cpu, allocate_on_gpu = _allocator("cpu"), _allocator("cuda")

# The public versions take 9 and 0.5 microseconds.
current_stream: Callable[[int], int] = _find(
    "torch._C:_cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream
)
current_device: Callable[[], int] = _find("torch._C:_cuda_getDevice", torch.cuda.current_device)
