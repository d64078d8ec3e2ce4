"""All of the GPU's PTX and LLVM: the file to port when Numba's extension API changes.

An `@intrinsic` function receives its arguments' Numba types. It returns its signature and a
`generate` function, which emits the code. `tests/support/emulator.py` stands in for them all.
"""

import functools
from typing import Any

import numpy as np
from llvmlite import ir
from numba import cuda, types
from numba.core import cgutils
from numba.cuda.extending import intrinsic

from ...core.layout import ITEMSIZE
from ...numerics import Function
from ...numerics.arithmetic import Arithmetic

FIRST_STRIDE = 3  # where the strides start in an axis: (size, magic, shift, *strides)
_I32, _I64 = ir.IntType(32), ir.IntType(64)
_REGISTER = {"i16": "h", "i32": "r", "i64": "l", "float": "f"}


def _ptx(builder: Any, text: str, results: list[Any], args: list[Any], memory: bool = False) -> Any:
    """Emit inline PTX, in which $0, $1, ... are the results and then the arguments."""
    constraints = [f"={_REGISTER[str(t)]}" for t in results]
    constraints += [_REGISTER[str(arg.type)] for arg in args]
    returned = ir.LiteralStructType(results) if len(results) > 1 else [*results, ir.VoidType()][0]
    assembly = ir.InlineAsm(
        ir.FunctionType(returned, [arg.type for arg in args]),
        text,
        ",".join(constraints + ["~{memory}"] * (not results)),
        side_effect=memory,
    )
    return builder.call(assembly, args)


