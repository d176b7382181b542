"""Jobs of several ranks that end well. `scenarios.py` has what they assert."""

import pytest

from tests import devices
from tests.distributed.launching import mpiexec
from tests.distributed.scenarios import SCENARIOS

pytestmark = pytest.mark.xdist_group("mpi")


@pytest.fixture
def run(tmp_path):
    def run(ranks, *names, **variables):
        job = mpiexec(ranks, "-m", "tests.distributed.scenarios", tmp_path, *names, **variables)
        assert job.returncode == 0, job.stdout + job.stderr
        assert job.stdout.split() == list(names or SCENARIOS)

    return run


def test_two_ranks(run):
    run(2, ZYXC_BACKEND="c")


def test_three_ranks_on_the_reference_backend(run):
    names = ["every_dtype_and_op", "gradients_of_every_op", "ranks_that_disagree_all_raise"]
    names += ["replays_follow_one_process", "a_bad_index_on_one_rank_changes_no_state_on_any"]
    run(3, *names, ZYXC_BACKEND="reference")


@pytest.mark.parametrize("device", devices.GPUS)
def test_two_ranks_on_a_gpu(run, device, monkeypatch):
    devices.use(device, monkeypatch)
    run(2, "replays_follow_one_process")
