"""The backward kernel: incoming * gelu'(x), written densely in 16-byte packets.

Each operand is read in the cheapest way that its strides allow:

    wide     a packet's elements are adjacent and aligned: one load
    repeat   they are all the same element: one load
    gather   anything else: one load for each
"""

from typing import Any

from numba import cuda

from ...core.operands import ITEMSIZE, PACKET
from ...numerics import terms
from ...numerics.arithmetic import Function
from ..plan import Variant
from . import blocks, intrinsics


def build(variant: Variant, capability: tuple[int, int]) -> Function:
    width, depth, size = variant.width, variant.depth, ITEMSIZE[variant.source]
    arithmetic = intrinsics.CudaArithmetic(variant.source, capability)
    real, index, locate = arithmetic.real, intrinsics.integer(variant.index_bits), intrinsics.locate
    slope = terms.function(variant.term, arithmetic)
    x_word, incoming_word = (
        blocks.register_type(variant.source),
        blocks.register_type(variant.reads[1].dtype),
    )
    read_x, x_element = _reader(variant.source, variant.reads[0].way, variant, arithmetic)
    read_incoming, incoming_element = _reader(
        variant.reads[1].dtype, variant.reads[1].way, variant, arithmetic
    )
    load_x, load_incoming = (
        intrinsics.loader(d, 1) for d in (variant.source, variant.reads[1].dtype)
    )
    write, write_one = (blocks.writer(variant.source, w, arithmetic) for w in (width, 1))
    batch, x_rank = depth * width, variant.ranks[0]

    @arithmetic.jit
    def load_packet(
        d: Any, xs: Any, weights: Any, x: Any, x_axes: Any, incoming: Any, axes: Any, walk: Any
    ) -> None:
        first, hop, end = walk
        if index(first + d * hop) < end:
            read_x((x, x_axes, index(first + d * hop), xs, d * width))
            read_incoming((incoming, axes, index(first + d * hop), weights, d * width))

    @arithmetic.jit
    def compute(j: Any, values: Any, xs: Any, weights: Any, at: Any, scale: Any) -> None:
        values[j] = incoming_element(weights, at, j) * scale * slope(x_element(xs, at, j))

    compute_packet = intrinsics.unrolled(width, compute)

    @arithmetic.jit
    def store_packet(
        d: Any, xs: Any, weights: Any, values: Any, out: Any, scale: Any, walk: Any
    ) -> None:
        first, hop, end = walk
        if index(first + d * hop) < end:
            compute_packet((values, xs, weights, d * width, scale))
            write(out + index(first + d * hop) * size, values, 0)

    load_packets, store_packets = (
        intrinsics.unrolled(depth, f) for f in (load_packet, store_packet)
    )

    def gelu_sum_backward(addresses: Any, plan: Any) -> None:
        x, out, incoming = addresses
        x_axes, incoming_axes = plan.axes[:x_rank], plan.axes[x_rank:]
        block_order, elements, scale = plan.block_order, plan.elements, plan.scale
        xs, weights = cuda.local.array(batch, x_word), cuda.local.array(batch, incoming_word)
        values = cuda.local.array(width, real)
        hop, whole = index(cuda.blockDim.x * width), index(elements & -width)
        first = index(locate(index(cuda.blockIdx.x), block_order)[0] + cuda.threadIdx.x * width)

        walk = first, hop, whole
        load_packets((xs, weights, x, x_axes, incoming, incoming_axes, walk))
        store_packets((xs, weights, values, out, scale, walk))

        last = index(whole + cuda.threadIdx.x)
        if cuda.blockIdx.x == 0 and last < elements:  # too few are left to fill a packet
            load_x(x + locate(last, x_axes)[0], xs, 0)
            load_incoming(incoming + locate(last, incoming_axes)[0], weights, 0)
            compute(0, values, xs, weights, 0, scale)
            write_one(out + last * size, values, 0)

    return gelu_sum_backward


def _reader(
    dtype: str, way: str, variant: Variant, arithmetic: intrinsics.CudaArithmetic
) -> tuple[Function, Function]:
    """read((base, axes, first, words, at)) loads a packet; element(words, at, j) decodes it."""
    load_width = min(variant.width, PACKET // ITEMSIZE[dtype]) if way == "wide" else 1
    loads = 1 if way == "repeat" else variant.width // load_width
    load, unpack = (
        intrinsics.loader(dtype, load_width),
        blocks.unpacker(dtype, load_width, arithmetic),
    )
    registers, locate = blocks.register_count(dtype, load_width), intrinsics.locate

    @arithmetic.jit
    def load_part(k: Any, base: Any, axes: Any, first: Any, words: Any, at: Any) -> None:
        load(base + locate(first + k * load_width, axes)[0], words, at + k * registers)

    read = intrinsics.unrolled(loads, load_part)
    if way == "repeat":
        return read, arithmetic.jit(lambda words, at, j: unpack(words, at, 0))
    return read, unpack
