"""Slices, gathers and diagonals move before the work that they select from.

Demand flows backwards, as in a liveness analysis. A value is computed in part only if none of its
users needs all of it, so no work is repeated.
"""

import math
from collections.abc import Iterator

from zyxc.graph import build
from zyxc.graph.dtypes import DType
from zyxc.graph.node import Node, Shape, ancestors
from zyxc.graph.ops import ELEMENTWISE, VIEWS, Op
from zyxc.rewrites.rules.graph import Graph, Pair
from zyxc.rewrites.rules.products.selections import (
    Digit,
    Pick,
    Selection,
    axes_of,
    batched,
    clamped,
    first_along,
    lengths,
    operand_selections,
    remainder,
    selected,
    slope,
)

_Moves = dict[tuple[Node, Selection], list[Selection]]  # to what it reads of each operand
_ALL: Selection = ()
_SELECTORS = (Op.SLICE, Op.GATHER)
# Beyond these, a few more kernels of odd sizes cost about as much as is saved.
_MAX_SHARE, _MAX_PARTS = 0.75, 4


def selected_first(graph: Graph) -> Iterator[Pair]:
    """Each slice or gather of a value that is not needed whole, and its own share of the work."""
    own, moves = _analysed(graph)
    parts: dict[tuple[Node, Selection], Node] = {}

    def part(x: Node, selection: Selection) -> Node:
        if (key := (x, _effective(selection))) not in parts or not key[1]:
            return selected(x, selection) if key[1] else _with_leading(x, selection)
        return build.reshape(parts[key], (*lengths(selection), *remainder(x.shape, selection)))

    for (node, selection), inner in moves.items():
        leading, shape = lengths(selection), remainder(node.shape, selection)
        if pick := own.get(node):
            found = _in_place(part(node.inputs[0], inner[0]), pick, leading, shape)
        else:
            found = batched(node, list(map(part, node.inputs, inner)), leading, shape)
        parts[node, selection] = found
        if not selection:
            yield node, found


def partly_needed(graph: Graph) -> set[Node]:
    """The values of which the rule computes only a part."""
    return {node for node, selection in _analysed(graph)[1] if selection}


def _analysed(graph: Graph) -> tuple[dict[Node, Pick | None], _Moves]:
    """The pick of each slice and gather, and the moves that save work, operands first."""
    own = {node: _own_pick(node) for node in graph.nodes if node.op in _SELECTORS}
    if not own:
        return {}, {}
    whole = set(graph.roots)
    demands: dict[Node, dict[Selection, None]] = {}
    moves: _Moves = {}
    for node in reversed(graph.nodes):
        pick = own.get(node)
        reads = {each: _reads(node, each, pick) for each in demands.get(node, ())}
        shares = [math.prod(pick.length / pick.span for pick in each) for each in reads]
        if None in reads.values() or sum(shares) > _MAX_SHARE or len(shares) > _MAX_PARTS:
            whole.add(node)
        if node in whole:
            reads = {_ALL: _reads(node, _ALL, pick)} if pick else {}
            if not reads:
                whole.update(node.inputs)
        for selection, inner in reads.items():
            assert inner is not None
            moves[node, selection] = inner
            for source, wanted in zip(node.inputs, map(_effective, inner), strict=True):
                if wanted:
                    demands.setdefault(source, {})[wanted] = None
                else:
                    whole.add(source)

    # A kernel computes only what a slice or gather reads of the elementwise work fused into it.
    saving: set[tuple[Node, Selection]] = set()
    for (node, selection), inner in reversed(moves.items()):
        saves = selection and node.op not in VIEWS and node.op not in ELEMENTWISE
        if saves or not saving.isdisjoint(zip(node.inputs, map(_effective, inner), strict=True)):
            saving.add((node, selection))
    return own, {key: inner for key, inner in reversed(moves.items()) if key in saving}


def _effective(selection: Selection) -> Selection:
    return tuple(pick for pick in selection if pick.digits)


def _with_leading(x: Node, selection: Selection) -> Node:
    return build.reshape(x, (*lengths(selection), *x.shape))


def _reads(node: Node, selection: Selection, own: Pick | None) -> list[Selection] | None:
    if own is None:
        return operand_selections(node, selection)
    if axes_of(selection) & axes_of([own]):
        return None
    return [(*selection, own), _ALL][: len(node.inputs)]


def _own_pick(node: Node) -> Pick | None:
    """What a slice or gather picks from its first operand."""
    table = node.inputs[0]
    if node.op is Op.SLICE:
        axis, start, step = node.attr
        places = range(start, start + step * node.shape[axis], step)
        return Pick.along(table.shape, axis, places) if table.shape[axis] > 1 else None
    if table.shape[node.attr] == 1 or not _reads_work(table):
        return None
    picks = [Pick.along(node.shape, axis) for axis in range(len(node.shape))]
    axes = [a for a, pick in enumerate(picks) if a == node.attr or slope(node.inputs[1], pick) != 0]
    indices = first_along(node.inputs[1], tuple(x for a, x in enumerate(picks) if a not in axes))
    indices = build.reshape(indices, tuple(node.shape[axis] for axis in axes))
    if len(axes) == 1:
        return Pick.along(table.shape, node.attr, indices)
    # Indices that differ from row to row pick from the rows too.
    flat, limit, digits = build.iota(indices.shape, 0, DType.I64).like(0), 1, []
    for at, axis in reversed(list(enumerate(axes))):
        size, counted = table.shape[axis], build.iota(indices.shape, at, DType.I64)
        flat += (clamped(indices, size) if axis == node.attr else counted) * limit
        digits.append(Digit(limit, size, axis))
        limit *= size
    return Pick(build.reshape(flat, (flat.size,)), limit, tuple(digits))


def _reads_work(x: Node) -> bool:
    return any(y.inputs and y.op not in VIEWS for y in ancestors([x], lambda y: y.op not in VIEWS))


def _in_place(x: Node, pick: Pick, leading: Shape, shape: Shape) -> Node:
    """Move the last leading axis of `x`, which is that of `pick`, to the axes that it came from."""
    picked, count = sorted(axes_of([pick])), len(leading)
    axes = [*picked, *(axis for axis in range(len(shape)) if axis not in picked)]
    x = build.reshape(x, (*leading, *(shape[axis] for axis in axes)))
    return build.permute(x, [*range(count), *(count + axes.index(a) for a in range(len(shape)))])
