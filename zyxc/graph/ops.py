"""The primitive ops and their attributes. Every Tensor op is composed from these."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from zyxc.graph.dtypes import DType, Scalar


class Op(enum.Enum):
    """What a node computes. A comment gives the node's inputs and, after `;`, its attribute."""

    DATA = enum.auto()  # a value in memory; None, or a function that reads it when first needed
    INPUT = enum.auto()  # ; the slot among a program's inputs
    CONSTANT = enum.auto()  # ; the bits of every element
    IOTA = enum.auto()  # ; the axis along which it counts

    # Elementwise. Operands have the result's shape and share one dtype.
    BARRIER = enum.auto()  # its operand, but no rule or CSE takes the two for equal
    NEG = enum.auto()
    ABS = enum.auto()
    SQRT = enum.auto()
    FLOOR = enum.auto()
    CEIL = enum.auto()
    ROUND = enum.auto()  # halves go to even
    TRUNC = enum.auto()
    EXP = enum.auto()
    EXP2 = enum.auto()
    EXPM1 = enum.auto()
    LOG = enum.auto()
    LOG2 = enum.auto()
    LOG10 = enum.auto()
    LOG1P = enum.auto()
    SIN = enum.auto()
    COS = enum.auto()
    TAN = enum.auto()
    ASIN = enum.auto()
    ACOS = enum.auto()
    ATAN = enum.auto()
    SINH = enum.auto()
    COSH = enum.auto()
    TANH = enum.auto()
    ASINH = enum.auto()
    ACOSH = enum.auto()
    ATANH = enum.auto()
    ERF = enum.auto()
    ERFC = enum.auto()
    POW = enum.auto()  # floats only
    ATAN2 = enum.auto()
    ADD = enum.auto()
    SUB = enum.auto()
    MUL = enum.auto()
    DIV = enum.auto()  # integers round towards zero, and give 0 for a zero divisor
    REM = enum.auto()  # has the dividend's sign; integers give 0 for a zero divisor
    MAX = enum.auto()  # NaN wins; between equals, the second operand
    MIN = enum.auto()
    AND = enum.auto()  # bitwise, and so logical on Bool
    OR = enum.auto()
    XOR = enum.auto()
    SHL = enum.auto()  # a count outside the type's width shifts every bit out
    SHR = enum.auto()
    LT = enum.auto()  # comparisons give Bool
    LE = enum.auto()
    EQ = enum.auto()
    NE = enum.auto()
    WHERE = enum.auto()  # Bool condition, then, otherwise
    CAST = enum.auto()  # floats go to narrow integers by way of I64
    BITCAST = enum.auto()  # between numeric types of one size

    # Views. What the attribute does not say follows from the node's shape.
    RESHAPE = enum.auto()
    EXPAND = enum.auto()  # repeats axes of size one
    PERMUTE = enum.auto()  # ; the source axis of each result axis
    SLICE = enum.auto()  # ; Slice
    PAD = enum.auto()  # ; Pad
    WINDOW = enum.auto()  # ; Window
    CONCAT = enum.auto()  # two or more parts; the axis

    REDUCE = enum.auto()  # ; Reduction. Sums start from +0
    SCAN = enum.auto()  # ; Scan
    CONTRACT = enum.auto()  # left, right; Contraction
    GATHER = enum.auto()  # table, indices; the axis. Indices are clamped into range
    SCATTER = enum.auto()  # base, indices, updates; Scatter. Indices are clamped into range
    CALL = enum.auto()  # any inputs; Call, or outside programs `inline.Inline`
    CONTROL = enum.auto()  # a loop or a branch; `program.Control`, or while tracing `control.Body`
    RESULT = enum.auto()  # a CONTROL node; the position among its results

    # Markers, for tracing only. Each has the value of its first input, and none reaches a Program.
    ALIAS = enum.auto()
    DETACH = enum.auto()
    CUSTOM_GRADIENT = enum.auto()  # value, sources...; the rule
    CALL_SITE = enum.auto()  # a result of a pattern's handle, the call's inputs...; CallResult
    CHECKPOINT = enum.auto()  # value, the nodes that its gradient computes it again from...
    CHECK = enum.auto()  # value, Bool scalar "failed", scalar details...; Failure

    __hash__ = object.__hash__


class Slice(NamedTuple):
    """Element `i` along `axis` is the source's `start + i * step`. A negative step flips."""

    axis: int
    start: int
    step: int


class Pad(NamedTuple):
    """The source's element `i` lands at `before + i * step`; the rest has the bits `fill`."""

    axis: int
    before: int
    step: int
    fill: int


