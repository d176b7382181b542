"""Drawing batches of cases until enough programs have run, and shrinking those that fail."""

import collections
import contextlib
import functools
import random
import time

import hypothesis
from hypothesis import HealthCheck, Phase, Verbosity
from hypothesis.database import InMemoryExampleDatabase

from tests.fuzz import strategies

_BATCH = 100
_BYTES_PER_CASE = 8192


class _Failed(Exception):
    pass


class Campaign:
    def __init__(self, worker, seed, ops, math, favored=(), sizes="mixed"):
        self._worker, self._chance = worker, random.Random(seed)
        self._cases = functools.partial(
            strategies.cases, self._chance, worker.devices, ops, math, favored, sizes
        )
        self._must_vary = sizes == "varying"
        self.programs = set()  # the digests of those that ran clean
        self.tally = collections.Counter()

    def advance(self, most, shrinking_seconds):
        """Run a batch of at most `most` cases. Yields each that fails, and its verdict."""
        strategy, drawn = self._cases(), []
        # Left to itself, Hypothesis would spend most examples on variations of a few.
        draw = _test(strategy, drawn.append).hypothesis.fuzz_one_input
        sources = {}
        while len(sources) < min(most, _BATCH):
            if draw(source := self._chance.randbytes(_BYTES_PER_CASE)):
                sources[drawn[-1]] = source
        verdicts = dict(zip(sources, self._worker.verdicts(list(sources)), strict=False))
        for verdict in verdicts.values():
            counts = verdict.is_of_interest and (verdict.tally["size any"] or not self._must_vary)
            if counts and verdict.program not in self.programs:
                self.programs.add(verdict.program)
                self.tally += verdict.tally
        for case in [case for case, verdict in verdicts.items() if verdict.fault]:
            if shrinking_seconds:
                case = self._shrunk(strategy, sources[case], verdicts, shrinking_seconds)
            yield case, verdicts[case]

    def _shrunk(self, strategy, source, verdicts, seconds):
        failures, deadline = [], time.monotonic() + seconds

        def judge(case):
            if case not in verdicts and time.monotonic() < deadline:
                (verdicts[case],) = self._worker.verdicts([case])
            if case in verdicts and verdicts[case].fault:
                failures.append(case)
                raise _Failed

        test = _test(strategy, judge)
        with contextlib.suppress(_Failed):
            test.hypothesis.fuzz_one_input(source)  # This puts it in the test's database.
        with contextlib.suppress(_Failed):
            test()
        return failures[-1]


def _test(strategy, function):
    @hypothesis.settings(
        phases=[Phase.reuse, Phase.shrink],
        database=InMemoryExampleDatabase(),
        derandomize=False,
        deadline=None,
        suppress_health_check=list(HealthCheck),
        verbosity=Verbosity.quiet,
    )
    @hypothesis.given(strategy)
    def test(case):
        function(case)

    return test
