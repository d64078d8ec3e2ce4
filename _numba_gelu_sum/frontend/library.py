"""Registers the operators that PyTorch sees, and derives all that they do from an `Operation`.

Saved programs name them, so their schemas must never change. A parameter is a tensor, a field of
the operation's options, `dtype`, or `of` (`wrt` in the code): the input whose gradient a backward
operator gives. A backward operator with two results gives x's gradient too.
"""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, is_grad_enabled
from torch.autograd import forward_ad

from . import backends, tensors, torch_internals
from .autograd import record
from .checks import DTYPES, checked_empty, checked_size
from .operation import Call, Operation, Tensors, as_returned, check_tensors, unfused_results
from .tensors import PLAIN
from .torch_internals import in_a_mode, opaque_to_dynamo

_Function = TypeVar("_Function", bound=Callable[..., Any])
# A reloader may import the library again. The operators stay those of the first import.
_FIRST_IMPORT = not hasattr(torch.ops.numba_gelu_sum, "gelu_reduce")
_library = torch.library.Library("numba_gelu_sum", "FRAGMENT")
# Stored programs fix these names in the schemas. Everywhere else, the code uses the usual ones.
_OUR_NAMES = {"incoming": "grad_output", "outer": "grad_rescaled", "of": "wrt"}
OPERATORS: list["Operator"] = []
LOWERED: dict[Any, Callable[..., Any]] = {}  # each operator or helper, in PyTorch operations


def define(operation: Operation, name: str, parameters: str, results: int = 1) -> Any:
    """Define an operator that works in eager code, compilers, autograd, transforms and exports."""
    if _FIRST_IMPORT:
        schema = f"{name}({parameters}) -> ({', '.join(['Tensor'] * results)})"
        _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    packet, _, overload_name = name.partition(".")
    overload = getattr(getattr(torch.ops.numba_gelu_sum, packet), overload_name or "default")
    OPERATORS.append(operator := Operator(operation, overload, parameters, results))
    if _FIRST_IMPORT:
        for device in ("CPU", "CUDA"):
            _library.impl(overload, operator.kernel, device)
        _library.impl(overload, operator.autograd_kernel, "Autograd", with_keyset=True)
        torch.library.register_fake(overload, operator.fake_kernel, lib=_library)
        torch.library.register_vmap(overload, operator.batched, lib=_library)
        torch_internals.try_before_dispatch(overload, operator.repeat)
    # This must follow `try_before_dispatch`, which changes the overload's hash.
    LOWERED[overload] = operator.lowered
    return overload


