"""`scan`, `while_loop` and `cond`. Python runs a body once, and the plan repeats it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from zyxc.errors import DTypeError, ShapeError
from zyxc.graph import build, control
from zyxc.graph.control import Carry, parameter_like
from zyxc.graph.dtypes import DType
from zyxc.graph.editing import descendants
from zyxc.graph.node import Node, ancestors, constant, type_text
from zyxc.graph.ops import Op
from zyxc.graph.sizes.symbols import most
from zyxc.graph.transforms.batching import Batcher
from zyxc.tensor.axes import integer
from zyxc.tensor.handle import node_of
from zyxc.tensor.tracing.recording import thread
from zyxc.tensor.transforms.leaves import (
    adopts_dtype,
    leaves_of,
    nodes_of,
    require_alike,
    require_same_statics,
)
from zyxc.tensor.transforms.staging import Staged, finished, parameters_like, with_parameters

_MAX_HOISTED_GROWTH = 8  # times its operand, for a product of all iterations to be worth its memory


def scan(
    f: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
) -> Any:
    """Run `carry, y = f(carry, x)` for each `x` along the first axis of `xs`.

    Returns the last carry, and every `y` stacked in the order of `xs`.

    >>> import zyxc
    >>> total, sums = zyxc.scan(lambda c, x: (c + x, c + x), 0.0, zyxc.Tensor([1.0, 2.0, 3.0]))
    >>> total.item(), sums.tolist()
    (6.0, [1.0, 3.0, 6.0])
    """
    operands = nodes_of(xs, "xs")
    length = _length(operands, length)
    if length and any(recording.needs_primitives for recording in thread.open):
        return _unrolled(f, init, xs, operands, range(length)[:: -1 if reverse else 1])
    elements, ys = dict[str, Node](), None

    def step(carry: Any) -> tuple[Any, dict[str, Node]]:
        nonlocal ys
        elements.update({at: _element_like(node) for at, node in operands.items()})
        carry, ys = _pair(f(carry, with_parameters(xs, "xs", elements)))
        return carry, nodes_of(ys, "ys")

    body = _LoopBody("scan", "carry", step, init)
    if not most(length):
        empty = {at: constant(0, (0, *y.shape), y.dtype) for at, y in body.others.items()}
        return finished(init, "carry", body.firsts), finished(ys, "ys", empty)
    sequences = {elements[at]: operand for at, operand in operands.items()}
    sequences |= _hoisted_products(body, sequences, length)
    loop = control.loop(body.carries, sequences, body.constants, length, bool(reverse))
    stacks = {
        f"[1]{at.removeprefix('ys')}": control.stacked(loop, y) for at, y in body.others.items()
    }
    return body.finished(loop, (init, ys), stacks)


def while_loop(cond: Callable[[Any], Any], body: Callable[[Any], Any], init: Any) -> Any:
    """Run `state = body(state)` for as long as `cond(state)` is true, and return the last state.

    >>> import zyxc
    >>> zyxc.while_loop(lambda x: x < 100, lambda x: x * 2, zyxc.Tensor(3)).item()
    192
    """

    def step(state: Any) -> tuple[Any, dict[str, Node]]:
        given = nodes_of(state, "state")
        state = body(state)
        updates = nodes_of(state, "state", given)
        if any(at not in updates or updates[at].shape != x.shape for at, x in given.items()):
            return state, {}  # That is the error to raise, not whatever `cond` makes of it.
        return state, {"again": _predicate("while_loop", cond(finished(state, "state", updates)))}

    staged = _LoopBody("while_loop", "state", step, init)
    first = _predicate("while_loop", cond(finished(init, "state", staged.firsts)))
    carries = [Carry(parameter_like(first), first, staged.others["again"]), *staged.rebased()]
    return staged.finished(control.loop(carries, {}, staged.constants, None), (init,), {})[0]


def cond(
    pred: Any, true_fn: Callable[..., Any], false_fn: Callable[..., Any], *operands: Any
) -> Any:
    """`true_fn(*operands)` if `pred` is true, else `false_fn(*operands)`. Only that one runs.

    >>> import zyxc
    >>> x = zyxc.Tensor([1.0, -3.0])
    >>> zyxc.cond(x.sum() > 0, lambda x: x, lambda x: -x, x).tolist()
    [-1.0, 3.0]
    """
    predicate, shared, trees = _predicate("cond", pred), dict[Node, Node](), []

    def staged(function: Callable[..., Any]) -> Staged:
        def run() -> dict[str, Node]:
            trees.append(function(*operands))
            return nodes_of(trees[-1], "result")

        return Staged("cond", run, shared)

    branches = then, otherwise = staged(true_fn), staged(false_fn)
    for own, tree, other in ((then, trees[0], otherwise), (otherwise, trees[1], then)):
        for at, leaf in leaves_of(tree, "result").items():
            if at in other.results and adopts_dtype(leaf, other.results[at]):
                own.results[at] = constant(leaf, (), other.results[at].dtype)
    rule = "cond: the branches must return the same shapes and dtypes"
    require_alike(rule, then.results, otherwise.results, ("if true", "if false"))
    require_same_statics(rule, "result", *trees)
    state = {id(each.cell): each for branch in branches for each in branch.state}
    results = []
    for branch in branches:
        updates = {id(each.cell): each.update for each in branch.state}
        assigned = (updates.get(key, each.parameter) for key, each in state.items())
        results.append([*map(branch.results.__getitem__, then.results), *assigned])
    values = control.cond(predicate, then.captured | otherwise.captured, results)
    cells = [each.cell for each in state.values()]
    assigns = zip(cells, values[len(then.results) :], strict=True)
    return finished(trees[0], "result", dict(zip(then.results, values, strict=False)), assigns)


class _LoopBody:
    """`step` takes a carry, and gives the next one and other values by their paths."""

    def __init__(
        self, name: str, path: str, step: Callable[[Any], tuple[Any, dict[str, Node]]], init: Any
    ) -> None:
        self._path, self.firsts = path, nodes_of(init, path)
        rule = f"{name}: the {path} must keep its shapes and dtypes"
        parameters, others, returned = dict[str, Node](), list[str](), None

        def run() -> dict[str, Node]:
            nonlocal returned
            parameters.update(parameters_like(self.firsts))
            returned, more = step(with_parameters(init, path, parameters))
            others[:] = more
            return nodes_of(returned, path, parameters) | more

        staged = Staged(name, run)
        # A Python number, such as 0 for a sum, takes the dtype that the body gives it. That may
        # change what the body gives another.
        for _ in range(len(self.firsts)):
            retyped = nodes_of(init, path, staged.results)
            if all(x.dtype is self.firsts[at].dtype for at, x in retyped.items()):
                break
            self.firsts = retyped
            staged = Staged(name, run)
        self.others = {at: staged.results.pop(at) for at in others}
        require_alike(rule, self.firsts, staged.results, ("at first", "after one iteration"))
        require_same_statics(rule, path, init, returned)
        self._state, self.constants = staged.state, staged.captured
        self.carries = [
            Carry(parameters[at], x, staged.results[at]) for at, x in self.firsts.items()
        ]
        self.carries += [Carry(x, self.constants.pop(x), update) for _, x, update in staged.state]

    def rebased(self) -> list[Carry]:
        """The carries, starting from what the assigned tensors hold now."""
        own, state = self.carries[: len(self.firsts)], self._state
        return [*own, *(Carry(x, node_of(cell), update) for cell, x, update in state)]

    def finished(self, loop: Node, trees: tuple[Any, ...], others: Mapping[str, Node]) -> Any:
        """`trees` with the last carry as the first of them, and `others` in the rest."""
        start = len(loop.attr.updates) - len(self.carries)
        lasts = [control.result(loop, start + at) for at in range(len(self.carries))]
        paths = (f"[0]{at.removeprefix(self._path)}" for at in self.firsts)
        assigns = zip((each.cell for each in self._state), lasts[len(self.firsts) :], strict=True)
        return finished(trees, "", dict(zip(paths, lasts, strict=False)) | dict(others), assigns)


def _hoisted_products(
    body: _LoopBody, sequences: dict[Node, Node], length: int
) -> dict[Node, Node]:
    """A product of an element with a constant runs faster for all iterations at once."""
    # Only those that feed a carry: a scan over chunks may be there to bound the others' memory.
    nodes = ancestors(each.update for each in body.carries)
    streamed = descendants(sequences, nodes) - descendants(
        (x.parameter for x in body.carries), nodes
    )
    products = [
        node
        for node in nodes
        if node.op is Op.CONTRACT and node in streamed
        if len(own := [x for x in node.inputs if x in streamed]) == 1
        if most(node.size) <= _MAX_HOISTED_GROWTH * most(own[0].size)
    ]
    batch = Batcher(length, sequences, body.constants).run(ancestors(products))
    return {product: batch.full(product) for product in products}


def _unrolled(
    f: Callable[..., Any], carry: Any, xs: Any, operands: Mapping[str, Node], steps: range
) -> Any:
    """For a recording that has to see every op, as quantization's does."""
    carry, ys, parts = finished(carry, "", nodes_of(carry, "")), None, dict[int, dict[str, Node]]()
    for step in steps:
        rows = {at: build.narrow(x, 0, step, 1) for at, x in operands.items()}
        elements = {at: build.reshape(row, row.shape[1:]) for at, row in rows.items()}
        carry, ys = _pair(f(carry, finished(xs, "xs", elements)))
        parts[step] = {at: build.reshape(y, (1, *y.shape)) for at, y in nodes_of(ys, "ys").items()}
    stacks = {at: build.concat([parts[step][at] for step in sorted(parts)], 0) for at in parts[0]}
    return carry, finished(ys, "ys", stacks)


