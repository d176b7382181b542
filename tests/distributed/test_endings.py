"""Jobs that cannot go on. Each must end, and say why."""

import textwrap

import pytest

from tests import processes
from tests.distributed.launching import mpiexec

pytestmark = pytest.mark.xdist_group("mpi")

_JOB = """
import os, sys, time, zyxc
from zyxc import Tensor, distributed

if os.environ["PMI_RANK"] == "1":
    {before}
step = zyxc.jit(lambda ids: distributed.all_reduce([Tensor.ones(4)[ids]]), device="reference")
ids = Tensor([0])
step(ids)
if distributed.rank() == 1:
    {during}
{then}
"""


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"during": "raise OSError('disk on fire')"}, ["OSError: disk on fire"]),
        ({"during": "raise OSError('disk on fire')", "then": "time.sleep(999)"}, ["disk on fire"]),
        ({"before": "raise OSError('no data here')"}, ["OSError: no data here"]),
        ({"during": "sys.exit('out of patience')"}, ["out of patience", "rank 1 has exited"]),
        ({"during": "sys.exit()"}, ["rank 0 is at all_reduce", "rank 1 has exited"]),
        ({"during": "ids = Tensor([7])"}, ["IndexError", "index 7 is out of range"]),
        ({"during": "os.kill(os.getpid(), 9)"}, ["signal 9"]),
    ],
)
def test_trouble_on_one_rank_ends_the_job(changes, words):
    script = _JOB.format(**{"before": "pass", "during": "pass", "then": "step(ids)"} | changes)
    job = mpiexec(2, "-c", script)
    assert job.returncode != 0
    for each in words:
        assert each in job.stdout + job.stderr


def test_a_forked_child_is_no_rank_and_leaves_the_job_alone():
    script = """
        import os, sys
        from zyxc import DistributedError, Tensor, distributed

        distributed.rank()
        if os.fork() == 0:
            try:
                distributed.all_reduce([Tensor(1.0)])
            except DistributedError:
                os._exit(7)
        print(os.waitstatus_to_exitcode(os.wait()[1]), distributed.all_reduce([Tensor(1)], "sum"))
    """
    job = mpiexec(2, "-c", textwrap.dedent(script))
    assert job.returncode == 0 and job.stdout.count("[Tensor(2,") == job.stdout.count("7") == 2


def test_a_launcher_without_the_extra_is_an_error():
    script = (
        "import sys, zyxc; sys.modules['mpi4py'] = None; print('trained', zyxc.distributed.size())"
    )
    job = mpiexec(2, "-c", script)
    assert job.returncode != 0 and "trained" not in job.stdout
    assert 'pip install ".[mpi]"' in job.stderr


def test_the_launcher_of_another_mpi_is_an_error():
    process = processes.start("import zyxc; zyxc.distributed.rank()", OMPI_COMM_WORLD_SIZE="2")
    _, errors = process.communicate(timeout=120)
    assert process.returncode != 0
    assert "one of 2 (OMPI_COMM_WORLD_SIZE says so), but MPI counts 1" in errors
