"""One call of a model, recorded so that its graph can be looked at or changed."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from zyxc.graph.node import Node
from zyxc.tensor.handle import node_of
from zyxc.tensor.tensor import Tensor
from zyxc.tensor.tracing.recording import Cell, Recording
from zyxc.tensor.trees import TreeDef, flatten, flatten_call, require_plain


class Call(NamedTuple):
    recording: Recording
    result: TreeDef
    outputs: list[Node]
    assigned: list[Cell]
    computed: list[Node]  # oldest first
    held: dict[Node, Cell]  # the tensors that it only reads, but for its arguments


def recorded(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Call:
    given: dict[int, Tensor] = {}
    args, kwargs = list(map(_as_tensor, args)), {name: _as_tensor(x) for name, x in kwargs.items()}
    flatten_call(args, kwargs, given)
    recording, returned = Recording(needs_primitives=True), dict[int, Tensor]()
    try:
        result = flatten(function(*args, **kwargs), returned)
        require_plain(result, "a quantized model")
        outputs = list(map(node_of, returned.values()))
    except BaseException:
        recording.roll_back()
        raise
    finally:
        recording.stop()
    assigned = list(recording.assigned().values())
    _, computed = recording.subgraph([*outputs, *(cell._node for cell in assigned)])
    varying = {*given, *map(id, assigned)}
    held = {node: cell for node, cell in recording.captured().items() if id(cell) not in varying}
    return Call(recording, result, outputs, assigned, computed, held)


def _as_tensor(argument: Any) -> Any:
    return Tensor(argument) if isinstance(argument, np.ndarray) else argument
