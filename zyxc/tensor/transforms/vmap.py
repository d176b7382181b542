"""`vmap`: a function over one example, turned into one over a batch."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any

from zyxc.errors import DTypeError, ShapeError, TapeError
from zyxc.graph import build
from zyxc.graph.node import Node, ancestors, type_text
from zyxc.graph.ops import Op
from zyxc.graph.random import split_seed
from zyxc.graph.transforms.batching import Batcher, move_axis
from zyxc.tensor.ops.random import is_draw_count, seed_tensor
from zyxc.tensor.transforms.leaves import leaves_of, nodes_of
from zyxc.tensor.transforms.staging import finished, recorded, with_parameters


def vmap(f: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0) -> Callable[..., Any]:
    """`f` over a batch. Each axis is an int or None, for all of a tree or for each part of it.

    Keyword arguments are mapped over their first axis. Each member makes its own random draws.

    >>> import zyxc
    >>> rows = zyxc.Tensor([[1.0, 2.0], [3.0, 4.0]])
    >>> zyxc.vmap(lambda row, by: (row * by).sum(), in_axes=(0, None))(rows, 10).tolist()
    [30.0, 70.0]
    """

    @functools.wraps(f)
    def batched(*args: Any, **kwargs: Any) -> Any:
        axes = _axes("in_axes", in_axes, args, "args") | _axes("in_axes", 0, kwargs, "kwargs")
        leaves = leaves_of(args, "args") | leaves_of(kwargs, "kwargs")
        operands = {
            at: move_axis(node, _axis(at, axis, node, len(node.shape)), 0)
            for at, axis in axes.items()
            if axis is not None
            for node in nodes_of(leaves[at], at).values()
        }
        size = _batch_size(operands)
        with recorded() as recording:
            members = {at: build.placeholder(0, x.shape[1:], x.dtype) for at, x in operands.items()}
            result = f(
                *with_parameters(args, "args", members),
                **with_parameters(kwargs, "kwargs", members),
            )
            outputs = nodes_of(result, "result")
            state = [
                (cell, recording.values_of(cell)[-1])
                for cell in recording.assigned().values()
                if cell._created_at < recording.start
            ]
            if recording.collectives:
                raise TapeError("vmap cannot hold an all_reduce; call it on the result instead")
        recording.roll_back()
        mapped = {members[at]: operand for at, operand in operands.items()}
        if seed := recording.captured_as(seed_tensor()):
            mapped[seed] = split_seed(seed, size)
        roots = [*outputs.values(), *(node for _, node in state)]
        batch = Batcher(size, mapped).run(ancestors(roots, recording.is_boundary))
        wanted = _axes("out_axes", out_axes, result, "result")
        stacked = {at: _placed(batch, node, at, wanted[at]) for at, node in outputs.items()}
        assigns = [(cell, _assigned(batch, cell, node)) for cell, node in state]
        return finished(result, "result", stacked, assigns)

    return batched


def _axes(name: str, spec: Any, tree: Any, path: str) -> dict[str, int | None]:
    """The axis for each leaf of `tree`. A leaf of `spec` serves all the leaves beneath its path."""
    given, paths = leaves_of(spec, path), leaves_of(tree, path)
    for at, axis in given.items():
        if not (axis is None or type(axis) is int):
            raise DTypeError(f"vmap: {name} holds ints and None, got {axis!r} for {at}")
    found = {at: axis for start, axis in given.items() for at in _beneath(start, paths)}
    unused = [
        x for x, axis in given.items() if axis is not None and x != path and not _beneath(x, paths)
    ]
    if wrong := [*(at for at in paths if at not in found), *unused]:
        raise ShapeError(
            f"vmap: {name}={spec!r} does not fit the structure of {path} at {wrong[0]}; "
            "give one axis for all of it, or one for each part"
        )
    return found


def _beneath(start: str, paths: Collection[str]) -> list[str]:
    return [at for at in paths if at == start or at.startswith((f"{start}[", f"{start}."))]


def _axis(path: str, axis: int, node: Node, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ShapeError(
            f"vmap cannot use axis {axis} for {path}, which is "
            f"{type_text(node.shape, node.dtype)}; give an axis that it has, or None"
        )
    return axis % rank


def _batch_size(operands: Mapping[str, Node]) -> int:
    sizes = [node.shape[0] for node in operands.values()]
    if not sizes or any(size != sizes[0] for size in sizes):
        found = ", ".join(f"{at} has {node.shape[0]}" for at, node in operands.items())
        raise ShapeError(
            f"vmap needs one size along all mapped axes, but {found or 'no tensor is mapped'}; "
            "check in_axes"
        )
    return sizes[0]


def _placed(batch: Batcher, node: Node, path: str, axis: int | None) -> Node:
    if axis is not None:
        return move_axis(batch.full(node), 0, _axis(path, axis, node, len(node.shape) + 1))
    if batch.is_mapped(node):
        raise ShapeError(
            f"vmap: out_axes is None for {path}, which differs along the batch; give an axis"
        )
    return batch.value(node)


def _assigned(batch: Batcher, cell: object, node: Node) -> Node:
    if not batch.is_mapped(node):
        return batch.value(node)
    if is_draw_count(cell):  # Members that branch differently draw different numbers of times.
        return build.reduce(batch.full(node), Op.MAX, [0])
    raise TapeError(
        f"vmap: a tensor {type_text(node.shape, node.dtype)} from outside is assigned a different "
        "value by each member of the batch; return the value, or use eval() for a batch norm"
    )
