"""What a backend is given to run: code, buffers and steps, as plain data that can be stored."""

from __future__ import annotations

import functools
import hashlib
import math
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal, NamedTuple

from zyxc.graph.dtypes import DType
from zyxc.graph.memory import CACHE_LINE
from zyxc.graph.node import Shape
from zyxc.graph.ops import Call, Failure
from zyxc.kernel.index import ceil_div
from zyxc.kernel.loops import LoopKernel, Space


@dataclass(frozen=True)
class Code:
    """One function, which each of `threads` threads calls once, on a GPU in each group."""

    source: str
    threads: int
    # Generated code: the definitions that it needs, which functions compiled together share.
    # None for a user's code, which is compiled on its own and runs on all its threads at once.
    support: tuple[str, ...] | None = None
    scratch_bytes: int = 0  # for each thread
    is_steady: bool = False  # needs to run again only when a steady input has changed
    unused: tuple[int, ...] = ()  # the arguments that it neither reads nor writes
    symbol: str = "kernel"
    library: str | None = None  # a prebuilt binary, by the name that `Backend.adopt` gave it
    # On a GPU, along up to three dimensions: the groups, and the threads of each.
    groups: tuple[int, ...] = ()
    group_shape: tuple[int, ...] = ()

    @functools.cached_property
    def digest(self) -> str:
        content = (self.source, self.support, self.symbol, self.library)
        return hashlib.sha256(repr(content).encode()).hexdigest()[:32]


class Workspace(NamedTuple):
    nbytes: int
    is_steady: bool = False


class Routine(NamedTuple):
    """A kernel. Its functions run in turn, on its inputs, its outputs and then its workspaces."""

    codes: tuple[Code, ...]
    workspaces: tuple[Workspace, ...] = ()

    @classmethod
    def of(cls, kernel: LoopKernel, codes: Iterable[Code]) -> Routine:
        workspaces = (each for each in kernel.arguments if each.space is Space.WORKSPACE)
        return cls(tuple(codes), tuple(Workspace(w.nbytes, w.is_steady) for w in workspaces))


class Form(NamedTuple):
    shape: Shape
    dtype: DType

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Place(NamedTuple):
    """Where a buffer is: a slot among the inputs or the outputs, or an offset in the arena."""

    kind: Literal["input", "output", "arena"]
    at: int
    form: Form


# Ends the collective whose bucket is the step's buffer; see `backends.host`.
WAIT = Call("wait", ())


class Step(NamedTuple):
    """Runs code, calls a host routine, or raises a failure if the first buffer holds True."""

    action: Code | Call | Failure
    buffers: tuple[int, ...]
    offsets: tuple[int, ...] = ()  # bytes into each of the first buffers

    @property
    def touched(self) -> list[int]:
        unused = self.action.unused if isinstance(self.action, Code) else ()
        return [buffer for at, buffer in enumerate(self.buffers) if at not in unused]


class Setup(NamedTuple):
    """Steps that run before the others, but only when one of the input `slots` was bound anew."""

    slots: tuple[int, ...]
    steps: tuple[Step, ...]


@dataclass(frozen=True)
class Executable:
    places: tuple[Place, ...]  # the inputs in order, the outputs in order, then the rest
    setups: tuple[Setup, ...]
    steps: tuple[Step, ...]
    arena_bytes: int

    @classmethod
    def of_routine(
        cls, routine: Routine, inputs: Sequence[Form], outputs: Sequence[Form]
    ) -> Executable:
        """One kernel on its own, as a trial runs it."""
        places = [Place("input", slot, form) for slot, form in enumerate(inputs)]
        places += [Place("output", slot, form) for slot, form in enumerate(outputs)]
        used = 0
        for workspace in routine.workspaces:
            places.append(Place("arena", used, Form((workspace.nbytes,), DType.U8)))
            used += aligned(workspace.nbytes)
        everything = tuple(range(len(places)))
        steady, steps = (
            tuple(Step(code, everything) for code in routine.codes if code.is_steady is wanted)
            for wanted in (True, False)
        )
        return cls(tuple(places), (Setup(tuple(range(len(inputs))), steady),), steps, used)

    @property
    def codes(self) -> list[Code]:
        steps = (*(step for setup in self.setups for step in setup.steps), *self.steps)
        return list(dict.fromkeys(step.action for step in steps if isinstance(step.action, Code)))

    @property
    def scratch_bytes(self) -> tuple[int, int]:
        """The scratch memory that one thread needs, and that all of them do."""
        codes = self.codes
        each = aligned(max((code.scratch_bytes for code in codes), default=0))
        return each, each * max((code.threads for code in codes), default=0)

    @property
    def peak_bytes(self) -> int:
        """Of intermediate values, outputs and scratch; not of inputs or state."""
        outputs = sum(place.form.nbytes for place in self.places if place.kind == "output")
        return self.arena_bytes + self.scratch_bytes[1] + outputs

    def setups_by_slot(self) -> dict[int, list[int]]:
        """The numbers of the setups that read each input."""
        found: dict[int, list[int]] = {}
        for number, setup in enumerate(self.setups):
            for slot in setup.slots:
                found.setdefault(slot, []).append(number)
        return found

    def to_json(self) -> dict[str, Any]:
        numbers = {code: number for number, code in enumerate(self.codes)}

        def row(step: Step) -> list[Any]:
            fields = numbers[step.action] if isinstance(step.action, Code) else step.action
            return [type(step.action).__name__, fields, step.buffers, step.offsets]

        return {
            "codes": [asdict(code) for code in numbers],
            "places": [[kind, at, form.shape, form.dtype.name] for kind, at, form in self.places],
            "setups": [[setup.slots, list(map(row, setup.steps))] for setup in self.setups],
            "steps": list(map(row, self.steps)),
            "arena_bytes": self.arena_bytes,
        }

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Executable:
        def frozen(value: Any) -> Any:
            return tuple(value) if isinstance(value, list) else value

        codes = [Code(**{key: frozen(code[key]) for key in code}) for code in data["codes"]]

        def action(kind: str, fields: Any) -> Code | Call | Failure:
            if kind == "Code":
                return codes[int(fields)]
            return Call(fields[0], tuple(fields[1])) if kind == "Call" else Failure(*fields)

        def steps(given: list[Any]) -> tuple[Step, ...]:
            return tuple(Step(action(kind, fields), *map(tuple, at)) for kind, fields, *at in given)

        return cls(
            tuple(
                Place(kind, at, Form(tuple(shape), DType[dtype]))
                for kind, at, shape, dtype in data["places"]
            ),
            tuple(Setup(tuple(slots), steps(given)) for slots, given in data["setups"]),
            steps(data["steps"]),
            data["arena_bytes"],
        )


def aligned(nbytes: int) -> int:
    return ceil_div(nbytes, CACHE_LINE) * CACHE_LINE
