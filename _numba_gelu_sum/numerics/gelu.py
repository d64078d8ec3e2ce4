"""GELU and its slope, once for both devices.

Both forms are x * S(x) with S(x) + S(-x) = 1. With t = |x|:

    gelu(x)  = max(x, 0) - t * tail(t)          where tail(t)  = S(-t)
    gelu'(x) = lower(t) or 1 - lower(t)         where lower(t) = gelu'(-t)

Nothing cancels, so the negative tail keeps its digits. t is clamped at a point where the tail
has underflowed to exactly 0, which gives the limits at both infinities.
"""

import functools
import math
from typing import Any

from ..core.operands import ITEMSIZE
from .arithmetic import Arithmetic
from .coefficients import FITS, MILLS, MILLS_PIVOT
from .lowering import Function

_PRECISION = {2: "half", 4: "single", 8: "double"}
_FAR = 40.0  # both tails are 0 here, even in float64
_LOG2_E = math.log2(math.e)
_LINEAR = 2 * math.sqrt(2 / math.pi)  # the tanh form's S is sigmoid(_LINEAR * x + _CUBIC * x**3)
_CUBIC = 0.044715 * _LINEAR


@functools.cache
def value(form: str, arithmetic: Arithmetic) -> Function:
    """x -> gelu(x), as accurate as `arithmetic.dtype` needs."""
    far, tail_and_lower = _formula(form, arithmetic, fitted=True)
    at_most, at_least = arithmetic.at_most(), arithmetic.at_least()
    clamp, zero, multiply_add = arithmetic.real(far), arithmetic.real(0), arithmetic.multiply_add()

    def gelu(x: Any) -> Any:
        t = at_most(abs(x), clamp)
        return multiply_add(-t, tail_and_lower(t)[0], at_least(x, zero))

    return arithmetic.jit(gelu)


@functools.cache
def slope(form: str, arithmetic: Arithmetic) -> Function:
    """x -> gelu'(x)."""
    far, tail_and_lower = _formula(form, arithmetic, fitted=form == "none")
    at_most = arithmetic.at_most()
    clamp, zero, one = (arithmetic.real(v) for v in (far, 0, 1))

    def gelu_slope(x: Any) -> Any:
        lower = tail_and_lower(at_most(abs(x), clamp))[1]
        return lower if x < zero else one - lower

    return arithmetic.jit(gelu_slope)


def _formula(form: str, arithmetic: Arithmetic, fitted: bool) -> tuple[float, Function]:
    """The clamp, and t -> (tail, lower). The compiler drops whichever is not used."""
    fit = FITS.get((form, _PRECISION[ITEMSIZE[arithmetic.dtype]]))
    if fitted and fit:
        clamp, p, q = fit
        return clamp, _fitted(arithmetic, p, q or (1,))
    return _FAR, (_logistic if form == "tanh" else _normal)(arithmetic)


def _fitted(arithmetic: Arithmetic, p: tuple[float, ...], q: tuple[float, ...]) -> Function:
    """tail = 2**P(t) and lower = tail * Q(t): one special function, where erf needs far more."""
    exp2, exponent, ratio = arithmetic.exp2(), arithmetic.polynomial(p), arithmetic.polynomial(q)

    def fitted(t: Any) -> Any:
        tail = exp2(exponent(t))
        return tail, tail * ratio(t)

    return arithmetic.jit(fitted)


def _logistic(arithmetic: Arithmetic) -> Function:
    """The tanh form, exactly: tail = e / (1 + e) with e = exp(-2u)."""
    exp2, reciprocal = arithmetic.exp2(), arithmetic.reciprocal()
    exponent = arithmetic.polynomial((-_LINEAR * _LOG2_E, -_CUBIC * _LOG2_E))
    steepness = arithmetic.polynomial((_LINEAR, 3 * _CUBIC))
    one = arithmetic.real(1)

    def logistic(t: Any) -> Any:
        e = exp2(t * exponent(t * t))
        rest = reciprocal(one + e)
        tail = e * rest
        return tail, tail * (one - t * rest * steepness(t * t))

    return arithmetic.jit(logistic)


def _normal(arithmetic: Arithmetic) -> Function:
    """The erf form in float64: the bell curve times a polynomial for Mills' ratio."""
    exp2, mills = arithmetic.exp2(), arithmetic.polynomial(MILLS)
    density = 1 / math.sqrt(2 * math.pi)

    def normal(t: Any) -> Any:
        bell = exp2(-0.5 * _LOG2_E * t * t)
        inverse = 1 / (t + MILLS_PIVOT)
        share = t * inverse
        ratio = MILLS_PIVOT * inverse * (0.5 + share * mills(2 * share - 1))
        return bell * ratio, bell * (ratio - density * t)

    return arithmetic.jit(normal)
