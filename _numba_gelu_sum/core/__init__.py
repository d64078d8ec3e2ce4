"""Work described in plain integers, and process-wide services. Imports neither PyTorch nor Numba.

layout      where an array's elements lie, and the role that it has in a job
jobs        the three kinds of job that a back end is asked to do
program     the interface of a back end, and how jobs become a program with its scratch
symbolic    integers that record a planner's arithmetic, so that it can be replayed for new sizes
disk_cache  compiled kernels, kept for the next process
process     protection of imports and compiles from forks and signals
"""
