"""Jobs of several ranks that end well. `scenarios.py` has what they assert."""

import pytest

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
    run(2)


def test_three_ranks_on_the_reference_backend(run):
    run(3, ZYXC_BACKEND="reference")


def test_one_rank_searches_and_sending_needs_no_waiting(run):
    run(2, "one_rank_searches_for_all", "buckets_arrive_while_a_rank_computes", ZYXC_BACKEND="c")
