"""The plan for segments and graphs. No plan depends on the thread count, so no result does.

The rows are cut into *shares*, and very wide rows into *chunks* of columns. A task is one chunk of
one share. A *seam* lies between two shares. A sum that crosses one leaves partial sums in the
scratch, which has one row before each seam and one after it, and a second launch adds those up.
"""

from typing import NamedTuple

from ..core import jobs
from ..core.jobs import INDEXED_BY, OUT, PARTIALS, Axis, Segmented, X, bare_sum, count, position
from ..core.layout import ITEMSIZE, Operand, Role, accumulator, ceil_div
from ..core.symbolic import maximum, minimum, where
from .launches import BLOCK, MIN_SHARED, TILE_SIZE, Launch, Variant, folds, layouts, result_loop

# Each pair is the elements that are worth a task, and the most tasks of that size. Tasks beyond the
# first few must be large, because one thread may have to add up the partial sums of all the seams.
_SMALL_TASK, _FEW_TASKS = 1 << 12, 32
_LARGE_TASK, _MAX_TASKS = 1 << 17, 256
_MIN_SHARE_ROWS = 8
_IN_LOOP = Role.X, Role.OUT, Role.WEIGHT, Role.BIAS, Role.GRAD_OUTPUT, Role.WEIGHT_SUM, Role.MEAN
# An operand's *route* is how its row is found: through the ORDER, through the SOURCE, by the row's
# segment, or by counting. Only an operand that is IN_ORDER has the rows' stride in its layout.
BY_ORDER, BY_SOURCE, BY_SEGMENT, IN_ORDER = range(4)


class Arguments(NamedTuple):
    """The table holds the folds, and then each operand's layout and (route, row stride)."""

    term_loop: int
    write_loop: int  # the loop that rounds results
    extra_loop: int  # the loop that rounds stored terms, or else the fold
    # Each of these eight is the position of an operand, or -1 if the job has none.
    stored: int
    divisor: int
    status: int
    sum_offsets: int
    order: int
    source: int
    target: int  # the INDEX operand
    offsets: int
    partial_sums: int  # the position of the scratch, which follows the job's operands
    loop_operands: int  # how many operands the term loop takes, not counting an alpha for each term
    in_place: int  # the result of `_in_place`
    rank: int
    rows: int
    sums: int
    sources: int
    segments: int
    columns: int
    chunk_columns: int
    chunks: int
    share_rows: int
    tasks: int
    summed_columns: int
    folds: int
    mean: int
    divides_terms: int
    empty_bits: int
    empty: float


def plan(job: Segmented) -> tuple[Launch, ...]:
    """One launch, and a second if a sum can cross a seam."""
    real = accumulator(job.terms.dtype)
    out, stored = job.operands[OUT].dtype, position(job.operands, Role.STORED)
    dtypes = [(role, dtype) for role, _, dtype, _, _ in job.operands if role in _IN_LOOP]
    if job.terms.summed or _in_place(job):  # The terms go to a buffer, for the kernel to add up.
        dtypes[OUT] = Role.OUT, real
    term = job.terms._replace(summed=None, stored=job.terms.summed or job.terms.stored)
    term_loop = Variant("loop", term, (*dtypes, *[(Role.ALPHA, real)] * job.divides_terms))
    extra_loop = write_loop = result_loop(real, out)
    if stored >= 0:
        extra_loop = result_loop(real, job.operands[stored].dtype)
    elif job.summed_columns > 1:
        extra_loop = Variant("fold", bare_sum(real))
    first = _launch(job, (term_loop, write_loop, extra_loop), len(dtypes))
    seams = ceil_div(job.rows, first.arguments.share_rows) - 1
    if not job.sums or seams < 1:
        return (first,)
    operands = *job.operands, Operand(Role.PARTIAL_SUMS, PARTIALS, real)
    first = first._replace(operands=operands, partial_bytes=seams * jobs.seam_bytes(job))
    return first, first._replace(
        kernel=Variant("seams", bare_sum(real)),
        tasks=seams * first.arguments.chunks,
        elements=2 * seams * first.arguments.columns,
        dense_out_bytes=0,
    )


