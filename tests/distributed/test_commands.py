import re
import subprocess
import sys
from pathlib import Path

import pytest

from bench import estimates
from tests.distributed.launching import mpiexec
from tests.manual.pages import code_of

pytestmark = pytest.mark.xdist_group("mpi")
ROOT = Path(__file__).parents[2]


def test_train_prints_once_what_one_process_would():
    arguments = ["-m", "zyxc", "train", "--epochs", "1", "--hidden", "16", "--device", "reference"]
    alone, shared = (mpiexec(ranks, *arguments) for ranks in (1, 2))
    assert alone.returncode == shared.returncode == 0, shared.stderr
    assert "Ranks: 2, each with 32 images" in shared.stdout
    figures = r"loss ([\d.]+)  accuracy ([\d.]+)%"
    (expected,), (found,) = (re.findall(figures, job.stdout) for job in (alone, shared))
    assert list(map(float, found)) == pytest.approx(list(map(float, expected)), rel=2e-3)


SUMMING = """
import os, sys, zyxc
if os.environ["PMI_RANK"] in sys.argv[1:]:
    sys.exit("no data here")
zyxc.jit(zyxc.distributed.all_reduce)([zyxc.Tensor.ones(3)])
"""


@pytest.fixture
def script(tmp_path):
    (tmp_path / "summing.py").write_text(SUMMING)
    return tmp_path / "summing.py"


@pytest.mark.parametrize(
    ("command", "line"), [(["tune", "--budget", "1"], "After "), (["explain"], "Plan for c")]
)
def test_one_rank_reports_on_a_script(script, command, line):
    job = mpiexec(2, "-m", "zyxc", *command, script)
    assert job.returncode == 0, job.stderr
    assert job.stdout.count(line) == 1


def test_a_command_that_fails_on_one_rank_before_it_joins_ends_the_job(script):
    job = mpiexec(2, "-m", "zyxc", "explain", script, "1")
    assert job.returncode != 0 and "exited with 'no data here'" in job.stderr


def test_the_manuals_example_runs_on_two_ranks():
    job = mpiexec(2, "-c", code_of("docs/scaling.md"), ZYXC_BACKEND="reference")
    assert job.returncode == 0, job.stderr
    first, *_, last = (float(line.split()[-1]) for line in job.stdout.splitlines())
    assert last < first / 2


def test_the_benchmark_runs():
    options = ["mlp", "--scale", "tiny", "--rounds", "1", "--turn", "0"]
    command = [sys.executable, "-m", "bench.ranks", *options]
    output = subprocess.check_output(command, cwd=ROOT, text=True, timeout=240)
    assert "2 ranks, 1 thread each" in output and output.count("| mlp") == 4


def test_estimates_hide_early_buckets_and_not_the_last():
    network = estimates.Network("", bytes_a_second=1000, latency=0)
    step = estimates.Step(seconds=1.0, bucket_bytes=[400, 250], sent_at=[0.5, 1.0])
    assert step.share_of_linear(network, 2) == pytest.approx(0.8)
    assert step.shortest_worthwhile(network, 2) == pytest.approx(1.0, rel=0.01)
