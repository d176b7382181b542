"""Vectorization (`vmap`): a rule for each primitive. The batch is always a new first axis."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

from zyxc.errors import TapeError
from zyxc.graph import build, control
from zyxc.graph.control import Carry, Cond, Loop
from zyxc.graph.dtypes import DType
from zyxc.graph.editing import descendants
from zyxc.graph.inline import Inline, inlined
from zyxc.graph.node import Node, ancestors, constant
from zyxc.graph.ops import ELEMENTWISE, Call, Contraction, Op
from zyxc.graph.sizes.symbols import most, same
from zyxc.graph.transforms.gradients import checkpointed, with_gradient


class Batcher:
    """Copies a graph with a batch axis on every value that depends on a `mapped` node.

    `shared` replaces nodes by others with no batch axis. `active` says which members of the batch
    really run this graph, as under a branch; checks and loops ignore the others.
    """

    def __init__(
        self,
        size: int,
        mapped: Mapping[Node, Node],
        shared: Mapping[Node, Node] | None = None,
        active: Node | None = None,
    ) -> None:
        self.size, self.active = size, active
        self._mapped, self._shared = dict(mapped), dict(shared or {})
        self.calls: dict[object, Mapping[int, Node]] = {}  # one batched call for all its results

    def run(self, history: Sequence[Node]) -> Batcher:
        results = control.results_by_control(history)
        for node in history:
            if node not in self._mapped and node not in self._shared:
                self._visit(node, results.get(node, ()))
        return self

    def is_mapped(self, node: Node) -> bool:
        return node in self._mapped

    def value(self, node: Node) -> Node:
        """The copy of `node`, with a batch axis only if it is mapped."""
        return self._mapped.get(node) or self._shared.get(node, node)

    def full(self, node: Node) -> Node:
        """The copy of `node`, with a batch axis in any case."""
        return build.expand(self.value(node), (self.size, *node.shape))

    def _visit(self, node: Node, results: Sequence[Node]) -> None:
        if not (any(map(self.is_mapped, node.inputs)) or (self.active and _may_fail(node))):
            inputs = tuple(map(self.value, node.inputs))
            self._shared[node] = node if inputs == node.inputs else node.with_inputs(inputs)
        elif isinstance(node.attr, Inline):
            self._mapped[node] = self.full(inlined(node, node.inputs, self._inlined_step))
        elif node.op is Op.CONTROL:
            if not isinstance(node.attr, Loop | Cond):
                raise TapeError("vmap cannot batch a loaded tape that has a loop or a branch")
            rule = _loop if isinstance(node.attr, Loop) else _cond
            for old, new in zip(results, rule(self, node, results), strict=True):
                (self._shared if len(new.shape) == len(old.shape) else self._mapped)[old] = new
        else:
            self._mapped[node] = BATCHING_RULES[node.op](self, node)

    def _inlined_step(self, step: Any, inputs: tuple[Node, ...]) -> Node:
        copy: Node = step.with_inputs(inputs)
        self._visit(copy, ())
        return copy

    def same_op(self, node: Node, attr: object) -> Node:
        inputs = tuple(map(self.full, node.inputs))
        return Node(node.op, inputs, (self.size, *node.shape), node.dtype, attr)


def _may_fail(node: Node) -> bool:
    return node.op in (Op.CHECK, Op.CONTROL)


def summed_over_batch(node: Node) -> Node:
    """The sum over the first axis. A product takes it in, so that its terms are never stored."""
    shape, keeps_batch = node.shape[1:], all(same(x.shape[:1], node.shape[:1]) for x in node.inputs)
    if node.op is Op.CONTRACT and 0 in node.attr.batch:
        (left, right), labels = node.inputs, range(1, len(node.shape))
        return build.contract(left, node.attr.left, right, node.attr.right, labels)
    if node.op is Op.PERMUTE and node.attr[0] == 0:
        return build.permute(summed_over_batch(node.inputs[0]), [x - 1 for x in node.attr[1:]])
    if node.op in (Op.ALIAS, Op.RESHAPE) and keeps_batch:
        return Node(node.op, tuple(map(summed_over_batch, node.inputs)), shape, node.dtype)
    return build.reduce(node, Op.ADD, [0])


def _same_attribute(batch: Batcher, node: Node) -> Node:
    return batch.same_op(node, node.attr)


def _next_axis(batch: Batcher, node: Node) -> Node:
    return batch.same_op(node, node.attr._replace(axis=node.attr.axis + 1))


def _checkpoint(batch: Batcher, node: Node) -> Node:
    value, *sources = node.inputs
    return checkpointed(batch.full(value), map(batch.value, sources))


def _permute(batch: Batcher, node: Node) -> Node:
    return batch.same_op(node, (0, *(axis + 1 for axis in node.attr)))


def _reduce(batch: Batcher, node: Node) -> Node:
    return batch.same_op(node, node.attr._replace(axes=tuple(x + 1 for x in node.attr.axes)))


def _contract(batch: Batcher, node: Node) -> Node:
    labels = [
        ("batch", *own) if batch.is_mapped(operand) else own
        for operand, own in zip(node.inputs, node.attr, strict=True)
    ]
    attr = Contraction.of(labels[0], labels[1], ["batch", *range(len(node.shape))])
    inputs = tuple(map(batch.value, node.inputs))
    return Node(Op.CONTRACT, inputs, (batch.size, *node.shape), node.dtype, attr)


def _gather(batch: Batcher, node: Node) -> Node:
    (table, indices), axis = node.inputs, node.attr
    if batch.is_mapped(table):
        return batch.same_op(node, axis + 1)
    # One longer gather, so that the table's gradient is not a table for each member.
    beside = move_axis(batch.full(indices), 0, axis)
    joined = build.reshape(beside, build.resized(node.shape, axis, batch.size * node.shape[axis]))
    found = build.gather(batch.value(table), joined, axis)
    return move_axis(build.reshape(found, beside.shape), axis, 0)


def _call(batch: Batcher, node: Node) -> Node:
    """A routine works on the last axes, but for the sort, whose parameter is its axis."""
    return batch.same_op(node, Call(node.attr.routine, tuple(x + 1 for x in node.attr.parameters)))


def _check(batch: Batcher, node: Node) -> Node:
    """It fails if any active member does, with the details of the last of those."""
    value, failed, *details = map(batch.full, node.inputs)
    failed = failed & batch.active if batch.active else failed
    inputs = value, build.reduce(failed, Op.MAX, [0]), *(_of_last(failed, x) for x in details)
    return Node(Op.CHECK, inputs, value.shape, value.dtype, node.attr)


def _of_last(chosen: Node, x: Node) -> Node:
    """`x` for the last member that is `chosen`, or for the first if none is."""
    if not most(chosen.size):
        return constant(0, x.shape[1:], x.dtype)
    last = build.reduce(build.where(chosen, build.iota(chosen.shape, 0, DType.I64), 0), Op.MAX, [0])
    return build.reshape(build.gather(x, build.expand(last, (1, *x.shape[1:])), 0), x.shape[1:])


def _custom_gradient(batch: Batcher, node: Node) -> Node:
    value, *sources = node.inputs
    size, custom = batch.size, node.attr
    is_mapped = [True, True, *map(batch.is_mapped, sources)]
    models = [control.parameter_like(each) for each in (node, node, *sources)]

    def rule(*arguments: Node) -> list[Node | None]:
        single = list(map(control.parameter_like, models))
        parts = custom(*single)
        mapped, shared = (
            {x: y for x, y, flag in zip(single, arguments, is_mapped, strict=True) if flag is kind}
            for kind in (True, False)
        )
        inner = Batcher(size, mapped, shared).run(ancestors(filter(None, parts)))
        return [
            part and (inner.full(part) if flag else summed_over_batch(inner.full(part)))
            for part, flag in zip(parts, is_mapped[2:], strict=False)
        ]

    inputs = batch.full(value), *map(batch.value, sources)
    return Node(node.op, inputs, inputs[0].shape, node.dtype, rule)


def _call_site(batch: Batcher, node: Node) -> Node:
    """A new call of the pattern if its kernel can take the batch, and else just the batched ops."""
    (value, *inputs), (callee, position, batched) = node.inputs, node.attr
    mapped, key = list(map(batch.is_mapped, inputs)), (callee, *inputs)
    if key not in batch.calls and any(mapped) and not batch.active:
        batch.calls[key] = batched(batch.size, list(map(batch.value, inputs)), mapped)
    return batch.calls.get(key, {}).get(position) or batch.full(value)


def move_axis(x: Node, source: int, destination: int) -> Node:
    order = [axis for axis in range(len(x.shape)) if axis != source]
    order.insert(destination, source)
    return build.permute(x, order)


def _select(active: Node, then: Node, otherwise: Node) -> Node:
    return build.where(build.broadcast_along(active, [0], then.shape), then, otherwise)


def _body_batcher(
    batch: Batcher, parameters: Iterable[Node], mapped: Collection[Node], active: Node | None
) -> Batcher:
    wider = {
        x: build.placeholder(0, (batch.size, *x.shape), x.dtype) for x in parameters if x in mapped
    }
    return Batcher(batch.size, wider, active=active)


def _loop(batch: Batcher, node: Node, results: Sequence[Node]) -> list[Node]:
    body: Loop = node.attr
    history = body.history([*body.updates, *control.stacked_values(results)])
    operands = dict(zip(body.parameters, node.inputs, strict=True))
    mapped = {x for x, operand in operands.items() if batch.is_mapped(operand)}
    # Where members stop at different times, each needs a state of its own.
    is_ragged = body.length is None and batch.active is not None
    while True:
        forced = filter(_may_fail, history if batch.active else ())
        reached = descendants([*mapped, *forced], history)
        is_ragged |= body.length is None and not reached.isdisjoint(
            [*body.updates[:1], body.carries[0]]
        )
        more = {
            x for x, y in zip(body.carries, body.updates, strict=True) if is_ragged or y in reached
        }
        if more <= mapped:
            break
        mapped |= more
    inner = _body_batcher(batch, body.parameters, mapped, None)
    constants = {inner.value(x): batch.value(operands[x]) for x in body.constants}
    if is_ragged:
        inner.active = inner.value(body.carries[0])
    elif batch.active:
        inner.active = control.parameter_like(batch.active)
        constants[inner.active] = batch.active
    inner.run(history)
    carries = [
        Carry(inner.value(x), batch.full(operands[x]), inner.full(update))
        if x in mapped
        else Carry(x, batch.value(operands[x]), inner.value(update))
        for x, update in zip(body.carries, body.updates, strict=True)
    ]
    if is_ragged:
        carries = _while_any(carries, batch.active)
    sequences = {
        inner.value(x): move_axis(batch.value(operands[x]), 0, 1 if x in mapped else 0)
        for x in body.elements
    }
    wider = control.loop(carries, sequences, constants, body.length, body.reverse)

    def renewed(key: int | Node) -> Node:
        if isinstance(key, int):
            return control.result(wider, key + is_ragged)
        values = control.stacked(wider, inner.value(key))
        return move_axis(values, 1, 0) if inner.is_mapped(key) else values

    return [renewed(each.attr) for each in results]


def _while_any(carries: Sequence[Carry], active: Node | None) -> list[Carry]:
    """A loop that runs until every member has stopped, and keeps the state of those that have."""
    running = carries[0].parameter
    held = [each._replace(update=_select(running, each.update, each.parameter)) for each in carries]
    if active:
        held[0] = held[0]._replace(first=held[0].first & active)
    first, update = (build.reduce(each, Op.MAX, [0]) for each in held[0][1:])
    return [Carry(control.parameter_like(first), first, update), *held]


def _branch_batcher(batch: Batcher, operands: Mapping[Node, Node], active: Node) -> Batcher:
    """All members compute a branch, but a NaN of those not `active` must reach no gradient.

    So they compute on a copy of an active member's operands. Masking their gradients would not do:
    that of a shared operand is summed over the batch first.
    """
    mapped, shared = {}, {}
    for parameter, operand in operands.items():
        x = batch.value(operand)
        if batch.is_mapped(operand):
            stand_in = build.expand(_of_last(active, build.detach(x)), x.shape)
            mapped[parameter] = _select(active, x, stand_in)
        elif x.dtype.is_float:
            is_used = build.expand(build.reduce(active, Op.MAX, [0]), x.shape)
            shared[parameter] = with_gradient(x, [x, is_used], _masked_gradient)
        else:
            shared[parameter] = x
    return Batcher(batch.size, mapped, shared, active)


def _masked_gradient(g: Node, _: Node, x: Node, mask: Node) -> list[Node]:
    return [build.where(mask, g, 0)]


def _cond(batch: Batcher, node: Node, results: Sequence[Node]) -> list[Node]:
    body: Cond = node.attr
    branches = [[branch[each.attr] for each in results] for branch in body.branches]
    operands = dict(zip(body.parameters[1:], node.inputs[1:], strict=True))
    mapped = {x for x, operand in operands.items() if batch.is_mapped(operand)}
    predicate = batch.value(node.inputs[0])
    if batch.is_mapped(node.inputs[0]):
        both = []
        for branch, taken in zip(branches, (predicate, predicate ^ True), strict=True):
            inner = _branch_batcher(
                batch, operands, taken & batch.active if batch.active else taken
            )
            both.append(map(inner.run(body.history(branch)).full, branch))
        return [_select(predicate, *pair) for pair in zip(*both, strict=True)]
    inner = _body_batcher(
        batch, operands, mapped, batch.active and control.parameter_like(batch.active)
    )
    inner.run(body.history(x for branch in branches for x in branch))
    constants = {inner.value(x): batch.value(operand) for x, operand in operands.items()}
    if inner.active and batch.active:
        constants[inner.active] = batch.active
    pairs = [
        list(map(inner.full if any(map(inner.is_mapped, pair)) else inner.value, pair))
        for pair in zip(*branches, strict=True)
    ]
    return control.cond(predicate, constants, zip(*pairs, strict=True))


BATCHING_RULES: dict[Op, Callable[[Batcher, Node], Node]] = {
    **dict.fromkeys([*ELEMENTWISE, Op.RESHAPE, Op.EXPAND, Op.ALIAS, Op.DETACH], _same_attribute),
    **dict.fromkeys([Op.SLICE, Op.PAD, Op.WINDOW, Op.SCAN, Op.SCATTER], _next_axis),
    Op.PERMUTE: _permute,
    Op.CONCAT: lambda batch, node: batch.same_op(node, node.attr + 1),
    Op.REDUCE: _reduce,
    Op.CONTRACT: _contract,
    Op.GATHER: _gather,
    Op.CALL: _call,
    Op.CALL_SITE: _call_site,
    Op.CHECKPOINT: _checkpoint,
    Op.CHECK: _check,
    Op.CUSTOM_GRADIENT: _custom_gradient,
}
