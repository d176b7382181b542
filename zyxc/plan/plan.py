"""A finished plan, as users see it and as it is stored."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, fields
from typing import Any, TypedDict

from zyxc.autotune_db import Search, Trial
from zyxc.backends.executable import Executable
from zyxc.backends.protocol import Runner
from zyxc.graph.program import Origin, Program
from zyxc.graph.sizes.binding import specialized
from zyxc.graph.sizes.padding import PaddedProgram
from zyxc.plan.explain.explanation import Explanation, KernelInfo
from zyxc.plan.patterns.misses import where_nearest
from zyxc.serialization import loads
from zyxc.stopwatch import Stopwatch

_LINES_SHOWN = 3
_BYTES_PER_KERNEL = 16 << 10  # of Python objects, its trace's among them, and of code


@dataclass(frozen=True)
class PlannedKernel:
    name: str
    ops: tuple[str, ...]
    device: str
    source: str = field(repr=False)
    schedule: dict[str, Any]
    seconds: float  # of all its runs
    measured: bool  # False if `seconds` comes from the cost model
    pattern: str | None = None
    runs: int = 1  # in each replay. In a `while_loop` or a `cond`, one turn is counted.
    is_recomputed: bool = False  # It runs a second time, so that its results need not be kept.
    generator: str = ""  # such as "triton" or "cublas-matmul", unless it is the backend's own


class KernelUse(TypedDict):
    name: str
    runs: int  # in each replay
    schedule: dict[str, int]
    seconds: float | None  # if it was measured


class TuningRecords(TypedDict):
    """The tuning records behind a plan. They are enough to rebuild it in an empty cache."""

    search: Search  # the search that found the plan
    trials: list[Trial]  # the trials that gave its schedules
    kernels: dict[str, KernelUse]  # by key
    seen: list[str]  # records that look better, but were already known when the plan was made


@dataclass(frozen=True)
class PublicPlan:
    """What users see of a plan."""

    device: str
    kernels: tuple[PlannedKernel, ...]  # what a replay runs, in order
    setup: tuple[PlannedKernel, ...]  # prepacks: rerun only after a tensor they read is assigned
    peak_bytes: int  # intermediate values, outputs and scratch; not inputs or state
    seconds: float
    greedy_seconds: float | None  # of the plan that fuses every producer that has one user
    measured: bool  # whether those two were timed whole, or else summed over their kernels
    notes: tuple[str, ...]  # how the plan was found, and every fallback
    trials: int = 0  # schedules that this freeze tried on the device


@dataclass(frozen=True)
class Plan(PublicPlan):
    records: TuningRecords | None = field(default=None, kw_only=True, repr=False, compare=False)
    explanation: str = field(default="", repr=False, compare=False)  # an `Explanation` as JSON
    runner: Callable[[], Runner] = field(kw_only=True, repr=False, compare=False)
    # What `runner` loads. The reference backend has none.
    executable: Executable | None = field(default=None, kw_only=True, repr=False, compare=False)
    # For a program with sizes that vary: the one with fixed sizes that was planned.
    padded: PaddedProgram | None = field(default=None, kw_only=True, repr=False, compare=False)
    is_cached: bool = field(default=False, kw_only=True, compare=False)
    # It is still running when the plan is returned, and goes on to time the compiler.
    stopwatch: Stopwatch | None = field(default=None, kw_only=True, repr=False, compare=False)
    # By the note that would say so, the reference of each pattern that may have missed.
    misses: dict[str, Program] = field(
        default_factory=dict, kw_only=True, repr=False, compare=False
    )

    def public(self) -> PublicPlan:
        return PublicPlan(**{each.name: getattr(self, each.name) for each in fields(PublicPlan)})

    @property
    def retained_bytes(self) -> int:
        """About what it holds between runs, and shares with no other plan."""
        shares_arena = self.device == "c" and self.executable
        own = shares_arena.bytes_of("output") if shares_arena else self.peak_bytes
        return own + _BYTES_PER_KERNEL * len(self.kernels)

    def planned(self, program: Program) -> Program:
        """The program whose instructions the kernels compute."""
        return self.padded.program if self.padded else program

    def explain(self, program: Program) -> str:
        """Source lines come from `program`, since one plan serves all equal programs."""
        how = "measured" if self.measured else "estimated"
        lines = [
            f"Plan for {self.device}: {len(self.kernels)} kernels, {duration(self.seconds)} {how}, "
            f"{self.peak_bytes / 2**20:.2f} MiB at the peak, {self.trials} trials"
        ]
        if self.greedy_seconds is not None:
            lines.append(f"Greedy fusion: {duration(self.greedy_seconds)}")
        kernels = (*self.kernels, *self.setup)
        names: Iterable[str]
        if self.explanation:
            infos = loads(self.explanation, Explanation).kernels
            names = map(kernel_name, infos, origins_of(infos, self.planned(program)))
        else:
            names = (kernel.name for kernel in kernels)
        rows = [_line(each, name, self.device) for each, name in zip(kernels, names, strict=True)]
        count = len(self.kernels)
        for title, part in (("Each replay", rows[:count]), ("Once", rows[count:])):
            if part:
                lines += [f"\n{title}:", *part]
        lines.append("")
        for note in self.notes:
            where = note in self.misses and where_nearest(self.misses[note], specialized(program))
            lines.append(f"{note}; {where}" if where else note)
        if self.stopwatch:
            source = "Read from the cache" if self.is_cached else "Planned"
            lines.append(f"{source} in {self.stopwatch}.")
        return "\n".join(lines)


def origins_of(infos: Iterable[KernelInfo], program: Program) -> list[list[Origin]]:
    """For each kernel, where the ops that it computes come from."""
    origins: dict[int, list[Origin]] = {}
    for at, origin in program.origins:
        origins.setdefault(at, []).append(origin)
    return [[each for at in info.instructions for each in origins.get(at, ())] for info in infos]


def kernel_name(info: KernelInfo, origins: Iterable[Origin]) -> str:
    """Such as "matmul 64×10×128 + le, where  gradient of train.py:14"."""
    places = dict.fromkeys(origin.place for origin in origins)
    shown = "; ".join(list(places)[:_LINES_SHOWN]) + ("; …" if len(places) > _LINES_SHOWN else "")
    return f"{info.description}  {shown}".rstrip()


def duration(seconds: float) -> str:
    """A time in the unit that suits it.

    >>> [duration(seconds) for seconds in (4e-8, 4.2e-5, 0.0125, 3)]
    ['0.04 µs', '42.0 µs', '12.50 ms', '3.00 s']
    """
    if seconds >= 1:
        return f"{seconds:.2f} s"
    if seconds >= 1e-3:
        return f"{seconds * 1e3:.2f} ms"
    digits = 2 if 0 < seconds < 1e-7 else 1
    return f"{seconds * 1e6:.{digits}f} µs"


def timing_source(measured: bool) -> str:
    return "measured" if measured else "modelled"


def _line(kernel: PlannedKernel, name: str, device: str) -> str:
    schedule = " ".join(f"{key}={value}" for key, value in kernel.schedule.items())
    how = timing_source(kernel.measured)
    where = f" on {kernel.device}" if kernel.device != device else ""
    runs = f"{kernel.runs} × " if kernel.runs > 1 else ""
    runs += "again: " if kernel.is_recomputed else ""
    where += f" by {kernel.generator}" if kernel.generator else ""
    return f"  {duration(kernel.seconds):>10} {how}  {runs}{name}{where}  {schedule}".rstrip()
