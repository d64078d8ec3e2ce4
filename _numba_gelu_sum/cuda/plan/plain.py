"""When `gelu_sum_kernel`, the plain kernel of the public module, is the best choice."""

from typing import NamedTuple

from ...core.jobs import OUT, Axis, Reduction, X, count
from ...core.operands import accumulator, ceil_div
from .launches import FEW_THREADS, Launch, Variant

_MOST_OUTPUTS, _MOST_TERMS = 1 << 15, 4  # beyond, its loads, made one at a time, start to show


class Arguments(NamedTuple):
    """The axes of x[r, b, d] and out[b, d]."""

    r: Axis
    b: Axis
    d: Axis


def fits(job: Reduction) -> bool:
    dtype = job.term.dtype
    return (
        job.reduced[0].size <= _MOST_TERMS
        and job.term == ("gelu", "none", accumulator(dtype))
        and job.operands[X].dtype == job.operands[OUT].dtype
        and (len(job.operands), len(job.reduced), job.repeats, job.divisor) == (2, 1, 1, 1)
        and len(job.kept) <= 2
        and count(job.kept) <= _MOST_OUTPUTS
    )


def plan(job: Reduction) -> Launch:
    d, b, *_ = *job.kept, Axis(1, (0, 0))
    variant = Variant("plain", job.term, job.term.dtype, job.term.dtype)
    grid = ceil_div(b.size * d.size, FEW_THREADS), 1
    return Launch(variant, job.operands, grid, (FEW_THREADS, 1), 0, Arguments(job.reduced[0], b, d))
