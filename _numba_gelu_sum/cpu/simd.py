"""What the CPU's kernels need and Numba's language lacks, written in LLVM.

A SIMD vector here may have any number of lanes: LLVM spreads it over as many registers as it needs.
"""

import functools
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

from ..numerics import Builder, Function, Real, Value
from ..numerics.arithmetic import Arithmetic, bitcast, emits, llvm_type
from . import numba_internals

_CACHE_LINE = 64  # bytes
_INDEX = ir.IntType(32)
_EXP2_DEGREE = {"float32": 5, "float16": 4, "bfloat16": 4}


# ---- Raw memory, calls and inlining ----


def pointer_to(element: Any) -> Function:
    """A function from an address to a pointer, which can be indexed."""
    return _from_address(types.CPointer(numba.from_dtype(element)))


def record_at(record: Any) -> Function:
    """A function from an address to the NumPy record there."""
    return _from_address(numba.from_dtype(record))


def _from_address(result: Any) -> Function:
    typed = emits(lambda address: result(types.int64))
    return typed(lambda builder, address: builder.inttoptr(address, llvm_type(result)))


pairs_at = _from_address(types.CPointer(types.UniTuple(types.int64, 2)))
bytes_at, int32s_at, words_at = map(pointer_to, (np.int8, np.int32, np.int64))
doubles_at = pointer_to(np.float64)


@emits(lambda size: types.int64(types.int64))
def stack_memory(builder: Builder, size: Value) -> Value:
    """The address of `size` bytes that last until the calling function returns."""
    memory = builder.alloca(ir.IntType(8), size=size)
    memory.align = 64
    return builder.ptrtoint(memory, ir.IntType(64))


@emits(lambda *given: types.void(*[types.int64] * 4))
def call_loop(
    builder: Builder, address: Value, target: Value, stretches: Value, length: Value
) -> None:
    _call(builder, address, target, stretches, length)


@emits(lambda *given: types.void(*[types.int64] * 6))
def call_fold(
    builder: Builder,
    address: Value,
    source: Value,
    target: Value,
    groups: Value,
    length: Value,
    width: Value,
) -> None:
    _call(builder, address, source, target, groups, length, width)


def _call(builder: Builder, address: Value, *arguments: Value) -> None:
    """Calls the C function at `address`."""
    kind = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
    builder.call(builder.inttoptr(address, kind.as_pointer()), arguments)


def prefetcher(size: int) -> Function:
    """prefetch(address) asks the cache for `size` bytes and does not wait. It never faults."""

    @emits(lambda address: types.void(types.int64))
    def prefetch(builder: Builder, address: Value) -> None:
        pointer, flag = ir.IntType(8).as_pointer(), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [pointer, flag, flag, flag])
        hint = builder.module.declare_intrinsic("llvm.prefetch", [pointer], kind)
        for line in range(0, size, _CACHE_LINE):
            at = builder.inttoptr(builder.add(address, address.type(line)), pointer)
            builder.call(hint, [at, flag(0), flag(3), flag(1)])  # a read, into L1, of data

    return prefetch


def _marker(*attributes: str) -> Function:
    return emits(types.void)(lambda builder: builder.function.attributes.update(attributes))


# A function that calls one of these is not inlined. `as_written` also keeps LLVM from unrolling the
# function's loops, which would slow the short ones.
not_inlined, as_written = _marker("noinline"), _marker("noinline", "optsize")


# ---- Vectors ----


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
    """A function from an address to the vector there."""
    vector = Vector(numba.from_dtype(element), lanes)
    typed = emits(lambda address: vector(types.int64))
    return typed(lambda builder, address: _load(builder, address, llvm_type(vector)))


@functools.cache
def repeater(element: Any, size: int) -> Function:
    """A function from an address to a vector of `size` bytes, filled with the element there."""
    scalar, vector = numba.from_dtype(element), Vector(types.int8, size)

    @emits(lambda address: vector(types.int64))
    def repeat(builder: Builder, address: Value) -> Value:
        value, lanes = _load(builder, address, llvm_type(scalar)), 8 * size // scalar.bitwidth
        return builder.bitcast(_repeated(builder, value, lanes), llvm_type(vector))

    return repeat


