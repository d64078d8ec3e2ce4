"""A job's term, from whichever operands it has:

    incoming * scale * weight / total * (function(x + bias) - centre)

A zero weight leaves the term out, whatever the others hold. An *element* here is a compiled
function (place, j) -> real, where the kernel decides what `place` and j mean.
"""

import functools
from collections.abc import Mapping
from typing import Any

from ..core.jobs import Term
from . import gelu
from .arithmetic import Arithmetic, Function


@functools.cache
def _function(term: Term, arithmetic: Arithmetic) -> Function:
    if term.function == "identity":
        return arithmetic.jit(lambda x: x)
    return (gelu.slope if term.function == "slope" else gelu.value)(term.form, arithmetic)


def adder(
    term: Term, elements: Mapping[str, Function], arithmetic: Arithmetic, zeros: bool = True
) -> Function:
    """add(total, place, j) -> total + the term.

    `elements` has one for each role. Without `zeros`, the kernel itself skips every zero weight.
    """
    value = _value(_function(term, arithmetic), elements, arithmetic)
    factor = _factor(elements, arithmetic)
    if factor is None:
        return arithmetic.jit(lambda total, place, j: total + value(place, j))
    if not (zeros and "weight" in elements):
        return arithmetic.jit(lambda total, place, j: total + factor(place, j) * value(place, j))
    weight, zero = elements["weight"], arithmetic.real(0)

    def add(total: Any, place: Any, j: Any) -> Any:
        added = total + factor(place, j) * value(place, j)
        return added if weight(place, j) != zero else total

    return arithmetic.jit(add)


def _value(apply: Function, elements: Mapping[str, Function], arithmetic: Arithmetic) -> Function:
    jit, x = arithmetic.jit, elements["x"]
    if bias := elements.get("bias"):
        value = jit(lambda place, j: apply(x(place, j) + bias(place, j)))
    else:
        value = jit(lambda place, j: apply(x(place, j)))
    if centre := elements.get("centre"):
        return jit(lambda place, j: value(place, j) - centre(place, j))
    return value


def _factor(elements: Mapping[str, Function], arithmetic: Arithmetic) -> Function | None:
    def product(first: Function, second: Function) -> Function:
        return arithmetic.jit(lambda place, j: first(place, j) * second(place, j))

    factors = [elements[role] for role in ("weight", "scale", "incoming") if role in elements]
    if total := elements.get("total"):  # first, since weight / total is modest whatever they are
        reciprocal = arithmetic.reciprocal()
        factors.insert(0, arithmetic.jit(lambda place, j: reciprocal(total(place, j))))
    return functools.reduce(product, factors) if factors else None
