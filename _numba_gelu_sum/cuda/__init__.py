"""The CUDA back end. A *family* is one kernel's source, with the code that plans its launches.

    planner          chooses the family for a job: start here
    tuning           every threshold that planning uses, with its reason
    launches         what a planned launch holds, and how its arguments are laid out in bytes
    grids            how the threads of `sweep` and `general` divide their work
    sweep            the main families for sums: columns, shifted, rows, ragged and strided
    general          the family for small jobs and second passes
    tiles            the family for short sums that are staged in shared memory
    transposing      the families for a result or a grad_output that is a transpose of x
    elementwise      the family that stores a term for each element, such as x's gradient
    segments         plans the launches for segments and graphs
    segment_kernels  the kernels of those launches
    segment_rows     the device functions with which those kernels find and load rows
    grouping         the kernel that checks a graph's indices and sorts a small graph's edges
    common/          the device functions that the families share
    runtime/         compiles, loads and launches the kernels

A family's file imports Numba, and `common` (which imports it), only inside the functions that build
kernels. Importing Numba is slow, and a process whose kernels are all in the disk cache still has to
plan, but never has to build. So planning needs neither Numba nor a GPU.
"""
