"""Finding outputs that only reshape or permute a value in the way that it lies anyway."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from zyxc.egraph import Alternatives
from zyxc.graph.node import Node
from zyxc.graph.ops import Op
from zyxc.graph.program import Program
from zyxc.kernel.frame import Layout
from zyxc.plan.layout import choose_layouts


class Ends(NamedTuple):
    value_at: dict[int, Node]  # for each of a program's inputs and results
    layouts: dict[Node, Layout]  # of the values that stand for a view of themselves


def ends_of(program: Program, nodes: Sequence[Node], alternatives: Alternatives) -> Ends:
    """A value that holds an output's very bytes stands for it, and so is stored only once."""
    value_at = {
        at: alternatives.canonical[nodes[at]]
        for at in (*range(program.input_count), *program.results)
    }
    row_major = {value_at[at] for at in program.results}
    layouts = choose_layouts(alternatives.values, row_major, {})
    row_major.update(v for each in alternatives.matches for v in (*each.inputs, *each.outputs))
    row_major.update(v for each in alternatives.values if each.op is Op.CALL for v in each.inputs)
    offered = {value for each in alternatives.matches for value in each.outputs}
    pinned = {}
    for at in set(program.outputs).difference(program.results[len(program.outputs) :]):
        source = _same_bytes(value_at[at], layouts, offered)
        if source and (source not in row_major or _is_row_major(source, layouts[source])):
            value_at[at], pinned[source] = source, layouts[source]
    return Ends(value_at, pinned)


def _same_bytes(output: Node, layouts: Mapping[Node, Layout], offered: set[Node]) -> Node | None:
    """It looks no further than a value that a pattern offers, or that pattern would go unused."""
    node, layout = output, tuple(range(len(output.shape)))
    while node.op is Op.PERMUTE or (node.op is Op.RESHAPE and _is_row_major(node, layout)):
        if node in offered:
            break
        (source,) = node.inputs
        is_permuted = node.op is Op.PERMUTE
        layout = tuple((node.attr[a] for a in layout) if is_permuted else range(len(source.shape)))
        node = source
    fits = _long_axes(node, layout) == _long_axes(node, layouts[node])
    return node if fits and node is not output and node.inputs else None


def _long_axes(node: Node, layout: Layout) -> list[int]:
    return [axis for axis in layout if node.shape[axis] > 1]


def _is_row_major(node: Node, layout: Layout) -> bool:
    axes = _long_axes(node, layout)
    return axes == sorted(axes)
