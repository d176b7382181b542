"""How plans and the tuning database meet: finished searches, and records that outdo a plan."""

from __future__ import annotations

import collections
import contextlib
import hashlib
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

from zyxc.autotune_db import Device, Outcome, Record, Search, Store, Trial
from zyxc.autotune_db.encoding import encoded
from zyxc.backends.c.toolchain import MissingCompiler
from zyxc.backends.devices import backend_for
from zyxc.backends.protocol import Backend
from zyxc.graph.program import Program
from zyxc.kernel import GENERATOR_VERSION
from zyxc.plan.candidates import Candidate
from zyxc.plan.costs import Costs
from zyxc.plan.devices import devices_for
from zyxc.plan.options import Options
from zyxc.plan.plan import Basis, Use
from zyxc.tune.timing import WINNING_RATIO


class Precedents:
    """The records that bear on one program, on one device and under one set of rules."""

    def __init__(
        self, program: Program, options: Options, backend: Backend, rules: Sequence[str]
    ) -> None:
        facts = repr((program.digest, sorted(options.disable), list(rules)))
        self._key = f"{GENERATOR_VERSION}-{hashlib.sha256(facts.encode()).hexdigest()[:32]}"
        self._device = Device(backend.fingerprint, backend.name, backend.description)
        self._store = Store(options.settings.cache)

    def close(self) -> None:
        self._store.close()

    def searches(self) -> list[Search]:
        """The most thorough first."""
        return self._store.searches(self._key, self._device.fingerprint)

    def news(self, basis: Basis) -> set[str]:
        """The identities of the records that say that a plan could be better, or is wrong."""
        found = {each.identity for each in self.searches() if list(each.rank) > basis["rank"]}
        for key, use in basis["kernels"].items():
            known = use["seconds"] or math.inf
            trials = self._store.trials(key, self._device.fingerprint, WINNING_RATIO * known)
            own = [trial for trial in trials if trial.schedule == use["schedule"]]
            bar = WINNING_RATIO * min([known, *(trial.seconds or known for trial in own)])
            rejected = [trial.schedule for trial in trials if trial.seconds is None]
            found |= {trial.identity for trial in own if trial.seconds is None}
            found |= {
                trial.identity
                for trial in trials
                if trial.seconds and trial.seconds < bar and trial.schedule not in rejected
            }
        return found

    def concluded(self, effort: float, outcome: Outcome) -> Search:
        """It goes on record if the plan was timed, since others cost no trials to repeat."""
        search = Search(self._key, self._device, max(effort, 0.0), outcome)
        if effort > 0 and outcome.seconds is not None:
            self._store.add([search])
        return search

    def basis(self, search: Search, kernels: Iterable[Candidate], costs: Costs) -> Basis:
        uses: dict[str, Use] = {}
        runs: collections.Counter[str] = collections.Counter()
        for candidate in kernels:
            if kernel := candidate.kernel:
                runs[kernel.key] += not candidate.is_steady
                cost = costs.of(kernel)
                uses[kernel.key] = Use(
                    name=candidate.name,
                    runs=runs[kernel.key],
                    schedule=cost.schedule,
                    seconds=cost.seconds if cost.measured else None,
                )
        trials = [trial for key, use in uses.items() for trial in self._behind(key, use)]
        records = [*map(encoded, trials), encoded(search)]
        return Basis(rank=list(search.rank), kernels=uses, records=records, seen=[])

    def _behind(self, key: str, use: Use) -> list[Trial]:
        """The fewest trials that lead to a kernel's schedule."""
        trials = self._store.trials(key, self._device.fingerprint)
        if use["seconds"] is None:  # What a compiler said may quote the source.
            return [replace(trial, detail="") for trial in trials if trial.seconds is None]
        wanted = use["schedule"], use["seconds"]
        return [trial for trial in trials if (trial.schedule, trial.seconds) == wanted][:1]


def adopt(records: Sequence[Record], program: Program, options: Options) -> float | None:
    """Put a saved plan's records in the database. The effort of its search, if on this device."""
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
