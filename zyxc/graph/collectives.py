"""`all_reduce` in the graph: a host call that joins its operands into one flat bucket, and combines
that with the other ranks' buckets.

It is the one instruction with an effect. None is merged, dropped or repeated, and they run in the
order of the trace, because every other rank is counting on exactly these.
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
from zyxc.graph.node import Node, form
from zyxc.graph.ops import Call
from zyxc.ranks.intent import Intent, PeerFailed
from zyxc.ranks.world import peers

if TYPE_CHECKING:
    from zyxc.ranks.progress import Conversation, Job

ALL_REDUCE = "all_reduce"
OPS = ("sum", "mean", "max", "min")  # Saved tapes know them by position.
_FORMS_SHOWN = 8


def signature_of(nodes: Sequence[Node], part: int = 0) -> int:
    """A name for the forms of a whole list, and for which `part` of it a bucket holds."""
    return zlib.crc32(" ".join(form(node.shape, node.dtype) for node in nodes).encode(), part)


def bucket(operands: Sequence[Node], op: str, signature: int) -> Node:
    """The operands share a dtype, which is not F16 or BF16, and none is empty."""
    shape = (sum(operand.size for operand in operands),)
    return build.call(ALL_REDUCE, operands, shape, operands[0].dtype, OPS.index(op), signature, 0)


def is_collective(attr: Any) -> bool:
    """Whether a node or an instruction with this attribute is a bucket."""
    return type(attr) is Call and attr.routine == ALL_REDUCE


def in_turn(call: Call, turn: int) -> Call:
    """The attribute of a program's collective number `turn`, which equals no other's."""
    return Call(ALL_REDUCE, (*call.parameters[:2], turn))


def listed(arrays: Sequence[Array], signature: int) -> str:
    forms = [form(array.shape, as_dtype(array.dtype)) for array in arrays[:_FORMS_SHOWN]]
    more = len(arrays) - len(forms)
    return ", ".join(forms) + f" and {more} more" * (more > 0) + f" (signature {signature:08x})"


class Exchange:
    """The collectives of one run of a program. If the run fails on one rank, it fails on all."""

    def __init__(self, count: int) -> None:
        self._peers = peers()
        self._unsent = count
        self._jobs: list[Job[None]] = []
        self._error: Exception | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        """Tell the others if this run has raised, without waiting for them to listen."""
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
            shown = functools.partial(_described, op, signature, operands)
            intent = Intent(f"{op} {signature} {result.dtype} {result.size}", shown)
            return self.begin(self._peers.all_reduce(intent, result, op))
        return 0

    def wait(self, ticket: int) -> None:
        if self._peers:
            self._peers.progress.finish(self._jobs[ticket])
        if self._error:
            raise _as_own(self._error) from None

    def drain(self) -> None:
        """Wait until MPI has done with the memory of a run that raised."""
        if self._peers and self._jobs and not self._jobs[-1].is_done:
            self._peers.progress.finish(self._jobs[-1])

    def begin(self, conversation: Conversation[None]) -> int:
        """Queue a conversation behind the run's others, and return its ticket."""

        def unless_broken() -> Conversation[None]:
            # All ranks learn of a failure at one roll call, and drop the rest of their runs there.
            try:
                if not self._error:
                    yield from conversation
            except Exception as error:
                self._error = error

        assert self._peers
        self._jobs.append(self._peers.progress.begin(unless_broken()))
        return len(self._jobs) - 1


def pack(operands: Sequence[Array], result: Array) -> None:
    np.concatenate([operand.reshape(-1) for operand in operands], out=result)


def _described(op: str, signature: int, operands: Sequence[Array]) -> str:
    return f"all_reduce(op={op!r}) of {listed(operands, signature)}"


def _as_own(error: Exception) -> Exception:
    """A check that failed on another rank raises the same type here, for one `except` to catch."""
    if isinstance(error, PeerFailed):
        kind, _, message = error.notice.partition(": ")
        if kind in ERRORS:
            return ERRORS[kind](f"on rank {error.rank}: {message}")
        return DistributedError(str(error))
    return error
