"""Collectives in the graph: `all_reduce` as a host call on one flat bucket of operands.

It is the only instruction with a side effect. None is merged, dropped or repeated, and they run in
trace order, because every other rank expects exactly the same sequence.
"""

from __future__ import annotations

import functools
import zlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from zyxc.errors import DistributedError
from zyxc.graph import build
from zyxc.graph.checks import ERRORS
from zyxc.graph.dtypes import Array, as_dtype
from zyxc.graph.node import Node, type_text
from zyxc.graph.ops import Call
from zyxc.ranks.intent import Intent, PeerFailed
from zyxc.ranks.world import peers

if TYPE_CHECKING:
    from zyxc.ranks.progress import Conversation, Job

ALL_REDUCE = "all_reduce"
OPS = ("sum", "mean", "max", "min")  # Saved tapes know them by position.
_TYPES_SHOWN = 8


def signature_of(nodes: Sequence[Node], part: int = 0) -> int:
    """A checksum of the types of a whole list, and of which `part` of it a bucket holds."""
    return zlib.crc32(" ".join(type_text(node.shape, node.dtype) for node in nodes).encode(), part)


def bucket(operands: Sequence[Node], op: str, signature: int) -> Node:
    """The operands share a dtype, which is not F16 or BF16, and none is empty."""
    shape = (sum(operand.size for operand in operands),)
    return build.call(ALL_REDUCE, operands, shape, operands[0].dtype, OPS.index(op), signature, 0)


def is_collective(attr: Any) -> bool:
    """Whether `attr`, of a node or an instruction, is that of an `all_reduce`."""
    return type(attr) is Call and attr.routine == ALL_REDUCE


def with_sequence_number(call: Call, number: int) -> Call:
    """Tag a collective with its position in the program, so that CSE merges no two."""
    return Call(ALL_REDUCE, (*call.parameters[:2], number))


def describe_arrays(arrays: Sequence[Array], signature: int) -> str:
    types = [type_text(array.shape, as_dtype(array.dtype)) for array in arrays[:_TYPES_SHOWN]]
    more = len(arrays) - len(types)
    return f"{', '.join(types)}{f' and {more} more' if more else ''} (signature {signature:08x})"


class CollectiveRun:
    """The collectives of one run of a program. If the run fails on one rank, it fails on all."""

    def __init__(self, count: int) -> None:
        self._peers = peers()
        self._unsent = count
        self._jobs: list[Job[None]] = []
        self._error: Exception | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        """If this run has raised, notify the other ranks without waiting for them."""
        if error and self._peers and not self._error:
            notice = f"{type(error).__name__}: {error}"
            if not self._unsent:
                notice = f"an error after its last all_reduce, so states may now differ: {notice}"
            self.begin(self._peers.fail(notice))

    def send(self, call: Call, operands: Sequence[Array], result: Array) -> int:
        """Begin a collective, and return its ticket. `result` is not to be touched until `wait`."""
        pack(operands, result)
        self._unsent -= 1
        if self._peers:
            op, signature = OPS[call.parameters[0]], call.parameters[1]
            shown = functools.partial(_describe, op, signature, operands)
            intent = Intent(f"{op} {signature} {result.dtype} {result.size}", shown)
            return self.begin(self._peers.all_reduce(intent, result, op))
        return 0

    def wait(self, ticket: int) -> None:
        if self._peers:
            self._peers.progress.finish(self._jobs[ticket])
        if self._error:
            raise _local_error(self._error) from None

    def drain(self) -> None:
        """Wait until MPI no longer uses the buffers of a run that raised."""
        if self._peers and self._jobs and not self._jobs[-1].is_done:
            self._peers.progress.finish(self._jobs[-1])

    def begin(self, conversation: Conversation[None]) -> int:
        """Queue a communication behind the run's others, and return a ticket for `wait`."""

        def unless_failed() -> Conversation[None]:
            # All ranks learn of a failure at the same collective, and skip the rest of the run.
            try:
                if not self._error:
                    yield from conversation
            except Exception as error:
                self._error = error

        assert self._peers
        self._jobs.append(self._peers.progress.begin(unless_failed()))
        return len(self._jobs) - 1


def pack(operands: Sequence[Array], result: Array) -> None:
    np.concatenate([operand.reshape(-1) for operand in operands], out=result)


def _describe(op: str, signature: int, operands: Sequence[Array]) -> str:
    return f"all_reduce(op={op!r}) of {describe_arrays(operands, signature)}"


def _local_error(error: Exception) -> Exception:
    """Give a check that failed on another rank the same exception type as it has there."""
    if isinstance(error, PeerFailed):
        kind, _, message = error.notice.partition(": ")
        if kind in ERRORS:
            return ERRORS[kind](f"on rank {error.rank}: {message}")
        return DistributedError(str(error))
    return error
