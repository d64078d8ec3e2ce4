"""Raw memory, loop hints and one atomic: what the CPU kernels need and Numba's language lacks."""

from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ..numerics.arithmetic import Function
from ..numerics.calls import indexed_call


def pointer_to(element: Any) -> Function:
    """address -> a pointer that can be indexed."""
    return _from_address(types.CPointer(numba.from_dtype(element)))


def record_at(record: Any) -> Function:
    """address -> the NumPy record there."""
    return _from_address(numba.from_dtype(record))


def _from_address(result: Any) -> Function:
    @intrinsic
    def at(typing: Any, address: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return builder.inttoptr(args[0], context.get_value_type(result))

        return result(types.int64), generate

    return at


def stack_buffer(element: Any, length: int) -> Function:
    """() -> a pointer to `length` elements on the stack."""
    scalar = numba.from_dtype(element)

    @intrinsic
    def allocate(typing: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            buffer = cgutils.alloca_once(builder, context.get_value_type(scalar), size=length)
            buffer.align = 64
            return buffer

        return types.CPointer(scalar)(), generate

    return allocate


@intrinsic
def address_of(typing: Any, pointer: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.ptrtoint(args[0], ir.IntType(64))

    return types.int64(pointer), generate


def interleaved(body: Function) -> Function:
    """run(n, arguments) calls body(i, *arguments) for i in range(n), four vectors at a time.

    A polynomial is one long chain of dependent instructions. Left alone, LLVM vectorises one
    chain at a time, and the processor mostly waits.
    """

    @intrinsic
    def run(typing: Any, n: Any, arguments: Any) -> Any:
        emit = indexed_call(typing, body, arguments)

        def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
            # LLVM stops at 256 bits on Intel processors unless told. llvmlite's `add` refuses this.
            set.add(builder.function.attributes, '"prefer-vector-width"="512"')
            with cgutils.for_range(builder, args[0]) as loop:
                emit(context, builder, loop.index, args[1])
                latch = builder.block
            module = builder.module
            hint = module.add_metadata(["llvm.loop.interleave.count", ir.IntType(32)(4)])
            # A loop's metadata starts with a reference to itself.
            node = ir.MDValue(module, [], name=str(len(module.metadata)))
            node.operands = (node, hint)
            latch.terminator.set_metadata("llvm.loop", node)

        return types.void(types.int64, arguments), generate

    return run


@intrinsic
def fetch_add(typing: Any, words: Any, at: Any, amount: Any) -> Any:
    """Add to words[at] atomically, and return what it was."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.atomic_rmw("add", builder.gep(args[0], [args[1]]), args[2], "monotonic")

    return types.int64(words, types.int64, types.int64), generate
