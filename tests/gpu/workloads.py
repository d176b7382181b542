"""The benchmarks' plans for GPUs that are not here."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from bench.contenders import Entry, with_zyxc
from zyxc.backends.gpu.backend import GpuBackend
from zyxc.backends.gpu.memory import Device
from zyxc.plan import planner
from zyxc.plan.hooks import intercepting


def frozen(problem, precision):
    entry = Entry("zyxc", problem.name, problem.scale, threads=1, tune=0)
    weights, batch = problem.sketch()[0], problem.batches()[0]
    return with_zyxc.freeze(entry, problem, weights, batch, precision=precision)


class _Planned(Exception):
    pass


def planned_for(drivers, problem, precision, monkeypatch):
    """An executable for each architecture, given its target, its printer and its additions."""
    found = {}
    monkeypatch.setattr(planner, "left_out", lambda *_: {})

    def plan_for_each(plan_for, program, options):
        for architecture, (target, printer, additions) in drivers.items():
            driver = SimpleNamespace(
                description=str(architecture),
                target=target,
                printer=printer,
                additions=additions,
                compile=lambda codes, cache: None,
            )
            backend = GpuBackend(Device("absent", driver), options.settings)
            monkeypatch.setattr(planner, "backend_for", lambda *_, backend=backend: backend)
            found[architecture] = plan_for(program, replace(options, device="absent")).executable
        raise _Planned

    with intercepting(plan_for_each), pytest.raises(_Planned):
        frozen(problem, precision)
    return found