@functools.cache
def _instruction(text: str, signature: Any, memory: bool = False) -> Function:
    """One PTX instruction as a function of up to two arguments."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Any:
        if signature.return_type == types.void:
            _ptx(builder, text, [], list(args), memory)
            return None
        result = context.get_value_type(signature.return_type)
        return _ptx(builder, text, [result], list(args), memory)

    if not signature.args:
        return intrinsic(lambda typing: (signature, generate))
    if len(signature.args) == 1:
        return intrinsic(lambda typing, a: (signature, generate))
    return intrinsic(lambda typing, a, b: (signature, generate))


_UNARY = types.float32(types.float32)
_BINARY = types.float32(types.float32, types.float32)
# join_halves(a, b) -> the word whose low half is a's high half, and whose high half is b's low one.
join_halves = _instruction("prmt.b32 $0, $1, $2, 0x5432;", types.int32(types.int32, types.int32))
# add_to_shared(address, count) adds atomically. Integers give the same sum in any order.
add_to_shared = _instruction(
    "red.shared.add.s32 [$0], $1;", types.void(types.int32, types.int32), memory=True
)


class CudaArithmetic(Arithmetic):
    """`Arithmetic` that uses a single PTX instruction wherever the GPU has one."""

    def __init__(self, dtype: str, capability: tuple[int, int]) -> None:
        super().__init__(dtype)
        self._single = self.real is np.float32
        self.ampere = capability >= (8, 0)
        self._helpers: dict[Any, Function] = {}

    def jit(self, function: Function) -> Function:
        """Closures with the same code and equal values share a device function, compiled once."""
        values = [cell.cell_contents for cell in function.__closure__ or ()]
        key = function.__code__, *values, repr(values)  # repr tells 1 from 1.0, and 0.0 from -0.0.
        if key not in self._helpers:
            self._helpers[key] = cuda.jit(function, device=True, forceinline=True)
        return self._helpers[key]

    def at_most(self) -> Function:
        if self._single and self.ampere:
            return _instruction("min.NaN.f32 $0, $1, $2;", _BINARY)
        return super().at_most()

    def at_least(self) -> Function:
        return _instruction("max.f32 $0, $1, $2;", _BINARY) if self._single else super().at_least()

    def reciprocal(self) -> Function:
        if self._single:
            return _instruction("rcp.approx.ftz.f32 $0, $1;", _UNARY)
        return super().reciprocal()

    def exp2(self) -> Function:
        if self._single:
            return _instruction("ex2.approx.ftz.f32 $0, $1;", _UNARY)
        return super().exp2()

    def float16_decoder(self) -> Function:
        return _instruction("cvt.f32.f16 $0, $1;", types.float32(types.int16))

    def half_encoder(self, dtype: str) -> Function:
        if not (self._single and self.ampere):
            return super().half_encoder(dtype)
        pair = self.pair_encoder(dtype)
        return self.jit(lambda value: pair(value, np.float32(0)))

    def pair_encoder(self, dtype: str) -> Function:
        """pair(a, b) -> one word that holds both as `dtype`, the first in its low half."""
        if self._single and self.ampere:
            name = "f16x2" if dtype == "float16" else "bf16x2"
            signature = types.int32(types.float32, types.float32)
            return _instruction(f"cvt.rn.{name}.f32 $0, $2, $1;", signature)
        encode = self.encoder(dtype)
        return self.jit(lambda low, high: np.int32(encode(low) | encode(high) << 16))


arithmetic = functools.cache(CudaArithmetic)  # Cached, so that kernels share device functions.


def integer(bits: int) -> Any:
    """A narrowing cast. Numba widens integers to 64 bits, where a GPU needs two instructions."""
    return getattr(np, f"int{bits}")


@intrinsic
def locate(typing: Any, index: Any, axes: Any) -> Any:
    """Each operand's byte offset at the `index`th position of some axes.

    An axis is (size, magic, shift, *strides). A GPU has no instruction for integer division, so
    n // size is computed as high_half(2n * magic) >> shift.
    """
    scalar, fields = axes.dtype.dtype, range(axes.dtype.count)
    multiply = "mul.wide.s32 $0, $1, $2;" if scalar.bitwidth == 32 else "mul.lo.s64 $0, $1, $2;"

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Any:
        rest, table = args
        offsets = [_I64(0) for _ in fields[FIRST_STRIDE:]]
        for a in range(axes.count):
            size, magic, shift, *strides = (builder.extract_value(table, [a, k]) for k in fields)
            position = rest
            if a < axes.count - 1:
                doubled = builder.add(rest, rest)
                text = f"mul.hi.u{scalar.bitwidth} $0, $1, $2;"
                rest = builder.lshr(_ptx(builder, text, [rest.type], [doubled, magic]), shift)
                position = builder.sub(position, builder.mul(rest, size))
            for k, stride in enumerate(strides):
                product = _ptx(builder, multiply, [_I64], [position, stride])
                offsets[k] = builder.add(offsets[k], product)
        return context.make_tuple(builder, signature.return_type, offsets)

    return types.UniTuple(types.int64, len(fields[FIRST_STRIDE:]))(scalar, axes), generate


@intrinsic
def advance(typing: Any, address: Any, steps: Any, stride: Any) -> Any:
    """address + steps * stride as one instruction, so that no register pair keeps the product."""
    text = f"mad.{'wide.s32' if steps.bitwidth == 32 else 'lo.s64'} $0, $2, $3, $1;"

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Any:
        return _ptx(builder, text, [_I64], list(args))

    return types.int64(types.int64, steps, steps), generate


def _access_type(dtype: str, width: int) -> tuple[str, int]:
    """The PTX type of an access to `width` elements, and the number of registers it takes."""
    bits = min(64 if ITEMSIZE[dtype] == 8 else 32, 8 * width * ITEMSIZE[dtype])
    words = 8 * width * ITEMSIZE[dtype] // bits
    return (f".v{words}" if words > 1 else "") + f".b{bits}", words


def _ptx_list(first: int, length: int) -> str:
    """The placeholders of a scalar or vector operand: "$1" or "{$1, $2}"."""
    names = ", ".join(f"${i}" for i in range(first, first + length))
    return f"{{{names}}}" if length > 1 else names


@intrinsic
def registers(typing: Any, length: Any, dtype: Any) -> Any:
    """A local array as a bare pointer, which compiles far quicker than `cuda.local.array`.

    The elements stay in registers if every index is a constant once short loops are unrolled.
    """
    if not isinstance(length, types.IntegerLiteral):
        return None  # Numba then tries again, with the length as a literal.

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Any:
        array_type = ir.ArrayType(context.get_data_type(dtype.instance_type), length.literal_value)
        return cgutils.gep_inbounds(builder, cgutils.alloca_once(builder, array_type), 0, 0)

    return types.CPointer(dtype.instance_type)(length, dtype), generate


@functools.cache
def loader(
    dtype: str, width: int, shared: bool = False, cached: bool = False, streamed: bool = False
) -> Function:
    """load(address, words, at): `width` elements, in one instruction, into 32-bit words[at:].

    A `cached` load asks L1 to keep its line while x streams through. A `streamed` load asks every
    cache to evict its line first.
    """
    suffix, length = _access_type(dtype, width)
    register = _I64 if suffix.endswith("64") else _I32
    space = "shared" if shared else f"global{'.cs' * streamed}.nc"
    address_type = types.int32 if shared else types.int64
    text = f"ld.{space}{'.L1::evict_last' * cached}{suffix} {_ptx_list(0, length)}, [${length}];"

    @intrinsic
    def load(typing: Any, address: Any, words: Any, at: Any) -> Any:
        def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
            # With a side effect, the load stays ahead of the arithmetic that waits for it.
            loaded = _ptx(builder, text, [register] * length, [args[0]], memory=True)
            values = cgutils.unpack_tuple(builder, loaded) if length > 1 else [loaded]
            if register == _I64:  # Words have 32 bits. LLVM joins the halves again.
                halves = (builder.lshr(v, _I64(shift)) for v in values for shift in (0, 32))
                values = [builder.trunc(half, _I32) for half in halves]
            for k, value in enumerate(values):
                builder.store(value, builder.gep(args[1], [builder.add(args[2], _I64(k))]))

        return types.void(address_type, words, types.int64), generate

    return load


@functools.cache
def storer(dtype: str, width: int, streamed: bool = False) -> Function:
    """store(address, words, at): `width` elements from words[at:], in one instruction."""
    suffix, length = _access_type(dtype, width)
    text = f"st.global{'.cs' * streamed}{suffix} [$0], {_ptx_list(1, length)};"

    @intrinsic
    def store(typing: Any, address: Any, words: Any, at: Any) -> Any:
        def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
            indices = (builder.add(args[2], _I64(k)) for k in range(length))
            values = [builder.load(builder.gep(args[1], [i])) for i in indices]
            _ptx(builder, text, [], [args[0], *values], memory=True)

        return types.void(types.int64, words, types.int64), generate

    return store


@functools.cache
def shared_memory() -> Function:
    """A device function that returns the 32-bit address of the block's dynamic shared memory."""

    @intrinsic
    def address_of(typing: Any, array: Any) -> Any:
        def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Any:
            pointer = context.make_array(array)(context, builder, *args).data
            generic = builder.ptrtoint(pointer, _I64)
            shared = _ptx(builder, "cvta.to.shared.u64 $0, $1;", [_I64], [generic])
            return builder.trunc(shared, _I32)

        return types.int32(array), generate

    return cuda.jit(lambda: address_of(cuda.shared.array(0, np.int64, alignment=16)), device=True)


