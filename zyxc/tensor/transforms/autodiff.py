"""`grad`, `vjp`, `jvp` and their relatives, as in JAX."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from zyxc.errors import DTypeError, ShapeError
from zyxc.graph import build
from zyxc.graph.control import parameter_like
from zyxc.graph.dtypes import DType
from zyxc.graph.node import Node, ancestors, next_serial, type_text
from zyxc.graph.ops import Op
from zyxc.graph.transforms.batching import Batcher, move_axis
from zyxc.graph.transforms.gradients import as_seed, backpropagate
from zyxc.graph.transforms.tangents import push_forward
from zyxc.tensor import eager
from zyxc.tensor.handle import Handle, view_of
from zyxc.tensor.tracing.recording import thread
from zyxc.tensor.transforms.leaves import leaves_of, map_tree, nodes_of, require_alike
from zyxc.tensor.transforms.staging import finished, recorded
from zyxc.tensor.unused_gradient import UnusedGradient

Nodes: TypeAlias = Mapping[str, Node]
Argnums: TypeAlias = int | Sequence[int]


class _Call:
    """One call of a function, recorded so that derivatives can go through it either way.

    A module among the `primals` stands for the list of its parameters.
    """

    def __init__(self, name: str, function: Callable[[Any], Any], primals: Any) -> None:
        self.primals = map_tree(_parameters_of, primals, "argument")
        with recorded() as self._recording:
            # Aliases tell an argument from the same tensor closed over, or given twice.
            aliases = {at: build.alias(x) for at, x in nodes_of(primals, "argument").items()}
            self.inputs = nodes_of(self.primals, "argument") | aliases
            for at, node in self.inputs.items():
                if not node.dtype.is_float:
                    raise DTypeError(
                        f"{name} differentiates floats, but {at} is "
                        f"{type_text(node.shape, node.dtype)}; cast it, or close over it"
                    )
            given = map_tree(
                lambda at, x: view_of(aliases[at]) if at in aliases else x, primals, "argument"
            )
            self.result = function(given)
            self.outputs = nodes_of(self.result, "result")
        self._history = self._recording.subgraph(self.outputs.values())[1]
        self._assigned = list(self._recording.assigned().values())

    @contextlib.contextmanager
    def _resumed(self) -> Iterator[None]:
        """Gradient rules are written with tensor ops, which must be recorded and left lazy."""
        self._recording.resume()
        try:
            yield
        finally:
            self._recording.stop()

    def pull(self, cotangents: Nodes) -> dict[str, Node]:
        floats = ((self.outputs[at], g) for at, g in cotangents.items() if g.dtype.is_float)
        began, ends = next_serial(), list[tuple[int, int]]()
        with self._resumed():
            seeds = [(output, as_seed(cotangent)) for output, cotangent in floats]
            totals = backpropagate(seeds, self.inputs.values(), self._history, ends)
        for recording in thread.open:
            recording.lines.note_gradient(began, ends)
        return {at: totals.get(x) or x.like(0) for at, x in self.inputs.items()}

    def push(self, tangents: Nodes) -> dict[str, Node]:
        with self._resumed():
            found = push_forward({self.inputs[at]: x for at, x in tangents.items()}, self._history)
        return {at: found.get(y) or y.like(0) for at, y in self.outputs.items()}

    def returning(self, tree: Any) -> Any:
        """Off a tape, all of `tree` is computed together, and with what the call assigned."""
        if not thread.open:
            tensors = [x for x in leaves_of(tree, "").values() if isinstance(x, Handle)]
            eager.defer_together([*tensors, *self._assigned])
            eager.flush_collectives(tensors)
        return tree

    @property
    def value(self) -> Any:
        return finished(self.result, "result", self.outputs)


def _parameters_of(_: str, leaf: Any) -> Any:
    return list(leaf.get_params()) if hasattr(leaf, "get_params") else leaf


def _call(
    name: str, f: Callable[..., Any], argnums: Argnums, args: Sequence[Any], kwargs: Any
) -> _Call:
    """The call `f(*args, **kwargs)`, as a function of the arguments at `argnums`."""
    numbers = [argnums] if isinstance(argnums, int) else list(argnums)
    positions = {at % len(args) for at in numbers if -len(args) <= at < len(args)}
    if len(positions) < len(numbers):
        raise ValueError(
            f"{name}: argnums={argnums} must name different positional arguments, "
            f"and the call has {len(args)}"
        )

    def function(chosen: Any) -> Any:
        given = list(args)
        for at, value in zip(
            numbers, [chosen] if isinstance(argnums, int) else chosen, strict=True
        ):
            given[at] = value
        return f(*given, **kwargs)

    primals = args[argnums] if isinstance(argnums, int) else tuple(args[at] for at in numbers)
    return _Call(name, function, primals)


def value_and_grad(
    f: Callable[..., Any], argnums: Argnums = 0, has_aux: bool = False
) -> Callable[..., tuple[Any, Any]]:
    """A function that gives `f`'s scalar result, and its gradient for the arguments at `argnums`.

    With `has_aux`, `f` returns that scalar and something else, and the value is the pair.
    """

    @functools.wraps(f)
    def both(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        call, path = _call("grad", f, argnums, args, kwargs), "result[0]" if has_aux else "result"
        target = call.outputs.get(path)
        if target is None or target.shape or not target.dtype.is_float:
            found = type_text(target.shape, target.dtype) if target else type(call.result).__name__
            raise (ShapeError if target and target.shape else DTypeError)(
                f"grad needs {path} to be a float scalar, got {found}; sum it, or use jacobian"
            )
        nodes = call.pull({path: target.like(1)})
        gradient = finished(call.primals, "argument", nodes)
        for at, leaf in leaves_of(gradient, "argument").items():
            if at in nodes and nodes[at].op is Op.CONSTANT:  # The seed did not reach it.
                leaf.__class__ = UnusedGradient
        return call.returning((call.value, gradient))  # type: ignore[no-any-return]

    return both


def grad(f: Callable[..., Any], argnums: Argnums = 0, has_aux: bool = False) -> Callable[..., Any]:
    """A function that gives the gradient of `f`'s scalar result for the arguments at `argnums`.

    >>> import zyxc
    >>> zyxc.grad(lambda x: (x * x).sum())(zyxc.Tensor([1.0, 2.0])).tolist()
    [2.0, 4.0]
    """
    both = value_and_grad(f, argnums, has_aux)

    @functools.wraps(f)
    def gradient(*args: Any, **kwargs: Any) -> Any:
        value, found = both(*args, **kwargs)
        return (found, value[1]) if has_aux else found

    return gradient


def vjp(f: Callable[..., Any], *primals: Any) -> tuple[Any, Callable[[Any], tuple[Any, ...]]]:
    """`f(*primals)`, and a function from a cotangent of that to one for each of the primals."""
    call = _Call("vjp", lambda given: f(*given), primals)

    def pullback(cotangent: Any) -> Any:
        floats = {at: y for at, y in call.outputs.items() if y.dtype.is_float}
        given = nodes_of(cotangent, "result", floats)
        given = {at: g for at, g in given.items() if at in floats or at not in call.outputs}
        rule = "vjp: a cotangent must be like the result"
        require_alike(rule, floats, given, ("in the result", "in the cotangent"))
        return finished(call.primals, "argument", call.pull(given))

    return call.returning(call.value), pullback


def jvp(f: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
    """`f(*primals)`, and its derivative in the direction of `tangents`."""
    if not (isinstance(primals, tuple | list) and isinstance(tangents, tuple | list)):
        raise DTypeError("jvp takes tuples of primals and tangents; write jvp(f, (x,), (t,))")
    call = _Call("jvp", lambda given: f(*given), tuple(primals))
    given = nodes_of(tuple(tangents), "argument", call.inputs)
    rule = "jvp: the tangents must be like the primals"
    require_alike(rule, call.inputs, given, ("in the primals", "in the tangents"))
    derivative = finished(call.result, "result", call.push(given))
    return call.returning((call.value, derivative))  # type: ignore[no-any-return]


def jacobian(f: Callable[..., Any], argnums: Argnums = 0) -> Callable[..., Any]:
    """A function that gives, for each result of `f` and each argument, all partial derivatives.

    Their axes are the result's and then the argument's. It takes them in reverse mode.
    """
    return _jacobian(f, argnums, is_forward=False)


def hessian(f: Callable[..., Any], argnums: Argnums = 0) -> Callable[..., Any]:
    """A function that gives the second derivatives of `f`, by forward mode over reverse mode."""
    return _jacobian(jacobian(f, argnums), argnums, is_forward=True)


def _jacobian(f: Callable[..., Any], argnums: Argnums, is_forward: bool) -> Callable[..., Any]:
    @functools.wraps(f)
    def derivatives(*args: Any, **kwargs: Any) -> Any:
        call = _call("jacobian", f, argnums, args, kwargs)
        linear, seeded = (call.push, call.inputs) if is_forward else (call.pull, call.outputs)
        images = {at: _on_basis(linear, at, node) for at, node in seeded.items()}

        def block(output: str, argument: str) -> Node:
            rows = images[argument][output] if is_forward else images[output][argument]
            rows = move_axis(rows, 0, len(rows.shape) - 1) if is_forward else rows
            return build.reshape(rows, call.outputs[output].shape + call.inputs[argument].shape)

        def blocks(output: str, leaf: Any) -> Any:
            if output not in call.outputs:
                return leaf
            return finished(call.primals, "argument", {at: block(output, at) for at in call.inputs})

        return call.returning(map_tree(blocks, call.result, "result"))

    return derivatives


def _on_basis(linear: Callable[[Nodes], Nodes], path: str, like: Node) -> dict[str, Node]:
    """What `linear` gives for each unit vector at `path`, along a new first axis."""
    unit, square = parameter_like(like), (like.size, like.size)
    images = linear({path: unit})
    diagonal = build.iota(square, 0, DType.I64).equals(build.iota(square, 1, DType.I64))
    basis = build.reshape(build.cast(diagonal, like.dtype), (like.size, *like.shape))
    history = ancestors(images.values(), lambda node: node.serial < unit.serial)
    batch = Batcher(like.size, {unit: basis}).run(history)
    return {at: batch.full(image) for at, image in images.items()}
