"""Scalar building blocks in portable Numba. Each back end overrides some with faster ones.

Elements travel as *words*: signed integers whose low bits are the element's. Numba has no
half types on the CPU, and one representation serves every dtype.
"""

import abc
import inspect
import math
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba import types
from numba.core.datamodel import default_manager
from numba.extending import intrinsic

from ..core.layout import FLOATS, ITEMSIZE, accumulator
from . import Builder, Function, Real, Value, Word

WORD = {dtype: getattr(np, f"int{8 * size}") for dtype, size in ITEMSIZE.items()}


# ---- Functions whose bodies are written in LLVM ----


def emits(typed: Function) -> Callable[[Function], Function]:
    """Makes a Numba function of emit(builder, *LLVM values), which returns an LLVM value.

    typed(*the arguments' Numba types) gives that function's signature.
    """

    def decorate(emit: Function) -> Function:
        def generate(context: Any, builder: Builder, signature: Any, args: Any) -> Value:
            return emit(builder, *args)

        def define(typing: Any, *given: Any) -> Any:
            return typed(*given), generate

        define.__signature__ = inspect.signature(emit)  # type: ignore[attr-defined]
        return intrinsic(define)

    return decorate


def llvm_type(numba_type: Any) -> Any:
    return default_manager.lookup(numba_type).get_value_type()


@intrinsic
def bitcast(typing: Any, value: Any) -> Any:
    """A float as the integer with the same bits, or the reverse."""
    family = "int" if isinstance(value, types.Float) else "float"
    return getattr(types, f"{family}{value.bitwidth}")(value), _emit_bitcast


def _emit_bitcast(context: Any, builder: Builder, signature: Any, args: Any) -> Value:
    """Both devices must share this function: older Numba finds only the last that it was given."""
    return builder.bitcast(args[0], context.get_value_type(signature.return_type))


@emits(lambda condition, a, b: a(types.boolean, a, a))
def _select(builder: Builder, condition: Value, a: Value, b: Value) -> Value:
    return builder.select(condition, a, b)


# ---- Arithmetic ----


