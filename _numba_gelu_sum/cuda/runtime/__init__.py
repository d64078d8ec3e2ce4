"""Compiles, loads and launches the GPU kernels."""
