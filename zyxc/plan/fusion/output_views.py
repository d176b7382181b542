"""Output aliasing: an output that is a reshape or permutation of a value shares its buffer."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from zyxc.egraph import Alternatives
from zyxc.graph.node import Node, ancestors
from zyxc.graph.ops import OPAQUE, Op
from zyxc.graph.program import Program
from zyxc.kernel.lower.indexing import Layout
from zyxc.kernel.lower.layout import choose_layouts


class Boundary(NamedTuple):
    value_at: dict[int, Node]  # for each of a program's inputs and results
    layouts: dict[Node, Layout]  # pinned, for the values that share a buffer with an output


def boundary_of(program: Program, nodes: Sequence[Node], alternatives: Alternatives) -> Boundary:
    """Map inputs and results to values. An output maps to the value that it views, if any."""
    value_at = {
        at: alternatives.canonical[nodes[at]]
        for at in (*range(program.input_count), *program.results)
    }
    row_major = {value_at[at] for at in program.results}
    layouts = choose_layouts(alternatives.values, row_major, {})
    row_major.update(v for each in alternatives.matches for v in (*each.inputs, *each.outputs))
    row_major.update(v for each in alternatives.values if each.op in OPAQUE for v in each.inputs)
    matched = {value for each in alternatives.matches for value in each.outputs}
    if matched and not matched.issubset(ancestors(value_at.values())):
        matched.update(alternatives.other_enodes)  # Only through one of these is a match reached.
    pinned = {}
    for at in set(program.outputs).difference(program.results[len(program.outputs) :]):
        source = _viewed_value(value_at[at], layouts, matched)
        if source and (source not in row_major or _is_row_major(source, layouts[source])):
            value_at[at], pinned[source] = source, layouts[source]
    return Boundary(value_at, pinned)


def _viewed_value(output: Node, layouts: Mapping[Node, Layout], matched: set[Node]) -> Node | None:
    """The value with the same bytes. Stops at a pattern's output, so that the pattern is used."""
    node, layout = output, tuple(range(len(output.shape)))
    while node.op is Op.PERMUTE or (node.op is Op.RESHAPE and _is_row_major(node, layout)):
        if node in matched:
            break
        (source,) = node.inputs
        is_permuted = node.op is Op.PERMUTE
        layout = tuple((node.attr[a] for a in layout) if is_permuted else range(len(source.shape)))
        node = source
    fits = _non_unit_axes(node, layout) == _non_unit_axes(node, layouts[node])
    return node if fits and node is not output and node.inputs else None


def _non_unit_axes(node: Node, layout: Layout) -> list[int]:
    return [axis for axis in layout if node.shape[axis] > 1]


def _is_row_major(node: Node, layout: Layout) -> bool:
    axes = _non_unit_axes(node, layout)
    return axes == sorted(axes)
