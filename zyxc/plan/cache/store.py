"""Cached plans, so that a later process needs neither the e-graph nor the tuner.

A cached plan is a `Search` record and the code that it led to. The record is portable, and
`search_records` keeps it. The code is valid only for this compiler and this type of device.
"""

import functools
import hashlib
import itertools
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from msgspec import Struct

from zyxc.backends.cache import Cache
from zyxc.backends.executable import Code, Executable, Jump, Place, Prepack, Step
from zyxc.backends.protocol import Backend
from zyxc.graph.ops import Call, Failure
from zyxc.plan.cache.callback_answers import CallbackAnswer
from zyxc.plan.options import Options
from zyxc.plan.plan import Plan, PlannedKernel, PublicPlan, TuningRecords
from zyxc.serialization import dumps, loads

_PACKAGE = Path(__file__).parents[2]
_COMPILER = ("autotune_db", "backends", "egraph", "graph", "kernel", "plan", "rewrites")


class CachedPlan(NamedTuple):
    plan: Plan
    is_final: bool  # False if its search should be repeated
    callback_answers: Sequence[CallbackAnswer]
    warnings: Sequence[str]  # repeated in each process that uses the plan


# A step whose action is an index into the codes, calls, failures and jumps, concatenated.
_Step = tuple[int, tuple[int, ...], tuple[int, ...]]


class _Executable(Struct):
    """An executable that holds each action once, however many steps run it."""

    actions: tuple[list[Code], list[Call], list[Failure], list[Jump]]
    places: tuple[Place, ...]
    prepacks: list[tuple[tuple[int, ...], list[_Step]]]
    steps: list[_Step]
    arena_bytes: int
    kept_bytes: int


class _File(Struct):
    plan: PublicPlan  # Each kernel's source is a key of `sources`, since many share one.
    sources: dict[str, str]
    executable: _Executable
    records: TuningRecords
    explanation: str
    is_final: bool
    callback_answers: Sequence[CallbackAnswer]
    warnings: Sequence[str]


def effort_of(options: Options) -> float:
    """The seconds of search asked for. The default ranks above 0 and below any other budget."""
    return sys.float_info.min if options.tune is None else options.tune


class PlanStore:
    """A program's cache entry. Its key covers the compiler's source, so it cannot go stale."""

    def __init__(self, program_key: str, options: Options, backend: Backend) -> None:
        parts = program_key, backend.fingerprint, source_digest()
        self.key = f"{hashlib.sha256(repr(parts).encode()).hexdigest()[:32]}.plan"
        self._cache = Cache(options.settings.cache, "plans", options.settings.cache_limit)
        self._backend = backend

    def read(self) -> CachedPlan | None:
        contents = self._cache.read(self.key)
        return None if contents is None else self.decoded(contents)

    def write(self, cached: CachedPlan) -> None:
        self._cache.write(self.key, self.encoded(cached))

    def decoded(self, contents: bytes) -> CachedPlan:
        file = loads(contents.decode(), _File)
        device = self._backend.device  # GPUs of the same type share their plans.

        def restored(kernel: PlannedKernel) -> PlannedKernel:
            source, schedule = file.sources[kernel.source], _with_tuples(kernel.schedule)
            return replace(kernel, device=device, source=source, schedule=schedule)

        plan = Plan(
            **vars(replace(_map_kernels(restored, file.plan), device=device)),
            is_cached=True,
            records=file.records,
            explanation=file.explanation,
            executable=(executable := _unpacked(file.executable)),
            runner=functools.partial(self._backend.load, executable),
        )
        return CachedPlan(plan, file.is_final, file.callback_answers, file.warnings)

    def encoded(self, cached: CachedPlan) -> bytes:
        plan, keys = cached.plan, dict[str, str]()
        assert plan.executable and plan.records

        def shortened(kernel: PlannedKernel) -> PlannedKernel:
            return replace(kernel, source=keys.setdefault(kernel.source, str(len(keys))))

        public = replace(_map_kernels(shortened, plan.public()), trials=0)
        sources = {key: source for source, key in keys.items()}
        executable = _packed(plan.executable)
        file = _File(public, sources, executable, plan.records, plan.explanation, *cached[1:])
        return dumps(file).encode()


def _map_kernels(change: Callable[[PlannedKernel], PlannedKernel], plan: PublicPlan) -> PublicPlan:
    kernels, setup = (tuple(map(change, part)) for part in (plan.kernels, plan.setup))
    return replace(plan, kernels=kernels, setup=setup)


def _packed(executable: Executable) -> _Executable:
    distinct = dict.fromkeys(step.action for step in executable.all_steps)
    calls = [action for action in distinct if isinstance(action, Call)]
    failures = [action for action in distinct if isinstance(action, Failure)]
    jumps = [action for action in distinct if isinstance(action, Jump)]
    actions = executable.codes, calls, failures, jumps
    numbers = {action: number for number, action in enumerate(itertools.chain(*actions))}

    def rows(steps: Sequence[Step]) -> list[_Step]:
        return [(numbers[action], buffers, offsets) for action, buffers, offsets in steps]

    prepacks = [(slots, rows(steps)) for slots, steps in executable.prepacks]
    steps = rows(executable.steps)
    sizes = executable.arena_bytes, executable.kept_bytes
    return _Executable(actions, executable.places, prepacks, steps, *sizes)


def _unpacked(packed: _Executable) -> Executable:
    actions: list[Any] = list(itertools.chain(*packed.actions))

    def steps(rows: list[_Step]) -> tuple[Step, ...]:
        return tuple(Step(actions[number], buffers, offsets) for number, buffers, offsets in rows)

    prepacks = tuple(Prepack(slots, steps(rows)) for slots, rows in packed.prepacks)
    return Executable(
        packed.places,
        prepacks,
        steps(packed.steps),
        packed.arena_bytes,
        kept_bytes=packed.kept_bytes,
    )


def _with_tuples(data: Any) -> Any:
    if isinstance(data, dict):
        return {name: _with_tuples(value) for name, value in data.items()}
    return tuple(map(_with_tuples, data)) if isinstance(data, list) else data


@functools.cache
def source_digest() -> str:
    """Includes headers and shader libraries, since a cached plan holds code made from them."""
    digest = hashlib.sha256()
    for folder in _COMPILER:
        for path in sorted((_PACKAGE / folder).rglob("*")):
            if path.is_file() and path.parent.name != "__pycache__":
                digest.update(path.read_bytes())
    return digest.hexdigest()
