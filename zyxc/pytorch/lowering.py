"""Applying the table of ops to one node of a graph."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch.utils._pytree import tree_leaves

from zyxc.graph import build
from zyxc.graph.node import Shape
from zyxc.pytorch.nodes import attribute_of, example_of, is_number, is_subgraph
from zyxc.pytorch.ops import lowering_of
from zyxc.pytorch.ops.table import aten
from zyxc.pytorch.scalars import require_in_range
from zyxc.pytorch.sharing import DTYPES, to_array
from zyxc.tensor.handle import view_of
from zyxc.tensor.tensor import Tensor

# Where and how a result is stored is settled at the edges of a plan.
_ABOUT_STORAGE = {"layout", "device", "pin_memory", "memory_format", "non_blocking"}


def placeholder(shape: Shape, dtype: torch.dtype) -> Tensor:
    """A tensor with no value, to trace with."""
    return view_of(build.placeholder(0, shape, DTYPES[dtype]))


def lowered(node: fx.Node, value_of: Callable[[fx.Node], Any]) -> Any:
    """The result of `node` in zyxc's tensors, given those of its operands."""
    if is_subgraph(node):
        return functools.partial(_call, attribute_of(node).graph)
    arguments, options = fx.node.map_arg((node.args, node.kwargs), value_of)
    if node.target is operator.getitem:
        return operator.getitem(*arguments)
    lowering = lowering_of(node.target)
    if lowering is None:
        raise NotImplementedError
    example = example_of(node)
    if schema := getattr(node.target, "_schema", None):
        arguments, options = _bound(schema, arguments, options, example)
    if "dtype" in options:
        options["dtype"] = DTYPES[example.dtype]
    return _rounded(lowering(*arguments, **options), example)


def _call(graph: fx.Graph, *operands: Any) -> list[Any]:
    """The results of a subgraph. PyTorch cannot step in there, even for sizes and constants."""
    values = dict(zip(graph.find_nodes(op="placeholder"), operands, strict=True))
    for node in graph.nodes:
        if node.op in ("placeholder", "output"):
            continue
        arguments = fx.node.map_arg(node.args, values.__getitem__)
        if isinstance(constant := attribute_of(node), torch.Tensor):
            values[node] = Tensor(to_array(constant.cpu()))
        elif node.target is aten.sym_size.int:
            values[node] = arguments[0].shape[arguments[1]]
        elif is_number(node):
            values[node] = node.target(*arguments)
        else:
            values[node] = lowered(node, values.__getitem__)
    results = tree_leaves(graph.output_node().args)
    return [values[each] if isinstance(each, fx.Node) else each for each in results]


def _bound(
    schema: Any, arguments: Any, options: Any, example: Any
) -> tuple[list[Any], dict[str, Any]]:
    """Every argument of `schema`: by position, or by name where it has to be."""
    given = dict(zip((each.name for each in schema.arguments), arguments, strict=False)) | options
    positional, named = [], {}
    for parameter in schema.arguments:
        value = given.get(parameter.name, parameter.default_value)
        require_in_range(parameter.name, value, example)
        if isinstance(value, torch.dtype):
            value = DTYPES[value]
        if not parameter.kwarg_only:
            positional.append(value)
        elif parameter.name not in _ABOUT_STORAGE:
            named[parameter.name] = value
    return positional, named


def _rounded(result: Any, example: Any) -> Any:
    if result is None or example is None:
        return None
    if not isinstance(result, Tensor):
        return [_rounded(*pair) for pair in zip(result, example, strict=True)]
    dtype = DTYPES[example.dtype]
    if result.dtype is dtype:
        return result
    if result.dtype is not dtype.accumulator:
        raise NotImplementedError(f"it would give {result.dtype} instead of {dtype}")
    return result.to(dtype)
