"""A GPU's tuned matmul against one thread for each element, by the device's own clock.

python -m bench.gpu_matmul --device opencl
"""

import dataclasses
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

from bench.arguments import count, parser_for
from zyxc import DType, settings
from zyxc.backends.devices import ON_HOST, backend_for, canonical_device
from zyxc.backends.executable import Executable
from zyxc.graph import build
from zyxc.graph.program import Program
from zyxc.kernel.gpu.map_reduce import GpuMapReduce
from zyxc.kernel.ir.loops import LoopKernel
from zyxc.kernel.lower.fused_op import FusedOp, lower
from zyxc.kernel.template import LoopModule
from zyxc.tune.tunable import Generated
from zyxc.tune.tuner import Tuner
from zyxc.tune.verify.checker import argument_types

ROUNDS = 5


def matmul(size):
    left, right = (build.placeholder(slot, (size, size), DType.F32) for slot in range(2))
    program = Program.capture([left, right], [build.contract(left, "mk", right, "kn", "mn")])
    return FusedOp(program, ((0, 1),) * 3)


def one_thread_each(fused_op, backend):
    """Neighbouring threads take neighbouring columns, so its loads coalesce."""
    lowered, module = lower(fused_op), LoopModule()
    template = GpuMapReduce(*lowered.computations, backend.target)
    template.build(template.default | {"team": 1, "split": 1, "across": 1, "vector": 1}, module)
    return backend.render(LoopKernel(lowered.arguments, tuple(module.functions)))


def tuned_schedule(kernel, backend, given, seconds):
    deadline = time.monotonic() + seconds
    with Tuner(backend, given) as tuner:
        tuner.measure([kernel], deadline)
        tuner.search([(kernel, 1)], deadline, stop_early=False)
        return tuner.best(kernel).schedule, tuner.trials


def raced(routines, fused_op, backend):
    """Median seconds by name, once each has given NumPy's values."""
    inputs, outputs = argument_types(fused_op)
    operands = np.random.default_rng(0).standard_normal((2, *inputs[0].shape), np.float32)
    expected, runners = operands[0] @ operands[1], {}
    for name, routine in routines.items():
        runner = runners[name] = backend.load(Executable.of_routine(routine, inputs, outputs))
        for slot, operand in enumerate(operands):
            runner.bind(slot, operand)
        np.testing.assert_allclose(np.asarray(runner.run()[0]), expected, atol=2e-3)
    rounds = [[runner.time([], 1) for runner in runners.values()] for _ in range(ROUNDS)]
    return dict(zip(runners, map(statistics.median, zip(*rounds, strict=True)), strict=True))


def main():
    parser = parser_for("-m bench.gpu_matmul", __doc__)
    parser.add_argument("--device", help="(default: the best real GPU)")
    parser.add_argument("--size", type=count, default=1024)
    parser.add_argument("--tune", type=settings.seconds, default=30.0, metavar="SECONDS")
    options = parser.parse_args()
    if (device := canonical_device(options.device)) in ON_HOST:
        parser.error("there is no real GPU here; name an emulated one, as in --device opencl")
    with tempfile.TemporaryDirectory() as empty:
        given = dataclasses.replace(settings.current(), cache=Path(empty))
        backend, fused_op = backend_for(device, given), matmul(options.size)
        kernel = Generated.of(fused_op, backend)
        schedule, trials = tuned_schedule(kernel, backend, given, options.tune)
        routines = {
            "one thread each": one_thread_each(fused_op, backend),
            "default": kernel.routine(kernel.default_schedules[0]),
            "tuned": kernel.routine(schedule),
        }
        times = raced(routines, fused_op, backend)
    print(f"{backend.description}\n{options.size}³, {trials} trials: {schedule}")
    for name, seconds in times.items():
        rate, gain = 2e-9 * options.size**3 / seconds, times["one thread each"] / seconds
        print(f"{name:>16} {seconds * 1e3:9.3f} ms {rate:8.1f} GFLOP/s {gain:6.2f}×")


if __name__ == "__main__":
    main()
