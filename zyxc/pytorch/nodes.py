"""What AOTAutograd recorded about a node of its graph, and what zyxc notes there."""

import operator
import os
import re
from typing import Any

import torch
from torch import fx

from zyxc.graph.program import Origin
from zyxc.tensor.strides import memory_order, span_of

# Keys of `node.meta`, which the forward and the backward graph inherit from the joint one.
PLANNED = "zyxc_planned"  # present if zyxc compiles the node; PyTorch runs the others
ORDER = "zyxc_order"  # how a result's axes lie in memory, if not as traced; None for any way
FROZEN = "zyxc_frozen"  # present for an input that seldom changes

_ABOUT_PARTITION = "partitioner_tag", "recompute", "ac_graph_id"

_FRAME = re.compile(r'File "(.*)", line (\d+), in (.*)\n *(.*)')
_TORCH_FOLDER = os.path.join(os.path.dirname(torch.__file__), "")

SYMBOLIC = torch.SymInt, torch.SymFloat, torch.SymBool


def example_of(node: fx.Node) -> Any:
    """A tensor without data, a number, or a sequence of those. Sizes may be symbols."""
    return node.meta.get("val")


def origin_of(node: fx.Node) -> Origin | None:
    """The innermost line outside PyTorch that made the node, or the node's gradient."""
    for file, line, function, text in reversed(_FRAME.findall(node.stack_trace or "")):
        if not file.startswith(_TORCH_FOLDER):
            is_gradient = node.meta.get("partitioner_tag") == "is_backward"
            return Origin(file, int(line), function, text, 0, len(text), is_gradient)
    return None


def hinted(number: Any) -> Any:
    """The value that a symbol had while PyTorch traced, or a guess if it depends on data."""
    if not isinstance(number, SYMBOLIC):
        return number
    node = number.node
    if node.hint is not None:
        return node.hint
    if not isinstance(number, torch.SymInt):
        return node.pytype(1)
    known = node.shape_env.backed_var_to_val
    return int(node.expr.subs({each: known.get(each, 2) for each in node.expr.free_symbols}))


def shape_of(example: torch.Tensor) -> tuple[int, ...]:
    return tuple(map(hinted, example.shape))


def hinted_strides(example: torch.Tensor) -> tuple[int, ...]:
    return tuple(map(hinted, example.stride()))


def order_of(example: torch.Tensor) -> tuple[int, ...]:
    return memory_order(shape_of(example), hinted_strides(example))


def is_whole(example: torch.Tensor) -> bool:
    """Whether the elements fill their memory, each once, in some order of the axes."""
    shape, strides = shape_of(example), hinted_strides(example)
    stored = hinted(example.untyped_storage().size()) // example.element_size()
    return bool(stored == span_of(shape, strides) == hinted(example.numel()))


def is_planned(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        return is_planned(node.args[0])
    return node.op == "call_function" and PLANNED in node.meta


def attribute_of(node: fx.Node) -> Any:
    """The constant tensor or the subgraph that `node` fetches, if it fetches one."""
    is_fetch = node.op == "get_attr"
    return operator.attrgetter(node.target)(node.graph.owning_module) if is_fetch else None


def is_subgraph(node: fx.Node) -> bool:
    """Whether `node` is a branch or a loop's body."""
    return isinstance(attribute_of(node), fx.GraphModule)


def is_number(node: fx.Node) -> bool:
    """Whether `node` asks for a size, or is arithmetic on such numbers."""
    packet = getattr(node.target, "overloadpacket", None)
    is_scalar = isinstance(example_of(node), (int, float, *SYMBOLIC))
    return is_scalar and (packet is None or packet.__name__.startswith("sym_"))


def is_view(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        return is_view(node.args[0])
    return bool(getattr(node.target, "is_view", False))


def base_of(node: fx.Node) -> fx.Node:
    """The node that owns the memory of `node`."""
    while is_view(node):
        node = node.args[0]
    return node


def calls(graph: fx.Graph, *targets: Any) -> list[fx.Node]:
    return [node for node in graph.nodes if node.op == "call_function" and node.target in targets]


def insert(before: fx.Node, example: Any, target: Any, *arguments: Any, **options: Any) -> fx.Node:
    """A new node, on the same side of the partition as the one that it comes `before`."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, arguments, options)
    node.meta = {key: before.meta[key] for key in _ABOUT_PARTITION if key in before.meta}
    node.meta["val"] = example
    return node


def insert_planned(before: fx.Node, example: Any, target: Any, *arguments: Any) -> fx.Node:
    node = insert(before, example, target, *arguments)
    node.meta[PLANNED] = True
    return node


def results_of(graph: fx.Graph) -> list[Any]:
    return list(graph.output_node().args[0])
