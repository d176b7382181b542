"""The cost of each candidate: its measured time, or else the cost model's calibrated estimate."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from zyxc.backends.executable import Routine
from zyxc.errors import BackendError
from zyxc.graph.node import Node
from zyxc.graph.ops import Op
from zyxc.kernel.template import Schedule
from zyxc.kernel.tiled.axes import STAGE_OPS
from zyxc.plan.fusion.candidates import Candidate, is_chain
from zyxc.plan.plan import PlannedKernel
from zyxc.stopwatch import stage
from zyxc.tune.records.history import point
from zyxc.tune.tunable import Generated, Tunable
from zyxc.tune.tuner import Tuner

_INVARIANT_SHARE = 1e-4  # the weight of a prepack's time, since it seldom runs
_HOST_CALL_SECONDS = 1e-5
_HOST_SECONDS_PER_ELEMENT = 2e-8
_PACKING_SECONDS_PER_BYTE = 1e-10
_FREE_BYTES, _MEMORY_EXPONENT = 1 << 20, 0.15
_MIN_CALIBRATION_SECONDS = 2e-6  # Shorter times are mostly clock noise.
_TYPICAL_TUNING_GAIN, _TUNED_AFTER = 0.1, 12  # a share of the time; a count of trials


class Cost(NamedTuple):
    schedule: Schedule
    seconds: float
    measured: bool


class Costs:
    def __init__(self, tuner: Tuner) -> None:
        self._tuner = tuner
        self._known: dict[Tunable, Cost] = {}

    def of(self, kernel: Tunable) -> Cost:
        if kernel not in self._known:
            self._known[kernel] = self._look_up(kernel)
        return self._known[kernel]

    def _look_up(self, kernel: Tunable) -> Cost:
        if timing := self._tuner.best(kernel) or self._tuner.observed(kernel):
            return Cost(timing.schedule, timing.seconds, measured=True)
        for schedule in self._tuner.first_schedules(kernel):
            if not self._tuner.is_rejected(kernel, schedule):
                # A kernel with no model cannot compete before it is checked and timed.
                return self._at(kernel, schedule)
        return Cost({}, math.inf, measured=False)

    def _at(self, kernel: Tunable, schedule: Schedule) -> Cost:
        observed = self._tuner.observed(kernel)
        if seconds := self.recorded(kernel, schedule):
            return Cost(schedule, seconds, measured=True)
        if observed and observed.schedule == schedule:
            return Cost(*observed, measured=True)
        return Cost(schedule, self._tuner.estimate(kernel, schedule) or math.inf, measured=False)

    def recorded(self, kernel: Tunable, schedule: Schedule) -> float | None:
        """Its time if it has been tried, which is infinite if it was rejected."""
        history = self._tuner.history(kernel)
        return history.seconds[point(schedule)] if history.has(schedule) else None

    def is_fastest(self, kernel: Tunable) -> bool:
        """Whether its schedule here is the best one on record."""
        best = self._tuner.best(kernel)
        return best is not None and best.schedule == self.of(kernel).schedule

    def fastest_recorded(self, kernel: Tunable) -> float | None:
        best = self._tuner.best(kernel)
        return best.seconds if best else None

    def invalidate(self, kernels: Iterable[Tunable]) -> None:
        """Drop the costs of `kernels`, and of any others whose records the farm has updated."""
        keys = self._tuner.outdated()
        for kernel in [*kernels, *(each for each in self._known if each.key in keys)]:
            self._known.pop(kernel, None)

    def snapshot(self, schedules: Mapping[Tunable, Schedule] = {}) -> Costs:
        """A copy in which `schedules`, and those that are known now, stay as they are."""
        copy = Costs(self._tuner)
        copy._known = self._known | {kernel: self._at(kernel, x) for kernel, x in schedules.items()}
        return copy

    def routine(self, kernel: Tunable) -> Routine:
        cost = self.of(kernel)
        if (kernel.space and not cost.schedule) or self._tuner.is_rejected(kernel, cost.schedule):
            raise BackendError(
                f"no kernel passed its check ({self._tuner.rejection(kernel)}) for:\n"
                f"{kernel.fused_op.program}\n"
                "Try another device through ZYXC_BACKEND, or for `c` another compiler through CC."
            )
        return kernel.routine(cost.schedule)

    def of_candidate(self, candidate: Candidate) -> Cost:
        if candidate.kernel:
            return self.of(candidate.kernel)
        if candidate.opaque_op is not Op.CALL:  # The kernels of its bodies are candidates too.
            return Cost({}, 0.0, measured=True)
        if candidate.is_collective:  # Only packing the bucket counts: the send time is unknown.
            packing = _PACKING_SECONDS_PER_BYTE * candidate.outputs[0].nbytes
            return Cost({}, _HOST_CALL_SECONDS + packing, measured=False)
        elements = sum(value.size for value in (*candidate.inputs, *candidate.outputs))
        return Cost({}, _HOST_CALL_SECONDS + _HOST_SECONDS_PER_ELEMENT * elements, measured=False)

    def planned(self, candidate: Candidate, device: str) -> PlannedKernel:
        codes = self.routine(candidate.kernel).codes if candidate.kernel else ()
        source, cost = (
            "\n".join(code.source for code in dict.fromkeys(codes)),
            self.of_candidate(candidate),
        )
        cost = cost._replace(seconds=cost.seconds * candidate.runs)
        is_library = (
            isinstance(candidate.kernel, Generated) and candidate.kernel.generator.is_library
        )
        return PlannedKernel(
            candidate.name,
            candidate.ops,
            device,
            source,
            *cost,
            candidate.generator if is_library else candidate.pattern,
            candidate.runs,
            candidate.is_recomputed,
            candidate.generator,
        )

    def per_replay(self, candidates: Iterable[Candidate]) -> float:
        return sum(self.of_candidate(c).seconds * c.runs for c in candidates if not c.is_invariant)

    @stage("model costs")
    def table(self, candidates: Sequence[Candidate], bias: float = 1.0) -> dict[Candidate, float]:
        """Seconds per replay. Modelled ones are calibrated, then scaled by `bias`.

        A kernel is taken to be as far from the model as a measured one that does the same main
        work, or else as its family is.
        """
        costs = {candidate: self.of_candidate(candidate) for candidate in candidates}
        errors: dict[Tunable, float] = {}
        for kernel, (schedule, seconds, is_measured) in self._known.items():
            estimate = self._tuner.estimate(kernel, schedule) if is_measured else None
            if estimate and estimate > _MIN_CALIBRATION_SECONDS and math.isfinite(seconds):
                errors[kernel] = seconds / estimate
        groups: dict[object, list[float]] = {None: list(errors.values()) or [1.0]}
        for kernel, error in errors.items():
            groups.setdefault(kernel.family, []).append(error)
        for each in candidates if errors else ():
            if each.kernel in errors:
                groups.setdefault(_main_work(each), []).append(errors[each.kernel])
        scales = {group: statistics.median(found) for group, found in groups.items()}

        def per_replay(candidate: Candidate, cost: Cost) -> float:
            kernel = candidate.kernel
            share = _INVARIANT_SHARE if candidate.is_invariant else candidate.runs
            # Tuning may keep what saves memory, but not add more of it at a cost in time.
            if not self._tuner.is_in_plan or (kernel and self._tuner.observed(kernel)):
                share *= _credit_for_memory(candidate)
            if cost.measured or kernel is None:
                return share * cost.seconds
            nearest = (_main_work(candidate), kernel.family, None) if errors else (None,)
            return share * cost.seconds * bias * next(scales[x] for x in nearest if x in scales)

        return {candidate: per_replay(candidate, cost) for candidate, cost in costs.items()}


def _main_work(candidate: Candidate) -> tuple[str, Node]:
    assert candidate.kernel
    members = candidate.members
    heavy = (each for op in (Op.CONTRACT, Op.REDUCE) for each in members if each.op is op)
    return candidate.kernel.family, next(heavy, candidate.outputs[0])


def memory_weight(nbytes: int) -> float:
    """A factor on a plan's time: to be worth twice the memory, it must be a tenth faster."""
    return math.pow(_FREE_BYTES + nbytes, _MEMORY_EXPONENT)


def _credit_for_memory(candidate: Candidate) -> float:
    """For the large values that a tiled kernel never stores."""
    if not candidate.is_tiled:
        return 1.0
    stored = sum(value.nbytes for value in (*candidate.inputs, *candidate.outputs))
    spared = max(value.nbytes for value in candidate.members if value.op in STAGE_OPS)
    credit = memory_weight(stored) / memory_weight(stored + 2 * spared)
    if candidate.kernel and candidate.kernel.fused_op.program.sizes:
        return credit**2  # Padding would scatter their rows, which no time at the bounds shows.
    # What a chain of matmuls spares grows no faster than its input, and so matters less.
    return credit**0.4 if is_chain(candidate.members, candidate.outputs) else credit


class OptimisticCosts(Costs):
    """Expected costs after tuning, so that a kernel does not lose only for lack of trials."""

    def _look_up(self, kernel: Tunable) -> Cost:
        cost = super()._look_up(kernel)
        untried = max(0.0, 1 - self._tuner.tried(kernel) / _TUNED_AFTER) if cost.measured else 0.0
        return cost._replace(seconds=cost.seconds * (1 - _TYPICAL_TUNING_GAIN * untried))
