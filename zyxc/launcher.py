"""What a launcher such as mpiexec says about the job that this process is part of."""

import contextlib
import functools
import os
from pathlib import Path
from typing import NamedTuple

_SRUN = "SLURM_STEP_NUM_TASKS"
# For each launcher: the variable that shows it, the one that numbers this process, and the one that
# counts the ranks on this host. The first found holds, so those that run inside others come first.
_VARIABLES = (
    ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),  # Open MPI
    ("PMI_SIZE", "PMI_RANK", "MPI_LOCALNRANKS"),  # MPICH, Intel MPI and Flux
    ("MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_LOCAL_SIZE"),  # MVAPICH
    # Where the number is all that shows a launcher, only MPI can count the ranks.
    ("PMI_ID", "PMI_ID", "MPI_LOCALNRANKS"),  # MPICH with -pmi-port
    (_SRUN, "SLURM_PROCID", "SLURM_STEP_TASKS_PER_NODE"),
    ("WORLD_SIZE", "RANK", "LOCAL_WORLD_SIZE"),  # torchrun, whose processes MPI cannot join
    ("PALS_RANKID", "PALS_RANKID", "PALS_LOCAL_SIZE"),  # Cray
    ("PMIX_RANK", "PMIX_RANK", "MPI_LOCALNRANKS"),  # prterun, jsrun and others that use PMIx
)
_PROCESSES = Path("/proc")


class Launch(NamedTuple):
    ranks: int | None = 1  # None if the launcher does not say
    ranks_on_host: int = 1
    rank: int = 0
    variable: str = ""  # that shows the launcher
    rank_variable: str = ""

    @property
    def cores_per_rank(self) -> int | None:
        """If the job asked for a number, as with `srun -c`."""
        return _count("SLURM_CPUS_PER_TASK") if self.variable == _SRUN else None

    def allows(self, ranks: int) -> bool:
        """Whether the job can have that many ranks."""
        if self.ranks is None:
            return ranks > self.rank and ranks >= self.ranks_on_host
        return ranks == self.ranks

    def process(self) -> int | None:
        """The launcher's process on this host, above any wrapper scripts."""
        return _launcher_above(os.getppid(), self.rank_variable)

    def has_lost_a_rank(self) -> bool:
        """Whether MPICH's launcher has fewer ranks on this host than it started."""
        launcher = self.process()
        if not launcher or _read(launcher, "comm") != b"hydra_pmi_proxy\n":
            return False
        parents = [_parent_of(int(each.name)) for each in _PROCESSES.glob("[0-9]*")]
        return parents.count(launcher) < self.ranks_on_host


def launch() -> Launch:
    for variable, own, on_host in _VARIABLES:
        if (count := _count(variable)) is None or _is_lone_slurm_task(variable):
            continue
        ranks = None if variable == own else max(count, 1)
        ranks_on_host = _count(on_host) or _count("SLURM_STEP_TASKS_PER_NODE") or 1
        return Launch(ranks, ranks_on_host, _count(own) or 0, variable, own)
    return Launch()


def _is_lone_slurm_task(variable: str) -> bool:
    """`srun -n 1` is no job of its own, but it may have started another launcher."""
    if variable == "PMIX_RANK" and os.environ.get("PMIX_NAMESPACE", "").startswith("slurm."):
        variable = _SRUN
    return variable == _SRUN and _count(_SRUN) == 1


def _count(variable: str) -> int | None:
    """The number that the variable starts with. Slurm writes `4(x2),3`."""
    digits = os.environ.get(variable, "").replace("(", ",").partition(",")[0].strip()
    return int(digits) if digits.isdecimal() else None


@functools.cache
def _launcher_above(process: int | None, rank_variable: str) -> int | None:
    """A wrapper was given this rank's number when it started, and the launcher was not."""
    number = os.fsencode(f"{rank_variable}={os.environ.get(rank_variable)}")
    while process and number in _read(process, "environ").split(b"\0"):
        process = _parent_of(process)
    return process


def _parent_of(process: int) -> int | None:
    """None once the process has ended."""
    fields = _read(process, "stat").rpartition(b")")[2].split()
    return int(fields[1]) if fields and fields[0] != b"Z" else None


def _read(process: int, name: str) -> bytes:
    with contextlib.suppress(OSError):
        return (_PROCESSES / str(process) / name).read_bytes()
    return b""
