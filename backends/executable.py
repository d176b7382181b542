"""`Executable`: the code, buffers and steps that a backend runs, as serializable data."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias

from zyxc.graph.dtypes import DType
from zyxc.graph.host.memory import CACHE_LINE
from zyxc.graph.node import TensorType
from zyxc.graph.ops import Call, Failure
from zyxc.kernel.ir.index import ceil_div
from zyxc.kernel.ir.loops import LoopKernel, Space


@dataclass(frozen=True)
class Code:
    """One function, which is called once for each share, or on a GPU by each group's threads."""

    source: str
    threads: int
    # Generated code: the definitions that it needs, which functions compiled together share.
    # None for a user's code, which is compiled on its own and runs on all its threads at once.
    support: tuple[str, ...] | None = None
    scratch_bytes: int = 0  # for each thread
    is_invariant: bool = False  # needs to run again only when an invariant input has changed
    unused: tuple[int, ...] = ()  # the arguments that it neither reads nor writes
    symbol: str = "kernel"
    library: str | None = None  # a prebuilt binary, by the name that `Backend.adopt` gave it
    # On a GPU, along up to three dimensions: the groups, and the threads of each.
    groups: tuple[int, ...] = ()
    group_shape: tuple[int, ...] = ()
    # These follow from the source, so `Routine.identity` leaves them out.
    written: tuple[int, ...] | None = field(default=None, repr=False)  # arguments, if known
    shares: int = field(default=0, repr=False)  # on a CPU, if there are more than `threads`
    shared_bytes: int = field(default=0, repr=False)  # on a GPU, that the source declares
    language: str = field(default="", repr=False)  # or library, if it is not the backend's dialect

    @functools.cached_property
    def digest(self) -> str:
        content = (self.source, self.support, self.symbol, self.library)
        return hashlib.sha256(repr(content).encode()).hexdigest()[:32]


class Workspace(NamedTuple):
    nbytes: int
    is_invariant: bool = False


class Routine(NamedTuple):
    """A kernel. Its functions run in turn, on its inputs, its outputs and then its workspaces."""

    codes: tuple[Code, ...]
    workspaces: tuple[Workspace, ...] = ()

    @classmethod
    def of(cls, kernel: LoopKernel, codes: Iterable[Code]) -> Routine:
        workspaces = (each for each in kernel.arguments if each.space is Space.WORKSPACE)
        return cls(tuple(codes), tuple(Workspace(w.nbytes, w.is_invariant) for w in workspaces))

    @property
    def identity(self) -> str:
        """The text that tuning records hash. It keeps a field's old name, so they stay valid."""
        return repr(self).replace(", is_invariant=", ", is_steady=")


PlaceKind: TypeAlias = Literal["input", "output", "arena", "view"]


class Place(NamedTuple):
    """Where a buffer is: a slot among the inputs or the outputs, or an offset in the arena.

    A view is the element of another buffer that a scan has reached; see `Jump`.
    """

    kind: PlaceKind
    at: int
    type: TensorType


# Ends the collective whose bucket is the step's buffer; see `backends.host`.
WAIT = Call("wait", ())


class Jump(NamedTuple):
    """Skips the next `distance` steps, or goes back if that is negative.

    With no `count`, it jumps unless it has a buffer and that holds True. With one, it begins a scan
    if `distance` is 0, and otherwise jumps until the scan has run `count` times. Its buffers are
    then a counter, and pairs of a view and its base, whose offsets are the view's stride and start.
    On a device without views, they are the stacked results, which it does not touch.
    """

    distance: int
    count: int = 0  # type: ignore[assignment]


class Step(NamedTuple):
    """Runs code, calls a host routine, jumps, or fails if the first buffer holds True."""

    action: Code | Call | Jump | Failure
    buffers: tuple[int, ...]
    offsets: tuple[int, ...] = ()  # bytes into each of the first buffers

    @property
    def touched(self) -> list[int]:
        unused = self.action.unused if isinstance(self.action, Code) else ()
        return [buffer for at, buffer in enumerate(self.buffers) if at not in unused]


