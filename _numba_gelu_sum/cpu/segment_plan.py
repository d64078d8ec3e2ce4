"""The tasks of a job on segments. No plan depends on the thread count, so no result does.

x is cut into *shares* of rows, and very wide rows into *chunks* of columns. A task is one of each.
A *seam* lies between two shares. The pieces of a sum that crosses one go to the scratch, which
holds for each seam a row of sums before it and one after it, and a second pass adds them up.
"""

from typing import NamedTuple

from ..core.jobs import OUT, PARTIALS, Axis, Segmented, X, bare_sum, count, merge, position
from ..core.operands import ITEMSIZE, Operand, Role, accumulator, ceil_div
from ..core.segments import THROUGH, empty_bits, scratch_room, seam_bytes
from ..core.symbolic import maximum, minimum, where
from .launches import BLOCK, LANES, LEAST_SHARED, Launch, Variant, folds, layouts, result_loop

_SMALL_TASK, _FEW_TASKS = 1 << 12, 32  # elements that are worth a task, up to so many tasks
_LARGE_TASK, _MOST_TASKS = 1 << 17, 256  # more are costly, since one thread may join their seams
_LEAST_ROWS = 8  # in a share
_IN_LOOP = Role.X, Role.OUT, Role.WEIGHT, Role.BIAS, Role.INCOMING, Role.TOTAL, Role.CENTRE
_NAMED = {"stored": Role.STORED, "divisor": Role.DIVISOR, "verdict": Role.VERDICTS}
_NAMED |= {"order": Role.ORDER, "groups": Role.GROUPS, "source": Role.SOURCE, "target": Role.INDEX}
# How an operand's rows are found. Only `IN_ORDER` has them among the axes of its layout.
BY_ORDER, BY_SOURCE, BY_SEGMENT, IN_ORDER = range(4)


class Arguments(NamedTuple):
    """The table holds the folds, and then each operand's layout and (route, step)."""

    terms: int  # the addresses of loops: the one that computes terms,
    write: int  # the one that rounds results,
    last: int  # and either the one that rounds stored terms, or `sums.fold`
    stored: int  # which operands these are, or -1
    divisor: int
    verdict: int
    groups: int
    order: int
    source: int
    target: int  # the index
    offsets: int
    pieces: int
    in_loop: int  # the first so many operands. A scale for each term may follow them
    in_place: int  # a bit for each whose rows are not copied side by side
    rank: int
    rows: int
    sums: int
    sources: int
    segments: int
    columns: int
    chunk: int  # its columns
    chunks: int
    share: int  # its rows
    tasks: int
    fold: int
    folds: int
    mean: int
    spread: int
    empty: int
    no_weight: float


def plan(job: Segmented) -> tuple[Launch, ...]:
    sums = accumulator(job.terms.dtype)
    out, stored = job.operands[OUT].dtype, position(job.operands, Role.STORED)
    read = [(one.role, one.dtype) for one in job.operands if one.role in _IN_LOOP]
    if job.terms.summed or _in_place(job):  # the terms go to a buffer, for the kernel to add
        read[OUT] = Role.OUT, sums
    term = job.terms._replace(summed=None, stored=job.terms.summed or job.terms.stored)
    compute = Variant("loop", term, (*read, *[(Role.SCALE, sums)] * job.spread))
    last = write = result_loop(sums, out)
    if stored >= 0:
        last = result_loop(sums, job.operands[stored].dtype)
    elif job.fold > 1:
        last = Variant("fold", bare_sum(sums))
    first = _launch(job, (compute, write, last), len(read))
    seams = ceil_div(job.rows, first.arguments.share) - 1
    if not job.sums or seams < 1:
        return (first,)
    operands = *job.operands, Operand(Role.PIECES, PARTIALS, sums)
    first = first._replace(operands=operands, partial_bytes=seams * seam_bytes(job))
    return first, first._replace(
        kernel=Variant("seams", bare_sum(sums)),
        tasks=seams * first.arguments.chunks,
        elements=2 * seams * first.arguments.columns,
        dense_out_bytes=0,
    )


