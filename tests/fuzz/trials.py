"""Checking cases in this process: plan each, compile them all at once, and replay each."""

import collections
import contextlib
import functools
import os
import re
import shlex
import traceback
import warnings
from typing import NamedTuple
from unittest import mock

import numpy as np

from tests.fuzz import values
from tests.fuzz.catalogue import OPS
from tests.fuzz.graphs import Graph
from tests.fuzz.judge import Judge, Mismatch
from tests.fuzz.planning import planning
from tests.fuzz.sanitizers import compiler
from zyxc import BackendError, Tape, ZyxcWarning, manual_seed, settings
from zyxc.backends.devices import backend_for
from zyxc.graph.interpreter import interpret
from zyxc.plan.exploration import Exploration
from zyxc.tensor.handle import view_of

_REASSIGNED_SHARE = 0.6  # of the state and the steady tensors, before each later replay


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
        options = {"disable": case.disable, "precision": case.precision}
        options["device"] = "auto" if len(devices) > 1 else devices[0]
        with mock.patch.dict(os.environ, environment), planning(case.plan, devices), Tape() as tape:
            self._settings = settings.current()
            self._graph = graph = Graph(case, tape, OPS)
            tape.extend(graph.state)
            self._frozen = tape.freeze(graph.outputs(), graph.inputs, **options)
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
        disable = frozenset(self._case.disable)
        return note or str(Exploration(self._program, disable).alternatives.report)

    def run(self):
        """The interpreter starts each replay from the device's state, so errors do not add up."""
        case, graph = self._case, self._graph
        rules = re.findall(r"([\w-]+) ×", self._saturation)
        patterns = [each.pattern for each in self._kernels if each.pattern]
        may_flush = any(each.device != "c" for each in self._kernels)
        judge = Judge(self._program, [*rules, *patterns], may_flush=may_flush)
        random = np.random.default_rng(case.values)
        manual_seed(case.values)

        def draw(tensor, kind):
            if limit := graph.limits.get(id(tensor)):
                return values.indices(random, kind, tensor.shape, tensor.dtype, limit)
            return values.array(random, kind, tensor.shape, tensor.dtype)

        for replay, kind in enumerate(values.KINDS):
            for tensor in (*graph.state, *graph.held):
                if not replay or random.random() < _REASSIGNED_SHARE:
                    tensor.assign(draw(tensor, kind))
            try:
                self._check_replay([draw(tensor, kind) for tensor in graph.inputs], judge)
            except Mismatch as error:
                raise Mismatch(f"replay {replay}, on {kind} values: {error}") from None
        return Verdict(None, self._program.digest, judge.tally + self._coverage(rules, patterns))

    def _coverage(self, rules, patterns):
        names = {f"placement {self._plan.device}"}
        names |= {f"rule {name}" for name in rules} | {f"pattern {name}" for name in patterns}
        if self._case.precision:
            names.add(f"precision {self._case.precision}")
        ops = len(self._program.instructions) - self._program.input_count
        return collections.Counter(names, ops=ops, kernels=len(self._kernels))

    def _check_replay(self, inputs, judge):
        trace = self._trace
        before = _arrays(trace.state)
        given = [array.copy() for array in (*inputs, *before, *_arrays(trace.held))]
        try:
            expected = interpret(self._program, given)
        except IndexError:
            expected = None
        try:
            found = self._replay(inputs)
        except IndexError:
            if expected is not None:
                raise
            _require_unchanged(_arrays(trace.state), before, "a failed replay changed state")
            return
        if expected is None:
            raise Mismatch("a check on indices did not fail")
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
