"""What a rule that is written in Python sees of the e-graph."""

import functools
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from zyxc.graph.node import Node

Pair: TypeAlias = tuple[Node, Node]  # a node of the graph, and a new one of equal value


@dataclass
class Graph:
    nodes: Sequence[Node]  # the cheapest known way to compute `roots`, in topological order
    roots: Collection[Node]
    others: Sequence[Node] = ()  # the e-nodes that the planner could choose instead

    @functools.cached_property
    def users(self) -> dict[Node, list[Node]]:
        """Among `nodes`, once for each use."""
        users: dict[Node, list[Node]] = {node: [] for node in self.nodes}
        for node in self.nodes:
            for source in node.inputs:
                users[source].append(node)
        return users

    def has_one_use(self, node: Node) -> bool:
        return len(self.users[node]) == 1 and node not in self.roots
