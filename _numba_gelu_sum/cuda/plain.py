"""When `gelu_sum_kernel`, the plain kernel of the public module, is the best choice."""

from typing import NamedTuple

from ..core.jobs import OUT, Axis, Reduction, Term, Terms, X, count
from ..core.operands import accumulator, ceil_div
from .launches import Launch, Variant, wide_accesses
from .tuning import Tuning


class Arguments(NamedTuple):
    """The axes of x[r, b, d] and out[b, d]."""

    r: Axis
    b: Axis
    d: Axis


def fits(job: Reduction, tuning: Tuning) -> bool:
    return (
        job.terms == Terms(Term.GELU, None, "none", accumulator(job.terms.dtype))
        and job.operands[X].dtype == job.operands[OUT].dtype
        and (len(job.operands), len(job.reduced), job.repeats, job.divisor) == (2, 1, 1, 1)
        and len(job.kept) <= 2
        and job.reduced[0].size <= tuning.plain_terms
        and count(job.kept) <= tuning.plain_outputs
    )


def plan(job: Reduction, tuning: Tuning) -> Launch:
    d, b, *_ = *job.kept, Axis(1, (0, 0))
    variant, threads = Variant("plain", job.terms, wide_accesses(job.operands)), tuning.few_threads
    grid = ceil_div(b.size * d.size, threads), 1
    return Launch(variant, job.operands, grid, (threads, 1), 0, Arguments(job.reduced[0], b, d))
