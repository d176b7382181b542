"""Functions that a loop calls on every step, traced once and then recorded as single nodes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ParamSpec

from zyxc.graph import build
from zyxc.graph.dtypes import DType
from zyxc.graph.inline import Inline
from zyxc.graph.node import Node
from zyxc.graph.sizes.symbols import Size, symbols_in
from zyxc.tensor.handle import Handle, node_of, view_of, wrap
from zyxc.tensor.tracing.recording import Recording, thread

if TYPE_CHECKING:
    from zyxc.tensor.tensor import Tensor

Arguments = ParamSpec("Arguments")

# For these types, values that trace differently, such as 0.0 and -0.0, have different reprs.
_PLAIN = frozenset({type(None), bool, int, float, str, DType})
_MAX_TRACES = 512


class Subroutine:
    """The traces of one function, which may read no tensor but its arguments and assign none."""

    def __init__(self) -> None:
        self._results: dict[tuple[Any, ...], list[Inline]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Subroutine, ()

    def call(self, function: Callable[..., Sequence[Tensor]], *arguments: Tensor) -> list[Node]:
        """`function(*arguments)`. Python runs it only once for each signature of the arguments."""
        nodes = list(map(node_of, arguments))
        types = tuple([(node.shape, node.dtype) for node in nodes])
        if (results := self._results.get(types)) is None:
            results = self._results[types] = _traced(function, nodes)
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
        nodes, types = [], list[object](kwargs)
        for value in (*args, *kwargs.values()):
            if isinstance(value, Handle):
                nodes.append(node := node_of(value))
                if Size.is_in_use and symbols_in(node.shape):  # A cached trace leaves no guards.
                    return op(*args, **kwargs)
                types.append((node.shape, node.dtype))
            elif _is_plain(value):
                types.append(repr(value))
            else:
                return op(*args, **kwargs)
        if (inline := traces.get(key := (len(args), *types))) is None:
            if (inline := _traced_call(op, args, kwargs, nodes)) is None:
                return op(*args, **kwargs)
            if len(traces) >= _MAX_TRACES:
                traces.clear()
            traces[key] = inline
        return wrap(inline.of(nodes))

    return recorded


def _is_plain(value: Any) -> bool:
    kind = type(value)
    return kind in _PLAIN or (kind in (tuple, list) and _PLAIN.issuperset(map(type, value)))


def _traced_call(
    op: Callable[..., Tensor], args: Sequence[Any], kwargs: dict[str, Any], nodes: list[Node]
) -> Inline | None:
    """None if `op` raises or reads an argument's value; it must then run on the real ones."""

    def on_placeholders(*tensors: Tensor) -> list[Tensor]:
        rest = iter(tensors)
        values = [next(rest) if isinstance(x, Handle) else x for x in (*args, *kwargs.values())]
        return [op(*values[: len(args)], **dict(zip(kwargs, values[len(args) :], strict=True)))]

    try:
        return _traced(on_placeholders, nodes)[0]
    except Exception:
        return None


def _traced(function: Callable[..., Sequence[Tensor]], nodes: list[Node]) -> list[Inline]:
    outer, thread.open = thread.open, []
    recording = Recording(needs_primitives=True)
    try:
        inputs = [build.placeholder(at, node.shape, node.dtype) for at, node in enumerate(nodes)]
        results = function(*map(view_of, inputs))
        assert not recording.reads
        return [Inline(inputs, node_of(result)) for result in results]
    finally:
        recording.stop()
        thread.open = outer
