"""The polynomials of the library's functions, each as long as its float type needs."""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from zyxc.graph.dtypes import Array, DType

_FRACTION_DEPTH = 500
_ERFC_DEGREES = {DType.F32: 8, DType.F64: 21}


class _Taylor(NamedTuple):
    coefficient: Callable[[int], float]
    reach: float  # the largest argument


def _erf_coefficient(k: int) -> float:
    return (1 - k % 2 * 2) * 2 / math.sqrt(math.pi) / (math.factorial(k) * (2 * k + 1))


# All but erf leave out the function's first terms, which the caller adds last.
_TAYLOR = {
    "exp": _Taylor(lambda k: 1 / math.factorial(k + 2), math.log(2) / 2),
    "log": _Taylor(lambda k: 2 / (2 * k + 3), (3 - math.sqrt(8)) ** 2),
    "sin": _Taylor(lambda k: (k % 2 * 2 - 1) / math.factorial(2 * k + 3), (math.pi / 4) ** 2),
    "cos": _Taylor(lambda k: (k % 2 * 2 - 1) / math.factorial(2 * k + 2), (math.pi / 4) ** 2),
    "atan": _Taylor(lambda k: (k % 2 * 2 - 1) / (2 * k + 3), math.tan(math.pi / 8) ** 2),
    "erf": _Taylor(_erf_coefficient, 1.0),
}
SERIES = (*_TAYLOR, "erfc")


def _erfc_factor(t: Array) -> Array:
    """`erfc(x) exp(x²) (x + 3)` where `t = (x - 5) / (x + 3)`, by Laplace's continued fraction."""
    x = tail = (5 + 3 * t) / (1 - t)
    for k in range(_FRACTION_DEPTH, 0, -1):
        tail = x + k / 2 / tail
    return np.asarray((x + 3) / (tail * math.sqrt(math.pi)))


def _coefficients(name: str, dtype: DType) -> list[float]:
    if name == "erfc":
        chebyshev = np.polynomial.chebyshev
        nodes = chebyshev.chebpts1(_FRACTION_DEPTH)
        fitted = chebyshev.chebfit(nodes, _erfc_factor(nodes), _ERFC_DEGREES[dtype])
        return list(map(float, chebyshev.cheb2poly(fitted)))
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
