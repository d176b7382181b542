"""The numbers that the library's functions need, for each float type."""

import functools
import math
from fractions import Fraction

import numpy as np

from zyxc.graph.dtypes import DType, to_bits

_EXACT_BITS = 1400  # of pi, for the largest F64 angle


def _inverse_tangent(inverse: int, sign: int) -> Fraction:
    """Of `1 / inverse`: the circular one for a sign of -1, and the hyperbolic one for 1."""
    unit = 1 << _EXACT_BITS
    powers = range(1, math.ceil(_EXACT_BITS / math.log2(inverse)), 2)
    return Fraction(sum(sign ** (k // 2) * (unit // (k * inverse**k)) for k in powers), unit)


def _terms(number: Fraction, bits: int, count: int) -> list[float]:
    """Floats that add up to `number`. All but the last have only that many bits."""
    if count == 1:
        return [float(number)]
    step = Fraction(2) ** (math.frexp(number)[1] - bits)
    first = number // step * step
    return [float(first), *_terms(number - first, bits, count - 1)]


def angle_loops(dtype: DType) -> tuple[int, int]:
    """The columns of the long multiplication that reduces a large angle, and the bytes in each."""
    digits = np.finfo(dtype.numpy).nmant + 1
    # No float is closer to a multiple of pi / 2 than about its own precision squared.
    return (2 * digits + 40) // 8, math.ceil(digits / 8)


@functools.cache
def constants(dtype: DType) -> dict[str, str]:
    """The WGSL for each capitalized name."""
    limits, suffix = np.finfo(dtype.numpy), "u" if dtype is DType.F32 else "lu"
    fraction, half, sign = limits.nmant, (limits.nmant + 1) // 2, 1 << limits.bits - 1
    half_pi = 8 * _inverse_tangent(5, -1) - 2 * _inverse_tangent(239, -1)
    ln2 = 2 * _inverse_tangent(3, 1)
    ln10 = 3 * ln2 + 2 * _inverse_tangent(9, 1)
    columns, significand_bytes = angle_loops(dtype)
    places = range(0, limits.maxexp + 8 * columns + 64, 32)
    two_over_pi = ", ".join(f"{2**place // half_pi % 2**32:#x}u" for place in places)
    patterns = {
        "SIGN": sign,
        "MAGNITUDE": sign - 1,
        "LEADING": 1 << fraction,
        "FRACTION": (1 << fraction) - 1,
        "UPPER": 2 * sign - (1 << fraction + 1 - half),
        "INFINITY": to_bits(math.inf, dtype),
        "NAN": to_bits(math.nan, dtype),
        "ROOT_HALF": to_bits(math.sqrt(0.5), dtype),
    }
    numbers = {
        "BIAS": limits.maxexp - 1,
        "SPARE_BITS": limits.nexp,
        "EXP_REACH": 0.75 * (limits.maxexp + fraction),  # Beyond it, exp is zero or infinite.
        "LN2": float(ln2),
        "LOG2_E": float(1 / ln2),
        "LOG10_E": float(1 / ln10),
        **dict(zip(("LN2_HIGH", "LN2_LOW"), _terms(ln2, half, 2), strict=True)),
        **dict(zip(("LOG10_2_HIGH", "LOG10_2_LOW"), _terms(ln2 / ln10, half, 2), strict=True)),
        "HALF_PI": float(half_pi),
        **{f"HALF_PI_{at}": term for at, term in enumerate(_terms(half_pi, half, 4))},
        "MANY_TURNS": 2.0**half,
        "ANGLE_COLUMNS": columns,
        "SIGNIFICAND_BYTES": significand_bytes,
    }
    return {
        "T": dtype.name.lower(),
        "U": dtype.unsigned.name.lower(),
        "FRACTION_BITS": f"{fraction}u",
        "TWO_OVER_PI": f"array({two_over_pi})",
        **{name: f"{bits:#x}{suffix}" for name, bits in patterns.items()},
        **{name: str(number) for name, number in numbers.items()},
    }
