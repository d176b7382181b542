"""The base class of the GPU templates."""

import abc
from collections.abc import Iterable, Sequence

from zyxc.kernel.cpu.target import stride_along
from zyxc.kernel.gpu.target import GpuTarget, LaunchCost
from zyxc.kernel.ir.computation import Computation, Element
from zyxc.kernel.ir.index import Variable, volume
from zyxc.kernel.template import Schedule, Template

_DEFAULT_THREADS = 256


def powers_of_two(least: int, most: int) -> tuple[int, ...]:
    return tuple(1 << power for power in range(least.bit_length() - 1, most.bit_length()))


def next_power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


def outermost_first(axes: Iterable[Variable], elements: Sequence[Element]) -> list[Variable]:
    """Sort `axes` by stride in the largest of `elements` that depends on each."""

    def stride(axis: Variable) -> int:
        by_size = sorted(elements, key=lambda element: -element.buffer.size)
        return abs(next(filter(None, (stride_along(each, axis) for each in by_size)), 0))

    return sorted(axes, key=stride, reverse=True)


class GpuTemplate(Template):
    def __init__(self, computation: Computation, target: GpuTarget) -> None:
        super().__init__(computation)
        self.target = target
        # Neighbouring threads take neighbouring positions, so that their accesses coalesce.
        self.parallel_axes = outermost_first(computation.parallel_axes, computation.accesses[:1])
        self.reduction_axes = outermost_first(computation.reduction_axes, computation.accesses)
        self.rows, self.row_length = volume(computation.parallel_axes), volume(self.reduction_axes)

    @property
    def sizes(self) -> tuple[int, ...]:
        work = len(self.computation.expressions)
        return self.rows, volume(self.parallel_axes[-1:]), self.row_length, work

    @abc.abstractmethod
    def _launches(self, schedule: Schedule) -> Iterable[LaunchCost]:
        """One for each function of the kernel."""

    def seconds(self, schedule: Schedule) -> float:
        return sum(map(self.target.seconds, self._launches(schedule)))

    @property
    def _group_sizes(self) -> tuple[int, ...]:
        most = self.target.group_threads
        return powers_of_two(min(self.target.warp, most), most)

    @property
    def _default_threads(self) -> int:
        return min(_DEFAULT_THREADS, self._group_sizes[-1])

    def _trimmed(self, threads: int, needed: int) -> int:
        """A group of `threads`, or a smaller one if that holds all that are `needed`."""
        return min(threads, max(self._group_sizes[0], next_power_of_two(needed)))
