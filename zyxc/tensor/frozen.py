"""A planned tape, and what one replay of it does to tensors."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Sequence
from operator import attrgetter, call
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from zyxc.backends.devices import AUTO
from zyxc.errors import DTypeError, ShapeError, ZyxcWarning
from zyxc.graph import build
from zyxc.graph.dtypes import Array, as_dtype
from zyxc.graph.memory import Contents, copied
from zyxc.graph.node import Node, form, substitute
from zyxc.interrupts import uninterrupted
from zyxc.locks import fork_safe_lock
from zyxc.plan import Options, plan_for
from zyxc.tensor import eager, tapefile
from zyxc.tensor.handle import Handle, assign, node_of, view_of
from zyxc.tensor.precision import in_precision
from zyxc.tensor.recording import Cell, note_collective, note_op, repoint, thread
from zyxc.tensor.requests import note_request
from zyxc.tensor.trace import Trace

if TYPE_CHECKING:
    from zyxc.tensor.tensor import Tensor

_current_node = attrgetter("_node")
_SKIPPED = (
    'a step under precision="f16" was skipped, since it would have left infinity or NaN in its '
    'state. If that keeps happening, look for values beyond 65504, or use precision="bf16"'
)


class FrozenTape:
    """A compiled step. `Tape.freeze` makes one."""

    def __init__(self, trace: Trace, device: str | None = None, **options: Any) -> None:
        placed = device or trace.device
        resolved = Options.resolve(device=placed, **options)
        if resolved.precision:
            trace = in_precision(trace, resolved.precision)
        note_request(trace, resolved)
        self._plan = plan_for(trace.program(), resolved)
        self.plan = self._plan.public()
        self._trace = trace
        self._options = resolved
        self._runner = self._plan.runner()
        self._device = placed and resolved.device
        self._inputs = trace.placeholders[: trace.input_count]
        outputs = trace.results[: trace.output_count + len(trace.written)]
        label = None if self._device == AUTO else self._device
        self._makers = [build.data_maker(n.shape, n.dtype, label) for n in outputs]
        # The node last bound for each held and each state tensor. Holding a node keeps other tapes
        # from overwriting it, so a new value means a new node.
        self._held: list[Node | None] = [None] * len(trace.held)
        self._state: list[Node | None] = [None] * len(trace.state)
        self._lock = fork_safe_lock()
        # C changes all the state in one native call. Elsewhere, Ctrl-C could come between changes.
        self._is_atomic = not trace.written and self._plan.device == "c"

    def explain(self) -> str:
        """The plan, kernel by kernel, and how it was chosen."""
        return self._plan.explain()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the graph, the present state and the plan for `zyxc.load`, wholly or not at all."""
        trace, basis = self._trace, self._plan.basis
        cells = [*trace.state, *trace.held]
        with eager.state_lock:
            nodes = list(map(_current_node, cells))  # No replay overwrites a node that is held.
        contents = tapefile.Contents(
            program=trace.program(),
            output_count=trace.output_count,
            arrays=eager.arrays_of(nodes),
            device=self._device,
            disable=sorted(self._options.disable),
            records=basis["records"] if basis else [],
            may_skip=trace.may_skip,
        )
        tapefile.write(Path(path), contents)

    def _repr_html_(self) -> str:
        """The page of `zyxc explain --html`, for a notebook."""
        from zyxc.report import findings, page  # Templates are slow to import.

        program = self._trace.program()
        return page.framed(findings.Findings(program, self._options, self._plan, "Frozen tape"))

    def replay(self, inputs: Sequence[Tensor | Array] = ()) -> list[Tensor]:
        """Run the step on new inputs, advance its state, and return its outputs."""
        return self._run(inputs, self._trace.written)

    def _run(self, inputs: Sequence[Tensor | Array], written: Sequence[Cell]) -> list[Tensor]:
        """`replay`, with a tensor to assign in place of each of the trace's `written` ones."""
        if not isinstance(inputs, (list, tuple)):
            raise DTypeError(
                f"replay takes a list of inputs, got {type(inputs).__name__}; write replay([x])"
            )
        if len(inputs) != len(self._inputs):
            forms = ", ".join(form(node.shape, node.dtype) for node in self._inputs)
            raise ShapeError(
                f"replay needs {len(self._inputs)} inputs ({forms}), got {len(inputs)}; "
                "`inputs=` of freeze chooses them"
            )
        if thread.open:
            return _assigned(self._record(inputs), written)
        runner, nodes = self._runner, []
        with self._lock:
            for slot, expected in enumerate(self._inputs):
                value = inputs[slot]
                if not isinstance(value, Handle):
                    runner.bind(slot, _conforming(slot, expected, value))
                    continue
                node = value._node
                if node.shape != expected.shape or node.dtype is not expected.dtype:
                    raise _mismatch(slot, expected, value)
                if (array := node.value) is None or node.is_state:
                    (array,) = eager.stored_values([node := value.realize()._node])
                runner.bind(slot, array)
                nodes.append(node)  # Holding it stops this run from overwriting its own input.
            if self._state or written:
                outputs = self._update(written)
            else:
                self._bind_held()
                outputs = self._step(written)
        if self._trace.may_skip and outputs.pop(self._trace.output_count - 1).item():
            warnings.warn(_SKIPPED, ZyxcWarning, stacklevel=3)
        return outputs

    def _update(self, written: Sequence[Cell]) -> list[Tensor]:
        """`_step`, as one change to other threads and to signal handlers."""
        with eager.state_lock:
            self._bind_held()
            is_bound = list(map(_current_node, self._trace.state)) == self._state
            if not is_bound or max(_holders(self._state), default=0) > _UNSHARED:
                self._take_over_state()
            return self._step(written) if self._is_atomic else uninterrupted(self._step, written)

    def _step(self, written: Sequence[Cell]) -> list[Tensor]:
        outputs = list(map(view_of, map(call, self._makers, self._runner.run())))
        self._runner.release(len(self._inputs))
        return _assigned(outputs, written) if written else outputs

    def _bind_held(self) -> None:
        held = self._trace.held
        if not held or list(map(_current_node, held)) == self._held:
            return
        with eager.state_lock:
            eager.realize(held)
            for at, node in enumerate(map(_current_node, held)):
                if node is not self._held[at]:
                    slot = len(self._inputs) + len(self._state) + at
                    self._held[at] = None  # in case of an interrupt
                    self._runner.bind(slot, build.stored(node))
                    self._held[at] = node

    def _take_over_state(self) -> None:
        """Move each value of the state into memory that only its tensor refers to."""
        state = self._trace.state
        eager.realize(state)
        for at, (cell, holders) in enumerate(zip(state, _holders(self._state), strict=True)):
            if cell._node is not self._state[at] or holders > _UNSHARED:
                self._state[at] = None  # in case of an interrupt
                array = self._runner.owned(build.stored(cell._node))
                self._runner.bind(len(self._inputs) + at, array)
                repoint(cell, _state_node(array, cell._node.device))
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
        arguments = dict(zip(trace.placeholders, nodes, strict=True))
        copies = substitute([*trace.collectives, *trace.results], arguments)
        for _ in trace.collectives:
            note_collective(copies.pop(0))
        results = [view_of(build.alias(node)) for node in copies]
        note_op(thread.open)
        _assigned(results, trace.state)
        if trace.may_skip:
            del results[trace.output_count - 1]
        return results


def _state_node(array: Contents, device: str | None) -> Node:
    node = build.data(array, device)
    node.is_state = True
    return node


def _assigned(values: list[Tensor], written: Sequence[Cell]) -> list[Tensor]:
    """What is left of `values` after the last ones have gone to the `written` tensors."""
    for cell in reversed(written):
        assign(cell, values.pop()._node)
    return values


def _conforming(slot: int, expected: Node, value: Any) -> Array:
    if isinstance(value, (np.ndarray, np.generic)):
        array = np.asarray(value)
    else:
        array = Handle(value).numpy()
    if array.shape != expected.shape or (
        array.dtype is not expected.dtype.numpy and as_dtype(array.dtype) is not expected.dtype
    ):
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
