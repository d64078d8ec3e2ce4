"""The tasks of a job on segments. No plan depends on the thread count, so no result does.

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
    x, out, sums = job.operands[X].dtype, job.operands[OUT].dtype, accumulator(job.term.dtype)
    if job.term.function == "slope":
        roles = ("x", x), ("out", out), ("weight", sums), ("incoming", job.operands[INCOMING].dtype)
        write = Variant("write", job.term, roles)  # it computes its own terms
        return (_launch(job, "segments backward", (write, write)),)

    terms = Variant("write", job.term, (("x", x), ("out", sums)))
    write = Variant("write", identity(sums), (("x", sums), ("out", out)))
    first = _launch(job, "segments", (terms, write))
    seams = ceil_div(job.rows, first.arguments.share) - 1
    if seams < 1:
        return (first,)
    operands = *job.operands, Operand("sums", PARTIALS, sums)
    first = first._replace(operands=operands, partial_bytes=seams * seam_bytes(job))
    return first, first._replace(
        kernel=Variant("seams", identity(sums)),
        tasks=seams * first.arguments.chunks,
        elements=2 * seams * first.arguments.columns,
        dense_out_bytes=0,
    )


def _launch(job: Segmented, kernel: str, loops: tuple[Variant, Variant]) -> Launch:
    columns, backward = count(job.columns), job.term.function == "slope"
    elements = (job.rows + (0 if backward else job.segments)) * columns
    few, many = min(elements // _SMALL_TASK, _FEW_TASKS), min(elements // _LARGE_TASK, _MOST_TASKS)
    chunks, most_shares = ceil_div(columns, LANES), 1 + scratch_room(job) // seam_bytes(job)
    shares = ceil_div(max(few, many), chunks) if elements >= LEAST_SHARED else 1

    out_rows = job.rows if backward else job.segments
    rows = {X: (job.rows, job.steps[X]), OUT: (out_rows, job.steps[OUT])}
    if backward:  # each of its rows is repeated for all those of a segment
        rows[INCOMING] = job.rows, 0
    own = layouts([job.operands[k] for k in rows], [_flat(job, k, *rows[k]) for k in rows])
    arguments = Arguments(
        terms=0,
        write=0,
        rank=len(own[X]) - 1,
        offsets_step=job.steps[OFFSETS],
        offsets_size=ITEMSIZE[job.operands[OFFSETS].dtype],
        entries=job.segments + 1,
        rows=job.rows,
        columns=columns,
        chunks=chunks,
        share=max(ceil_div(job.rows, min(shares, most_shares)), _LEAST_ROWS),
        tasks=shares * chunks,
        mean=job.mean,
        empty=job.empty,
        incoming_step=job.steps[INCOMING] if backward else 0,
    )
    return Launch(
        *(Variant(kernel, identity(job.term.dtype)), loops, job.operands),
        arguments,
        [pair for layout in own for pair in layout],
        tasks=arguments.tasks,
        elements=elements,
        dense_out_bytes=out_rows * columns * ITEMSIZE[job.operands[OUT].dtype],
    )


def _flat(job: Segmented, k: int, rows: int, step: int) -> tuple[Axis, ...]:
    columns = [(size, (strides[k],)) for size, strides in job.columns]
    return merge([*columns, (rows, (step,))], 1)
