"""Long sums over dense rows that are no whole number of packets.

A few such rows together are one that is. So the first pass adds up those wider rows, in whole
packets, and the second *folds* its sums back to the true width.
"""

from ...core.jobs import OUT, PARTIALS, Axis, Reduction, X, bare_sum, merge
from ...core.operands import ITEMSIZE, PACKET, Operand, Role, accumulator, alignment
from ...core.symbolic import specialised
from .. import walks
from ..general import plan as general
from ..launches import Launch
from ..tuning import Tuning
from . import plan as sweep


def widened(job: Reduction, tuning: Tuning) -> Reduction | None:
    """The job on the wider rows, without those left over. None if their sums would be too many."""
    (columns, strides), (rows, steps) = job.kept[0], job.reduced[0]
    size, sum_size = ITEMSIZE[job.operands[X].dtype], ITEMSIZE[accumulator(job.terms.dtype)]
    together = PACKET // alignment(PACKET, columns * size)
    if (
        (len(job.operands), len(job.reduced), strides[X], steps[X]) != (2, 1, size, columns * size)
        or together == 1
        or rows * size < together * sum_size * tuning.fold_share
    ):
        return None
    return job._replace(
        kept=(Axis(together * columns, strides), *job.kept[1:]),
        reduced=(Axis(rows // together, (together * steps[X], 0)),),
    )


def plan(job: Reduction, wide: Reduction, family: str, tuning: Tuning) -> tuple[Launch, ...]:
    """The partial sums lie as x does, with fewer rows: a few for each part, and one left over."""
    x, dtype, (rows, steps) = job.operands[X], accumulator(job.terms.dtype), job.reduced[0]
    together, row_bytes = (
        specialised(wide.kept[0].size // job.kept[0].size),
        job.kept[0].size * ITEMSIZE[dtype],
    )
    work = walks.measure(wide, family, tuning)
    walk = walks.large(wide, work, tuning)
    left_over = rows % together
    sum_rows = walk.parts * together + bool(left_over)

    sum_strides, reach = [ITEMSIZE[dtype]], sum_rows * row_bytes
    for axis in job.kept[1:]:
        sum_strides.append(reach)
        reach *= axis.size

    def into_partials(source: Operand, like: Reduction, reduced: Axis, row: int) -> Reduction:
        pairs = zip(like.kept, sum_strides, strict=True)
        kept = tuple([Axis(size, (strides[X], stride)) for (size, strides), stride in pairs])
        target = Operand(Role.OUT, PARTIALS, dtype).moved(row * row_bytes)
        return Reduction((source, target), job.terms, kept, (reduced,))

    first = into_partials(x, wide, wide.reduced[0], 0)
    first_pass = sweep.launch(
        first, work, walk, tuning, job.operands[OUT].dtype, together * row_bytes
    )
    launches = [first_pass._replace(partial_bytes=reach)]
    if left_over:
        last_rows = x.moved((rows - left_over) * steps[X])
        rest = into_partials(last_rows, job, Axis(left_over, steps), sum_rows - 1)
        launches += general.plan(rest, tuning)
    pairs = zip(job.kept, sum_strides, strict=True)
    fold = job._replace(
        operands=(Operand(Role.X, PARTIALS, dtype), job.operands[OUT]),
        terms=bare_sum(dtype),
        kept=merge([(size, (stride, strides[OUT])) for (size, strides), stride in pairs], 2),
        reduced=(Axis(sum_rows, (row_bytes, 0)),),
    )
    return *launches, *general.plan(fold, tuning)
