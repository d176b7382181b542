"""Running programs on several ranks of this machine."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

_PATIENCE_SECONDS = 240
MPIEXEC = shutil.which("mpiexec", path=Path(sys.executable).parent) or "mpiexec"


def mpiexec(ranks, *arguments, **variables):
    """The finished job of Python with `arguments`. One that hangs fails the test."""
    command = [MPIEXEC, "-n", str(ranks), sys.executable, *arguments]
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
