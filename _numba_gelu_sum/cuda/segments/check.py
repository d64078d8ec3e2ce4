"""The check that offsets rise from 0 to the length of x."""

from typing import Any

from numba import cuda

from ...core.operands import Role
from ...numerics.lowering import Function
from ..common import blocks
from ..common.intrinsics import CudaArithmetic
from ..launches import Variant
from . import parts


def checker(variant: Variant, arithmetic: CudaArithmetic) -> Function:
    if variant.has(Role.ORDER):  # a grouping was checked when it was made
        return arithmetic.jit(lambda addresses, plan: None)
    groups, verdicts = (
        parts.Offsets(variant, Role.GROUPS, arithmetic),
        variant.position(Role.VERDICTS),
    )
    read, table, report = groups.read, groups.table, blocks.reporter(arithmetic)

    def check(addresses: Any, plan: Any) -> None:
        (offsets, step, _, _), threads = table(addresses, plan), cuda.blockDim.x * cuda.blockDim.y
        segment = cuda.blockIdx.x * threads + cuda.threadIdx.y * cuda.blockDim.x + cuda.threadIdx.x
        bad = (read(offsets) != 0) | (read(offsets + plan.sums * step) != plan.rows)
        while segment < plan.sums:
            bad |= read(offsets + segment * step) > read(offsets + (segment + 1) * step)
            segment += plan.checkers * threads
        report(addresses[verdicts], bad)

    return arithmetic.jit(check)
