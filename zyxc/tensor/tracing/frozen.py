"""`FrozenTape`: a compiled trace, and the binding of inputs and state on each replay."""

from __future__ import annotations

import functools
import os
import sys
import warnings
from collections.abc import Sequence
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from zyxc.autotune_db.encoding import encoded
from zyxc.backends.devices import AUTO
from zyxc.backends.protocol import Runner
from zyxc.errors import DTypeError, ShapeError, ZyxcWarning
from zyxc.graph import build
from zyxc.graph.dtypes import Array, as_dtype
from zyxc.graph.encoded import Encoded, encoding_of
from zyxc.graph.host.memory import Contents, copied
from zyxc.graph.node import Node, Shape, substitute, type_text
from zyxc.graph.program import Program
from zyxc.graph.sizes.binding import Binder, at_sizes
from zyxc.graph.sizes.symbols import Size, symbols_in, value_of
from zyxc.interrupts import uninterrupted
from zyxc.locks import fork_safe_lock
from zyxc.plan import Options, Plan, load_plan, run_once
from zyxc.plan.varying import VaryingRunner
from zyxc.stopwatch import stage
from zyxc.tensor import eager
from zyxc.tensor.handle import (
    Handle,
    as_subclass,
    assign,
    from_array,
    node_of,
    tensor_maker,
    view_of,
)
from zyxc.tensor.tracing import tapefile
from zyxc.tensor.tracing.freeze_hooks import note_request
from zyxc.tensor.tracing.mixed_precision import in_precision
from zyxc.tensor.tracing.recording import Cell, note_collective, note_op, repoint, thread
from zyxc.tensor.tracing.staleness import ReplayGuards
from zyxc.tensor.tracing.trace import Trace

if TYPE_CHECKING:
    from zyxc.tensor.tensor import Tensor

_current_node = attrgetter("_node")
_SKIPPED = (
    'a step under precision="f16" was skipped, since it would have left infinity or NaN in its '
    'state. If that keeps happening, look for values beyond 65504, or use precision="bf16"'
)


