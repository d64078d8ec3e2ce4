"""The loops, and the code that carries and folds running sums.

A loop is a C function loop(target, stretches, length). `stretches` is the address of some words:

    k       the address of `length` contiguous elements of operand k
    AHEAD   the address of x's next stretch
    ALPHA   the job's alpha, as a float64

A loop computes a *block* of terms at a time, and its last block overlaps the one before. So with
fewer than `BLOCK` elements it runs past their end, and must be given buffers. It prefetches the
next stretch as it goes, because a block has so many instructions that the processor would otherwise
wait for memory and compute in turns.
"""

import functools
from typing import Any

import numpy as np

from ..core.jobs import OUT, Term, X
from ..core.layout import ITEMSIZE, Role
from ..numerics import Address, Function, terms
from ..numerics.arithmetic import WORD, Arithmetic
from . import numba_internals, simd
from .launches import AHEAD, ALPHA, BLOCK, FOLD_LANES, Variant
from .numba_internals import on_integers
from .simd import add_vectors, keep_lanes, store_vector, words_at

# A loop whose stored term is one of these applies no alpha, and has no large result to prefetch.
_INTO_BUFFERS = None, Term.IDENTITY, Term.GELU
_WIDE_FOLD_LANES = 32
# Loops share their helpers, each of which takes a tenth of a second to compile.
_arithmetic = functools.cache(simd.CpuArithmetic)


# ---- Terms ----


def summing_loop(variant: Variant) -> Function:
    """A loop that adds each term to its running sum in `target`."""
    real = _arithmetic(variant.terms.dtype).real
    size, lanes = np.dtype(real).itemsize, _block_lanes(real)
    term, wide = _term(variant), _wide_lanes(real)
    block, load = simd.vectorised(term, real, real, lanes), simd.loader(real, lanes)
    wide_block, load_wide = simd.vectorised(term, real, real, wide), simd.loader(real, wide)
    prefetch, prefetch_wide = _prefetcher(variant, lanes), _prefetcher(variant, wide)

    def loop(target: Address, stretches: Address, length: int) -> None:
        done, last = 0, max(0, length - lanes)
        while wide > lanes and done + wide <= length:
            prefetch_wide(target, stretches, length, done)
            new, sums = wide_block(stretches, done), target + done * size
            store_vector(sums, add_vectors(load_wide(sums), new))
            done += wide
        while done < length:
            first = min(done, last)
            prefetch(target, stretches, length, first)
            new, sums = block(stretches, first), target + first * size
            if done + lanes > length:  # Leave out the lanes that are done, or are past the end.
                added = add_vectors(load(sums), keep_lanes(new, done - first, length - first))
                store_vector(sums, added)
                break
            store_vector(sums, add_vectors(load(sums), new))
            done += lanes

    return loop


def storing_loop(variant: Variant) -> Function:
    """A loop that writes each term to `target`, in the result's dtype."""
    arithmetic, dtype = _arithmetic(variant.terms.dtype), variant.operands[OUT][1]
    term, encode = _term(variant), arithmetic.encoder(dtype)
    size, lanes = ITEMSIZE[dtype], _block_lanes(arithmetic.real)
    word = arithmetic.jit(lambda stretches, i: encode(term(stretches, i)))
    block = simd.vectorised(word, arithmetic.real, WORD[dtype], lanes)
    wide = _wide_lanes(arithmetic.real)
    wide_block = simd.vectorised(word, arithmetic.real, WORD[dtype], wide)
    prefetch, prefetch_wide = _prefetcher(variant, lanes), _prefetcher(variant, wide)

    def loop(target: Address, stretches: Address, length: int) -> None:
        last, in_wide_blocks = max(0, length - lanes), length // wide * wide if wide > lanes else 0
        for done in range(0, in_wide_blocks, wide):
            prefetch_wide(target, stretches, length, done)
            store_vector(target + done * size, wide_block(stretches, done))
        for done in range(in_wide_blocks, length, lanes):
            first = min(done, last)
            prefetch(target, stretches, length, first)
            store_vector(target + first * size, block(stretches, first))

    return loop


def _block_lanes(real: Any) -> int:
    return BLOCK if real is np.float32 else BLOCK // 2


def _wide_lanes(real: Any) -> int:
    """The lanes of eight registers, which keep a processor busy. With AVX-512 that is 2 blocks."""
    return 8 * numba_internals.register_bytes() // np.dtype(real).itemsize


