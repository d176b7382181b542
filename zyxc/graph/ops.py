"""The primitives. Everything that a Tensor can do is composed from these."""

import enum
from typing import NamedTuple

from zyxc.graph.dtypes import DType, Scalar


class Op(enum.Enum):
    """What a node computes. A comment gives the node's inputs and, after `;`, its attribute."""

    DATA = enum.auto()  # a value in memory; None, or a function that reads it when first needed
    INPUT = enum.auto()  # ; the slot among a program's inputs
    CONSTANT = enum.auto()  # ; the bits of every element
    IOTA = enum.auto()  # ; the axis along which it counts

    # Elementwise. Operands have the result's shape and share one dtype.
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

    # Views. The node's own shape says the rest.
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

    # Markers. Each has the value of its first input, and none reaches a program.
    ALIAS = enum.auto()
    DETACH = enum.auto()
    CUSTOM_GRADIENT = enum.auto()  # value, sources...; the rule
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
    """Folds the ascending `axes` away with ADD, MUL, MAX or MIN."""

    combine: Op
    axes: tuple[int, ...]


class Scan(NamedTuple):
    """The running ADD, MUL, MAX or MIN along `axis`, each element included."""

    combine: Op
    axis: int


class Contraction(NamedTuple):
    """A label for each axis of each operand: the result's axis, or a negative one to sum over.

    A matrix product is `left=(0, -1), right=(-1, 1)`. Summed labels occur in both operands and
    count down from -1 along the left one.
    """

    left: tuple[int, ...]
    right: tuple[int, ...]


class Scatter(NamedTuple):
    """Updates land in order along `axis`, combined with ADD, MAX or MIN, or replacing if None."""

    combine: Op | None
    axis: int


class Call(NamedTuple):
    """A step that runs one of `graph.routines` on the host, or one of `graph.collectives`."""

    routine: str
    parameters: tuple[int, ...]


class Failure(NamedTuple):
    """What a failed check raises: a name in `graph.checks.ERRORS`, and a `{}` for each detail."""

    error: str
    message: str


def _span(first: Op, last: Op) -> frozenset[Op]:
    return frozenset(op for op in Op if first.value <= op.value <= last.value)


LEAVES = _span(Op.DATA, Op.IOTA)
ELEMENTWISE = _span(Op.NEG, Op.BITCAST)
TRANSCENDENTAL = _span(Op.EXP, Op.ATAN2)
FLOAT_ONLY = _span(Op.SQRT, Op.ATAN2)
UNARY = _span(Op.NEG, Op.ERFC)
BINARY = _span(Op.POW, Op.NE)
BITWISE = _span(Op.AND, Op.SHR)
COMPARISONS = _span(Op.LT, Op.NE)
VIEWS = _span(Op.RESHAPE, Op.CONCAT)
MARKERS = _span(Op.ALIAS, Op.CHECK)


def identity(combine: Op, dtype: DType) -> Scalar:
    """The value that a reduction with `combine` starts from."""
    lowest, highest = dtype.bounds
    return {Op.ADD: 0, Op.MUL: 1, Op.MAX: lowest, Op.MIN: highest}[combine]
