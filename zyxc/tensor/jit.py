"""`@jit`: freeze a function once for each form of its arguments, then replay it."""

from __future__ import annotations

import functools
import gc
import itertools
import types
import warnings
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, TypeAlias, TypeVar, overload

from zyxc.errors import DTypeError, ZyxcWarning
from zyxc.graph.node import Node
from zyxc.locks import fork_safe_lock
from zyxc.plan import Options
from zyxc.tensor.frozen import FrozenTape
from zyxc.tensor.handle import node_of, view_of
from zyxc.tensor.lines import user_frame
from zyxc.tensor.outline import (
    Outline,
    filled,
    outline_of,
    outline_of_call,
    require_plain,
    without_floats,
)
from zyxc.tensor.recording import Cell, Recording, thread
from zyxc.tensor.trace import close

if TYPE_CHECKING:
    from zyxc.tensor.tensor import Tensor

P = ParamSpec("P")
R = TypeVar("R")
_Arguments: TypeAlias = tuple[Outline, ...]

_FORMS_KEPT = 128
_VERSIONS_KEPT = 8  # of each form
_FLOATS_EXPECTED = 8  # More forms that differ only in floats suggest a rate or a time.
_clock = itertools.count()


@overload
def jit(function: Callable[P, R], /) -> Jitted[P, R]: ...
@overload
def jit(
    *,
    device: str | None = None,
    tune: float | None = None,
    disable: Iterable[str] = (),
    precision: str | None = None,
) -> Callable[[Callable[P, R]], Jitted[P, R]]: ...
def jit(function: Any = None, /, **options: Any) -> Any:
    """Compile a function of tensors. The options are those of `Tape.freeze`.

    >>> import zyxc
    >>> double = zyxc.jit(lambda x: x * 2)
    >>> double(zyxc.Tensor([1.0, 2.0])).tolist()
    [2.0, 4.0]
    """
    Options.resolve(**options)
    if function is None:
        return lambda function: Jitted(function, options)
    return Jitted(function, options)


@dataclass
class _Version:
    """One trace of the function, and the conditions under which it stands for a call."""

    frozen: FrozenTape
    result: Outline
    pinned: dict[int, Cell]  # arguments, by position, that the function also reaches otherwise
    reached: set[int]  # the ids of all tensors that it reaches otherwise
    targets: list[int | Cell]  # where trailing outputs go: an argument's position, or a tensor
    assumptions: list[tuple[object, str, object]]
    looked_at: list[tuple[Cell, Node]]

    def holds_for(self, tensors: dict[int, Tensor]) -> bool:
        free: Iterable[int] = tensors
        if self.pinned:
            given = list(tensors.values())
            if any(given[at] is not cell for at, cell in self.pinned.items()):
                return False
            free = [key for at, key in enumerate(tensors) if at not in self.pinned]
        for owner, name, was in self.assumptions:
            if getattr(owner, name) != was:
                return False
        if self.looked_at and any(cell._node is not node for cell, node in self.looked_at):
            return False
        return self.reached.isdisjoint(free)

    def call(self, tensors: list[Tensor]) -> Any:
        pinned = self.pinned
        inputs = [t for at, t in enumerate(tensors) if at not in pinned] if pinned else tensors
        written = [tensors[each] if isinstance(each, int) else each for each in self.targets]
        return filled(self.result, self.frozen._run(inputs, written))


@dataclass
class _Form:
    """The traces for one outline of the arguments, newest first."""

    family: _Arguments  # the outline without its floats
    versions: list[_Version] = field(default_factory=list)
    is_set_up: bool = False  # Its last trace made state, and was used only once.
    used_at: int = 0


