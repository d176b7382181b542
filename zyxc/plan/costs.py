"""What each candidate costs: its measured time if there is one, else the model's, corrected."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from zyxc.backends.executable import Routine
from zyxc.errors import BackendError
from zyxc.kernel.template import Schedule
from zyxc.plan.candidates import Candidate
from zyxc.plan.plan import PlannedKernel
from zyxc.tune.tunable import Tunable
from zyxc.tune.tuner import Tuner, first_guesses

_STEADY_SHARE = 1e-4  # of its time, for a kernel that runs only now and then
_HOST_CALL_SECONDS = 1e-5
_HOST_SECONDS_PER_ELEMENT = 2e-8
_PACKING_SECONDS_PER_BYTE = 1e-10
_WORTH_COMPARING = 2e-6  # below this, a time says more about the clock than about the model
_COLD_SECONDS_PER_BYTE = 1e-11  # In a plan, arguments are not as warm as in a kernel's own trial.
_USUAL_GAIN, _FAIR_TRIALS = 0.1, 12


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
        if timing := self._tuner.best(kernel):
            return Cost(timing.schedule, timing.seconds, measured=True)
        for schedule in first_guesses(kernel):
            if not self._tuner.is_rejected(kernel, schedule):
                # A kernel with no model cannot compete before it is checked and timed.
                return Cost(schedule, kernel.estimate(schedule) or math.inf, measured=False)
        return Cost({}, math.inf, measured=False)

    def forget(self, kernels: Iterable[Tunable]) -> None:
        """Their records have changed. On a farm, so may those of others."""
        keys = self._tuner.outdated()
        for kernel in [*kernels, *(each for each in self._known if each.key in keys)]:
            self._known.pop(kernel, None)

    def routine(self, kernel: Tunable) -> Routine:
        cost = self.of(kernel)
        if math.isinf(cost.seconds):
            raise BackendError(
                f"no kernel passed its check ({self._tuner.rejection(kernel)}) for:\n"
                f"{kernel.piece.program}\n"
                "Try another device through ZYXC_BACKEND, or for `c` another compiler through CC."
            )
        return kernel.routine(cost.schedule)

    def of_candidate(self, candidate: Candidate) -> Cost:
        if candidate.kernel:
            return self.of(candidate.kernel)
        if candidate.is_collective:  # Packing its bucket: the time to send it is unknown.
            packing = _PACKING_SECONDS_PER_BYTE * candidate.outputs[0].nbytes
            return Cost({}, _HOST_CALL_SECONDS + packing, measured=False)
        elements = sum(value.size for value in (*candidate.inputs, *candidate.outputs))
        return Cost({}, _HOST_CALL_SECONDS + _HOST_SECONDS_PER_ELEMENT * elements, measured=False)

    def planned(self, candidate: Candidate, device: str) -> PlannedKernel:
        codes = self.routine(candidate.kernel).codes if candidate.kernel else ()
        source, cost = "\n".join(code.source for code in codes), self.of_candidate(candidate)
        return PlannedKernel(
            candidate.name, candidate.ops, device, source, *cost, candidate.pattern
        )

    def table(self, candidates: Sequence[Candidate], trust: float = 1.0) -> dict[Candidate, float]:
        """Seconds per replay. Modelled ones are scaled like their measured kin, and by `trust`."""
        costs = {candidate: self.of_candidate(candidate) for candidate in candidates}
        ratios: dict[str, list[float]] = {}
        for kernel, cost in self._known.items():
            estimate = kernel.estimate(kernel.guesses[0]) if cost.measured else None
            if estimate and estimate > _WORTH_COMPARING:
                ratios.setdefault(kernel.family, []).append(cost.seconds / estimate)
        scales = {family: statistics.median(found) for family, found in ratios.items()}

        def per_replay(candidate: Candidate, cost: Cost) -> float:
            kernel, share = candidate.kernel, _STEADY_SHARE if candidate.is_steady else 1.0
            if cost.measured or kernel is None:
                moved = sum(value.nbytes for value in (*candidate.inputs, *candidate.outputs))
                return share * (cost.seconds + _COLD_SECONDS_PER_BYTE * moved)
            return share * cost.seconds * scales.get(kernel.family, 1.0) * trust

        return {candidate: per_replay(candidate, cost) for candidate, cost in costs.items()}


class Hopes(Costs):
    """Costs as they may be after tuning, so that a kernel does not lose only for lack of trials."""

    def _look_up(self, kernel: Tunable) -> Cost:
        cost = super()._look_up(kernel)
        untried = max(0.0, 1 - self._tuner.tried(kernel) / _FAIR_TRIALS) if cost.measured else 0.0
        return cost._replace(seconds=cost.seconds * (1 - _USUAL_GAIN * untried))
