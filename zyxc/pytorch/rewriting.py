"""Changes to AOTAutograd's graphs that let more of them run as one plan, in zyxc's own forms."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from zyxc.pytorch import nodes
from zyxc.pytorch.nodes import calls, example_of, insert, insert_planned, is_planned
from zyxc.pytorch.ops.attention import ATTENTION_BACKWARD
from zyxc.pytorch.ops.losses import cross_entropy, cross_entropy_backward
from zyxc.pytorch.ops.table import aten

# Operands that zyxc's gradients compute again, so that the forward need not keep them.
_RECOMPUTED = {
    ATTENTION_BACKWARD: (4, 5),
    aten.max_pool2d_with_indices_backward.default: (7,),
    aten.max_pool3d_with_indices_backward.default: (7,),
    aten.adaptive_max_pool2d_backward.default: (2,),
    aten.adaptive_max_pool3d_backward.default: (2,),
}
_NLL_LOSSES = aten.nll_loss_forward.default, aten.nll_loss2d_forward.default
_NLL_GRADIENTS = aten.nll_loss_backward.default, aten.nll_loss2d_backward.default
_SIZES_REMEMBERED = 256


def drop_static_assertions(graph: fx.Graph) -> None:
    """They held while PyTorch traced, and its guards keep them true."""
    for node in calls(graph, aten._assert_tensor_metadata.default):
        graph.erase_node(node)


def address_memory(graph: fx.Graph) -> None:
    """Give `as_strided` its operand's memory as a row-major tensor, since plans have no strides."""
    for node in calls(graph, aten.as_strided.default):
        base = nodes.base_of(node.args[0])
        operand, memory = example_of(node.args[0]), example_of(base)
        if operand.dtype is not memory.dtype or _is_symbol(operand.storage_offset()):
            continue
        order = nodes.order_of(memory)
        with memory.fake_mode:
            ordered = insert(node, memory.permute(order), aten.permute.default, base, order)
        _, shape, strides, offset = (*node.args, None)[:4]
        node.args = ordered, shape, strides, operand.storage_offset() if offset is None else offset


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
    while node.target in (aten.alias.default, aten.detach.default):
        node = node.args[0]
    return node


def derive_sizes(graph: fx.Graph) -> None:
    """Compute each size from the graph's inputs, so that it waits for no tensor."""
    inputs = {
        example.node.expr: node
        for node in graph.find_nodes(op="placeholder")
        if _is_symbol(example := example_of(node))
    }
    queries = aten.sym_size.int, aten.sym_stride.int, aten.sym_numel.default
    for node in calls(graph, *queries, aten.sym_storage_offset.default):
        size = example_of(node)
        if not _is_symbol(size):
            node.target, node.args = int, (size,)
        elif inputs.keys() >= (symbols := size.node.expr.free_symbols):
            node.target = _formula(size.node.expr, list(symbols))
            node.args = tuple(inputs[symbol] for symbol in symbols)


def _is_symbol(value: Any) -> bool:
    return isinstance(value, torch.SymInt)


def _formula(expression: Any, symbols: list[Any]) -> Callable[..., int]:
    @functools.lru_cache(_SIZES_REMEMBERED)
    def size(*values: int) -> int:
        return int(expression.subs(dict(zip(symbols, values, strict=True))))

    return size
