"""Plans in the cache, so that a later process needs neither the e-graph nor the tuner."""

from __future__ import annotations

import functools
import hashlib
import json
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any, NamedTuple

from zyxc.backends.cache import Cache
from zyxc.backends.executable import Executable
from zyxc.backends.protocol import Backend
from zyxc.graph.program import Program
from zyxc.plan.options import Options
from zyxc.plan.plan import Plan, PlannedKernel

_PACKAGE = Path(__file__).parents[1]
_COMPILER = ("backends", "egraph", "graph", "kernel", "plan")


class Stored(NamedTuple):
    plan: Plan
    executable: Executable
    budget: float  # the seconds of search that were asked for


class PlanStore:
    """The one entry for a program. Its key covers the compiler's own source, so none goes stale."""

    def __init__(self, program: Program, options: Options, backend: Backend, rules: str) -> None:
        facts = (
            program.digest,
            backend.fingerprint,
            sorted(options.disable),
            rules,
            _source_digest(),
        )
        self._key = f"{hashlib.sha256(repr(facts).encode()).hexdigest()[:32]}.plan"
        self._cache = Cache(options.settings.cache, "plans")
        self._backend = backend

    def read(self) -> Stored | None:
        contents = self._cache.read(self._key)
        if contents is None:
            return None
        data = json.loads(contents)
        executable, about, sources = (
            Executable.from_json(data["executable"]),
            data["plan"],
            data["sources"],
        )
        for part in ("kernels", "setup"):
            about[part] = tuple(
                PlannedKernel(
                    **kernel | {"ops": tuple(kernel["ops"]), "source": sources[kernel["source"]]}
                )
                for kernel in about[part]
            )
        about["notes"] = tuple(about["notes"])
        plan = Plan(**about, runner=functools.partial(self._backend.load, executable))
        return Stored(plan, executable, data["budget"])

    def write(self, stored: Stored) -> None:
        plan, executable, budget = stored
        about: dict[str, Any] = {f.name: getattr(plan, f.name) for f in fields(plan)}
        del about["runner"], about["trials"]
        sources: dict[str, int] = {}
        for part in ("kernels", "setup"):
            about[part] = [
                asdict(kernel) | {"source": sources.setdefault(kernel.source, len(sources))}
                for kernel in about[part]
            ]
        data = {
            "plan": about,
            "executable": executable.to_json(),
            "sources": list(sources),
            "budget": budget,
        }
        self._cache.write(self._key, json.dumps(data).encode())


@functools.cache
def _source_digest() -> str:
    digest = hashlib.sha256()
    for folder in _COMPILER:
        for path in sorted((_PACKAGE / folder).rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()
