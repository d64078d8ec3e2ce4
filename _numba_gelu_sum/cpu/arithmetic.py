"""Where the CPU's arithmetic differs from the portable one. Instructions are what limits a loop."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from ..numerics.arithmetic import Arithmetic, bitcast
from ..numerics.lowering import Function, emits
from . import jit, processor

_EXP2_DEGREE = {"float32": 5, "float16": 4, "bfloat16": 4}


class CpuArithmetic(Arithmetic):
    def jit(self, function: Function) -> Function:
        return jit.inlined(function)

    def emit_multiply_add(self, builder: Any, a: Any, b: Any, c: Any) -> Any:
        kind = ir.FunctionType(a.type, [a.type] * 3)
        function = builder.module.declare_intrinsic("llvm.fmuladd", [a.type], kind)
        return builder.call(function, [a, b, c])

    def coefficients(self, builder: Any, constants: list[Any]) -> list[Any]:
        """Read from memory that LLVM takes to be writable.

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
        # 2 * 2**f for f within a half of 0. It is over 1, so the product below is never subnormal.
        f = np.polynomial.chebyshev.chebpts1(64) / 2
        powers = range(1, _EXP2_DEGREE[self.dtype] + 1)
        fitted = np.polynomial.polynomial.polyfit(f, 2 * np.exp2(f) - 2, powers, w=np.exp2(-f))
        doubled, at_least = self.polynomial((2, *fitted[1:])), self.at_least()
        # Adding this rounds to an integer n, and leaves 2**(n - 1)'s exponent in the low bits.
        rounder, lowest = np.float32(1.5 * 2**23 + 126), np.float32(-126)

        def exp2(p: Any) -> Any:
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
    """Whether that is an instruction. Otherwise LLVM would call a library that may be missing."""
    return {"+f16c", "+avx"} <= set(processor.target()[2].split(","))


@emits(lambda bits: types.float32(types.int16))
def _widen_float16(builder: Any, bits: Any) -> Any:
    return builder.fpext(builder.bitcast(bits, ir.HalfType()), ir.FloatType())


@emits(lambda value: types.int16(types.float32))
def _narrow_to_float16(builder: Any, value: Any) -> Any:
    return builder.bitcast(builder.fptrunc(value, ir.HalfType()), ir.IntType(16))
