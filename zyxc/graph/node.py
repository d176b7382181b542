"""Nodes of the tensor graph, their types, and graph traversal."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Mapping
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, cast

from zyxc.errors import DTypeError, ShapeError
from zyxc.graph.dtypes import DType, Scalar, to_bits
from zyxc.graph.limits import MAX_AXES, MAX_BYTES, require_valid_type
from zyxc.graph.ops import BITWISE, COMPARISONS, FLOAT_ONLY, Op
from zyxc.graph.sizes.symbols import Real, Size, most

if TYPE_CHECKING:
    from zyxc.graph.host.memory import Contents

Shape: TypeAlias = tuple[int, ...]

next_serial = itertools.count().__next__
_MAX_PENDING = 1 << 30
_MAX_SAFE_ELEMENTS = MAX_BYTES // max(dtype.itemsize for dtype in DType)
_BOOL_OPS = COMPARISONS | {Op.AND, Op.OR, Op.XOR, Op.MAX, Op.MIN, Op.BARRIER}


class TensorType(NamedTuple):
    shape: Shape
    dtype: DType

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Node:
    """One value of a computation. It is immutable, except that it may cache that value.

    Nodes compare by identity, so that two equal computations stay two gradient sources. Operators
    are strict: operands share a shape and a dtype, and a Python scalar takes on the other side's.
    """

    __slots__ = (
        "attr",
        "device",
        "dtype",
        "inputs",
        "is_state",
        "op",
        "pending",
        "serial",
        "shape",
        "value",
    )

    def __init__(
        self, op: Op, inputs: tuple[Node, ...], shape: Shape, dtype: DType, attr: Any = None
    ) -> None:
        size = math.prod(shape)
        if type(size) is not int or len(shape) > MAX_AXES or not 0 < size <= _MAX_SAFE_ELEMENTS:
            require_valid_type(tuple(map(most, shape)), dtype)
        self.op = op
        self.inputs = inputs
        self.shape = shape
        self.dtype = dtype
        self.attr = attr
        self.value: Contents | None = None
        self.is_state = False  # Replays overwrite its value while nothing else holds it.
        # Inputs exist before their users, so sorting by serial is a topological order.
        self.serial: int = next_serial()
        device: str | None = None
        pending: float = 1
        for source in inputs:
            pending += source.pending
            device = device or source.device
        self.device: str | None = device
        # An upper bound on the unevaluated work and the memory that this node keeps alive.
        # It is -inf if the node depends on a placeholder, and so cannot be evaluated.
        self.pending: float = pending if pending < _MAX_PENDING else _MAX_PENDING

    def __repr__(self) -> str:
        return f"<{self.op.name} {type_text(self.shape, self.dtype)}>"

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def with_inputs(self, inputs: tuple[Node, ...]) -> Node:
        """The same operation on other inputs of the same shapes and dtypes."""
        return Node(self.op, inputs, self.shape, self.dtype, self.attr)

    def like(self, value: Node | Scalar) -> Node:
        """`value` itself if it is a node, else a constant of this node's shape and dtype."""
        return value if isinstance(value, Node) else constant(value, self.shape, self.dtype)

    def apply(self, op: Op, other: Node | Scalar | None = None) -> Node:
        """The unary or binary elementwise `op` on this node."""
        dtype = self.dtype
        if dtype.is_float:
            allowed = op not in BITWISE
        else:
            allowed = op not in FLOAT_ONLY if dtype.is_integer else op in _BOOL_OPS
        if not allowed:
            raise DTypeError(f"{op.name.lower()} is not defined on {dtype}; cast with .to() first")
        if other is None:
            return Node(op, (self,), self.shape, dtype)
        right = self.like(other)
        require_same_type(op.name.lower(), self, right)
        return Node(op, (self, right), self.shape, DType.Bool if op in COMPARISONS else dtype)

    def __neg__(self) -> Node:
        return self.apply(Op.NEG)

    def __add__(self, other: Node | Scalar) -> Node:
        return self.apply(Op.ADD, other)

    def __sub__(self, other: Node | Scalar) -> Node:
        return self.apply(Op.SUB, other)

    def __mul__(self, other: Node | Scalar) -> Node:
        return self.apply(Op.MUL, other)

    def __truediv__(self, other: Node | Scalar) -> Node:
        return self.apply(Op.DIV, other)

    def __rsub__(self, other: Scalar) -> Node:
        return self.like(other) - self

    def __rtruediv__(self, other: Scalar) -> Node:
        return self.like(other) / self

    def __and__(self, other: Node | Scalar) -> Node:
        return self.apply(Op.AND, other)

    def __or__(self, other: Node | Scalar) -> Node:
        return self.apply(Op.OR, other)

    def __xor__(self, other: Node | Scalar) -> Node:
        return self.apply(Op.XOR, other)

    def __rshift__(self, other: Node | Scalar) -> Node:
        return self.apply(Op.SHR, other)

    def __lt__(self, other: Node | Scalar) -> Node:
        return self.apply(Op.LT, other)

    def __le__(self, other: Node | Scalar) -> Node:
        return self.apply(Op.LE, other)

    def __gt__(self, other: Node | Scalar) -> Node:
        return self.like(other) < self

    def __ge__(self, other: Node | Scalar) -> Node:
        return self.like(other) <= self

    def equals(self, other: Node | Scalar) -> Node:
        return self.apply(Op.EQ, other)


