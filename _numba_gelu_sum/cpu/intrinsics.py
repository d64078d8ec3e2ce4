"""Raw memory, and a say in inlining: what the CPU kernels need and Numba's language lacks."""

from typing import Any

import numba
from llvmlite import ir
from numba import types

from ..numerics.lowering import Function, emits, llvm_type

_CACHE_LINE = 64  # bytes


def pointer_to(element: Any) -> Function:
    """address -> a pointer that can be indexed."""
    return _from_address(types.CPointer(numba.from_dtype(element)))


def record_at(record: Any) -> Function:
    """address -> the NumPy record there."""
    return _from_address(numba.from_dtype(record))


def _from_address(result: Any) -> Function:
    typed = emits(lambda address: result(types.int64))
    return typed(lambda builder, address: builder.inttoptr(address, llvm_type(result)))


pairs_at = _from_address(types.CPointer(types.UniTuple(types.int64, 2)))
words_at = _from_address(types.CPointer(types.int64))
doubles_at = _from_address(types.CPointer(types.float64))


@emits(lambda size: types.int64(types.int64))
def stack_memory(builder: Any, size: Any) -> Any:
    """The address of `size` bytes that last until the calling function returns."""
    memory = builder.alloca(ir.IntType(8), size=size)
    memory.align = 64
    return builder.ptrtoint(memory, ir.IntType(64))


@emits(lambda *given: types.void(*[types.int64] * 4))
def call_loop(builder: Any, address: Any, target: Any, stretches: Any, length: Any) -> None:
    """Call the C function at `address`, which is one of the `loops`."""
    _call(builder, address, target, stretches, length)


@emits(lambda *given: types.void(*[types.int64] * 6))
def call_fold(
    builder: Any, address: Any, source: Any, target: Any, groups: Any, length: Any, width: Any
) -> None:
    """Likewise for `sums.fold`."""
    _call(builder, address, source, target, groups, length, width)


def _call(builder: Any, address: Any, *arguments: Any) -> None:
    kind = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
    builder.call(builder.inttoptr(address, kind.as_pointer()), arguments)


def prefetcher(size: int) -> Function:
    """prefetch(address) asks the cache for `size` bytes and does not wait. It never faults."""

    @emits(lambda address: types.void(types.int64))
    def prefetch(builder: Any, address: Any) -> None:
        pointer, flag = ir.IntType(8).as_pointer(), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [pointer, flag, flag, flag])
        hint = builder.module.declare_intrinsic("llvm.prefetch", [pointer], kind)
        for line in range(0, size, _CACHE_LINE):
            at = builder.inttoptr(builder.add(address, address.type(line)), pointer)
            builder.call(hint, [at, flag(0), flag(3), flag(1)])  # to read, nearest cache, data

    return prefetch


def _marker(*attributes: str) -> Function:
    return emits(types.void)(lambda builder: builder.function.attributes.update(attributes))


# A function calls one of these to tell LLVM about itself. The second also keeps its loops from
# being unrolled, which slows short ones.
not_inlined, as_written = _marker("noinline"), _marker("noinline", "optsize")
