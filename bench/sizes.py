"""Race one plan with sizes that vary against a plan for each exact size.

The standard sizes of a workload are the upper bounds. The two plans take turns in one process.
"""

import statistics
import time

import numpy as np

from bench.arguments import count, parser_for
from bench.contenders.with_zyxc import ZyxcLayers
from bench.workloads import LEARNING_RATE, Problem
from zyxc import Dim, Tape, Tensor, optim, settings

# The sizes at which each workload is timed. Those that are named vary, in the input's first axes.
SIZES = {
    "gpt": [{"batch": b, "tokens": t} for b, t in [(8, 128), (5, 77), (8, 32), (2, 128), (2, 32)]],
    "cnn": [{"batch": batch} for batch in (64, 37, 16)],
    "bert": [{"batch": 1, "tokens": tokens} for tokens in (128, 77, 32)],
}


class _Layers(ZyxcLayers):
    def table(self, name, rows, width):
        return self.weights[name][:rows]


def _batch(name, sizes):
    problem = Problem(name, "standard")
    vars(problem.size).update(sizes)
    x, *labels = problem.batches()[0]
    return [x, *(each.reshape(tuple(sizes.values())) for each in labels)]


def freeze(name, sizes, is_varying, tune):
    problem = Problem(name, "standard")
    layers = _Layers(problem.sketch()[0])
    bounds = enumerate((axis, getattr(problem.size, axis)) for axis in sizes)
    dims = {at: Dim(axis, max=most) for at, (axis, most) in bounds if is_varying and most > 1}
    x, *labels = (Tensor(each).dynamic(dims) for each in _batch(name, sizes))
    vars(problem.size).update(zip(sizes, x.shape, strict=False))
    parameters = list(layers.weights.values())
    with Tape(parameters) as tape:
        output = problem.output(layers, x, *(each.flatten() for each in labels))
        if problem.trains:
            optimizer = optim.Adam(learning_rate=LEARNING_RATE)
            optimizer.update(parameters, tape.gradient(output, parameters))
        return tape.freeze([output], inputs=[x, *labels], tune=tune)


def _seconds(frozen, batch, clock):
    frozen.replay(batch)
    began = clock()
    for _ in range(3):
        frozen.replay(batch)
    return (clock() - began) / 3


def main():
    parser = parser_for("-m bench.sizes", __doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(SIZES))
    parser.add_argument("--tune", type=settings.seconds, metavar="SECONDS", help="for each plan")
    parser.add_argument("--rounds", type=count, default=15, help="turns for each (default: 15)")
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(SIZES):
        parser.error(f"there is no workload {min(unknown)!r}; choose from {', '.join(SIZES)}")
    clock = time.process_time if settings.current().threads == 1 else time.perf_counter
    for name in options.workloads or SIZES:
        varying = freeze(name, SIZES[name][0], True, options.tune)
        for sizes in SIZES[name]:
            batch = _batch(name, sizes)
            plans = varying, freeze(name, sizes, False, options.tune)
            if len(batch) == 1:
                np.testing.assert_allclose(*(x.replay(batch)[0].numpy() for x in plans), atol=1e-3)
            rounds = [[_seconds(x, batch, clock) for x in plans] for _ in range(options.rounds)]
            exact = statistics.median(each[1] for each in rounds)
            ratio = statistics.median(ours / theirs for ours, theirs in rounds)
            shown = " × ".join(map(str, sizes.values()))
            print(f"{name:5} {shown:9} exact {exact * 1e3:6.2f} ms, varying {ratio:.2f}× that")


if __name__ == "__main__":
    main()
