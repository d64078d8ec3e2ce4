"""Every private name of numba-cuda that the library relies on."""

import contextlib
import functools
import warnings
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np

from ...core import process

# These compiler passes handle closures, array expressions and other things that no kernel has.
_UNUSED_PASSES = {"InlineClosureLikes", "InlineOverloads", "NopythonRewrites"}
_signatures: dict[Any, Any] = {}  # a function and argument types -> a signature, or an error's text


@functools.cache
def load_numba_cuda() -> None:
    """Import numba-cuda and its registries, and leave NumPy as found.

    numba-cuda 0.30 uses a timedelta that NumPy 2.5 deprecates, and registers `np.row_stack`,
    which it no longer has.
    """
    with process.uninterrupted(), warnings.catch_warnings():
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
    """Compile device functions for `capability`, and spare Numba work that changes no result.

    Numba would otherwise open a context on GPU 0 to ask it. The lock keeps all other compiles out.
    """
    from numba import types
    from numba.cuda import compiler, dispatcher, target
    from numba.cuda.core.compiler_lock import global_compiler_lock

    device = SimpleNamespace(compute_capability=capability)
    with global_compiler_lock, contextlib.ExitStack() as patches:
        for owner, name, wrap in (
            (dispatcher, "get_current_device", lambda original: lambda: device),
            (compiler.CUDACompiler, "define_pipelines", _without_unused_passes),
            (types.Function, "get_call_type", _cached_call_type),
            (target.CUDATargetContext, "get_abi_sizeof", functools.cache),  # It parses a module.
        ):
            patches.enter_context(mock.patch.object(owner, name, wrap(getattr(owner, name))))
        yield


def _without_unused_passes(define_pipelines: Any) -> Any:
    def define(compiler: Any) -> list[Any]:
        (pipeline,) = define_pipelines(compiler)
        pipeline.passes = [p for p in pipeline.passes if p[0].__name__ not in _UNUSED_PASSES]
        return [pipeline]

    return define


def _cached_call_type(get_call_type: Any) -> Any:
    """Cache overload resolution: Numba tries dozens of templates for each `+`, several times."""
    from numba.core.errors import TypingError

    def cached(function: Any, context: Any, positional: Any, named: Any) -> Any:
        key = function, context, *positional, *dict(named).items()
        if key not in _signatures:
            try:
                _signatures[key] = get_call_type(function, context, positional, named)
            except TypingError as error:
                _signatures[key] = str(error)
        if isinstance(_signatures[key], str):
            raise TypingError(_signatures[key])
        return _signatures[key]

    return cached


@functools.cache
def structure_type() -> Any:
    """A Numba named-tuple type that is passed whole, like a C struct, and not field by field."""
    from numba import types
    from numba.cuda.datamodel import models
    from numba.cuda.extending import register_model

    class Structure(types.NamedTuple):  # type: ignore[misc]
        pass

    @register_model(Structure)
    class Model(models.TupleModel):  # type: ignore[misc]
        get_argument_type = models.TupleModel.get_value_type
        as_argument = from_argument = staticmethod(lambda builder, value: value)

    return Structure
