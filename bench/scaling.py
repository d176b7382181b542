"""How planning time grows with a model's depth: python -m bench.scaling"""

import os
import tempfile
import time

from bench.contenders import Entry, with_zyxc
from bench.workloads import Problem

DEPTHS = (4, 40)


def planning_seconds(depth, cache):
    """To trace and freeze `gpt` with no search, from an empty plan cache."""
    problem = Problem("gpt", "standard")
    problem.size.depth = depth
    (weights, _), batches = problem.sketch(), problem.batches()
    os.environ["ZYXC_CACHE"] = cache
    started = time.perf_counter()
    with_zyxc.freeze(Entry("zyxc", "gpt", "standard", 0, tune=0), problem, weights, batches[0])
    return time.perf_counter() - started


def main():
    with tempfile.TemporaryDirectory() as cache:
        # Imports and compiling are the same at any depth, and would flatter the ratio.
        planning_seconds(2, cache)
        shallow, deep = (planning_seconds(depth, cache) for depth in DEPTHS)
    print(f"{DEPTHS[0]} layers: {shallow:.2f} s; {DEPTHS[1]}: {deep:.2f} s; {deep / shallow:.1f}x")


if __name__ == "__main__":
    main()
