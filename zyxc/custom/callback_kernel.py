"""Adapting the callbacks of `register_pattern` to a tunable kernel for one match."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from zyxc.backends.executable import Routine
from zyxc.backends.protocol import Backend
from zyxc.custom.implementation import Implementable, Implementation, Match, match_on
from zyxc.errors import ZyxcError
from zyxc.graph.node import type_text
from zyxc.graph.program import Program
from zyxc.kernel.lower.fused_op import FusedOp, Tolerance
from zyxc.kernel.template import Schedule, restrict_to_space
from zyxc.tune.verify.checker import argument_types
from zyxc.tune.verify.oracle import check_digest

# Schedule keys that cannot collide with a callback's parameters. Each schedule includes the code's
# digest, so that a tuning record for one source text is never applied to another.
_CONTENT = "#content"
_OWN = "kernel."
_MAX_DEFAULT_SCHEDULES = 8


@dataclass(frozen=True)
class Callbacks:
    """What the user gave to `register_pattern`."""

    name: str
    kernel: Callable[..., object]
    space: Mapping[str, tuple[object, ...]]
    when: Callable[[Match], object] | None
    estimate: Callable[[Match], float] | None
    tolerance: Tolerance | None = None
    role: str = "kernel"  # the argument of `register_pattern` that `kernel` was

    def kernel_for(
        self,
        program: Program,
        scalars: tuple[float, ...],
        backend: Backend,
        is_strict: bool,
        smaller_sizes: tuple[int, ...] = (),
    ) -> CallbackKernel | None:
        """None if `when` rejects the match. `program` is the reference, traced at the match."""
        arguments, limits = (*range(program.input_count), *program.outputs), dict(program.live)
        layouts = tuple(tuple(range(len(program.instructions[at].shape))) for at in arguments)
        fused_op = FusedOp(program, layouts, tolerance=self.tolerance, smaller_sizes=smaller_sizes)
        live = {(n, x.axis): x.size for n, at in enumerate(arguments) for x in limits.get(at, ())}
        match = replace(match_on(backend, *argument_types(fused_op), scalars), live=live)
        with self.reporting_errors("when", match):
            if self.when and not self.when(match):
                return None
        with self.reporting_errors("estimate", match):
            seconds = float(self.estimate(match)) if self.estimate else None
            if seconds is not None and not 0 < seconds < math.inf:
                raise ValueError(f"it gave {seconds}; return a positive number of seconds")
        return CallbackKernel(self, match, fused_op, backend, seconds, is_strict)

    @contextlib.contextmanager
    def reporting_errors(self, callback: str, match: Match) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            inputs = ", ".join(type_text(*each) for each in match.inputs)
            raise ZyxcError(
                f"the `{callback}` callback of pattern {self.name!r} failed for {inputs} with "
                f"{type(error).__name__}: {error}\nCorrect it, or freeze with "
                f"disable=[{self.name!r}]."
            ) from error


class CallbackKernel:
    """A schedule holds an index into each list of `space`, and the kernel's own parameters."""

    def __init__(
        self,
        callbacks: Callbacks,
        match: Match,
        fused_op: FusedOp,
        backend: Backend,
        seconds: float | None,
        is_strict: bool,
    ) -> None:
        self.fused_op = fused_op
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
        check = is_strict and check_digest()
        self.key = _digest(fused_op.digest, callbacks.space, first.digest, check)
        self.sizes = tuple(size for each in match.inputs for size in each.shape)

    @functools.cached_property
    def default_schedules(self) -> Sequence[Schedule]:
        """The first value of each parameter, then the second of each, and so on.

        Each of those is a kernel to build, so it is made only when it is read.
        """
        space = self._callbacks.space

        def schedule(turn: int) -> Schedule:
            positions = {name: turn % len(values) for name, values in space.items()}
            code = self._implementation(positions)
            return self._combine(positions, code, code.default_schedules[0 if space else turn])

        choices = space.values() or [self._implementation({}).default_schedules]
        return _LazySchedules(schedule, min(max(map(len, choices)), _MAX_DEFAULT_SCHEDULES))

    def canonicalize(self, schedule: Mapping[str, object]) -> Schedule | None:
        space = {name: self.space[name] for name in self._callbacks.space}
        if (positions := restrict_to_space(space, schedule)) is None:
            return None
        implementation = self._implementation(positions)
        own = implementation.canonicalize(
            {**implementation.default_schedules[0], **_own_part(schedule)}
        )
        return None if own is None else self._combine(positions, implementation, own)

    def estimate(self, schedule: Schedule) -> float | None:
        return self.estimated_seconds

    def routine(self, schedule: Schedule) -> Routine:
        implementation = self._implementation(schedule)
        return implementation.routine(self._own(schedule))

    def describe(self, schedule: Schedule) -> dict[str, object]:
        given = {name: values[schedule[name]] for name, values in self._callbacks.space.items()}
        return given | {_OWN + name: value for name, value in self._own(schedule).items()}

    def _own(self, schedule: Schedule) -> Schedule:
        return {name: schedule[_OWN + name] for name in self._implementation(schedule).space}

    def _combine(self, positions: Schedule, code: Implementation, own: Schedule) -> Schedule:
        # The kernel at another point may lack parameters that the first one has.
        unused = {name: values[0] for name, values in self.space.items()}
        prefixed = {_OWN + name: value for name, value in own.items()}
        return unused | positions | prefixed | {_CONTENT: int(_digest(code.digest)[:15], 16)}

    def _implementation(self, positions: Schedule) -> Implementation:
        space = self._callbacks.space
        point = tuple(positions[name] for name in space)
        if point not in self._implementations:
            values = {name: space[name][positions[name]] for name in space}
            with self._callbacks.reporting_errors(self._callbacks.role, self._match):
                kernel = self._callbacks.kernel(self._match, **values)
                if not isinstance(kernel, Implementable):
                    raise TypeError(
                        f"it returned {type(kernel).__name__}; "
                        "return a zyxc.Source, a zyxc.Binary or a zyxc.Kernel"
                    )
                self._implementations[point] = kernel._implement(self._match, self._backend)
        return self._implementations[point]


class _LazySchedules(Sequence[Schedule]):
    def __init__(self, make: Callable[[int], Schedule], count: int) -> None:
        self._make, self._count = make, count

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, at: Any) -> Any:
        turns = range(self._count)[at]
        return list(map(self._make, turns)) if isinstance(at, slice) else self._make(turns)


def _own_part(schedule: Mapping[str, object]) -> dict[str, object]:
    return {n.removeprefix(_OWN): value for n, value in schedule.items() if n.startswith(_OWN)}


def _digest(*facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]
