"""The plan for a program: from memory, from the cache, or by a search."""

from __future__ import annotations

import collections
import functools
import sys
import threading
import time
import warnings
from collections.abc import Sequence

from zyxc.backends.c.toolchain import MissingCompiler
from zyxc.backends.devices import backend_for
from zyxc.backends.protocol import Runner
from zyxc.backends.reference import ReferenceRunner
from zyxc.egraph import rule_names, rules_digest
from zyxc.errors import SettingError, ZyxcWarning
from zyxc.graph.dtypes import Array
from zyxc.graph.node import form
from zyxc.graph.ops import LEAVES, VIEWS
from zyxc.graph.program import Program
from zyxc.plan.options import Options
from zyxc.plan.plan import Plan, PlannedKernel, duration
from zyxc.plan.scalars import VaryingScalars
from zyxc.plan.search import search
from zyxc.plan.store import PlanStore, Stored
from zyxc.settings import Debug

_SHORT_SEARCH = sys.float_info.min  # as a stored budget: more than none, less than any asked for
_RUNNERS_KEPT = 4


def plan_for(program: Program, options: Options) -> Plan:
    if unknown := sorted(options.disable - rule_names()):
        raise SettingError(
            f"disable names {', '.join(map(repr, unknown))}, but the rules and patterns are "
            f"{', '.join(sorted(rule_names()))}"
        )
    try:
        backend = backend_for(options.device, options.settings)
    except MissingCompiler as error:
        note = f"{error}. Until then, zyxc runs on its reference backend, which is slow."
        warnings.warn(note, ZyxcWarning, stacklevel=4)
        return _interpreted(program, f"Fallback: {note}")
    if backend is None:
        return _interpreted(program, "The reference backend runs each op through NumPy.")

    began = time.perf_counter()
    budget = _SHORT_SEARCH if options.tune is None else options.tune
    store = PlanStore(program, options, backend, rules_digest())
    stored = store.read()
    if stored is None or stored.budget < budget:
        stored = Stored(*search(program, options, backend), budget)
        store.write(stored)
    plan, trace = stored.plan, options.settings.trace
    trace(Debug.TIMINGS, lambda: f"zyxc: planned in {duration(time.perf_counter() - began)}")
    trace(Debug.PLAN, lambda: f"{program}\n{plan.explain()}")
    return plan


def _interpreted(program: Program, note: str) -> Plan:
    steps = [step for step in program.instructions if step.op not in LEAVES | VIEWS]
    names = [step.op.name.lower() for step in steps]
    kernels = tuple(
        PlannedKernel(
            f"{name} {form(step.shape, step.dtype)}", (name,), "reference", "", {}, 0.0, False
        )
        for name, step in zip(names, steps, strict=True)
    )
    nbytes = sum(node.nbytes for node in program.nodes() if node.op not in LEAVES | VIEWS)
    runner = functools.partial(ReferenceRunner, program)
    return Plan("reference", kernels, (), nbytes, 0.0, None, False, (note,), runner=runner)


class _Recent(threading.local):
    """The runners of the last few programs, so that a loop of them loads each only once."""

    def __init__(self) -> None:
        self.runners: collections.OrderedDict[object, Runner] = collections.OrderedDict()
        self.scalars = VaryingScalars()


_recent = _Recent()


def run_once(program: Program, inputs: Sequence[Array], options: Options) -> list[Array]:
    """The outputs of a program that has no state."""
    runners, key = _recent.runners, (program, options, rules_digest())
    if key not in runners:
        program, scalars = _recent.scalars.lifted(program)
        inputs, key = [*inputs, *scalars], (program, *key[1:])
    runner = runners.pop(key, None) or plan_for(program, options).runner()
    runners[key] = runner
    if len(runners) > _RUNNERS_KEPT:
        runners.popitem(last=False)
    for slot, array in enumerate(inputs):
        runner.bind(slot, array)
    return runner.run()
