"""Numba functions whose bodies are written in LLVM, for what Numba's language lacks."""

import inspect
from collections.abc import Callable
from typing import Any

from numba.core.datamodel import default_manager
from numba.extending import intrinsic

Function = Callable[..., Any]


def emits(typed: Function) -> Callable[[Function], Function]:
    """Decorates emit(builder, *the arguments' LLVM values), which returns the result's.

    typed(*the arguments' Numba types) gives the function's signature.
    """

    def decorate(emit: Function) -> Function:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return emit(builder, *args)

        def define(typing: Any, *given: Any) -> Any:
            return typed(*given), generate

        define.__signature__ = inspect.signature(emit)  # type: ignore[attr-defined]
        return intrinsic(define)

    return decorate


def llvm_type(numba_type: Any) -> Any:
    return default_manager.lookup(numba_type).get_value_type()
