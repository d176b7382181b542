"""Plans in the cache, so that a later process needs neither the e-graph nor the tuner."""

from __future__ import annotations

import functools
import hashlib
import json
import sys
from collections.abc import Sequence
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any, NamedTuple

from zyxc.backends.cache import Cache
from zyxc.backends.executable import Executable
from zyxc.backends.protocol import Backend
from zyxc.graph.program import Program
from zyxc.plan.options import Options
from zyxc.plan.plan import Plan, PlannedKernel
from zyxc.plan.sightings import Sighting

_PACKAGE = Path(__file__).parents[1]
_COMPILER = ("backends", "egraph", "graph", "kernel", "plan", "rewrites")


class Stored(NamedTuple):
    plan: Plan
    executable: Executable
    effort: float  # of the search that found it; negative if that should be repeated
    sightings: Sequence[Sighting]
    warnings: Sequence[str]  # for each process that uses the plan


def effort_of(options: Options) -> float:
    """The seconds of search asked for. The default is more than none, and less than any other."""
    return sys.float_info.min if options.tune is None else options.tune


class PlanStore:
    """The one entry for a program. Its key covers the compiler's own source, so none goes stale."""

    def __init__(
        self, program: Program, options: Options, backend: Backend, rules: Sequence[str]
    ) -> None:
        facts = (
            program.digest,
            backend.fingerprint,
            sorted(options.disable),
            rules,
            _source_digest(),
        )
        self.key = f"{hashlib.sha256(repr(facts).encode()).hexdigest()[:32]}.plan"
        self._cache = Cache(options.settings.cache, "plans", options.settings.cache_limit)
        self._backend = backend

    def read(self) -> Stored | None:
        contents = self._cache.read(self.key)
        return None if contents is None else self.decoded(contents)

    def write(self, stored: Stored) -> None:
        self._cache.write(self.key, self.encoded(stored))

    def decoded(self, contents: bytes) -> Stored:
        data = json.loads(contents)
        executable = Executable.from_json(data["executable"])
        about, sources = data["plan"], data["sources"]
        about["device"] = device = self._backend.device  # Like GPUs share their plans.
        for part in ("kernels", "setup"):
            about[part] = tuple(
                PlannedKernel(
                    **_with_tuples(kernel) | {"source": sources[kernel["source"]], "device": device}
                )
                for kernel in about[part]
            )
        about["notes"] = tuple(about["notes"])
        runner = functools.partial(self._backend.load, executable)
        plan = Plan(**about, runner=runner, executable=executable)
        sightings = list(map(Sighting.from_json, data["sightings"]))
        return Stored(plan, executable, data["effort"], sightings, data["warnings"])

    def encoded(self, stored: Stored) -> bytes:
        plan, executable, effort, sightings, warnings = stored
        about: dict[str, Any] = {f.name: getattr(plan, f.name) for f in fields(plan)}
        del about["runner"], about["executable"], about["trials"]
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
            "effort": effort,
            "sightings": [sighting.to_json() for sighting in sightings],
            "warnings": warnings,
        }
        return json.dumps(data).encode()


def _with_tuples(data: Any) -> Any:
    if isinstance(data, dict):
        return {name: _with_tuples(value) for name, value in data.items()}
    return tuple(map(_with_tuples, data)) if isinstance(data, list) else data


@functools.cache
def _source_digest() -> str:
    """Of headers and shader libraries too, since a stored plan holds code made from them."""
    digest = hashlib.sha256()
    for folder in _COMPILER:
        for path in sorted((_PACKAGE / folder).rglob("*")):
            if path.is_file() and path.parent.name != "__pycache__":
                digest.update(path.read_bytes())
    return digest.hexdigest()
