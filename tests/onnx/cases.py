"""ONNX's own node cases.

python -m tests.onnx.cases             all of them; fails if one is wrong or crashes
python -m tests.onnx.cases resize gru  those whose names hold one of these words
python -m tests.onnx.cases --table     also print the count by op, as docs/onnx.md has it
"""

import argparse
import collections
import functools
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

from zyxc import ZyxcWarning, settings
from zyxc.onnx import UnsupportedError, backend

PASSED, REFUSED, RANDOM, WRONG, CRASHED = "passed", "refused", "random", "wrong", "crashed"
# These cases expect the very numbers that NumPy's generator once gave.
_DRAWS = {"Bernoulli", "RandomUniformLike"}


@functools.cache
def all_cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return {case.name: case for case in load_model_tests(kind="node")}


def outcome_of(name):
    """One of the five outcomes, and the message that goes with it."""
    case = all_cases()[name]
    is_random = any(node.op_type in _DRAWS for node in case.model.graph.node)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error", ZyxcWarning)
            warnings.filterwarnings("ignore", "a shape or a branch")
            prepared = backend.prepare(case.model, tune=0)
            for inputs, expected in case.data_sets:
                outputs = prepared.run(list(map(_plain, inputs)))
                tolerances = None if is_random else (case.rtol, case.atol)
                _compare(list(outputs), list(map(_plain, expected)), tolerances)
    except UnsupportedError as error:
        return REFUSED, str(error)
    except Exception as error:
        is_wrong = isinstance(error, AssertionError) and error.args
        return WRONG if is_wrong else CRASHED, f"{type(error).__name__}: {error}"
    return RANDOM if is_random else PASSED, ""


def _plain(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def _compare(got, expected, tolerances):
    """By ONNX's own test of each tensor; without tolerances, of shapes and dtypes alone."""
    if isinstance(expected, list):
        np.testing.assert_equal(len(got), len(expected))
        for pair in zip(got, expected, strict=True):
            _compare(*pair, tolerances)
    elif tolerances:
        Runner.assert_similar_outputs([expected], [got], *tolerances)
    else:
        np.testing.assert_equal((got.shape, got.dtype), (expected.shape, expected.dtype))


def _op_of(name):
    """An expanded case counts for the function that it spells out."""
    cases = all_cases()
    return cases.get(name.partition("_expanded")[0], cases[name]).model.graph.node[-1].op_type


def _table(outcomes):
    totals = collections.Counter(map(_op_of, outcomes))
    passes = collections.Counter(_op_of(name) for name in outcomes if outcomes[name] == PASSED)
    groups = collections.defaultdict(list)
    for op, total in sorted(totals.items()):
        share = "All" if passes[op] == total else "Some" if passes[op] else "None"
        groups[share].append(f"{op} {passes[op]}/{total}" if share == "Some" else f"{op} {total}")
    return "\n".join(
        f"| {share} | {', '.join(groups[share])} |" for share in ("All", "Some", "None")
    )


def main():
    parser = argparse.ArgumentParser(
        prog="python -m tests.onnx.cases",
        description=__doc__,
        formatter_class=argparse.RawTextHelpFormatter,
    )
    parser.add_argument("words", nargs="*", metavar="WORD")
    parser.add_argument("--table", action="store_true")
    parser.add_argument("--jobs", type=int, default=settings.current().threads)
    options = parser.parse_args()
    names = [name for name in all_cases() if any(word in name for word in options.words or [""])]
    outcomes = {}
    with ProcessPoolExecutor(options.jobs) as pool:
        for name, (outcome, why) in zip(names, pool.map(outcome_of, names), strict=True):
            outcomes[name] = outcome
            if outcome in (WRONG, CRASHED) or (options.words and why):
                print(f"{name} {outcome}: {' '.join(why.split())[:300]}", flush=True)
    if options.table:
        print(_table(outcomes))
    counts = collections.Counter(outcomes.values())
    tally = ", ".join(
        f"{counts[each]} {each}" for each in (PASSED, REFUSED, RANDOM, WRONG, CRASHED)
    )
    print(f"{len(names)} cases of onnx {onnx.__version__}: {tally}")
    sys.exit(bool(counts[WRONG] or counts[CRASHED]))


if __name__ == "__main__":
    main()
