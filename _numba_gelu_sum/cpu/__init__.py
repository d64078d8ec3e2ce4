"""The CPU back end.

A kernel walks any layout, but knows no term and no dtype except that of its sums. It hands each
*stretch*, a contiguous run of elements of every operand, to a *loop*: a small C function that
computes one term for one set of dtypes. So a new term or dtype compiles only a new loop.

backend           plans, loads and runs the launches of a job
launches          what a launch holds, and the constants that plans and kernels share
reduce            the plan and the kernel for sums
elementwise       the plan and the kernel for one result for each element
segments          the plan for segments and graphs
segment_kernels   their three kernels
segment_rows      how those kernels find and fetch their rows
loops             the loops, and the code that carries and folds running sums
buffers           makes a stretch of an operand, by copying it if it is not contiguous
simd              pointers, SIMD vectors and the CPU's arithmetic, written in LLVM
compiler          turns a kernel or a loop into a C function
numba_internals   has Numba lower a function to LLVM
"""
