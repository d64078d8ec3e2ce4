"""The terms of `gelu_rescale`. With g = gelu(x):

SQUARE        g * g
RESCALED      g * gain + shift
GAIN_SLOPE    incoming * g
SHIFT_SLOPE   incoming
MEAN_SLOPE    gelu'(x) * (incoming * gain + shift * scale)
NORM_SLOPE    gelu'(x) * (incoming * gain + shift / norm * g)
ROOT          sqrt(x)
RESPONSE      1 + gain * sqrt(x) / (norm + scale), where GRN's mean norm and eps are those two

In NORM_SLOPE, a norm or a shift of 0 passes nothing, whatever the others hold. A compiled backward
pass has only that shift to say that the statistic went unused.
"""

import math
from collections.abc import Mapping
from typing import Any

from ..core.jobs import Term
from ..core.operands import Role
from . import gelu
from .arithmetic import Arithmetic
from .lowering import Function


def adder(
    term: Term, form: str, elements: Mapping[Role, Function], arithmetic: Arithmetic
) -> Function:
    """As `terms.adder`."""
    jit, multiply_add, select = arithmetic.jit, arithmetic.multiply_add(), arithmetic.select()
    value, slope = gelu.value(form, arithmetic), gelu.slope(form, arithmetic)
    zero, one = arithmetic.real(0), arithmetic.real(1)
    absent, reciprocal = jit(lambda load, j: -zero), arithmetic.reciprocal()
    roles = Role.X, Role.INCOMING, Role.GAIN, Role.SHIFT, Role.SCALE, Role.NORM
    x, incoming, gain, shift, scale, norm = (elements.get(role, absent) for role in roles)

    def square(running: Any, load: Any, j: Any) -> Any:
        g = value(x(load, j))
        return multiply_add(g, g, running)

    def rescaled(running: Any, load: Any, j: Any) -> Any:
        return running + multiply_add(value(x(load, j)), gain(load, j), shift(load, j))

    def gain_slope(running: Any, load: Any, j: Any) -> Any:
        return multiply_add(incoming(load, j), value(x(load, j)), running)

    def shift_slope(running: Any, load: Any, j: Any) -> Any:
        return running + incoming(load, j)

    def mean_slope(running: Any, load: Any, j: Any) -> Any:
        outer = multiply_add(incoming(load, j), gain(load, j), shift(load, j) * scale(load, j))
        return multiply_add(slope(x(load, j)), outer, running)

    def norm_slope(running: Any, load: Any, j: Any) -> Any:
        share = shift(load, j) * reciprocal(norm(load, j)) * value(x(load, j))
        passes = (norm(load, j) != zero) & (shift(load, j) != zero)
        outer = multiply_add(incoming(load, j), gain(load, j), select(passes, share, zero))
        return multiply_add(slope(x(load, j)), outer, running)

    def root(running: Any, load: Any, j: Any) -> Any:
        return running + math.sqrt(x(load, j))

    def response(running: Any, load: Any, j: Any) -> Any:
        share = math.sqrt(x(load, j)) / (norm(load, j) + scale(load, j))
        return running + multiply_add(gain(load, j), share, one)

    adders = {
        Term.ROOT: root,
        Term.RESPONSE: response,
        Term.SQUARE: square,
        Term.RESCALED: rescaled,
        Term.GAIN_SLOPE: gain_slope,
        Term.SHIFT_SLOPE: shift_slope,
        Term.MEAN_SLOPE: mean_slope,
        Term.NORM_SLOPE: norm_slope,
    }
    return jit(adders[term])
