"""Random loops, branches and repeated blocks. Each has steps of its own, which are its body."""

import collections
import functools
import operator
from unittest import mock

import zyxc
from tests.fuzz import idioms, primitives
from tests.fuzz.graphs import op
from zyxc import DType
from zyxc.graph import build, checks
from zyxc.graph.node import ancestors, constant
from zyxc.graph.ops import Op
from zyxc.graph.sizes.symbols import minimum, most, same, symbols_in, value_of
from zyxc.tensor.handle import node_of, view_of

_LONGEST_LOOP = 9


def _tensors(nodes):
    return list(map(view_of, nodes))


def _fitted(y, x):
    """The elements of `y`, cut short or repeated to the shape of `x`, and in its dtype."""
    if not (value_of(y.size) and most(x.size)):
        return x
    if symbols_in((y.size, x.size)) and not same(y.size, x.size):
        places = build.iota((x.size,), 0, DType.I32).apply(Op.REM, y.size)
        y = build.gather(build.reshape(y, (y.size,)), places, 0)
    elif y.size != x.size:
        rows = build.expand(build.reshape(y, (1, y.size)), (-(-x.size // y.size), y.size))
        y = build.narrow(build.reshape(rows, (rows.size,)), 0, 0, x.size)
    return build.cast(build.reshape(y, x.shape), x.dtype)


def _first(x, dtype):
    return _fitted(x, constant(0, (), dtype))


def _predicate(graph, x):
    """From one element, or at times from a sum, which rounding may leave open."""
    x = graph.as_number(x if x.size and not graph.one_in(3) else graph.leaf((), DType.F32))
    if graph.one_in(6):
        x = build.reduce(x, Op.ADD, range(len(x.shape)))
    return _first(x, x.dtype) > 0


def _firsts(graph, x):
    """The carries that a loop starts from. Some may be the same value."""
    others = range(graph.among(0, 0, 1, 1, 2))
    kinds = (graph.partner, graph.partner, lambda _: graph.among(*graph.values))
    return [*(graph.among(*kinds)(x) for _ in others), x]


def _updates(graph, carries, values, elements=()):
    """The last carry usually takes the body's result. The others often move, or stay."""
    updates = []
    for at, old in enumerate(carries):
        kinds = ["last", "merged", "swapped", "any", "same", "constant", "moved"]
        kind = graph.among(*kinds[:2] * 5 * (old is carries[-1]), *kinds)
        new = {
            "swapped": carries[at - 1],
            "any": graph.among(*values, *elements),
            "same": old,
            "constant": old.like(graph.number(old.dtype)),
            "moved": build.permute(old, reversed(range(len(old.shape)))),
        }.get(kind, values[-1])
        new = _fitted(new, old)
        updates.append(primitives.combined(graph, old, new) if kind == "merged" else new)
    return updates


def _sequence(graph, x, length):
    """Data, rows that are computed, or a view that does not lie row by row."""
    shape = (length, *graph.among(x.shape, x.shape, x.shape[1:], ()))
    graph.require_room(shape)
    kind = graph.among("leaf", "leaf", "computed", "transposed")
    if kind == "transposed":
        return build.permute(graph.leaf(shape[::-1], x.dtype), reversed(range(len(shape))))
    leaf = graph.leaf(shape, x.dtype)
    return _fitted(graph.among(*graph.values), leaf) if kind == "computed" else leaf


def _kept(graph, results):
    """The last of `results`. Some of the others are dropped, and at times all have gradients."""
    *others, last = results
    graph.values += [each for each in others if not graph.one_in(4)]
    if graph.one_in(4):
        idioms.train(graph, functools.reduce(_joined, results[-2:]))
    return last


def _joined(y, x):
    return x + _fitted(y, x) if x.dtype.is_float else y


@op(1)
def check(graph, x):
    """It fails for about one value in eight, and so in a later iteration at times."""
    failed = _first(x, DType.F32).apply(Op.EQ, 2)
    return checks.check(x, failed, IndexError, "fuzz")


@op(3, bodies=1)
def loop(graph, x, body):
    length, reverse = graph.among(2, 3, 3, 1, 4, 5, 2, 3, 1, 0), graph.one_in(3)
    if graph.symbols and graph.one_in(2):
        length = minimum(graph.varying_size(), _LONGEST_LOOP)
    sequences = [_sequence(graph, x, length) for _ in range(graph.among(0, 1, 1, 2))]

    def step(carries, elements):
        carries, elements = list(map(node_of, carries)), list(map(node_of, elements))
        start = carries[-1]
        for element in elements[:1]:
            mixed = primitives.combined(graph, start, _fitted(element, start))
            start = graph.among(mixed, mixed, element, start)
        values = graph.nested(body, [*carries, *elements, start])
        updates = _updates(graph, carries, values, elements)
        ys = [graph.among(*values[::-1], *updates, x) for _ in range(graph.among(0, 1, 1, 2))]
        for y in ys:
            graph.require_room((length, *y.shape))
        return _tensors(updates), _tensors(ys)

    firsts = [] if sequences and graph.one_in(12) else _firsts(graph, x)
    if not firsts:
        step = functools.partial(_mapped, graph, body, length)
    lasts, stacks = zyxc.scan(step, _tensors(firsts), _tensors(sequences), length, reverse)
    results = list(map(node_of, (*stacks, *lasts)))
    return _kept(graph, graph.among(results, results[::-1]))


def _mapped(graph, body, length, carries, elements):
    y = graph.nested(body, list(map(node_of, elements)))[-1]
    graph.require_room((length, *y.shape))
    return carries, _tensors([y])


@op(1, bodies=1)
def while_loop(graph, x, body):
    """A count bounds it. The values may end it sooner."""
    most = build.cast(graph.indices((), 4, DType.U8), DType.I32).apply(Op.MIN, 4)
    most, reads_values = graph.among(most, most, most.like(2), most.like(0)), graph.one_in(3)

    def goes_on(state):
        count, *_, last = map(node_of, state)
        if reads_values:
            return view_of((count < most) & (_first(last, DType.F32) < 1))
        return view_of(count < most)

    def step(state):
        count, *carries = map(node_of, state)
        values = graph.nested(body, [count, *carries])
        return _tensors([count + 1, *_updates(graph, carries, values)])

    lasts = zyxc.while_loop(goes_on, step, _tensors([most.like(0), *_firsts(graph, x)]))
    return _kept(graph, list(map(node_of, lasts)))


@op(2, bodies=2)
def branch(graph, x, *bodies):
    predicate, operands = _predicate(graph, x), _firsts(graph, x)

    def side(body):
        return _tensors(_updates(graph, operands, graph.nested(body, operands)))

    results = zyxc.cond(view_of(predicate), *(functools.partial(side, body) for body in bodies))
    return _kept(graph, list(map(node_of, results)))


@op(2, bodies=1)
def checkpoint(graph, x, body):
    """With its gradient, most of the time."""
    source = graph.tensor_of(x)
    y = node_of(zyxc.checkpoint(lambda x: view_of(graph.nested(body, [node_of(x)])[-1]))(source))
    graph.values.append(y)
    is_connected = x in ancestors([y], build.is_detached)
    if is_connected and x.dtype.is_float and y.dtype.is_float and not graph.one_in(4):
        return next(iter(idioms.gradients(graph, y * y, [source])), y)
    return y


@op(4, bodies=1)
def repeat(graph, x, body):
    """One block several times: in a chain like layers, or side by side like heads."""
    count, kind = graph.among(2, 3, 3, 4), graph.among("chain", "residual", "parallel", "rows")
    weights = _Weights(graph, count)
    rows = _sequence(graph, x, count) if kind == "rows" else None
    results, state = [], []
    for number in range(count):
        known, weights.copy = len(graph.state), number
        start = _row(rows, number) if rows else x
        with mock.patch.object(graph, "tensor", weights.tensor):
            values = graph.nested(body, [start])
        # Out of sight, so that the next copy makes the same choices.
        graph.state[known:], state = [], state + graph.state[known:]
        results.append(values[-1])
        if kind in ("chain", "residual"):
            y = _fitted(values[-1], x)
            results[-1] = x = x + y if kind == "residual" and x.dtype is not DType.Bool else y
    graph.state += state
    alike = {(y.shape, y.dtype) for y in results} == {(results[0].shape, DType.F32)}
    if alike and graph.one_in(3):
        results = [functools.reduce(operator.add, results)]
    return _kept(graph, results)


def _row(stack, number):
    return build.reshape(build.narrow(stack, 0, number, 1), stack.shape[1:])


class _Weights:
    """Each tensor that a block asks for is its copy's own, shared, or a slice of a shared one."""

    def __init__(self, graph, count):
        self._graph, self._count, self._new = graph, count, graph.tensor
        self._kinds = [graph.among("own", "own", "shared", "row", "columns") for _ in range(3)]
        self._asked, self._shared, self.copy = collections.Counter(), {}, 0

    def tensor(self, shape, dtype, role=None):
        self._asked[self.copy] += 1
        number, may_slice = self._asked[self.copy], role is None and shape
        kind, role = self._kinds[number % 3], self._graph.role() if role is None else role
        if kind == "own" or (kind != "shared" and not may_slice):
            return self._new(shape, dtype, role)
        whole = shape
        if kind != "shared":
            whole = (
                (self._count, *shape) if kind == "row" else (*shape[:-1], self._count * shape[-1])
            )
        key = number, whole, dtype, id(role)
        if key not in self._shared:
            self._shared[key] = self._new(whole, dtype, role)
        if kind == "shared":
            return self._shared[key]
        node, axis = node_of(self._shared[key]), len(shape) - 1
        if kind == "row":
            return view_of(_row(node, self.copy))
        return view_of(build.narrow(node, axis, self.copy * shape[-1], shape[-1]))
