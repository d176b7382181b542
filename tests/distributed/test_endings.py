"""Jobs that cannot go on. Each must end, and say why."""

import textwrap

import pytest

from tests import processes
from tests.distributed.launching import SHELL, THROUGH_A_PORT, mpiexec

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
        ({"before": "raise OSError('no data here')"}, ["no data here", "before it joined"]),
        ({"before": "sys.exit()"}, ["another rank exited before it joined"]),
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


@pytest.mark.parametrize(
    ("before", "after", "flushed"),
    [
        ("fail()", "pass", [0, 1]),
        ("pass", "fail(); distributed.all_reduce([])", [0, 1]),
        ("pass", "fail(); time.sleep(999)", [1]),
    ],
)
def test_a_job_that_fails_runs_its_exit_handlers_and_flushes(before, after, flushed, tmp_path):
    script = f"""
        import atexit, os, sys, time
        from zyxc import distributed

        def fail():
            if os.environ["PMI_RANK"] == "1":
                raise OSError("disk on fire")

        log = open(os.path.join(sys.argv[1], os.environ["PMI_RANK"]), "w")
        log.write("work")
        atexit.register(log.write, " and goodbye")
        {before}
        distributed.rank()
        {after}
    """
    job = mpiexec(2, "-c", textwrap.dedent(script), tmp_path, wrapper=SHELL)
    assert job.returncode != 0 and "disk on fire" in job.stderr
    for rank in flushed:
        assert (tmp_path / str(rank)).read_text() == "work and goodbye"


def test_a_slow_rank_is_awaited_but_not_for_ever():
    script = """
        import os, sys, time
        from zyxc import distributed
        from zyxc.ranks import world

        world._WATCH_SECONDS, world.JOIN_SECONDS = 0.2, float(sys.argv[1])
        time.sleep(float(sys.argv[2]) * int(os.environ["PMI_RANK"]))
        distributed.rank()
    """
    assert mpiexec(2, "-c", textwrap.dedent(script), "999", "1", wrapper=SHELL).returncode == 0
    job = mpiexec(2, "-c", textwrap.dedent(script), "0.5", "999")
    assert job.returncode != 0 and "has not joined the job after 0.5 s" in job.stderr


_SUM = "import zyxc; print(zyxc.distributed.all_reduce([zyxc.Tensor(1)], 'sum')[0].item())"


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_launcher_that_does_not_count_its_ranks(ranks):
    job = mpiexec(ranks, "-c", _SUM, options=THROUGH_A_PORT)
    assert (job.returncode, "".join(job.stdout.split())) == (0, str(ranks) * ranks), job.stderr


def test_a_program_that_started_mpi_needs_no_known_launcher():
    job = mpiexec(2, "-c", f"import os, mpi4py.MPI; del os.environ['PMI_SIZE']; {_SUM}")
    assert (job.returncode, "".join(job.stdout.split())) == (0, "22"), job.stderr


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


@pytest.mark.parametrize(
    ("variable", "job"), [("OMPI_COMM_WORLD_SIZE", "2"), ("PALS_RANKID", "a job")]
)
def test_the_launcher_of_another_mpi_is_an_error(variable, job):
    process = processes.start("import zyxc; zyxc.distributed.rank()", **{variable: "2"})
    _, errors = process.communicate(timeout=120)
    assert process.returncode != 0
    assert f"one of {job} ({variable} says so), but MPI counts 1" in errors
