"""What templates need to know about a GPU, and what its work is estimated to cost."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from zyxc.graph.ops import TRANSCENDENTAL, Op
from zyxc.kernel.computation import Apply, Expression, Fold, walk
from zyxc.kernel.index import ceil_div

# Drivers tell none of these. They only have to put schedules in a sensible order.
_CYCLES_PER_SECOND = 1.5e9
_LAUNCH_SECONDS = 3e-6
_WARP = 32  # threads that step together
_WARPS_PER_CYCLE = 4  # on one unit
_RESIDENT_THREADS, _RESIDENT_GROUPS = 1024, 16  # on one unit
_BYTES_PER_CYCLE = 12  # between one unit and memory
_MEMORY_CYCLES = 300
_SLOW_OPS = TRANSCENDENTAL | {Op.DIV, Op.SQRT, Op.REM}


class Load(NamedTuple):
    """One launch, as the cost model sees it."""

    groups: int
    threads: int  # of a group
    operations: float  # of a thread
    waits: float  # a thread's trips to memory, one after the other
    traffic: float  # bytes, in all


@dataclass(frozen=True)
class GpuTarget:
    units: int  # each runs whole groups
    group_threads: int  # the most in one group
    group_bytes: int  # of memory that a group's threads share
    offset_bytes: int  # an argument starts a multiple of this into its allocation
    subgroup: int = 1  # neighbouring threads that can exchange values directly
    arguments: int = 127  # buffers of one kernel; OpenCL guarantees room for these and the halt
    has_f64: bool = True  # or else it is emulated; see `doubles.py`
    has_tensor_cores: bool = False  # for F16 and BF16, in subgroups of 32

    def seconds(self, load: Load) -> float:
        units = min(self.units, load.groups)
        turns = ceil_div(load.groups, units)
        resident = max(1, min(_RESIDENT_GROUPS, _RESIDENT_THREADS // load.threads))
        warps = turns * ceil_div(load.threads, _WARP)
        cycles = (
            load.operations * max(2, warps / _WARPS_PER_CYCLE),
            load.traffic / (units * _BYTES_PER_CYCLE),
            load.waits * _MEMORY_CYCLES * ceil_div(turns, resident),
        )
        return _LAUNCH_SECONDS + (0.8 * max(cycles) + 0.2 * sum(cycles)) / _CYCLES_PER_SECOND


def operations(roots: Iterable[Expression]) -> int:
    """To compute one element of each of `roots`, their folds aside."""
    return sum(
        12 if isinstance(each, Apply) and each.op in _SLOW_OPS else 1 + 2 * len(each.indices)
        for each in walk(roots, lambda inner: isinstance(inner, Fold))
    )
