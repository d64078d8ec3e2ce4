"""Fit the polynomials of `_numba_gelu_sum/numerics/gelu.py`.

    python tools/fit_gelu.py > _numba_gelu_sum/numerics/coefficients.py

The worst error of each fit goes to standard error.
"""

import sys
from collections.abc import Callable

import mpmath
import numpy as np
from numpy.polynomial import polynomial
from numpy.typing import NDArray

Array = NDArray[np.float64]
mpmath.mp.dps = 50

# (form, precision): degree of P, degree of Q, end of the fitted range.
# The tanh form's slope has a cheap exact formula, so it needs no Q.
FITS = {
    ("none", "single"): (11, 8, 12.2),
    ("none", "half"): (5, 5, 5.0),
    ("tanh", "half"): (5, 0, 4.8),
}
# The absolute error of the tail that weighs as much as this relative error.
BALANCE = {"single": (1.5e-7, 6e-5), "half": (2e-6, 0.3)}
UNDERFLOW = -128  # exp2 of anything lower is exactly 0 on both devices
MILLS_PIVOT, MILLS_DEGREE = 4, 22


def tail(form: str, t: mpmath.mpf) -> mpmath.mpf:
    """-gelu(-t) / t."""
    if form == "none":
        return mpmath.ncdf(-t)
    u = mpmath.sqrt(2 / mpmath.pi) * (t + mpmath.mpf("0.044715") * t**3)
    return 1 / (1 + mpmath.exp(2 * u))


def sample(function: Callable[[mpmath.mpf], mpmath.mpf], points: Array) -> Array:
    return np.array([float(function(mpmath.mpf(t))) for t in points])


def minimax(t: Array, target: Array, weight: Array, degree: int, at_zero: float) -> Array:
    """Lawson's iteration: reweighted least squares converges to the least worst error."""
    powers = np.arange(1, degree + 1)
    basis = (t[:, None] / t[-1]) ** powers * weight[:, None]
    wanted = (target - at_zero) * weight
    emphasis = np.ones_like(t)
    for _ in range(500):
        root = np.sqrt(emphasis)
        solution = np.linalg.lstsq(basis * root[:, None], wanted * root, rcond=None)[0]
        emphasis *= np.abs(basis @ solution - wanted)
        emphasis = emphasis / emphasis.max() + 1e-12
    return np.array([at_zero, *(solution / t[-1] ** powers)], np.float32).astype(np.float64)


def fit(form: str, precision: str) -> tuple[float, Array, Array]:
    p_degree, q_degree, end = FITS[form, precision]
    absolute, relative = BALANCE[precision]
    t = np.linspace(0, end, 2000)
    tails = sample(lambda v: tail(form, v), t)
    slopes = sample(lambda v: mpmath.diff(lambda w: w * tail(form, w), v), t)

    p = minimax(t, np.log2(tails), np.maximum(tails / absolute, 1 / relative), p_degree, -1)
    fitted = np.exp2(polynomial.polyval(t, p))
    weight = np.maximum(fitted / absolute, 1 / (30 * relative * (1 + t * t)))
    q = minimax(t, slopes / fitted, weight, q_degree, 1) if q_degree else np.empty(0)

    beyond = np.arange(0, 64, 0.25)
    exponents = polynomial.polyval(beyond, p)
    last = int(np.argmax(exponents < UNDERFLOW))
    if last == 0 or np.any(np.diff(exponents[: last + 1]) >= 0):
        raise ArithmeticError(f"P for {form}, {precision} does not fall steadily to underflow")
    errors = {"tail": fitted - tails, "tail, relative": fitted / tails - 1}
    if q_degree:
        errors["slope"] = fitted * polynomial.polyval(t, q) - slopes
    for name, error in errors.items():
        print(f"{form} {precision} {name}: {np.abs(error).max():.1e}", file=sys.stderr)
    return float(beyond[last]), p, q


def fit_mills() -> list[float]:
    def scaled_tail(z: mpmath.mpf) -> mpmath.mpf:
        t = MILLS_PIVOT * (1 + z) / (1 - z)
        share = t / (t + MILLS_PIVOT)
        return (mpmath.ncdf(-t) * mpmath.exp(t * t / 2) / (1 - share) - 0.5) / share

    end = mpmath.mpf(40 - MILLS_PIVOT) / (40 + MILLS_PIVOT)
    highest_first, error = mpmath.chebyfit(scaled_tail, [-1, end], MILLS_DEGREE + 1, error=True)
    print(f"mills: {float(error):.1e}", file=sys.stderr)
    return [float(c) for c in reversed(highest_first)]


def print_tuple(values: list[str], indent: int) -> None:
    for start in range(0, len(values), 3):
        print(" " * indent + ", ".join(values[start : start + 3]) + ",")


def main() -> None:
    print('"""Written by tools/fit_gelu.py. Polynomials list their lowest power first."""\n')
    print("# fmt: off\n# (form, precision): clamp, P, Q\nFITS = {")
    for form, precision in FITS:
        clamp, *polynomials = fit(form, precision)
        print(f'    ("{form}", "{precision}"): (\n        {clamp},')
        for coefficients in polynomials:
            print("        (")
            print_tuple([f"{c:.9g}" for c in coefficients], 12)
            print("        ),")
        print("    ),")
    print(f"}}\n\nMILLS_PIVOT = {MILLS_PIVOT:.1f}\nMILLS = (")
    print_tuple([repr(c) for c in fit_mills()], 4)
    print(")")


if __name__ == "__main__":
    main()
