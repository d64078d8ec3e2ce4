"""A vector as a value in Numba. LLVM spreads one of any length over the processor's registers."""

import functools
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

from ..numerics.lowering import Function, emits, llvm_type
from . import processor

_INDEX = ir.IntType(32)


class Vector(types.Type):  # type: ignore[misc]
    def __init__(self, scalar: Any, lanes: int) -> None:
        self.scalar, self.lanes = scalar, lanes
        super().__init__(f"Vector({lanes} x {scalar})")


@register_model(Vector)
class _Model(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector: Vector) -> None:
        scalar = manager.lookup(vector.scalar).get_value_type()
        super().__init__(manager, vector, ir.VectorType(scalar, vector.lanes))


@functools.cache
def loader(element: Any, lanes: int) -> Function:
    """address -> the vector there."""
    vector = Vector(numba.from_dtype(element), lanes)
    typed = emits(lambda address: vector(types.int64))
    return typed(lambda builder, address: _load(builder, address, llvm_type(vector)))


@functools.cache
def repeater(element: Any, size: int) -> Function:
    """address -> a vector of `size` bytes, filled with the element there."""
    scalar, vector = numba.from_dtype(element), Vector(types.int8, size)

    @emits(lambda address: vector(types.int64))
    def repeat(builder: Any, address: Any) -> Any:
        value, lanes = _load(builder, address, llvm_type(scalar)), 8 * size // scalar.bitwidth
        return builder.bitcast(_repeated(builder, value, lanes), llvm_type(vector))

    return repeat


def computer(lane: Function, real: Any, element: Any, lanes: int) -> Function:
    """(stretches, first) -> the vector of lane(stretches, i) from i = first, computed in `real`.

    A polynomial is one long chain of dependent instructions. A vector that fills several registers
    gives the processor several chains to work on at once.
    """
    vector = Vector(numba.from_dtype(element), lanes)
    width = processor.register_bytes() // np.dtype(real).itemsize
    hints = {"vectorize.width": width, "interleave.count": lanes // width, "unroll.disable": None}

    @intrinsic
    def compute(typing: Any, stretches: Any, first: Any) -> Any:
        function = typing.resolve_value_type(lane)
        called = typing.resolve_function_type(function, (stretches, types.int64), {})

        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            builder.fence("seq_cst", "singlethread")  # keeps loads from being hoisted out of here
            # A loop with one turn for each lane, which LLVM is told to do in a single turn.
            with builder.goto_entry_block():
                results = builder.alloca(context.get_value_type(vector.scalar), size=lanes)
            with cgutils.for_range(builder, context.get_constant(types.int64, lanes)) as loop:
                i = builder.add(args[1], loop.index)
                value = context.get_function(function, called)(builder, [args[0], i])
                value = context.cast(builder, value, called.return_type, vector.scalar)
                builder.store(value, builder.gep(results, [loop.index]))
                latch = builder.block
            _hint(latch.terminator, hints)
            whole = builder.bitcast(results, context.get_value_type(vector).as_pointer())
            return builder.load(whole, align=1)

        return vector(stretches, types.int64), generate

    return compute


@emits(lambda address, vector: types.void(types.int64, vector))
def store(builder: Any, address: Any, vector: Any) -> None:
    builder.store(vector, builder.inttoptr(address, vector.type.as_pointer()), align=1)


@emits(lambda a, b: a(a, b))
def add(builder: Any, a: Any, b: Any) -> Any:
    return builder.fadd(a, b)


@emits(lambda a, b: a(a, b))
def add_neighbours(builder: Any, a: Any, b: Any) -> Any:
    """a[0] + a[1], a[2] + a[3] and so on, and then the same for b."""
    halves = (_indices(range(first, 2 * a.type.count, 2)) for first in (0, 1))
    return builder.fadd(*(builder.shuffle_vector(a, b, half) for half in halves))


@emits(lambda vector, first, end: vector(vector, types.int32, types.int32))
def only(builder: Any, vector: Any, first: Any, end: Any) -> Any:
    """Zero in every lane outside first:end, whatever it held."""
    index = _indices(range(vector.type.count))
    low, high = (_repeated(builder, bound, vector.type.count) for bound in (first, end))
    inside = builder.icmp_signed(">=", index, low), builder.icmp_signed("<", index, high)
    return builder.select(builder.and_(*inside), vector, vector.type(None))


def _load(builder: Any, address: Any, kind: Any) -> Any:
    return builder.load(builder.inttoptr(address, kind.as_pointer()), align=1)


def _indices(values: range) -> Any:
    return ir.VectorType(_INDEX, len(values))(list(values))


def _repeated(builder: Any, scalar: Any, lanes: int) -> Any:
    one = builder.insert_element(ir.VectorType(scalar.type, lanes)(None), scalar, _INDEX(0))
    return builder.shuffle_vector(one, one, ir.VectorType(_INDEX, lanes)(None))


def _hint(branch: Any, hints: dict[str, int | None]) -> None:
    module = branch.module
    nodes = [
        module.add_metadata([f"llvm.loop.{name}", *([_INDEX(value)] if value else [])])
        for name, value in hints.items()
    ]
    # A loop's metadata starts with a reference to itself.
    loop = ir.MDValue(module, [], name=str(len(module.metadata)))
    loop.operands = (loop, *nodes)
    branch.set_metadata("llvm.loop", loop)
