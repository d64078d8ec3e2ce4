"""Chooses the family of kernels that takes a job.

The same layout on the same GPU always gives the same plan. The *plain* family is planned here,
because its kernel is `gelu_sum_kernel` in the public module.
"""

from typing import NamedTuple

from ..core.jobs import (
    OUT,
    Axis,
    Elementwise,
    Job,
    Reduction,
    Segmented,
    Term,
    Terms,
    X,
    count,
    is_pooling,
    position,
)
from ..core.layout import ITEMSIZE, VECTOR_BYTES, Role, accumulator, ceil_div
from . import elementwise, general, segments, sweep, tiles, transposing
from .launches import Launch, Variant, all_multiples, wide_accesses
from .tuning import Tuning


def plan(job: Job, tuning: Tuning) -> tuple[Launch, ...]:
    """The launches that do a job, in the order in which they must run."""
    if job.kind == "segmented":
        return segments.plan(job, tuning)
    if (job.terms.summed or job.terms.stored) in general.ALWAYS_GENERAL:
        return general.plan(job, tuning)
    if job.kind == "elementwise":
        return _plan_elementwise(job, tuning)
    family = _family(job, tuning)
    if family == "plain":
        return (_plan_plain(job, tuning),)
    if family == "general":
        return general.plan(job, tuning)
    if family == "tiles":
        return (tiles.plan(job, tuning),)
    is_tuned = job.terms.summed != Term.IDENTITY and not _sums_halves_in_float64(job)
    if is_tuned and (launch := transposing.plan_forward(job, family == "columns", tuning)):
        return (launch,)
    if sweep.scatters_stores(job, tuning):
        return sweep.plan(sweep.in_patches(job, family, tuning), family, tuning)
    if is_tuned and family == "strided" and count(job.kept + job.reduced) > tuning.cached_elements:
        return _plan_unaligned(job, tuning)
    return sweep.plan(job, family, tuning)


def fuses(job: Reduction | Segmented, tuning: Tuning) -> bool:
    """Whether a job that has two sums, or both sums and stores, should stay one job.

    The general kernel cannot write two sums. Storing too pays only in vectors, or for a small x.
    """
    if job.kind == "segmented" or job.terms.sums_weights:
        return True
    if job.terms.also_summed:
        return _family(job, tuning) != "general"
    return _family(job, tuning) in ("general", "columns", "rows", "ragged")


def _family(job: Reduction, tuning: Tuning) -> str:
    x, column, row = job.operands[X], job.kept[0], job.reduced[0]
    size, elements = ITEMSIZE[x.dtype], count(job.kept + job.reduced)
    small = elements <= tuning.general_elements
    if job.terms.summed == Term.IDENTITY or _sums_halves_in_float64(job):
        return "general" if small else "strided"
    if _fits_plain(job, tuning):
        return "plain"
    # The commonest sums use a sweep even when small: they have few variants, which large ones need.
    common = len(job.kept + job.reduced) <= 3 and len(job.operands) == 2
    if _in_vectors(job.kept + job.reduced, size, x.misalignment):
        return "general" if not common and small and not is_pooling(job) else "columns"
    in_rows = _in_vectors(job.reduced + job.kept, size, x.misalignment)
    if not (common and in_rows) and small:
        return "general"
    # A tile stages only x, and this term also reads a grad_output that is as large.
    if job.terms.summed != Term.SCALE_GRAD and tiles.fits(job, tuning):
        return "general" if small else "tiles"
    if in_rows:
        return "rows"
    contiguous_rows = len(job.reduced) == 1 and row.strides[X] == size != column.strides[X]
    return "ragged" if contiguous_rows and row.size * size >= tuning.ragged_bytes else "strided"


def _sums_halves_in_float64(job: Reduction) -> bool:
    """Whether a vector of x would need eight float64 sums, too many for shared memory."""
    return job.terms.dtype == "float64" and ITEMSIZE[job.operands[X].dtype] == 2


def _in_vectors(axes: tuple[Axis, ...], size: int, misalignment: int) -> bool:
    """Whether aligned vectors along the first axis cover x exactly."""
    offsets = [misalignment, axes[0].size * size, *[axis.strides[X] for axis in axes[1:]]]
    return axes[0].strides[X] == size and all_multiples(offsets, VECTOR_BYTES)


def _plan_unaligned(job: Reduction, tuning: Tuning) -> tuple[Launch, ...]:
    """Plan a strided job that is large enough to repay compiling a kernel with wider loads."""
    if wide := sweep.widen_rows(job, tuning):
        family = "columns" if _family(wide, tuning) == "columns" else _narrow_family(wide, tuning)
        if family != "strided":
            return sweep.plan_widened(job, wide, family, tuning)
    return sweep.plan(job, _narrow_family(job, tuning), tuning)


def _narrow_family(job: Reduction, tuning: Tuning) -> str:
    """The family for unaligned columns. Only for half types is a one-element load too narrow."""
    columns, strides = job.kept[0]
    halves = strides[X] == ITEMSIZE[job.operands[X].dtype] == 2
    return "shifted" if halves and columns >= tuning.shifted_columns else "strided"


def _plan_elementwise(job: Elementwise, tuning: Tuning) -> tuple[Launch, ...]:
    if not elementwise.is_common(job) and count(job.axes[X]) <= tuning.general_elements:
        return general.plan(job, tuning)
    if job.terms.stored != Term.X_GRAD:
        return (elementwise.plan(job, tuning),)
    grad_output = position(job.operands, Role.GRAD_OUTPUT)
    (_, (stride,)), *others = job.axes[grad_output]
    size = ITEMSIZE[job.operands[grad_output].dtype]
    transposed = stride > size and any(axis.strides == (size,) for axis in others)
    if not transposed or count(job.axes[X]) <= tuning.small_elements:
        return (elementwise.plan(job, tuning),)
    if elementwise.reordering_pays(job, grad_output, tuning):
        copy, in_order, copy_bytes = elementwise.split_off_reordering(job, grad_output)
        first = transposing.plan_forward(copy, False, tuning)
        last = elementwise.plan(in_order, tuning)._replace(partial_bytes=copy_bytes)
        return (first, last) if first else (*plan(copy, tuning), last)
    return (transposing.plan_backward(job, grad_output, tuning) or elementwise.plan(job, tuning),)


# ---- The plain kernel ----


class PlainArguments(NamedTuple):
    """The axes of x[r, b, d] and out[b, d]."""

    r: Axis
    b: Axis
    d: Axis


def _fits_plain(job: Reduction, tuning: Tuning) -> bool:
    return (
        job.terms == Terms(Term.GELU, None, "none", accumulator(job.terms.dtype))
        and job.operands[X].dtype == job.operands[OUT].dtype
        and (len(job.operands), len(job.reduced), job.repeats, job.divisor) == (2, 1, 1, 1)
        and len(job.kept) <= 2
        and job.reduced[0].size <= tuning.plain_terms
        and count(job.kept) <= tuning.plain_outputs
    )


def _plan_plain(job: Reduction, tuning: Tuning) -> Launch:
    d, b, *_ = *job.kept, Axis(1, (0, 0))
    variant = Variant("plain", job.terms, wide_accesses(job.operands))
    grid, block = (ceil_div(b.size * d.size, tuning.few_threads), 1), (tuning.few_threads, 1)
    return Launch(variant, job.operands, grid, block, 0, PlainArguments(job.reduced[0], b, d))
