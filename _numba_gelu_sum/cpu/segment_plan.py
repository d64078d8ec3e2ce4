"""The tasks of a job on segments. No plan depends on the thread count, so no result does.

x is cut into *shares* of rows, and very wide rows into *chunks* of columns. A task is one of each.
A *seam* lies between two shares. The pieces of a segment that crosses one go to the scratch, which
holds for each seam a row of sums before it and one after it, and a second pass adds them up.
"""

from typing import NamedTuple

from ..core.jobs import OUT, PARTIALS, Axis, Segmented, Term, X, bare_sum, count, merge, position
from ..core.operands import ITEMSIZE, Operand, Role, accumulator, ceil_div
from ..core.segments import scratch_room, seam_bytes
from .launches import LANES, LEAST_SHARED, Launch, Variant, layouts, result_loop

_SMALL_TASK, _FEW_TASKS = 1 << 12, 32  # elements that are worth a task, up to so many tasks
_LARGE_TASK, _MOST_TASKS = 1 << 17, 256  # more are costly, since one thread may join their seams
_LEAST_ROWS = 8  # in a share
# The backward kernel makes these operands for its loop. The weight is 0 outside every segment.
BACKWARD_LOOP = Role.X, Role.OUT, Role.WEIGHT, Role.INCOMING


class Arguments(NamedTuple):
    """The table holds the layouts of x, out and any incoming gradient, with rows outermost."""

    terms: int  # the addresses of the two loops
    write: int
    offsets: int  # which operands these are
    alarm: int
    pieces: int
    incoming: int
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
    x, out, sums = job.operands[X].dtype, job.operands[OUT].dtype, accumulator(job.terms.dtype)
    if job.terms.summed is None:
        dtypes = x, out, sums, job.operands[position(job.operands, Role.INCOMING)].dtype
        write = Variant("loop", job.terms, tuple(zip(BACKWARD_LOOP, dtypes, strict=True)))
        return (_launch(job, "segments backward", (write, write)),)

    stored = job.terms._replace(summed=None, stored=Term.GELU)  # in a buffer, for the kernel to add
    terms = Variant("loop", stored, ((Role.X, x), (Role.OUT, sums)))
    first = _launch(job, "segments", (terms, result_loop(x, out)))
    seams = ceil_div(job.rows, first.arguments.share) - 1
    if seams < 1:
        return (first,)
    operands = *job.operands, Operand(Role.PIECES, PARTIALS, sums)
    first = first._replace(operands=operands, partial_bytes=seams * seam_bytes(job))
    return first, first._replace(
        kernel=Variant("seams", bare_sum(sums)),
        tasks=seams * first.arguments.chunks,
        elements=2 * seams * first.arguments.columns,
        dense_out_bytes=0,
    )


def _launch(job: Segmented, kernel: str, loops: tuple[Variant, Variant]) -> Launch:
    columns, backward = count(job.columns), job.terms.summed is None
    elements = (job.rows + (0 if backward else job.segments)) * columns
    few, many = min(elements // _SMALL_TASK, _FEW_TASKS), min(elements // _LARGE_TASK, _MOST_TASKS)
    chunks, most_shares = ceil_div(columns, LANES), 1 + scratch_room(job) // seam_bytes(job)
    shares = ceil_div(max(few, many), chunks) if elements >= LEAST_SHARED else 1

    offsets, incoming = (position(job.operands, role) for role in (Role.OFFSETS, Role.INCOMING))
    out_rows = job.rows if backward else job.segments
    rows = {X: (job.rows, job.steps[X]), OUT: (out_rows, job.steps[OUT])}
    if backward:  # each of its rows is repeated for all those of a segment
        rows[incoming] = job.rows, 0
    own = layouts([job.operands[k] for k in rows], [_flat(job, k, *rows[k]) for k in rows])
    arguments = Arguments(
        terms=0,
        write=0,
        offsets=offsets,
        alarm=position(job.operands, Role.ALARM),
        pieces=len(job.operands),  # `plan` appends it
        incoming=incoming,
        rank=len(own[X]) - 1,
        offsets_step=job.steps[offsets],
        offsets_size=ITEMSIZE[job.operands[offsets].dtype],
        entries=job.segments + 1,
        rows=job.rows,
        columns=columns,
        chunks=chunks,
        share=max(ceil_div(job.rows, min(shares, most_shares)), _LEAST_ROWS),
        tasks=shares * chunks,
        mean=job.mean,
        empty=job.empty,
        incoming_step=job.steps[incoming] if backward else 0,
    )
    return Launch(
        *(Variant(kernel, bare_sum(job.terms.dtype)), loops, job.operands),
        arguments,
        [pair for layout in own for pair in layout],
        tasks=arguments.tasks,
        elements=elements,
        dense_out_bytes=out_rows * columns * ITEMSIZE[job.operands[OUT].dtype],
    )


def _flat(job: Segmented, k: int, rows: int, step: int) -> tuple[Axis, ...]:
    columns = [(size, (strides[k],)) for size, strides in job.columns]
    return merge([*columns, (rows, (step,))], 1)
