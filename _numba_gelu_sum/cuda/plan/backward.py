"""The grid of the backward kernel, and the way it reads each operand."""

import numpy as np

from ...core.jobs import ITEMSIZE, PACKET, Axis, Gradient, Operand, ceil_div, count
from .common import FEW_THREADS, Launch, Variant, index_bits, integer, pack, real

_SHEET = 1 << 20  # bytes of incoming gradient that are worth keeping in L2
_DEPTH = 2


def plan_gradient(job: Gradient) -> Launch:
    x, incoming = job.x, job.incoming
    elements, width = count(x.axes), PACKET // ITEMSIZE[x.dtype]
    bits = index_bits(x.axes, incoming.axes)
    block_elements = FEW_THREADS * _DEPTH * width

    # Blocks that need the same stretch of a large incoming gradient run at the same time, so
    # that it comes from memory once and not once for every position of the reduced axis.
    sheet = count(_leading(incoming.axes))
    sheets = elements // sheet if sheet * ITEMSIZE[incoming.dtype] >= _SHEET else 1
    sheet_blocks = ceil_div(elements, sheets * block_elements)
    order = (Axis(sheets, sheet_blocks * block_elements), Axis(sheet_blocks, block_elements))

    variant = Variant(
        "backward",
        x.dtype,
        incoming.dtype,
        job.form,
        width,
        depth=_DEPTH,
        index_bits=bits,
        ranks=(len(x.axes), len(incoming.axes)),
        reads=(_way_to_read(x, width), _way_to_read(incoming, width)),
    )
    arguments = (
        *[np.int64(0)] * 3,
        *(pack(axes, bits) for axes in (x.axes, incoming.axes, order)),
        integer(elements, bits),
        real(job.scale, x.dtype),
    )
    return Launch(variant, (sheets * sheet_blocks, 1), (FEW_THREADS, 1), 0, arguments, (0, 1, 2))


def _way_to_read(operand: Operand, width: int) -> str:
    size, (first, *others) = ITEMSIZE[operand.dtype], operand.axes
    if others and first.size % width:
        return "gather"
    if first.stride == 0:
        return "repeat"
    alignment = min(PACKET, width * size)
    aligned = all(o % alignment == 0 for o in (operand.phase, *(a.stride for a in others)))
    return "wide" if first.stride == size and aligned else "gather"


def _leading(axes: tuple[Axis, ...]) -> tuple[Axis, ...]:
    """The axes before the first one that repeats."""
    return axes[: next((a for a, axis in enumerate(axes) if axis.stride == 0), len(axes))]
