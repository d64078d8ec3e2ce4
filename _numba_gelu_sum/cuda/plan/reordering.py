"""A backward pass whose incoming gradient is a transpose of x, and much smaller than x.

A first launch copies it into x's order, so that the backward kernel has nothing to gather.
"""

from ...core import jobs
from ...core.jobs import PARTIALS, Axis, Elementwise, Reduction, Term, X, count
from ...core.operands import ITEMSIZE, Operand, accumulator
from . import sweep
from .backward import INCOMING

_LEAST_USES = 16  # of each element, for the copy to cost less than turning patches
_ROOM, _SHARE = 7 << 20, 128  # a little within the promised 8 MiB or 1% of x


def pays(job: Elementwise) -> bool:
    axes, elements = job.axes[INCOMING], count(job.axes[X])
    size, x_size = ITEMSIZE[job.operands[INCOMING].dtype], ITEMSIZE[job.operands[X].dtype]
    copied = count(axis for axis in axes if axis.strides != (0,))
    # The temporaries that go with a weight or a bias may take the other half.
    room = max(_ROOM, elements * x_size // _SHARE) // (2 if len(job.operands) > 3 else 1)
    hides_a_launch = sweep.is_large(elements // 8)
    return hides_a_launch and copied * _LEAST_USES <= elements and copied * size <= room


def split(job: Elementwise) -> tuple[Reduction, Elementwise, int]:
    """The copy, the job that reads it, and its length in bytes."""
    incoming = job.operands[INCOMING]
    copied, in_order, length = [], [], ITEMSIZE[incoming.dtype]
    for size, (stride,) in job.axes[INCOMING]:
        in_order.append((size, (length if stride else 0,)))
        if stride:
            copied.append((size, (stride, length)))
            length *= size
    copy = Reduction(  # of sums that have one term
        (incoming._replace(role="x"), Operand("out", PARTIALS, incoming.dtype)),
        Term("identity", "none", accumulator(job.term.dtype)),
        jobs.merge(sorted(copied, key=jobs.memory_order), 2),
        (Axis(1, (0, 0)),),
    )
    operands, axes = list(job.operands), list(job.axes)
    operands[INCOMING] = Operand("incoming", PARTIALS, incoming.dtype)
    axes[INCOMING] = jobs.merge(in_order, 1)
    return copy, job._replace(operands=tuple(operands), axes=tuple(axes)), length
