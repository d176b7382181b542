"""Nodes of the tensor graph, and the ways to walk them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from operator import attrgetter
from typing import TYPE_CHECKING, Any, TypeAlias

from zyxc.errors import DTypeError, ShapeError
from zyxc.graph.dtypes import DType, Scalar, to_bits
from zyxc.graph.limits import MOST_AXES, MOST_BYTES, require_form
from zyxc.graph.ops import BITWISE, COMPARISONS, FLOAT_ONLY, Op

if TYPE_CHECKING:
    from zyxc.graph.memory import Contents

Shape: TypeAlias = tuple[int, ...]

next_serial = itertools.count().__next__
_PENDING_CEILING = 1 << 30
_SURELY_FITS = MOST_BYTES // max(dtype.itemsize for dtype in DType)
_BOOL_OPS = COMPARISONS | {Op.AND, Op.OR, Op.XOR, Op.MAX, Op.MIN}


class Node:
    """One value of a computation. What it means never changes; it may come to cache that value.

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
        if len(shape) > MOST_AXES or not 0 < math.prod(shape) <= _SURELY_FITS:
            require_form(shape, dtype)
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
        pending = 1
        for source in inputs:
            pending += source.pending
            device = device or source.device
        self.device: str | None = device
        # An upper bound on the work and memory that this node keeps waiting.
        self.pending: int = pending if pending < _PENDING_CEILING else _PENDING_CEILING

    def __repr__(self) -> str:
        return f"<{self.op.name} {form(self.shape, self.dtype)}>"

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def over(self, inputs: tuple[Node, ...]) -> Node:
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
        require_alike(op.name.lower(), self, right)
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
    return Node(Op.CONSTANT, (), shape, dtype, to_bits(value, dtype))


def form(shape: Shape, dtype: DType) -> str:
    """A shape and dtype as messages and listings write them: `F32[64, 10]`."""
    return f"{dtype}[{', '.join(map(str, shape))}]"


def require_alike(name: str, left: Node, right: Node) -> None:
    if left.shape != right.shape:
        raise ShapeError(f"{name} needs equal shapes, got {left.shape} and {right.shape}")
    if left.dtype is not right.dtype:
        raise DTypeError(f"{name} needs equal dtypes, got {left.dtype} and {right.dtype}")


def ancestors(roots: Iterable[Node], stop: Callable[[Node], bool] | None = None) -> list[Node]:
    """`roots` and all that they depend on, oldest first, not looking behind a `stop` node."""
    seen = set(roots)
    waiting = list(seen)
    for node in waiting:
        if stop is None or not stop(node):
            for source in node.inputs:
                if source not in seen:
                    seen.add(source)
                    waiting.append(source)
    return by_age(waiting)


def by_age(nodes: Iterable[Node]) -> list[Node]:
    return sorted(nodes, key=attrgetter("serial"))


def substitute(roots: Iterable[Node], replacements: Mapping[Node, Node]) -> list[Node]:
    """Copies of `roots` that read each replacement where the originals read its key."""
    roots = list(roots)
    copies = dict(replacements)
    for node in ancestors(roots, replacements.__contains__):
        if node not in copies:
            copies[node] = node.over(tuple(copies[source] for source in node.inputs))
    return [copies[root] for root in roots]
