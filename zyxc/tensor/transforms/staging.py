"""Tracing a function on placeholders, for a loop, a branch or `vmap` to run in its own way."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from zyxc.errors import TapeError
from zyxc.graph.control import parameter_like
from zyxc.graph.inline import inline_all
from zyxc.graph.node import Node, ancestors
from zyxc.graph.ops import Op
from zyxc.tensor import eager
from zyxc.tensor.handle import assign, view_of, wrap
from zyxc.tensor.tracing.recording import Cell, Recording, thread
from zyxc.tensor.transforms.leaves import map_tree


@contextlib.contextmanager
def recorded() -> Iterator[Recording]:
    """A recording for the block. If that fails, its assigns are undone."""
    recording = Recording()
    try:
        yield recording
    except BaseException:
        recording.stop()
        recording.roll_back()
        raise
    finally:
        recording.stop()


def with_parameters(tree: Any, path: str, parameters: Mapping[str, Node]) -> Any:
    return map_tree(lambda at, x: view_of(parameters[at]) if at in parameters else x, tree, path)


def parameters_like(nodes: Mapping[str, Node]) -> dict[str, Node]:
    return {path: parameter_like(node) for path, node in nodes.items()}


class State(NamedTuple):
    """A tensor from outside that the function assigns."""

    cell: Cell
    parameter: Node
    update: Node


class Staged:
    """What `function` computes, as a graph over placeholders alone. Its assigns are undone.

    `function` makes its own parameters, and returns its results by path. Each value from outside
    gets a parameter too: `captured` has its operand.
    """

    def __init__(
        self,
        name: str,
        function: Callable[[], dict[str, Node]],
        shared: dict[Node, Node] | None = None,
    ) -> None:
        """`shared` has the parameter for each operand, for two branches to use the same ones."""
        with recorded() as recording:
            results = function()
            assigned = {
                first: (cell, recording.values_of(cell)[-1])
                for first, cell in recording.assigned().items()
                if cell._created_at < recording.start
            }
            _require_repeatable(name, recording, set(assigned))
        recording.roll_back()
        roots = [*results.values(), *assigned, *(update for _, update in assigned.values())]
        leaves, history = recording.subgraph(roots)
        self.captured: dict[Node, Node] = {}
        given = {node: node for node in history if node.op is Op.INPUT}
        for leaf in leaves:
            is_entry = leaf.op is Op.ALIAS and leaf.serial > recording.start
            operand, parameter = leaf.inputs[0] if is_entry else leaf, parameter_like(leaf)
            given[leaf] = parameter if shared is None else shared.setdefault(operand, parameter)
            self.captured[given[leaf]] = operand
        copies, _ = inline_all((node for node in history if node not in given), given)
        self.results = {path: copies[node] for path, node in results.items()}
        self.state = [State(cell, given[x], copies[y]) for x, (cell, y) in assigned.items()]


def _require_repeatable(name: str, recording: Recording, assigned: set[Node]) -> None:
    if recording.collectives:
        raise TapeError(f"{name} cannot hold an all_reduce; call it on the result instead")
    for owner, attribute, old in recording.rebound():
        if (
            isinstance(new := vars(owner).get(attribute), Cell)
            and recording.captured_as(new) is not old
        ):
            raise TapeError(
                f"{name}: {type(owner).__name__}.{attribute} was read and then bound to a new "
                f"tensor, but Python runs only once; write self.{attribute}.assign(...)"
            )
    for read in recording.reads:
        if not (read.is_copy or assigned.isdisjoint(ancestors([read.node], recording.is_boundary))):
            raise TapeError(
                f"{name}: {read.file}:{read.line} read a tensor that the function also assigns, "
                "but its Python runs only once; branch with zyxc.cond or Tensor.where"
            )


def finished(
    tree: Any, path: str, nodes: Mapping[str, Node], state: Iterable[tuple[Cell, Node]] = ()
) -> Any:
    """Assign the `state`, and return `tree` with `nodes` as its leaves."""
    state = list(state)
    if state and not thread.open:  # If a check fails or a loop never ends, nothing is assigned.
        eager.stored_values([*nodes.values(), *(node for _, node in state)])
    tensors = {at: wrap(node) for at, node in nodes.items()}
    for cell, node in state:
        assign(cell, node)
    if not thread.open:  # They share most of their work.
        eager.defer_together([*tensors.values(), *(cell for cell, _ in state)])
    return map_tree(tensors.get, tree, path)
