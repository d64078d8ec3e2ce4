"""The private implementation of `numba_gelu_sum`. Imports run down these layers.

ops          the operations that users call: their checks, jobs, gradients and operators
frontend     what all operations share: dispatch, autograd, the plan cache, NumPy and CuPy arrays
cuda, cpu    the back ends, which turn jobs into launches, and know neither PyTorch nor each other
numerics     the formulas, written once for both devices
core         layouts and jobs in plain or symbolic integers, the disk cache, forks and signals
"""
