"""What happens to a tile's running sums, other than adding terms. They lie at an address."""

from typing import Any

import numpy as np

from ..numerics.arithmetic import Arithmetic
from ..numerics.lowering import Function
from . import vectors
from .intrinsics import as_written, not_inlined, pointer_to
from .jit import on_integers
from .launches import FOLD_LANES, Variant
from .vectors import add, add_neighbours, only, store

_WIDE_LANES = 32


def carrier(arithmetic: Arithmetic) -> Function:
    """carry_all(totals, recent, length) moves all that fits from each recent sum to its total."""
    carry, at = arithmetic.carry(), pointer_to(arithmetic.real)

    def carry_all(totals: Any, recent: Any, length: Any) -> None:
        not_inlined()
        for i in range(length):
            at(totals)[i], at(recent)[i] = carry(at(totals)[i], at(recent)[i])

    return on_integers(carry_all)


def row_adder(real: Any) -> Function:
    """add_rows(target, source, rows, width, fresh) adds dense rows to the sums, or `fresh` ones."""
    size, load = np.dtype(real).itemsize, vectors.loader(real, FOLD_LANES)

    def add_rows(target: Any, source: Any, rows: Any, width: Any, fresh: Any) -> None:
        as_written()
        row_bytes = width * size
        for column in range(0, row_bytes, FOLD_LANES * size):
            total = load(source + column)
            if not fresh:
                total = add(total, load(target + column))
            for row in range(1, rows):
                total = add(total, load(source + column + row * row_bytes))
            store(target + column, total)

    return on_integers(add_rows)


def fold(variant: Variant) -> Function:
    """Wraps each group round `width` lanes. It is compiled apart, as many plans have no fold."""
    real = getattr(np, variant.terms.dtype)
    size, load = np.dtype(real).itemsize, vectors.loader(real, FOLD_LANES)
    vector_bytes = FOLD_LANES * size
    wrap_narrow, wrap_wide = _wrapper(real, FOLD_LANES), _wrapper(real, _WIDE_LANES)

    def fold_groups(source: Any, target: Any, groups: Any, length: Any, width: Any) -> None:
        if length == 2:
            for result in range(target, target + groups * size, vector_bytes):
                store(result, add_neighbours(load(source), load(source + vector_bytes)))
                source += 2 * vector_bytes
        elif width >= _WIDE_LANES:
            wrap_wide(source, target, groups, length, width)
        else:
            wrap_narrow(source, target, groups, length, width)

    return fold_groups


def _wrapper(real: Any, lanes: int) -> Function:
    """A fold that takes `lanes` columns at a time. Their number changes no sum."""
    size, load = np.dtype(real).itemsize, vectors.loader(real, lanes)

    def wrap(source: Any, target: Any, groups: Any, length: Any, width: Any) -> None:
        as_written()
        end, row_bytes = target + groups * width * size, width * size
        last_row = (length - 1) // width * width  # it may be short
        # A vector may overrun into the next group's results, so the columns go from the right.
        for column in range((width - 1) // lanes * lanes, -1, -lanes):
            group, result = source + column * size, target + column * size
            while result < end:
                row = group + last_row * size
                total = only(load(row), 0, length - last_row - column)
                while row > group:
                    row -= row_bytes
                    total = add(total, load(row))
                store(result, total)
                group, result = group + length * size, result + row_bytes

    return on_integers(wrap)
