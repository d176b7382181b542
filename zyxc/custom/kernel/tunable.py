"""The schedule space of a portable kernel on one backend, and the code for each schedule."""

from __future__ import annotations

from collections.abc import Mapping

from zyxc.backends.executable import Routine
from zyxc.backends.protocol import Backend
from zyxc.custom.kernel.portable import Portable
from zyxc.kernel.cpu.target import Target
from zyxc.kernel.gpu.target import GpuTarget
from zyxc.kernel.ir.loops import LoopKernel
from zyxc.kernel.template import Schedule, restrict_to_space, thread_counts

# Below this many statements, one thread finishes before a second has started.
_MIN_PARALLEL_WORK = 20_000


class TunableKernel:
    def __init__(self, kernel: Portable, backend: Backend) -> None:
        self._kernel, self._backend = kernel, backend
        self._routines: dict[tuple[int, ...], Routine] = {}
        self.digest = kernel.digest
        self.space: dict[str, tuple[int, ...]]
        if isinstance(target := backend.target, GpuTarget):
            first = {"serial": int(kernel.in_gpu_groups(target) is None)}
            self.space = {"serial": (first["serial"],)}
        else:
            self.space, first = _for_cpu(kernel, target)
        others = [first | {name: x} for name, values in self.space.items() for x in values]
        self.default_schedules = [first, *(other for other in others if other != first)]

    def canonicalize(self, schedule: Mapping[str, object]) -> Schedule | None:
        return restrict_to_space(self.space, schedule)

    def routine(self, schedule: Schedule) -> Routine:
        key = tuple(schedule[name] for name in self.space)
        if key not in self._routines:
            self._routines[key] = self._backend.render(self._loops(schedule))
        return self._routines[key]

    def _loops(self, schedule: Schedule) -> LoopKernel:
        if isinstance(target := self._backend.target, GpuTarget):
            return self._kernel.in_gpu_groups(target) or self._kernel.in_gpu_threads(target)
        return self._kernel.on_cpu(schedule)


def _for_cpu(kernel: Portable, target: Target) -> tuple[dict[str, tuple[int, ...]], Schedule]:
    """The space, and the first default schedule."""
    most = max(1, min(target.threads, kernel.groups))
    space = {"threads": thread_counts(most), "unroll": (1, 2, 4)}
    first = {"threads": most if kernel.work >= _MIN_PARALLEL_WORK else 1, "unroll": 1}
    if kernel.has_threads:
        space["vectorize"], first["vectorize"] = (0, 1), 1
    return space, first
