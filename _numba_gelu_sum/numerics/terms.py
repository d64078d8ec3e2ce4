"""The terms that a job sums or stores, built from whichever operands it has.

Sums, means and their gradients, with z = x + bias:

    IDENTITY          x
    GELU              weight * gelu(z)
    WEIGHT            weight
    X_GRAD            grad_output * alpha * weight / weight_sum * gelu'(z)
    WEIGHT_GRAD       grad_output * alpha / weight_sum * (gelu(z) - mean)

Where the weight is 0, GELU and X_GRAD are left out, whatever the other operands hold. WEIGHT_GRAD
takes an inf or NaN under a zero weight as 0, and is left out for a mean that has no weight at all.

`gelu_rescale` and GRN, with g = gelu(x):

    SQUARE            g * g
    RESCALED          g * scale + shift
    SCALE_GRAD        grad_output * g
    SHIFT_GRAD        grad_output
    X_GRAD_VIA_MEAN   gelu'(x) * (grad_output * scale + shift * alpha)
    X_GRAD_VIA_NORM   gelu'(x) * (grad_output * scale + shift / norm * g)

In X_GRAD_VIA_NORM, `shift / norm * g` is 0 if the norm or the shift is, whatever the others hold. A
zero shift is all that tells a compiled backward pass that the statistic went unused. A job with no
norm has a shift that is already divided, which spares a fifth of the instructions.

GRN's small arrays, where `scale` is its weight, `norm` the mean norm and `alpha` its eps:

    ROOT                  sqrt(x)
    SCALED                x * scale
    RESPONSE              1 + scale * sqrt(x) / (norm + alpha)
    RESPONSE_WEIGHT_GRAD  grad_output * sqrt(x) / (norm + alpha)
    RESPONSE_X_GRAD       (grad_output * scale - shift) / (norm + alpha) / sqrt(x), or 0 if x is
"""

import functools
import math
from collections.abc import Mapping
from typing import Any

from ..core.jobs import Term
from ..core.layout import Role
from . import Function, Index, Real, gelu
from .arithmetic import Arithmetic

# For each role, a function (load, j) that reads an element. The kernel decides what those two mean.
Elements = Mapping[Role, Function]
# 1 / weight_sum comes first, because weight / weight_sum is modest however large or small both are.
_FACTORS = {
    Term.IDENTITY: (),
    Term.WEIGHT: (),
    Term.GELU: (Role.WEIGHT,),
    Term.X_GRAD: (Role.WEIGHT_SUM, Role.WEIGHT, Role.ALPHA, Role.GRAD_OUTPUT),
    Term.WEIGHT_GRAD: (Role.WEIGHT_SUM, Role.ALPHA, Role.GRAD_OUTPUT),
}


def adder(
    term: Term, approximate: str, elements: Elements, arithmetic: Arithmetic, zeros: bool = True
) -> Function:
    """add(running, load, j) returns the running sum plus the term.

    `zeros` says whether it can meet a zero weight. Pass False if the kernel skips them all itself.
    """
    if term not in _FACTORS:
        return _rescale_adder(term, approximate, elements, arithmetic)
    jit, multiply_add, select = arithmetic.jit, arithmetic.multiply_add(), arithmetic.select()
    value = _value(term, approximate, elements, arithmetic)
    factor = _factor(term, elements, arithmetic)
    if factor is None:
        return jit(lambda running, load, j: running + value(load, j))

    @jit
    def add(running: Real, load: Any, j: Index) -> Real:
        return multiply_add(factor(load, j), value(load, j), running)

    zero = arithmetic.real(0)
    weight, weight_sum = elements.get(Role.WEIGHT), elements.get(Role.WEIGHT_SUM)
    if term == Term.WEIGHT_GRAD and weight_sum:
        mean = elements[Role.MEAN]
        included = jit(lambda load, j: (weight_sum(load, j) != zero) | (mean(load, j) != zero))
    elif term != Term.WEIGHT_GRAD and weight and zeros:
        included = jit(lambda load, j: weight(load, j) != zero)
    else:
        return add
    return jit(lambda running, load, j: select(included(load, j), add(running, load, j), running))


def nothing(elements: Elements, arithmetic: Arithmetic) -> Real:
    """The zero to add a lone term to. Adding -0.0 is free, but a masked term must give +0.0."""
    return arithmetic.real(0.0 if Role.WEIGHT in elements else -0.0)


def _value(term: Term, approximate: str, elements: Elements, arithmetic: Arithmetic) -> Function:
    """The term without its `_FACTORS`."""
    jit, x = arithmetic.jit, elements[Role.X]
    if term in (Term.IDENTITY, Term.WEIGHT):
        return x if term == Term.IDENTITY else elements[Role.WEIGHT]
    apply = (gelu.derivative if term == Term.X_GRAD else gelu.value)(approximate, arithmetic)
    if bias := elements.get(Role.BIAS):
        value = jit(lambda load, j: apply(x(load, j) + bias(load, j)))
    else:
        value = jit(lambda load, j: apply(x(load, j)))
    if term != Term.WEIGHT_GRAD:
        return value
    weight, select = elements[Role.WEIGHT], arithmetic.select()
    zero, infinity = arithmetic.real(0), arithmetic.real("inf")

    @jit
    def usable(load: Any, j: Index) -> Real:
        activation = value(load, j)
        return select((activation < infinity) | (weight(load, j) != zero), activation, zero)

    mean = elements.get(Role.MEAN)
    return jit(lambda load, j: usable(load, j) - mean(load, j)) if mean else usable


