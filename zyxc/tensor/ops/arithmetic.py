"""Sums, products, quotients and powers, element by element."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from zyxc.errors import DTypeError
from zyxc.graph import build
from zyxc.graph.build import where
from zyxc.graph.checks import check
from zyxc.graph.dtypes import DType, Scalar
from zyxc.graph.node import Node
from zyxc.graph.ops import Op
from zyxc.graph.sizes.symbols import is_zero
from zyxc.tensor.handle import node_of, wrap
from zyxc.tensor.promotion import (
    Operand,
    Term,
    aligned,
    conformed,
    float_type,
    fractional,
    in_range,
    require_float,
    result_type,
    term_of,
    widened,
    with_rule,
)

if TYPE_CHECKING:
    from zyxc.tensor.tensor import Tensor

_ON_BOOL = {Op.ADD: Op.OR, Op.MUL: Op.AND}


def _combined(name: str, op: Op, first: Any, second: Any) -> Tensor:
    left, right = term_of(name, first), term_of(name, second)
    # Most ops in a model have nothing to promote, and at most a bias to broadcast.
    if isinstance(left, Node) and left.dtype.is_float:
        shape, dtype = left.shape, left.dtype
        if not isinstance(right, Node):
            if not dtype.is_half:
                return wrap(Node(op, (left, left.like(right)), shape, dtype))
        elif right.dtype is dtype and right.shape == shape[len(shape) - len(right.shape) :]:
            return wrap(Node(op, (left, build.expand(right, shape)), shape, dtype))
    terms = left, right
    dtype = float_type(result_type(terms)) if op is Op.DIV else result_type(terms)
    if dtype is DType.Bool:
        op = _ON_BOOL.get(op, op)
    # A scalar keeps its precision and range until the result is rounded to a half type.
    is_mixed = not all(isinstance(term, Node) and term.dtype is dtype for term in terms)
    a, b = aligned(name, terms, dtype.accumulator if is_mixed else dtype)
    return wrap(build.cast(a.apply(op, b), dtype))


def _scaled(name: str, op: Op, first: Operand, second: Operand, alpha: Scalar) -> Tensor:
    if isinstance(alpha, int) and alpha == 1:
        return _combined(name, op, first, second)
    (a, b), dtype = widened(name, first, second)
    factor = term_of(name, alpha)
    if result_type([factor]).is_float and not dtype.is_float:
        raise DTypeError(f"{name} of {dtype} got alpha={alpha}; give an integer, or use .float()")
    return wrap(build.cast(a.apply(op, b * conformed(factor, b.shape, b.dtype)), dtype))


def add(self: Operand, other: Operand, *, alpha: Scalar = 1) -> Tensor:
    return _scaled("add", Op.ADD, self, other, alpha)


def sub(self: Operand, other: Operand, *, alpha: Scalar = 1) -> Tensor:
    return _scaled("sub", Op.SUB, self, other, alpha)


def mul(self: Operand, other: Operand) -> Tensor:
    return _combined("mul", Op.MUL, self, other)


def div(self: Operand, other: Operand, *, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode is None:
        return _combined("div", Op.DIV, self, other)
    if rounding_mode == "floor":
        return floor_divide(self, other)
    if rounding_mode != "trunc":
        raise ValueError(f"div got rounding_mode={rounding_mode!r}; use None, 'floor' or 'trunc'")
    a, b, dtype = _dividing("div", self, other)
    return wrap(build.cast((a / b).apply(Op.TRUNC) if dtype.is_float else a / b, dtype))


def reflected(op: Callable[[Operand, Operand], Tensor]) -> Callable[[Tensor, Operand], Tensor]:
    """The method that Python calls when the tensor is to the right of an operator."""
    return lambda self, other: op(other, self)


def _dividing(name: str, first: Operand, second: Operand) -> tuple[Node, Node, DType]:
    """A dividend and a divisor, which if it is an integer is checked not to be zero."""
    terms = _, divisor = term_of(name, first), term_of(name, second)
    dtype = result_type(terms)
    a, b = aligned(name, terms, dtype.accumulator)
    if not isinstance(divisor, Node):
        in_range(name, divisor, dtype)
    if dtype.is_integer and a.size:
        message = f"{name}: integer division by zero; mask the divisor, or cast it to a float"
        if isinstance(divisor, Node):
            zeros = build.cast(divisor, dtype).equals(0)
            failed = build.reduce(zeros, Op.MAX, range(len(divisor.shape)))
            b = check(b, failed, ZeroDivisionError, message)
        elif is_zero(divisor):
            raise ZeroDivisionError(message)
    return a, b, dtype


def _overshoots(rest: Node, divisor: Node) -> Node:
    """Whether a quotient that was rounded towards zero, leaving `rest`, lies above its floor."""
    return rest.apply(Op.NE, 0) & ((rest < 0) ^ (divisor < 0))


def floor_divide(self: Operand, other: Operand) -> Tensor:
    a, b, dtype = _dividing("floor_divide", self, other)
    rest = a.apply(Op.REM, b)
    excess = build.cast(_overshoots(rest, b), a.dtype)
    if not dtype.is_float:
        return wrap(a / b - excess)
    # floor(a / b) would be one too high where the quotient rounds up to a whole number.
    whole = ((a - rest) / b - excess).apply(Op.ROUND)
    quotient = where(b.equals(0), a / b, where(whole.equals(0), (a / b) * 0, whole))
    return wrap(build.cast(build.piecewise_constant(quotient), dtype))


def remainder(self: Operand, other: Operand) -> Tensor:
    a, b, dtype = _dividing("remainder", self, other)
    rest = a.apply(Op.REM, b)
    return wrap(build.cast(where(_overshoots(rest, b), rest + b, rest), dtype))


def fmod(self: Operand, other: Operand) -> Tensor:
    a, b, dtype = _dividing("fmod", self, other)
    return wrap(build.cast(a.apply(Op.REM, b), dtype))


def neg(self: Tensor) -> Tensor:
    return wrap(-node_of(self))


def positive(self: Tensor) -> Tensor:
    return wrap(node_of(self))


def abs(self: Tensor) -> Tensor:
    x = node_of(self)
    return wrap(x.apply(Op.ABS) if x.dtype.is_signed else x)


def sign(self: Tensor) -> Tensor:
    x = node_of(self)
    if x.dtype is DType.Bool:
        return wrap(x)
    return wrap(build.cast(x > 0, x.dtype) - build.cast(x < 0, x.dtype))


def inverse_root(x: Node) -> Node:
    return with_rule(1 / x.apply(Op.SQRT), [x], lambda g, y, x: [g * (y * y * y * -0.5)])


_SIMPLE_POWERS: dict[float, Callable[[Node], Node]] = {
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    4: lambda x: (x * x) * (x * x),
    -1: lambda x: 1 / x,
    -2: lambda x: 1 / (x * x),
    0.5: lambda x: x.apply(Op.SQRT),
}


def power(x: Node, exponent: float) -> Node:
    """Floats to a constant power, without POW where products and roots do as well."""
    if exponent in (0, 1):
        return x if exponent else x.like(1)
    if exponent == -0.5:
        return inverse_root(x)
    simple = _SIMPLE_POWERS.get(exponent)
    value = simple(x) if simple else x.apply(Op.POW, exponent)
    return with_rule(value, [x], lambda g, y, x: [g * (power(x, exponent - 1) * exponent)])


def _whole_power(base: Node, exponent: int) -> Node:
    if exponent < 0:
        raise DTypeError(
            f"pow: {base.dtype} to the power {exponent} is no integer; cast with .float() first"
        )
    result = base if exponent else base.like(1)
    for digit in f"{exponent:b}"[1:]:
        result = result * result * base if digit == "1" else result * result
    return result


def _whole_powers(base: Node, exponent: Node) -> Node:
    result, squared = base.like(1), base
    for bit in range(8 * base.dtype.itemsize - base.dtype.is_signed):
        result = where(((exponent >> bit) & 1).equals(1), result * squared, result)
        squared *= squared
    if not base.dtype.is_signed:
        return result
    # Only 1 and -1 have negative powers that do not round to zero.
    return where((exponent < 0) & base.apply(Op.ABS).apply(Op.NE, 1), 0, result)


def pow(self: Operand, exponent: Operand) -> Tensor:
    terms: list[Term] = [term_of("pow", self), term_of("pow", exponent)]
    dtype, given = result_type(terms), terms[1]
    base, raised = aligned("pow", terms, DType.U8 if dtype is DType.Bool else dtype.accumulator)
    if isinstance(given, Node):
        result = base.apply(Op.POW, raised) if dtype.is_float else _whole_powers(base, raised)
    else:
        result = power(base, given) if dtype.is_float else _whole_power(base, int(given))
    return wrap(build.cast(result, dtype))


def square(self: Tensor) -> Tensor:
    return pow(self, 2)


def reciprocal(self: Tensor) -> Tensor:
    x, dtype = fractional(self)
    return wrap(build.cast(power(x, -1), dtype))


def rsqrt(self: Tensor) -> Tensor:
    x, dtype = fractional(self)
    return wrap(build.cast(inverse_root(x), dtype))


def lerp(self: Tensor, end: Operand, weight: Operand) -> Tensor:
    (start, stop, share), dtype = widened("lerp", self, end, weight)
    require_float("lerp", dtype)
    # Starting from the nearer end makes weights of 0 and 1 exact.
    gap = stop - start
    value = where(share.apply(Op.ABS) < 0.5, start + share * gap, stop - gap * (1 - share))
    return wrap(build.cast(value, dtype))


def addcmul(self: Tensor, tensor1: Operand, tensor2: Operand, *, value: Operand = 1) -> Tensor:
    (x, a, b, factor), dtype = widened("addcmul", self, tensor1, tensor2, value)
    return wrap(build.cast(x + factor * a * b, dtype))


def addcdiv(self: Tensor, tensor1: Operand, tensor2: Operand, *, value: Operand = 1) -> Tensor:
    (x, a, b, factor), dtype = widened("addcdiv", self, tensor1, tensor2, value, fractional=True)
    return wrap(build.cast(x + factor * a / b, dtype))
