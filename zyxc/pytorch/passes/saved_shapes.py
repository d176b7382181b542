"""A saved tensor keeps batch and length as two axes, so that it can stay in its padded buffer.

A plan stores `batch * length` rows with holes between the sequences, which no strides describe.
"""

import math
from typing import Any

import torch
from torch import fx

from zyxc.pytorch import nodes
from zyxc.pytorch.nodes import example_of, insert, insert_planned
from zyxc.pytorch.ops.table import aten
from zyxc.pytorch.sizes import Expression, expression_of


def merged_axes(graph: fx.Graph) -> dict[Expression, list[Any]]:
    """For each symbolic size that a view makes by merging axes, the sizes of those."""
    found: dict[Expression, list[Any]] = {}
    for view in nodes.calls(graph, aten.view.default, aten._unsafe_view.default):
        old, new = example_of(view.args[0]).shape, example_of(view).shape
        if 0 < len(new) < len(old) and isinstance(new[0], torch.SymInt):
            parts = old[: len(old) - len(new) + 1]
            if math.prod(map(expression_of, parts)) == new[0].node.expr:
                found.setdefault(new[0].node.expr, list(parts))
    return found


def unflatten(saved: fx.Node, received: fx.Node, merged: dict[Expression, list[Any]]) -> None:
    """`saved` is the forward's copy of a value, and `received` the backward's input for it."""
    example = example_of(saved)
    parts = merged.get(expression_of(example.shape[0])) if example.ndim else None
    sizes = [_size_in(saved.graph, each) for each in parts or ()]
    if not parts or any(each is None for each in sizes):
        return
    with example.fake_mode:
        split = example.new_empty([*parts, *example.shape[1:]])
    saved.update_arg(0, insert_planned(saved, split, aten.unflatten.int, saved.args[0], 0, sizes))
    users, graph = list(received.users), received.graph
    first = next(node for node in graph.nodes if node.op != "placeholder")
    flat = insert(first, example, aten.flatten.using_ints, received, 0, len(parts) - 1)
    flat.meta[nodes.PLANNED] = True
    for user in users:
        user.replace_input_with(received, flat)
    saved.meta["val"] = received.meta["val"] = split


def _size_in(graph: fx.Graph, size: Any) -> fx.Node | int | None:
    if not isinstance(size, torch.SymInt):
        return int(size)
    same = (x for x in graph.nodes if expression_of(example_of(x)) is size.node.expr)
    return next(same, None)