class Prepack(NamedTuple):
    """Work on invariant inputs, such as packing weights. It reruns when a slot is bound again."""

    slots: tuple[int, ...]
    steps: tuple[Step, ...]


@dataclass(frozen=True)
class Executable:
    places: tuple[Place, ...]  # the inputs in order, the outputs in order, then the rest
    prepacks: tuple[Prepack, ...]
    steps: tuple[Step, ...]
    arena_bytes: int
    sizes: tuple[tuple[int, int], ...] = ()  # the inputs that hold a size, and their upper bounds
    kept_bytes: int = 0  # The arena starts with the prepacks' results, which outlast a run.

    @classmethod
    def of_routine(
        cls, routine: Routine, inputs: Sequence[TensorType], outputs: Sequence[TensorType]
    ) -> Executable:
        """One kernel on its own, as a trial runs it."""
        places = [Place("input", slot, tensor_type) for slot, tensor_type in enumerate(inputs)]
        places += [Place("output", slot, tensor_type) for slot, tensor_type in enumerate(outputs)]
        ends = {
            True: 0,
            False: sum(aligned(x.nbytes) for x in routine.workspaces if x.is_invariant),
        }
        for nbytes, is_kept in routine.workspaces:
            places.append(Place("arena", ends[is_kept], TensorType((nbytes,), DType.U8)))
            ends[is_kept] += aligned(nbytes)
        everything = tuple(range(len(places)))
        prepack, steps = (
            tuple(Step(code, everything) for code in routine.codes if code.is_invariant is wanted)
            for wanted in (True, False)
        )
        prepacks = (Prepack(tuple(range(len(inputs))), prepack),)
        return cls(tuple(places), prepacks, steps, ends[False], kept_bytes=ends[True])

    @property
    def all_steps(self) -> tuple[Step, ...]:
        return *(step for prepack in self.prepacks for step in prepack.steps), *self.steps

    @property
    def codes(self) -> list[Code]:
        actions = (step.action for step in self.all_steps)
        return list(dict.fromkeys(action for action in actions if isinstance(action, Code)))

    @property
    def may_not_end(self) -> bool:
        """Whether it has a loop whose length depends on the data."""
        jumps = (step.action for step in self.steps if isinstance(step.action, Jump))
        return any(jump.distance < 0 and not jump.count for jump in jumps)

    @property
    def threads(self) -> int:
        return max((code.threads for code in self.codes), default=1)

    @property
    def scratch_bytes(self) -> tuple[int, int]:
        """The scratch memory that one thread needs, and that all of them do."""
        each = aligned(max((code.scratch_bytes for code in self.codes), default=0))
        return each, each * self.threads

    @property
    def peak_bytes(self) -> int:
        """Of intermediate values, outputs and scratch; not of inputs or state."""
        return self.arena_bytes + self.scratch_bytes[1] + self.bytes_of("output")

    def bytes_of(self, kind: PlaceKind) -> int:
        return sum(place.type.nbytes for place in self.places if place.kind == kind)

    def prepacks_by_slot(self) -> dict[int, list[int]]:
        """The numbers of the prepacks that read each input."""
        found: dict[int, list[int]] = {}
        for number, prepack in enumerate(self.prepacks):
            for slot in prepack.slots:
                found.setdefault(slot, []).append(number)
        return found


def join_sources(codes: Mapping[str, Code]) -> str:
    """One source file for generated functions, by name, since starting a compiler is slow."""
    support = dict.fromkeys(text for code in codes.values() for text in code.support or ())
    functions = (code.source.replace(code.symbol, name, 1) for name, code in codes.items())
    return "\n".join([*support, *functions])


def aligned(nbytes: int) -> int:
    return ceil_div(nbytes, CACHE_LINE) * CACHE_LINE