def shared_access(dtype: str) -> tuple[Function, Function]:
    """read(address) -> word and write(address, word), for one element of shared memory."""
    word, bits = types.int64 if dtype == "float64" else types.int32, 8 * ITEMSIZE[dtype]
    return (
        _instruction(f"ld.shared.b{bits} $0, [$1];", word(types.int32), memory=True),
        _instruction(f"st.shared.b{bits} [$0], $1;", types.void(types.int32, word), memory=True),
    )


def vector_copier(arithmetic: CudaArithmetic) -> tuple[Function, Function]:
    """copy(shared, address) starts moving 16 bytes to shared memory; wait() awaits all copies."""
    start, finish = "cp.async.cg.shared.global [$0], [$1], 16;", "cp.async.wait_all;"
    if not arithmetic.ampere:
        start = "{ .reg .b64 a, b; ld.global.v2.b64 {a, b}, [$1]; st.shared.v2.b64 [$0], {a, b}; }"
        finish = ""
    return (
        _instruction(start, types.void(types.int32, types.int64), memory=True),
        _instruction(finish, types.void(), memory=True),
    )


@functools.cache
def unrolled(times: int, body: Function) -> Function:
    """run(arguments) calls body(i, *arguments) for i in range(times), with no loop.

    NVVM unrolls only short loops, and an array that a loop indexes cannot live in registers.
    """

    @intrinsic
    def run(typing: Any, arguments: Any) -> Any:
        function = typing.resolve_value_type(body)
        called = typing.resolve_function_type(function, (types.int64, *arguments), {})

        def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
            for i in range(times):
                unpacked = [builder.extract_value(args[0], k) for k in range(len(arguments))]
                context.get_function(function, called)(builder, [_I64(i), *unpacked])

        return types.void(arguments), generate

    return run


@functools.cache
def switch(*cases: Function) -> Function:
    """run(i, arguments) -> cases[i](*arguments), for an i that is known only at run time."""

    @intrinsic
    def run(typing: Any, i: Any, arguments: Any) -> Any:
        functions = [typing.resolve_value_type(case) for case in cases]
        called = [
            typing.resolve_function_type(function, (*arguments,), {}) for function in functions
        ]

        def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Any:
            result = cgutils.alloca_once(builder, context.get_value_type(signature.return_type))
            unpacked = [builder.extract_value(args[1], k) for k in range(len(arguments))]
            after = builder.append_basic_block()
            choice = builder.switch(args[0], after)
            for k, (function, call) in enumerate(zip(functions, called, strict=True)):
                choice.add_case(k, block := builder.append_basic_block())
                builder.position_at_end(block)
                builder.store(context.get_function(function, call)(builder, unpacked), result)
                builder.branch(after)
            builder.position_at_end(after)
            return builder.load(result)

        return called[0].return_type(types.int32, arguments), generate

    return run
