"""Roots, exponentials, angles, error functions and rounding, element by element."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

from zyxc.graph import build
from zyxc.graph.build import where
from zyxc.graph.dtypes import DType
from zyxc.graph.node import Node
from zyxc.graph.ops import Op
from zyxc.tensor.axes import integer
from zyxc.tensor.handle import node_of, wrap
from zyxc.tensor.ops.logic import is_infinite, is_nan
from zyxc.tensor.promotion import Operand, float_type, fractional, require_float, widened, with_rule

if TYPE_CHECKING:
    from zyxc.tensor.tensor import Tensor

Unary = Callable[["Tensor"], "Tensor"]

_HALF_ROOT_PI = math.sqrt(math.pi) / 2


def primitive(op: Op) -> Unary:
    """The method for a primitive on floats. Integers become F32 first."""

    def method(self: Tensor) -> Tensor:
        x = node_of(self)
        return wrap(build.cast(x, float_type(x.dtype)).apply(op))

    return method


def rounding(op: Op) -> Unary:
    """The method for a primitive that rounds. Integers stay as they are."""

    def method(self: Tensor) -> Tensor:
        x = node_of(self)
        return wrap(x.apply(op) if x.dtype.is_float else x)

    return method


def round(self: Tensor, decimals: int = 0) -> Tensor:
    if not integer("round", decimals):
        return rounding(Op.ROUND)(self)
    require_float("round with decimals", self.dtype)
    x, dtype = fractional(self)
    if decimals < 0:
        rounded = (x / 10.0**-decimals).apply(Op.ROUND) * 10.0**-decimals
    else:
        rounded = (x * 10.0**decimals).apply(Op.ROUND) / 10.0**decimals
    return wrap(build.cast(rounded, dtype))


def frac(self: Tensor) -> Tensor:
    require_float("frac", self.dtype)
    x = node_of(self)
    return wrap(x - x.apply(Op.TRUNC))


def _has_sign_bit(x: Node) -> Node:
    if not x.dtype.is_float:
        return x < 0
    return build.bitcast(x, x.dtype.unsigned) >= 1 << (8 * x.dtype.itemsize - 1)


def _with_sign_of(magnitude: Node, model: Node) -> Node:
    return where(_has_sign_bit(model), -magnitude, magnitude)


def signbit(self: Tensor) -> Tensor:
    return wrap(_has_sign_bit(node_of(self)))


def copysign(self: Tensor, other: Operand) -> Tensor:
    (a, b), dtype = widened("copysign", self, other, fractional=True)
    return wrap(build.cast(_with_sign_of(a.apply(Op.ABS), b), dtype))


def deg2rad(self: Tensor) -> Tensor:
    x, dtype = fractional(self)
    return wrap(build.cast(x * (math.pi / 180), dtype))


def rad2deg(self: Tensor) -> Tensor:
    x, dtype = fractional(self)
    return wrap(build.cast(x * (180 / math.pi), dtype))


def atan2(self: Tensor, other: Operand) -> Tensor:
    (a, b), dtype = widened("atan2", self, other, fractional=True)
    return wrap(build.cast(a.apply(Op.ATAN2, b), dtype))


def hypot(self: Tensor, other: Operand) -> Tensor:
    (a, b), dtype = widened("hypot", self, other, fractional=True)
    # Squaring the ratio of the sides cannot overflow, as squaring a side can.
    sides = a.apply(Op.ABS), b.apply(Op.ABS)
    longer = sides[0].apply(Op.MAX, sides[1])
    ratio = sides[0].apply(Op.MIN, sides[1]) / longer
    length = where(longer.equals(0), 0, longer * (ratio * ratio + 1).apply(Op.SQRT))
    length = where(is_infinite(a) | is_infinite(b), math.inf, length)
    length = with_rule(length, [a, b], lambda g, y, a, b: [g * (a / y), g * (b / y)])
    return wrap(build.cast(length, dtype))


def logistic(x: Node) -> Node:
    return with_rule(1 / ((-x).apply(Op.EXP) + 1), [x], lambda g, y, x: [g * (1 - y) * y])


def log_of_sum(a: Node, b: Node) -> Node:
    """log(exp(a) + exp(b)), which overflows only if its result does."""

    def rule(g: Node, _: Node, a: Node, b: Node) -> list[Node]:
        return [g * logistic(a - b), g * logistic(b - a)]

    gap = where(a.equals(b), 0, -(a - b).apply(Op.ABS))
    return with_rule(a.apply(Op.MAX, b) + gap.apply(Op.EXP).apply(Op.LOG1P), [a, b], rule)


def logaddexp(self: Tensor, other: Operand) -> Tensor:
    (a, b), dtype = widened("logaddexp", self, other, fractional=True)
    return wrap(build.cast(log_of_sum(a, b), dtype))


def xlogy(self: Tensor, other: Operand) -> Tensor:
    """`self * log(other)`, but zero where `self` is."""

    def rule(g: Node, _: Node, x: Node, y: Node) -> list[Node]:
        return [where(x.equals(0) & (y <= 0), 0, g * y.apply(Op.LOG)), g * x / y]

    (x, y), dtype = widened("xlogy", self, other, fractional=True)
    product = where(is_nan(y), y, where(x.equals(0), 0, x * y.apply(Op.LOG)))
    return wrap(build.cast(with_rule(product, [x, y], rule), dtype))


def logit(self: Tensor, eps: float | None = None) -> Tensor:
    def rule(g: Node, _: Node, x: Node) -> list[Node]:
        inside = (x >= (eps or 0)) & (x <= 1 - (eps or 0))
        return [where(inside, g / (x * (1 - x)), math.nan if eps is None else 0)]

    x, dtype = fractional(self)
    p = x if eps is None else x.apply(Op.MAX, eps).apply(Op.MIN, 1 - eps)
    return wrap(build.cast(with_rule((p / (1 - p)).apply(Op.LOG), [x], rule), dtype))


def sinc(self: Tensor) -> Tensor:
    x, dtype = fractional(self)
    angle = where(x.equals(0), 1, x * math.pi)
    return wrap(build.cast(where(x.equals(0), 1, angle.apply(Op.SIN) / angle), dtype))


def erfinv(self: Tensor) -> Tensor:
    y, dtype = fractional(self)
    target = y.apply(Op.ABS)
    # Winitzki's closed form, good to 0.2%, arranged so that it does not cancel near zero.
    depth = -(-(target * target)).apply(Op.LOG1P)
    middle, scaled = 2 / (math.pi * 0.147) - depth * 0.5, depth / 0.147
    x = (scaled / ((middle * middle + scaled).apply(Op.SQRT) + middle)).apply(Op.SQRT)
    # Each of Halley's steps triples the correct digits. Near one, only erfc resolves the error.
    for _ in range(3 if y.dtype is DType.F64 else 2):
        error = where(target < 0.5, x.apply(Op.ERF) - target, (1 - target) - x.apply(Op.ERFC))
        step = error * (x * x).apply(Op.EXP) * _HALF_ROOT_PI
        x -= step / (x * step + 1)
    x = _with_sign_of(where(target.equals(1), math.inf, x), y)
    x = with_rule(x, [y], lambda g, x, y: [g * (x * x).apply(Op.EXP) * _HALF_ROOT_PI])
    return wrap(build.cast(x, dtype))
