"""Expressions as TT-Lang's operations on blocks. A Bool is an F32 that is 0 or 1."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from zyxc.graph.dtypes import DType
from zyxc.graph.ops import Op
from zyxc.kernel.generator import Unsupported
from zyxc.kernel.ir.computation import Apply, Element, Expression, Guarded, Literal
from zyxc.kernel.ir.index import Variable, ceil_div, volume

TILE = 32
_FUNCTIONS = (
    *(Op.ABS, Op.NEG, Op.SQRT, Op.FLOOR, Op.CEIL, Op.TRUNC, Op.ROUND, Op.EXP, Op.EXP2, Op.EXPM1),
    *(Op.LOG, Op.SIN, Op.COS, Op.TAN, Op.ASIN, Op.ACOS, Op.ATAN, Op.TANH, Op.ASINH, Op.ACOSH),
    Op.ATANH,
)
OPERATIONS = {op: f"ttl.math.{op.name.lower()}({{0}})" for op in _FUNCTIONS} | {
    Op.ADD: "{0} + {1}",
    Op.SUB: "{0} - {1}",
    Op.MUL: "{0} * {1}",
    Op.DIV: "{0} / {1}",
    Op.MAX: "ttl.math.max({0}, {1})",
    Op.MIN: "ttl.math.min({0}, {1})",
    Op.LOG1P: "ttl.math.logp1({0})",
    Op.LT: "ttl.math.lt({0}, {1})",
    Op.LE: "ttl.math.lt({0}, {1}) + ttl.math.eq({0}, {1})",
    Op.EQ: "ttl.math.eq({0}, {1})",
    Op.NE: "ttl.math.ne({0}, {1})",
    Op.AND: "{0} * {1}",
    Op.OR: "ttl.math.max({0}, {1})",
    Op.XOR: "ttl.math.ne({0}, {1})",
    Op.WHERE: "ttl.block.where({0}, {1}, {2})",
}


class Side(NamedTuple):
    """Axes that count as one, and how they are cut into blocks."""

    axes: tuple[Variable, ...] = ()
    tiles: int = 1  # of a block
    counter: str = "0"  # the number of the block, in the kernel

    @property
    def blocks(self) -> int:
        return ceil_div(volume(self.axes), TILE * self.tiles)

    @property
    def padded(self) -> int:
        return self.blocks * self.tiles * TILE


class Operand(NamedTuple):
    """A tensor of the kernel: matrices that are padded with zeros, one below the other."""

    name: str
    value: Element | Literal
    batch: tuple[Variable, ...]
    rows: Side
    columns: Side

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows.tiles, self.columns.tiles

    @property
    def block(self) -> str:
        """The tiles that the kernel is at."""
        row = self.rows.counter
        row = f"(batch * {self.rows.blocks} + {row})" if self.batch else row
        cuts = zip((row, self.columns.counter), self.shape, strict=True)
        return f"{self.name}[{', '.join(f'{at} * {n} : ({at} + 1) * {n}' for at, n in cuts)}]"


def checked(value: Expression) -> None:
    """Raises Unsupported unless tiles can hold it and, given its parts, compute it."""
    if value.dtype not in (DType.F32, DType.Bool):
        raise Unsupported(value.dtype.name)
    if isinstance(value, Apply) and value.op is not Op.CAST and value.op not in OPERATIONS:
        raise Unsupported(value.op.name.lower())
    if isinstance(value, Guarded):
        raise Unsupported("padding or concatenation")
    if any(type(atom) is not Variable for index in value.indices for atom in index.terms):
        raise Unsupported("indexing that is not strided")


class Frame:
    """Values on one block of rows × columns, with the operands that they are computed from."""

    def __init__(self, name: str, batch: tuple[Variable, ...], rows: Side, columns: Side) -> None:
        self._name, self._batch, self.rows, self.columns = name, batch, rows, columns
        self.shape = rows.tiles, columns.tiles
        self.operands: list[Operand] = []
        self.lines: list[str] = []
        self.known: dict[object, str] = {}

    def value(self, expression: Expression) -> str:
        key: object = expression
        if isinstance(expression, Element | Literal):  # Equal ones share a dataflow buffer.
            key = getattr(expression, "buffer", None), _place_or_bits(expression)
        if key not in self.known:
            self.known[key] = self._computed(expression)
        return self.known[key]

    def _computed(self, expression: Expression) -> str:
        if isinstance(expression, Element | Literal):
            return self._loaded(expression, expression.axes)
        if not isinstance(expression, Apply):
            raise Unsupported("a reduction that reads another")
        names = list(map(self.value, expression.operands))
        if expression.op is not Op.CAST:
            return self._define(OPERATIONS[expression.op].format(*names))
        if expression.dtype is DType.F32:
            return names[0]
        return self._define(OPERATIONS[Op.NE].format(*names, self.value(Literal(DType.F32, 0))))

    def masked(self, expression: Expression, side: Side, bits: int) -> str:
        """With the F32 of those `bits` wherever `side` is padding."""
        name = self.value(expression)
        is_zero = isinstance(expression, Element) and not expression.axes.isdisjoint(side.axes)
        if side.padded == volume(side.axes) or (is_zero and not bits):
            return name
        if side not in self.known:
            self.known[side] = self._loaded(Literal(DType.Bool, 1), frozenset(side.axes))
        otherwise = self.value(Literal(DType.F32, bits))
        return self._define(OPERATIONS[Op.WHERE].format(self.known[side], name, otherwise))

    def operand(self, name: str, value: Element | Literal, axes: frozenset[Variable]) -> Operand:
        sides = (Side() if axes.isdisjoint(x.axes) else x for x in (self.rows, self.columns))
        return Operand(name, value, () if axes.isdisjoint(self._batch) else self._batch, *sides)

    def _loaded(self, value: Element | Literal, axes: frozenset[Variable]) -> str:
        """A constant is an operand too, since `ttl.block.fill` may round it to BF16."""
        operand = self.operand(f"{self._name}{len(self.operands)}", value, axes)
        self.operands.append(operand)
        sides = zip((-2, -1), (self.rows, self.columns), operand[3:], strict=True)
        if dims := [dim for dim, wanted, own in sides if wanted != own]:
            arguments = f"{operand.name}_block, dims={dims}, shape={self.shape}"
            return self._define(f"ttl.block.broadcast({arguments})")
        return f"{operand.name}_block"

    def _define(self, text: str) -> str:
        self.lines.append(f"{(name := f'{self._name}_{len(self.lines)}')} = {text}")
        return name


def _place_or_bits(value: Element | Literal) -> object:
    return value.index if isinstance(value, Element) else (value.dtype, value.bits)


def indented(header: str, body: Sequence[str]) -> list[str]:
    return [f"{header}:", *(f"    {line}" for line in body)]
