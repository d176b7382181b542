"""Trying to keep a model's loops and branches in its plan.

Within and after those, no value is known while tracing. Where a shape needs one, the attempt is
dropped: the loop is unrolled, or the branch is decided, by the values at hand.
"""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, TypeVar

from zyxc.errors import ZyxcError
from zyxc.graph.node import Node, ancestors, next_serial
from zyxc.graph.ops import Op
from zyxc.onnx.values import NotKnown
from zyxc.tensor.tracing.recording import thread
from zyxc.tensor.transforms.control import cond, scan, while_loop

T = TypeVar("T")

DIFFERENTIABLE = scan, cond
_allowed = ContextVar[tuple[Any, ...]]("allowed", default=(*DIFFERENTIABLE, while_loop))


class _Reads:
    """The values that tracing reads from now on. Each one ties the plan to that value."""

    def __init__(self) -> None:
        self._marks = [(recording.reads, len(recording.reads)) for recording in thread.open]

    def nodes(self) -> list[Node]:
        return [read.node for reads, start in self._marks[-1:] for read in reads[start:]]

    def forget(self) -> None:
        for reads, start in self._marks:
            del reads[start:]


@contextlib.contextmanager
def allowing(*transforms: Callable[..., Any]) -> Iterator[None]:
    token = _allowed.set(transforms)
    try:
        yield
    finally:
        _allowed.reset(token)


def attempt(transform: Callable[..., Any], *arguments: Any) -> Any:
    """The result of `transform`, or None if its functions need values or change shapes."""
    if transform not in _allowed.get() or any(each.needs_primitives for each in thread.open):
        return None
    reads = _Reads()
    # A real fault of the model is raised again when the caller runs that part by itself.
    with contextlib.suppress(ZyxcError, IndexError, ZeroDivisionError, ValueError, NotKnown):
        result = transform(*arguments)
        if not reads.nodes():
            return result
    reads.forget()
    return None


def speculate(trace: Callable[[], T]) -> T:
    """`trace()`, and once more with no attempts if it read the result of a loop or a branch."""
    reads, start = _Reads(), next_serial()
    result = trace()
    sources = ancestors(reads.nodes(), lambda node: node.serial < start)
    if not any(node.op is Op.CONTROL and node.serial > start for node in sources):
        return result
    reads.forget()
    with allowing():
        return trace()
