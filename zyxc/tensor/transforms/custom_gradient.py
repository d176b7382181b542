"""`@custom_gradient`: a function that brings its own gradient."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from zyxc.errors import DTypeError, TapeError
from zyxc.graph import build
from zyxc.graph.control import parameter_like
from zyxc.graph.dtypes import DType
from zyxc.graph.editing import rebuild
from zyxc.graph.node import Node, ancestors, substitute
from zyxc.graph.transforms.gradients import with_gradient
from zyxc.tensor.handle import Handle, node_of
from zyxc.tensor.tracing.recording import thread
from zyxc.tensor.transforms.leaves import leaves_of, nodes_of, require_alike
from zyxc.tensor.transforms.staging import Staged, finished, recorded, with_parameters


def custom_gradient(f: Callable[..., tuple[Any, Callable[[Any], Any]]]) -> Callable[..., Any]:
    """`f` returns its value, and a function from that value's gradient to each argument's.

    >>> import zyxc
    >>> @zyxc.custom_gradient
    ... def rounded(x):
    ...     return x.round(), lambda g: (g,)
    >>> zyxc.grad(lambda x: rounded(x) * 3)(zyxc.Tensor(0.7)).item()
    3.0
    """

    @functools.wraps(f)
    def with_own_gradient(*args: Any, **kwargs: Any) -> Any:
        if not thread.open:
            return _value_and_rule(f(*args, **kwargs))[0]
        with recorded() as recording:
            tensors = leaves_of(args, "argument").items()
            inputs = {at: build.alias(node_of(x)) for at, x in tensors if isinstance(x, Handle)}
            value, backward = _value_and_rule(
                f(*with_parameters(args, "argument", inputs), **kwargs)
            )
            outputs = {at: y for at, y in nodes_of(value, "result").items() if y.dtype.is_float}
        if not outputs:
            return value
        packed = pack(list(outputs.values()))
        cotangent: Node

        def run_backward() -> dict[str, Node]:
            nonlocal cotangent
            cotangent = parameter_like(packed)
            return _gradients(
                backward(finished(value, "result", unpack(cotangent, outputs))), args, inputs
            )

        rule = Staged("custom_gradient", run_backward)
        if rule.state:
            raise TapeError(
                "custom_gradient: a gradient cannot assign or draw; do that in the function"
            )
        # What the function closes over gets its ordinary gradient, through this copy.
        cut = {node: build.detach(node) for node in inputs.values()}
        history = (x for x in ancestors([packed], recording.is_boundary) if x not in cut)
        plain = rebuild([x for x in history if not recording.is_boundary(x)], lambda _, x: x, cut)
        sources = [plain.get(packed, packed), *(inputs[at] for at in rule.results)]

        def gradients(g: Node, _: Node, *given: Node) -> list[Node]:
            bound = dict(zip(rule.captured, given[len(sources) :], strict=True)) | {cotangent: g}
            return [g, *substitute(rule.results.values(), bound)]

        marked = with_gradient(sources[0], [*sources, *rule.captured.values()], gradients)
        return finished(value, "result", unpack(marked, outputs))

    return with_own_gradient


def _value_and_rule(result: Any) -> tuple[Any, Callable[[Any], Any]]:
    if not (isinstance(result, tuple) and len(result) == 2 and callable(result[1])):
        raise DTypeError(
            "a function under custom_gradient must return its value and a function; "
            "write `return value, lambda g: (...)`"
        )
    return result


def _gradients(returned: Any, args: Sequence[Any], inputs: Mapping[str, Node]) -> dict[str, Node]:
    """There is one for each argument, or for each that holds a tensor. None stands for zeros."""
    holders = [
        at for at in range(len(args)) if any(x.startswith(f"argument[{at}]") for x in inputs)
    ]
    parts = list(returned) if isinstance(returned, tuple | list) else [returned]
    if len(parts) not in (len(args), len(holders)):
        raise DTypeError(
            f"custom_gradient: the function has {len(args)} positional arguments, but got "
            f"{len(parts)} gradients; return a tuple with one for each, or None"
        )
    positions = range(len(args)) if len(parts) == len(args) else holders
    given = nodes_of(
        {at: x for at, x in zip(positions, parts, strict=True) if at in holders}, "argument", inputs
    )
    given = {at: g for at, g in given.items() if at not in inputs or inputs[at].dtype.is_float}
    expected = {at: x for at, x in inputs.items() if at in given}
    rule = "custom_gradient: a gradient must be like its argument"
    require_alike(rule, expected, given, ("in the call", "in the gradient"))
    return given


def pack(outputs: Sequence[Node]) -> Node:
    """Several results as one value, so that the rule gets all their gradients at once."""
    if len(outputs) == 1:
        return outputs[0]
    dtypes = {y.dtype for y in outputs}
    dtype = dtypes.pop() if len(dtypes) == 1 else DType.F64 if DType.F64 in dtypes else DType.F32
    return build.concat([build.cast(build.reshape(y, (y.size,)), dtype) for y in outputs], 0)


def unpack(packed: Node, outputs: Mapping[str, Node]) -> dict[str, Node]:
    if len(outputs) == 1:
        return dict.fromkeys(outputs, packed)
    starts = itertools.accumulate((y.size for y in outputs.values()), initial=0)
    return {
        at: build.reshape(build.cast(build.narrow(packed, 0, start, y.size), y.dtype), y.shape)
        for (at, y), start in zip(outputs.items(), starts, strict=False)
    }
