"""Finding the part of a graph that is to change, and making the graph again around it."""

from collections.abc import Callable, Collection, Container, Iterable, Mapping, Sequence

from zyxc.graph.node import Node
from zyxc.graph.ops import MARKERS, Op

# The views that add no element of their own, and leave out none but between windows.
REARRANGING = frozenset({Op.RESHAPE, Op.EXPAND, Op.PERMUTE, Op.WINDOW})


def beneath(node: Node, ops: Collection[Op], ends: Container[Node] = ()) -> tuple[Node, list[Node]]:
    """What `node` is a view of by way of `ops`, and those that are no markers, innermost first."""
    views = []
    while node.op in ops and node not in ends:
        if node.op not in MARKERS:
            views.append(node)
        node = node.inputs[0]
    return node, views[::-1]


def viewed(source: Node, views: Sequence[Node]) -> Node:
    """The same views of another source. It may have another dtype, so any padding is with zeros."""
    for view in views:
        source = Node(view.op, (source,), view.shape, source.dtype, view.attr)
    return source


def descendants(sources: Iterable[Node], nodes: Iterable[Node]) -> set[Node]:
    """`sources`, and all that depend on them among `nodes`, which come oldest first."""
    found = set(sources)
    for node in nodes:
        if not found.isdisjoint(node.inputs):
            found.add(node)
    return found


def rebuilt(
    nodes: Sequence[Node], change: Callable[[Node, Node], Node], replacements: Mapping[Node, Node]
) -> dict[Node, Node]:
    """Each of `nodes`, oldest first, over `replacements` and as `change(original, copy)` has it."""
    copies = dict(replacements)
    for node in nodes:
        inputs = tuple(copies.get(source, source) for source in node.inputs)
        copies[node] = change(node, node if inputs == node.inputs else node.over(inputs))
    return copies
