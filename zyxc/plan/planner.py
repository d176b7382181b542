"""The planner's entry points: take a program's plan from the cache, or search for one."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import gc
import hashlib
import re
import threading
import time
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from cachetools import LRUCache

from zyxc.backends import fast_numpy
from zyxc.backends.c.toolchain import MissingCompiler
from zyxc.backends.devices import AUTO, HOST, backend_for
from zyxc.backends.gpu.backend import PARTS
from zyxc.backends.protocol import Backend, GeneratorFailed, Runner
from zyxc.backends.reference import ReferenceRunner
from zyxc.egraph import rule_names, rules_digest
from zyxc.errors import OverBudget, SettingError
from zyxc.graph.encoded import Encoded, with_decoding
from zyxc.graph.host.memory import Contents
from zyxc.graph.limits import require_node_count
from zyxc.graph.node import type_text
from zyxc.graph.ops import LEAVES, VIEWS
from zyxc.graph.program import Program
from zyxc.graph.sizes.binding import Binder, require_general, specialized
from zyxc.graph.sizes.callers import warn_user
from zyxc.graph.sizes.padding import padded
from zyxc.graph.sizes.symbols import most
from zyxc.kernel.gpu.generator import LeftOut
from zyxc.plan.cache.callback_answers import answers_unchanged
from zyxc.plan.cache.first_use import left_out
from zyxc.plan.cache.search_records import SearchRecords
from zyxc.plan.cache.store import CachedPlan, PlanStore, effort_of
from zyxc.plan.devices import devices_for
from zyxc.plan.explain.fast_math import math_note
from zyxc.plan.explain.pattern_results import references_by_miss, skip_reason, unmatched_notes
from zyxc.plan.fusion.rules import FUSION_RULES
from zyxc.plan.hooks import interceptable
from zyxc.plan.options import Options
from zyxc.plan.patterns import registry
from zyxc.plan.patterns.misses import note_matches
from zyxc.plan.patterns.registry import RegisteredPattern
from zyxc.plan.patterns.unsafe_rules import unsafe_with_padding
from zyxc.plan.patterns.varying import plan_with_patterns
from zyxc.plan.placement import plan_across_devices, plan_with_host
from zyxc.plan.plan import Plan, PlannedKernel, duration
from zyxc.plan.search import REPEATED_BLOCKS, search
from zyxc.plan.tiering import Tiers
from zyxc.plan.varying import VaryingRunner
from zyxc.plan.varying_scalars import VaryingScalars
from zyxc.ranks.sharing import made_once
from zyxc.rewrites.rules import tiling
from zyxc.settings import Debug
from zyxc.stopwatch import stage

_RUNNERS_KEPT = 4
# Version 0.1 matched patterns with these rules. `disable` still takes their names.
_RETIRED = re.compile(
    r"match-(subtracted-constant|constant-divisor|(rounded-)?reciprocal|unary-of-view"
    r"|binary-of-views|view-and-constant|constant-and-view|(lower|upper)-triangle)"
)
_ALLOCATIONS_PER_COLLECTION = 200_000


@interceptable
def plan_for(program: Program, options: Options) -> Plan:
    require_node_count(len(program.instructions))
    if program.symbols:
        return _varying_plan(program, options)
    return _fixed_plan(program, options, registry.active_patterns())


def load_plan(program: Program, options: Options) -> tuple[Plan, Runner]:
    """A plan and its runner. One that the device refuses is planned again, if that can help."""
    plan = plan_for(program, options)
    while True:
        try:
            with stage("compile"):
                return plan, plan.runner()
        except GeneratorFailed as error:
            options = dataclasses.replace(options, disable=options.disable.union(error.names))
            note = f"Fallback: {', '.join(error.names)} is left out, since {error}."
            plan = _warned(plan_for(program, options), note)
            continue
        except MemoryError as error:
            refusal = str(error)
            if options.memory is not None or not (smaller := _smaller(plan, program, options)):
                raise
        note = f"Fallback: a plan of {plan.peak_bytes / 2**20:,.1f} MiB did not fit: {refusal}."
        plan = dataclasses.replace(smaller, notes=(*smaller.notes, note))


def _smaller(plan: Plan, program: Program, options: Options) -> Plan | None:
    """One of half the size, or else the least that is found."""
    budget = plan.peak_bytes // 2
    while budget < plan.peak_bytes:
        try:
            return plan_for(program, dataclasses.replace(options, memory=budget))
        except OverBudget as error:
            budget = error.least
    return None


def _fixed_plan(program: Program, options: Options, patterns: Sequence[RegisteredPattern]) -> Plan:
    names = disableable_names()
    if unknown := sorted(x for x in options.disable - names if not _RETIRED.fullmatch(x)):
        raise SettingError(
            f"disable names {', '.join(map(repr, unknown))}, but the rules and patterns are "
            f"{', '.join(sorted(names))}"
        )
    devices = devices_for(program, options)
    failed = {name: why for x in devices for name, why in left_out(x, options.settings).items()}
    sound = dataclasses.replace(options, disable=options.disable.union(failed))
    try:
        plan = _placed_plan(program, sound, patterns)
    except LeftOut as needed:
        plan = _placed_plan(program, dataclasses.replace(options, device=HOST), patterns)
        plan = _warned(plan, f"Fallback: this runs on {HOST}, since it needs {needed}.")
    return _warned(plan, *failed.values()) if failed else plan


def _warned(plan: Plan, *notes: str) -> Plan:
    for note in notes:
        warn_user(note)
    return dataclasses.replace(plan, notes=(*plan.notes, *notes))


def _placed_plan(program: Program, options: Options, patterns: Sequence[RegisteredPattern]) -> Plan:
    def placed(by: Callable[..., Plan]) -> Plan:
        with stage("place") as stopwatch, _rare_collections():
            plan = by(program, options, functools.partial(_placed_plan, patterns=patterns))
        return dataclasses.replace(plan, stopwatch=stopwatch, misses=references_by_miss(patterns))

    if options.device == AUTO:
        return placed(plan_across_devices)
    try:
        backend = backend_for(options.device, options.settings)
    except MissingCompiler as error:
        note = f"{error}. Until then, zyxc runs on its reference backend, which is slow."
        warn_user(note)
        return _reference_plan(program, options, f"Fallback: {note}")
    if backend is None:
        note = "The reference backend runs each op through NumPy."
        return _reference_plan(program, options, note)
    if backend.is_partial:
        return placed(plan_with_host)

    began = time.perf_counter()
    find = _shared_across_ranks if program.collectives else _cached_or_searched
    with stage("cache") as stopwatch, _rare_collections():
        cached = find(program, options, backend, patterns)
    sought = (each for each in patterns if not skip_reason(each, backend.name, options.disable))
    matched = {answer.pattern for answer in cached.callback_answers}
    for message in (*cached.warnings, *note_matches(sought, matched, program)):
        warn_user(message)
    plan = dataclasses.replace(
        cached.plan, stopwatch=stopwatch, misses=references_by_miss(patterns)
    )
    trace = options.settings.trace
    trace(Debug.TIMINGS, lambda: f"zyxc: planned in {duration(time.perf_counter() - began)}")
    trace(Debug.PLAN, lambda: f"{program}\n{plan.explain(program)}")
    kernels = (*plan.setup, *plan.kernels)
    trace(Debug.SOURCE, lambda: "\n".join(f"// {each.name}\n{each.source}" for each in kernels))
    return plan


def _varying_plan(program: Program, options: Options) -> Plan:
    require_general(program)
    if options.device == "reference":
        return _reference_plan(program, options, "The reference backend runs at the exact sizes.")
    unsafe = sorted(unsafe_with_padding(options.math) - options.disable)
    options = dataclasses.replace(options, disable=options.disable.union(unsafe))

    def plan_padded(called: Program, patterns: Sequence[RegisteredPattern]) -> Plan:
        fixed = padded(called)
        plan = _fixed_plan(fixed.program, options, patterns)
        return dataclasses.replace(
            plan, runner=lambda: VaryingRunner(program, fixed, plan.runner()), padded=fixed
        )

    plan = plan_with_patterns(program, options, plan_padded)
    ranges = ", ".join(f"{each} from {each.low} to {each.high}" for each in program.symbols)
    note = f"Sizes that vary: {ranges}. Times and memory are for the largest."
    rules = (f"Rule {name}: left out, since it could read beyond a varying size" for name in unsafe)
    return dataclasses.replace(plan, notes=(*plan.notes, *rules, note))


@contextlib.contextmanager
def _rare_collections() -> Iterator[None]:
    """Planning builds many long-lived objects, which the garbage collector would keep scanning."""
    youngest, *older = gc.get_threshold()
    if not 0 < youngest < _ALLOCATIONS_PER_COLLECTION:  # as when another thread is planning
        yield
        return
    gc.set_threshold(_ALLOCATIONS_PER_COLLECTION, *older)
    try:
        yield
    finally:
        gc.set_threshold(youngest, *older)


def disableable_names() -> frozenset[str]:
    """The names of the active rules and patterns, which `disable` accepts."""
    patterns = (entry.name for entry in registry.active_patterns())
    return rule_names().union(
        FUSION_RULES, [REPEATED_BLOCKS, tiling.NAME], tiling.ALIASES, PARTS, patterns
    )


def _program_key(
    program: Program, options: Options, backend: Backend, patterns: Sequence[RegisteredPattern]
) -> str:
    """The key of cached plans and search records: the program and the rewrites allowed on it."""
    math = repr((options.math, options.allowed.may_flush_bf16))
    rules = [rules_digest(), math, *(entry.identity for entry in patterns)]
    rules += [] if options.memory is None else [f"memory={options.memory}"]
    rules += [repr((backend.additions, options.precision))] if backend.additions else []
    parts = program.digest, sorted(options.disable), rules
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def _shared_across_ranks(
    program: Program, options: Options, backend: Backend, patterns: Sequence[RegisteredPattern]
) -> CachedPlan:
    """Use the plan of the first rank with this program and device type, whatever each has cached.

    With one plan all ranks round alike, so their replicas of a model stay bitwise equal.
    """
    store = PlanStore(_program_key(program, options, backend, patterns), options, backend)
    local = functools.cache(lambda: _cached_or_searched(program, options, backend, patterns))

    def ready_to_load() -> bytes:
        executable = local().plan.executable
        assert executable
        backend.compile(executable.codes)
        return store.encoded(local())

    if contents := made_once(store.key, ready_to_load):
        received = store.decoded(contents)
        if answers_unchanged(received.callback_answers, patterns, backend):
            return received
    return local()


def _cached_or_searched(
    program: Program, options: Options, backend: Backend, patterns: Sequence[RegisteredPattern]
) -> CachedPlan:
    key = _program_key(program, options, backend, patterns)
    store = PlanStore(key, options, backend)
    with contextlib.closing(SearchRecords(key, options, backend)) as records:
        cached, updates = store.read(), set[str]()
        shows_loops = options.settings.debug & Debug.LOOPS  # A cached plan has no loop IR.
        is_valid = cached is None or answers_unchanged(cached.callback_answers, patterns, backend)
        if cached and is_valid and (known := cached.plan.records):
            updates = records.updates_since(known)
            has_enough_effort = cached.is_final and known["search"].effort >= effort_of(options)
            may_reuse = has_enough_effort and not options.is_offline
            if may_reuse and updates.issubset(known["seen"]) and not shows_loops:
                return cached
        searches = records.searches()
        earlier = searches if is_valid else ()
        cached = search(program, options, backend, patterns, records, earlier)
        assert cached.plan.records
        if cached.plan.records["search"].outcome.schedules:
            updates |= records.updates_since(cached.plan.records)
    # Otherwise a record that does not improve the plan would trigger a search in every process.
    cached.plan.records["seen"] = sorted(updates.union(each.identity for each in searches))
    store.write(cached)
    return cached


def _reference_plan(program: Program, options: Options, note: str) -> Plan:
    steps = [step for step in program.instructions if step.op not in LEAVES | VIEWS]
    names = [step.op.name.lower() for step in steps]
    kernels = tuple(
        PlannedKernel(
            f"{name} {type_text(step.shape, step.dtype)}", (name,), "reference", "", {}, 0.0, False
        )
        for name, step in zip(names, steps, strict=True)
    )
    nbytes = sum(most(node.nbytes) for node in program.nodes() if node.op not in LEAVES | VIEWS)
    if options.memory is not None and nbytes > options.memory:
        raise OverBudget(options.memory, nbytes)
    runner = functools.partial(ReferenceRunner, program)
    notes = (
        note,
        math_note(options.math),
        *unmatched_notes(registry.active_patterns(), "reference", options.disable),
    )
    return Plan("reference", kernels, (), nbytes, 0.0, None, False, notes, runner=runner)


class _RunnerCache(threading.local):
    """The runners of the last few programs, so that a loop of them loads each only once."""

    def __init__(self) -> None:
        # With each, the rules and patterns that it was planned under.
        self.runners: LRUCache[tuple[Program, Options], tuple[object, Runner]] = LRUCache(
            _RUNNERS_KEPT
        )
        self.scalars = VaryingScalars()
        self.tiers = Tiers()


_runner_cache = _RunnerCache()


def run_once(
    program: Program, inputs: Sequence[Contents], options: Options, is_tiered: bool = False
) -> Sequence[Contents]:
    """Plan and run a program that has no state, and return its outputs.

    With `is_tiered`, it runs on NumPy for as long as it is not worth compiling.
    """
    if program.symbols:
        examples = {symbol: symbol.example for symbol in program.symbols}
        shapes = [each.shape for each in program.inputs]
        program = specialized(program, examples | Binder(shapes).values([x.shape for x in inputs]))
    if Encoded in map(type, inputs):
        program, inputs = with_decoding(program, inputs)
    runners = _runner_cache.runners
    loaded = runners.get((program, options))
    if not loaded:
        program, scalars = _runner_cache.scalars.lifted(program)
        inputs, loaded = [*inputs, *scalars], runners.get((program, options))
    if not loaded and is_tiered and not _runner_cache.tiers.should_compile(program, options):
        require_node_count(len(program.instructions))
        return fast_numpy.interpret(program, list(map(np.asarray, inputs)))
    rewrites = rules_digest(), registry.active_patterns()  # The first call loads them all.
    if not loaded or loaded[0] != rewrites:
        with stage("compile"):
            loaded = runners[program, options] = rewrites, load_plan(program, options)[1]
    _, runner = loaded
    for slot, array in enumerate(inputs):
        runner.bind(slot, array)
    try:
        return runner.run()
    finally:
        runner.release(len(inputs))
