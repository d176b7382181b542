"""A graph as a plan sees it, for tests that count its ops."""

from zyxc.graph.inline import inline_all
from zyxc.graph.node import ancestors


def primitives_of(roots):
    """The nodes that `roots` are computed from, oldest first, with composite ops spelled out."""
    nodes = ancestors(roots)
    leaves = {node: node for node in nodes if not node.inputs}
    copies, _ = inline_all((node for node in nodes if node.inputs), leaves)
    return ancestors(copies[root] for root in roots)
