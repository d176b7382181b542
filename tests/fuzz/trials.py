"""Checking cases in this process: plan each, compile them all at once, and replay each."""

import collections
import contextlib
import functools
import itertools
import os
import re
import shlex
import traceback
import warnings
from typing import NamedTuple
from unittest import mock

import numpy as np

from tests.fuzz import values, varying
from tests.fuzz.catalogue import OPS
from tests.fuzz.graphs import Graph
from tests.fuzz.judge import Judge, Mismatch
from tests.fuzz.planning import outlining, planning, tiling
from tests.fuzz.sanitizers import compiler
from tests.tiled.forcing import skips, tiled
from zyxc import BackendError, Tape, ZyxcWarning, manual_seed, settings
from zyxc.backends.devices import backend_for
from zyxc.egraph import fast_rule_names
from zyxc.errors import OverBudget
from zyxc.graph.interpreter import interpret
from zyxc.graph.sizes.binding import specialized
from zyxc.graph.sizes.symbols import symbols_in, value_of
from zyxc.plan.fusion.saturated import SaturatedProgram
from zyxc.tensor.handle import view_of

_REASSIGNED_SHARE = 0.6  # of the state and the invariant tensors, before each later replay


class Verdict(NamedTuple):
    fault: str | None = None
    program: str = ""  # its digest
    tally: collections.Counter | None = None  # of what ran clean

    @property
    def is_of_interest(self):
        """Whether the case ran clean, and had something to compute."""
        return not self.fault and self.tally["ops"] and self.tally["kernels"]


class Trial:
    def __init__(self, case, devices):
        self._case = case
        command = f"{shlex.join(compiler())} {case.flags}"
        environment = {"ZYXC_THREADS": str(case.threads), "CC": command}
        options = {"disable": case.disable, "precision": case.precision, "math": case.math}
        options["device"] = "auto" if len(devices) > 1 else devices[0]
        with (
            mock.patch.dict(os.environ, environment),
            planning(case.plan, devices),
            outlining(case.smallest_block),
            tiling(case.tile_rows),
            varying.as_library(),
            Tape() as tape,
        ):
            self._settings = settings.current()
            self._graph = graph = Graph(case, tape, OPS)
            tape.extend(graph.state)
            freeze = functools.partial(tape.freeze, graph.outputs(), graph.inputs, **options)
            self._frozen = freeze()
            if case.memory is not None:
                self._frozen = _within(int(case.memory * self._frozen.plan.peak_bytes), freeze)
        self._plan, self._trace = self._frozen._plan, self._frozen._trace
        self._program = self._trace.program()
        self._kernels = (*self._plan.setup, *self._plan.kernels)

    def codes(self):
        """What to compile, by backend. A plan that spans devices shows none."""
        if not self._plan.executable:
            return {}
        return {backend_for(self._plan.device, self._settings): self._plan.executable.codes}

    @functools.cached_property
    def _saturation(self):
        """The e-graph's report. A plan that spans devices has none among its notes."""
        note = next((each for each in self._plan.notes if each.startswith("E-graph")), None)
        program = self._plan.padded.program if self._plan.padded else self._program
        return note or str(SaturatedProgram(program, self._frozen._options).alternatives.report)

    @functools.cached_property
    def _fast_rules(self):
        """Those that the plan owns up to. One that it hides gets no allowance, and so is found."""
        note = next(each for each in self._plan.notes if each.startswith("Math:"))
        used = re.findall(r"[\w-]+", note)
        return fast_rule_names().intersection(used) if self._case.math == "fast" else frozenset()

    def run(self):
        """The interpreter starts each replay from the device's state, so errors do not add up."""
        case, graph = self._case, self._graph
        rules = re.findall(r"([\w-]+) ×", self._saturation)
        patterns = [each.pattern for each in self._kernels if each.pattern]
        may_flush = any(each.device != "c" for each in self._kernels)
        may_flush |= any("BF16 dot product" in each for each in self._plan.notes)
        random, tally, seen = np.random.default_rng(case.values), collections.Counter(), []
        manual_seed(case.values)

        def draw(tensor, kind):
            shape = tuple(value_of(size, seen[-1]) for size in tensor.shape)
            if limit := value_of(graph.limits.get(id(tensor)), seen[-1]):
                return values.indices(random, kind, shape, tensor.dtype, limit)
            return values.array(random, kind, shape, tensor.dtype)

        extents = varying.EXTENTS if graph.symbols else values.KINDS
        for replay, (extent, kind) in enumerate(zip(extents, itertools.cycle(values.KINDS))):
            seen.append(varying.values_of(random, graph.symbols, self._program.guards, extent))
            exact = specialized(self._program, seen[-1])
            judge = Judge(exact, self._fast_rules, may_flush=may_flush)
            if graph.symbols:
                varying.poison(self._frozen._runner.load(), replay)
            for tensor in (*graph.state, *graph.held):
                if not replay or random.random() < _REASSIGNED_SHARE:
                    tensor.assign(draw(tensor, kind))
            try:
                self._check_replay(exact, [draw(tensor, kind) for tensor in graph.inputs], judge)
            except Mismatch as error:
                sizes = "".join(f", {x} = {n} of {x.high}" for x, n in seen[-1].items())
                raise Mismatch(f"replay {replay}, on {kind} values{sizes}: {error}") from None
            tally += judge.tally
        tally += self._coverage(rules, patterns) + self._size_coverage(seen)
        return Verdict(None, f"{self._program.digest} {graph.symbols}", tally)

    def _size_coverage(self, seen):
        """Of the symbols that something computed has, and that were replayed at several values."""
        steps = self._program.instructions[self._program.input_count :]
        read = [self._program.instructions[at] for step in steps for at in step.operands]
        used = symbols_in([step.shape for step in (*steps, *read)])
        taken = [found for x in used if len(found := {each[x] for each in seen}) > 1]
        names = {"any": taken, "several": taken[1:]}
        names |= {f"down to {n}": [each for each in taken if n in each] for n in (0, 1)}
        return collections.Counter(f"size {name}" for name, found in names.items() if found)

    def _coverage(self, rules, patterns):
        names = {f"placement {self._plan.device}"}
        names |= {f"rule {name}" for name in rules} | {f"pattern {name}" for name in patterns}
        names |= {f"used fast rule {name}" for name in self._fast_rules}
        if self._case.memory is not None:
            names.add("memory budget")
        if any(each.is_recomputed for each in self._kernels):
            names.add("memory recomputed")
        if self._case.precision:
            names.add(f"precision {self._case.precision}")
        programs = list(self._program.with_bodies())
        names |= {f"subprogram {each.kind}" for x in programs for each in x.controls}
        if any(each.controls for each in programs[1:]):
            names.add("subprogram nested")
        if any(note.startswith("Repeated blocks") for note in self._plan.notes):
            names.add("subprogram outlined block")
        for kernel in tiled(self._kernels):
            on = [name for name in ("side", "shared", "transposed") if kernel.schedule.get(name)]
            names |= {f"tiling {name}" for name in ("any", *on, *["skipping"] * skips(kernel))}
        ops = sum(len(each.instructions) - each.input_count for each in programs)
        return collections.Counter(names, ops=ops, kernels=len(self._kernels))

    def _check_replay(self, exact, inputs, judge):
        trace = self._trace
        before = _arrays(trace.state)
        given = [array.copy() for array in (*inputs, *before, *_arrays(trace.held))]
        try:
            expected = interpret(exact, given)
        except IndexError:
            expected = None
        try:
            found = self._replay(inputs)
        except IndexError:
            if expected is not None and not judge.is_path_open(given):
                raise
            _require_unchanged(_arrays(trace.state), before, "a failed replay changed state")
            return
        if expected is None:
            if judge.is_path_open(given):
                return
            raise Mismatch("a check did not fail")
        _require_unchanged(inputs, given[: len(inputs)], "an input changed")
        updated = [trace.state[slot - trace.input_count] for slot, _ in self._program.updates]
        judge.compare(given, [*found, *_arrays(updated)], expected)

    def _replay(self, inputs):
        """The program's outputs. The last may say that F16 overflowed, and comes as a warning."""
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", ZyxcWarning)
            outputs = [output.numpy() for output in self._frozen.replay(inputs)]
        was_skipped = any("was skipped" in str(each.message) for each in caught)
        return [*outputs, np.array(was_skipped)] if self._trace.may_skip else outputs

    def __str__(self):
        lines = [
            f"{each.device} kernel {each.name}: {dict(each.schedule)}" for each in self._kernels
        ]
        return "\n".join([str(self._program), self._saturation, *lines])


