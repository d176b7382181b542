"""Without a launcher there is one rank, and no MPI."""

import os
import subprocess
import sys

import numpy as np
import pytest

import zyxc
from tests import processes
from tests.distributed.launching import SHELL
from zyxc import DTypeError, SettingError, Tape, TapeError, Tensor, machine, nn
from zyxc.distributed import all_reduce, broadcast
from zyxc.launcher import launch


def test_mpi4py_is_not_imported():
    script = """
        import json, sys, zyxc
        zyxc.distributed.broadcast(zyxc.distributed.all_reduce([zyxc.Tensor(1.0)]))
        place = [zyxc.distributed.rank(), zyxc.distributed.size()]
        print(json.dumps([*place, "mpi4py" in sys.modules]))
    """
    assert processes.run(script) == [0, 1, False]


def test_results_are_values_of_their_own_with_gradients():
    x = Tensor([1.0, 2.0])
    with Tape(x) as tape:
        (y,) = all_reduce([x])
        (slope,) = tape.gradient((y * y).sum(), [x])
    x.assign(0.0)
    assert (y.tolist(), slope.tolist()) == ([1, 2], [2, 4])


def test_a_plan_has_no_collectives():
    x = Tensor([1.0, 2.0])
    with Tape(x) as tape:
        step = tape.freeze(all_reduce([x * x]))
    assert [kernel.ops for kernel in step.plan.kernels] == [("mul",)]


def test_what_a_job_would_refuse_is_refused_alone_too():
    with pytest.raises(SettingError, match="use 'sum', 'mean', 'max', 'min'"):
        all_reduce([Tensor(1.0)], op="median")
    with pytest.raises(DTypeError, match=r"tensor 1 is I64\[\]; cast it, or pass op='sum'"):
        all_reduce([Tensor(1.0), Tensor(1)])
    with pytest.raises(DTypeError, match="wrap data in Tensor"):
        all_reduce([np.ones(2)])
    with pytest.raises(SettingError, match="the ranks are 0 to 0"):
        broadcast([], root=1)
    with pytest.raises(TapeError, match="before the tape opens"):
        zyxc.jit(lambda: broadcast(nn.Linear(1, 1)))()


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"PMI_SIZE": "8", "MPI_LOCALNRANKS": "4", "PMI_RANK": "5"}, (8, 4, 5)),
        ({"OMPI_COMM_WORLD_SIZE": "6", "OMPI_COMM_WORLD_LOCAL_SIZE": "3"}, (6, 3, 0)),
        ({"OMPI_COMM_WORLD_SIZE": "6", "OMPI_COMM_WORLD_RANK": "2"}, (6, 1, 2)),
        ({"SLURM_STEP_NUM_TASKS": "11", "SLURM_STEP_TASKS_PER_NODE": "4(x2),3"}, (11, 4, 0)),
        ({"SLURM_NTASKS": "4", "SLURM_PROCID": "3"}, (1, 1, 0)),
        ({"PMI_SIZE": "many"}, (1, 1, 0)),
        ({"PMI_ID": "0", "MPI_LOCALNRANKS": "2"}, (None, 2, 0)),
        ({"PMI_ID": "3", "SLURM_STEP_NUM_TASKS": "2"}, (None, 1, 3)),
        ({"PMIX_RANK": "2"}, (None, 1, 2)),
        ({"PALS_RANKID": "5", "PALS_LOCAL_SIZE": "4"}, (None, 4, 5)),
        ({"MV2_COMM_WORLD_SIZE": "4", "MV2_COMM_WORLD_RANK": "1"}, (4, 1, 1)),
        ({"SLURM_STEP_NUM_TASKS": "1", "WORLD_SIZE": "4", "RANK": "3"}, (4, 1, 3)),
        ({"SLURM_STEP_NUM_TASKS": "1", "PMIX_RANK": "0", "PMIX_NAMESPACE": "prte@1"}, (None, 1, 0)),
        ({"SLURM_STEP_NUM_TASKS": "1", "PMIX_RANK": "0", "PMIX_NAMESPACE": "slurm.7"}, (1, 1, 0)),
    ],
)
def test_launchers(monkeypatch, variables, expected):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    job = launch()
    assert (job.ranks, job.ranks_on_host, job.rank) == expected


@pytest.mark.parametrize(
    ("own", "launchers", "quota", "threads"),
    [(16, 16, None, 4), (4, 16, None, 4), (1, 16, None, 1), (16, 16, 8, 2), (2, 2, None, 1)],
)
def test_four_ranks_share_a_host(monkeypatch, own, launchers, quota, threads):
    monkeypatch.setenv("PMI_SIZE", "8")
    monkeypatch.setenv("MPI_LOCALNRANKS", "4")
    monkeypatch.setattr(machine, "_cores_of", lambda process: launchers if process else own)
    monkeypatch.setattr(machine, "_core_quotas", lambda: [quota] if quota else [])
    assert machine.usable_cores() == threads


@pytest.mark.parametrize(("own", "asked", "threads"), [(8, 8, 8), (64, 4, 4), (2, 4, 2)])
def test_a_task_of_srun_gets_the_cores_that_it_asked_for(monkeypatch, own, asked, threads):
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "8")
    monkeypatch.setenv("SLURM_STEP_TASKS_PER_NODE", "8")
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", str(asked))
    monkeypatch.setattr(machine, "_cores_of", lambda process: own)
    monkeypatch.setattr(machine, "_core_quotas", list)
    assert machine.usable_cores() == threads


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux binds processes to cores")
def test_the_cores_of_a_host_are_the_launchers_and_not_a_wrappers():
    script = f"""from zyxc import machine
machine._cores_of = lambda process: 64 if process == {os.getpid()} else 8
machine._core_quotas = list
print(machine.usable_cores())"""
    variables = {"PMI_SIZE": "8", "MPI_LOCALNRANKS": "8", "PMI_RANK": "0"}
    command = [*SHELL, *SHELL, sys.executable, "-c", script]
    assert subprocess.check_output(command, env=os.environ | variables, text=True) == "8\n"


@pytest.mark.parametrize("variable", ["WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "PMI_SIZE"])
def test_importing_changes_nothing_about_how_a_process_dies(variable, tmp_path):
    script = f"""
        import atexit, signal, sys

        def hooks():
            return [sys.excepthook, *map(signal.getsignal, signal.valid_signals())]

        before = hooks()
        import zyxc
        assert hooks() == before
        log = open({str(tmp_path / "log")!r}, "w")
        log.write(f"{{(zyxc.Tensor(2) + 1).item()}} steps")
        atexit.register(print, "goodbye")
        raise OSError("disk on fire")
    """
    process = processes.start(script, **{variable: "4"})
    output, errors = process.communicate(timeout=120)
    assert (process.returncode, output) == (1, "goodbye\n")
    assert errors.endswith("OSError: disk on fire\n")
    assert (tmp_path / "log").read_text() == "3 steps"


def test_a_job_refuses_a_tape_whose_all_reduce_was_saved_as_no_exchange(tmp_path, monkeypatch):
    x, path = zyxc.Tensor([1.0]), tmp_path / "step.zyxc"
    with zyxc.Tape(x) as tape:
        tape.freeze(zyxc.distributed.all_reduce([x]), device="reference").save(path)
    assert zyxc.load(path).replay([x])[0].item() == 1
    monkeypatch.setattr("zyxc.io.tapes.peers", lambda: "two ranks")
    with pytest.raises(zyxc.DistributedError, match="saved by a single process"):
        zyxc.load(path)
