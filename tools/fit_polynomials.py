"""Fit the coefficients in backends/c/functions.h: `python tools/fit_polynomials.py`.

Each fit minimizes the largest relative error of the function it serves, by Lawson's iteration:
least squares, with more weight each time on the points that are still worst.
"""

import math

import numpy as np

ITERATIONS = 1000


def nodes(low, high, count=2000):
    """Chebyshev points. With an even count none is the middle, where quotients are 0/0."""
    return (low + high) / 2 - (high - low) / 2 * np.cos(np.pi * (np.arange(count) + 0.5) / count)


def powers(x, first, last):
    return x[:, None] ** np.arange(first, last + 1)


def minimax(basis, target, scale):
    """Minimize the largest `|basis @ c - target| / scale(c)`; `scale` gets None at first."""
    weights, coefficients, best = np.ones_like(target), None, (None, math.inf)
    norms = np.abs(basis).max(axis=0)
    for _ in range(ITERATIONS):
        rows = np.sqrt(weights) / np.abs(scale(coefficients))
        solution = np.linalg.lstsq(basis / norms * rows[:, None], target * rows, rcond=None)[0]
        coefficients = solution / norms
        errors = np.abs((basis @ coefficients - target) / scale(coefficients))
        if errors.max() < best[1]:
            best = coefficients, errors.max()
        weights *= np.sqrt(errors) + 1e-30
        weights /= weights.max()
    return best


def polynomial(x, y, constant, degree):
    """Fit y by `constant + c1 x + ...`. The fixed constant keeps the function exact at zero."""
    constant = float(np.float32(constant))
    coefficients, error = minimax(powers(x, 1, degree), y - constant, lambda _: y)
    return [[constant, *coefficients]], error


def error_function(upper, lower):
    """Fit erf x by `x N(x^2) / (x N(x^2) + D(x))`, where N and D have the degrees given."""
    x = nodes(0, 3.92)
    erf, erfc = np.vectorize(math.erf)(x), np.vectorize(math.erfc)(x)
    start = float(np.float32(math.sqrt(math.pi) / 2))
    upper_terms, lower_terms = x[:, None] * powers(x * x, 1, upper), powers(x, 1, lower)
    # The far end must be close enough to round to exactly 1.
    slack = np.where(x > 3.919, 0.05, 1)

    # Multiplied by its denominator, the error is linear in the coefficients.
    def scale(c):
        if c is None:
            return erf * np.exp(x)
        return slack * erf * (x + start + np.hstack([upper_terms, lower_terms]) @ c)

    basis = np.hstack([upper_terms * erfc[:, None], -lower_terms * erf[:, None]])
    coefficients, error = minimax(basis, start * erf - x * erfc, scale)
    return [[1.0, *coefficients[:upper]], [start, *coefficients[upper:]]], error


def fits():
    r = nodes(-0.3467, 0.3467)
    yield "exp r", polynomial(r, np.exp(r), 1, 5)
    yield "expm1(r) / r", polynomial(r, np.expm1(r) / r, 1, 5)
    r = nodes(-0.5, 0.5)
    yield "exp2 r", polynomial(r, np.exp2(r), 1, 5)
    f = nodes(-0.25, 0.5)
    yield "log(1 + f) / f", polynomial(f, np.log1p(f) / f, 1, 8)
    yield "log2(1 + f) / f", polynomial(f, np.log1p(f) / f / math.log(2), 1 / math.log(2), 8)
    r = nodes(0, 0.1734)
    yield "r coth r, in r^2", polynomial(r * r, r / np.tanh(r), 1, 2)
    r = nodes(0, 0.8)
    yield "sin(r) / r, in r^2", polynomial(r * r, np.sin(r) / r, 1, 3)
    yield "cos r, in r^2", polynomial(r * r, np.cos(r), 1, 3)
    yield "erf x: N in x^2, then D", error_function(4, 8)


if __name__ == "__main__":
    for name, (polynomials, error) in fits():
        print(f"{name} (relative error {error:.1e}), highest power first")
        for coefficients in polynomials:
            print("   ", ", ".join(f"{np.float32(c)!s}f" for c in reversed(coefficients)))
