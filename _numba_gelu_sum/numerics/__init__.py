"""The formulas and their coefficients, written once for both devices.

This file names the kinds of value that kernels pass round. Numba infers their real types when it
compiles, so to mypy they are all `Any`, and the names are there for the reader.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

Function: TypeAlias = Callable[..., Any]  # Numba compiles it, and only a kernel can call it.
Address: TypeAlias = Any  # A byte's address in memory, as an integer.
Index: TypeAlias = Any  # A position, a count or a stride.
Real: TypeAlias = Any  # A float32 or float64: the type in which sums are kept.
Word: TypeAlias = Any  # An integer whose low bits are those of one element.
Registers: TypeAlias = Any  # A thread's small array, which the compiler keeps in registers.
Builder: TypeAlias = Any  # An llvmlite `IRBuilder`, in a function that emits LLVM.
Value: TypeAlias = Any  # An LLVM value, in such a function.
