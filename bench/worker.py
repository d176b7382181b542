"""The process of one contender. It answers each line of input with a line of JSON."""

import itertools
import json
import os
import re
import resource
import statistics
import sys
import time
from pathlib import Path

import numpy as np

from bench.contenders import RELEASE, Entry, framework_of
from bench.workloads import Problem


def median_step(step, batches, seconds):
    """The median time of a step, over `seconds` but at least three steps."""
    # After a stop, threads must wake and spread over the cores, and caches refill.
    _step_times(step, batches, seconds / 4, least=1)
    return statistics.median(_step_times(step, batches, seconds, least=3))


def _step_times(step, batches, seconds, least):
    times, deadline = [], time.perf_counter() + seconds
    while len(times) < least or time.perf_counter() < deadline:
        batch = next(batches)
        started = time.perf_counter()
        step(batch)
        times.append(time.perf_counter() - started)
    return times


def endless(problem, batches):
    return itertools.cycle(batches) if problem.trains else itertools.repeat(batches[0])


def peak_bytes():
    # On Linux getrusage also counts what the parent held when it started this process.
    if sys.platform == "linux":
        return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _serve(entry, replies):
    problem, folder = Problem(entry.workload, entry.scale), Path(entry.folder)
    batches = problem.batches()
    started = time.perf_counter()
    framework = framework_of(entry.contender)
    with np.load(folder / "weights.npz") as weights:
        step, batches = framework.prepare(entry, problem, weights, batches)
    answer(entry, replies, step, batches, endless(problem, batches), started)


def _copied(result):
    """One array, from a step's result or its list of results."""
    return np.concatenate(result, axis=None) if isinstance(result, list) else np.array(result)


def answer(entry, replies, step, batches, stream, started, **facts):
    """Save the first results and report the cold time, then time `stream` on each request."""
    results = [_copied(step(batches[0]))]
    cold_seconds = time.perf_counter() - started
    # The same batch again shows the update; another one shows that inputs are not baked in.
    # A tape that is traced at every step runs on NumPy at first, and is compiled by the third.
    results += [_copied(step(batch)) for batch in batches[:2]]
    np.save(Path(entry.folder, f"{entry.contender}.npy"), results)
    print(json.dumps({"cold_seconds": cold_seconds, **facts}), file=replies, flush=True)
    for line in sys.stdin:
        reply = {"seconds": median_step(step, stream, float(line)), "peak_bytes": peak_bytes()}
        print(json.dumps(reply), file=replies, flush=True)


def main(serve):
    entry = Entry(**json.loads(sys.argv[1]))
    if entry.contender == RELEASE:
        assert "zyxc" not in sys.modules, "this checkout's zyxc is already imported"
        sys.path.insert(0, entry.release)
    with os.fdopen(os.dup(1), "w") as replies:
        os.dup2(2, 1)  # whatever a framework prints must not be taken for a reply
        serve(entry, replies)


if __name__ == "__main__":
    main(_serve)
