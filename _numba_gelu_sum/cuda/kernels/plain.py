"""The plain kernel: the whole idea, with no tuning."""

import math
from typing import Any

from numba import cuda


@cuda.jit
def gelu_sum_kernel(x: Any, out: Any) -> None:
    """out[b, d] = sum over r of gelu(x[r, b, d]), with one thread for each (b, d).

    Launch it as `gelu_sum_kernel[blocks, threads](x, out)` with at least B * D threads, on
    float32 or float64 device arrays. It keeps the library's accuracy for R up to 32.
    """
    R, B, D = x.shape
    thread = cuda.grid(1)
    if thread >= B * D:
        return
    b, d = thread // D, thread % D  # neighbouring threads read neighbouring elements

    real = x.dtype.type  # a bare literal would turn float32 arithmetic into float64
    total = real(0)
    for r in range(R):
        value = x[r, b, d]
        z = value * real(math.sqrt(0.5))
        if value < real(-3):  # 1 + erf would lose its digits here
            if value != real(-math.inf):  # gelu(-inf) is 0, but -inf * 0 is NaN
                total += value * (real(0.5) * math.erfc(-z))
        else:
            total += value * (real(0.5) * (real(1) + math.erf(z)))
    out[b, d] = total
