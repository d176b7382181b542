"""Functions that a loop calls on every step, traced once and then recorded as single nodes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ParamSpec

from zyxc.graph import build
from zyxc.graph.dtypes import DType
from zyxc.graph.inline import Inline
from zyxc.graph.node import Node
from zyxc.tensor.handle import Handle, node_of, view_of, wrap
from zyxc.tensor.recording import Recording, thread

if TYPE_CHECKING:
    from zyxc.tensor.tensor import Tensor

Arguments = ParamSpec("Arguments")

# The repr of each of these tells it from every value that could trace differently, as -0.0 does.
_PLAIN = frozenset({type(None), bool, int, float, str, DType})
_TRACES_KEPT = 512


class Subroutine:
    """The traces of one function, which may read no tensor but its arguments and assign none."""

    def __init__(self) -> None:
        self._results: dict[tuple[Any, ...], list[Inline]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Subroutine, ()

    def call(self, function: Callable[..., Sequence[Tensor]], *arguments: Tensor) -> list[Node]:
        """`function(*arguments)`. Python runs it only once for each form of the arguments."""
        nodes = list(map(node_of, arguments))
        forms = tuple([(node.shape, node.dtype) for node in nodes])
        if (results := self._results.get(forms)) is None:
            results = self._results[forms] = _traced(function, nodes)
        return [result.of(nodes) for result in results]


def composite(op: Callable[Arguments, Tensor]) -> Callable[Arguments, Tensor]:
    """`op` as one node on a tape, and one for each gradient, however many primitives it has.

    It may not assign, draw or check, nor use a tensor or a setting other than its arguments.
    """
    traces: dict[tuple[Any, ...], Inline] = {}

    @functools.wraps(op)
    def recorded(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Tensor:
        if not thread.open or any(recording.needs_primitives for recording in thread.open):
            return op(*args, **kwargs)
        nodes, forms = [], list[object](kwargs)
        for value in (*args, *kwargs.values()):
            if isinstance(value, Handle):
                nodes.append(node := node_of(value))
                forms.append((node.shape, node.dtype))
            elif _is_plain(value):
                forms.append(repr(value))
            else:
                return op(*args, **kwargs)
        if (inline := traces.get(key := (len(args), *forms))) is None:
            if (inline := _traced_call(op, args, kwargs, nodes)) is None:
                return op(*args, **kwargs)
            if len(traces) >= _TRACES_KEPT:
                traces.clear()
            traces[key] = inline
        return wrap(inline.of(nodes))

    return recorded


def _is_plain(value: Any) -> bool:
    kind = type(value)
    return kind in _PLAIN or (kind in (tuple, list) and _PLAIN.issuperset(map(type, value)))


def _traced_call(
    op: Callable[..., Tensor], args: Sequence[Any], kwargs: dict[str, Any], models: list[Node]
) -> Inline | None:
    """None if `op` refuses its arguments or reads one as a number, which takes the real ones."""

    def on_stand_ins(*tensors: Tensor) -> list[Tensor]:
        waiting = iter(tensors)
        values = [next(waiting) if isinstance(x, Handle) else x for x in (*args, *kwargs.values())]
        return [op(*values[: len(args)], **dict(zip(kwargs, values[len(args) :], strict=True)))]

    try:
        return _traced(on_stand_ins, models)[0]
    except Exception:
        return None


def _traced(function: Callable[..., Sequence[Tensor]], models: list[Node]) -> list[Inline]:
    outer, thread.open = thread.open, []
    recording = Recording(needs_primitives=True)
    try:
        inputs = [build.placeholder(at, node.shape, node.dtype) for at, node in enumerate(models)]
        results = function(*map(view_of, inputs))
        assert not recording.reads
        return [Inline(inputs, node_of(result)) for result in results]
    finally:
        recording.stop()
        thread.open = outer