def _within(budget, freeze):
    """Or else within the least that the error names. Random costs differ from search to search."""
    while True:
        try:
            frozen = freeze(memory=budget)
        except OverBudget as error:
            assert error.least > budget
            budget = error.least
        else:
            assert frozen.plan.peak_bytes <= budget
            return frozen


def _arrays(cells):
    return [view_of(cell._node).numpy().copy() for cell in cells]


def _require_unchanged(arrays, before, message):
    if any(now.tobytes() != then.tobytes() for now, then in zip(arrays, before, strict=True)):
        raise Mismatch(message)


def _compile_together(backend, codes):
    """If that fails, each plan compiles its own when it loads, which shows whose fault it is."""
    if backend.name == "c":
        backend._binaries._jobs = 1  # A case's threads may be more than the machine's cores.
    with contextlib.suppress(BackendError):
        backend.compile(codes)


def check(cases, devices):
    """A verdict for each case."""
    trials, verdicts, codes = {}, {}, collections.defaultdict(list)
    for case in cases:
        try:
            trial = Trial(case, devices)
            for backend, own in trial.codes().items():
                codes[backend] += own
            trials[case] = trial
        except Exception:
            verdicts[case] = Verdict(traceback.format_exc())
    for backend, together in codes.items():
        _compile_together(backend, together)
    for case, trial in trials.items():
        try:
            verdicts[case] = trial.run()
        except Mismatch as error:
            verdicts[case] = Verdict(f"{trial}\n{error}")
        except Exception:
            verdicts[case] = Verdict(f"{trial}\n{traceback.format_exc()}")
    return [verdicts[case] for case in cases]