def define_helper(
    schema: str,
    kernel: Callable[..., Any],
    fake: Callable[..., Any],
    lowered: Callable[..., Any],
    *tags: torch.Tag,
) -> Callable[..., Any]:
    """Define an operator on integers, whose kernel calls PyTorch's. Tracers do not look inside.

    TorchScript would make a constant of a `SymInt`. So it records another overload, `.tensor`,
    which takes each size as a tensor.
    """
    name, _, signature = schema.partition("(")
    sizes = [k for k, parameter in enumerate(signature.split(",")) if "SymInt" in parameter]

    def with_sizes(convert: Callable[[Any], Any], args: Sequence[Any]) -> list[Any]:
        return [convert(arg) if k in sizes else arg for k, arg in enumerate(args)]

    def from_tensors(*args: Any) -> Any:
        return default(*with_sizes(checked_size, args))

    def call(*args: Any) -> Any:
        if torch_internals.is_jit_tracing():
            return tensor_overload(*with_sizes(_as_tensor, args))
        return default(*args)

    if _FIRST_IMPORT:
        _library.define(schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
        _library.impl(
            name, opaque_to_dynamo(backends.fork_safe(kernel)), "CompositeExplicitAutograd"
        )
        torch.library.register_fake(f"numba_gelu_sum::{name}", fake, lib=_library)
        _library.define(f"{name}.tensor({signature.replace('SymInt', 'Tensor')}")
        _library.impl(f"{name}.tensor", from_tensors, "CompositeImplicitAutograd")
    packet = getattr(torch.ops.numba_gelu_sum, name)
    default, tensor_overload = packet.default, packet.tensor
    LOWERED.update({default: lowered, tensor_overload: from_tensors})
    return call


def _as_tensor(size: Any) -> Tensor:
    return size if isinstance(size, Tensor) else torch.full((), size, device="cpu")


def stored_as(name: str) -> Callable[[_Function], _Function]:
    """Have pickles and FX graphs import a function from the public module, under this name.

    The public module must define that name. The private files are then free to move.
    """

    def rename(function: _Function) -> _Function:
        function.__module__, function.__name__, function.__qualname__ = "numba_gelu_sum", name, name
        return function

    return rename


def prepare_for_dtensors(given: Iterable[Any]) -> None:
    """Register the sharding rules if any argument is a DTensor."""
    if any(hasattr(tensor, "device_mesh") for tensor in given):
        from . import dtensor  # It is slow to import.

        dtensor.register(OPERATORS)


class Operator:
    def __init__(self, operation: Operation, overload: Any, parameters: str, results: int) -> None:
        self.operation, self.overload, self._results = operation, overload, results
        types_and_names = [parameter.split() for parameter in parameters.split(",")]
        self.names = [_OUR_NAMES.get(name, name) for _, name in types_and_names]
        self._tensors, self._lists, self._floats = (  # the positions of each kind of parameter
            [k for k, (kind, _) in enumerate(types_and_names) if kind.startswith(start)]
            for start in ("Tensor", "int[]", "float")
        )
        # A compiled graph can make a dual tensor that only a slow test reveals. The operator meets
        # one while that graph is traced, though, and until then `repeat` need not look.
        self.may_repeat = True

    def parse(self, args: Sequence[Any]) -> tuple[Call, dict[str, Any]]:
        """The call, not yet checked, and its tensors."""
        named = dict(zip(self.names, args, strict=True))
        given = {self.names[k]: named.pop(self.names[k]) for k in self._tensors}
        given = {name: tensor for name, tensor in given.items() if tensor is not None}
        dtype, wrt = named.pop("dtype", None), (named.pop("wrt", "x"), "x")[: self._results]
        dtype = DTYPES.get(dtype, dtype or None)  # This and `empty` may come as text.
        if "empty" in named:
            named["empty"] = checked_empty(float(named["empty"]))
        options = self.operation.options(**named)
        return Call(self.operation, options, dtype, wrt if "grad_output" in given else ()), given

    def _key_and_tensors(self, args: Sequence[Any], direct: bool) -> tuple[Hashable, list[Tensor]]:
        """A call's cache key, and its tensors. This is quicker than `parse`."""
        cache_key, given = [*args, self, direct], []
        for k in self._tensors:
            if args[k] is not None:
                given.append(args[k])
                cache_key[k] = True
        for k in self._lists:
            cache_key[k] = tuple(args[k]) if isinstance(args[k], list) else args[k]
        for k in self._floats:
            cache_key[k] = args[k] if args[k] == args[k] else math.nan  # NaNs match by identity.
        return tuple(cache_key), given

    @opaque_to_dynamo
    def kernel(self, *args: Any, direct: bool = False) -> Any:
        cache_key, given = self._key_and_tensors(args, direct)
        ready = tensors.find_plan(cache_key, given) or tensors.plan_first_call(
            cache_key, *self.parse(args)
        )
        return tensors.run(ready)

    def repeat(self, args: Sequence[Any]) -> Any:
        """The results, or None unless `autograd_kernel` has launched this call class directly.

        This spares a compiled graph the dispatcher, which costs several times the launch.
        """
        if len(args) != len(self.names) or type(args[0]) not in PLAIN or in_a_mode():
            return prepare_for_dtensors(args)  # Inference mode will skip `autograd_kernel`.
        ready = self.may_repeat and tensors.find_plan(*self._key_and_tensors(args, True))
        if not ready or (ready[0].requires_grad and is_grad_enabled()):
            return None
        return tensors.run(ready)

    def fake_kernel(self, *args: Any) -> Any:
        call, given = self.parse(args)
        call, shape = check_tensors(call, given)
        alike = [
            torch.empty_like(given[name])
            if keeps_order
            else given[name].new_empty(given[name].shape)
            for name, keeps_order in call.result_models(given)
        ]
        return as_returned(alike or [given["x"].new_empty(shape, dtype=call.dtype)])

    @opaque_to_dynamo
    def autograd_kernel(self, keys: Any, *args: Any) -> Any:
        call, given = self.parse(args)
        direct = tensors.can_launch_directly(given.values())

        def compute(_: None) -> Any:
            if direct:  # A second trip through the dispatcher would cost more than the launch.
                return self.kernel(*args, direct=True)
            prepare_for_dtensors(given.values())
            return self.overload.redispatch(keys.remove(keys.highestPriorityTypeId()), *args)

        recorded = is_grad_enabled() and any(tensor.requires_grad for tensor in given.values())
        unfused = (recorded and call.wrt) or self._is_transformed(given, direct)
        if not (recorded or unfused):
            return compute(None)
        call, _ = check_tensors(call, given)
        if not unfused:
            return record((call, (*given,), compute, None), *map(_savable, given.items()))
        tensors.check_memory(given)
        if getattr(call.options, "check", False):  # Only the kernels check an array's values.
            compute(None)
        return unfused_results(call, given, accurate=True)

    def _is_transformed(self, given: Tensors, direct: bool) -> bool:
        """An autograd.Function inside an operator cannot serve torch.func or a dual tensor."""
        for tensor in given.values():
            if not direct and torch_internals.is_transformed(tensor):
                return True
            # The level is named because a compiled graph enters it without telling `forward_ad`.
            if direct or type(tensor) not in PLAIN:
                tangent = forward_ad.unpack_dual(tensor, level=0).tangent
            else:
                with torch_internals.not_intercepted():
                    tangent = forward_ad.unpack_dual(tensor, level=0).tangent
            if tangent is not None:
                self.may_repeat = False
                return True
        return False

    def batched(self, info: Any, batch_axes: Sequence[int | None], *args: Any) -> tuple[Any, int]:
        """The rule for vmap. Every tensor gets the batch as axis 0; expanding one costs nothing."""
        (call, given), axes = self.parse(args), dict(zip(self.names, batch_axes, strict=True))
        moved = {
            name: tensor.expand(info.batch_size, *tensor.shape)
            if (axis := axes[name]) is None
            else tensor.movedim(axis, 0)
            for name, tensor in given.items()
        }
        samples = {name: tensor.shape[1:] for name, tensor in moved.items()}
        options, _ = self.operation.check(samples, call.options)
        varying = [name for name in given if axes[name] is not None]
        return self.operation.batched(moved, call._replace(options=options), varying)

    def lowered(self, *args: Any) -> Any:
        call, given = self.parse(args)
        return unfused_results(check_tensors(call, given)[0], given, accurate=False)


def _savable(named: tuple[str, Tensor]) -> Tensor:
    """Copy an inference tensor for autograd to save. As in `F.gelu`, such an x has no gradient."""
    name, tensor = named
    if type(tensor) not in PLAIN or not tensor.is_inference():
        return tensor
    tensors.check_memory({name: tensor})
    return (tensor.detach() if name == "x" else tensor).clone()
