"""Brings a stretch of each operand into contiguous memory, and reads the term's elements there.

A *place* is an array that holds, for each operand of the job, the address of such a stretch: in
the operand itself if it lies that way already, and otherwise in a buffer on the stack.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from ..core.operands import ITEMSIZE
from ..numerics.arithmetic import WORD, Arithmetic, Function
from .intrinsics import pointer_to
from .plan import LANES, Variant

INNER, ROWS, OUTER, KEPT = range(4)  # rows of a reduction's table
BUFFER_BYTES = 8 * LANES  # for each operand


def elements(variant: Variant, arithmetic: Arithmetic) -> dict[str, Function]:
    """For each role but out, element(place, i) -> real."""
    operands = enumerate(variant.operands)
    return {role: _element(k, dtype, arithmetic) for k, (role, dtype) in operands if role != "out"}


@functools.cache
def _element(k: int, dtype: str, arithmetic: Arithmetic) -> Function:
    at, decode = pointer_to(WORD[dtype]), arithmetic.decoder(dtype)
    return arithmetic.jit(lambda place, i: decode(at(place[k])[i]))


def for_each(
    variant: Variant,
    roles: Callable[[str], bool],
    make: Callable[..., Function],
    arithmetic: Arithmetic,
) -> Function:
    """fetch(place, arguments) calls what make(k, dtype, arithmetic) gives, for each such role."""

    def both(first: Function, second: Function) -> Function:
        def fetch(place: Any, arguments: Any) -> None:
            first(place, arguments)
            second(place, arguments)

        return arithmetic.jit(fetch)

    operands = enumerate(variant.operands)
    fetches = [make(k, dtype, arithmetic) for k, (role, dtype) in operands if roles(role)]
    return functools.reduce(both, fetches or [arithmetic.jit(lambda place, arguments: None)])


def any_weight(known: Mapping[str, Function], arithmetic: Arithmetic) -> Function:
    """wanted(place, length): whether any weight of the stretch is not zero."""
    if "weight" not in known:
        return arithmetic.jit(lambda place, length: True)
    weight = known["weight"]

    def wanted(place: Any, length: Any) -> Any:
        if weight(place, 0) != 0:
            return True
        found = False
        for i in range(length):  # with no early exit, so that it is vectorised
            found |= weight(place, i) != 0
        return found

    return arithmetic.jit(wanted)


@functools.cache
def tile_fetcher(k: int, dtype: str, arithmetic: Arithmetic) -> Function:
    """Fetches operand k's (outer, rows, inner) elements that start at starts[k]."""
    copy, size = _copier(dtype, arithmetic), ITEMSIZE[dtype]

    def fetch(place: Any, arguments: Any) -> None:
        starts, table, (outer, rows, inner), buffers, buffered = arguments
        # An operand that is constant from step to step is in its buffer already.
        if buffered[2 * k] == starts[k] and buffered[2 * k + 1] == rows:
            return
        step, row_step, outer_step = table[INNER, 1 + k], table[ROWS, 1 + k], table[OUTER, 1 + k]
        length, runs, sheets = inner, rows, outer
        for _ in range(2):  # make the runs as long as the strides allow
            if length == 1 or runs == 1 or row_step == length * step:
                step = row_step if length == 1 else step
                length, runs, row_step, sheets = length * runs, sheets, outer_step, 1
        if step == size and runs * sheets == 1:
            place[k], buffered[2 * k] = starts[k], 0
            return
        place[k] = target = buffers + k * BUFFER_BYTES
        buffered[2 * k], buffered[2 * k + 1] = starts[k], rows
        for sheet in range(sheets):
            for run in range(runs):
                copy(target, starts[k] + sheet * outer_step + run * row_step, step, length)
                target += length * size

    return arithmetic.jit(fetch)


@functools.cache
def stretch_fetcher(k: int, dtype: str, arithmetic: Arithmetic) -> Function:
    """Fetches `length` elements of operand k from the `first`, along axes of its own."""
    copy, size = _copier(dtype, arithmetic), ITEMSIZE[dtype]

    @arithmetic.jit
    def locate(plane: Any, table: Any, first: Any, end: Any) -> Any:
        offset = 0
        for a in range(first, end):
            offset += plane % table[a, 0] * table[a, 1]
            plane //= table[a, 0]
        return offset

    def fetch(place: Any, arguments: Any) -> None:
        call, plan, first, length, buffers = arguments
        table, own = plan.table, k * plan.rank
        columns, step = table[own, 0], table[own, 1]
        rows, row_stride = table[own + 1, 0], table[own + 1, 1]
        column, row, plane = first % columns, first // columns % rows, first // (columns * rows)
        corner = call[k] + locate(plane, table, own + 2, own + plan.rank)
        if step == size and column + length <= columns:
            place[k] = corner + row * row_stride + column * step
            return
        place[k], filled = buffers + k * BUFFER_BYTES, 0
        while filled < length:
            run = min(columns - column, length - filled)
            copy(place[k] + filled * size, corner + row * row_stride + column * step, step, run)
            filled, column, row = filled + run, 0, row + 1
            if row == rows:
                row, plane = 0, plane + 1
                corner = call[k] + locate(plane, table, own + 2, own + plan.rank)

    return arithmetic.jit(fetch)


@functools.cache
def _copier(dtype: str, arithmetic: Arithmetic) -> Function:
    at, size = pointer_to(WORD[dtype]), ITEMSIZE[dtype]

    def copy(target: Any, source: Any, step: Any, length: Any) -> None:
        buffer, words = at(target), at(source)
        if step == size:
            for i in range(length):
                buffer[i] = words[i]
        elif step == 0:
            word = words[0]
            for i in range(length):
                buffer[i] = word
        else:
            for i in range(length):
                buffer[i] = at(source + i * step)[0]

    return arithmetic.jit(copy)