class FrozenTape:
    """A compiled step. `Tape.freeze` makes one."""

    def __init__(
        self,
        trace: Trace,
        device: str | None = None,
        guards: ReplayGuards | None = None,
        **options: Any,
    ) -> None:
        placed = device or trace.device
        trace, resolved = _with_options(trace, device, **options)
        self._guards = guards
        self._source = trace
        self._options = resolved
        self._device = placed and resolved.device
        self._inputs = trace.placeholders[: trace.input_count]
        outputs = trace.results[: trace.output_count + len(trace.written)]
        label = None if self._device == AUTO else self._device
        varying = functools.partial(from_array, device=label)
        self._makers = [
            varying if symbols_in(n.shape) else tensor_maker(n.shape, n.dtype, label)
            for n in outputs
        ]
        self._lock = fork_safe_lock()
        self._load()

    def _load(self) -> None:
        """Plan for the way that the held tensors are stored now."""
        trace = self._source
        encodings = [encoding_of(cell._node) for cell in trace.held]
        with stage("capture"):
            trace = trace.with_decoding(encodings) if any(encodings) else trace
            note_request(trace, self._options)
            plan, runner = load_plan(trace.program(), self._options)
        uninterrupted(self._adopt, trace, plan, runner, encodings)

    def _adopt(self, trace: Trace, plan: Plan, runner: Runner, encodings: Sequence[object]) -> None:
        self._trace, self._plan, self._runner, self._encodings = trace, plan, runner, encodings
        self.plan = plan.public()
        # The node last bound for each held and each state tensor. Holding a node keeps other tapes
        # from overwriting it, so a new value means a new node.
        self._held: list[Node | None] = [None] * len(trace.held)
        self._state: list[Node | None] = [None] * len(trace.state)
        self._seen: list[Node] = []  # of the source's held tensors
        # C changes all the state in one native call. Elsewhere, Ctrl-C could come between changes.
        self._is_atomic = not trace.written and plan.device == "c"

    def _follow_encodings(self) -> None:
        """A narrow weight's parts are inputs of the plan, so assigning to it takes another."""
        if (nodes := list(map(_current_node, self._source.held))) != self._seen:
            if list(map(encoding_of, nodes)) != self._encodings:
                self._load()
            self._seen = nodes

    def explain(self) -> str:
        """The plan, kernel by kernel, and how it was chosen."""
        return self._plan.explain(self._trace.program())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the graph, the present state and the plan for `zyxc.load`, wholly or not at all."""
        with self._lock:
            self._follow_encodings()
            trace, basis = self._trace, self._plan.records
        cells = [*trace.state, *trace.held]
        with eager.state_lock:
            nodes = list(map(_current_node, cells))  # No replay overwrites a node that is held.
        contents = tapefile.Contents(
            program=trace.program(),
            output_count=trace.output_count,
            arrays=eager.arrays_of(nodes),
            device=self._device,
            disable=sorted(self._options.disable),
            records=[*map(encoded, basis["trials"]), encoded(basis["search"])] if basis else [],
            may_skip=trace.may_skip,
            math=self._options.math,
            memory=self._options.memory,
            precision=self._options.precision and self._options.precision.name,
            assumes_one_rank=trace.assumes_one_rank,
        )
        tapefile.write(Path(path), contents)

    def _repr_html_(self) -> str:
        """The page of `zyxc explain --html`, for a notebook."""
        from zyxc.report import page, plan_report  # Templates are slow to import.

        program = self._trace.program()
        report = plan_report.PlanReport(program, self._options, self._plan, "Frozen tape")
        return page.iframe(report)

    def replay(self, inputs: Sequence[Tensor | Array] = ()) -> list[Tensor]:
        """Run the step on new inputs, advance its state, and return its outputs."""
        if not isinstance(inputs, (list, tuple)):
            raise DTypeError(
                f"replay takes a list of inputs, got {type(inputs).__name__}; write replay([x])"
            )
        if len(inputs) != len(self._inputs):
            types = ", ".join(type_text(node.shape, node.dtype) for node in self._inputs)
            raise ShapeError(
                f"replay needs {len(self._inputs)} inputs ({types}), got {len(inputs)}; "
                "`inputs=` of freeze chooses them"
            )
        if guards := self._guards:
            guards.require()
            if thread.open:
                guards.propagate()
        outputs = self._run(inputs, self._trace.written)
        for at in self._trace.output_classes:
            outputs[at] = as_subclass(outputs[at], self._trace.output_classes[at])
        return outputs

    def _leave_uncropped(self, outputs: Sequence[int]) -> None:
        """These outputs go to another plan with the same bounds, so they may stay padded."""
        if isinstance(self._runner, VaryingRunner):
            self._runner.leave_uncropped(outputs)

    def _run(self, inputs: Sequence[Tensor | Array], written: Sequence[Cell]) -> list[Tensor]:
        """`replay`, assigning to `written` in place of the trace's own `written` tensors."""
        if thread.open:
            return _assign_trailing(self._record(inputs), written)
        with self._lock:
            if self._held:
                self._follow_encodings()
            runner, nodes = self._runner, []
            for expected in self._inputs:
                value = inputs[slot := expected.attr]
                if not isinstance(value, Handle):
                    runner.bind(slot, _checked_array(slot, expected, value))
                    continue
                node = value._node
                is_same = node.shape == expected.shape or _may_fit(node.shape, expected.shape)
                if not is_same or node.dtype is not expected.dtype:
                    raise _mismatch(slot, expected, value)
                if (array := node.value) is None or node.is_state:
                    (array,) = eager.stored_values([node := value.realize()._node])
                runner.bind(slot, array.whole if type(array) is Encoded else array)
                nodes.append(node)  # Holding it stops this run from overwriting its own input.
            if self._state or written:
                outputs = self._update(written)
            else:
                if self._held:
                    self._bind_held()
                outputs = self._step(written)
        return _without_skip_flag(outputs) if self._trace.may_skip else outputs

    def _update(self, written: Sequence[Cell]) -> list[Tensor]:
        """`_step`, atomically with respect to other threads and signal handlers."""
        with eager.state_lock:
            self._bind_held()
            is_bound = list(map(_current_node, self._trace.state)) == self._state
            if not is_bound or max(_refcounts(self._state), default=0) > _UNSHARED:
                self._unshare_state()
            return self._step(written) if self._is_atomic else uninterrupted(self._step, written)

    def _step(self, written: Sequence[Cell]) -> list[Tensor]:
        runner = self._runner
        outputs: list[Tensor] = []
        for array in runner.run():
            outputs.append(self._makers[len(outputs)](array))
        runner.release(len(self._inputs))
        return _assign_trailing(outputs, written) if written else outputs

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

    def _unshare_state(self) -> None:
        """Copy on write: give each state tensor a buffer of its own, to be updated in place."""
        state = self._trace.state
        eager.realize(state)
        for at, (cell, refcount) in enumerate(zip(state, _refcounts(self._state), strict=True)):
            if cell._node is not self._state[at] or refcount > _UNSHARED:
                self._state[at] = None  # in case of an interrupt
                array = self._runner.owned(build.stored(cell._node))
                self._runner.bind(len(self._inputs) + at, array)
                repoint(cell, _state_node(array, cell._node.device))
                self._state[at] = cell._node

    def _record(self, inputs: Sequence[Any]) -> list[Tensor]:
        """Inline the trace into the open tape, which can then differentiate and freeze it too."""
        trace, nodes = self._source, []
        for slot, (expected, value) in enumerate(zip(self._inputs, inputs, strict=True)):
            if not isinstance(value, Handle):
                value = Handle(_checked_array(slot, expected, value))
            elif value.dtype is not expected.dtype or not _may_fit(value.shape, expected.shape):
                raise _mismatch(slot, expected, value)
            static = (axis for axis, size in enumerate(expected.shape) if type(size) is int)
            nodes.append(build.with_fixed_sizes(node_of(value), static))
        nodes += map(node_of, (*trace.state, *trace.held))
        arguments = dict(zip(trace.placeholders, nodes, strict=True))
        roots, shapes = [*trace.collectives, *trace.results], [x.shape for x in trace.placeholders]
        if symbols_in(shapes):
            values = Binder(shapes, trace.guards).values([x.shape for x in nodes])
            copies = at_sizes(roots, arguments, values)
        else:
            copies = substitute(roots, arguments)
        for _ in trace.collectives:
            note_collective(copies.pop(0))
        results = [view_of(build.alias(node)) for node in copies]
        note_op(thread.open)
        for recording in thread.open:
            recording.assumes_one_rank |= trace.assumes_one_rank
        _assign_trailing(results, trace.state)
        if trace.may_skip:
            del results[trace.output_count - 1]
        return results


