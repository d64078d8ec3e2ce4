"""The plan and the kernel that store one term for each element. A task is one stretch."""

from typing import NamedTuple

from ..core import jobs
from ..core.jobs import OUT, Elementwise, X, count
from ..core.layout import ITEMSIZE, ceil_div
from ..numerics import Address, Function
from .launches import ALPHA, PAIR_BYTES, TILE_SIZE, Launch, Variant, layouts, mask_position


class Arguments(NamedTuple):
    """The table holds each operand's layout."""

    write_loop: int
    operands: int
    mask: int  # the result of `mask_position`
    elements: int
    rank: int
    alpha: float


def plan(job: Elementwise) -> Launch:
    elements, operand_layouts = count(job.axes[X]), layouts(job.operands, job.axes)
    rank = len(operand_layouts[X]) - 1
    dtypes = tuple([(operand.role, operand.dtype) for operand in job.operands])
    return Launch(
        Variant("elementwise", jobs.bare_sum("float64")),  # One kernel serves every dtype.
        (Variant("loop", job.terms, dtypes),),
        job.operands,
        Arguments(0, len(job.operands), mask_position(job), elements, rank, job.alpha),
        [pair for layout in operand_layouts for pair in layout],
        tasks=ceil_div(elements, TILE_SIZE),
        elements=elements,
        dense_out_bytes=elements * ITEMSIZE[job.operands[OUT].dtype],
    )


def build(variant: Variant) -> Function:
    from . import buffers
    from .buffers import BUFFER_BYTES, STRETCHES_BYTES
    from .simd import bytes_at, doubles_at, pairs_at, stack_memory, words_at

    plan_at, table_offset = buffers.arguments_reader(Arguments)

    def kernel(task: int, end: int, call: Address) -> None:
        plan, table = plan_at(call), call + table_offset
        layout_bytes = (1 + plan.rank) * PAIR_BYTES
        first_buffer = stack_memory(plan.operands * BUFFER_BYTES)
        stretches = stack_memory(STRETCHES_BYTES)
        starts, out_layout = words_at(stretches), table + OUT * layout_bytes
        doubles_at(stretches)[ALPHA], size = plan.alpha, pairs_at(out_layout)[0][0]
        for k in range(plan.operands):
            buffers.mark_empty(first_buffer + k * BUFFER_BYTES)

        for first in range(task * TILE_SIZE, end * TILE_SIZE, TILE_SIZE):
            length, out = min(TILE_SIZE, plan.elements - first), words_at(call)[OUT] + first * size
            for k in range(plan.operands - 1, -1, -1):  # A zero weight then saves fetching x.
                if k != OUT:
                    layout, buffer = table + k * layout_bytes, first_buffer + k * BUFFER_BYTES
                    starts[k] = buffers.fetch(words_at(call)[k], layout, buffer, first, length)
                    if k == plan.mask and buffers.is_zero(starts[k], layout, length):
                        for i in range(length * size):
                            bytes_at(out)[i] = 0
                        break
            else:
                next_x = buffers.address(words_at(call)[X], table, first + length)
                buffers.look_ahead(stretches, first_buffer, next_x)
                out_buffer = first_buffer + OUT * BUFFER_BYTES
                buffers.put(plan.write_loop, stretches, out, out_layout, out_buffer, 0, length)

    return kernel
