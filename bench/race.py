"""One workload's race: a process each, timed in turn while the others are stopped."""

import contextlib
import json
import os
import select
import signal
import statistics
import subprocess
import sys
import tempfile
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import numpy as np
import psutil

from bench.contenders import FROM_ONNX, LOW_PRECISION, skip_reason, takes_part
from bench.workloads import TOLERANCE, Problem

_SAMPLE_SECONDS = 0.05
_LOW_PRECISION_TOLERANCE = 0.05  # Autocast also rounds what zyxc keeps in F32.


class WorkerError(Exception):
    """A contender's process ended early."""


@dataclass
class Timing:
    cold_seconds: float  # import, load the weights, compile or tune, and take the first step
    seconds: float = 0  # a step: the median of the rounds' medians
    peak_bytes: int = 0
    rounds: list[float] = field(default_factory=list)
    plan_bytes: int = 0  # zyxc's `plan.peak_bytes`, if the worker reports it


@dataclass
class Outcome:
    workload: str
    scale: str
    flops: int
    timings: dict[str, Timing] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    tolerance: float = TOLERANCE


class Worker:
    """A contender's process. It is stopped between requests, because thread pools spin."""

    def __init__(self, entry, module):
        self._log = Path(entry.folder) / f"{entry.contender}.log"
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-m", module, json.dumps(asdict(entry))],
                cwd=Path(__file__).parent.parent,
                env=_environment(entry),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                process_group=0,
            )

    def first_reply(self):
        """With the most memory that it took to get there, its tuning worker counted."""
        peak, process = 0, psutil.Process(self._process.pid)
        while not select.select([self._process.stdout], [], [], _SAMPLE_SECONDS)[0]:
            peak = max(peak, _resident_bytes(process))
        return self.reply() | {"peak_bytes": peak}

    def reply(self):
        line = self._process.stdout.readline()
        if not line:
            self._process.wait()  # it is still writing its traceback
            log = self._log.read_text(errors="replace")
            raise WorkerError(log.strip().rpartition("\n")[2] or "its process died")
        self._signal(signal.SIGSTOP)
        return json.loads(line)

    def time(self, seconds):
        self._signal(signal.SIGCONT)
        with contextlib.suppress(BrokenPipeError):
            os.write(self._process.stdin.fileno(), f"{seconds}\n".encode())
        return self.reply()

    def close(self):
        self._signal(signal.SIGKILL)
        self._process.communicate()
        # A warning may say that a contender fell back to a slower route.
        print(self._log.read_text(errors="replace"), end="", file=sys.stderr)

    def _signal(self, number):
        if self._process.returncode is not None:
            return
        # macOS refuses to signal a group whose processes have all ended.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, number)


def race(entry, peers, rounds, round_seconds):
    """Race `entry`, which is zyxc's, against those of `peers` that can run its workload."""
    problem = Problem(entry.workload, entry.scale)
    contenders = [name for name in (entry.contender, *peers) if takes_part(name, problem)]
    skipped = {name: why for name in contenders if (why := skip_reason(name, problem))}
    contenders = [name for name in contenders if name not in skipped]
    with tempfile.TemporaryDirectory(prefix="zyxc-bench-") as folder:
        flops = _write_model(problem, contenders, Path(folder))
        tolerance = max(problem.tolerance, _LOW_PRECISION_TOLERANCE if entry.precision else 0)
        outcome = Outcome(problem.name, problem.scale, flops, skipped=skipped, tolerance=tolerance)
        compete(outcome, replace(entry, folder=folder), contenders, rounds, round_seconds)
    return outcome


