"""`@jit`: freeze a function once for each form of its arguments, then replay it."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, TypeVar, overload

from zyxc.errors import DTypeError
from zyxc.graph.node import Node
from zyxc.plan import Options
from zyxc.tensor.frozen import FrozenTape
from zyxc.tensor.handle import assign, view_of
from zyxc.tensor.outline import Outline, filled, outline_of, require_plain
from zyxc.tensor.recording import Cell, Recording, thread
from zyxc.tensor.trace import close, roll_back

if TYPE_CHECKING:
    from zyxc.tensor.tensor import Tensor

P = ParamSpec("P")
R = TypeVar("R")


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

    def holds_for(self, tensors: list[Tensor]) -> bool:
        pinned = self.pinned
        for at, tensor in enumerate(tensors):
            if pinned[at] is not tensor if at in pinned else id(tensor) in self.reached:
                return False
        if any(getattr(owner, name) != was for owner, name, was in self.assumptions):
            return False
        return all(cell._node is node for cell, node in self.looked_at)

    def call(self, tensors: list[Tensor]) -> Any:
        outputs = self.frozen._run([t for at, t in enumerate(tensors) if at not in self.pinned])
        for target in reversed(self.targets):
            assign(tensors[target] if isinstance(target, int) else target, outputs.pop()._node)
        return filled(self.result, outputs)


class Jitted(Generic[P, R]):
    """A function under `jit`."""

    _VERSIONS_KEPT = 8

    def __init__(self, function: Callable[P, R], options: dict[str, Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function: Callable[..., R] = function
        self._options = options
        self._versions: dict[Outline, list[_Version]] = {}

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., R]:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        if thread.open:
            return self._function(*args, **kwargs)
        tensors: list[Tensor] = []
        arguments = outline_of((args, kwargs), tensors)
        try:
            versions = self._versions.get(arguments)
        except TypeError as error:
            raise DTypeError(
                f"jit compiles once per value of each argument that is no tensor, but got an "
                f"{error}; pass tensors, hashable values, or lists, tuples and dicts of them"
            ) from None
        version = next((v for v in versions or () if v.holds_for(tensors)), None)
        if version is None:
            version, made_state = self._trace(arguments, tensors)
            # What a first call made and updated is state to later calls, which need a new trace.
            kept = [] if made_state and versions is None else [version, *(versions or ())]
            self._versions[arguments] = kept[: self._VERSIONS_KEPT]
        result: R = version.call(tensors)
        return result

    def _trace(self, arguments: Outline, tensors: list[Tensor]) -> tuple[_Version, bool]:
        pinned: dict[int, Cell] = {}
        while True:
            stand_ins = [t if at in pinned else view_of(t._node) for at, t in enumerate(tensors)]
            args, kwargs = filled(arguments, stand_ins)
            recording = Recording()
            try:
                outputs: list[Tensor] = []
                result = outline_of(self._function(*args, **kwargs), outputs)
                require_plain(result)
                reached = {at: t for at, t in enumerate(tensors) if id(t) in recording.entries}
                if reached.keys() <= pinned.keys():
                    inputs = [t for at, t in enumerate(stand_ins) if at not in pinned]
                    trace = close(recording, outputs, inputs, given=())
                    break
            finally:
                recording.stop()
                roll_back(recording)
            # An argument was also reached by another name, so no stand-in will do for it.
            pinned |= reached
        positions = {id(tensor): at for at, tensor in enumerate(stand_ins)}
        options = {**self._options, "device": self._options.get("device") or trace.device}
        version = _Version(
            frozen=FrozenTape(trace, Options.resolve(**options)),
            result=result,
            pinned=pinned,
            reached=set(map(id, (*trace.state, *trace.held, *trace.looked_at))),
            targets=[positions.get(id(cell), cell) for cell in trace.written],
            assumptions=list(recording.assumptions.values()),
            looked_at=[(cell, cell._node) for cell in trace.looked_at],
        )
        return version, bool(trace.restarted)
