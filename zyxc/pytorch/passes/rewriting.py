"""Changes to AOTAutograd's graphs that let more of them run as one plan, in zyxc's own forms."""

import operator

from torch import fx

from zyxc.pytorch import nodes
from zyxc.pytorch.nodes import calls, example_of, insert, insert_planned, is_planned
from zyxc.pytorch.ops.attention import ATTENTION_BACKWARD
from zyxc.pytorch.ops.losses import cross_entropy, cross_entropy_backward
from zyxc.pytorch.ops.table import aten, prims

# Operands that zyxc's gradients compute again, so that the forward need not keep them.
_RECOMPUTED = {
    ATTENTION_BACKWARD: (4, 5),
    aten.max_pool2d_with_indices_backward.default: (7,),
    aten.max_pool3d_with_indices_backward.default: (7,),
    aten.adaptive_max_pool2d_backward.default: (2,),
    aten.adaptive_max_pool3d_backward.default: (2,),
}
_SAME_VALUES = aten.alias.default, aten.detach.default, prims.copy_strided.default
_NLL_LOSSES = aten.nll_loss_forward.default, aten.nll_loss2d_forward.default
_NLL_GRADIENTS = aten.nll_loss_backward.default, aten.nll_loss2d_backward.default


def drop_static_assertions(graph: fx.Graph) -> None:
    """They held while PyTorch traced, and its guards keep them true."""
    for node in calls(graph, aten._assert_tensor_metadata.default):
        graph.erase_node(node)


def address_memory(graph: fx.Graph) -> None:
    """Give `as_strided` its operand's memory as a row-major tensor, since plans have no strides."""
    for node in calls(graph, aten.as_strided.default):
        base = nodes.base_of(node.args[0])
        operand, memory = example_of(node.args[0]), example_of(base)
        is_plain = base.op == "call_function" and nodes.is_whole(memory)
        is_same = operand.dtype is memory.dtype and isinstance(operand.storage_offset(), int)
        if not (is_plain and is_same):
            continue
        order = nodes.order_of(memory)
        with memory.fake_mode:
            ordered = insert(node, memory.permute(order), aten.permute.default, base, order)
        _, shape, strides, offset = (*node.args, None)[:4]
        node.args = ordered, shape, strides, operand.storage_offset() if offset is None else offset


def has_foreign_operands(node: fx.Node) -> bool:
    """Whether a gradient is given other results than those that zyxc would compute for it."""
    if node.target not in _RECOMPUTED:
        return False
    count = 3 if node.target is ATTENTION_BACKWARD else 1
    sources = list(map(_behind_aliases, node.args[1 : 1 + count]))
    results = (_behind_aliases(node.args[position]) for position in _RECOMPUTED[node.target])
    return not all(
        result.target is operator.getitem
        and list(map(_behind_aliases, result.args[0].args[:count])) == sources
        for result in results
    )


def drop_recomputed_operands(graph: fx.Graph) -> None:
    for node in filter(is_planned, calls(graph, *_RECOMPUTED)):
        for position in _RECOMPUTED[node.target]:
            node.update_arg(position, None)


def join_cross_entropy(graph: fx.Graph) -> None:
    """Make one op again of a log-softmax and the loss after it, and of their two gradients."""
    for loss in calls(graph, *_NLL_LOSSES):
        scores, *options = loss.args
        if is_planned(loss) and (logits := _logits_of(scores)):
            for value in _items(loss, 0):
                joined = insert_planned(loss, example_of(value), cross_entropy, logits, *options)
                value.replace_all_uses_with(joined)
    for node in calls(graph, aten._log_softmax_backward_data.default):
        inner, scores, *_ = node.args
        if inner.target not in _NLL_GRADIENTS or not is_planned(inner):
            continue
        gradient, same_scores, *options, _ = inner.args
        if _behind_aliases(scores) is same_scores and (logits := _logits_of(same_scores)):
            arguments = gradient, logits, *options
            joined = insert_planned(node, example_of(node), cross_entropy_backward, *arguments)
            node.replace_all_uses_with(joined)


def _logits_of(scores: fx.Node) -> fx.Node | None:
    if scores.target is not aten._log_softmax.default or not is_planned(scores):
        return None
    (logits, dim, half_to_float), rank = scores.args, example_of(scores).ndim
    return logits if dim % rank == min(1, rank - 1) and not half_to_float else None


def _items(node: fx.Node, position: int) -> list[fx.Node]:
    return [u for u in node.users if u.target is operator.getitem and u.args[1] == position]


def _behind_aliases(node: fx.Node) -> fx.Node:
    while getattr(node, "target", None) in _SAME_VALUES:
        node = node.args[0]
    return node
