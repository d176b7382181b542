"""A hook that collects the traces being frozen, for commands that need their tensors too."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from zyxc.plan import Options
from zyxc.tensor.tracing.trace import Trace


class Request(NamedTuple):
    trace: Trace
    options: Options


_open: list[list[Request]] = []


@contextmanager
def noting_requests() -> Iterator[list[Request]]:
    """Inside the block, each freeze in any thread adds to the list before it is planned."""
    _open.append([])
    try:
        yield _open[-1]
    finally:
        _open.pop()


def note_request(trace: Trace, options: Options) -> None:
    if _open:
        _open[-1].append(Request(trace, options))