def _element_like(sequence: Node) -> Node:
    element = build.placeholder(0, sequence.shape[1:], sequence.dtype)
    element.device = sequence.device
    return element


def _length(sequences: Mapping[str, Node], given: int | None) -> int:
    lengths = {} if given is None else {"length": integer("scan", given)}
    for at, node in sequences.items():
        if not node.shape:
            raise ShapeError(
                f"scan runs along the first axis of xs, but {at} is a scalar; close over it"
            )
        lengths[at] = node.shape[0]
    first = next(iter(lengths.values()), -1)
    if first < 0 or any(length != first for length in lengths.values()):
        found = ", ".join(f"{at} is {length}" for at, length in lengths.items()) or "it has neither"
        raise ShapeError(
            f"scan needs one length, from `length` or the first axes of xs, but {found}"
        )
    return first


def _pair(result: Any) -> Sequence[Any]:
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise DTypeError(
            f"scan: the body must return (carry, y), got {type(result).__name__}; "
            "return (carry, None) if there is no y"
        )
    return result


def _predicate(name: str, value: Any) -> Node:
    node = nodes_of(value, "").get("")
    if node is None or node.size != 1:
        found = type_text(node.shape, node.dtype) if node else type(value).__name__
        raise ShapeError(f"{name} needs one truth value, got {found}; use any() or all()")
    node = build.reshape(node, ())
    return node if node.dtype is DType.Bool else node.apply(Op.NE, 0)
