"""The family for small jobs and second passes, where the host or the latency sets the time.

It takes its terms, operands, dtypes and axes as data, so a few variants serve nearly all such jobs.
Its threads share out slots and steps as a strided sweep's do.
"""
