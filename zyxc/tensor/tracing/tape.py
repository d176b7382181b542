"""Recording a computation, to differentiate it and to compile it."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Iterable, Mapping
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self

from zyxc.errors import DTypeError, TapeError
from zyxc.graph import build
from zyxc.graph.node import Node, ancestors, next_serial, type_text
from zyxc.graph.ops import Op
from zyxc.graph.program import Program
from zyxc.graph.transforms.gradients import gradients, is_seed
from zyxc.interrupts import uninterrupted
from zyxc.plan import Options, run_once
from zyxc.tensor import eager
from zyxc.tensor.handle import Handle, node_of, view_of
from zyxc.tensor.tracing.frozen import FrozenTape
from zyxc.tensor.tracing.recording import Recording, repoint, thread
from zyxc.tensor.tracing.staleness import ReplayGuards, note_freeze
from zyxc.tensor.tracing.trace import build_trace, require_replayable
from zyxc.tensor.unused_gradient import UnusedGradient

if TYPE_CHECKING:
    from zyxc.tensor.tensor import Tensor


class Tape:
    """Records tensor ops in this thread until `realize`, `freeze` or the end of its block.

    >>> from zyxc import Tape, Tensor
    >>> x = Tensor([1.0, 2.0])
    >>> with Tape(x) as tape:
    ...     (slope,) = tape.gradient((x * x).sum(), [x])
    ...     step = tape.freeze([slope], tune=0)
    >>> step.replay([Tensor([3.0, 4.0])])[0].tolist()
    [6.0, 8.0]
    """

    def __init__(self, *things: Any) -> None:
        """Each thing is a tensor, a list of them, or an object with `get_params()`."""
        given = tensors_in(things, "Tape")
        self._given: dict[int, Tensor] = {}
        self._differentiated: list[weakref.ref[Tensor]] = []  # targets and their gradients
        self._guards: ReplayGuards | None = None
        self.extend(given)
        uninterrupted(self._open)

    def _open(self) -> None:
        self._recording = Recording()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error and self._recording.is_open and not isinstance(error, GeneratorExit):
            self._recording.stop()
            self._recording.roll_back()  # A failed step must not leave half of its assigns behind.
        self._end()

    def __del__(self, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        # As Python exits, the globals of modules may already be gone.
        if hasattr(self, "_recording") and not is_exiting():
            self._end()

    def _end(self) -> None:
        if self._recording.is_open:
            self._recording.stop()
            live = [tensor for each in self._differentiated if (tensor := each()) is not None]
            results = [*live, *self._recording.assigned().values()]
            eager.defer_together(results)
            try:
                eager.flush_collectives(results)
            except BaseException:
                self._recording.roll_back()
                raise

    def add(self, tensor: Tensor) -> None:
        """Give the tape one more tensor: a default input of `freeze`, or state if assigned."""
        self.extend([tensor])

    def extend(self, tensors: Any) -> None:
        self._given |= {id(tensor): tensor for tensor in tensors_in(tensors, "Tape.extend")}

    def gradient(self, target: Tensor, sources: Any) -> list[Tensor]:
        """The gradient of `target`, summed if it is no scalar, for each tensor in `sources`."""
        wanted = tensors_in(sources, "gradient")
        _require_float("target", target)
        for source in wanted:
            _require_float("source", source)
        recording = self._recording
        was_open = recording.is_open
        if recording.is_after_end(target):
            raise TapeError(
                "gradient: the target was computed after the tape ended, so it is not on it; "
                "compute it inside the `with` block"
            )
        known = recording.values_of(target)
        is_from_outside = recording.is_boundary(known[-1] if known else target._node)
        if is_from_outside and not any(source is target for source in wanted):
            raise TapeError(
                "gradient: the target was not computed on this tape; "
                "compute it inside the `with` block, in the thread that opened it"
            )
        histories = [recording.values_of(source) for source in wanted]
        if not was_open:
            recording.resume()
        try:
            root = known[-1] if known else node_of(target)
            leaves, computed = recording.subgraph([root])
            used = {*leaves, *computed} if any(len(each) > 1 for each in histories) else set()
            nodes = [
                root if source is target else _latest_used(history or [node_of(source)], used)
                for source, history in zip(wanted, histories, strict=True)
            ]
            _require_own_thread(wanted, recording, leaves)
            began, ends = next_serial(), list[tuple[int, int]]()
            results = gradients(root, nodes, computed, ends)
            for each in thread.open:
                each.lines.note_gradient(began, ends)
            if not any(results) and not isinstance(target, UnusedGradient):
                _require_connected(root, nodes, recording, hasattr(sources, "get_params"))
            found_gradients = [
                view_of(build.alias(result)) if result else view_of(node.like(0), UnusedGradient)
                for node, result in zip(nodes, results, strict=True)
            ]
        finally:
            if not was_open:
                recording.stop()
        if was_open:
            self._differentiated += map(weakref.ref, (target, *found_gradients))
        eager.defer_together(found_gradients if was_open else [target, *found_gradients])
        eager.flush_collectives(found_gradients)
        return found_gradients

    def realize(self, outputs: Any = ()) -> list[Tensor]:
        """End the recording, compute `outputs` and the assigns as one program, and return them."""
        wanted = tensors_in(outputs, "realize")
        recording = self._recording
        was_open = recording.is_open
        recording.stop()
        if thread.open:  # An enclosing tape is recording all this, and will run it.
            eager.flush_collectives()
            return wanted
        cells = [cell for cell in (*wanted, *recording.assigned().values()) if cell._node.inputs]
        sent = {node for node in recording.collectives if node.value is not None}
        buckets = eager.take_collectives([c for c in recording.collectives if c not in sent])
        nodes = [*(cell._node for cell in cells), *buckets]
        leaves, computed = recording.subgraph(nodes, sent)
        try:
            options = Options.resolve(device=next((n.device for n in nodes if n.device), None))
            inputs = eager.stored_values([build.strip_aliases(leaf) for leaf in leaves])
            origins = recording.lines.origins(computed)
            program = Program.capture(leaves, nodes, between=computed, origins=origins)
            results = run_once(program, inputs, options, is_tiered=True)
        except BaseException:
            if was_open:
                recording.roll_back()
            raise
        for bucket, result in zip(buckets, results[len(cells) :], strict=True):
            build.cache_value(bucket, result)
        for cell, node, result in zip(cells, nodes, results, strict=False):
            repoint(cell, build.data(result, node.device, node.shape))
        return wanted

    def freeze(
        self,
        outputs: Any,
        inputs: Any = None,
        *,
        device: str | None = None,
        tune: float | None = None,
        disable: Iterable[str] = (),
        precision: str | None = None,
        math: str | None = None,
        memory: int | None = None,
    ) -> FrozenTape:
        """End the recording and plan it for replay. No state changes until a replay.

        `inputs` are the tensors that each replay replaces; by default those given to the tape,
        less the ones it assigns. `tune` bounds the search in seconds, and `disable` names rules
        and patterns to leave out. `precision`, "bf16" or "f16", is what products round their
        operands to. `math="fast"` allows rules that may lose accuracy. `memory` bounds
        `plan.peak_bytes`. A tape can be frozen again, with other arguments.
        """
        recording = self._recording
        assigned = recording.assigned().values()
        if assigned and not (recording.is_open or recording.is_rolled_back):
            raise TapeError(
                "freeze: this tape has ended and its assigns have happened; "
                "call freeze inside the `with` block, in place of realize"
            )
        try:
            given = list(self._given.values())
            if inputs is None:
                state = set(map(id, assigned))
                inputs = [tensor for tensor in given if id(tensor) not in state]
            wanted, replaced = tensors_in(outputs, "freeze"), tensors_in(inputs, "freeze")
            trace = build_trace(recording, wanted, replaced, given)
            require_replayable(recording, trace, replaced, given)
        finally:
            recording.stop()
            recording.roll_back()
        trace.warn_of_local_state()
        options = {"tune": tune, "disable": disable, "precision": precision, "math": math}
        if self._guards is None:  # A later freeze keeps the guards of the recording.
            self._guards = ReplayGuards(recording, trace)
            note_freeze(recording)
        return FrozenTape(trace, device, self._guards, memory=memory, **options)


def tensors_in(things: Any, name: str) -> list[Tensor]:
    """The tensors in a tensor, an object with `get_params()`, or any nesting of those."""
    if isinstance(things, Handle._tensor_class):
        return [things]
    if hasattr(things, "get_params"):
        things = things.get_params()
    if isinstance(things, Mapping):
        things = things.values()
    if not isinstance(things, Iterable) or isinstance(things, str) or hasattr(things, "__array__"):
        raise DTypeError(
            f"{name} takes tensors, lists of them and objects with get_params(), "
            f"got {type(things).__name__}; wrap data in Tensor(...)"
        )
    found: list[Tensor] = []
    for thing in things:
        found += [thing] if isinstance(thing, Handle._tensor_class) else tensors_in(thing, name)
    return found


def _require_float(role: str, tensor: Any) -> None:
    if not isinstance(tensor, Handle) or not tensor.dtype.is_float:
        found = (
            type_text(tensor.shape, tensor.dtype) if isinstance(tensor, Handle) else repr(tensor)
        )
        raise DTypeError(f"gradient needs a float tensor as {role}, got {found}; cast it")


def _require_own_thread(sources: list[Tensor], recording: Recording, leaves: list[Node]) -> None:
    """Detect ops from another thread: they read a source directly, not through its alias."""
    captured = [recording.captured_as(source) for source in sources]
    direct = [alias.inputs[0] for alias in captured if alias]
    direct += filter(recording.is_boundary, (source._node for source in sources))
    if not set(leaves).isdisjoint(ancestors(direct, lambda node: node.op is not Op.ALIAS)):
        raise TapeError(
            "gradient: part of the target was computed in another thread, which a tape does not "
            "record; compute all of it in the thread that opened the tape"
        )


def _require_connected(
    target: Node, sources: list[Node], recording: Recording, is_model: bool
) -> None:
    """Raise for a target that depends on no source, unless zeros are probably intended."""

    def is_cut(node: Node) -> bool:
        return build.is_detached(node) or recording.is_boundary(node)

    on_tape = set(ancestors([target], is_cut))
    if not sources or not on_tape.isdisjoint(sources) or any(map(is_seed, on_tape)):
        return
    earlier = set(ancestors([target], build.is_detached))
    if is_model or len(sources) > 1 or build.strip_aliases(sources[0]) in earlier:
        raise TapeError(
            "gradient: on this tape the target depends on none of the sources; "
            "run the whole forward pass inside the `with` block, with no detach() or numpy() in it"
        )


def _latest_used(history: list[Node], used: set[Node]) -> Node:
    """Of the values that an assigned tensor has had, the last that the target depends on."""
    return next((node for node in reversed(history) if node in used), history[-1])
