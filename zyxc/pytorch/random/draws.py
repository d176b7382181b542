"""Random ops. PyTorch's generator makes every draw, so a seed gives the values of eager PyTorch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from zyxc.pytorch import nodes
from zyxc.pytorch.nodes import example_of, insert
from zyxc.pytorch.ops.table import aten, prims
from zyxc.tensor.strides import dense_strides

# Tracing turns each op on the right into the one on the left, which draws into memory with other
# strides, and so puts the numbers in other places. zyxc turns it back.
IN_PLACE = {
    aten.bernoulli.p: aten.bernoulli_.float,
    aten.bernoulli.Tensor: aten.bernoulli_.Tensor,
    aten.cauchy.default: aten.cauchy_.default,
    aten.exponential.default: aten.exponential_.default,
    aten.geometric.default: aten.geometric_.default,
    aten.log_normal.default: aten.log_normal_.default,
    aten.normal_functional.default: aten.normal_.default,
    aten.random.default: aten.random_.default,
    aten.random.to: aten.random_.to,
    getattr(aten.random, "from"): getattr(aten.random_, "from"),
    aten.uniform.default: aten.uniform_.default,
}
# These take nothing from their first operand but its shape, strides and dtype.
_ALIKE = (
    *IN_PLACE,
    aten.rand_like.default,
    aten.randint_like.default,
    aten.randint_like.low_dtype,
    aten.randn_like.default,
)
_OUT_OF_PLACE_BERNOULLI = "bernoulli", torch.bernoulli, aten.bernoulli, aten.bernoulli.p
# Activation checkpointing wraps a draw in these, to repeat it. Each has the op at this position.
_WRAPPERS = {"run_and_save_rng_state": 0, "run_with_rng_state": 1}


def _is_seeded(op: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(op, "tags", ())


def is_random(op: Any) -> bool:
    return _is_seeded(op) or getattr(op, "__name__", None) in _WRAPPERS


def needs_no_data(node: fx.Node) -> bool:
    """Whether `node` is a draw that can be made before any plan has run."""
    operands: list[fx.Node] = []
    fx.node.map_arg((node.args[int(node.target in _ALIKE) :], node.kwargs), operands.append)
    has_tensors = any(isinstance(example_of(each), torch.Tensor) for each in operands)
    return is_random(node.target) and not has_tensors


def like_target(drawn: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    """While tracing, the result of a draw in place, with its axes in the order of `target`."""
    order = nodes.order_of(target)
    if order == tuple(range(target.ndim)) and nodes.is_whole(target):
        return drawn
    return prims.copy_strided(drawn, dense_strides(drawn.shape, order))


def spell_out_bernoulli(captured: fx.GraphModule) -> None:
    """`bernoulli(x, p)` is traced as `x.bernoulli_(p)` is, but always draws in row-major order."""
    for module in captured.modules():
        if not isinstance(module, fx.GraphModule):
            continue
        for node in list(module.graph.nodes):
            if (
                node.op in ("call_function", "call_method")
                and node.target in _OUT_OF_PLACE_BERNOULLI
            ):
                with module.graph.inserting_before(node):
                    x = node.all_input_nodes[0]
                    node.replace_input_with(x, module.graph.call_method("contiguous", (x,)))
                module.recompile()


def replay_repeated(joint: fx.Graph, forward: fx.Graph, backward: fx.Graph) -> bool:
    """Mark the draws that both passes make, so that the next partition saves the generator's state.

    Under a memory budget, the partitioner recomputes a draw as if it were any other op. Returns
    whether there were any.
    """
    first, second = (
        {node.name for node in graph.nodes if _is_seeded(node.target)}
        for graph in (forward, backward)
    )
    repeated = [node for node in joint.nodes if node.name in first and node.name in second]
    for node in repeated:
        node.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
        node.meta.pop("ac_graph_id", None)  # The edge of a checkpoint would override the mark.
    return bool(repeated)


def draw_ahead(graph: fx.Graph) -> None:
    """Give each draw a blank in place of its model, so that it need not cut a plan in two."""
    for node in list(graph.nodes):
        op_at = _WRAPPERS.get(getattr(node.target, "__name__", ""))
        op, model_at = (node.target, 0) if op_at is None else (node.args[op_at], op_at + 1)
        if op not in _ALIKE:
            continue
        node.update_arg(model_at, _blank_like(node.args[model_at], before=node))
        if op_at is None:
            node.target = IN_PLACE.get(op, op)
        else:
            node.update_arg(op_at, IN_PLACE.get(op, op))


def _blank_like(model: fx.Node, before: fx.Node) -> fx.Node:
    def asked(query: Any, numbers: Sequence[Any]) -> list[Any]:
        return [
            number if isinstance(number, int) else insert(before, number, query, model, axis)
            for axis, number in enumerate(numbers)
        ]

    example = example_of(model)
    sizes = asked(aten.sym_size.int, example.shape)
    strides = asked(aten.sym_stride.int, example.stride())
    options = {"dtype": example.dtype, "device": example.device}
    return insert(before, example, aten.empty_strided.default, sizes, strides, **options)
