"""A report's data: the plan, its explanation, source lines and tuning records, by kernel."""

import contextlib
import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import NamedTuple

from zyxc.autotune_db import Store, Trial
from zyxc.backends.devices import backend_for
from zyxc.graph.program import Origin, Program
from zyxc.plan import Options, Plan
from zyxc.plan.explain.explanation import Explanation, KernelInfo, UnusedCandidate
from zyxc.plan.plan import PlannedKernel, kernel_name, origins_of, timing_source
from zyxc.report import ceilings
from zyxc.report.units import duration
from zyxc.serialization import loads

_STOP_REASONS = {
    "saturated": "no rule could add anything",
    "iteration limit": "it reached its limit of iterations, so some rewrites may be missing",
    "node limit": "the graph reached its size limit, so some rewrites may be missing",
}


class SourceLine(NamedTuple):
    """A line of the user's source, with the parts that a kernel computes highlighted."""

    file: str
    number: int
    function: str
    parts: list[tuple[str, bool]]  # pieces of its text, and whether each is highlighted
    is_gradient: bool

    @property
    def place(self) -> str:
        return f"{PurePath(self.file).name}:{self.number}"

    @property
    def text(self) -> str:
        return "".join(text for text, _ in self.parts)


@dataclass(eq=False)
class KernelReport:
    number: int  # from one
    name: str  # what it computes, and the user's lines
    planned: PlannedKernel
    info: KernelInfo
    is_prepack: bool
    lines: list[SourceLine]
    compute_seconds: float  # the roofline's lower bound for its arithmetic
    memory_seconds: float  # and for its memory traffic

    @property
    def seconds(self) -> float:
        return self.planned.seconds

    @property
    def timing_source(self) -> str:
        return timing_source(self.planned.measured)

    @property
    def share_of_roof(self) -> float:
        return max(self.compute_seconds, self.memory_seconds) / self.seconds

    @property
    def bound(self) -> str:
        return "arithmetic" if self.compute_seconds > self.memory_seconds else "traffic"


class KernelGroup(NamedTuple):
    """Kernels, and their total time per replay."""

    kernels: list[KernelReport]

    @property
    def seconds(self) -> float:
        return sum(kernel.seconds for kernel in self.kernels if not kernel.is_prepack)


class PlanReport:
    """The constructor measures the device's roofline, which takes a moment."""

    def __init__(self, program: Program, options: Options, plan: Plan, title: str) -> None:
        self.title = title
        self.plan = plan
        self.program = program
        self.explanation = loads(plan.explanation, Explanation) if plan.explanation else None
        self.kernels: list[KernelReport] = []
        backend = self.explanation and backend_for(plan.device, options.settings)
        self.machine = backend.description if backend else plan.device
        if not (self.explanation and backend):
            return
        self._records = options.settings.cache, backend.fingerprint
        infos = self.explanation.kernels
        self.ceilings = ceilings.measure(backend, max((each.nbytes for each in infos), default=0))
        sources = origins_of(infos, plan.planned(program))
        rows = zip((*plan.kernels, *plan.setup), infos, sources, strict=True)
        for number, (planned, info, origins) in enumerate(rows, 1):
            name, lines = kernel_name(info, origins), _lines(origins)
            roof = self.ceilings.min_seconds(info.flop, info.nbytes)
            is_prepack = number > len(plan.kernels)
            self.kernels.append(KernelReport(number, name, planned, info, is_prepack, lines, *roof))

    @functools.cached_property
    def seconds(self) -> float:
        """Summed over the kernels, each measured or modelled."""
        return KernelGroup(self.kernels).seconds

    def share(self, seconds: float) -> float:
        return seconds / (self.seconds or 1.0)

    @functools.cached_property
    def by_code(self) -> list[KernelGroup]:
        """Kernels grouped by their code, the costliest group first."""
        groups: dict[object, KernelGroup] = {}
        for kernel in self.kernels:
            key = kernel.info.key or kernel.planned.name, kernel.is_prepack
            groups.setdefault(key, KernelGroup([])).kernels.append(kernel)
        return sorted(groups.values(), key=lambda group: -group.seconds)

    @functools.cached_property
    def by_line(self) -> list[tuple[SourceLine, KernelGroup, KernelGroup]]:
        """Each line, the kernels for it and those for its gradient, the costliest first."""
        found: dict[tuple[str, int], tuple[SourceLine, KernelGroup, KernelGroup]] = {}
        for kernel in self.kernels:
            for line in kernel.lines:
                _, *groups = found.setdefault(
                    (line.file, line.number), (line, KernelGroup([]), KernelGroup([]))
                )
                groups[line.is_gradient].kernels.append(kernel)
        return sorted(found.values(), key=lambda row: -row[1].seconds - row[2].seconds)

    @property
    def exceeds_roof(self) -> bool:
        return any(kernel.share_of_roof > 1 for kernel in self.kernels if not kernel.is_prepack)

    @property
    def why_saturation_stopped(self) -> str:
        stopped = self.explanation.saturation.stopped if self.explanation else ""
        return _STOP_REASONS.get(stopped, stopped)

    def trials(self) -> dict[str, list[Trial]]:
        """The records of each kernel on this device, oldest first."""
        folder, fingerprint = self._records
        keys = {kernel.info.key for kernel in self.kernels if kernel.info.key}
        with contextlib.closing(Store(folder)) as store:
            return {key: store.trials(key, fingerprint) for key in keys}


def caveats(other: UnusedCandidate) -> str:
    """Why its time alone does not compare with the chosen kernel's, if it does not."""
    if other.seconds is None:
        return "no schedule of it has passed the check"
    parts = []
    if count := other.extra_kernels:
        kernels = "another kernel" if count == 1 else f"{count} more kernels"
        parts.append(f"needs {kernels}, about {duration(other.extra_seconds)}")
    if other.absorbs:
        parts.append(f"also does work of {', '.join(f'#{at + 1}' for at in other.absorbs)}")
    return "; ".join(parts)


def _lines(origins: Iterable[Origin]) -> list[SourceLine]:
    grouped: dict[tuple[str, int, bool], list[Origin]] = {}
    for origin in dict.fromkeys(origins):
        grouped.setdefault((origin.file, origin.line, origin.is_gradient), []).append(origin)
    return [
        SourceLine(file, number, same[0].function, _parts(same), is_gradient)
        for (file, number, is_gradient), same in grouped.items()
    ]


def _parts(origins: Sequence[Origin]) -> list[tuple[str, bool]]:
    text = origins[0].text
    start = len(text) - len(text.lstrip())
    marked = {at for origin in origins for at in range(origin.start, origin.end)}
    edges = [at for at in range(start + 1, len(text)) if (at in marked) != (at - 1 in marked)]
    spans = zip([start, *edges], [*edges, len(text)], strict=True)
    return [(text[first:last], first in marked) for first, last in spans]
