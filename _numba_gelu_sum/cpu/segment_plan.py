"""The tasks of a job on segments. Pure, and blind to the thread count, so bits repeat.

x is cut into *shares* of rows, and very wide rows into *chunks* of columns. A task is one of each.
A *seam* lies between two shares. The pieces of a segment that crosses one go to the scratch, which
holds for each seam a row of sums before it and one after it, and a second pass adds them up.
"""

from typing import NamedTuple

from ..core.jobs import INCOMING, OFFSETS, OUT, PARTIALS, Axis, Segmented, X, count, merge
from ..core.operands import ITEMSIZE, Operand, accumulator, ceil_div
from ..core.segments import scratch_room, seam_bytes
from .launches import LANES, LEAST_SHARED, Launch, Variant, identity, layouts

_SMALL_TASK, _FEW_TASKS = 1 << 12, 32  # elements that are worth a task, up to so many tasks
_LARGE_TASK, _MOST_TASKS = 1 << 17, 256  # more are costly, since one thread may join their seams
_LEAST_ROWS = 8  # in a share


class Arguments(NamedTuple):
    """The table holds the layouts of x, out and any incoming gradient, with rows outermost."""

    terms: int  # the addresses of the two loops
    write: int
    rank: int
    offsets_step: int
    offsets_size: int
    entries: int
    rows: int
    columns: int
    chunks: int
    share: int  # its rows
    tasks: int
    mean: int
    empty: int
    incoming_step: int


def plan(job: Segmented) -> tuple[Launch, ...]:
    columns, backward = count(job.columns), job.term.function == "slope"
    x, out, offsets = job.operands[: OFFSETS + 1]
    elements = (job.rows + job.segments * (not backward)) * columns
    wanted = max(
        min(elements // _SMALL_TASK, _FEW_TASKS), min(elements // _LARGE_TASK, _MOST_TASKS)
    )
    chunks, most_shares = ceil_div(columns, LANES), 1 + scratch_room(job) // seam_bytes(job)
    shares = ceil_div(wanted, chunks) if elements >= LEAST_SHARED else 1
    share = max(ceil_div(job.rows, min(shares, most_shares)), _LEAST_ROWS)
    seams = max(ceil_div(job.rows, share) - 1, 0)

    def flat(k: int, rows: int, step: int) -> tuple[Axis, ...]:
        return merge(
            [*[(size, (strides[k],)) for size, strides in job.columns], (rows, (step,))], 1
        )

    arrays = [(x, flat(X, job.rows, job.steps[X]))]
    arrays += [(out, flat(OUT, job.rows if backward else job.segments, job.steps[OUT]))]
    if backward:  # each of its rows is repeated for all those of a segment
        arrays += [(job.operands[INCOMING], flat(INCOMING, job.rows, 0))]
    rows = layouts(*zip(*arrays, strict=True))
    arguments = Arguments(
        *(0, 0, len(rows[X]) - 1, job.steps[OFFSETS], ITEMSIZE[offsets.dtype], job.segments + 1),
        *(job.rows, columns, chunks, share, shares * chunks, job.mean, job.empty),
        job.steps[INCOMING] if backward else 0,
    )
    sums, table = accumulator(x.dtype), [pair for layout in rows for pair in layout]
    out_bytes = (job.rows if backward else job.segments) * columns * ITEMSIZE[out.dtype]
    if backward:
        roles = (
            ("x", x.dtype),
            ("out", out.dtype),
            ("weight", sums),
            ("incoming", arrays[2][0].dtype),
        )
        kernel, loops = "segments backward", (Variant("write", job.term, roles),) * 2
    else:
        kernel = "segments"
        loops = (
            Variant("write", job.term, (("x", x.dtype), ("out", sums))),
            Variant("write", identity(sums), (("x", sums), ("out", out.dtype))),
        )
    first = Launch(
        *(Variant(kernel, identity(sums)), loops, job.operands, arguments, table),
        tasks=shares * chunks,
        elements=elements,
        dense_out_bytes=out_bytes,
    )
    if backward or not seams:
        return (first,)
    operands = *job.operands, Operand("sums", PARTIALS, sums)
    first = first._replace(operands=operands, partial_bytes=seams * seam_bytes(job))
    second = first._replace(kernel=Variant("seams", identity(sums)), dense_out_bytes=0)
    return first, second._replace(tasks=seams * chunks, elements=2 * seams * columns)
