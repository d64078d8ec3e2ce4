"""The family that stores one term for each element, such as x's gradient, in 16-byte vectors.

Where the weights of a vector are all zero, the kernel reads nothing else. A *sheet* is the elements
that come before a broadcast operand first repeats itself.
"""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ..core import jobs
from ..core.jobs import (
    OUT,
    PARTIALS,
    Axis,
    Elementwise,
    Reduction,
    Term,
    X,
    count,
    merge,
    pools_sequences,
    position,
)
from ..core.layout import ITEMSIZE, VECTOR_BYTES, Operand, Role, ceil_div
from ..numerics import Address, Function
from .launches import Access, Axes, Index, Launch, Real, Variant, index_bits, load_mode, padded
from .tuning import Tuning

if TYPE_CHECKING:
    from .common.intrinsics import CudaArithmetic


_UNROLL = 2
# A weighted job's operands are padded to the ranks that they have for a masked (batch, length,
# features), so that a batch size of 1 needs no variant of its own.
_USUAL_RANKS = {Role.GRAD_OUTPUT: 3, Role.WEIGHT: 2, Role.WEIGHT_SUM: 2}


# ---- The plan ----


class Arguments(NamedTuple):
    axes: Axes  # the axes of each operand in turn
    block_order: Axes  # maps a block's index to the index of its first element
    elements: Index
    alpha: Real


def plan(job: Elementwise, tuning: Tuning) -> Launch:
    elements, width = count(job.axes[X]), VECTOR_BYTES // ITEMSIZE[job.operands[X].dtype]
    # With this many operands gathers would bound the kernel, so it uses the mode "pair" if it can.
    pairs = len(job.operands) > 3
    large, weighted = elements > tuning.small_elements, position(job.operands, Role.WEIGHT) > 0
    accesses, axes, sheets = [], [], 1
    for operand, operand_axes in zip(job.operands, job.axes, strict=True):
        mode = _load_mode(operand, operand_axes, width, pairs, large)
        accesses.append(Access(operand.role, operand.dtype, mode))
        axes.append(padded(operand_axes, _USUAL_RANKS.get(operand.role, 1) if weighted else 1))
        # Blocks that need the same stretch of a large grad_output run at the same time, so
        # that it comes from memory once and not once for every position of the reduced axis.
        if operand.role == Role.GRAD_OUTPUT:
            sheet = _sheet_size(operand_axes)
            if sheet * ITEMSIZE[operand.dtype] >= tuning.sheet_bytes * tuning.multiprocessors:
                sheets = elements // sheet
    block_elements = tuning.few_threads * _UNROLL * width
    sheet_blocks = ceil_div(elements, sheets * block_elements)
    order = Axis(sheets, (sheet_blocks * block_elements,)), Axis(sheet_blocks, (block_elements,))

    bits, ranks = index_bits(elements, sum(axes, ()), tuning), tuple(map(len, axes))
    variant = Variant("elementwise", job.terms, tuple(accesses), width, 1, _UNROLL, bits, ranks)
    grid = sheets * sheet_blocks, 1
    arguments = Arguments(sum(axes, ()), order, elements, job.alpha)
    return Launch(variant, job.operands, grid, (tuning.few_threads, 1), 0, arguments)


def is_common(job: Elementwise) -> bool:
    """Whether a job is so common, and has so few variants, that even a small one uses this family.

    Those are GRN's scales, and the gradient of a plain sum or a model's pooling, without gathers.
    """
    if job.terms.stored not in (Term.X_GRAD, Term.RESPONSE):
        return False
    has_operands = job.terms.stored == Term.X_GRAD and len(job.operands) > 3
    if has_operands and not pools_sequences(job.operands, merge(job.unmerged, len(job.operands))):
        return False
    width = VECTOR_BYTES // ITEMSIZE[job.operands[X].dtype]
    for operand, axes in zip(job.operands, job.axes, strict=True):
        max_axes = 1 if operand.role == Role.X else 3
        if len(axes) > max_axes or _load_mode(operand, axes, width, False, False) == "gather":
            return False
    return True


def _load_mode(
    operand: Operand, axes: tuple[Axis, ...], width: int, pairs: bool, large: bool
) -> str:
    first, *others = axes
    (stride,) = first.strides
    if others and first.size % width:  # A vector may straddle two rows.
        mode = "pair" if pairs and stride == 0 and first.size > width else "gather"
    else:
        mode = load_mode(operand, width, stride, [axis.strides[0] for axis in others])
    # Deriving a vector's addresses from its first and last pays for eight elements, not for four.
    adjacent = mode == "gather" and others and stride == ITEMSIZE[operand.dtype]
    return "straddle" if adjacent and large and first.size >= width >= 8 else mode


def _sheet_size(axes: tuple[Axis, ...]) -> int:
    """The number of elements in a sheet of the operand that has these axes."""
    return count(axes[: next((a for a, axis in enumerate(axes) if axis.strides == (0,)), None)])


# ---- Reordering a transposed grad_output ----


