"""Recording a case on a tape: its tensors, and the operands that its ops ask for."""

import math

import numpy as np

from tests.fuzz.cases import Choices
from zyxc import DType, Tensor
from zyxc.graph import build
from zyxc.graph.node import ancestors, next_serial
from zyxc.graph.sizes.symbols import Size, Symbol, exact_quotient, most, same, symbols_in, value_of
from zyxc.tensor.handle import node_of, view_of
from zyxc.tensor.ops.dynamic import with_shape

_SMALL = (2, 1, 1, 2, 3, 3, 4, 5, 6, 7, 8, 9, 12, 16, 17, 33)
_LARGE = (2, 1, 3, 5, 15, 24, 31, 32, 48, 64, 65, 100, 129, 257, 300, 1031)
_MOST_ELEMENTS, _MOST_AXES = 40_000, 5
_MOST_VARYING_NODES = 300  # With their masks, the few larger programs would take most of the time.
_MOST_DIFFERENTIATED_NODES = 2_000
_DTYPES = (*[DType.F32] * 12, DType.F64, DType.BF16, DType.I32, *DType)
_INDEX_DTYPES = (DType.I64, DType.I32, *(dtype for dtype in DType if dtype.is_integer))
_WHOLE_CONSTANTS = (1, 0, -1, 2, 3, 7, 0, 1)
_CONSTANTS = (1, 0.0, -0.0, -1, 2, 0.5, 3, 0.1, 0.0, 1, math.inf, -math.inf, math.nan)


def op(weight, bodies=0):
    """An op takes a Graph, a node and its bodies. It gives a node, or None if it does not apply."""

    def weighted(function):
        function.weight = weight  # how often it is drawn
        function.bodies = bodies
        return function

    return weighted


class TooLarge(Exception):
    pass


