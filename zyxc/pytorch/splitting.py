"""Cutting a graph into segments that zyxc compiles, with PyTorch's own nodes between them.

A view belongs to no segment. Whoever needs one takes it from its base, so a view is never stored,
and a graph's results share memory as they do in eager PyTorch.
"""

import collections
import operator
from collections.abc import Callable
from typing import NamedTuple

from torch import fx

from zyxc.pytorch.draws import is_random
from zyxc.pytorch.nodes import is_planned, is_view
from zyxc.pytorch.options import CompileOptions
from zyxc.pytorch.segment import Segment


class _Ready(NamedTuple):
    """The first stages that can read a value. A stage is PyTorch's nodes, and then a segment."""

    for_pytorch: int
    for_segment: int


def split(module: fx.GraphModule, options: CompileOptions) -> fx.GraphModule:
    """What `module` computes, as a graph of PyTorch's nodes and of calls to segments."""
    outer = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}

    def copy_of(node: fx.Node) -> fx.Node:
        if node not in copies:
            copies[node] = outer.node_copy(node, copy_of)
        return copies[node]

    for pytorchs, members in _stages(module.graph):
        for node in pytorchs:
            copy_of(node)
        if segment := _segment(members, options):
            call = outer.call_function(segment.run, tuple(map(copy_of, segment.inputs)))
            for position, node in enumerate(segment.outputs):
                copies[node] = outer.call_function(operator.getitem, (call, position))
    copy_of(module.graph.output_node())
    return fx.GraphModule(module, outer)


def _is_free(node: fx.Node) -> bool:
    return is_planned(node) and is_view(node)


def _stages(graph: fx.Graph) -> list[tuple[list[fx.Node], list[fx.Node]]]:
    """Each node as early as it can be. Draws keep their order, and nothing passes a mutation."""
    stages = collections.defaultdict[int, tuple[list[fx.Node], list[fx.Node]]](lambda: ([], []))
    ready: dict[fx.Node, _Ready] = {}
    floor = last_draw = 0
    for node in graph.nodes:
        operands = [_Ready(floor, floor), *(ready[each] for each in node.all_input_nodes)]
        for_pytorch, for_segment = map(max, zip(*operands, strict=True))
        if _is_free(node):
            ready[node] = _Ready(for_pytorch, for_segment)
        elif is_planned(node):
            ready[node] = _Ready(for_segment + 1, for_segment)
            stages[for_segment][1].append(node)
        elif node.op != "output":
            if is_random(node.target):
                for_pytorch = last_draw = max(for_pytorch, last_draw)
            elif hasattr(node.target, "_schema") and node.target._schema.is_mutable:
                for_pytorch = floor = max(each.for_pytorch for each in ready.values())
            ready[node] = _Ready(for_pytorch, for_pytorch)
            stages[for_pytorch][0].append(node)
    return [stages[number] for number in sorted(stages)]


def _segment(members: list[fx.Node], options: CompileOptions) -> Segment | None:
    """The segment of `members` and of the views that they read, if anything needs it."""
    inside = set(members)
    outputs = [node for node in members if _through_views([node], _users) - inside]
    if not outputs:
        return None
    reached = _through_views(members, _operands, with_views=True) | inside
    ordered = [node for node in members[0].graph.nodes if node in reached]
    body = [node for node in ordered if node in inside or _is_free(node)]
    inputs = [node for node in ordered if not (node in inside or _is_free(node))]
    return Segment(inputs, body, outputs, options)


def _users(node: fx.Node) -> list[fx.Node]:
    return list(node.users)


def _operands(node: fx.Node) -> list[fx.Node]:
    return list(node.all_input_nodes)


def _through_views(
    starts: list[fx.Node], neighbours: Callable[[fx.Node], list[fx.Node]], with_views: bool = False
) -> set[fx.Node]:
    """The neighbours of `starts`, where a view leads on to its own."""
    found: set[fx.Node] = set()
    waiting = list(starts)
    while waiting:
        fresh = set(neighbours(waiting.pop())) - found
        found |= fresh
        waiting += filter(_is_free, fresh)
    return found if with_views else {node for node in found if not _is_free(node)}