def _prefetcher(variant: Variant, lanes: int) -> Function:
    """A function that prefetches one block of the next stretch of x, and of a result as large."""
    summed, stored = variant.terms.summed, variant.terms.stored
    (_, x), (_, out) = variant.operands[X], variant.operands[OUT]
    x_size = 0 if Term.IDENTITY in (summed, stored) else ITEMSIZE[x]
    out_size = 0 if stored in _INTO_BUFFERS else ITEMSIZE[out]
    prefetch_x, prefetch_out = simd.prefetcher(lanes * x_size), simd.prefetcher(lanes * out_size)

    def prefetch(target: Address, stretches: Address, length: int, first: int) -> None:
        prefetch_x(words_at(stretches)[AHEAD] + first * x_size)
        prefetch_out(target + (length + first) * out_size)

    return _arithmetic(variant.terms.dtype).jit(prefetch)


def _term(variant: Variant) -> Function:
    """term(stretches, i) computes the variant's term from element i of each stretch."""
    (summed, stored, approximate, *_), arithmetic = variant.terms, _arithmetic(variant.terms.dtype)
    real, operands = arithmetic.real, enumerate(variant.operands)
    elements = {role: _element(k, dtype, arithmetic) for k, (role, dtype) in operands if k != OUT}
    if stored not in _INTO_BUFFERS and Role.ALPHA not in elements:
        elements[Role.ALPHA] = arithmetic.jit(lambda at, i: real(simd.doubles_at(at)[ALPHA]))
    add_term = terms.adder(summed or stored or Term.IDENTITY, approximate, elements, arithmetic)
    nothing = terms.nothing(elements, arithmetic)
    return arithmetic.jit(lambda stretches, i: add_term(nothing, stretches, i))


@functools.cache
def _element(k: int, dtype: str, arithmetic: Arithmetic) -> Function:
    at, decode = simd.pointer_to(WORD[dtype]), arithmetic.decoder(dtype)
    return arithmetic.jit(lambda stretches, i: decode(at(words_at(stretches)[k])[i]))


# ---- Carries and folds ----


def carrier(arithmetic: Arithmetic) -> Function:
    """carry_all(totals, recent, length) moves all that fits from each recent sum to its total."""
    carry, at = arithmetic.carry(), simd.pointer_to(arithmetic.real)

    def carry_all(totals: Address, recent: Address, length: int) -> None:
        simd.not_inlined()
        for i in range(length):
            at(totals)[i], at(recent)[i] = carry(at(totals)[i], at(recent)[i])

    return on_integers(carry_all)


def row_adder(real: Any) -> Function:
    """add_rows adds dense rows to the sums at `target`, which start from 0 if they are `fresh`."""
    size, load = np.dtype(real).itemsize, simd.loader(real, FOLD_LANES)

    def add_rows(target: Address, source: Address, rows: int, width: int, fresh: bool) -> None:
        simd.as_written()
        row_bytes = width * size
        for column in range(0, row_bytes, FOLD_LANES * size):
            total = load(source + column)
            if not fresh:
                total = add_vectors(total, load(target + column))
            for row in range(1, rows):
                total = add_vectors(total, load(source + column + row * row_bytes))
            store_vector(target + column, total)

    return on_integers(add_rows)


def fold_loop(variant: Variant) -> Function:
    """Does one of `launches.folds`. It is compiled apart from the kernels: many plans need none."""
    real = getattr(np, variant.terms.dtype)
    size, load = np.dtype(real).itemsize, simd.loader(real, FOLD_LANES)
    vector_bytes = FOLD_LANES * size
    fold_narrow, fold_wide = _row_folder(real, FOLD_LANES), _row_folder(real, _WIDE_FOLD_LANES)

    def fold_groups(source: Address, target: Address, groups: int, length: int, width: int) -> None:
        if length == 2:
            for result in range(target, target + groups * size, vector_bytes):
                store_vector(result, simd.add_neighbours(load(source), load(source + vector_bytes)))
                source += 2 * vector_bytes
        elif width >= _WIDE_FOLD_LANES:
            fold_wide(source, target, groups, length, width)
        else:
            fold_narrow(source, target, groups, length, width)

    return fold_groups


def _row_folder(real: Any, lanes: int) -> Function:
    """A fold that reads a group as rows of `width`. `lanes` affects its speed but not its sums."""
    size, load = np.dtype(real).itemsize, simd.loader(real, lanes)

    def fold(source: Address, target: Address, groups: int, length: int, width: int) -> None:
        simd.as_written()
        end, row_bytes = target + groups * width * size, width * size
        last_row = (length - 1) // width * width  # The last row may be short.
        # A vector may overrun into the next group's results, so go from right to left.
        for column in range((width - 1) // lanes * lanes, -1, -lanes):
            group, result = source + column * size, target + column * size
            while result < end:
                row = group + last_row * size
                total = keep_lanes(load(row), 0, length - last_row - column)
                while row > group:
                    row -= row_bytes
                    total = add_vectors(total, load(row))
                store_vector(result, total)
                group, result = group + length * size, result + row_bytes

    return on_integers(fold)