class Window(NamedTuple):
    """Position `i` along `axis` and `j` along a new last axis reads `i * step + j * dilation`."""

    axis: int
    step: int
    dilation: int


class Reduction(NamedTuple):
    """Reduces the `axes`, which are in ascending order, with ADD, MUL, MAX or MIN."""

    combine: Op
    axes: tuple[int, ...]


class Scan(NamedTuple):
    """An inclusive scan along `axis` with ADD, MUL, MAX or MIN."""

    combine: Op
    axis: int


class Contraction(NamedTuple):
    """A label for each axis of each operand: the result's axis, or a negative one to sum over.

    A matrix product is `left=(0, -1), right=(-1, 1)`. Summed labels occur in both operands and
    count down from -1 along the left one.
    """

    left: tuple[int, ...]
    right: tuple[int, ...]

    @classmethod
    def of(
        cls, left: Sequence[object], right: Sequence[object], result: Sequence[object]
    ) -> Contraction:
        """From an einsum's labels, which may be anything hashable."""
        summed = [label for label in left if label not in result]
        numbers = {label: axis for axis, label in enumerate(result)}
        numbers |= {label: -1 - order for order, label in enumerate(summed)}
        return cls(tuple(numbers[x] for x in left), tuple(numbers[x] for x in right))

    @property
    def batch(self) -> list[int]:
        """The result's axes that both operands have."""
        return [label for label in self.left if label >= 0 and label in self.right]

    @property
    def free(self) -> tuple[list[int], list[int]]:
        """The result's axes that only the left operand has, and those that only the right has."""
        left, right = self
        return [x for x in left if x not in right], [x for x in right if x not in left]

    def free_sizes(self, result: Sequence[int]) -> list[int]:
        """M and N of the matmul that computes this, given the shape of the `result`."""
        return [math.prod(result[axis] for axis in axes) for axes in self.free]

    def summed_size(self, left: Sequence[int]) -> int:
        """K of that matmul, given the shape of the `left` operand."""
        return math.prod(size for label, size in zip(self.left, left, strict=True) if label < 0)


class Scatter(NamedTuple):
    """Updates apply in order along `axis`, combined with ADD, MAX or MIN, or replacing if None."""

    combine: Op | None
    axis: int


class Call(NamedTuple):
    """A step that runs one of `graph.routines` on the host, or one of `graph.collectives`."""

    routine: str
    parameters: tuple[int, ...]


class Callee(NamedTuple):
    """A pattern whose handle was called, and the scalars that it was given."""

    pattern: str
    digest: str  # of its reference at this call, since another pattern may take the name later
    scalars: tuple[float, ...]
    is_forced: bool


class CallResult(NamedTuple):
    callee: Callee
    position: int  # among the reference's outputs
    # For `vmap`: (size, inputs, which are mapped) -> by position, the results that one call gives
    batched: Callable[..., Mapping[int, Any]]


class Failure(NamedTuple):
    """What a failed check raises: a name in `graph.checks.ERRORS`, and a `{}` for each detail."""

    error: str
    message: str


def _span(first: Op, last: Op) -> frozenset[Op]:
    return frozenset(op for op in Op if first.value <= op.value <= last.value)


LEAVES = _span(Op.DATA, Op.IOTA)
ELEMENTWISE = _span(Op.BARRIER, Op.BITCAST)
TRANSCENDENTAL = _span(Op.EXP, Op.ATAN2)
FLOAT_ONLY = _span(Op.SQRT, Op.ATAN2)
UNARY = _span(Op.BARRIER, Op.ERFC)
BINARY = _span(Op.POW, Op.NE)
BITWISE = _span(Op.AND, Op.SHR)
COMPARISONS = _span(Op.LT, Op.NE)
VIEWS = _span(Op.RESHAPE, Op.CONCAT)
OPAQUE = _span(Op.CALL, Op.RESULT)  # No rule looks into these, and no kernel computes them.
MARKERS = _span(Op.ALIAS, Op.CHECK)


class OpCost(NamedTuple):
    weight: int  # in simple operations, where the device is not known
    vector_cycles: float | None  # on a CPU; None if it takes a call to libm for each lane


SLOW_OPS = {
    Op.DIV: OpCost(4, 4.0),
    Op.SQRT: OpCost(4, 5.0),
    Op.REM: OpCost(4, None),
    **dict.fromkeys(TRANSCENDENTAL, OpCost(12, None)),
}


def identity(combine: Op, dtype: DType) -> Scalar:
    """The value that a reduction with `combine` starts from."""
    lowest, highest = dtype.bounds
    return {Op.ADD: 0, Op.MUL: 1, Op.MAX: lowest, Op.MIN: highest}[combine]
