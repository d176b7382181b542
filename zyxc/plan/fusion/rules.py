"""Fusion rules: which producers may run in a consumer's kernel, if the indices allow it too."""

from collections.abc import Container

from zyxc.egraph import Alternatives
from zyxc.graph.node import Node
from zyxc.graph.ops import ELEMENTWISE, OPAQUE, VIEWS, Op

_ANY = frozenset(Op) - OPAQUE
_POINTWISE = VIEWS | ELEMENTWISE

# Producers and consumers. Scatters, scans and host routines must finish before they are read.
FUSION_RULES = {
    "fuse-view": (VIEWS, _ANY),
    "fuse-gather": ({Op.GATHER}, _ANY),
    "fuse-elementwise": (ELEMENTWISE, _POINTWISE),
    "fuse-into-reduction": (ELEMENTWISE, {Op.REDUCE}),
    "fuse-prologue": (ELEMENTWISE, {Op.CONTRACT}),
    "fuse-into-indexing": (ELEMENTWISE, {Op.GATHER, Op.SCATTER, Op.SCAN}),
    "fuse-after-reduction": ({Op.REDUCE}, _POINTWISE),
    "fuse-reductions": ({Op.REDUCE}, {Op.REDUCE}),
    "fuse-epilogue": ({Op.CONTRACT}, _POINTWISE),
    "fuse-reduced-contraction": ({Op.CONTRACT}, {Op.REDUCE}),
}


def fusible_edges(alternatives: Alternatives, disable: Container[str]) -> set[tuple[Node, Node]]:
    """Each (producer, consumer) of which the first may be computed in the second's kernel."""
    consumers: dict[Op, set[Op]] = {op: set() for op in Op}
    for name, (producers, allowed) in FUSION_RULES.items():
        for op in producers if name not in disable else ():
            consumers[op].update(allowed)
    enodes = {x: (x, *alternatives.other_enodes.get(x, ())) for x in alternatives.values}
    return {
        (source, value)
        for value, options in enodes.items()
        for consumer in options
        for source in consumer.inputs
        for producer in enodes[source]
        if consumer.op in consumers[producer.op]
    }
