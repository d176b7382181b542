"""The polynomials of the library's functions, each as long as its float type needs."""

import decimal
import itertools
import math
from collections.abc import Callable
from decimal import Decimal
from typing import NamedTuple

import numpy as np

from zyxc.graph.dtypes import DType

_FRACTION_DEPTH = 500
_DIGITS = 60
_ERFC_DEGREES = {DType.F32: 9, DType.F64: 22}


class _Taylor(NamedTuple):
    coefficient: Callable[[int], float]
    reach: float  # the largest argument


def _erf_coefficient(k: int) -> float:
    return (1 - k % 2 * 2) * 2 / math.sqrt(math.pi) / (math.factorial(k) * (2 * k + 1))


# All but erf leave out the function's first terms, which the caller adds last.
_TAYLOR = {
    "exp": _Taylor(lambda k: 1 / math.factorial(k + 2), math.log(2) / 2),
    "log": _Taylor(lambda k: 2 / (2 * k + 5), (3 - math.sqrt(8)) ** 2),
    "sin": _Taylor(lambda k: (k % 2 * 2 - 1) / math.factorial(2 * k + 3), (math.pi / 4) ** 2),
    "cos": _Taylor(lambda k: (k % 2 * 2 - 1) / math.factorial(2 * k + 2), (math.pi / 4) ** 2),
    "atan": _Taylor(lambda k: (k % 2 * 2 - 1) / (2 * k + 3), math.tan(math.pi / 8) ** 2),
    "erf": _Taylor(_erf_coefficient, 1.0),
}
SERIES = (*_TAYLOR, "erfc")


def _erfc_factor(t: Decimal) -> Decimal:
    """`erfc(x) exp(x²) (x + 3)` where `t = (x - 5) / (x + 3)`, by Laplace's continued fraction."""
    x = tail = (5 + 3 * t) / (1 - t)
    for k in range(_FRACTION_DEPTH, 0, -1):
        tail = x + k / (2 * tail)
    return (x + 3) / (tail * Decimal(math.pi).sqrt())


def _interpolating(function: Callable[[Decimal], Decimal], degree: int) -> list[float]:
    """At Chebyshev's points. A fit by LAPACK would differ from one CPU to the next."""
    angles = (math.pi * (k + 0.5) / (degree + 1) for k in range(degree + 1))
    with decimal.localcontext(decimal.Context(prec=_DIGITS)):
        nodes = [Decimal(f"{math.cos(angle):.6f}") for angle in angles]
        differences = list(map(function, nodes))
        for order in range(1, degree + 1):
            for k in range(degree, order - 1, -1):
                rise = differences[k] - differences[k - 1]
                differences[k] = rise / (nodes[k] - nodes[k - order])
        powers: list[Decimal] = []  # Newton's form, multiplied out from the inside
        for node, difference in zip(reversed(nodes), reversed(differences), strict=True):
            pairs = zip([difference, *powers], [*powers, Decimal(0)], strict=True)
            powers = [raised - node * kept for raised, kept in pairs]
    return list(map(float, powers))


def _coefficients(name: str, dtype: DType) -> list[float]:
    if name == "erfc":
        return _interpolating(_erfc_factor, _ERFC_DEGREES[dtype])
    (coefficient, reach), negligible = _TAYLOR[name], float(np.finfo(dtype.numpy).eps) / 4
    count = next(k for k in itertools.count() if abs(coefficient(k)) * reach**k < negligible)
    return list(map(coefficient, range(count)))


def polynomial(name: str, dtype: DType) -> str:
    """The function `{name}_series_T`, in the library's notation."""
    *lower, highest = _coefficients(name, dtype)
    steps = "".join(f"  sum = sum * x + {each!r};\n" for each in reversed(lower))
    return (
        f"fn {name}_series_T(x: T) -> T {{\n  var sum: T = {highest!r};\n{steps}  return sum;\n}}"
    )
