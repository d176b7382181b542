"""Comparisons, logical and bitwise ops, and choosing between values."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from zyxc.errors import DTypeError, ShapeError
from zyxc.graph import build
from zyxc.graph.dtypes import DType, from_bits, to_bits
from zyxc.graph.node import Node
from zyxc.graph.ops import Op
from zyxc.graph.sizes.symbols import Size, most
from zyxc.tensor.axes import integer
from zyxc.tensor.handle import Handle, node_of, wrap
from zyxc.tensor.promotion import (
    Operand,
    Term,
    aligned,
    array_node,
    broadcast_shapes,
    conformed,
    in_range,
    promoted,
    result_type,
    term_of,
    widened,
    with_rule,
)

if TYPE_CHECKING:
    from zyxc.tensor.tensor import Tensor

Binary = Callable[[Operand, Operand], "Tensor"]


def _ordered(name: str, *operands: Operand) -> tuple[list[Node], DType]:
    """Like `promoted`, but integers widen to take in a scalar instead of wrapping it around."""
    terms = [term_of(name, operand) for operand in operands]
    dtype = common = result_type(terms)
    if dtype.is_integer:
        lowest, highest = dtype.bounds
        for term in terms:
            if not isinstance(term, Node) and not lowest <= term <= highest:
                common = DType.I64 if dtype.itemsize < 8 else dtype
                in_range(name, term, common)
    return aligned(name, terms, common), dtype


def _comparison(name: str, op: Op, *, swap: bool = False) -> Binary:
    def compare(self: Operand, other: Operand) -> Tensor:
        (a, b), _ = _ordered(name, self, other)
        return wrap(b.apply(op, a) if swap else a.apply(op, b))

    return compare


eq = _comparison("eq", Op.EQ)
ne = _comparison("ne", Op.NE)
lt = _comparison("lt", Op.LT)
le = _comparison("le", Op.LE)
gt = _comparison("gt", Op.LT, swap=True)
ge = _comparison("ge", Op.LE, swap=True)


def or_identity(compare: Binary) -> Callable[[Tensor, Any], Any]:
    """`==` or `!=`, which for None and other things that are no numbers is left to Python."""

    def operator(self: Tensor, other: Any) -> Any:
        is_data = isinstance(other, Handle | int | float | np.ndarray | np.generic | list | tuple)
        return compare(self, other) if is_data else NotImplemented

    return operator


def _bitwise(name: str, op: Op) -> Binary:
    def combine(self: Operand, other: Operand) -> Tensor:
        a, b = promoted(name, self, other)
        return wrap(a.apply(op, b))

    return combine


bitwise_and = _bitwise("bitwise_and", Op.AND)
bitwise_or = _bitwise("bitwise_or", Op.OR)
bitwise_xor = _bitwise("bitwise_xor", Op.XOR)
bitwise_left_shift = _bitwise("bitwise_left_shift", Op.SHL)
bitwise_right_shift = _bitwise("bitwise_right_shift", Op.SHR)


def bitwise_not(self: Tensor) -> Tensor:
    if self.dtype.is_float:
        raise DTypeError(f"bitwise_not is not defined on {self.dtype}; use logical_not")
    return wrap(node_of(self) ^ -1)


def _logical(name: str, op: Op) -> Binary:
    def combine(self: Operand, other: Operand) -> Tensor:
        a, b = aligned(name, [term_of(name, self), term_of(name, other)], DType.Bool)
        return wrap(a.apply(op, b))

    return combine


logical_and = _logical("logical_and", Op.AND)
logical_or = _logical("logical_or", Op.OR)
logical_xor = _logical("logical_xor", Op.XOR)


def logical_not(self: Tensor) -> Tensor:
    return wrap(node_of(self).equals(0))


def is_nan(x: Node) -> Node:
    return x.apply(Op.NE, x)


def is_infinite(x: Node) -> Node:
    return x.apply(Op.ABS).equals(math.inf)


def _float_test(test: Callable[[Node], Node], otherwise: bool) -> Callable[[Tensor], Tensor]:
    def method(self: Tensor) -> Tensor:
        x = node_of(self)
        return wrap(test(x) if x.dtype.is_float else conformed(otherwise, x.shape, DType.Bool))

    return method


isnan = _float_test(is_nan, False)
isinf = _float_test(is_infinite, False)
isposinf = _float_test(lambda x: x.equals(math.inf), False)
isneginf = _float_test(lambda x: x.equals(-math.inf), False)
isfinite = _float_test(lambda x: x.apply(Op.ABS) < math.inf, True)


def isclose(
    self: Tensor, other: Operand, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Tensor:
    if not (rtol >= 0 and atol >= 0):
        raise ValueError(f"isclose got rtol={rtol} and atol={atol}; make both 0 or more")
    (a, b), _ = widened("isclose", self, other, fractional=True)
    gap = (a - b).apply(Op.ABS)
    close = a.equals(b) | ((gap < math.inf) & (gap <= b.apply(Op.ABS) * rtol + atol))
    return wrap(close | (is_nan(a) & is_nan(b)) if equal_nan else close)


def allclose(
    self: Tensor, other: Operand, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> bool:
    return bool(isclose(self, other, rtol, atol, equal_nan).all())


def equal(self: Tensor, other: Tensor) -> bool:
    nodes = node_of(self), array_node("equal", other)
    a, b = (wrap(build.with_fixed_sizes(x, range(len(x.shape)))) for x in nodes)
    return a.shape == b.shape and bool(eq(a, b).all())


def contains(self: Tensor, value: Operand) -> bool:
    return bool(eq(self, value).any())


def _condition(name: str, mask: Operand) -> Term:
    condition = term_of(name, mask)
    if (dtype := result_type([condition])) is not DType.Bool:
        raise DTypeError(f"{name} needs a Bool condition, got {dtype}; compare it, or use .bool()")
    return condition


def where(condition: Operand, input: Operand, other: Operand) -> Tensor:
    """`input` where `condition` holds, and `other` elsewhere."""
    terms = _condition("where", condition), term_of("where", input), term_of("where", other)
    dtype = result_type(terms[1:])
    shape = broadcast_shapes("where", [term.shape for term in terms if isinstance(term, Node)])
    then, otherwise = (_filling("where", term, shape, dtype) for term in terms[1:])
    return wrap(build.where(conformed(terms[0], shape, DType.Bool), then, otherwise))


def keep_where(self: Tensor, condition: Operand, other: Operand) -> Tensor:
    """`where` as PyTorch's method: this tensor where `condition` holds."""
    return where(condition, self, other)


