"""What a launcher such as mpiexec says about the job that this process is part of."""

import os
from typing import NamedTuple

# The variables that count ranks, in the job and on this host, and the one that numbers this
# process. The first launcher found holds.
_VARIABLES = (
    ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "OMPI_COMM_WORLD_RANK"),  # Open MPI
    ("PMI_SIZE", "MPI_LOCALNRANKS", "PMI_RANK"),  # MPICH and Intel MPI
    ("SLURM_STEP_NUM_TASKS", "SLURM_STEP_TASKS_PER_NODE", "SLURM_PROCID"),  # srun
    ("WORLD_SIZE", "LOCAL_WORLD_SIZE", "RANK"),  # torchrun, whose processes MPI cannot join
)


class Launch(NamedTuple):
    ranks: int = 1
    ranks_on_host: int = 1
    variable: str = ""  # that gave `ranks`
    rank: int = 0


def launch() -> Launch:
    for in_job, on_host, own in _VARIABLES:
        if ranks := _count(in_job):
            ranks_on_host = _count(on_host) or _count("SLURM_STEP_TASKS_PER_NODE") or 1
            return Launch(ranks, ranks_on_host, in_job, _count(own))
    return Launch()


def _count(variable: str) -> int:
    """The number that the variable starts with, or 0. Slurm writes `4(x2),3`."""
    digits = os.environ.get(variable, "").replace("(", ",").partition(",")[0].strip()
    return int(digits) if digits.isdecimal() else 0
