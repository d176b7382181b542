"""A plan, its account, the user's source and the tuning records, joined kernel by kernel."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import NamedTuple

from zyxc.autotune_db import Store, Trial
from zyxc.backends.devices import backend_for
from zyxc.graph.origin import Origin
from zyxc.graph.program import Program
from zyxc.plan import Options, Plan
from zyxc.plan.account import Account, Rival, Work
from zyxc.plan.plan import PlannedKernel, provenance
from zyxc.report import ceilings
from zyxc.report.units import duration

_STOPS = {
    "saturated": "no rule could add anything",
    "iteration limit": "it reached its limit of iterations, so some rewrites may be missing",
    "node limit": "the graph reached its size limit, so some rewrites may be missing",
}


class Line(NamedTuple):
    """A line of the user's source, with the parts of it that some kernels stand for."""

    file: str
    number: int
    function: str
    parts: list[tuple[str, bool]]  # its text, in pieces that are and are not meant
    is_gradient: bool

    @property
    def place(self) -> str:
        return f"{PurePath(self.file).name}:{self.number}"

    @property
    def text(self) -> str:
        return "".join(text for text, _ in self.parts)


@dataclass(eq=False)
class Kernel:
    number: int  # from one
    planned: PlannedKernel
    work: Work
    is_setup: bool
    lines: list[Line]
    computing_seconds: float  # the least that its arithmetic could take
    moving_seconds: float  # likewise for its traffic

    @property
    def seconds(self) -> float:
        return self.planned.seconds

    @property
    def name_and_form(self) -> tuple[str, str]:
        """`add+max F32[64, 10]` in two."""
        name, bracket, shape = self.planned.name.rpartition("[")
        what, _, dtype = name.rpartition(" ")
        return what, dtype + bracket + shape

    @property
    def basis(self) -> str:
        return provenance(self.planned.measured)

    @property
    def share_of_roof(self) -> float:
        return max(self.computing_seconds, self.moving_seconds) / self.seconds

    @property
    def bound(self) -> str:
        return "arithmetic" if self.computing_seconds > self.moving_seconds else "traffic"


class Group(NamedTuple):
    """Kernels, and what they take of each replay."""

    kernels: list[Kernel]

    @property
    def seconds(self) -> float:
        return sum(kernel.seconds for kernel in self.kernels if not kernel.is_setup)


class Findings:
    """Making one measures the machine's ceilings, which takes a moment."""

    def __init__(self, program: Program, options: Options, plan: Plan, title: str) -> None:
        self.title = title
        self.plan = plan
        self.has_lines = bool(program.origins)
        self.account = Account.parse(plan.account) if plan.account else None
        self.kernels: list[Kernel] = []
        backend = self.account and backend_for(plan.device, options.settings)
        self.machine = backend.description if backend else plan.device
        if not (self.account and backend):
            return
        self._records = options.settings.cache, backend.fingerprint
        works = self.account.works
        self.ceilings = ceilings.measure(backend, max((w.nbytes for w in works), default=0))
        origins: dict[int, list[Origin]] = {}
        for at, origin in program.origins:
            origins.setdefault(at, []).append(origin)
        pairs = zip((*plan.kernels, *plan.setup), works, strict=True)
        for number, (planned, work) in enumerate(pairs, 1):
            lines = _lines(origin for at in work.instructions for origin in origins.get(at, ()))
            least = self.ceilings.least_seconds(work.flop, work.nbytes)
            is_setup = number > len(plan.kernels)
            self.kernels.append(Kernel(number, planned, work, is_setup, lines, *least))

    @functools.cached_property
    def seconds(self) -> float:
        """Summed over the kernels, each timed alone or modelled."""
        return Group(self.kernels).seconds

    def share(self, seconds: float) -> float:
        return seconds / (self.seconds or 1.0)

    @functools.cached_property
    def by_code(self) -> list[Group]:
        """The kernels that are the same but for their data, the costliest first."""
        groups: dict[object, Group] = {}
        for kernel in self.kernels:
            key = kernel.work.key or kernel.planned.name, kernel.is_setup
            groups.setdefault(key, Group([])).kernels.append(kernel)
        return sorted(groups.values(), key=lambda group: -group.seconds)

    @functools.cached_property
    def by_line(self) -> list[tuple[Line, Group, Group]]:
        """Each line, the kernels for it and those for its gradient, the costliest first."""
        found: dict[tuple[str, int], tuple[Line, Group, Group]] = {}
        for kernel in self.kernels:
            for line in kernel.lines:
                _, *groups = found.setdefault(
                    (line.file, line.number), (line, Group([]), Group([]))
                )
                groups[line.is_gradient].kernels.append(kernel)
        return sorted(found.values(), key=lambda row: -row[1].seconds - row[2].seconds)

    @property
    def exceeds_roof(self) -> bool:
        return any(kernel.share_of_roof > 1 for kernel in self.kernels if not kernel.is_setup)

    @property
    def why_saturation_stopped(self) -> str:
        stopped = self.account.saturation.stopped if self.account else ""
        return _STOPS.get(stopped, stopped)

    def trials(self) -> dict[str, list[Trial]]:
        """The records of each kernel on this device, oldest first."""
        folder, fingerprint = self._records
        keys = {kernel.work.key for kernel in self.kernels if kernel.work.key}
        with contextlib.closing(Store(folder)) as store:
            return {key: store.trials(key, fingerprint) for key in keys}


def difference(rival: Rival) -> str:
    """Why its time alone does not compare with the chosen kernel's, if it does not."""
    if rival.seconds is None:
        return "no schedule of it has passed the check"
    parts = []
    if rival.further:
        kernels = "another kernel" if rival.further == 1 else f"{rival.further} more kernels"
        parts.append(f"needs {kernels}, about {duration(rival.further_seconds)}")
    if rival.absorbs:
        parts.append(f"also does work of {', '.join(f'#{at + 1}' for at in rival.absorbs)}")
    return "; ".join(parts)


def _lines(origins: Iterable[Origin]) -> list[Line]:
    grouped: dict[tuple[str, int, bool], list[Origin]] = {}
    for origin in dict.fromkeys(origins):
        grouped.setdefault((origin.file, origin.line, origin.is_gradient), []).append(origin)
    return [
        Line(file, number, same[0].function, _parts(same), is_gradient)
        for (file, number, is_gradient), same in grouped.items()
    ]


def _parts(origins: Sequence[Origin]) -> list[tuple[str, bool]]:
    text = origins[0].text
    start = len(text) - len(text.lstrip())
    meant = {at for origin in origins for at in range(origin.start, origin.end)}
    edges = [at for at in range(start + 1, len(text)) if (at in meant) != (at - 1 in meant)]
    spans = zip([start, *edges], [*edges, len(text)], strict=True)
    return [(text[first:last], first in meant) for first, last in spans]
