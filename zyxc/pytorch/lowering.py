"""Applying the table of ops to one node of a graph."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from zyxc.graph import build
from zyxc.graph.node import Shape
from zyxc.pytorch.nodes import example_of
from zyxc.pytorch.ops import lowering_of
from zyxc.pytorch.sharing import DTYPES
from zyxc.tensor.handle import view_of
from zyxc.tensor.tensor import Tensor

# Where and how a result is stored is settled at the edges of a plan.
_ABOUT_STORAGE = {"layout", "device", "pin_memory", "memory_format", "non_blocking"}


def placeholder(shape: Shape, dtype: torch.dtype) -> Tensor:
    """A tensor with no value, to trace with."""
    return view_of(build.placeholder(0, shape, DTYPES[dtype]))


def lowered(node: fx.Node, value_of: Callable[[fx.Node], Any]) -> Any:
    """The result of `node` in zyxc's tensors, given those of its operands."""
    arguments, options = fx.node.map_arg((node.args, node.kwargs), value_of)
    if node.target is operator.getitem:
        return operator.getitem(*arguments)
    lowering = lowering_of(node.target)
    if lowering is None:
        raise NotImplementedError
    if schema := getattr(node.target, "_schema", None):
        arguments, options = _bound(schema, arguments, options)
    example = example_of(node)
    if "dtype" in options:
        options["dtype"] = DTYPES[example.dtype]
    return _rounded(lowering(*arguments, **options), example)


def _bound(schema: Any, arguments: Any, options: Any) -> tuple[list[Any], dict[str, Any]]:
    """Every argument of `schema`: by position, or by name where it has to be."""
    given = dict(zip((each.name for each in schema.arguments), arguments, strict=False)) | options
    positional, named = [], {}
    for parameter in schema.arguments:
        value = given.get(parameter.name, parameter.default_value)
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