def compete(outcome, entry, contenders, rounds, round_seconds, module="bench.worker"):
    """Fill in `outcome`, from one process of `module` for each contender."""
    with contextlib.ExitStack() as stack:
        workers, timings = {}, {}
        for name in contenders:
            print(f"{outcome.workload}: starting {name}", file=sys.stderr)
            workers[name] = Worker(replace(entry, contender=name), module)
            stack.callback(workers[name].close)
            try:
                timings[name] = Timing(**workers[name].first_reply())
            except WorkerError as error:
                outcome.failures[name] = str(error)
        results = {name: np.load(Path(entry.folder, f"{name}.npy")) for name in timings}
        if wrong := disagreements(results, outcome.tolerance):
            outcome.failures |= wrong
            return
        for _ in range(rounds):
            # Always in one order. Going back and forth would put the turns of the first and the
            # last side by side, where one slow spell of the machine spoils two.
            for name in list(timings):
                try:
                    _record(timings[name], **workers[name].time(round_seconds))
                except WorkerError as error:
                    outcome.failures[name] = str(error)
                    del timings[name]
        outcome.timings = timings


def disagreements(results, tolerance=TOLERANCE):
    """Who differs, and how, from the first peer, or failing that from zyxc in full precision."""
    exact = [name for name in results if name not in LOW_PRECISION]
    if not exact:
        return dict.fromkeys(results, "there are no results in full precision to check it by")
    judge = exact[:2][-1]
    expected, wrong = results[judge], {}
    for name, got in results.items():
        if got.shape != expected.shape:
            wrong[name] = f"its results have shape {got.shape}, {judge}'s {expected.shape}"
            continue
        if name in LOW_PRECISION:
            error = np.linalg.norm(got - expected) / np.linalg.norm(expected)
            print(f"{name} is within {error:.2%} of {judge}", file=sys.stderr)
        else:
            error = np.abs(got - expected).max() / np.abs(expected).max()
        if not error <= max(tolerance, LOW_PRECISION.get(name, 0)):
            wrong[name] = f"its first three results differ from {judge}'s by {error:.1e}"
    return wrong


def _record(timing, seconds, peak_bytes):
    timing.rounds.append(seconds)
    timing.seconds = statistics.median(timing.rounds)
    timing.peak_bytes = max(timing.peak_bytes, peak_bytes)


def _resident_bytes(process):
    """Of a process and its Python workers. A child that has yet to `exec` has none of its own."""
    total = 0
    with contextlib.suppress(psutil.Error):
        for each in (process, *process.children()):
            if each is process or (
                each.exe() == process.exe() and each.cmdline() != process.cmdline()
            ):
                total += each.memory_info().rss
    return total


def _write_model(problem, contenders, folder):
    weights, flops = problem.sketch()
    np.savez(folder / "weights.npz", **weights)
    if any(name in FROM_ONNX for name in contenders):
        from bench.export import write_onnx

        write_onnx(problem, weights, folder / "model.onnx")
    # Otherwise the system would write them out while the first contender is tuning.
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.fsync(file)
    return flops


def _environment(entry):
    """Empty caches for all but a warm start, one device, and OpenBLAS not pinned to a core."""
    owner = "zyxc:default" if entry.contender == "zyxc:warm" else entry.contender
    cache = Path(entry.folder) / f"{owner.replace(':', '-')}.cache"
    cache.mkdir(exist_ok=True)
    unset = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE", "ZYXC_TUNE", "JAX_COMPILATION_CACHE_DIR")
    return {name: value for name, value in os.environ.items() if name not in unset} | {
        "ZYXC_BACKEND": entry.device,
        "ZYXC_CACHE": str(cache),
        "ZYXC_THREADS": str(entry.threads),
        "TORCHINDUCTOR_CACHE_DIR": str(cache),
        "TRITON_CACHE_DIR": str(cache),
        "POCL_CACHE_DIR": str(cache),
        "CUDA_CACHE_PATH": str(cache),  # NVIDIA's OpenCL keeps its binaries there too
        "MESA_SHADER_CACHE_DIR": str(cache),
        "__GL_SHADER_DISK_CACHE_PATH": str(cache),  # for NVIDIA's Vulkan
        "TMPDIR": str(cache),  # inductor keeps precompiled headers there
        "JAX_PLATFORMS": "cpu",
        "PJRT_NPROC": str(entry.threads),  # JAX would take every core
        "CACHEDB": str(cache / "tinygrad.db"),
        "DEV": "CPU",
    }
