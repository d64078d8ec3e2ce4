"""The kernels for segments and graphs. They share out rows, not segments, so no length stalls them.

A *slot* is one load's width of columns. A *walker* is the threads of one threadIdx.y: each owns a
slot, and together they *walk* some consecutive rows. The walks of a block make up its *share*, and
a *seam* lies between two shares.

    sums       adds up the runs of rows within each share, and fills in the empty ones
    check      the part of that kernel which looks for bad offsets
    seams      the second pass, which adds up the pieces of those that cross a seam
    each_row   a gradient that has a row for each edge
    batches    how `sums` and `each_row` find and load their operands' rows
"""
