"""A planned tape, and what one replay of it does to tensors."""

from __future__ import annotations

import sys
import threading
from collections.abc import Sequence
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import numpy as np

from zyxc.errors import DTypeError, ShapeError
from zyxc.graph import build
from zyxc.graph.dtypes import Array, as_dtype
from zyxc.graph.memory import copied
from zyxc.graph.node import Node, form, substitute
from zyxc.plan import Options, Plan, plan_for
from zyxc.tensor import eager
from zyxc.tensor.handle import Handle, assign, node_of, view_of
from zyxc.tensor.recording import Cell, repoint, thread
from zyxc.tensor.trace import Trace

if TYPE_CHECKING:
    from zyxc.tensor.tensor import Tensor

_current_node = attrgetter("_node")


class FrozenTape:
    """A compiled step. `Tape.freeze` makes one."""

    def __init__(self, trace: Trace, device: str | None = None, **options: Any) -> None:
        placed = device or trace.device
        resolved = Options.resolve(device=placed, **options)
        self.plan: Plan = plan_for(trace.program(), resolved)
        self._trace = trace
        self._runner = self.plan.runner()
        self._device = placed and resolved.device
        self._inputs = trace.placeholders[: trace.input_count]
        # The node last bound for each held and each state tensor. Holding a node keeps other tapes
        # from overwriting it, so a new value means a new node.
        self._held: list[Node | None] = [None] * len(trace.held)
        self._state: list[Node | None] = [None] * len(trace.state)
        self._lock = threading.RLock()

    def explain(self) -> str:
        """The plan, kernel by kernel, and how it was chosen."""
        return self.plan.explain()

    def replay(self, inputs: Sequence[Tensor | Array] = ()) -> list[Tensor]:
        """Run the step on new inputs, advance its state, and return its outputs."""
        outputs = self._run(inputs)
        for cell in reversed(self._trace.written):
            assign(cell, outputs.pop()._node)
        return outputs

    def _run(self, inputs: Sequence[Tensor | Array]) -> list[Tensor]:
        """The outputs, then the values for the trace's `written` tensors."""
        if not isinstance(inputs, list | tuple):
            raise DTypeError(
                f"replay takes a list of inputs, got {type(inputs).__name__}; write replay([x])"
            )
        if len(inputs) != len(self._inputs):
            expected = ", ".join(form(node.shape, node.dtype) for node in self._inputs)
            raise ShapeError(
                f"replay needs {len(self._inputs)} inputs ({expected}), got {len(inputs)}; "
                "`inputs=` of freeze chooses them"
            )
        if thread.open:
            return self._record(inputs)
        held, state = self._trace.held, self._trace.state
        with self._lock:
            # Keeping the nodes until the end stops this run from overwriting its own input.
            kept = list(map(self._bind_input, range(len(inputs)), inputs))
            with eager.state_lock:
                if held and list(map(_current_node, held)) != self._held:
                    self._bind_held()
                if state:
                    is_bound = list(map(_current_node, state)) == self._state
                    if not is_bound or max(_holders(self._state)) > _UNSHARED:
                        self._take_over_state()
                    results = self._runner.run()
            if not state:
                results = self._runner.run()
            del kept
        return [view_of(build.data(result, self._device)) for result in results]

    def _bind_input(self, slot: int, value: Any) -> Node | None:
        expected = self._inputs[slot]
        if isinstance(value, Handle):
            node = value._node
            if node.shape != expected.shape or node.dtype is not expected.dtype:
                raise _mismatch(slot, expected, value)
            array = node.value
            if array is None:
                array = build.contents(node := value.realize()._node)
            self._runner.bind(slot, array)
            return node
        self._runner.bind(slot, _conforming(slot, expected, value))
        return None

    def _bind_held(self) -> None:
        held = self._trace.held
        eager.realize(held)
        for at, node in enumerate(map(_current_node, held)):
            if node is not self._held[at]:
                slot = len(self._inputs) + len(self._state) + at
                self._runner.bind(slot, build.contents(node))
                self._held[at] = node

    def _take_over_state(self) -> None:
        """Move each value of the state into memory that only its tensor refers to."""
        state = self._trace.state
        eager.realize(state)
        for at, (cell, holders) in enumerate(zip(state, _holders(self._state), strict=True)):
            if cell._node is not self._state[at] or holders > _UNSHARED:
                array = copied(build.contents(cell._node), cell._node.dtype)
                self._runner.bind(len(self._inputs) + at, array)
                repoint(cell, build.data(array, cell._node.device))
                self._state[at] = cell._node

    def _record(self, inputs: Sequence[Any]) -> list[Tensor]:
        """Replay onto the open tape, which can then differentiate and freeze this step too."""
        trace, nodes = self._trace, []
        for slot, (expected, value) in enumerate(zip(self._inputs, inputs, strict=True)):
            if not isinstance(value, Handle):
                value = Handle(_conforming(slot, expected, value))
            elif (value.shape, value.dtype) != (expected.shape, expected.dtype):
                raise _mismatch(slot, expected, value)
            nodes.append(node_of(value))
        nodes += map(node_of, (*trace.state, *trace.held))
        copies = substitute(trace.results, dict(zip(trace.placeholders, nodes, strict=True)))
        results = [view_of(build.alias(node)) for node in copies]
        for cell in reversed(trace.state):
            assign(cell, results.pop()._node)
        return results


def _conforming(slot: int, expected: Node, value: Any) -> Array:
    if isinstance(value, np.ndarray | np.generic):
        array = np.asarray(value)
    else:
        array = Handle(value).numpy()
    if array.shape != expected.shape or as_dtype(array.dtype) is not expected.dtype:
        raise _mismatch(slot, expected, array)
    flags = array.flags
    if flags.c_contiguous and flags.aligned and array.dtype.isnative:
        return array
    return copied(array, expected.dtype)


def _mismatch(slot: int, expected: Node, value: Handle | Array) -> Exception:
    message = (
        f"replay: input {slot} was frozen as {form(expected.shape, expected.dtype)}, "
        f"got {form(value.shape, as_dtype(value.dtype))}; "
    )
    if value.shape != expected.shape:
        return ShapeError(message + "freeze again for this shape, or use @zyxc.jit")
    return DTypeError(message + "cast it, or freeze again for this dtype")


def _holders(nodes: list[Node | None]) -> list[int]:
    return list(map(sys.getrefcount, nodes))


def _count_unshared() -> int:
    """What `_holders` gives for a node that only its tensor and one frozen tape refer to."""
    cell = Cell()
    cell._node = build.data(np.empty(0))
    return _holders([cell._node])[0]


_UNSHARED = _count_unshared()