def reordering_pays(job: Elementwise, k: int, tuning: Tuning) -> bool:
    """Whether to copy operand k, a transposed grad_output, into x's order in a first launch.

    The kernel then has nothing to gather. That pays if the grad_output is much smaller than x.
    """
    elements, copied = count(job.axes[X]), count(a for a in job.axes[k] if a.strides != (0,))
    # Without a weight or a bias there are no temporaries, and the copy may have their share too.
    share = jobs.PARTIALS_EIGHTHS + (jobs.SCRATCH_EIGHTHS if len(job.operands) == 3 else 0)
    budget = jobs.memory_budget(elements * ITEMSIZE[job.operands[X].dtype], share)
    worthwhile = elements > tuning.cached_elements and elements >= copied * tuning.reorder_uses
    return worthwhile and copied * ITEMSIZE[job.operands[k].dtype] <= budget


def split_off_reordering(job: Elementwise, k: int) -> tuple[Reduction, Elementwise, int]:
    """The job that copies operand k, the job that reads the copy, and the copy's size in bytes."""
    grad_output = job.operands[k]
    copied, in_order, length = [], [], ITEMSIZE[grad_output.dtype]
    for size, (stride,) in job.axes[k]:
        in_order.append((size, (length if stride else 0,)))
        if stride:
            copied.append((size, (stride, length)))
            length *= size
    copy = Reduction(  # A copy is a reduction whose sums have one term.
        (grad_output._replace(role=Role.X), Operand(Role.OUT, PARTIALS, grad_output.dtype)),
        jobs.bare_sum(job.terms.dtype),
        merge(sorted(copied, key=jobs.memory_order), 2),
        (Axis(1, (0, 0)),),
    )
    operands, axes = list(job.operands), list(job.axes)
    operands[k] = Operand(Role.GRAD_OUTPUT, PARTIALS, grad_output.dtype)
    axes[k] = merge(in_order, 1)
    return copy, job._replace(operands=tuple(operands), axes=tuple(axes), unmerged=()), length


# ---- The kernel ----


class _Vector(NamedTuple):
    addresses: Any  # one for each operand
    plan: Arguments
    first: Index  # the index of its first element


def build(variant: Variant, arithmetic: "CudaArithmetic") -> Function:
    from numba import cuda

    from .common import blocks, intrinsics
    from .common.operands import Load, Operands, one_at_a_time

    width, unroll, accesses = variant.width, variant.unroll, variant.accesses
    real, index, locate = arithmetic.real, intrinsics.integer(variant.index_bits), intrinsics.locate
    jit, unrolled = arithmetic.jit, intrinsics.unrolled
    divide = blocks.divider(variant.index_bits, arithmetic)

    def axes_of(k: int) -> Function:
        first, end = sum(variant.ranks[:k]), sum(variant.ranks[: k + 1])
        return jit(lambda where: where.plan.axes[first:end])

    def left_in_row(k: int) -> Function:
        axes = axes_of(k)

        def left(where: _Vector) -> Index:
            """How many of the vector's elements lie in the same row as its first."""
            row = axes(where)[0]
            return min(row[0] - divide(where.first, row)[1], width)

        return jit(left)

    def addressing(k: int, access: Access) -> Function:
        axes, itemsize = axes_of(k), ITEMSIZE[access.dtype]
        if k == OUT:  # The result is dense.
            return jit(lambda where, j: where.addresses[OUT] + where.first * itemsize)
        exact = jit(lambda where, j: where.addresses[k] + locate(where.first + j, axes(where))[0])
        if access.mode != "straddle":
            return exact
        left = left_in_row(k)

        def from_an_end(where: _Vector, j: Index) -> Address:
            """Element j's address, counted from whichever end of the vector is in its row."""
            first, last = exact(where, 0), exact(where, width - 1) - (width - 1) * itemsize
            return (first if j == 0 or j < left(where) else last) + j * itemsize

        return jit(from_an_end)

    operands = Operands(accesses, width, addressing, variant.terms, arithmetic, left_in_row)
    store_element = one_at_a_time(accesses, addressing, variant.terms, arithmetic)
    masked, batch_words = operands.weight_words > 0, unroll * operands.words

    def for_each_vector(action: Function) -> Function:
        """Calls action(load, where) for each of a thread's vectors that exists."""

        @jit
        def at_vector(u: Index, words: Any, addresses: Any, plan: Arguments, batch: Any) -> None:
            first, spacing, end = batch
            if index(first + u * spacing) < end:
                where = _Vector(addresses, plan, index(first + u * spacing))
                action(Load(words, 0, words, u, plan.alpha), where)

        return unrolled(unroll, at_vector)

    load_weights, load_vectors = map(for_each_vector, (operands.load_weight, operands.load_rest))
    store_vectors = for_each_vector(operands.if_wanted(operands.store, operands.store_zeros))

    def gelu_sum_elementwise(addresses: Any, plan: Arguments) -> None:
        words = intrinsics.registers(batch_words, np.int32)
        spacing, vectors_end = index(cuda.blockDim.x * width), index(plan.elements & -width)
        block_first = locate(index(cuda.blockIdx.x), plan.block_order)[0]
        first = index(block_first + cuda.threadIdx.x * width)

        thread = words, addresses, plan, (first, spacing, vectors_end)
        if masked:
            load_weights(thread)
        load_vectors(thread)
        store_vectors(thread)

        last = index(vectors_end + cuda.threadIdx.x)
        if cuda.blockIdx.x == 0 and last < plan.elements:  # The last elements fill no whole vector.
            store_element(real(0), _Vector(addresses, plan, last), plan.alpha)

    return gelu_sum_elementwise
