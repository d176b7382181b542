"""Collectives and messages between ranks, as coroutines over nonblocking MPI.

Each starts with a roll call: an all-gather of what every rank is about to do. Data moves only once
they agree, so ranks that are out of step get an error, never a hang or mismatched data.
"""

import enum
import functools
import hashlib
import os
import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from mpi4py import MPI
from mpi4py.run import set_abort_status
from numpy.typing import NDArray

from zyxc.errors import DistributedError
from zyxc.ranks.intent import Intent, PeerFailed
from zyxc.ranks.progress import NETWORK_PAUSE, ONE_HOST_PAUSE, Conversation, Pending, Progress

_ACCOUNT_BYTES = 1024
# MPI counts in 32 bits, and some libraries do so for bytes as well as for elements.
CHUNK_BYTES = 1 << 28


class _Kind(enum.IntEnum):
    COLLECTIVE = enum.auto()
    PLANNING = enum.auto()
    FAILURE = enum.auto()
    EXIT = enum.auto()


class Peers:
    def __init__(self) -> None:
        if MPI.Query_thread() < MPI.THREAD_SERIALIZED:
            raise DistributedError(
                "MPI was started without support for threads, which zyxc needs to send while it "
                "computes; leave mpi4py.rc.thread_level at its default"
            )
        self._comm = MPI.COMM_WORLD.Dup()  # The user's own messages never mix with these.
        self.rank, self.size = self._comm.Get_rank(), self._comm.Get_size()
        self.library = MPI.get_vendor()[0]
        self._process = os.getpid()
        self._were_in_step = True  # at the last roll call
        on_host = self._comm.Split_type(MPI.COMM_TYPE_SHARED).Get_size()
        self._progress = Progress(ONE_HOST_PAUSE if on_host == self.size else NETWORK_PAUSE)

    @property
    def progress(self) -> Progress:
        if os.getpid() != self._process:
            raise DistributedError(
                "a process that was forked from a rank is no rank itself; "
                "call collectives in the process that mpiexec started"
            )
        return self._progress

    def all_reduce(self, intent: Intent, values: NDArray[Any], op: str) -> Conversation[None]:
        """Replace `values` by their sum, mean, max or min over the ranks."""
        yield from self._agree(intent)
        if values.dtype == bool:  # As everywhere, True + True is True.
            values, op = values.view(np.uint8), "max" if op == "sum" else op
        combine = _reduction(op, values.dtype)
        for chunk in _chunks(values):
            request = self._comm.Iallreduce(MPI.IN_PLACE, chunk, combine)
            yield Pending(request.Test, is_transfer=True)
        if op == "mean":
            with np.errstate(all="ignore"):
                values /= self.size

    def broadcast(
        self, intent: Intent, arrays: Sequence[NDArray[Any]], root: int
    ) -> Conversation[None]:
        """Overwrite `arrays` with those of the rank `root`."""
        yield from self._agree(intent)
        for array in arrays:
            for chunk in _chunks(array.reshape(-1).view(np.uint8)):
                yield Pending(self._comm.Ibcast(chunk, root).Test, is_transfer=True)

    def fail(self, notice: str) -> Conversation[None]:
        """Take the place of this rank's next collective, which raises PeerFailed on the others."""
        yield from self._roll_call(_Kind.FAILURE, "")
        yield from self._accounts(notice)

    def planning(self, key: str) -> Conversation[list[int]]:
        """The ranks that want the plan `key` now. Ranks doing something else are unaffected."""
        answers = yield from self._roll_call(_Kind.PLANNING, key)
        return [rank for rank, answer in enumerate(answers) if answer == answers[self.rank]]

    def send(self, message: bytes, ranks: Sequence[int]) -> Conversation[None]:
        for request in [self._comm.Isend(message, rank) for rank in ranks]:
            yield Pending(request.Test, is_transfer=True)

    def receive(self, rank: int) -> Conversation[bytes]:
        status = MPI.Status()
        yield Pending(lambda: self._comm.Iprobe(rank, status=status))
        message = bytearray(status.Get_count())
        yield Pending(self._comm.Irecv(message, rank).Test, is_transfer=True)
        return bytes(message)

    def leave(self, patience: float) -> None:
        """Wait for all ranks to leave, and until then refuse every collective that they try.

        If no rank has noticed the exit after `patience` seconds, this process's exit ends them.
        """

        def leaving() -> Conversation[None]:
            while len(set((yield from self._roll_call(_Kind.EXIT, "")))) > 1:
                yield from self._accounts("has exited")

        if os.getpid() != self._process or MPI.Is_finalized():
            return
        job, deadline = self._progress.begin(leaving()), time.monotonic() + patience
        self._progress.finish(job, lambda: self._were_in_step and time.monotonic() > deadline)
        if not job.is_done:
            # It aborts last of all, when the exit handlers have run and the files are closed.
            set_abort_status(1)

    def _agree(self, intent: Intent) -> Conversation[None]:
        answers = yield from self._roll_call(_Kind.COLLECTIVE, intent.key)
        if len(set(answers)) == 1:
            return
        accounts = yield from self._accounts(f"is at {intent.describe()}")
        for rank, answer in enumerate(answers):
            if answer[0] == _Kind.FAILURE:
                raise PeerFailed(rank, accounts[rank])
        other = next(rank for rank, answer in enumerate(answers) if answer != answers[0])
        raise DistributedError(
            f"the ranks disagree: rank 0 {accounts[0]}, and rank {other} {accounts[other]}. "
            "Every rank must make the same collective calls in the same order, with the same "
            "shapes and dtypes, and so must take the same number of steps"
        )

    def _roll_call(self, kind: _Kind, key: str) -> Conversation[list[bytes]]:
        """What each rank is about to do, asked again until none but this one is planning."""
        own = bytes([kind]) + hashlib.blake2b(key.encode(), digest_size=15).digest()
        while True:
            answers = yield from self._gathered(own)
            if kind is _Kind.PLANNING:
                return answers
            if all(each[0] != _Kind.PLANNING for each in answers):
                self._were_in_step = len(set(answers)) == 1
                return answers

    def _accounts(self, own: str) -> Conversation[list[str]]:
        """Gather each rank's description of its state, after a roll call that disagreed."""
        text = own.encode(errors="replace")[:_ACCOUNT_BYTES].ljust(_ACCOUNT_BYTES)
        return [each.decode(errors="ignore").rstrip() for each in (yield from self._gathered(text))]

    def _gathered(self, own: bytes) -> Conversation[list[bytes]]:
        whole = bytearray(len(own) * self.size)
        yield Pending(self._comm.Iallgather(own, whole).Test)
        return [bytes(whole[at : at + len(own)]) for at in range(0, len(whole), len(own))]


def _chunks(flat: NDArray[Any]) -> Iterator[NDArray[Any]]:
    length = CHUNK_BYTES // flat.itemsize
    return (flat[start : start + length] for start in range(0, len(flat), length))


@functools.cache
def _reduction(op: str, dtype: np.dtype[Any]) -> MPI.Op:
    """MPI's maximum may drop a NaN, and Open MPI's sum of small integers partly saturates."""
    ufunc = {"max": np.maximum, "min": np.minimum}.get(op, np.add)
    if ufunc is np.add and dtype.itemsize >= 4:
        return MPI.SUM

    def combine(earlier: Any, later: Any, _: MPI.Datatype) -> None:
        result = np.frombuffer(later, dtype)
        ufunc(np.frombuffer(earlier, dtype), result, out=result)

    return MPI.Op.Create(combine, commute=False)
