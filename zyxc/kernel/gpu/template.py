"""What the GPU templates have in common."""

import abc
import functools
from collections.abc import Iterable, Sequence

from zyxc.kernel.computation import Computation, Element
from zyxc.kernel.gpu.target import GpuTarget, Load
from zyxc.kernel.index import Variable, volume
from zyxc.kernel.target import stride_along, traffic
from zyxc.kernel.template import Schedule, Template

FEWEST_THREADS = 32
USUAL_THREADS = 256


def powers_of_two(least: int, most: int) -> tuple[int, ...]:
    return tuple(1 << power for power in range(least.bit_length() - 1, most.bit_length()))


def covering(count: int) -> int:
    """The least power of two that is `count` or more."""
    return 1 << (count - 1).bit_length()


def outermost_first(axes: Iterable[Variable], elements: Sequence[Element]) -> list[Variable]:
    """In the order in which the largest of `elements` lies in memory, as far as it tells."""

    def stride(axis: Variable) -> int:
        by_size = sorted(elements, key=lambda element: -element.buffer.size)
        return abs(next(filter(None, (stride_along(each, axis) for each in by_size)), 0))

    return sorted(axes, key=stride, reverse=True)


class GpuTemplate(Template):
    def __init__(self, computation: Computation, target: GpuTarget) -> None:
        super().__init__(computation)
        self.target = target
        # Neighbouring threads take neighbouring positions, so that their accesses coalesce.
        self.kept = outermost_first(computation.kept, computation.accesses[:1])
        self.reduced = outermost_first(computation.reduced, computation.accesses)

    @property
    def sizes(self) -> tuple[int, ...]:
        work = len(self.computation.expressions)
        return volume(self.kept), volume(self.kept[-1:]), volume(self.reduced), work

    @abc.abstractmethod
    def _loads(self, schedule: Schedule) -> Iterable[Load]:
        """One for each function."""

    def seconds(self, schedule: Schedule) -> float:
        return sum(map(self.target.seconds, self._loads(schedule)))

    @functools.cached_property
    def _traffic(self) -> int:
        return traffic(self.computation)

    @property
    def _group_sizes(self) -> tuple[int, ...]:
        most = self.target.group_threads
        return powers_of_two(min(FEWEST_THREADS, most), most)

    @property
    def _usual_threads(self) -> int:
        return min(USUAL_THREADS, self._group_sizes[-1])

    def _trimmed(self, threads: int, needed: int) -> int:
        """A group of `threads`, or a smaller one if that holds all that are `needed`."""
        return min(threads, max(self._group_sizes[0], covering(needed)))
