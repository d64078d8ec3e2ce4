"""`fuse_grn`, which knows a GELU and a GRN by what they compute.

sites      finds where a GELU's result goes only to a GRN, and says why others are left alone
formulas   proves that a module is a GELU, a GRN, or idle
tracing    records what a module's `forward` does, on a copy
modules    what the modules of a fused site do when they are called
"""
