"""A backward pass whose incoming gradient is a transpose of x, and much smaller than x.

A first launch copies it into x's order, so that the elementwise kernel has nothing to gather.
"""

from ...core import jobs
from ...core.jobs import PARTIALS, Axis, Elementwise, Reduction, X, count
from ...core.operands import ITEMSIZE, Operand, Role
from ..tuning import Tuning


def pays(job: Elementwise, k: int, tuning: Tuning) -> bool:
    """Operand k is the incoming gradient."""
    elements, copied = count(job.axes[X]), count(a for a in job.axes[k] if a.strides != (0,))
    # Without a weight or a bias there are no temporaries, and the copy may have their share too.
    share = jobs.PARTIALS_SHARE + (jobs.SCRATCH_SHARE if len(job.operands) == 3 else 0)
    room = jobs.memory_budget(elements * ITEMSIZE[job.operands[X].dtype], share)
    worthwhile = elements > tuning.cached_elements and elements >= copied * tuning.reorder_uses
    return worthwhile and copied * ITEMSIZE[job.operands[k].dtype] <= room


def split(job: Elementwise, k: int) -> tuple[Reduction, Elementwise, int]:
    """The copy, the job that reads it, and its length in bytes."""
    incoming = job.operands[k]
    copied, in_order, length = [], [], ITEMSIZE[incoming.dtype]
    for size, (stride,) in job.axes[k]:
        in_order.append((size, (length if stride else 0,)))
        if stride:
            copied.append((size, (stride, length)))
            length *= size
    copy = Reduction(  # of sums that have one term
        (incoming._replace(role=Role.X), Operand(Role.OUT, PARTIALS, incoming.dtype)),
        jobs.bare_sum(job.terms.dtype),
        jobs.merge(sorted(copied, key=jobs.memory_order), 2),
        (Axis(1, (0, 0)),),
    )
    operands, axes = list(job.operands), list(job.axes)
    operands[k] = Operand(Role.INCOMING, PARTIALS, incoming.dtype)
    axes[k] = jobs.merge(in_order, 1)
    return copy, job._replace(operands=tuple(operands), axes=tuple(axes), unmerged=()), length
