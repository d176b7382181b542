"""Training under load. It needs Linux, and exits with 1 if a figure misses its bound.

python -m bench.load memory     the growth of resident memory in long loops, after warming up
python -m bench.load sharing    the mean time of a step on two cores that others use too
"""

import functools
import multiprocessing
import os
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from bench.arguments import parser_for
from bench.contenders import Entry, framework_of
from bench.worker import endless
from bench.workloads import WORKLOADS, Problem
from zyxc import settings

MOST_GROWTH, MOST_SLOWDOWN, MOST_IDLE_SHARE = 0.01, 3.0, 0.01
LOOPS = {"replays": ("zyxc", 1_000_000), "steps with a new tape each": ("zyxc:realize", 10_000)}
_WARM_UP_SHARE = 0.1
_CROWD = 8  # threads on the two cores
_ROUNDS = 3

_step = None  # of this worker


def _worker(contender, workload, scale, threads):
    """A fresh process in which `_step` trains."""
    worker = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    worker.submit(_prepare, Entry(contender, workload, scale, threads, tune=0)).result()
    return worker


def _prepare(entry):
    global _step
    os.environ.update(ZYXC_THREADS=str(entry.threads), ZYXC_TUNE="0", ZYXC_BACKEND="c")
    problem = Problem(entry.workload, entry.scale)
    framework = framework_of(entry.contender)
    step, batches = framework.prepare(entry, problem, problem.sketch()[0], problem.batches())
    _step = functools.partial(next, map(step, endless(problem, batches)))
    _step()


def _resident_bytes_after(count):
    for _ in range(count):
        _step()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def _mean_step(seconds):
    """A median would hide the rare long waits that spinning causes."""
    began, count = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - began) < seconds:
        _step()
        count += 1
    return elapsed / count


def _spin(seconds):
    deadline = time.perf_counter() + seconds
    while time.perf_counter() < deadline:
        pass


def _idle_share(seconds=1.0):
    _step()
    began = time.process_time()
    time.sleep(seconds)
    return (time.process_time() - began) / seconds


def memory():
    """Yields lines, each with whether its figure is within bounds."""
    for name, (contender, count) in LOOPS.items():
        with _worker(contender, "mlp", "tiny", 2) as worker:
            before = worker.submit(_resident_bytes_after, int(_WARM_UP_SHARE * count)).result()
            after = worker.submit(_resident_bytes_after, count).result()
        growth = after / before - 1
        sizes = f"{before / 2**20:.2f} MiB, then {after / 2**20:.2f}"
        yield f"{count:,} {name}: {sizes} ({growth:+.2%})", growth < MOST_GROWTH


def sharing(workload, seconds):
    """Yields lines as `memory` does. The situations take turns, so that drift favours none."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    start = functools.partial(_worker, "zyxc", workload, "standard")
    with start(2) as first, start(2) as second, start(_CROWD) as crowded:
        situations = {
            "alone": [(first, _mean_step)],
            "the slower of two processes": [(first, _mean_step), (second, _mean_step)],
            "beside a busy loop": [(first, _mean_step), (second, _spin)],
            f"on {_CROWD} threads": [(crowded, _mean_step)],
        }
        times = {name: [] for name in situations}
        for _ in range(_ROUNDS):
            for name, jobs in situations.items():
                running = [worker.submit(job, seconds) for worker, job in jobs]
                times[name].append(max(each.result() or 0 for each in running))
        idle = first.submit(_idle_share).result()
    alone = statistics.mean(times["alone"])
    for name, rounds in times.items():
        mean = statistics.mean(rounds)
        line = f"{workload} {name}: {mean * 1e3:.3g} ms a step, {mean / alone:.2f}x"
        yield line, mean <= MOST_SLOWDOWN * alone
    yield f"{workload} at rest: {idle:.2%} of a core", idle < MOST_IDLE_SHARE


def main():
    parser = parser_for("-m bench.load", __doc__)
    training = [name for name, workload in WORKLOADS.items() if workload.trains]
    add = parser.add_argument
    add("part", nargs="?", choices=("memory", "sharing"), help="(default: both)")
    add("--workloads", nargs="+", choices=training, default=["mlp", "lstm", "gpt"], help="to share")
    add("--turn", type=settings.seconds, default=1.0, metavar="SECONDS", help="(default: 1)")
    options = parser.parse_args()
    if sys.platform != "linux" or not options.turn:
        parser.error("this needs Linux, and a turn of more than 0 seconds")
    parts = [] if options.part == "sharing" else [memory()]
    if options.part != "memory":
        parts += [sharing(workload, options.turn) for workload in options.workloads]
    misses = 0
    for line, is_within_bounds in (each for part in parts for each in part):
        print(line if is_within_bounds else f"{line}  MISSED", flush=True)
        misses += not is_within_bounds
    sys.exit(bool(misses))


if __name__ == "__main__":
    main()
