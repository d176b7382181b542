"""The plan for a program: from memory, from the cache, or by a search."""

from __future__ import annotations

import collections
import contextlib
import functools
import inspect
import threading
import time
import warnings
from collections.abc import Sequence

from zyxc.backends.c.toolchain import MissingCompiler
from zyxc.backends.devices import AUTO, backend_for
from zyxc.backends.protocol import Backend, Runner
from zyxc.backends.reference import ReferenceRunner
from zyxc.egraph import rule_names, rules_digest
from zyxc.errors import SettingError, ZyxcWarning
from zyxc.graph.limits import require_node_count
from zyxc.graph.memory import Contents
from zyxc.graph.node import form
from zyxc.graph.ops import LEAVES, VIEWS
from zyxc.graph.program import Program
from zyxc.plan import registry
from zyxc.plan.hooks import interceptable
from zyxc.plan.options import Options
from zyxc.plan.placement import plan_across
from zyxc.plan.plan import Plan, PlannedKernel, duration
from zyxc.plan.precedents import Precedents
from zyxc.plan.registry import Registered
from zyxc.plan.scalars import VaryingScalars
from zyxc.plan.search import search
from zyxc.plan.sightings import still_hold
from zyxc.plan.store import PlanStore, Stored, effort_of
from zyxc.plan.verdicts import unmatched
from zyxc.ranks.sharing import made_once
from zyxc.settings import Debug

_RUNNERS_KEPT = 4


@interceptable
def plan_for(program: Program, options: Options) -> Plan:
    require_node_count(len(program.instructions))
    patterns = registry.in_force()
    if unknown := sorted(options.disable - (names := disableable())):
        raise SettingError(
            f"disable names {', '.join(map(repr, unknown))}, but the rules and patterns are "
            f"{', '.join(sorted(names))}"
        )
    if options.device == AUTO:
        return plan_across(program, options, inspect.unwrap(plan_for))
    try:
        backend = backend_for(options.device, options.settings)
    except MissingCompiler as error:
        note = f"{error}. Until then, zyxc runs on its reference backend, which is slow."
        warnings.warn(note, ZyxcWarning, stacklevel=5)
        return _interpreted(program, options, f"Fallback: {note}")
    if backend is None:
        return _interpreted(program, options, "The reference backend runs each op through NumPy.")

    began = time.perf_counter()
    find = _shared if program.collectives else _stored_or_found
    stored = find(program, options, backend, patterns)
    for message in stored.warnings:
        warnings.warn(message, ZyxcWarning, stacklevel=5)
    plan, trace = stored.plan, options.settings.trace
    trace(Debug.TIMINGS, lambda: f"zyxc: planned in {duration(time.perf_counter() - began)}")
    trace(Debug.PLAN, lambda: f"{program}\n{plan.explain()}")
    kernels = (*plan.setup, *plan.kernels)
    trace(Debug.SOURCE, lambda: "\n".join(f"// {each.name}\n{each.source}" for each in kernels))
    return plan


def disableable() -> frozenset[str]:
    """The names of the rules and patterns in force."""
    return rule_names().union(entry.name for entry in registry.in_force())


def _rules(patterns: Sequence[Registered]) -> list[str]:
    return [rules_digest(), *(entry.identity for entry in patterns)]


def _shared(
    program: Program, options: Options, backend: Backend, patterns: Sequence[Registered]
) -> Stored:
    """The plan of the first rank with this program and a like device, whatever each has stored.

    One plan rounds in one way, so their copies of a model stay equal to the last bit.
    """
    store = PlanStore(program, options, backend, _rules(patterns))
    own = functools.cache(lambda: _stored_or_found(program, options, backend, patterns))

    def ready_to_load() -> bytes:
        backend.compile(own().executable.codes)
        return store.encoded(own())

    if contents := made_once(store.key, ready_to_load):
        given = store.decoded(contents)
        if still_hold(given.sightings, patterns, backend):
            return given
    return own()


def _stored_or_found(
    program: Program, options: Options, backend: Backend, patterns: Sequence[Registered]
) -> Stored:
    rules = _rules(patterns)
    store = PlanStore(program, options, backend, rules)
    with contextlib.closing(Precedents(program, options, backend, rules)) as precedents:
        stored, news = store.read(), set[str]()
        shows_loops = options.settings.debug & Debug.LOOPS  # A stored plan has none to show.
        patterns_hold = stored is None or still_hold(stored.sightings, patterns, backend)
        if stored and patterns_hold and (basis := stored.plan.basis):
            news = precedents.news(basis)
            is_enough = stored.effort >= effort_of(options) and not options.is_offline
            if is_enough and news.issubset(basis["seen"]) and not shows_loops:
                return stored
        searches = precedents.searches()
        earlier = searches if patterns_hold else ()
        stored = search(program, options, backend, patterns, precedents, earlier)
    assert stored.plan.basis
    # A record that proves to be of no use must not cause a search in every process.
    stored.plan.basis["seen"] = sorted(news.union(each.identity for each in searches))
    store.write(stored)
    return stored


def _interpreted(program: Program, options: Options, note: str) -> Plan:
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
    notes = note, *unmatched(registry.in_force(), "reference", options.disable)
    return Plan("reference", kernels, (), nbytes, 0.0, None, False, notes, runner=runner)


class _Recent(threading.local):
    """The runners of the last few programs, so that a loop of them loads each only once."""

    def __init__(self) -> None:
        self.runners: collections.OrderedDict[object, Runner] = collections.OrderedDict()
        self.scalars = VaryingScalars()


_recent = _Recent()


def run_once(program: Program, inputs: Sequence[Contents], options: Options) -> Sequence[Contents]:
    """The outputs of a program that has no state."""
    runners, key = _recent.runners, (program, options, rules_digest(), registry.in_force())
    if key not in runners:
        program, scalars = _recent.scalars.lifted(program)
        inputs, key = [*inputs, *scalars], (program, *key[1:])
    runner = runners.pop(key, None) or plan_for(program, options).runner()
    runners[key] = runner
    if len(runners) > _RUNNERS_KEPT:
        runners.popitem(last=False)
    for slot, array in enumerate(inputs):
        runner.bind(slot, array)
    try:
        return runner.run()
    finally:
        runner.release(len(inputs))
