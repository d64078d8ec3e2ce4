"""The family for an x whose result, or incoming gradient, is its transpose.

Of the two kept axes that matter, x is contiguous along the *columns*, and that *small* array along
the *rows*. A block takes a *patch* of this *plane*, and turns it in shared memory. At each step a
thread makes `lanes` narrow loads.
"""
