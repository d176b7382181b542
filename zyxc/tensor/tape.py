"""Recording a computation, to differentiate it and to compile it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self

from zyxc.errors import DTypeError, TapeError
from zyxc.graph import build
from zyxc.graph.gradients import gradients
from zyxc.graph.node import Node, ancestors, form
from zyxc.graph.ops import Op
from zyxc.graph.program import Program
from zyxc.plan import Options, run_once
from zyxc.tensor import eager
from zyxc.tensor.frozen import FrozenTape
from zyxc.tensor.handle import Handle, node_of, view_of
from zyxc.tensor.recording import Recording, repoint, thread
from zyxc.tensor.trace import assigned_cells, close, roll_back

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
        self._is_spent = False
        self._recording = Recording()
        self.extend(given)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._end()

    def __del__(self) -> None:
        if hasattr(self, "_recording"):
            self._end()

    def _end(self) -> None:
        if self._recording.is_open:
            self._recording.stop()
            eager.defer_together(assigned_cells(self._recording))

    def add(self, tensor: Tensor) -> None:
        """Give the tape one more tensor: a default input of `freeze`, or state if assigned."""
        self.extend([tensor])

    def extend(self, tensors: Any) -> None:
        self._given |= {id(tensor): tensor for tensor in tensors_in(tensors, "Tape.extend")}

    def gradient(self, target: Tensor, sources: Any) -> list[Tensor]:
        """The gradient of `target`, summed if it is no scalar, for each tensor in `sources`."""
        wanted = tensors_in(sources, "gradient")
        for role, tensor in [("target", target), *(("source", source) for source in wanted)]:
            if not isinstance(tensor, Handle) or not tensor.dtype.is_float:
                found = form(tensor.shape, tensor.dtype) if isinstance(tensor, Handle) else tensor
                raise DTypeError(f"gradient needs a float tensor as {role}, got {found}; cast it")
        recording = self._recording
        was_open = recording.is_open
        if recording.missed(target):
            raise TapeError(
                "gradient: the target was computed after the tape ended, so it is not on it; "
                "compute it inside the `with` block"
            )
        known = recording.values_of(target)
        histories = [recording.values_of(source) for source in wanted]
        if not was_open:
            recording.resume()
        try:
            root = known[-1] if known else node_of(target)
            used = set(ancestors([root], recording.is_boundary) if _any_assigned(histories) else [])
            nodes = [
                root if source is target else _latest_used(history or [node_of(source)], used)
                for source, history in zip(wanted, histories, strict=True)
            ]
            results = gradients(root, nodes, recording.is_boundary)
            found_gradients = [view_of(build.alias(result)) for result in results]
        finally:
            if not was_open:
                recording.stop()
        eager.defer_together(found_gradients)
        return found_gradients

    def realize(self, outputs: Any = ()) -> list[Tensor]:
        """End the recording, compute `outputs` and the assigns by one plan, and return them."""
        wanted = tensors_in(outputs, "realize")
        recording = self._recording
        was_open, self._is_spent = recording.is_open, True
        recording.stop()
        if thread.open:  # An enclosing tape is recording all this, and will run it.
            return wanted
        cells = [cell for cell in (*wanted, *assigned_cells(recording)) if cell._node.inputs]
        nodes = [cell._node for cell in cells]
        leaves = list(filter(recording.is_boundary, ancestors(nodes, recording.is_boundary)))
        try:
            options = Options.resolve(device=next((n.device for n in nodes if n.device), None))
            inputs = eager.arrays_of([_behind_aliases(leaf) for leaf in leaves])
            results = run_once(Program.capture(leaves, nodes), inputs, options)
        except BaseException:
            if was_open:
                roll_back(recording)
            raise
        for cell, node, result in zip(cells, nodes, results, strict=True):
            repoint(cell, build.data(result, node.device))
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
    ) -> FrozenTape:
        """End the recording and plan it for replay. No state changes until a replay.

        `inputs` are the tensors that each replay replaces; by default those given to the tape,
        less the ones it assigns. `tune` bounds the search in seconds, and `disable` names rules
        and patterns to leave out.
        """
        recording = self._recording
        if self._is_spent or (not recording.is_open and assigned_cells(recording)):
            raise TapeError(
                "freeze: this tape has ended and its assigns are settled; "
                "call freeze once, inside the `with` block of a new tape"
            )
        self._is_spent = True
        try:
            given = list(self._given.values())
            if inputs is None:
                assigned = set(map(id, assigned_cells(recording)))
                inputs = [tensor for tensor in given if id(tensor) not in assigned]
            wanted, replaced = tensors_in(outputs, "freeze"), tensors_in(inputs, "freeze")
            trace = close(recording, wanted, replaced, given)
        finally:
            recording.stop()
            roll_back(recording)
        trace.warn_of_local_state()
        options = Options.resolve(
            device=device or trace.device, tune=tune, disable=disable, precision=precision
        )
        return FrozenTape(trace, options)


def tensors_in(things: Any, name: str) -> list[Tensor]:
    """The tensors in a tensor, an object with `get_params()`, or any nesting of those."""
    if isinstance(things, Handle.tensor_class):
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
    return [tensor for thing in things for tensor in tensors_in(thing, name)]


def _any_assigned(histories: list[list[Node]]) -> bool:
    return any(len(history) > 1 for history in histories)


def _latest_used(history: list[Node], used: set[Node]) -> Node:
    """Of the values that an assigned tensor has had, the last that the target depends on."""
    return next((node for node in reversed(history) if node in used), history[-1])


def _behind_aliases(node: Node) -> Node:
    while node.op is Op.ALIAS and node.value is None:
        node = node.inputs[0]
    return node
