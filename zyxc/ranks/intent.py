"""The types of the ranks' handshake, importable without mpi4py."""

from collections.abc import Callable
from typing import NamedTuple

from zyxc.errors import DistributedError


class Intent(NamedTuple):
    """The collective that a rank is about to run. Ranks agree if their keys are equal."""

    key: str
    describe: Callable[[], str]


class PeerFailed(DistributedError):
    """Another rank could not reach the collective. `notice` is what it gave to `Peers.fail`."""

    def __init__(self, rank: int, notice: str) -> None:
        super().__init__(f"rank {rank} failed with {notice}")
        self.rank, self.notice = rank, notice
