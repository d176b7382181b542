"""Running programs on several ranks of this machine."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

_PATIENCE_SECONDS = 240
MPIEXEC = shutil.which("mpiexec", path=Path(sys.executable).parent) or "mpiexec"
THROUGH_A_PORT = "-pmi-port", "-localhost", "127.0.0.1"
SHELL = "sh", "-c", '"$@"; exit $?', "sh"  # a wrapper that stays between the launcher and Python


def mpiexec(ranks, *arguments, options=(), wrapper=(), **variables):
    """The finished job of Python with `arguments`. One that hangs fails the test."""
    command = [MPIEXEC, *options, "-n", str(ranks), *wrapper, sys.executable, *arguments]
    root, pipe = Path(__file__).parents[2], subprocess.PIPE
    # NumPy's threads spin while they wait, on the cores that the other ranks need.
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"} | variables
    with subprocess.Popen(
        command,
        env=environment,
        cwd=root,
        stdin=subprocess.DEVNULL,
        stdout=pipe,
        stderr=pipe,
        text=True,
    ) as job:
        try:
            output, errors = job.communicate(timeout=_PATIENCE_SECONDS)
        finally:
            job.terminate()  # Unlike a kill, this reaches the ranks.
    return subprocess.CompletedProcess(command, job.returncode, output, errors)
