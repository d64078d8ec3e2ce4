"""Has Numba turn a CPU kernel and its helpers into LLVM, and stop there.

`numba.jit` would also optimise each helper and make machine code of it. That takes as long again,
and is thrown away when the helper is inlined. All private names of Numba's compiler are here.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir
from numba import types
from numba.core import codegen, compiler, config
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.extending import intrinsic

from ..numerics import Builder, Function

# These passes handle closures, array expressions and other things that no kernel has.
_IDLE_PASSES = {"InlineClosureLikes", "InlineOverloads", "NopythonRewrites"}


def inlined(function: Function) -> Function:
    """Makes a helper that is compiled for whichever types it is given, and is always inlined."""
    return _helper(function, functools.cache(lambda given: _lower(function, given, inline=True)))


def on_integers(function: Function) -> Function:
    """Makes a helper whose arguments are all int64. It compiles once, and LLVM may inline it."""
    lowered = functools.cache(lambda: _lower(function, _integers(function), inline=False))
    return _helper(function, lambda given: lowered())


@global_compiler_lock
def module_of(kernel: Function, name: str) -> Any:
    """An LLVM module whose only public symbol is the kernel, as a C function called `name`."""
    lowered = _lower(kernel, _integers(kernel), inline=True)
    module = llvm.parse_assembly(str(_c_wrapper(lowered, name)))
    for library in (lowered.library, *lowered.library.needs):
        module.link_in(llvm.parse_assembly(library.get_llvm_str()))
    for function in module.functions:
        if not function.is_declaration and function.name != name:
            function.linkage = "internal"
    return module


def cpu_features() -> str:
    """The instruction sets to compile for, as Numba's settings have them."""
    return codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES


def register_bytes() -> int:
    """The width of the SIMD registers that loops are written for."""
    return 64 if "+avx512f" in cpu_features() else 32


def _integers(function: Function) -> tuple[Any, ...]:
    return (types.int64,) * function.__code__.co_argcount


def _helper(function: Function, lower: Callable[[Any], Any]) -> Function:
    """An intrinsic that calls what `lower` makes for the types of its arguments."""

    def define(typing: Any, *given: Any) -> Any:
        lowered = lower(given)

        def call(context: Any, builder: Builder, signature: Any, args: Any) -> Any:
            context.add_linking_libs([lowered.library])
            return context.call_internal(builder, lowered.fndesc, signature, args)

        return lowered.signature, call

    typing = inspect.Parameter("typing", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    parameters = typing, *inspect.signature(function).parameters.values()
    define.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return intrinsic(define)


def _lower(function: Function, arguments: tuple[Any, ...], inline: bool) -> Any:
    # "fastmath" stays off. LLVM would fuse a multiplication with an addition in one copy of a loop
    # and not in another, and which copy computes an element depends on the thread count.
    # "nrt", Numba's reference counting, is off so that a compiled kernel runs without Numba.
    flags = compiler.Flags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
    flags.forceinline, flags.error_model, flags.nrt = inline, "numpy", False
    typing, target = cpu_target.typing_context, cpu_target.target_context
    library = _Library(target.codegen(), function.__name__)
    return _Compiler(typing, target, library, arguments, None, flags, {}).compile_extra(function)


def _c_wrapper(lowered: Any, name: str) -> Any:
    """No kernel may raise, since C cannot pass that on. One that does stops the process."""
    module = lowered.library.create_ir_module(name)
    kind = ir.FunctionType(ir.VoidType(), [ir.IntType(64) for _ in lowered.signature.args])
    wrapper = ir.Function(module, kind, name)
    wrapper.attributes.add("nounwind")  # llvmlite drops `alignstack` if it is the only attribute.
    wrapper.attributes.alignstack = 64  # Otherwise a spilled vector may straddle cache lines.
    builder = ir.IRBuilder(wrapper.append_basic_block())
    call = builder, lowered.fndesc, lowered.signature, wrapper.args
    status, _ = lowered.target_context.call_internal_no_propagate(*call)
    with builder.if_then(status.is_error):
        builder.call(ir.Function(module, ir.FunctionType(ir.VoidType(), []), "llvm.trap"), [])
    builder.ret_void()
    return module


class _Compiler(compiler.CompilerBase):  # type: ignore[misc]
    def define_pipelines(self) -> list[Any]:
        pipeline = compiler.DefaultPassBuilder.define_nopython_pipeline(self.state)
        pipeline.passes = [p for p in pipeline.passes if p[0].__name__ not in _IDLE_PASSES]
        return [pipeline]


class _Library(codegen.JITCodeLibrary):  # type: ignore[misc]
    """Keeps one function as Numba wrote it, and the libraries of all that it calls."""

    def __init__(self, generator: Any, name: str) -> None:
        super().__init__(generator, name)
        self.needs: dict[Any, None] = {}  # an ordered set

    def add_ir_module(self, module: Any) -> None:
        self._text = str(module)

    def add_linking_library(self, library: Any) -> None:
        library._ensure_finalized()
        self.needs |= {library: None, **getattr(library, "needs", {})}

    def finalize(self) -> None:
        self._finalized = True

    def get_llvm_str(self) -> str:
        return self._text
