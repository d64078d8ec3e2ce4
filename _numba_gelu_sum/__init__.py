"""The private implementation of `numba_gelu_sum`."""
