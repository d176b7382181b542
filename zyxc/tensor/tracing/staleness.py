"""Guards that stop a frozen tape from replaying after its modules have changed."""

from __future__ import annotations

import enum
import weakref
from collections.abc import Iterable
from functools import partial
from operator import is_
from typing import Any, NamedTuple

import numpy as np

from zyxc.errors import TapeError
from zyxc.graph.node import Node, type_text
from zyxc.tensor import eager
from zyxc.tensor.jit.guards import MISSING, Guard, Guards, same
from zyxc.tensor.tracing.recording import Cell, Recording, Role, note_getattr
from zyxc.tensor.tracing.trace import Trace

_MODE = "_training"
# By a module's id: each (attribute, value) with which some tape of that module was frozen.
_frozen_with: dict[int, set[tuple[str, str]]] = {}


class _Attribute(NamedTuple):
    owner: Any  # a module, or the role of a tensor
    name: str


def note_freeze(recording: Recording) -> None:
    """Remember the modules' current settings as ones for which a frozen tape exists."""
    for owner in {id(owner): owner for owner, _ in recording.attributes()}.values():
        if id(owner) not in _frozen_with:
            _frozen_with[id(owner)] = set()
            weakref.finalize(owner, _frozen_with.pop, id(owner))
        settings = {_MODE: getattr(type(owner), _MODE, None), **vars(owner)}
        _frozen_with[id(owner)] |= {(n, repr(v)) for n, v in settings.items() if _is_setting(v)}


class ReplayGuards:
    """Guards on the module attributes that a tape read, and on tensor values that Python read."""

    def __init__(self, recording: Recording, trace: Trace) -> None:
        attributes: list[tuple[Any, str, Any]] = []
        self._items = Guards()
        read = list(recording.attributes())
        cells = [*trace.state, *trace.held, *trace.written]
        self._used = {*map(id, cells), *(id(owner) for owner, _ in read)}
        self._iterated, self._lengths = recording.iterated, recording.lengths
        for owner, name in read:
            default = getattr(type(owner), name, MISSING)
            value = vars(owner).get(name, default)
            # An attribute that the module's own code sets, such as a cache, changes on any call.
            is_scratch = recording.wrote(owner, name) and not callable(value) and name != _MODE
            is_private_method = name.startswith("_") and value is default and callable(value)
            if not is_scratch and not is_private_method and self._needs_guard(value):
                attributes.append((owner, name, default))
                self._add_items(value, _Attribute(owner, name))
        attributes += ((cell._role, "is_replaced", False) for cell in cells if cell._role)
        self._guards = Guards()
        for owner, name, default in attributes:
            self._guards.add(partial(vars(owner).get, name, default), _Attribute(owner, name))
        # A step empties the caches, and these lists touch far less memory than the guards do.
        rows = ((vars(owner), name, default) for owner, name, default in attributes)
        self._lookups = list(zip(*rows, strict=True))
        self._values = [value for _, value, _ in self._guards]
        self._guards += self._items
        self._read_by_python = {id(cell): (cell, cell._node) for cell in trace.read_by_python}

    def _needs_guard(self, value: Any) -> bool:
        if type(value) in (list, tuple, dict) and any(map(self._is_used, _values(value))):
            return True
        if type(value) is list:  # A list that grew during the recording is a log.
            return self._lengths.get(id(value)) == len(value) and all(map(_is_simple, value))
        return _is_simple(value) or id(value) in self._used or id(value) in self._iterated

    def _is_used(self, value: Any) -> bool:
        if type(value) in (list, tuple, dict):
            return any(map(self._is_used, _values(value)))
        return id(value) in self._used

    def _add_items(self, value: Any, label: _Attribute) -> None:
        if type(value) not in (list, tuple, dict):
            return
        if type(value) is list or id(value) in self._iterated:
            self._items.add(partial(tuple, _values(value)), label)
        elif type(value) is dict:
            for key in [key for key, item in value.items() if self._is_used(item)]:
                self._items.add(partial(value.get, key), label)
        for item in filter(self._is_used, _values(value)):
            self._add_items(item, label)

    def require(self) -> None:
        """Raise if the modules have changed so that a replay would be stale."""
        if self._guards and not self._is_unchanged():
            self._refuse(self._guards.failing())
        for cell, node in self._read_by_python.values() if self._read_by_python else ():
            if cell._node is not node:
                self._require_same_value(cell, node)

    def _is_unchanged(self) -> bool:
        found = map(dict.get, *self._lookups)
        return all(map(is_, found, self._values)) and not self._items.first_failure()

    def propagate(self) -> None:
        """Make the open tapes, which are inlining a replay, depend on the same attributes."""
        for _, _, (owner, name) in self._guards:
            note_getattr(owner, name)

    def _refuse(self, failing: list[Guard]) -> None:
        in_eval_mode = []
        for read, was, (owner, name) in failing:
            now = read()
            has_own_tape = _is_setting(now) and (name, repr(now)) in _frozen_with.get(id(owner), ())
            if name == _MODE:
                in_eval_mode += [has_own_tape] if was else []
            elif isinstance(owner, Role) or not (_is_setting(was) and has_own_tape):
                raise TapeError(f"replay: {_describe_change(owner, name, was, now)}")
        if in_eval_mode and not any(in_eval_mode):
            raise TapeError(
                "replay: this tape was frozen in training mode, which it keeps, but its model is "
                "now in eval mode; call model.train() first, or freeze a tape after model.eval()"
            )

    def _require_same_value(self, cell: Cell, node: Node) -> None:
        was, now = eager.arrays_of([node, current := cell._node])
        if was.tobytes() != now.tobytes():
            raise TapeError(
                f"replay: Python read the value of a tensor {type_text(node.shape, node.dtype)} "
                "on this tape, and it has been assigned since; compute with the tensor, or freeze "
                "again"
            )
        self._read_by_python[id(cell)] = cell, current


def _describe_change(owner: Any, name: str, was: Any, now: Any) -> str:
    if name == "is_replaced":
        return "to(dtype) has replaced tensors that this tape uses; freeze it again"
    if name == "requires_grad":
        return (
            f"requires_grad_({now}) has changed which parameters are trained; "
            f"freeze the tape again, or call requires_grad_({was}) first"
        )
    place = type(owner).__name__ + ("" if name == "_items" else f".{name}")
    if _is_setting(was) and _is_setting(now) and not same(was, now):
        return f"{place} was {was!r} when this tape was frozen and is now {now!r}; freeze it again"
    return (
        f"{place} holds other layers or tensors than when this tape was frozen; "
        "freeze it again, or update the old ones with assign() or load_state_dict()"
    )


def _values(container: Any) -> Iterable[Any]:
    return container.values() if type(container) is dict else container


def _is_simple(value: Any) -> bool:
    return value is MISSING or callable(value) or _is_setting(value)


def _is_setting(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_is_setting, value))
    return value is None or isinstance(value, int | float | str | np.generic | enum.Enum)
