"""A result that is a small part of a value, such as the last token's logits, is computed alone."""

import torch
from torch import fx

from zyxc.pytorch import nodes
from zyxc.tensor.strides import span_of

aten = torch.ops.aten
_MAX_SHARE = 0.5
_OVERLAPPING = (aten.as_strided.default, aten.expand.default, aten.unfold.default)


def store_parts(graph: fx.Graph) -> None:
    """Otherwise the plan stores the whole value, for PyTorch to take the view of."""
    output = graph.output_node()
    for view in filter(_is_small_part, list(output.all_input_nodes)):
        example = nodes.example_of(view)
        part = nodes.insert_planned(output, example, aten.clone.default, view)
        part.meta[nodes.ORDER] = tuple(range(example.ndim))
        geometry = example.stride(), example.storage_offset()
        output.replace_input_with(view, nodes.insert(output, example, _placed, part, *geometry))


def _is_small_part(view: fx.Node) -> bool:
    node = view
    while nodes.is_view(node) and nodes.is_planned(node):
        if len(node.users) > 1 or node.target in _OVERLAPPING:
            return False
        node = node.args[0]
    if node is view or len(node.users) > 1 or not nodes.is_planned(node):
        return False
    part, whole = nodes.example_of(view), nodes.example_of(node)
    if not isinstance(part, torch.Tensor):
        return False
    numbers = (*part.shape, *part.stride(), part.storage_offset(), *whole.shape)
    is_static = all(isinstance(number, int) for number in numbers)
    return is_static and 0 < part.numel() <= _MAX_SHARE * whole.numel()


def _placed(part: torch.Tensor, strides: tuple[int, ...], offset: int) -> torch.Tensor:
    """`part` with the strides and offset that eager PyTorch gives it."""
    memory = part.new_zeros(offset + span_of(part.shape, strides))
    return memory.as_strided(part.shape, strides, offset).copy_(part)
