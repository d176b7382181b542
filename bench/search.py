"""How good a schedule each way of searching finds in the same number of trials.

python -m bench search            three kinds of kernel
python -m bench search matmul     one of them
"""

import contextlib
import dataclasses
import itertools
import random
import statistics
import tempfile
from pathlib import Path

import numpy as np

from bench import arguments, machine
from zyxc import DType, settings
from zyxc.backends.devices import backend_for
from zyxc.backends.executable import Executable
from zyxc.graph import build
from zyxc.graph.ops import Op
from zyxc.graph.program import Program
from zyxc.kernel.lower.fused_op import FusedOp
from zyxc.tune.measure.timing import Duration
from zyxc.tune.measure.trials import TrialRunner
from zyxc.tune.records.history import DeviceRecords, point
from zyxc.tune.search.study import Proposal, Study
from zyxc.tune.tunable import Generated
from zyxc.tune.verify.checker import argument_types

GOAL = 0.95
_DRAWS = 20_000
_RACE = Duration(0.3, 1.0)
_RACES = 3


def _matmul(batch):
    """The gradient of a linear layer's weights."""
    x, slope = _inputs((batch, 128), (batch, 512))
    return [x, slope], build.contract(x, "bi", slope, "bo", "oi")


def _convolution(side):
    images, filters = _inputs((4, 32, side + 2, side + 2), (64, 32, 3, 3))
    windows = build.window(build.window(images, 2, 3), 3, 3)
    return [images, filters], build.contract(windows, "nchwij", filters, "ocij", "nohw")


def _softmax(rows):
    (x,) = _inputs((rows, 40))
    exponentials = (x - build.spread(build.reduce(x, Op.MAX, [1]), [1], x.shape)).apply(Op.EXP)
    return [x], exponentials / build.spread(build.reduce(exponentials, Op.ADD, [1]), [1], x.shape)


def _inputs(*shapes):
    return [build.placeholder(slot, shape, DType.F32) for slot, shape in enumerate(shapes)]


# The graph, the size that is searched, and the size whose records seed it.
KINDS = {
    "matmul": (_matmul, 1024, 768),
    "convolution": (_convolution, 14, 12),
    "softmax": (_softmax, 4096, 3072),
}


def _kernel(graph, size, backend, repeat):
    inputs, output = graph(size)
    layouts = tuple(tuple(range(len(node.shape))) for node in [*inputs, output])
    kernel = Generated.of(FusedOp(Program.capture(inputs, [output]), layouts), backend)
    kernel.key += f" {repeat}"  # Every search draws its random numbers from the key.
    return kernel


def _studied(kernel, records):
    return iter(Study(kernel, records.history(kernel), records.seeds(kernel)).propose, None)


def _drawn(kernel, records):
    """Legal schedules at random, with no repeats."""
    chance, seen = random.Random(kernel.key), set(records.history(kernel).seconds)
    for _ in range(_DRAWS):
        schedule = kernel.canonicalize({name: chance.choice(v) for name, v in kernel.space.items()})
        if schedule is not None and point(schedule) not in seen:
            seen.add(point(schedule))
            yield Proposal(kernel, schedule, "random")


class Laboratory:
    """Searches that share binaries, and records only if they are given the same name."""

    def __init__(self, folder):
        self.settings = dataclasses.replace(settings.current(), cache=folder)
        self.backend = backend_for("c", self.settings)

    @contextlib.contextmanager
    def _trials(self, name):
        own = dataclasses.replace(self.settings, cache=self.settings.cache / name)
        with contextlib.closing(DeviceRecords(self.backend, own)) as records:
            yield TrialRunner(self.backend, self.settings, records), records

    def search(self, name, kernel, source, count):
        """The best schedule after each trial. Like the tuner, it starts from the default."""
        leaders = []
        with self._trials(name) as (trials, records):
            batch, proposals = [Proposal(kernel, kernel.default_schedules[0], "guess")], None
            while batch:
                built = [(each, code) for each in batch if (code := trials.build(each))]
                self.backend.compile(code for _, each in built for code in each.codes)
                for member in built:
                    trials.run([member])
                    leaders.append(records.history(kernel).best.schedule)
                proposals = proposals or source(kernel, records)
                size = min(self.settings.threads, count - len(leaders))
                batch = list(itertools.islice(proposals, size))
        return leaders

    def speeds(self, kernel, schedules):
        """Timed again in one race, so that no search is judged by its own luck. The best has 1."""
        distinct = {point(schedule): schedule for schedule in schedules}
        types = argument_types(kernel.fused_op)
        runners = [Executable.of_routine(kernel.routine(s), *types) for s in distinct.values()]
        with self._trials("race") as (trials, _):
            races = [trials.race(runners, _RACE) for _ in range(_RACES)]
        shares = [sum(map(np.median, samples)) for samples in zip(*races, strict=True)]
        return {at: min(shares) / own for at, own in zip(distinct, shares, strict=True)}


def compare(laboratory, kind, count, repeats):
    """For each way of searching and each repeat, the best schedule's speed after each trial."""
    graph, *sizes = KINDS[kind]
    leaders = {"random": [], "zyxc": [], "zyxc, seeded": []}
    for repeat in range(repeats):
        kernel, relative = (_kernel(graph, size, laboratory.backend, repeat) for size in sizes)
        laboratory.search(f"{kind} {repeat} zyxc, seeded", relative, _studied, count)
        for name, runs in leaders.items():
            source = _drawn if name == "random" else _studied
            runs.append(laboratory.search(f"{kind} {repeat} {name}", kernel, source, count))
    found = (schedule for runs in leaders.values() for run in runs for schedule in run)
    speeds = laboratory.speeds(kernel, found)
    return {
        name: [[speeds[point(schedule)] for schedule in run] for run in runs]
        for name, runs in leaders.items()
    }


def lines(kind, curves, marks):
    def needed(run):
        return next((str(at) for at, speed in enumerate(run, 1) if speed >= GOAL), f">{len(run)}")

    for name, runs in curves.items():
        medians = (statistics.median(run[:mark][-1] for run in runs) for mark in marks)
        speeds = " | ".join(f"{median:.0%}" for median in medians)
        yield f"| {kind} | {name} | {speeds} | {', '.join(map(needed, runs))} |"


def main(words):
    parser = arguments.parser_for("-m bench search", __doc__)
    add = parser.add_argument
    add("kinds", nargs="*", metavar="KIND", help=", ".join(KINDS))
    add("--trials", type=arguments.count, default=32, help="for each search (default: 32)")
    add("--repeats", type=arguments.count, default=3, help="of each search (default: 3)")
    options = parser.parse_args(words)
    if unknown := [kind for kind in options.kinds if kind not in KINDS]:
        parser.error(f"there is no kind {unknown[0]!r}; choose from {', '.join(KINDS)}")
    marks = sorted({1, *(max(1, options.trials // part) for part in (16, 4, 2, 1))})
    print(f"{machine.describe()}, {settings.current().threads} threads")
    print(
        "Median speed of the best schedule so far, as a share of the best that any search found\n"
    )
    print(f"| Kernel | Search | Trial {' | '.join(map(str, marks))} | Trials to {GOAL:.0%} |")
    print("|---|---|" + "--:|" * (len(marks) + 1))
    with tempfile.TemporaryDirectory(prefix="zyxc-bench-") as folder:
        laboratory = Laboratory(Path(folder))
        for kind in options.kinds or KINDS:
            curves = compare(laboratory, kind, options.trials, options.repeats)
            print("\n".join(lines(kind, curves, marks)), flush=True)
