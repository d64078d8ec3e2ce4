"""The inner loops, one for each term. Each is a C function loop(target, stretches, length).

`stretches` holds, for each operand, the address of `length` contiguous elements. A loop works in
whole blocks, and its last overlaps the one before. So below `BLOCK` elements it runs past
their end, and must be given buffers.

It also says where x's next stretch lies, which a loop prefetches as it goes. A block has so
many instructions that the processor would otherwise wait for memory and compute in turns.
"""

import functools
from typing import Any

import numpy as np

from ..core.jobs import OUT, Term, X
from ..core.operands import ITEMSIZE, Role
from ..numerics import terms
from ..numerics.arithmetic import WORD, Arithmetic
from ..numerics.lowering import Function
from . import processor, vectors
from .arithmetic import CpuArithmetic
from .intrinsics import doubles_at, pointer_to, prefetcher, words_at
from .launches import AHEAD, BLOCK, SCALE, Variant
from .vectors import only, store

_INTO_BUFFERS = None, Term.IDENTITY, Term.GELU  # the stored terms of loops that write no new array
# Loops share their helpers, each of which takes a tenth of a second to compile.
_arithmetic = functools.cache(CpuArithmetic)


def add(variant: Variant) -> Function:
    """Adds each term to its running sum in `target`."""
    real = _arithmetic(variant.terms.dtype).real
    size, lanes = np.dtype(real).itemsize, _block_lanes(real)
    term, wide = _term(variant), _wide_lanes(real)
    block, load = vectors.computer(term, real, real, lanes), vectors.loader(real, lanes)
    wide_block, load_wide = vectors.computer(term, real, real, wide), vectors.loader(real, wide)
    ahead, wide_ahead = _prefetcher(variant, lanes), _prefetcher(variant, wide)

    def loop(target: Any, stretches: Any, length: Any) -> None:
        done, last = 0, max(0, length - lanes)
        while wide > lanes and done + wide <= length:
            wide_ahead(target, stretches, length, done)
            many, sums = wide_block(stretches, done), target + done * size
            store(sums, vectors.add(load_wide(sums), many))
            done += wide
        while done < length:
            first = min(done, last)
            ahead(target, stretches, length, first)
            new, sums = block(stretches, first), target + first * size
            if done + lanes > length:
                store(sums, vectors.add(load(sums), only(new, done - first, length - first)))
                break
            store(sums, vectors.add(load(sums), new))
            done += lanes

    return loop


def write(variant: Variant) -> Function:
    """Writes each term to `target`, in the result's dtype."""
    arithmetic, dtype = _arithmetic(variant.terms.dtype), variant.operands[OUT][1]
    term, encode = _term(variant), arithmetic.encoder(dtype)
    size, lanes = ITEMSIZE[dtype], _block_lanes(arithmetic.real)
    word = arithmetic.jit(lambda stretches, i: encode(term(stretches, i)))
    block = vectors.computer(word, arithmetic.real, WORD[dtype], lanes)
    wide = _wide_lanes(arithmetic.real)
    wide_block = vectors.computer(word, arithmetic.real, WORD[dtype], wide)
    ahead, wide_ahead = _prefetcher(variant, lanes), _prefetcher(variant, wide)

    def loop(target: Any, stretches: Any, length: Any) -> None:
        last, in_wide_blocks = max(0, length - lanes), length // wide * wide if wide > lanes else 0
        for done in range(0, in_wide_blocks, wide):
            wide_ahead(target, stretches, length, done)
            store(target + done * size, wide_block(stretches, done))
        for done in range(in_wide_blocks, length, lanes):
            first = min(done, last)
            ahead(target, stretches, length, first)
            store(target + first * size, block(stretches, first))

    return loop


def _block_lanes(real: Any) -> int:
    return BLOCK if real is np.float32 else BLOCK // 2


def _wide_lanes(real: Any) -> int:
    """Eight registers keep a processor busy. Where a block fills only four, two go together."""
    return 8 * processor.register_bytes() // np.dtype(real).itemsize


def _prefetcher(variant: Variant, lanes: int) -> Function:
    """Prefetches a block of the next stretch, of x and of any result as large."""
    summed, stored = variant.terms.summed, variant.terms.stored
    (_, x), (_, out) = variant.operands[X], variant.operands[OUT]
    x_size = 0 if Term.IDENTITY in (summed, stored) else ITEMSIZE[x]
    out_size = 0 if stored in _INTO_BUFFERS else ITEMSIZE[out]
    prefetch_x, prefetch_out = prefetcher(lanes * x_size), prefetcher(lanes * out_size)

    def ahead(target: Any, stretches: Any, length: Any, first: Any) -> None:
        prefetch_x(words_at(stretches)[AHEAD] + first * x_size)
        prefetch_out(target + (length + first) * out_size)

    return _arithmetic(variant.terms.dtype).jit(ahead)


def _term(variant: Variant) -> Function:
    """term(stretches, i) -> real."""
    (summed, stored, form, *_), arithmetic = variant.terms, _arithmetic(variant.terms.dtype)
    real, operands = arithmetic.real, enumerate(variant.operands)
    elements = {role: _element(k, dtype, arithmetic) for k, (role, dtype) in operands if k != OUT}
    if stored not in _INTO_BUFFERS and Role.SCALE not in elements:
        elements[Role.SCALE] = arithmetic.jit(lambda at, i: real(doubles_at(at)[SCALE]))
    add_term = terms.adder(summed or stored or Term.IDENTITY, form, elements, arithmetic)
    nothing = terms.nothing(elements, arithmetic)
    return arithmetic.jit(lambda stretches, i: add_term(nothing, stretches, i))


@functools.cache
def _element(k: int, dtype: str, arithmetic: Arithmetic) -> Function:
    at, decode = pointer_to(WORD[dtype]), arithmetic.decoder(dtype)
    return arithmetic.jit(lambda stretches, i: decode(at(words_at(stretches)[k])[i]))
