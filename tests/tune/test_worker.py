"""The life of the worker process."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.tune.kernels import DOUBLE, NEVER, Written
from zyxc import ZyxcWarning, settings
from zyxc.tune.measure.worker import WORKER
from zyxc.tune.tuner import Tuner

ROOT = Path(__file__).parents[2]

# No main guard, a module in the working directory that would break the worker, and no goodbye.
SCRIPT = f"""
import os, sys
sys.path.insert(0, {str(ROOT)!r})
from tests.tune.kernels import DOUBLE, NEVER, Written
from zyxc import settings
from zyxc.backends.devices import backend_for
from zyxc.tune.tuner import Tuner
from zyxc.tune.measure.worker import WORKER

def measure(name):
    kernel = Written(DOUBLE + "//" + name)
    with Tuner(backend_for("c", settings.current()), settings.current()) as tuner:
        tuner.measure([kernel], NEVER)
        assert tuner.trials == 1 and tuner.best(kernel)
    return WORKER.pid

os.chdir("trap")
first = measure("first")
if not (child := os.fork()):
    sys.exit(measure("child") == first)
assert os.waitpid(child, 0)[1] == 0
assert measure("second") == first
assert "optuna" not in sys.modules
print(first, flush=True)
os.kill(os.getpid(), 9)
"""


def test_a_script_may_fork_and_be_killed(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    (tmp_path / "trap").mkdir()
    (tmp_path / "trap" / "numpy.py").write_text("raise SystemExit")
    # The worker shares standard error, so this returns only once the worker has gone as well.
    result = subprocess.run(
        [sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True, timeout=120
    )
    assert (result.returncode, result.stderr) == (-signal.SIGKILL, "")
    assert int(result.stdout) > 0


def test_threads_share_one_worker(device):
    def measure(number):
        kernel = Written(f"{DOUBLE} // thread {number}")
        with Tuner(device, settings.current()) as tuner:
            tuner.measure([kernel], NEVER)
            return tuner.best(kernel) and WORKER.pid

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(measure, range(4))) == {WORKER.pid}


def test_an_interrupt_leaves_no_stale_reply():
    def interrupt(*_):
        raise KeyboardInterrupt

    before = signal.signal(signal.SIGUSR1, interrupt)
    try:
        with WORKER.lock, pytest.raises(KeyboardInterrupt):
            WORKER.call(os.system, f"kill -USR1 {os.getpid()}; sleep 1")
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert WORKER.call(abs, -7) == 7


def test_a_kill_from_outside_is_not_held_against_the_kernel(tuner):
    kernel = Written("int raise(int); raise(9);")
    with pytest.warns(ZyxcWarning, match="could not time the kernel mul"):
        tuner.measure([kernel], NEVER)
    assert tuner.best(kernel) is None and tuner.rejection(kernel) is None


def test_a_worker_that_cannot_start_is_reported(tuner, monkeypatch, tmp_path):
    WORKER.stop()
    monkeypatch.setattr(sys, "executable", str(tmp_path / "missing"))
    kernel = Written(DOUBLE + "// no worker")
    with pytest.warns(ZyxcWarning, match="cannot start the process that times kernels"):
        assert not tuner.search([(kernel, 1)], NEVER, stop_early=False)
    assert tuner.best(kernel) is None and tuner.rejection(kernel) is None