def vectorised(scalar: Function, real: Any, element: Any, lanes: int) -> Function:
    """compute(stretches, first) has scalar(stretches, first + i) in lane i. It works in `real`.

    A polynomial is one long chain of dependent instructions. A vector that fills several registers
    gives the processor several chains to work on at once.
    """
    vector = Vector(numba.from_dtype(element), lanes)
    width = numba_internals.register_bytes() // np.dtype(real).itemsize
    hints = {"vectorize.width": width, "interleave.count": lanes // width, "unroll.disable": None}

    @intrinsic
    def compute(typing: Any, stretches: Any, first: Any) -> Any:
        function = typing.resolve_value_type(scalar)
        called = typing.resolve_function_type(function, (stretches, types.int64), {})

        def generate(context: Any, builder: Builder, signature: Any, args: Any) -> Value:
            builder.fence("seq_cst", "singlethread")  # Loads cannot be hoisted past this.
            # This loop has one iteration for each lane, and LLVM is told to do them all at once.
            with builder.goto_entry_block():
                results = builder.alloca(context.get_value_type(vector.scalar), size=lanes)
            with cgutils.for_range(builder, context.get_constant(types.int64, lanes)) as loop:
                i = builder.add(args[1], loop.index)
                value = context.get_function(function, called)(builder, [args[0], i])
                value = context.cast(builder, value, called.return_type, vector.scalar)
                builder.store(value, builder.gep(results, [loop.index]))
                latch = builder.block
            _add_loop_hints(latch.terminator, hints)
            whole = builder.bitcast(results, context.get_value_type(vector).as_pointer())
            return builder.load(whole, align=1)

        return vector(stretches, types.int64), generate

    return compute


@emits(lambda address, vector: types.void(types.int64, vector))
def store_vector(builder: Builder, address: Value, vector: Value) -> None:
    builder.store(vector, builder.inttoptr(address, vector.type.as_pointer()), align=1)


@emits(lambda a, b: a(a, b))
def add_vectors(builder: Builder, a: Value, b: Value) -> Value:
    return builder.fadd(a, b)


@emits(lambda a, b: a(a, b))
def add_neighbours(builder: Builder, a: Value, b: Value) -> Value:
    """a[0] + a[1], a[2] + a[3] and so on, and then the same for b."""
    halves = (_indices(range(first, 2 * a.type.count, 2)) for first in (0, 1))
    return builder.fadd(*(builder.shuffle_vector(a, b, half) for half in halves))


@emits(lambda vector, first, end: vector(vector, types.int32, types.int32))
def keep_lanes(builder: Builder, vector: Value, first: Value, end: Value) -> Value:
    """The vector with 0 in every lane outside first:end, even one that held a NaN."""
    index = _indices(range(vector.type.count))
    low, high = (_repeated(builder, bound, vector.type.count) for bound in (first, end))
    inside = builder.icmp_signed(">=", index, low), builder.icmp_signed("<", index, high)
    return builder.select(builder.and_(*inside), vector, vector.type(None))


def _load(builder: Builder, address: Value, kind: Any) -> Value:
    return builder.load(builder.inttoptr(address, kind.as_pointer()), align=1)


def _indices(values: range) -> Value:
    return ir.VectorType(_INDEX, len(values))(list(values))


def _repeated(builder: Builder, scalar: Value, lanes: int) -> Value:
    first = builder.insert_element(ir.VectorType(scalar.type, lanes)(None), scalar, _INDEX(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_INDEX, lanes)(None))


def _add_loop_hints(branch: Any, hints: dict[str, int | None]) -> None:
    module = branch.module
    nodes = [
        module.add_metadata([f"llvm.loop.{name}", *([_INDEX(value)] if value else [])])
        for name, value in hints.items()
    ]
    # A loop's metadata starts with a reference to itself.
    loop = ir.MDValue(module, [], name=str(len(module.metadata)))
    loop.operands = (loop, *nodes)
    branch.set_metadata("llvm.loop", loop)


# ---- Arithmetic ----


class CpuArithmetic(Arithmetic):
    """Needs fewer instructions than the portable arithmetic, since their number limits a loop."""

    def jit(self, function: Function) -> Function:
        return numba_internals.inlined(function)

    def emit_multiply_add(self, builder: Builder, a: Value, b: Value, c: Value) -> Value:
        kind = ir.FunctionType(a.type, [a.type] * 3)
        function = builder.module.declare_intrinsic("llvm.fmuladd", [a.type], kind)
        return builder.call(function, [a, b, c])

    def coefficients(self, builder: Builder, constants: list[Value]) -> list[Value]:
        """Loads the coefficients from memory that LLVM takes to be writable.

        Constants would fill the registers, and leave no room to work on several vectors at once.
        """
        array = ir.Constant.literal_array(constants)
        name = f"coefficients {array}"
        if (table := builder.module.globals.get(name)) is None:
            table = ir.GlobalVariable(builder.module, array.type, name)
            table.linkage, table.initializer = "linkonce_odr", array
        whole = builder.load(table)
        return [builder.extract_value(whole, i) for i in range(len(constants))]

    def exp2(self) -> Function:
        if self.dtype not in _EXP2_DEGREE:
            return super().exp2()
        # Fit 2 * 2**f for |f| <= 0.5. That is over 1, so the product below is never subnormal.
        f = np.polynomial.chebyshev.chebpts1(64) / 2
        powers = range(1, _EXP2_DEGREE[self.dtype] + 1)
        fitted = np.polynomial.polynomial.polyfit(f, 2 * np.exp2(f) - 2, powers, w=np.exp2(-f))
        doubled, at_least = self.polynomial((2, *fitted[1:])), self.at_least()
        # Adding this rounds to an integer n, and leaves 2**(n - 1)'s exponent in the low bits.
        rounder, lowest = np.float32(1.5 * 2**23 + 126), np.float32(-126)

        def exp2(p: Real) -> Real:
            p = at_least(p, lowest)
            rounded = p + rounder
            return doubled(p - (rounded - rounder)) * bitcast(np.int32(bitcast(rounded) << 23))

        return self.jit(exp2)

    def float16_decoder(self) -> Function:
        return _widen_float16 if _converts_float16() else super().float16_decoder()

    def half_encoder(self, dtype: str) -> Function:
        native = dtype == "float16" and _converts_float16()
        return _narrow_to_float16 if native else super().half_encoder(dtype)


def _converts_float16() -> bool:
    """Whether the CPU can convert float16. If not, LLVM would call a library that may be absent."""
    return {"+f16c", "+avx"} <= set(numba_internals.cpu_features().split(","))


@emits(lambda bits: types.float32(types.int16))
def _widen_float16(builder: Builder, bits: Value) -> Value:
    return builder.fpext(builder.bitcast(bits, ir.HalfType()), ir.FloatType())


@emits(lambda value: types.int16(types.float32))
def _narrow_to_float16(builder: Builder, value: Value) -> Value:
    return builder.bitcast(builder.fptrunc(value, ir.HalfType()), ir.IntType(16))
