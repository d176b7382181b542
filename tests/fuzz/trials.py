"""Checking cases in this process: plan each, compile them all at once, and replay each."""

import collections
import contextlib
import os
import re
import shlex
import traceback
from typing import NamedTuple
from unittest import mock

import numpy as np

from tests.fuzz import idioms, values  # noqa: F401 (it adds ops)
from tests.fuzz.graphs import Graph
from tests.fuzz.judge import Judge, Mismatch
from tests.fuzz.planning import planning
from tests.fuzz.sanitizers import compiler
from zyxc import BackendError, Tape, settings
from zyxc.backends.devices import backend_for
from zyxc.graph.interpreter import interpret
from zyxc.tensor.handle import view_of


class Verdict(NamedTuple):
    fault: str | None = None
    program: str = ""  # its digest
    tally: collections.Counter | None = None  # of what ran clean

    @property
    def is_of_interest(self):
        """Whether the case ran clean, and had something to compute."""
        return not self.fault and self.tally["ops"] and self.tally["kernels"]


class Trial:
    def __init__(self, case, device):
        self._case, self._device = case, device
        command = f"{shlex.join(compiler())} {case.flags}"
        environment = {"ZYXC_THREADS": str(case.threads), "CC": command}
        with mock.patch.dict(os.environ, environment), planning(case.plan), Tape() as tape:
            self.backend = backend_for(device, settings.current())
            self._graph = graph = Graph(case, tape)
            tape.extend(graph.state)
            options = {"disable": case.disable, "precision": case.precision}
            self._frozen = tape.freeze(graph.outputs(), graph.inputs, device=device, **options)
        self.plan, self._program = self._frozen._plan, self._frozen._trace.program()

    def run(self):
        """The interpreter starts each replay from the device's state, so errors do not add up."""
        plan, graph = self.plan, self._graph
        rules = re.findall(r"([\w-]+) ×", plan.notes[0])
        patterns = [each.pattern for each in (*plan.setup, *plan.kernels) if each.pattern]
        judge = Judge(self._program, [*rules, *patterns], may_flush=self._device != "c")
        random = np.random.default_rng(self._case.values)

        def draw(tensor, kind):
            if limit := graph.limits.get(id(tensor)):
                return values.indices(random, kind, tensor.shape, tensor.dtype, limit)
            return values.array(random, kind, tensor.shape, tensor.dtype)

        for replay, kind in enumerate(values.KINDS):
            for tensor in (*graph.state, *graph.held):
                if not replay or random.random() < 0.6:
                    tensor.assign(draw(tensor, kind))
            try:
                self._replay([draw(tensor, kind) for tensor in graph.inputs], judge)
            except Mismatch as error:
                raise Mismatch(f"replay {replay}, on {kind} values: {error}") from None
        kernels = (*plan.setup, *plan.kernels)
        counts = {"ops": len(self._program.instructions) - self._program.input_count}
        counts |= {"kernels": len(kernels), **{f"rule {name}": 1 for name in rules}}
        counts |= {f"pattern {each.pattern}": 1 for each in kernels if each.pattern}
        return Verdict(None, self._program.digest, judge.tally + collections.Counter(counts))

    def _replay(self, inputs, judge):
        trace = self._frozen._trace
        before = _arrays(trace.state)
        given = [array.copy() for array in (*inputs, *before, *_arrays(trace.held))]
        try:
            expected = interpret(self._program, given)
        except IndexError:
            expected = None
        try:
            found = [output.numpy() for output in self._frozen.replay(inputs)]
        except IndexError:
            if expected is not None:
                raise
            _require_unchanged(_arrays(trace.state), before, "a failed replay changed state")
            return
        if expected is None:
            raise Mismatch("a check on indices did not fail")
        _require_unchanged(inputs, given[: len(inputs)], "an input changed")
        judge.compare(given, [*found, *_arrays(self._updated())], expected)

    def _updated(self):
        trace = self._frozen._trace
        return [trace.state[slot - trace.input_count] for slot, _ in self._program.updates]

    def __str__(self):
        kernels = (*self.plan.setup, *self.plan.kernels)
        lines = [f"kernel {each.name}: {dict(each.schedule)}" for each in kernels]
        return "\n".join([str(self._program), self.plan.notes[0], *lines])


def _arrays(cells):
    return [view_of(cell._node).numpy().copy() for cell in cells]


def _require_unchanged(arrays, before, message):
    if any(now.tobytes() != then.tobytes() for now, then in zip(arrays, before, strict=True)):
        raise Mismatch(message)


def compile_together(backend, codes):
    """If that fails, each plan compiles its own when it loads, which shows whose fault it is."""
    if backend.name == "c":
        backend._binaries._jobs = 1  # A case's threads may be more than the machine's cores.
    with contextlib.suppress(BackendError):
        backend.compile(codes)


def check(cases, device):
    """A verdict for each case."""
    trials, verdicts, codes = {}, {}, collections.defaultdict(list)
    for case in cases:
        try:
            trials[case] = trial = Trial(case, device)
            codes[trial.backend] += trial.plan.executable.codes
        except Exception:
            verdicts[case] = Verdict(traceback.format_exc())
    for backend, together in codes.items():
        compile_together(backend, together)
    for case, trial in trials.items():
        try:
            verdicts[case] = trial.run()
        except Mismatch as error:
            verdicts[case] = Verdict(f"{trial}\n{error}")
        except Exception:
            verdicts[case] = Verdict(f"{trial}\n{traceback.format_exc()}")
    return [verdicts[case] for case in cases]
