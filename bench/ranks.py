"""Data-parallel training on one-thread ranks of this machine, against one such rank.

python -m bench.ranks               gpt on two ranks, and estimates for 8 and 64 machines
python -m bench.ranks mlp cnn gpt   several workloads

Each rank takes a whole batch, so two ranks at 100% train on twice the data in the same time.
"""

import itertools
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from bench import estimates, machine
from bench.arguments import add_turns, parser_for
from bench.contenders import Entry, with_zyxc
from bench.report import markdown
from bench.workloads import SCALES, WORKLOADS, Problem
from zyxc import Tensor, distributed, settings
from zyxc.launcher import launch

_HEADINGS = [
    "workload",
    "gradients",
    "buckets",
    "one rank",
    "side by side",
    "together",
    "of linear",
]
_LEGEND = (
    "side by side: every rank runs the one-rank step at once, exchanging nothing.\n"
    "of linear: the ranks' throughput together, over that of one rank times their number."
)


def _parse():
    parser = parser_for("-m bench.ranks", __doc__)
    add = parser.add_argument
    trained = [name for name, workload in WORKLOADS.items() if workload.trains]
    add("workloads", nargs="*", default=["gpt"], metavar="WORKLOAD", help=", ".join(trained))
    add("--ranks", type=int, default=2, help="(default: 2)")
    add("--scale", choices=SCALES, default=SCALES[0])
    add("--tune", type=settings.seconds, metavar="SECONDS", help="the budget for each plan")
    add_turns(parser, seconds=1.0)
    add("--cache", type=Path, metavar="DIR", help="keep plans here (default: start empty)")
    options = parser.parse_args()
    if unknown := [name for name in options.workloads if name not in trained]:
        parser.error(f"{unknown[0]!r} is no workload that trains; choose from {', '.join(trained)}")
    if options.ranks < 2:
        parser.error("--ranks must be at least 2")
    return options


def _launch(options):
    mpiexec = shutil.which("mpiexec", path=Path(sys.executable).parent) or shutil.which("mpiexec")
    if mpiexec is None:
        sys.exit('there is no mpiexec; run `pip install ".[mpi]"`')
    job = [mpiexec, "-n", str(options.ranks), "-bind-to", "core"]
    command = [*job, sys.executable, "-m", "bench.ranks"]
    with tempfile.TemporaryDirectory() as empty:
        variables = {"ZYXC_THREADS": "1", "ZYXC_CACHE": str(options.cache or empty)}
        return subprocess.call([*command, *sys.argv[1:]], env=os.environ | variables)


def _seconds_a_step(step, batches, count):
    """The mean over `count` steps on the slowest rank. A rank with no `step` sleeps meanwhile."""
    distributed.all_reduce([])
    started = time.perf_counter()
    for batch in itertools.islice(itertools.cycle(batches), count if step else 0):
        step(batch)
    seconds = (time.perf_counter() - started) / count
    return distributed.all_reduce([Tensor(seconds)], "max")[0].item()


def _measure(name, options):
    """The plan with collectives, and the seconds of a step alone, side by side and together."""
    problem, rank = Problem(name, options.scale), distributed.rank()
    (weights, _), batches = problem.sketch(), problem.batches()
    entry = Entry("zyxc", name, options.scale, 1, options.tune)
    if rank:  # Rank 0 plans undisturbed, and the others then find its plan in the cache.
        distributed.all_reduce([])
    plain = with_zyxc.freeze(entry, problem, weights, batches[0])
    if not rank:
        distributed.all_reduce([])
    shared = with_zyxc.freeze(entry, problem, weights, batches[0], distributed.all_reduce)
    alone, _ = with_zyxc.replaying(plain, problem, [])
    together, batches = with_zyxc.replaying(shared, problem, batches[rank:] + batches[:rank])
    ways = [None if rank else alone, alone, together]
    warm = [_seconds_a_step(step, batches, 3) for step in ways]
    count = max(3, round(options.turn / warm[0]))
    rounds = [[_seconds_a_step(way, batches, count) for way in ways] for _ in range(options.rounds)]
    loss = Tensor(together(batches[-rank]))  # Every rank now has the same batch.
    if distributed.all_reduce([loss], "max")[0].item() != loss.item():
        raise AssertionError(f"the ranks' copies of {name} have drifted apart")
    return shared._plan, *map(statistics.median, zip(*rounds, strict=True))


def main():
    options = _parse()
    if launch().ranks == 1:
        sys.exit(_launch(options))
    rows, steps = [], {}
    for name in options.workloads:
        plan, alone, side_by_side, together = _measure(name, options)
        steps[name] = step = estimates.Step.of(plan, alone)
        times = [f"{seconds * 1e3:.4g} ms" for seconds in (alone, side_by_side, together)]
        size = f"{sum(step.bucket_bytes) / 1e6:.2f} MB"
        rows.append([name, size, str(len(step.bucket_bytes)), *times, f"{alone / together:.0%}"])
    if distributed.rank() == 0:
        threads = settings.current().threads
        print(f"{machine.describe()}; {distributed.size()} ranks, {threads} thread each\n")
        print(markdown([_HEADINGS, *rows], names=1), _LEGEND, estimates.report(steps), sep="\n\n")


if __name__ == "__main__":
    main()