def constant(value: Scalar, shape: Shape, dtype: DType) -> Node:
    if isinstance(value, Size | Real):
        scalar = _varying(value, dtype if dtype is DType.F64 else DType.F32)
        scalar = Node(Op.CAST, (scalar,), (), dtype) if scalar.dtype is not dtype else scalar
        ones = Node(Op.RESHAPE, (scalar,), (1,) * len(shape), dtype)
        return Node(Op.EXPAND, (ones,), shape, dtype) if shape else scalar
    return Node(Op.CONSTANT, (), shape, dtype, to_bits(value, dtype))


def _varying(value: Any, real: DType) -> Node:
    if isinstance(value, Size):
        return Node(Op.CONSTANT, (), (), DType.I64, +value)
    left, right = (constant(each, (), real) for each in value.operands)
    return (
        left.apply(Op.POW, right) if value.op is operator.pow else cast(Node, value.op(left, right))
    )


def type_text(shape: Shape, dtype: DType) -> str:
    """A shape and dtype as messages and listings write them: `F32[64, 10]`."""
    return f"{dtype}[{', '.join(map(str, shape))}]"


def require_same_type(name: str, left: Node, right: Node) -> None:
    if left.shape != right.shape:
        raise ShapeError(f"{name} needs equal shapes, got {left.shape} and {right.shape}")
    if left.dtype is not right.dtype:
        raise DTypeError(f"{name} needs equal dtypes, got {left.dtype} and {right.dtype}")


def ancestors(roots: Iterable[Node], stop: Callable[[Node], bool] | None = None) -> list[Node]:
    """`roots` and all that they depend on, in topological order, not going past a `stop` node."""
    seen = set(roots)
    waiting = list(seen)
    for node in waiting:
        if stop is None or not stop(node):
            for source in node.inputs:
                if source not in seen:
                    seen.add(source)
                    waiting.append(source)
    return topological_order(waiting)


def topological_order(nodes: Iterable[Node]) -> list[Node]:
    return sorted(nodes, key=attrgetter("serial"))


def substitute(roots: Iterable[Node], replacements: Mapping[Node, Node]) -> list[Node]:
    """Copies of `roots` in which each key of `replacements` is replaced by its value."""
    roots = list(roots)
    copies = dict(replacements)
    for node in ancestors(roots, replacements.__contains__):
        if node not in copies:
            copies[node] = node.with_inputs(tuple(copies[source] for source in node.inputs))
    return [copies[root] for root in roots]
