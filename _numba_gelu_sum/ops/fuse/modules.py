"""What the modules of a fused site do when they are called.

Each gets a subclass of its own class, with another `__call__`. The GELU hands on its input as a
`DeferredGelu`, and the GRN computes both. A module that is *watched* by a hook, or whose settings
have changed, computes the GELU and runs its own `forward`, so that it sees what it would unfused.

A module's *mark* is the attribute that says what was proved of it. Pickles hold it, so it has only
built-in types, and its keys must keep their meaning.
"""

import functools
import sys
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from ...frontend.checks import DTYPES, may_hold
from ...frontend.library import stored_as
from ...frontend.tensors import PLAIN, exporting_to_onnx, has_kernels
from ...frontend.torch_internals import has_global_hooks, intercepted, is_traced_call_from
from ..grn import gelu_grn

_MARK = "_fused_grn"
_FLOATS = tuple(DTYPES.values())
_PLAIN_VALUES = bool, int, float, str, type(None)


class DeferredGelu:
    """A GELU's result, before it is computed. Only a change to the model lets other code see it."""

    def __init__(self, x: Tensor, gelu: nn.Module, approximate: str) -> None:
        self.x, self.gelu, self.approximate = x, gelu, approximate

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> NoReturn:
        raise RuntimeError(
            "fuse_grn joined this GELU to a GRN, but its result has gone elsewhere: "
            "call unfuse_grn(model) before changing the model or running a part of it"
        )


class _Fused:
    _fused_grn: Any = None  # the mark, or None if the module is not fused

    def __reduce_ex__(self: Any, protocol: Any) -> tuple[Any, ...]:
        """Pickle could not find this class by its name."""
        return fused_module, self._made_from, *super().__reduce_ex__(2)[2:]


class _FusedGelu(_Fused):
    def __call__(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs and _can_take(args[0]) and is_as_proved(self):
            # Where the result goes was proved for only one calling function.
            caller = self._fused_grn["caller"]
            if is_dynamo_compiling():
                defers = is_traced_call_from(caller)
            else:  # Both ONNX exporters intercept, and that is quicker to ask.
                is_for_onnx = intercepted() and exporting_to_onnx()
                defers = sys._getframe(1).f_code.co_qualname == caller and not is_for_onnx
            if defers:
                return DeferredGelu(args[0], self, self._fused_grn["form"])
        return super().__call__(*args, **kwargs)  # type: ignore[misc]


class _FusedIdle(_Fused):
    def __call__(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if args and type(args[0]) is DeferredGelu:
            if is_as_proved(self):
                return args[0]
            args = args[0].gelu.forward(args[0].x), *args[1:]
        return super().__call__(*args, **kwargs)  # type: ignore[misc]


class _FusedGrn(_Fused):
    def __call__(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if args and type(args[0]) is DeferredGelu:
            x, approximate = args[0].x, args[0].approximate
            others = (*args[1:], *kwargs.items())
            if is_as_proved(self) and (arguments := _grn_arguments(self, x, others)):
                weight, bias, eps, channels_last = arguments
                return gelu_grn(x, weight, bias, eps, channels_last, approximate)
            args = args[0].gelu.forward(x), *args[1:]
        return super().__call__(*args, **kwargs)  # type: ignore[misc]


@stored_as("_fused_module")
def fused_module(original: Any, role: str) -> nn.Module:
    """Make an empty fused module, for pickle to fill."""
    return object.__new__(_fused_class(original, role))


def mark(module: Any, role: str, **proved: Any) -> None:
    """Fuse a module: record its settings and what was proved of it, and swap its class."""
    absent = {name: None for name, parameter in module._parameters.items() if parameter is None}
    settings = [
        (name, value[:] if type(value) is list else value)
        for name, value in (vars(module) | absent).items()
        if is_constant(value) and name != "training"
        if not name.startswith(("_is_", "_compiled"))  # PyTorch and transformers set these.
    ]
    vars(module)[_MARK] = {"settings": settings, **proved}
    module.__class__ = _fused_class(module.__class__, role)


def unmark(module: nn.Module) -> None:
    """Undo `mark`. If a library has subclassed our class, that stays, and does nothing."""
    del vars(module)[_MARK]
    if made_from := vars(type(module)).get("_made_from"):
        module.__class__ = made_from[0]


def role_of(module: Any) -> str | None:
    """The module's part in its site ("gelu", "idle" or "grn"), or None if it is not fused."""
    return module._made_from[1] if _MARK in vars(module) else None


def is_as_proved(module: Any) -> bool:
    return has_its_settings(module) and not is_watched(module)


def has_its_settings(module: Any) -> bool:
    """Whether the module still has the settings that it was fused with, such as its eps."""
    if module._fused_grn is None:
        return False
    for name, value in module._fused_grn["settings"]:
        current = getattr(module, name, module)
        if type(current) is not type(value) or current != value:
            return False
    return True


def is_watched(module: nn.Module) -> bool:
    """Whether any hook applies. Some libraries hook a module by giving it its own `forward`."""
    forward_hooks = module._forward_hooks or module._forward_pre_hooks
    hooks = forward_hooks or module._backward_hooks or module._backward_pre_hooks
    return bool(hooks) or "forward" in module.__dict__ or bool(has_global_hooks())


def is_constant(value: Any) -> bool:
    if type(value) in (tuple, list):
        return all(is_constant(item) for item in value)
    return type(value) in _PLAIN_VALUES


@functools.cache
def _fused_class(original: Any, role: str) -> Any:
    """The subclass keeps the original's names: libraries initialise, wrap and trace by name."""
    kind = {"gelu": _FusedGelu, "idle": _FusedIdle, "grn": _FusedGrn}[role]
    names = {name: getattr(original, name) for name in ("__module__", "__qualname__", "__doc__")}
    return type(original.__name__, (kind, original), names | {"_made_from": (original, role)})


def _can_take(x: Any) -> bool:
    """Whether our kernels take x. A torch.fx `Proxy` fails, so FX records the unfused modules."""
    if not isinstance(x, Tensor) or hasattr(x, "device_mesh") or x.is_nested:
        return False
    return x.dtype in _FLOATS and x.layout == torch.strided and has_kernels(x)


def _grn_arguments(grn: Any, x: Tensor, others: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """The GRN's weight, bias, eps and `channels_last`, or None if not proved for such a call."""
    ranks, proved_for = grn._fused_grn["ranks"], grn._fused_grn["arguments"]
    if (
        (rank := x.dim()) not in ranks
        or (others and not is_constant(others))
        or others != proved_for
    ):
        return None
    weight_name, bias_name, eps, channels_last = ranks[rank]
    weight, bias = getattr(grn, weight_name), getattr(grn, bias_name) if bias_name else None
    channels = x.shape[-1 if channels_last else 1]
    if _goes_with(weight, x, channels) and (not bias_name or _goes_with(bias, x, channels)):
        return weight, bias, eps, channels_last
    return None


def _goes_with(parameter: Any, x: Tensor, channels: int) -> bool:
    """Whether a parameter suits x. Outside autocast, a wider one would widen the GRN's result."""
    if not (type(parameter) in PLAIN or _can_take(parameter)) or parameter.device != x.device:
        return False
    if parameter.dtype != x.dtype:
        may_be_cast = parameter.dtype == torch.float32 and not x.is_meta
        if not (may_be_cast and torch.is_autocast_enabled(x.device.type)):
            return False
    return may_hold(parameter.numel() == channels)