def _filling(name: str, term: Term, shape: tuple[int, ...], dtype: DType) -> Node:
    return conformed(term if isinstance(term, Node) else in_range(name, term, dtype), shape, dtype)


def masked_fill(self: Tensor, mask: Operand, value: Operand) -> Tensor:
    x, condition = node_of(self), _condition("masked_fill", mask)
    fill = term_of("masked_fill", value)
    if isinstance(fill, Node) and fill.shape:
        raise ShapeError(
            f"masked_fill needs one value, got the shape {fill.shape}; use Tensor.where"
        )
    shapes = [term.shape for term in (x, condition) if isinstance(term, Node)]
    shape = broadcast_shapes("masked_fill", shapes)
    filling = _filling("masked_fill", fill, shape, x.dtype)
    chosen = conformed(condition, shape, DType.Bool)
    return wrap(build.where(chosen, filling, build.expand(x, shape)))


def _require_reachable(name: str, op: Op, bound: Operand, dtype: DType) -> None:
    """Reject a scalar outside an integer `dtype`, if MAX or MIN would make it the result."""
    is_whole = isinstance(bound, int | np.integer | Size)
    if dtype.is_integer and is_whole and (most(bound) > 0) == (op is Op.MAX):
        in_range(name, integer(name, bound), dtype)


def _extreme(name: str, op: Op, *, skips_nan: bool = False) -> Binary:
    def choose(self: Operand, other: Operand) -> Tensor:
        (a, b), dtype = _ordered(name, self, other)
        _require_reachable(name, op, other, dtype)
        if not skips_nan:
            return wrap(build.cast(a.apply(op, b), dtype))
        wins = a >= b if op is Op.MAX else a <= b
        return wrap(build.cast(build.where(wins | is_nan(b), a, b), dtype))

    return choose


maximum = _extreme("maximum", Op.MAX)
minimum = _extreme("minimum", Op.MIN)
fmax = _extreme("fmax", Op.MAX, skips_nan=True)
fmin = _extreme("fmin", Op.MIN, skips_nan=True)


def _bounded(x: Node, bound: Node, op: Op) -> Node:
    """MAX or MIN, but an element that lies on the bound keeps its whole gradient."""

    def rule(g: Node, _: Node, x: Node, bound: Node) -> list[Node]:
        kept, moved = (x >= bound, x < bound) if op is Op.MAX else (x <= bound, x > bound)
        return [build.where(kept, g, 0), build.where(moved, g, 0)]

    return with_rule(bound.apply(op, x), [x, bound], rule)


def clamp(self: Tensor, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    given = {op: bound for op, bound in [(Op.MAX, min), (Op.MIN, max)] if bound is not None}
    if not given:
        raise ValueError("clamp got no bound; give min, max or both")
    (x, *bounds), dtype = _ordered("clamp", self, *given.values())
    for op, bound in zip(given, bounds, strict=True):
        _require_reachable("clamp", op, given[op], dtype)
        x = _bounded(x, bound, op)
    return wrap(build.cast(x, dtype))


def clamp_min(self: Tensor, min: Operand) -> Tensor:
    return clamp(self, min=min)


def clamp_max(self: Tensor, max: Operand) -> Tensor:
    return clamp(self, max=max)


def nan_to_num(
    self: Tensor, nan: float | None = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Tensor:
    x = node_of(self)
    if not x.dtype.is_float:
        return wrap(x)
    # The bit pattern before infinity's is that of the largest finite value.
    largest = float(from_bits(to_bits(math.inf, x.dtype) - 1, x.dtype))
    cleaned = build.where(x.equals(math.inf), largest if posinf is None else posinf, x)
    cleaned = build.where(x.equals(-math.inf), -largest if neginf is None else neginf, cleaned)
    return wrap(build.where(is_nan(x), 0 if nan is None else nan, cleaned))
