"""The GPU target description, and the cost model that its templates share."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from zyxc.graph.ops import SLOW_OPS
from zyxc.kernel.ir.computation import Apply, Expression, Reduce, walk
from zyxc.kernel.ir.index import ceil_div

# Drivers report none of these. They only have to rank schedules sensibly.
_CYCLES_PER_SECOND = 1.5e9
_LAUNCH_SECONDS = 3e-6
_MIN_WARP = 32  # assumed where a driver promises no subgroups, or smaller ones
_WARPS_PER_CYCLE = 4  # on one unit
_RESIDENT_THREADS, _RESIDENT_GROUPS = 1024, 16  # on one unit
_BYTES_PER_CYCLE = 12  # between one unit and memory
_MEMORY_CYCLES = 300


class LaunchCost(NamedTuple):
    """One launch, as the cost model sees it."""

    groups: int
    threads: int  # of a group
    operations: float  # of a thread
    stalls: float  # a thread's dependent round trips to memory
    traffic: float  # bytes, in all


class MatrixUnits(NamedTuple):
    """A device's instructions for products of small F16 and BF16 matrices."""

    rows: int  # that a block needs, to use the fastest of them
    has_tf32: bool
    accumulators: int = 128  # that a thread's registers hold beside the operands
    # Bounds on default schedules, for a device with less shared memory or fewer registers.
    most_depth: int = 128
    most_stages: int = 3
    fewest_warps: int = 4


@dataclass(frozen=True)
class GpuTarget:
    """Its `repr` goes into the device's fingerprint, so renaming a field discards all tuning."""

    units: int  # compute units (SMs), each of which runs whole groups
    group_threads: int  # the most in one group
    group_bytes: int  # of shared memory
    offset_bytes: int  # an argument starts a multiple of this into its allocation
    subgroup: int = 1  # adjacent threads that can shuffle values
    arguments: int = 127  # buffers of one kernel; OpenCL guarantees these and the halt flag
    has_f64: bool = True  # or else it is emulated; see `f64_emulation.py`
    has_tensor_cores: bool = False  # with the fragments that `tensor_cores.py` describes
    matrix: MatrixUnits | None = field(default=None, repr=False)  # of any kind, for Triton

    @property
    def warp(self) -> int:
        """The threads that step together, or AMD's wavefront."""
        return max(_MIN_WARP, self.subgroup)

    def seconds(self, launch: LaunchCost) -> float:
        units = min(self.units, launch.groups)
        waves = ceil_div(launch.groups, units)
        resident = max(1, min(_RESIDENT_GROUPS, _RESIDENT_THREADS // launch.threads))
        warps = waves * ceil_div(launch.threads, self.warp)
        cycles = (
            launch.operations * max(2, warps / _WARPS_PER_CYCLE),
            launch.traffic / (units * _BYTES_PER_CYCLE),
            launch.stalls * _MEMORY_CYCLES * ceil_div(waves, resident),
        )
        return _LAUNCH_SECONDS + (0.8 * max(cycles) + 0.2 * sum(cycles)) / _CYCLES_PER_SECOND


def count_operations(roots: Iterable[Expression]) -> int:
    """Operations to compute one element of each of `roots`, without their reductions."""
    return sum(
        12 if isinstance(each, Apply) and each.op in SLOW_OPS else 1 + 2 * len(each.indices)
        for each in walk(roots, lambda inner: isinstance(inner, Reduce))
    )
