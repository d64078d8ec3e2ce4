"""GELU and its derivative, written once for both devices.

The erf form and the tanh form are both x * S(x) with S(x) + S(-x) = 1. With t = |x|:

    gelu(x)  = max(x, 0) - t * tail(t)               where tail(t)  = S(-t)
    gelu'(x) = lower(t) if x < 0 else 1 - lower(t)   where lower(t) = gelu'(-t)

Nothing cancels, so the negative tail keeps its digits. t is clamped at a point where the tail
has underflowed to exactly 0, which gives the limits at both infinities.
"""

import functools
import math

from ..core.layout import ITEMSIZE
from . import Function, Real
from .arithmetic import Arithmetic
from .coefficients import FITS, MILLS, MILLS_PIVOT

_PRECISION = {2: "half", 4: "single", 8: "double"}
_CLAMP = 40.0  # The tail of either form is 0 here, even in float64.
_LOG2_E = math.log2(math.e)
_LINEAR = 2 * math.sqrt(2 / math.pi)  # The tanh form's S is sigmoid(_LINEAR * x + _CUBIC * x**3).
_CUBIC = 0.044715 * _LINEAR


@functools.cache
def value(approximate: str, arithmetic: Arithmetic) -> Function:
    """A function that computes gelu(x), as accurately as `arithmetic.dtype` needs."""
    limit, tail_and_lower = _formula(approximate, arithmetic, fitted=True)
    at_most, at_least = arithmetic.at_most(), arithmetic.at_least()
    clamp, zero = arithmetic.real(limit), arithmetic.real(0)
    multiply_add = arithmetic.multiply_add()

    def gelu(x: Real) -> Real:
        t = at_most(abs(x), clamp)
        return multiply_add(-t, tail_and_lower(t)[0], at_least(x, zero))

    return arithmetic.jit(gelu)


@functools.cache
def derivative(approximate: str, arithmetic: Arithmetic) -> Function:
    """A function that computes gelu'(x)."""
    limit, tail_and_lower = _formula(approximate, arithmetic, fitted=approximate == "none")
    at_most = arithmetic.at_most()
    clamp, zero, one = (arithmetic.real(v) for v in (limit, 0, 1))

    def gelu_derivative(x: Real) -> Real:
        lower = tail_and_lower(at_most(abs(x), clamp))[1]
        return lower if x < zero else one - lower

    return arithmetic.jit(gelu_derivative)


def _formula(approximate: str, arithmetic: Arithmetic, fitted: bool) -> tuple[float, Function]:
    """The clamp, and a function from t to (tail, lower). The compiler drops an unused one."""
    fit = FITS.get((approximate, _PRECISION[ITEMSIZE[arithmetic.dtype]]))
    if fitted and fit:
        clamp, p, q = fit
        return clamp, _fitted(arithmetic, p, q or (1,))
    return _CLAMP, (_logistic if approximate == "tanh" else _normal)(arithmetic)


def _fitted(arithmetic: Arithmetic, p: tuple[float, ...], q: tuple[float, ...]) -> Function:
    """tail = 2**P(t) and lower = tail * Q(t): one special function, where erf needs far more."""
    exp2, exponent, ratio = arithmetic.exp2(), arithmetic.polynomial(p), arithmetic.polynomial(q)

    def fitted(t: Real) -> tuple[Real, Real]:
        tail = exp2(exponent(t))
        return tail, tail * ratio(t)

    return arithmetic.jit(fitted)


def _logistic(arithmetic: Arithmetic) -> Function:
    """The tanh form, exactly: tail = e / (1 + e) with e = exp(-_LINEAR * t - _CUBIC * t**3)."""
    exp2, reciprocal = arithmetic.exp2(), arithmetic.reciprocal()
    exponent = arithmetic.polynomial((-_LINEAR * _LOG2_E, -_CUBIC * _LOG2_E))
    steepness = arithmetic.polynomial((_LINEAR, 3 * _CUBIC))
    one = arithmetic.real(1)

    def logistic(t: Real) -> tuple[Real, Real]:
        e = exp2(t * exponent(t * t))
        rest = reciprocal(one + e)
        tail = e * rest
        return tail, tail * (one - t * rest * steepness(t * t))

    return arithmetic.jit(logistic)


def _normal(arithmetic: Arithmetic) -> Function:
    """The erf form in float64: the bell curve times a polynomial for Mills' ratio."""
    exp2, mills = arithmetic.exp2(), arithmetic.polynomial(MILLS)
    density = 1 / math.sqrt(2 * math.pi)

    def normal(t: Real) -> tuple[Real, Real]:
        bell = exp2(-0.5 * _LOG2_E * t * t)
        inverse = 1 / (t + MILLS_PIVOT)
        fraction = t * inverse
        ratio = MILLS_PIVOT * inverse * (0.5 + fraction * mills(2 * fraction - 1))
        return bell * ratio, bell * (ratio - density * t)

    return arithmetic.jit(normal)