def _launch(job: Segmented, loops: tuple[Variant, ...], loop_operands: int) -> Launch:
    columns, filled = count(job.columns), max(OUT, position(job.operands, Role.STORED))
    out_rows = job.sums if job.sums and filled == OUT else job.rows
    elements = (job.rows + job.sums) * columns
    few = minimum(elements // _SMALL_TASK, _FEW_TASKS)
    many = minimum(elements // _LARGE_TASK, _MAX_TASKS)
    chunk = maximum(TILE_SIZE // job.summed_columns, 1) * job.summed_columns
    chunks, max_shares = (
        ceil_div(columns, chunk),
        1 + jobs.seam_budget(job) // jobs.seam_bytes(job),
    )
    shares = where(elements >= MIN_SHARED, ceil_div(maximum(few, many), chunks), 1)

    roles = [operand.role for operand in job.operands]
    routes = [_route(role, roles) for role in roles[: len(job.row_strides)]]
    axes = [_axes(job, k, route) for k, route in enumerate(routes)]
    operand_layouts = layouts(job.operands[: len(routes)], axes)
    table, column_folds = [], folds([(minimum(job.summed_columns, TILE_SIZE), True)])
    for k, layout in enumerate(operand_layouts):
        table += [*layout, (routes[k], job.row_strides[k])]
    arguments = Arguments(
        *(0, 0, 0),  # `Launch.packed` fills in the loops.
        stored=position(job.operands, Role.STORED),
        divisor=position(job.operands, Role.DIVISOR),
        status=position(job.operands, Role.STATUS),
        sum_offsets=position(job.operands, Role.SUM_OFFSETS),
        order=position(job.operands, Role.ORDER),
        source=position(job.operands, Role.SOURCE),
        target=position(job.operands, Role.INDEX),
        offsets=position(job.operands, Role.OFFSETS),
        partial_sums=len(job.operands),
        loop_operands=loop_operands,
        in_place=_in_place(job),
        rank=len(operand_layouts[X]) - 1,
        rows=job.rows,
        sums=job.sums,
        sources=job.sources,
        segments=job.segments,
        columns=columns,
        chunk_columns=chunk,
        chunks=chunks,
        share_rows=maximum(ceil_div(job.rows, minimum(shares, max_shares)), _MIN_SHARE_ROWS),
        tasks=shares * chunks,
        summed_columns=job.summed_columns,
        folds=len(column_folds),
        mean=job.mean,
        divides_terms=job.divides_terms,
        empty_bits=jobs.empty_bits(job),
        empty=job.empty,
    )
    return Launch(
        Variant("segments" if job.sums else "each row", bare_sum(job.terms.dtype)),
        *(loops, job.operands, arguments, column_folds + table),
        tasks=arguments.tasks,
        elements=elements,
        dense_out_bytes=out_rows * columns // job.summed_columns * operand_layouts[filled][0][0],
    )


def _in_place(job: Segmented) -> int:
    """A bit for each operand whose rows the loop takes one at a time, with no copy to a buffer.

    Those are rows that an index scatters, if each is contiguous and wide enough to be a stretch.
    """
    roles = [operand.role for operand in job.operands]
    if not ({Role.ORDER, Role.INDEX} & {*roles} and BLOCK <= count(job.columns) <= TILE_SIZE // 2):
        return 0
    bits = 0
    for k, operand in enumerate(job.operands):
        route = _route(operand.role, roles)
        if operand.role in (*_IN_LOOP, Role.STORED) and route != IN_ORDER:
            row = count(job.columns), (ITEMSIZE[operand.dtype],)
            bits |= (_axes(job, k, route)[0] == row) << k
    return bits


def _route(role: Role, roles: list[Role]) -> int:
    if INDEXED_BY.get(role) == Role.INDEX:
        return BY_SEGMENT
    if INDEXED_BY.get(role) in roles:
        return BY_SOURCE
    return BY_ORDER if Role.ORDER in roles and role not in (Role.OUT, Role.DIVISOR) else IN_ORDER


def _axes(job: Segmented, k: int, route: int) -> tuple[Axis, ...]:
    """Operand k's columns and then its rows. Unless it is IN_ORDER, that axis repeats one row."""
    columns = [(size, (strides[k],)) for size, strides in job.columns if k != OUT or strides[k]]
    rows = maximum(job.rows, job.sums), (job.row_strides[k] if route == IN_ORDER else 0,)
    return jobs.merge([*columns, rows], 1)
