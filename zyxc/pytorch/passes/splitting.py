"""Cutting a graph into segments that zyxc compiles, with PyTorch's own nodes between them.

A view belongs to no segment. Whoever needs one takes it from its base, so a view is never stored,
and a graph's results share memory as they do in eager PyTorch.
"""

import collections
import operator
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import fx

from zyxc.pytorch.nodes import example_of, is_planned, is_subgraph, is_view
from zyxc.pytorch.random.draws import is_random
from zyxc.pytorch.segment import Segment
from zyxc.pytorch.sizes import sizes_of
from zyxc.pytorch.specialization import Subgraph


class _Stage(NamedTuple):
    """Nodes that PyTorch runs, and then those of one segment."""

    pytorchs: list[fx.Node]
    members: list[fx.Node]


class _Ready(NamedTuple):
    """The first stages that can read a value."""

    for_pytorch: int
    for_segment: int


def split(module: fx.GraphModule, segment_for: Callable[[Subgraph], Segment]) -> fx.GraphModule:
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
        if subgraph := _subgraph(members):
            arguments = tuple(map(copy_of, subgraph.inputs))
            call = outer.call_function(segment_for(subgraph).run, arguments)
            for position, node in enumerate(subgraph.outputs):
                copies[node] = outer.call_function(operator.getitem, (call, position))
    copy_of(module.graph.output_node())
    return fx.GraphModule(module, outer)


def _is_free(node: fx.Node) -> bool:
    return is_subgraph(node) or (is_planned(node) and is_view(node))


def _stages(graph: fx.Graph) -> list[_Stage]:
    """Each node as early as it can be. Draws keep their order, and nothing passes a mutation."""
    stages = collections.defaultdict[int, _Stage](lambda: _Stage([], []))
    ready: dict[fx.Node, _Ready] = {}
    floor = last_draw = 0
    for node in graph.nodes:
        operands = [_Ready(floor, floor), *(ready[each] for each in node.all_input_nodes)]
        for_pytorch, for_segment = map(max, zip(*operands, strict=True))
        if _is_free(node):
            ready[node] = _Ready(for_pytorch, for_segment)
        elif is_planned(node):
            ready[node] = _Ready(for_segment + 1, for_segment)
            stages[for_segment].members.append(node)
        elif node.op != "output":
            if is_random(node.target):
                for_pytorch = last_draw = max(for_pytorch, last_draw)
            elif hasattr(node.target, "_schema") and node.target._schema.is_mutable:
                for_pytorch = floor = max(each.for_pytorch for each in ready.values())
            ready[node] = _Ready(for_pytorch, for_pytorch)
            stages[for_pytorch].pytorchs.append(node)
    return [stages[number] for number in sorted(stages)]


def _subgraph(members: list[fx.Node]) -> Subgraph | None:
    """`members` and the views that they read, if anything needs their results."""
    inside = set(members)
    outputs = [
        node
        for node in members
        if not all(user in inside or _is_free(user) for user in _reached([node], "users"))
    ]
    if not outputs:
        return None
    read = _reached(members, "all_input_nodes")
    inside.update(filter(_is_free, read))
    ordered = list(members[0].graph.nodes)
    read |= _symbols_behind(read - inside, ordered)
    inputs = [node for node in ordered if node in read and node not in inside]
    return Subgraph(inputs, [node for node in ordered if node in inside], outputs)


def _symbols_behind(inputs: set[fx.Node], ordered: list[fx.Node]) -> set[fx.Node]:
    """The graph's integer inputs that the sizes of `inputs` follow from."""
    sizes = (size for node in inputs for size in sizes_of(example_of(node)))
    expressions = {size.node.expr for size in sizes if isinstance(size, torch.SymInt)}
    symbols = {symbol for each in expressions for symbol in each.free_symbols}
    numbers = (x for x in ordered if isinstance(example_of(x), torch.SymInt))
    return {x for x in numbers if x.op == "placeholder" and example_of(x).node.expr in symbols}


def _reached(starts: list[fx.Node], direction: str) -> set[fx.Node]:
    """The neighbours of `starts` in one direction, and those of each view among them."""
    found: set[fx.Node] = set()
    waiting = list(starts)
    while waiting:
        fresh = set(getattr(waiting.pop(), direction)) - found
        found |= fresh
        waiting += filter(_is_free, fresh)
    return found
