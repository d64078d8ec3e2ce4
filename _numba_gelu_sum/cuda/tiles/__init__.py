"""The family for a dense array of short sums that whole loads do not divide evenly.

A block copies a *tile*, one stretch of x, to shared memory in 16-byte packets. Each thread then
adds up whole outputs from there. Other operands come straight from global memory.
"""