def _launch(job: Segmented, loops: tuple[Variant, ...], in_loop: int) -> Launch:
    columns, filled = count(job.columns), max(OUT, position(job.operands, Role.STORED))
    out_rows = job.sums if job.sums and filled == OUT else job.rows
    elements = (job.rows + job.sums) * columns
    few = minimum(elements // _SMALL_TASK, _FEW_TASKS)
    many = minimum(elements // _LARGE_TASK, _MOST_TASKS)
    chunk = maximum(LANES // job.fold, 1) * job.fold
    chunks, most_shares = ceil_div(columns, chunk), 1 + scratch_room(job) // seam_bytes(job)
    shares = where(elements >= LEAST_SHARED, ceil_div(maximum(few, many), chunks), 1)

    roles = [operand.role for operand in job.operands]
    routes = [_route(role, roles) for role in roles[: len(job.steps)]]
    axes = [_flat(job, k, route) for k, route in enumerate(routes)]
    table, wraps = [], folds([(minimum(job.fold, LANES), True)])
    for k, layout in enumerate(own := layouts(job.operands[: len(routes)], axes)):
        table += [*layout, (routes[k], job.steps[k])]
    arguments = Arguments(
        *(0, 0, 0),
        **{field: position(job.operands, role) for field, role in _NAMED.items()},
        offsets=position(job.operands, Role.OFFSETS),
        pieces=len(job.operands),  # `plan` appends it
        in_loop=in_loop,
        in_place=_in_place(job),
        rank=len(own[X]) - 1,
        rows=job.rows,
        sums=job.sums,
        sources=job.sources,
        segments=job.segments,
        columns=columns,
        chunk=chunk,
        chunks=chunks,
        share=maximum(ceil_div(job.rows, minimum(shares, most_shares)), _LEAST_ROWS),
        tasks=shares * chunks,
        fold=job.fold,
        folds=len(wraps),
        mean=job.mean,
        spread=job.spread,
        empty=empty_bits(job),
        no_weight=job.empty,
    )
    return Launch(
        Variant("segments" if job.sums else "each row", bare_sum(job.terms.dtype)),
        *(loops, job.operands, arguments, wraps + table),
        tasks=arguments.tasks,
        elements=elements,
        dense_out_bytes=out_rows * columns // job.fold * own[filled][0][0],
    )


def _in_place(job: Segmented) -> int:
    """Rows that an index scatters, if they are contiguous and so wide that a loop can take one."""
    roles = [operand.role for operand in job.operands]
    if not ({Role.ORDER, Role.INDEX} & {*roles} and BLOCK <= count(job.columns) <= LANES // 2):
        return 0
    bits = 0
    for k, operand in enumerate(job.operands):
        route = _route(operand.role, roles)
        if operand.role in (*_IN_LOOP, Role.STORED) and route != IN_ORDER:
            row = count(job.columns), (ITEMSIZE[operand.dtype],)
            bits |= (_flat(job, k, route)[0] == row) << k
    return bits


def _route(role: Role, roles: list[Role]) -> int:
    if THROUGH.get(role) == Role.INDEX:
        return BY_SEGMENT
    if THROUGH.get(role) in roles:
        return BY_SOURCE
    return BY_ORDER if Role.ORDER in roles and role not in (Role.OUT, Role.DIVISOR) else IN_ORDER


def _flat(job: Segmented, k: int, route: int) -> tuple[Axis, ...]:
    """On any other route, the last axis repeats one row."""
    columns = [(size, (strides[k],)) for size, strides in job.columns if k != OUT or strides[k]]
    rows = maximum(job.rows, job.sums), (job.steps[k] if route == IN_ORDER else 0,)
    return merge([*columns, rows], 1)