def _symbols(choices, is_large):
    """An example is at or near the bound, so that most ops apply."""
    symbols = []
    for name in "abc"[: choices.among(1, 2, 2, 3)]:
        high = choices.among(*(n for n in (_LARGE if is_large else _SMALL) if n > 1))
        low = 0 if choices.one_in(16) else 1
        symbols.append(Symbol(name, low, high, max(1, high - choices.among(0, 1, high // 2))))
    return symbols


def _elements(shape):
    return math.prod(max(most(size), 1) for size in shape)


class Graph(Choices):
    """Its choices are those of the step that is being recorded."""

    def __init__(self, case, tape, ops):
        super().__init__(case.start)
        self.tape, self.is_large, self._ops = tape, case.is_large, ops
        self.inputs, self.state, self.held = [], [], []
        self.limits = {}  # for each tensor of indices, by identity, the size that they index
        self._assigned = []
        self.symbols = _symbols(Choices(case.bounds), case.is_large) if case.bounds else []
        for symbol in self.symbols:  # Others may have only sizes that follow from it.
            self.tensor((Size.of(symbol),), DType.U8)
        began = next_serial()
        self.values = [self.leaf(self._shape(), self.dtype(), self.among(self.inputs, None))]
        for step in case.steps:
            if not self.symbols or next_serial() - began < _MOST_VARYING_NODES:
                self._record(*step)

    def nested(self, steps, given):
        """`given`, and what `steps` make of them and of the values so far. Only they see these."""
        outer, choices = self.values, self._bytes
        self.values = [*outer, *given]
        for step in steps:
            self._record(*step)
        values, self.values, self._bytes = self.values[len(outer) :], outer, choices
        return values

    def _record(self, name, choices, *bodies):
        self.refill(choices)
        x = self.among(*self.values[-1:] * 3 * len(self.values), *self.values)
        try:
            result = self._ops[name](self, x, *bodies)
            if result is not None:
                self.require_room(result.shape)
                self.values.append(result)
        except TooLarge:
            pass

    def require_room(self, shape):
        if _elements(shape) > _MOST_ELEMENTS or len(shape) > _MOST_AXES:
            raise TooLarge

    def require_room_for_gradient(self, target):
        """Each gradient nearly triples a graph, and repeated blocks take gradients of gradients."""
        if len(ancestors([target])) > _MOST_DIFFERENTIATED_NODES:
            raise TooLarge

    def outputs(self):
        """Every value that nothing reads, and at times one that something does."""
        read = {x for node in ancestors([*self.values, *self._assigned]) for x in node.inputs}
        unread = [value for value in self.values if value not in read]
        extra = [self.among(*self.values)] * self.one_in(3)
        return list(map(view_of, [*unread, *extra] or self.values[-1:]))

    def size(self):
        if self.symbols and self.one_in(2):
            return self.varying_size()
        return 0 if self.one_in(64) else self.among(*(_LARGE if self.is_large else _SMALL))

    def varying_size(self):
        return Size.of(self.among(*self.symbols))

    def _shape(self):
        shape = [self.size() for _ in range(self.among(1, 0, 1, 2, 2, 2, 2, 2, 2, 3, 3, 3, 4))]
        if self.symbols and not symbols_in(shape):
            shape[:1] = [self.varying_size()]
        while _elements(shape) > _MOST_ELEMENTS:
            size = max(shape, key=most)
            shape[shape.index(size)] = most(size) // 3
        return tuple(shape)

    def dtype(self):
        return self.among(*_DTYPES)

    def axis(self, x):
        return len(x.shape) - 1 - self.below(len(x.shape))

    def tensor(self, shape, dtype, role=None):
        """An input, an invariant tensor or one that may become state. Its values come later."""
        self.require_room(shape)
        tensor = Tensor(np.zeros(tuple(map(value_of, shape)), dtype.numpy))
        if symbols_in(shape):  # Only an input can be of another size on each replay.
            tensor, role = view_of(with_shape(tensor, tuple(shape))), self.inputs
        tensor._created_at = -1  # Even if a body makes it, it outlives that body.
        (self.role() if role is None else role).append(tensor)
        return tensor

    def tensor_of(self, node):
        """A tape differentiates with respect to a tensor from outside only by that very tensor."""
        captures = self.tape._recording._captures.values()
        tensors = (cell() for cell, alias in captures if alias is node)
        return next((each for each in tensors if each is not None), view_of(node))

    def role(self):
        return self.among(self.inputs, self.held, self.state)

    def leaf(self, shape, dtype, role=None):
        return node_of(self.tensor(shape, dtype, role))

    def indices(self, shape, limit, dtype=None):
        dtype = dtype or self.among(*_INDEX_DTYPES)
        tensor = self.tensor(shape, dtype, self.among(self.inputs, self.held))
        self.limits[id(tensor)] = limit
        return node_of(tensor)

    def assign(self, tensor, value):
        tensor.assign(view_of(value))
        self._assigned.append(value)

    def number(self, dtype):
        if dtype is DType.Bool:
            return self.one_in(2)
        return self.among(*(_CONSTANTS if dtype.is_float else (*_WHOLE_CONSTANTS, *dtype.bounds)))

    def earlier(self, x):
        """Another value with as many elements if there is one, in the shape and dtype of `x`."""
        y = self.among(
            *[y for y in self.values[::-1] if same(y.size, x.size) and y is not x] or [x]
        )
        if self.one_in(3):
            y = build.permute(y, reversed(range(len(y.shape))))
        return build.cast(build.reshape(y, x.shape), x.dtype)

    def broadcast(self, x, role=None):
        shape = tuple(self.among(size, 1) for size in x.shape)
        return build.expand(self.leaf(shape, x.dtype, role), x.shape)

    def partner(self, x):
        """A second operand for `x`."""
        kind = self.among("number", "number", *["earlier", "broadcast"] * 3, "leaf", "self", "iota")
        if kind == "number" and self.symbols and self.one_in(3):
            return x.like(self.varying_size())
        if kind == "earlier":
            return self.earlier(x)
        if kind == "broadcast":
            return self.broadcast(x)
        if kind == "leaf":
            return self.leaf(x.shape, x.dtype)
        if kind == "iota" and x.shape:
            return build.cast(build.iota(x.shape, self.axis(x), DType.I32), x.dtype)
        return x if kind == "self" else x.like(self.number(x.dtype))

    def as_float(self, x):
        return x if x.dtype.is_float else build.cast(x, DType.F32)

    def as_number(self, x):
        return build.cast(x, DType.I32) if x.dtype is DType.Bool else x

    def with_rank(self, x, rank):
        """`x` with axes merged or split until it has `rank`."""
        shape = list(x.shape)
        while len(shape) > rank:
            shape[:2] = [shape[0] * shape[1]]
        while len(shape) < rank:
            at, size = max(enumerate(shape), key=lambda each: most(each[1]), default=(0, 1))
            factors = (*range(1, 40), *map(Size.of, symbols_in(size)))
            factor = self.among(*(n for n in factors if exact_quotient(size, n) is not None))
            shape[at : at + 1] = [factor, size // factor] if shape else [1]
        return build.reshape(x, tuple(shape))

    def with_fixed_axis(self, x, axis):
        return build.pad(x, axis, 0, most(x.shape[axis]) - x.shape[axis])

    def with_axis(self, x):
        x = x if x.shape else self.with_rank(x, 1)
        return x, self.axis(x)