def run_unfrozen(
    trace: Trace, inputs: Sequence[Cell], written: Sequence[Cell], **options: Any
) -> list[Tensor]:
    """Run `trace` once, without tuning. For a trace that may never be needed again."""
    is_placed = options.get("device") or trace.device
    options["tune"] = 0
    trace, resolved = _with_options(trace, **options)
    label = resolved.device if is_placed and resolved.device != AUTO else None
    program = Program.capture(trace.placeholders, trace.results, collectives=trace.collectives)
    with eager.state_lock:
        arrays = eager.stored_values([cell._node for cell in (*inputs, *trace.state, *trace.held)])
        values = [from_array(array, label) for array in run_once(program, arrays, resolved)]
        outputs = uninterrupted(_assign_trailing, values, [*written, *trace.state])
    return _without_skip_flag(outputs) if trace.may_skip else outputs


def _with_options(trace: Trace, device: str | None = None, **options: Any) -> tuple[Trace, Options]:
    resolved = Options.resolve(device=device or trace.device, **options)
    return in_precision(trace, resolved.precision) if resolved.precision else trace, resolved


def _without_skip_flag(outputs: list[Tensor]) -> list[Tensor]:
    if outputs.pop().item():
        warnings.warn(_SKIPPED, ZyxcWarning, stacklevel=4)
    return outputs


def _state_node(array: Contents, device: str | None) -> Node:
    node = build.data(array, device)
    node.is_state = True
    return node


def _assign_trailing(values: list[Tensor], written: Sequence[Cell]) -> list[Tensor]:
    """Assign the trailing `values` to the `written` tensors, and return the rest."""
    for cell in reversed(written):
        assign(cell, values.pop()._node)
    return values


def _checked_array(slot: int, expected: Node, value: Any) -> Array:
    if isinstance(value, (np.ndarray, np.generic)):
        array = np.asarray(value)
    else:
        array = Handle(value).numpy()
    if not (array.shape == expected.shape or _may_fit(array.shape, expected.shape)) or (
        array.dtype is not expected.dtype.numpy and as_dtype(array.dtype) is not expected.dtype
    ):
        raise _mismatch(slot, expected, array)
    flags = array.flags
    if flags.c_contiguous and flags.aligned and array.dtype.isnative:
        return array
    # The runner itself copies an input whose size varies.
    return array if symbols_in(expected.shape) else copied(array, expected.dtype)


def _may_fit(shape: Shape, expected: Shape) -> bool:
    """The runner checks the sizes that vary."""
    pairs = zip(map(value_of, shape), expected, strict=False)
    return len(shape) == len(expected) and all(isinstance(b, Size) or a == b for a, b in pairs)


def _mismatch(slot: int, expected: Node, value: Handle | Array) -> Exception:
    message = (
        f"replay: input {slot} was frozen as {type_text(expected.shape, expected.dtype)}, "
        f"got {type_text(value.shape, as_dtype(value.dtype))}; "
    )
    if not _may_fit(value.shape, expected.shape):
        return ShapeError(message + "freeze again for this shape, or use @zyxc.jit")
    return DTypeError(message + "cast it, or freeze again for this dtype")


def _refcounts(nodes: list[Node | None]) -> list[int]:
    return list(map(sys.getrefcount, nodes))


def _unshared_refcount() -> int:
    """The reference count of a node that only its tensor and one frozen tape refer to."""
    cell = Cell()
    cell._node = build.data(np.empty(0))
    return _refcounts([cell._node])[0]


_UNSHARED = _unshared_refcount()