class Arithmetic(abc.ABC):
    """Makes compiled functions on `real`, the type in which elements of `dtype` are added up."""

    def __init__(self, dtype: str) -> None:
        self.dtype = dtype
        self.real: Any = getattr(np, accumulator(dtype))
        self._multiply_add = emits(lambda a, b, c: a(a, a, a))(self.emit_multiply_add)

    @abc.abstractmethod
    def jit(self, function: Function) -> Function:
        """Makes a helper that the device's compiler inlines."""

    def at_most(self) -> Function:
        """min(value, limit); NaN stays NaN."""
        return self.jit(lambda value, limit: limit if value > limit else value)

    def at_least(self) -> Function:
        """max(value, limit); NaN becomes the limit."""
        return self.jit(lambda value, limit: value if value > limit else limit)

    def reciprocal(self) -> Function:
        one = self.real(1)
        return self.jit(lambda value: one / value)

    def polynomial(self, lowest_first: tuple[float, ...]) -> Function:
        """Horner's rule, written out: LLVM neither unrolls nor vectorises a long loop."""
        real = numba.from_dtype(self.real)

        @emits(lambda t: real(real))
        def horner(builder: Builder, t: Value) -> Value:
            constants = [t.type(float(c)) for c in reversed(lowest_first)]
            value, *others = self.coefficients(builder, constants)
            for coefficient in others:
                value = self.emit_multiply_add(builder, value, t, coefficient)
            return value

        return horner

    def multiply_add(self) -> Function:
        """a * b + c, in one instruction where the device has one."""
        return self._multiply_add

    def emit_multiply_add(self, builder: Builder, a: Value, b: Value, c: Value) -> Value:
        return builder.fadd(builder.fmul(a, b), c)  # A GPU's compiler fuses these by itself.

    def select(self) -> Function:
        """`a if condition else b`, without a branch.

        From Python 3.12 that expression can stay a branch. LLVM then moves the loads of `a` into
        it, and vectorises them as gathers, which makes a CPU's loop three times slower.
        """
        return _select

    def coefficients(self, builder: Builder, constants: list[Value]) -> list[Value]:
        """The LLVM values by which a polynomial refers to these constants."""
        return constants

    def exp2(self) -> Function:
        """2**p for p <= 0, and exactly 0 below the smallest normal number."""
        real, word = self.real, WORD[accumulator(self.dtype)]
        fraction_bits, bias = np.finfo(real).nmant, np.finfo(real).maxexp - 1
        degree = 6 if real is np.float32 else 12
        series = self.polynomial(
            tuple(math.log(2) ** k / math.factorial(k) for k in range(degree + 1))
        )
        # Adding this rounds to an integer and leaves it, biased, in the low bits.
        rounder = real(1.5 * 2**fraction_bits + bias)
        lowest, zero = real(1 - bias), real(0)

        def exp2(p: Real) -> Real:
            rounded = p + rounder
            power = bitcast(word(bitcast(rounded) << fraction_bits))
            return series(p - (rounded - rounder)) * (zero if p < lowest else power)

        return self.jit(exp2)

    def carry(self) -> Function:
        """carry(total, recent) returns a pair with the same sum, and all that fits in the total.

        Calling it every few terms is compensated summation: the error stops growing with the
        length. Once total is inf the remainder would be NaN, and is replaced to keep the inf.
        """
        at_least, lowest = self.at_least(), np.finfo(self.real).min

        def carry(total: Real, recent: Real) -> tuple[Real, Real]:
            moved = total + recent
            return moved, at_least(recent - (moved - total), lowest)

        return self.jit(carry)

    def decoder(self, dtype: str) -> Function:
        """A function from a word of `dtype` to a real."""
        real, word = self.real, WORD[dtype]
        if dtype == "bool":
            return self.jit(lambda bits: real(1) if word(bits) else real(0))
        if dtype not in FLOATS:
            integer = getattr(np, dtype)
            return self.jit(lambda bits: real(integer(bits)))
        if dtype == "float16":
            decode = self.float16_decoder()
            return self.jit(lambda bits: real(decode(bits)))
        if dtype == "bfloat16":
            return self.jit(lambda bits: real(bitcast(np.int32(bits << 16))))
        return self.jit(lambda bits: real(bitcast(word(bits))))

    def encoder(self, dtype: str) -> Function:
        """A function from a real to a word of `dtype`. It rounds once, to nearest even."""
        if dtype in ("float32", "float64"):
            target = getattr(np, dtype)
            return self.jit(lambda value: bitcast(target(value)))
        encode = self.half_encoder(dtype)
        if self.real is np.float32:
            return encode
        to_float32 = self.jit(_round_to_odd)
        return self.jit(lambda value: encode(to_float32(value)))

    def float16_decoder(self) -> Function:
        return self.jit(_decode_float16)

    def half_encoder(self, dtype: str) -> Function:
        return self.jit(_encode_float16 if dtype == "float16" else _encode_bfloat16)


# ---- Conversions to and from half precision ----

_REBIAS = (127 - 15) << 23  # the difference between the exponent biases of float32 and float16


def _decode_float16(bits: Word) -> Real:
    magnitude = np.int32(bits & 0x7FFF)
    if magnitude < 0x0400:  # subnormal
        widened = bitcast(np.float32(magnitude) * np.float32(2**-24))
    elif magnitude < 0x7C00:
        widened = np.int32((magnitude << 13) + _REBIAS)
    else:  # inf or NaN
        widened = np.int32((magnitude << 13) + 2 * _REBIAS)
    return bitcast(np.int32(widened | (bits & 0x8000) << 16))


def _encode_float16(value: Real) -> Word:
    magnitude = abs(value)
    bits = bitcast(magnitude)
    if magnitude < np.float32(2**-14):  # For a subnormal, adding 0.5 rounds to units of 2**-24.
        narrowed = np.int32(bitcast(magnitude + np.float32(0.5)) & 0x7FF)
    elif magnitude < np.float32(65520):
        narrowed = np.int32(np.int32(bits - _REBIAS + 0xFFF + (bits >> 13 & 1)) >> 13)
    else:
        narrowed = np.int32(0x7C00 if value == value else 0x7E00)
    return np.int32(narrowed | bitcast(value) >> 16 & 0x8000)


def _encode_bfloat16(value: Real) -> Word:
    bits = bitcast(value)
    rounded = np.int32(np.int32(bits + 0x7FFF + (bits >> 16 & 1)) >> 16 & 0xFFFF)
    return rounded if value == value else np.int32(0x7FC0)


def _round_to_odd(value: Real) -> Real:
    """Narrows float64 to float32, so that rounding again to a half equals rounding only once."""
    nearest = np.float32(value)
    if nearest == value or value != value:
        return nearest
    return bitcast(np.int32((bitcast(nearest) - (abs(nearest) > abs(value))) | 1))
