"""The time to the first step, and how planning grows with a program.

python -m bench.planning                        every case
python -m bench.planning gpt --sizes 4 8 16     one, at other sizes

Each figure is from a new process with an empty cache and tune=0. Imports are not counted.
"""

import concurrent.futures
import functools
import importlib
import multiprocessing
import os
import sys
import tempfile
import time

import numpy as np

from bench import machine
from bench.arguments import count, parser_for
from bench.contenders import Entry, framework_of, with_zyxc
from bench.report import markdown
from bench.worker import peak_bytes
from bench.workloads import SCALES, Problem
from zyxc import Tape, Tensor, optim, settings

_HEADINGS = ["case", "size", "first step s", "JAX s", "planning s", "compiler s", "kernels", "MiB"]
_LEGEND = (
    "first step, JAX: by the clock. planning: CPU time to trace and freeze, less the C compiler's. "
    "MiB: peak resident memory."
)


def parameters(size):
    """One step of Adam over many small parameters."""
    x = Tensor(np.ones(8, np.float32))
    weights = [Tensor(np.full(8, n / size, np.float32)) for n in range(size)]
    with Tape(weights) as tape:
        loss = sum(((weight * x) ** 2).sum() for weight in weights)
        optim.Adam().update(weights, tape.gradient(loss, weights))
        return tape.freeze([loss], inputs=[x], tune=0), [x]


def _steps(y, size):
    for step in range(size):
        y = 0.5 * y.sin() + step / size * y
    return y


def chain(size):
    """Elementwise steps that each read the one before twice. No two have the same constants."""
    x = Tensor(np.ones(1024, np.float32))
    with Tape(x) as tape:
        return tape.freeze([_steps(x, size)], tune=0), [x]


def chain_gradient(size):
    x = Tensor(np.ones(1024, np.float32))
    with Tape(x) as tape:
        return tape.freeze(tape.gradient(_steps(x, size).sum(), [x]), tune=0), [x]


PROGRAMS = {case.__name__: case for case in (parameters, chain, chain_gradient)}
AXES = {"gpt": "depth", "ode": "steps", "lstm": "steps"}  # the size that varies in a workload
SIZES = {"gpt": (4, 40), "ode": (500,), "lstm": (32, 1000)} | dict.fromkeys(PROGRAMS, (100, 1000))


def _workload(contender, name, size, scale):
    """The arguments of a contender's `prepare`, with one batch."""
    problem = Problem(name, scale)
    setattr(problem.size, AXES[name], size)
    entry = Entry(contender, name, scale, settings.current().threads, tune=0)
    return entry, problem, problem.sketch()[0], problem.batches()[:1]


def _frozen_workload(entry, problem, weights, batches):
    return with_zyxc.freeze(entry, problem, weights, batches[0]), batches[0]


def measure_zyxc(name, size, scale):
    for module in ("cffi", "highspy"):  # The first freeze would import them.
        importlib.import_module(module)
    if name in PROGRAMS:
        freeze = functools.partial(PROGRAMS[name], size)
    else:
        freeze = functools.partial(_frozen_workload, *_workload("zyxc", name, size, scale))
    with tempfile.TemporaryDirectory() as os.environ["ZYXC_CACHE"]:
        began, cpu_began = time.perf_counter(), time.process_time()
        frozen, batch = freeze()
        planning = time.process_time() - cpu_began
        frozen.replay(batch)[0].numpy()
        first_step = time.perf_counter() - began
    compiler = os.times().children_user + os.times().children_system
    return first_step, planning, compiler, len(frozen.plan.kernels), peak_bytes() >> 20


def measure_jax(name, size, scale):
    os.environ.pop("JAX_COMPILATION_CACHE_DIR", None)
    os.environ.update(JAX_PLATFORMS="cpu", PJRT_NPROC=str(settings.current().threads))
    framework, arguments = framework_of("jax"), _workload("jax", name, size, scale)
    began = time.perf_counter()
    step, (batch,) = framework.prepare(*arguments)
    step(batch)
    return time.perf_counter() - began


def _in_new_process(measure, *arguments):
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure, *arguments).result()


def _row(name, size, scale):
    ours, *times, kernels, peak = _in_new_process(measure_zyxc, name, size, scale)
    theirs = f"{_in_new_process(measure_jax, name, size, scale):.2f}" if name in AXES else ""
    times = [f"{seconds:.2f}" for seconds in times]
    row = [name, str(size), f"{ours:.2f}", theirs, *times, str(kernels), str(peak)]
    print(*row, file=sys.stderr)  # A long run shows what it has so far.
    return row


def main():
    parser = parser_for("-m bench.planning", __doc__)
    add = parser.add_argument
    add("cases", nargs="*", metavar="CASE", help=", ".join(SIZES))
    add("--sizes", nargs="+", type=count, help="in layers, steps or parameters")
    add("--scale", choices=SCALES, default=SCALES[0], help="of a workload's other sizes")
    options = parser.parse_args()
    if unknown := [name for name in options.cases if name not in SIZES]:
        parser.error(f"there is no case {unknown[0]!r}; choose from {', '.join(SIZES)}")
    rows = [
        _row(name, size, options.scale)
        for name in options.cases or SIZES
        for size in options.sizes or SIZES[name]
    ]
    print(machine.describe(), markdown([_HEADINGS, *rows], names=1), _LEGEND, sep="\n\n")


if __name__ == "__main__":
    main()
