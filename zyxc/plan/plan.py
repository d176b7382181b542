"""A finished plan, as users see it and as it is stored."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any, TypedDict

from zyxc.backends.executable import Executable
from zyxc.backends.protocol import Runner


@dataclass(frozen=True)
class PlannedKernel:
    name: str
    ops: tuple[str, ...]
    device: str
    source: str = field(repr=False)
    schedule: dict[str, Any]
    seconds: float
    measured: bool  # False if `seconds` comes from the cost model
    pattern: str | None = None


class Use(TypedDict):
    name: str
    runs: int  # in each replay
    schedule: dict[str, int]
    seconds: float | None  # if it was measured


class Basis(TypedDict):
    """What ties a plan to the tuning database, as JSON."""

    rank: list[float]  # of the search that found it
    kernels: dict[str, Use]  # by key
    records: list[dict[str, Any]]  # enough to make the plan again in an empty cache
    seen: list[str]  # records that look better, but were known when it was made


@dataclass(frozen=True)
class PublicPlan:
    """What users see of a plan."""

    device: str
    kernels: tuple[PlannedKernel, ...]  # what a replay runs, in order
    setup: tuple[PlannedKernel, ...]  # what runs only after a tensor that it reads was assigned
    peak_bytes: int  # intermediate values, outputs and scratch; not inputs or state
    seconds: float
    greedy_seconds: float | None  # of the plan that fuses every producer that has one user
    measured: bool  # whether those two were timed whole, or else summed over their kernels
    notes: tuple[str, ...]  # how the plan was found, and every fallback
    trials: int = 0  # schedules that this freeze tried on the device


@dataclass(frozen=True)
class Plan(PublicPlan):
    basis: Basis | None = field(default=None, kw_only=True, repr=False, compare=False)
    account: str = field(default="", repr=False, compare=False)  # see `plan.account`
    runner: Callable[[], Runner] = field(kw_only=True, repr=False, compare=False)
    # What `runner` loads. The reference backend has none.
    executable: Executable | None = field(default=None, kw_only=True, repr=False, compare=False)

    def public(self) -> PublicPlan:
        return PublicPlan(**{each.name: getattr(self, each.name) for each in fields(PublicPlan)})

    def explain(self) -> str:
        how = "measured" if self.measured else "estimated"
        lines = [
            f"Plan for {self.device}: {len(self.kernels)} kernels, {duration(self.seconds)} {how}, "
            f"{self.peak_bytes / 2**20:.2f} MiB at the peak, {self.trials} trials"
        ]
        if self.greedy_seconds is not None:
            lines.append(f"Greedy fusion: {duration(self.greedy_seconds)}")
        for title, kernels in (("Each replay", self.kernels), ("Once", self.setup)):
            if kernels:
                lines += [f"\n{title}:", *(_line(each, self.device) for each in kernels)]
        return "\n".join([*lines, "", *self.notes])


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


def provenance(measured: bool) -> str:
    return "measured" if measured else "modelled"


def _line(kernel: PlannedKernel, device: str) -> str:
    schedule = " ".join(f"{name}={value}" for name, value in kernel.schedule.items())
    how = provenance(kernel.measured)
    where = f" on {kernel.device}" * (kernel.device != device)
    return f"  {duration(kernel.seconds):>10} {how}  {kernel.name}{where}  {schedule}".rstrip()
