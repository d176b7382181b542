"""Random ops. PyTorch's generator makes every draw, so a seed gives the values of eager PyTorch."""

from typing import Any

import torch
from torch import fx

from zyxc.pytorch import nodes
from zyxc.pytorch.nodes import example_of, insert
from zyxc.pytorch.ops.table import aten

# These take nothing from their first operand but its form.
_ALIKE = (
    aten.bernoulli.p,
    aten.exponential.default,
    aten.normal_functional.default,
    aten.rand_like.default,
    aten.randint_like.default,
    aten.randint_like.low_dtype,
    aten.randn_like.default,
    aten.uniform.default,
)
# Activation checkpointing wraps a draw in these, to repeat it. Each has the op at this position.
_WRAPPERS = {"run_and_save_rng_state": 0, "run_with_rng_state": 1}


def is_random(op: Any) -> bool:
    is_seeded = torch.Tag.nondeterministic_seeded in getattr(op, "tags", ())
    return is_seeded or getattr(op, "__name__", None) in _WRAPPERS


def needs_no_data(node: fx.Node) -> bool:
    """Whether `node` is a draw that can be made before any plan has run."""
    has_tensors = any(isinstance(example_of(each), torch.Tensor) for each in node.all_input_nodes)
    return node.target in _ALIKE or (is_random(node.target) and not has_tensors)


def draw_ahead(graph: fx.Graph) -> None:
    """Give each draw a blank in place of its model, so that it need not cut a plan in two."""
    for node in list(graph.nodes):
        op, model_at = node.target, 0
        if (op_at := _WRAPPERS.get(getattr(op, "__name__", ""))) is not None:
            op, model_at = node.args[op_at], op_at + 1
        if op in _ALIKE:
            node.update_arg(model_at, _blank_like(node.args[model_at], before=node))


def _blank_like(model: fx.Node, before: fx.Node) -> fx.Node:
    example = example_of(model)
    sizes = [
        size if isinstance(size, int) else insert(before, size, aten.sym_size.int, model, axis)
        for axis, size in enumerate(example.shape)
    ]
    order, form = nodes.order_of(example), {"dtype": example.dtype, "device": example.device}
    return insert(before, example, aten.empty_permuted.default, sizes, order, **form)