class Jitted(Generic[P, R]):
    """A function under `jit`."""

    def __init__(self, function: Callable[P, R], options: dict[str, Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function: Callable[..., R] = function
        self._options = options
        self._forms: dict[_Arguments, _Form] = {}
        self._reported: set[str] = set()
        # While it is traced, the function's state points at values that are yet to be rolled back.
        self._lock = fork_safe_lock()

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., R]:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        tensors: dict[int, Tensor] = {}
        arguments = outline_of_call(args, kwargs, tensors)
        given = list(tensors.values())
        if thread.open:
            return self._called(arguments, given)
        with self._lock:
            try:
                form = self._forms.get(arguments)
            except TypeError as error:
                raise DTypeError(
                    f"jit compiles once per value of each argument that is no tensor, but got an "
                    f"{error}; pass tensors, hashable values, or lists, tuples and dicts of them"
                ) from None
            form = form or self._new_form(arguments)
            form.used_at = next(_clock)
            for version in form.versions:
                if version.holds_for(tensors):
                    break
            else:
                version = self._new_version(form, arguments, given)
            result: R = version.call(given)
        return result

    def _called(self, arguments: _Arguments, tensors: list[Tensor]) -> R:
        kwargs, *args = (filled(outline, tensors) for outline in arguments)
        result = self._function(*args, **kwargs)
        left: dict[int, Tensor] = {}
        outline_of_call(args, kwargs, left)
        if list(left) != list(map(id, tensors)):
            _warn(
                "changed which tensors a list, dict or dataclass among its arguments holds, but it "
                "works on a copy of that. Update the tensors with assign(), or return the new ones."
            )
        return result

    def _new_form(self, arguments: _Arguments) -> _Form:
        forms, form = self._forms, _Form(tuple(map(without_floats, arguments)))
        if sum(other.family == form.family for other in forms.values()) >= _FLOATS_EXPECTED:
            self._report(
                "is compiled anew for each value of a float among its arguments, and has now had "
                f"more than {_FLOATS_EXPECTED}. If that float keeps changing, pass it as a tensor."
            )
        elif len(forms) >= _FORMS_KEPT:
            self._report(
                f"keeps only the {_FORMS_KEPT} forms of its arguments that it used last, and has "
                "now had more. Pad inputs to fewer shapes, and pass numbers that vary as tensors."
            )
        if len(forms) >= _FORMS_KEPT:
            del forms[min(forms.items(), key=lambda item: item[1].used_at)[0]]
        forms[arguments] = form
        return form

    def _new_version(self, form: _Form, arguments: _Arguments, tensors: list[Tensor]) -> _Version:
        version, kept_tensors = self._trace(arguments, tensors)
        holds_once = version.frozen._trace.holds_once
        if (kept_tensors or holds_once) and not form.is_set_up:
            # What a first call makes and keeps is state to later calls, which need a new trace.
            form.is_set_up = True
            return version
        if holds_once:
            self._report(
                "makes a new parameter or buffer from its input, from state or from a random draw "
                "each time, so it is traced on every call. Make that once, outside the function."
            )
            return version
        if kept_tensors:
            _warn(
                "keeps a new tensor on every call, which its replays cannot do. "
                "Update the tensor that it keeps with assign(), or return the new one."
            )
        if len(form.versions) == _VERSIONS_KEPT:
            self._report(
                f"has been traced more than {_VERSIONS_KEPT} times for the same form of its "
                "arguments. Compute with a tensor that changes instead of reading its value, and "
                "make a function for each set of parameters that an optimizer updates."
            )
        form.is_set_up = False
        form.versions = [version, *form.versions][:_VERSIONS_KEPT]
        return version

    def _report(self, waste: str) -> None:
        """Warn once of tracing that is right but slow."""
        if waste not in self._reported:
            self._reported.add(waste)
            _warn(waste)

    def _trace(self, arguments: _Arguments, tensors: list[Tensor]) -> tuple[_Version, bool]:
        """A version for this call, and whether tensors that the call made outlive it."""
        pinned: dict[int, Cell] = {}
        while True:
            stand_ins = [t if at in pinned else view_of(t._node) for at, t in enumerate(tensors)]
            recording = Recording()
            recording.originals = dict(zip(map(id, stand_ins), tensors, strict=True))
            recording.returned = []
            try:
                result, outputs = _taken_apart(self._called(arguments, stand_ins))
                reached = {at: t for at, t in enumerate(tensors) if recording.entered_as(t)}
                if reached.keys() <= pinned.keys():
                    kept_tensors = _any_alive(recording.returned)
                    inputs = [t for at, t in enumerate(stand_ins) if at not in pinned]
                    trace = close(recording, outputs, inputs, given=())
                    break
            finally:
                recording.stop()
                recording.roll_back()
            # An argument was also reached by another name, so no stand-in will do for it.
            pinned |= reached
        positions = {id(tensor): at for at, tensor in enumerate(stand_ins)}
        version = _Version(
            frozen=FrozenTape(trace, **self._options),
            result=result,
            pinned=pinned,
            reached=set(map(id, (*trace.state, *trace.held, *trace.looked_at))),
            targets=[positions.get(id(cell), cell) for cell in trace.written],
            assumptions=recording.assumptions(),
            looked_at=[(cell, cell._node) for cell in trace.looked_at],
        )
        return version, kept_tensors or bool(trace.restarted)


def _warn(fault: str) -> None:
    caller = user_frame()
    message = f"a function under jit {fault}"
    shown = caller.f_globals.setdefault("__warningregistry__", {})
    file, line = caller.f_code.co_filename, caller.f_lineno
    warnings.warn_explicit(message, ZyxcWarning, file, line, registry=shown)


def _taken_apart(result: Any) -> tuple[Outline, list[Tensor]]:
    """The outline of a result and its values, without the tensors that the function returned."""
    tensors: dict[int, Tensor] = {}
    outline = outline_of(result, tensors)
    require_plain(outline)
    return outline, [view_of(node_of(tensor)) for tensor in tensors.values()]


def _any_alive(references: Sequence[weakref.ref[Cell]]) -> bool:
    def is_any_left() -> bool:
        return any(reference() is not None for reference in references)

    if is_any_left():
        gc.collect()
    return is_any_left()
