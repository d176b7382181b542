"""Telling PyTorch's partitioner what the backward pass computes again, and so need not keep."""

import math
from collections.abc import Collection, Iterable

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from zyxc.graph.editing import reachable
from zyxc.pytorch.nodes import calls, example_of, is_planned, results_of, shape_of
from zyxc.pytorch.ops.losses import cross_entropy
from zyxc.pytorch.ops.table import aten
from zyxc.pytorch.random.draws import is_random

_STATISTICS = aten.mean.dim, aten.sum.dim_IntList
_MATMULS = aten.mm.default, aten.bmm.default, aten.addmm.default, aten.baddbmm.default
_SOFTMAXES = aten._softmax.default, aten._safe_softmax.default, aten._log_softmax.default
_MIN_ELEMENTS = 1 << 16
_MIN_EXPANSION = 1.5


def norm_statistics(graph: fx.Graph) -> None:
    """A pattern for a norm's gradient reads the norm's input, and not a saved root of a mean."""
    for node in calls(graph, aten.rsqrt.default, aten.sqrt.default):
        chain = [node]
        while chain[-1].target not in _STATISTICS and len(chain[-1].all_input_nodes) == 1:
            chain += chain[-1].all_input_nodes
        if chain[-1].target in _STATISTICS:
            _recompute(chain)


def tiled_values(graph: fx.Graph, forward_outputs: int) -> None:
    """Scores, logits and distances, which a tiled kernel makes from far less and never stores."""
    returned = [each for each in results_of(graph)[:forward_outputs] if isinstance(each, fx.Node)]
    forward = reachable(returned, lambda node: node.all_input_nodes)
    for source in calls(graph, *_MATMULS, *_STATISTICS):
        size = _size(source)
        if source in forward and size >= max(_MIN_ELEMENTS, _MIN_EXPANSION * _read_by(source)):
            large = _as_large(source, forward)
            users = {user for node in large for user in node.users if user in forward}
            is_reduced = any(map(_reduces, users))
            if is_reduced and large.isdisjoint(returned):
                _recompute(large)


def _as_large(source: fx.Node, forward: set[fx.Node]) -> set[fx.Node]:
    """What is linked to `source` by values of about its size, such as its softmax and masks."""
    least = math.prod(shape_of(example_of(source))[-2:])

    def neighbours(node: fx.Node) -> Iterable[fx.Node]:
        users = (x for x in node.users if _size(x) >= _size(source) and x.target not in _MATMULS)
        operands = () if node.target in _MATMULS else node.all_input_nodes
        masks = (x for x in operands if _size(x) >= least and x.target not in _MATMULS)
        found = (*(users if _size(node) >= _size(source) else ()), *masks)
        return (x for x in found if x in forward and is_planned(x) and not is_random(x.target))

    return reachable([source], neighbours)


def _read_by(source: fx.Node) -> int:
    """The elements of its operands, or for a sum, of those that are broadcast into its terms."""
    operands = source.all_input_nodes
    if source.target in _STATISTICS:
        size = _size(operands[0])
        behind = reachable(operands, lambda x: x.all_input_nodes if _size(x) >= size else ())
        operands = [
            x for x in behind if _size(x) < size or not x.all_input_nodes or x.target in _MATMULS
        ]
    return sum(map(_size, operands))


def _reduces(node: fx.Node) -> bool:
    tags = getattr(node.target, "tags", ())
    return node.target in (*_SOFTMAXES, cross_entropy) or torch.Tag.reduction in tags


def _size(node: fx.Node) -> int:
    example = example_of(node)
    return math.prod(shape_of(example)) if isinstance(example, torch.Tensor) else 0


def _recompute(nodes: Collection[fx.Node]) -> None:
    for node in nodes if all(map(is_planned, nodes)) else ():
        node.meta.setdefault("recompute", CheckpointPolicy.MUST_RECOMPUTE)
        node.meta.setdefault("ac_graph_id", 0)
