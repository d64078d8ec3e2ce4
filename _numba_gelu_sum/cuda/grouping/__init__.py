"""The kernel that checks a graph's indices, and lists the edges of a small graph by their row.

Its first blocks check both indices and copy them as int32. The others do a stable counting sort,
each for its own range of rows. Every one of those reads the whole index, so that they need nothing
from one another, and their time does not depend on how many edges any row has.
"""
