"""Operands, jobs and programs, in plain integers. Imports neither PyTorch nor Numba."""
