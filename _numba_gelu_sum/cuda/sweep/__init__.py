"""The main family: each thread walks along the reduced axes with several loads in flight.

A *slot* is a position in the kept axes and a *step* is one in the reduced axes. A thread owns
`lanes` slots, and at each step makes one load of `width` elements for each:

    columns   the load runs along a kept axis, so a slot is `width` outputs
    shifted   unaligned columns of half elements; a row's last slot overlaps its neighbour
    rows      the load runs along a reduced axis, so a step is `width` terms
    ragged    rows that start or end between two 16-byte boundaries
    strided   width 1, for any layout at all

`slices` threads of a block take turns at the steps of a slot. blockIdx.y picks one *part* of a
split sum, and a second launch adds the parts up. With 2 parts, 2 slices and a *depth* of 2 steps
whose loads are in flight together:

              slot 0  slot 1  slot 2
    step 0      A       B       C       slice 0    Part 0 is one block. Thread A loads steps 0
    step 1      D       E       F       slice 1    and 2 together, and then adds D's sum to its
    step 2      A       B       C       slice 0    own through shared memory.
    step 3      D       E       F       slice 1
    step 4      a       b       c                  Part 1 is another block.
"""
