"""One trace of a function under `jit`: making it, and calling it while its guards hold."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from zyxc.errors import TapeError
from zyxc.graph.node import Node, Shape
from zyxc.graph.sizes.binding import Binder
from zyxc.graph.sizes.symbols import symbols_in
from zyxc.tensor.handle import node_of, view_of
from zyxc.tensor.jit import mutations
from zyxc.tensor.jit.guards import Guards
from zyxc.tensor.jit.mutations import Edit
from zyxc.tensor.jit.watcher import Watcher
from zyxc.tensor.ops.dynamic import with_shape
from zyxc.tensor.tracing.frozen import FrozenTape, run_unfrozen
from zyxc.tensor.tracing.recording import Cell, Recording
from zyxc.tensor.tracing.staleness import note_freeze
from zyxc.tensor.tracing.trace import Trace, build_trace
from zyxc.tensor.trees import (
    TreeDef,
    flatten,
    require_plain,
    static_objects,
    unflatten,
    with_weak_refs,
)

if TYPE_CHECKING:
    from zyxc.tensor.tensor import Tensor

R = TypeVar("R")
Signature: TypeAlias = tuple[TreeDef, ...]


@dataclass(slots=True)
class CacheEntry:
    """One trace of the function, and the guards under which it is valid."""

    trace: Trace
    options: dict[str, Any]
    result: TreeDef  # of the return value, and of the mutations of the arguments
    aliased: dict[int, Cell]  # arguments, by position, that the function also captures
    captured: set[int]  # the ids of all tensors that it captures
    targets: list[Any]  # where trailing outputs go: an argument's position, or a tensor
    guards: Guards
    read_by_python: list[tuple[Cell, Node]]
    signature: Signature  # Keeps alive the arguments that are compared by value.
    objects: list[weakref.ref[Any]]  # The entry is dropped when one of these dies.
    sizes: Binder | None  # if some vary
    frozen: FrozenTape | None = None
    used_at: int = 0

    def miss_reason(self, tensors: dict[int, Tensor]) -> Any:
        """Why this entry is not valid for a call, or None if it is."""
        free: Iterable[int] = tensors
        if self.aliased:
            given = list(tensors.values())
            if any(given[at] is not cell for at, cell in self.aliased.items()):
                return "an argument that it also reaches by name, or that an optimizer updates"
            free = [key for at, key in enumerate(tensors) if at not in self.aliased]
        if self.captured and not self.captured.isdisjoint(free):
            return "an argument that it also reaches by name"
        if self.read_by_python and any(
            cell._node is not node for cell, node in self.read_by_python
        ):
            return "a tensor whose value Python reads"
        if self.sizes:
            shapes = [
                t._node.shape for at, t in enumerate(tensors.values()) if at not in self.aliased
            ]
            if not self.sizes.accepts(shapes):
                return "a size that it compares"
        return self.guards.first_failure()

    def call(self, tensors: list[Tensor], is_frozen: bool) -> tuple[Any, list[Edit]]:
        aliased = self.aliased
        inputs = [t for at, t in enumerate(tensors) if at not in aliased] if aliased else tensors
        written = self.targets and [tensors[t] if isinstance(t, int) else t for t in self.targets]
        if is_frozen:
            self.frozen = self.frozen or FrozenTape(self.trace, **self.options)
            outputs = self.frozen._run(inputs, written)
        else:
            outputs = run_unfrozen(self.trace, inputs, written, **self.options)
        result, edits = self.result[2]
        return unflatten(result, outputs), unflatten(edits, outputs) if edits[2] else []


def call_python(
    function: Callable[..., R], signature: Signature, tensors: list[Tensor]
) -> tuple[R, list[Edit]]:
    """Call the function on copies of the containers. Returns its result and its mutations."""
    kwargs, *args = (unflatten(treedef, tensors) for treedef in signature)
    changes = mutations.Mutations([*kwargs.values(), *args])
    return function(*args, **kwargs), changes.edits()


def traced(
    function: Callable[..., Any],
    options: dict[str, Any],
    signature: Signature,
    tensors: list[Tensor],
    on_death: Callable[[Any], None],
    shapes: list[Shape],
) -> tuple[CacheEntry, str | None]:
    """A cache entry for this call, and any side effect that prevents its reuse."""
    aliased: dict[int, Cell] = {}
    earlier_effect = None
    while True:
        proxies = [t if at in aliased else _proxy(t, shapes[at]) for at, t in enumerate(tensors)]
        watcher = Watcher([function, *static_objects(("", None, signature))])
        recording = Recording()
        recording.originals = dict(zip(map(id, proxies), tensors, strict=True))
        recording.watcher = watcher
        try:
            call = functools.partial(call_python, function, signature, proxies)
            result, outputs = _flatten_result(watcher.run(call))
            side_effect = watcher.side_effect()
            captured = {at: t for at, t in enumerate(tensors) if recording.captured_as(t)}
            if captured.keys() <= aliased.keys():
                inputs = [t for at, t in enumerate(proxies) if at not in aliased]
                trace = build_trace(recording, outputs, inputs, given=())
                break
        finally:
            recording.stop()
            recording.roll_back()
        # The function also captures an argument, so trace again without a proxy for it.
        aliased |= captured
        earlier_effect = earlier_effect or side_effect
    if earlier_effect and side_effect:
        raise TapeError(
            f"a function under jit {side_effect}, and must be traced twice since it also "
            "reaches an argument by name or updates it with an optimizer; move that out of it"
        )
    note_freeze(recording)
    if trace.is_single_use or trace.local_state:
        side_effect = side_effect or "makes a new parameter or buffer"
    positions = {id(tensor): at for at, tensor in enumerate(proxies)}
    entry = CacheEntry(
        trace=trace,
        options=options,
        result=result,
        aliased=aliased,
        captured=set(map(id, (*trace.state, *trace.held, *trace.read_by_python))),
        targets=[positions.get(id(cell), cell) for cell in trace.written],
        guards=watcher.guards,
        read_by_python=[(cell, cell._node) for cell in trace.read_by_python],
        signature=tuple(map(with_weak_refs, signature)),
        objects=[weakref.ref(each, on_death) for each in watcher.instances],
        sizes=Binder([t.shape for t in inputs], trace.guards) if symbols_in(shapes) else None,
    )
    return entry, side_effect


def _proxy(tensor: Tensor, shape: Shape) -> Tensor:
    is_plain = not symbols_in([shape, tensor._node.shape])
    proxy = view_of(tensor._node if is_plain else with_shape(tensor, shape), type(tensor))
    proxy._role = tensor._role
    return proxy


def _flatten_result(result: Any) -> tuple[TreeDef, list[Tensor]]:
    """Flatten a result. The tensors are new handles, so that those it returned are not kept."""
    tensors: dict[int, Tensor] = {}
    treedef = flatten(result, tensors)
    require_plain(treedef)
    return treedef, [view_of(node_of(tensor)) for tensor in tensors.values()]
