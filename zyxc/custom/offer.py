"""A pattern's kernel for one match, as the tuner sees it."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from zyxc.backends.executable import Routine
from zyxc.backends.protocol import Backend
from zyxc.custom.implementation import Implementable, Implementation, Match, match_on
from zyxc.errors import ZyxcError
from zyxc.graph.node import form
from zyxc.graph.program import Program
from zyxc.kernel import GENERATOR_VERSION
from zyxc.kernel.lowering import Piece
from zyxc.kernel.template import Schedule
from zyxc.tune.bench import forms_of

# Keys of a schedule that no parameter of a callback can have. The code's digest is part of each
# schedule, so that a record of one text never vouches for another.
_CONTENT = "#content"
_OWN = "kernel."
_MOST_GUESSES = 8


@dataclass(frozen=True)
class Callbacks:
    """What the user gave to `register_pattern`."""

    name: str
    kernel: Callable[..., object]
    space: Mapping[str, tuple[object, ...]]
    when: Callable[[Match], object] | None
    estimate: Callable[[Match], float] | None

    def offer(
        self, program: Program, scalars: tuple[float, ...], backend: Backend, is_strict: bool
    ) -> KernelOffer | None:
        """None if `when` refuses. `program` is the reference, traced at the match."""
        forms = [program.instructions[at] for at in (*range(program.input_count), *program.outputs)]
        piece = Piece(program, tuple(tuple(range(len(each.shape))) for each in forms))
        match = match_on(backend, *forms_of(piece), scalars)
        with self.blamed("when", match):
            if self.when and not self.when(match):
                return None
        with self.blamed("estimate", match):
            seconds = float(self.estimate(match)) if self.estimate else None
            if seconds is not None and not 0 < seconds < math.inf:
                raise ValueError(f"it gave {seconds}; return a positive number of seconds")
        return KernelOffer(self, match, piece, backend, seconds, is_strict)

    @contextlib.contextmanager
    def blamed(self, callback: str, match: Match) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            inputs = ", ".join(form(*each) for each in match.inputs)
            raise ZyxcError(
                f"the `{callback}` callback of pattern {self.name!r} failed for {inputs} with "
                f"{type(error).__name__}: {error}\nCorrect it, or freeze with "
                f"disable=[{self.name!r}]."
            ) from error


class KernelOffer:
    """A schedule holds the position of each parameter's value, and the kernel's own parameters."""

    def __init__(
        self,
        callbacks: Callbacks,
        match: Match,
        piece: Piece,
        backend: Backend,
        seconds: float | None,
        is_strict: bool,
    ) -> None:
        self.piece = piece
        self.is_strict = is_strict
        self._callbacks = callbacks
        self._match = match
        self._backend = backend
        self.estimated_seconds = seconds
        self._implementations: dict[tuple[int, ...], Implementation] = {}
        first = self._implementation(dict.fromkeys(callbacks.space, 0))
        self.space = {name: tuple(range(len(values))) for name, values in callbacks.space.items()}
        self.space |= {_OWN + name: values for name, values in first.space.items()}
        self.family = f"pattern {callbacks.name} {_digest(callbacks.space)[:8]}"
        content = _digest(piece.digest, callbacks.space, first.digest, is_strict)
        self.key = f"{GENERATOR_VERSION}-{content}"
        self.sizes = tuple(size for each in match.inputs for size in each.shape)

    @functools.cached_property
    def guesses(self) -> list[Schedule]:
        """The first value of each parameter, then the second of each, and so on."""
        space, guesses = self._callbacks.space, list[Schedule]()
        for turn in range(min(max(map(len, space.values()), default=1), _MOST_GUESSES)):
            positions = {name: turn % len(values) for name, values in space.items()}
            implementation = self._implementation(positions)
            own = implementation.guesses[: 1 if space else _MOST_GUESSES]
            guesses += [self._joined(positions, implementation, each) for each in own]
        return guesses

    def settled(self, schedule: Mapping[str, object]) -> Schedule | None:
        positions = {}
        for name in self._callbacks.space:
            position = schedule.get(name)
            if type(position) is not int or position not in self.space[name]:
                return None
            positions[name] = position
        implementation = self._implementation(positions)
        own = implementation.settled({**implementation.guesses[0], **_own_part(schedule)})
        return None if own is None else self._joined(positions, implementation, own)

    def estimate(self, schedule: Schedule) -> float | None:
        return self.estimated_seconds

    def routine(self, schedule: Schedule) -> Routine:
        implementation = self._implementation(schedule)
        return implementation.routine(self._own(schedule))

    def shown(self, schedule: Schedule) -> dict[str, object]:
        given = {name: values[schedule[name]] for name, values in self._callbacks.space.items()}
        return given | {_OWN + name: value for name, value in self._own(schedule).items()}

    def _own(self, schedule: Schedule) -> Schedule:
        return {name: schedule[_OWN + name] for name in self._implementation(schedule).space}

    def _joined(self, positions: Schedule, code: Implementation, own: Schedule) -> Schedule:
        # The kernel at another point may lack parameters that the first one has.
        unused = {name: values[0] for name, values in self.space.items()}
        prefixed = {_OWN + name: value for name, value in own.items()}
        return unused | positions | prefixed | {_CONTENT: int(_digest(code.digest)[:15], 16)}

    def _implementation(self, positions: Schedule) -> Implementation:
        space = self._callbacks.space
        point = tuple(positions[name] for name in space)
        if point not in self._implementations:
            values = {name: space[name][positions[name]] for name in space}
            with self._callbacks.blamed("kernel", self._match):
                kernel = self._callbacks.kernel(self._match, **values)
                if not isinstance(kernel, Implementable):
                    raise TypeError(
                        f"it returned {type(kernel).__name__}; "
                        "return a zyxc.Source, a zyxc.Binary or a zyxc.Kernel"
                    )
                self._implementations[point] = kernel._implement(self._match, self._backend)
        return self._implementations[point]


def _own_part(schedule: Mapping[str, object]) -> dict[str, object]:
    return {n.removeprefix(_OWN): value for n, value in schedule.items() if n.startswith(_OWN)}


def _digest(*facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]
