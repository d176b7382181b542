"""A plan's records in the tuning database: finished searches, and trials that make it outdated."""

from __future__ import annotations

import collections
import contextlib
import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from zyxc.autotune_db import Device, Outcome, Record, Search, Store, Trial
from zyxc.autotune_db.records import MOST_SECONDS
from zyxc.backends.c.toolchain import MissingCompiler
from zyxc.backends.devices import backend_for
from zyxc.backends.protocol import Backend
from zyxc.graph.program import Program
from zyxc.plan.devices import devices_for
from zyxc.plan.extract.costs import Costs
from zyxc.plan.fusion.candidates import Candidate
from zyxc.plan.options import Options
from zyxc.plan.plan import KernelUse, TuningRecords
from zyxc.tune.measure.timing import WINNING_RATIO


class SearchRecords:
    """The records for one program, device and set of rules."""

    def __init__(self, program_key: str, options: Options, backend: Backend) -> None:
        self._key = program_key
        self._device = Device(backend.fingerprint, backend.name, backend.description)
        self._store = Store(options.settings.cache)

    def close(self) -> None:
        self._store.close()

    def searches(self) -> list[Search]:
        """Sorted by effort, the highest first."""
        return self._store.searches(self._key, self._device.fingerprint)

    def updates_since(self, records: TuningRecords) -> set[str]:
        """The identities of the records that show the plan to be improvable or wrong."""
        found = {each.identity for each in self.searches() if each.rank > records["search"].rank}
        codes = {trial.code for trial in records["trials"]}
        for key, use in records["kernels"].items():
            known = use["seconds"] or math.inf
            trials = self._store.trials(key, self._device.fingerprint, WINNING_RATIO * known)
            trials = [trial for trial in trials if _may_apply(trial, use, codes)]
            own = [trial for trial in trials if trial.schedule == use["schedule"]]
            threshold = WINNING_RATIO * min([known, *(trial.seconds or known for trial in own)])
            rejected = [trial.schedule for trial in trials if trial.seconds is None]
            found |= {trial.identity for trial in own if trial.seconds is None}
            found |= {
                trial.identity
                for trial in trials
                if trial.seconds and trial.seconds < threshold and trial.schedule not in rejected
            }
        return found

    def record_search(self, effort: float, outcome: Outcome) -> Search:
        """Stored only if the plan was timed, since other searches cost no trials to repeat."""
        search = Search(self._key, self._device, min(effort, MOST_SECONDS), outcome)
        if effort > 0 and outcome.seconds is not None:
            self._store.add([search])
        return search

    def for_plan(self, search: Search, kernels: Iterable[Candidate], costs: Costs) -> TuningRecords:
        uses: dict[str, KernelUse] = {}
        runs: collections.Counter[str] = collections.Counter()
        for candidate in kernels:
            if kernel := candidate.kernel:
                runs[kernel.key] += 0 if candidate.is_invariant else candidate.runs
                cost = costs.of(kernel)
                uses[kernel.key] = KernelUse(
                    name=candidate.name,
                    runs=runs[kernel.key],
                    schedule=cost.schedule,
                    seconds=cost.seconds if cost.measured else None,
                )
        trials = [trial for key, use in uses.items() for trial in self._supporting_trials(key, use)]
        return TuningRecords(search=search, trials=trials, kernels=uses, seen=[])

    def _supporting_trials(self, key: str, use: KernelUse) -> list[Trial]:
        """The fewest trials from which a kernel's schedule would be chosen again."""
        trials = self._store.trials(key, self._device.fingerprint)
        if use["seconds"] is None:  # Drop compiler messages, which may quote the source.
            return [replace(trial, detail="") for trial in trials if trial.seconds is None]
        wanted = use["schedule"], use["seconds"]
        return [trial for trial in trials if (trial.schedule, trial.seconds) == wanted][:1]


def _may_apply(trial: Trial, use: KernelUse, codes: Collection[str]) -> bool:
    """False if the trial is known to have run other code. This generates no code to find out."""
    if use["seconds"] and trial.schedule == use["schedule"]:
        return trial.code in codes
    return bool(trial.code)


def import_records(records: Sequence[Record], program: Program, options: Options) -> float | None:
    """Add a saved plan's records to the database. Returns its search effort if for this device."""
    try:
        backends = [backend_for(each, options.settings) for each in devices_for(program, options)]
    except MissingCompiler:  # The planner reports that.
        return None
    fingerprints = {backend.fingerprint for backend in backends if backend}
    search = next((record for record in records if isinstance(record, Search)), None)
    if not fingerprints or search is None:
        return None
    with contextlib.closing(Store(options.settings.cache)) as store:
        known = store.searches(search.program, search.device.fingerprint)
        if all(each.identity != search.identity for each in known):
            store.add(records)
    return search.effort if search.device.fingerprint in fingerprints else None
