"""The terms that a job sums or stores, from whichever operands it has. With z = x + bias:

    GELU           weight * gelu(z)
    WEIGHT         weight
    SLOPE          incoming * scale * weight / total * gelu'(z)
    WEIGHT_SLOPE   incoming * scale / total * (gelu(z) - centre)

A zero weight leaves GELU and SLOPE out, whatever the others hold. The last takes an inf or NaN
under a zero weight as 0, and leaves out a mean that has no weight at all. The terms of
`gelu_rescale` are in `rescaled`.

An *element* is a compiled function (load, j) -> real. The kernel decides what `load` and j mean.
"""

import functools
from collections.abc import Mapping
from typing import Any

from ..core.jobs import Term
from ..core.operands import Role
from . import gelu, rescaled
from .arithmetic import Arithmetic
from .lowering import Function

Elements = Mapping[Role, Function]
_FACTORS = {  # the total goes first, since weight / total is modest whatever they are
    Term.IDENTITY: (),
    Term.WEIGHT: (),
    Term.GELU: (Role.WEIGHT,),
    Term.SLOPE: (Role.TOTAL, Role.WEIGHT, Role.SCALE, Role.INCOMING),
    Term.WEIGHT_SLOPE: (Role.TOTAL, Role.SCALE, Role.INCOMING),
}


def adder(
    term: Term, form: str, elements: Elements, arithmetic: Arithmetic, zeros: bool = True
) -> Function:
    """add(running, load, j) -> that sum plus the term.

    Without `zeros`, the kernel itself skips every zero weight.
    """
    if term not in _FACTORS:
        return rescaled.adder(term, form, elements, arithmetic)
    jit, multiply_add, select = arithmetic.jit, arithmetic.multiply_add(), arithmetic.select()
    value, factor = _value(term, form, elements, arithmetic), _factor(term, elements, arithmetic)
    if factor is None:
        return jit(lambda running, load, j: running + value(load, j))

    def add(running: Any, load: Any, j: Any) -> Any:
        return multiply_add(factor(load, j), value(load, j), running)

    zero, weight, total = arithmetic.real(0), elements.get(Role.WEIGHT), elements.get(Role.TOTAL)
    if term == Term.WEIGHT_SLOPE and total:
        centre = elements[Role.CENTRE]
        counts = jit(lambda load, j: (total(load, j) != zero) | (centre(load, j) != zero))
    elif term != Term.WEIGHT_SLOPE and weight and zeros:
        counts = jit(lambda load, j: weight(load, j) != zero)
    else:
        return jit(add)
    added = jit(add)
    return jit(lambda running, load, j: select(counts(load, j), added(running, load, j), running))


def nothing(elements: Elements, arithmetic: Arithmetic) -> Any:
    """What to add a lone term to. -0.0 takes no instruction, but a masked term must give 0.0."""
    return arithmetic.real(0.0 if Role.WEIGHT in elements else -0.0)


def _value(term: Term, form: str, elements: Elements, arithmetic: Arithmetic) -> Function:
    jit, x = arithmetic.jit, elements[Role.X]
    if term in (Term.IDENTITY, Term.WEIGHT):
        return x if term == Term.IDENTITY else elements[Role.WEIGHT]
    apply = (gelu.slope if term == Term.SLOPE else gelu.value)(form, arithmetic)
    if bias := elements.get(Role.BIAS):
        value = jit(lambda load, j: apply(x(load, j) + bias(load, j)))
    else:
        value = jit(lambda load, j: apply(x(load, j)))
    if term != Term.WEIGHT_SLOPE:
        return value
    weight, select = elements[Role.WEIGHT], arithmetic.select()
    zero, infinity = arithmetic.real(0), arithmetic.real("inf")

    @jit
    def usable(load: Any, j: Any) -> Any:
        found = value(load, j)
        return select((found < infinity) | (weight(load, j) != zero), found, zero)

    centre = elements.get(Role.CENTRE)
    return jit(lambda load, j: usable(load, j) - centre(load, j)) if centre else usable


def _factor(term: Term, elements: Elements, arithmetic: Arithmetic) -> Function | None:
    def product(first: Function, second: Function) -> Function:
        return arithmetic.jit(lambda load, j: first(load, j) * second(load, j))

    factors = {role: elements[role] for role in _FACTORS[term] if role in elements}
    if total := factors.get(Role.TOTAL):
        reciprocal = arithmetic.reciprocal()
        factors[Role.TOTAL] = arithmetic.jit(lambda load, j: reciprocal(total(load, j)))
    return functools.reduce(product, factors.values()) if factors else None
