"""Without a launcher there is one rank, and no MPI."""

import numpy as np
import pytest

import zyxc
from tests import processes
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
