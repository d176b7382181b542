"""Graph utilities: stripping views, reachability, invariance analysis and rebuilding."""

from collections.abc import Callable, Collection, Container, Iterable, Mapping, Sequence
from typing import TypeVar

from zyxc.graph.node import Node
from zyxc.graph.ops import MARKERS, Op
from zyxc.graph.program import Instruction

_Key = TypeVar("_Key")  # a node, or the number of an instruction or an e-class

# Views that add no elements (unlike pad) and drop none, except between strided windows.
REARRANGING = frozenset({Op.RESHAPE, Op.EXPAND, Op.PERMUTE, Op.WINDOW})


def strip_views(
    node: Node, ops: Collection[Op], ends: Container[Node] = ()
) -> tuple[Node, list[Node]]:
    """The source under a chain of `ops`, and the chain without its markers, innermost first."""
    views = []
    while node.op in ops and node not in ends:
        if node.op not in MARKERS:
            views.append(node)
        node = node.inputs[0]
    return node, views[::-1]


def with_views(source: Node, views: Sequence[Node | Instruction]) -> Node:
    """Apply `views` to another source. Its dtype may differ, so any padding must be zeros."""
    for view in views:
        source = Node(view.op, (source,), view.shape, source.dtype, view.attr)
    return source


def descendants(sources: Iterable[Node], nodes: Iterable[Node]) -> set[Node]:
    """`sources`, and all that depend on them among `nodes`, which are in topological order."""
    found = set(sources)
    for node in nodes:
        if not found.isdisjoint(node.inputs):
            found.add(node)
    return found


def reachable(roots: Iterable[_Key], neighbours: Callable[[_Key], Iterable[_Key]]) -> set[_Key]:
    """`roots`, their neighbours, the neighbours of those, and so on."""
    found = set(roots)
    waiting = list(found)
    while waiting:
        fresh = set(neighbours(waiting.pop())) - found
        found |= fresh
        waiting += fresh
    return found


def invariants(
    seeds: Iterable[_Key],
    steps: Iterable[tuple[_Key, Op, Sequence[_Key]]],
    neutral: Container[_Key] = (),
) -> set[_Key]:
    """`seeds`, and the `steps` that read only invariants. Without seeds there are none.

    A step is a value, its op and its operands, and they come in a topological order. A `neutral`
    operand is allowed too, but does not itself make a step invariant.
    """
    found = set(seeds)
    for value, op, operands in steps if found else ():
        is_reached = not found.isdisjoint(operands) if operands else op is not Op.INPUT
        if (
            is_reached
            and op is not Op.CONTROL
            and all(each in found or each in neutral for each in operands)
        ):
            found.add(value)
    return found


def rebuild(
    nodes: Sequence[Node], change: Callable[[Node, Node], Node], replacements: Mapping[Node, Node]
) -> dict[Node, Node]:
    """Copy topologically sorted `nodes` onto `replacements`, through `change(original, copy)`."""
    copies = dict(replacements)
    for node in nodes:
        inputs = tuple(copies.get(source, source) for source in node.inputs)
        copies[node] = change(node, node if inputs == node.inputs else node.with_inputs(inputs))
    return copies