def _factor(term: Term, elements: Elements, arithmetic: Arithmetic) -> Function | None:
    """The product of those of the term's `_FACTORS` that the job has, if it has any."""

    def product(first: Function, second: Function) -> Function:
        return arithmetic.jit(lambda load, j: first(load, j) * second(load, j))

    factors = {role: elements[role] for role in _FACTORS[term] if role in elements}
    if weight_sum := factors.get(Role.WEIGHT_SUM):
        reciprocal = arithmetic.reciprocal()
        factors[Role.WEIGHT_SUM] = arithmetic.jit(lambda load, j: reciprocal(weight_sum(load, j)))
    return functools.reduce(product, factors.values()) if factors else None


def _rescale_adder(
    term: Term, approximate: str, elements: Elements, arithmetic: Arithmetic
) -> Function:
    """`adder` for the terms of `gelu_rescale` and GRN."""
    jit, multiply_add, select = arithmetic.jit, arithmetic.multiply_add(), arithmetic.select()
    value = gelu.value(approximate, arithmetic)
    derivative = gelu.derivative(approximate, arithmetic)
    zero, one = arithmetic.real(0), arithmetic.real(1)
    absent, reciprocal = jit(lambda load, j: -zero), arithmetic.reciprocal()
    roles = Role.X, Role.GRAD_OUTPUT, Role.SCALE, Role.SHIFT, Role.ALPHA, Role.NORM
    x, grad_output, scale, shift, alpha, norm = (elements.get(role, absent) for role in roles)

    def square(running: Real, load: Any, j: Index) -> Real:
        g = value(x(load, j))
        return multiply_add(g, g, running)

    def rescaled(running: Real, load: Any, j: Index) -> Real:
        return running + multiply_add(value(x(load, j)), scale(load, j), shift(load, j))

    def scale_grad(running: Real, load: Any, j: Index) -> Real:
        return multiply_add(grad_output(load, j), value(x(load, j)), running)

    def shift_grad(running: Real, load: Any, j: Index) -> Real:
        return running + grad_output(load, j)

    def x_grad_via_mean(running: Real, load: Any, j: Index) -> Real:
        grad_g = multiply_add(grad_output(load, j), scale(load, j), shift(load, j) * alpha(load, j))
        return multiply_add(derivative(x(load, j)), grad_g, running)

    def dividing(load: Any, j: Index) -> Real:
        used = (norm(load, j) != zero) & (shift(load, j) != zero)
        return select(used, shift(load, j) * reciprocal(norm(load, j)) * value(x(load, j)), zero)

    def already_divided(load: Any, j: Index) -> Real:
        return shift(load, j) * value(x(load, j))

    via_norm = jit(dividing if Role.NORM in elements else already_divided)

    def x_grad_via_norm(running: Real, load: Any, j: Index) -> Real:
        grad_g = multiply_add(grad_output(load, j), scale(load, j), via_norm(load, j))
        return multiply_add(derivative(x(load, j)), grad_g, running)

    def root(running: Real, load: Any, j: Index) -> Real:
        return running + math.sqrt(x(load, j))

    def response(running: Real, load: Any, j: Index) -> Real:
        ratio = math.sqrt(x(load, j)) / (norm(load, j) + alpha(load, j))
        return running + multiply_add(scale(load, j), ratio, one)

    def scaled(running: Real, load: Any, j: Index) -> Real:
        return multiply_add(x(load, j), scale(load, j), running)

    def response_weight_grad(running: Real, load: Any, j: Index) -> Real:
        ratio = math.sqrt(x(load, j)) / (norm(load, j) + alpha(load, j))
        return multiply_add(grad_output(load, j), ratio, running)

    def response_x_grad(running: Real, load: Any, j: Index) -> Real:
        centred = multiply_add(grad_output(load, j), scale(load, j), -shift(load, j))
        grad_norm = centred / (norm(load, j) + alpha(load, j))
        return running + select(x(load, j) != zero, grad_norm / math.sqrt(x(load, j)), zero)

    adders = {
        Term.ROOT: root,
        Term.SCALED: scaled,
        Term.RESPONSE: response,
        Term.RESPONSE_WEIGHT_GRAD: response_weight_grad,
        Term.RESPONSE_X_GRAD: response_x_grad,
        Term.SQUARE: square,
        Term.RESCALED: rescaled,
        Term.SCALE_GRAD: scale_grad,
        Term.SHIFT_GRAD: shift_grad,
        Term.X_GRAD_VIA_MEAN: x_grad_via_mean,
        Term.X_GRAD_VIA_NORM: x_grad_via_norm,
    }
    return jit(adders[term])
