"""Calling a pattern: its reference's ops, with markers that tell the planner where they are."""

from __future__ import annotations

import functools
import math
import numbers
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from zyxc.custom.registration import Registration
from zyxc.custom.tracing import record
from zyxc.egraph import Argument, Operand
from zyxc.egraph.match.patterns import instantiate, traced
from zyxc.errors import DTypeError, ShapeError
from zyxc.graph import build
from zyxc.graph.node import Node, Shape, substitute, type_text
from zyxc.graph.ops import Callee, CallResult, Op
from zyxc.graph.program import Program
from zyxc.graph.sizes.symbols import symbols_in, value_of
from zyxc.graph.transforms.gradients import with_gradient
from zyxc.graph.transforms.slicing import Span, sliced
from zyxc.plan.patterns import registry
from zyxc.plan.patterns.occurrences import at_sizes
from zyxc.plan.patterns.registry import RegisteredPattern
from zyxc.tensor import eager
from zyxc.tensor.handle import Handle, node_of, wrap
from zyxc.tensor.promotion import broadcast_shapes
from zyxc.tensor.tracing.recording import thread
from zyxc.tensor.transforms.custom_gradient import pack, unpack

_SIGNATURES_KEPT = 64


class _Traced(NamedTuple):
    """The reference at one signature. Its nodes keep the markers that gradients need."""

    placeholders: Sequence[Node]
    results: Sequence[Node]
    container: type | None  # what the reference returns its results in
    digest: str


class PatternFunction:
    """A pattern's reference as a function of nodes that have the example's ranks."""

    def __init__(
        self,
        entry: RegisteredPattern,
        reference: Callable[..., Any],
        backward: PatternFunction | None = None,
    ) -> None:
        self.entry, self.backward, self._reference = entry, backward, reference
        self._traces = functools.lru_cache(_SIGNATURES_KEPT)(self._trace)

    def traced(self, inputs: Sequence[Node], scalars: Sequence[float]) -> _Traced:
        arguments = self.entry.pattern.arguments(_operands(inputs), scalars)
        # Each tape needs the guards that tracing leaves on sizes that vary.
        trace = self._trace if symbols_in(arguments) else self._traces
        return trace(tuple(arguments), repr(scalars))  # Text tells 0.0 from -0.0.

    def _trace(self, arguments: Sequence[Argument], _: str) -> _Traced:
        trace, program, container = record(self.entry.name, self._reference, arguments)
        return _Traced(trace.placeholders, trace.results, container, program.digest)

    def __call__(self, inputs: Sequence[Node], scalars: tuple[float, ...]) -> list[Node]:
        placeholders, results, _, digest = self.traced(inputs, scalars)
        outputs = substitute(results, dict(zip(placeholders, inputs, strict=True)))
        if self.backward:
            outputs = _with_backward(self.backward, inputs, scalars, outputs)
        if symbols_in([x.shape for x in inputs]):
            examples = [build.placeholder(0, *each) for each in at_sizes(_operands(inputs))]
            digest = self.traced(examples, scalars).digest
        callee = Callee(self.entry.name, digest, scalars, self.entry.is_forced)
        batched = functools.partial(self._batched, scalars)
        return [
            Node(Op.CALL_SITE, (y, *inputs), y.shape, y.dtype, CallResult(callee, at, batched))
            for at, y in enumerate(outputs)
        ]

    def _batched(
        self, scalars: tuple[float, ...], size: int, inputs: Sequence[Node], mapped: Sequence[bool]
    ) -> dict[int, Node]:
        """The results for a batch, from one call with the batch folded into the first axis."""
        members = [
            Operand(x.shape[is_mapped:], x.dtype)
            for x, is_mapped in zip(inputs, mapped, strict=True)
        ]
        given = {at for at, is_mapped in enumerate(mapped) if is_mapped}
        rows = members[min(given)].shape[:1]
        alike = {at for at, member in enumerate(members) if member.shape[:1] == rows}
        for folded in (given, alike) if rows and given <= alike else ():
            exact, count = at_sizes(members), max(2, *map(value_of, rows))
            if positions := self._row_parallel(exact, scalars, folded, count):
                wide = [
                    _fold(build.expand(x, (size, *members[at].shape)), 2) if at in folded else x
                    for at, x in enumerate(inputs)
                ]
                outputs = self(wide, scalars)
                return {at: _unfold(outputs[at], (size, *rows)) for at in positions}
        return {}

    def _row_parallel(
        self, inputs: Sequence[Operand], scalars: Sequence[float], folded: set[int], rows: int
    ) -> list[int]:
        """The outputs for which the second half of the rows is the reference of the second half."""
        half, both = (self.with_rows(inputs, scalars, folded, n) for n in (rows, 2 * rows))
        if not (half and both):
            return []
        nodes, span = both.nodes(), Span(0, rows, rows)
        leaves = nodes[: len(inputs)]
        halves = [build.narrow(x, *span) if at in folded else x for at, x in enumerate(leaves)]
        found = []
        for position, own in enumerate(instantiate(half, halves)):
            if (whole := nodes[both.outputs[position]]).shape[:1] == (2 * rows,):
                part = sliced([(whole, span)], leaves)[whole, span]
                if len(set(Program.capture(leaves, [own, part]).outputs)) == 1:  # merged by CSE
                    found.append(position)
        return found

    def with_rows(
        self, inputs: Sequence[Operand], scalars: Sequence[float], at: Collection[int], rows: int
    ) -> Program | None:
        """The reference, with another size for the first axis of the inputs `at`."""
        resized = [
            x._replace(shape=(rows, *x.shape[1:])) if slot in at else x
            for slot, x in enumerate(inputs)
        ]
        return traced(self.entry.pattern, resized, scalars)


def _with_backward(
    backward: PatternFunction,
    inputs: Sequence[Node],
    scalars: tuple[float, ...],
    outputs: Sequence[Node],
) -> list[Node]:
    """`outputs`, with a call of `backward` as their gradient."""
    floats = {str(at): y for at, y in enumerate(outputs) if y.dtype.is_float}

    def rule(cotangent: Node, _: Node, *sources: Node) -> list[Node | None]:
        gradients = iter(backward([*sources, *unpack(cotangent, floats).values()], scalars))
        return [next(gradients) if x.dtype.is_float else None for x in sources]

    marked = unpack(with_gradient(pack(list(floats.values())), inputs, rule), floats)
    return [marked.get(str(at), y) for at, y in enumerate(outputs)]


class PatternHandle(Registration):
    """A registered pattern. Calling it computes the reference, at a place that needs no match."""

    def __init__(self, function: PatternFunction) -> None:
        entries = [each.entry for each in (function, function.backward) if each]
        super().__init__((entry.name for entry in entries), lambda: registry.remove(*entries))
        self._function = function

    def __call__(self, *arguments: Any) -> Any:
        """Leading axes are folded into the first axis of the example, and unfolded in results."""
        function = self._function
        given, scalars = self._checked(arguments)
        inputs, leading, folded = self._folded(given)
        try:
            container = function.traced(inputs, scalars).container
        except Exception as error:
            types = ", ".join(type_text(x.shape, x.dtype) for x in inputs)
            error.add_note(
                f"zyxc was calling {function.entry.name!r} at its example's ranks: {types}"
            )
            raise
        outputs = function(inputs, scalars)
        if folded:
            # An output may be as long as the rows by chance, so see whether it grows with them.
            rows = math.prod(leading)
            grown = function.with_rows(_operands(inputs), scalars, folded, rows + 1)
            for at, y in enumerate(outputs):
                is_fixed = grown and grown.instructions[grown.outputs[at]].shape[:1] == (rows,)
                if y.shape[:1] == (rows,) and not is_fixed:
                    outputs[at] = _unfold(y, leading)
        tensors = list(map(wrap, outputs))
        if not thread.open:  # One kernel computes them all.
            eager.defer_together(tensors)
        return container(tensors) if container else tensors[0]

    def _checked(self, arguments: Sequence[Any]) -> tuple[list[Node], tuple[float, ...]]:
        name, example = self._function.entry.name, self._function.entry.pattern.example
        if len(arguments) != len(example):
            raise TypeError(
                f"pattern {name!r} got {len(arguments)} arguments; "
                f"give {len(example)}, as its example has"
            )
        nodes, scalars = [], []
        for at, (given, model) in enumerate(zip(arguments, example, strict=True)):
            if not isinstance(model, Operand):
                if not isinstance(given, numbers.Real) or isinstance(given, bool):
                    raise _wrong_argument(name, at, given, "a Python float")
                scalars.append(float(given))
            elif isinstance(given, Handle) and given.dtype is model.dtype:
                nodes.append(node_of(given))
            else:
                raise _wrong_argument(name, at, given, f"a tensor of {model.dtype}")
        return nodes, tuple(scalars)

    def _folded(self, given: Sequence[Node]) -> tuple[list[Node], Shape, list[int]]:
        """The inputs at the example's ranks, the leading shape, and which inputs have its rows."""
        name, models = self._function.entry.name, self._function.entry.pattern.operands
        inputs, leads = list(given), dict[int, Shape]()
        for at, (x, model) in enumerate(zip(given, models, strict=True)):
            count = len(x.shape) - len(model.shape) + 1
            if count < 0 or (x.shape and not model.shape):
                raise ShapeError(
                    f"pattern {name!r} got {type_text(x.shape, x.dtype)} where its example has "
                    f"{type_text(*model)}; only the example's first axis may be any number of axes"
                )
            if count != 1:
                leads[at] = x.shape[:count]
        try:
            leading = broadcast_shapes(name, list(leads.values()))
        except ShapeError:
            shapes = ", ".join(map(str, leads.values()))
            raise ShapeError(
                f"pattern {name!r} cannot fold the leading axes {shapes} into one, "
                "since they do not broadcast; reshape the arguments"
            ) from None
        folded = [at for at in leads if math.prod(leads[at]) != 1] or list(leads)
        for at, own in leads.items():
            lead = leading if at in folded else own
            whole = build.expand(given[at], (*lead, *given[at].shape[len(own) :]))
            inputs[at] = _fold(whole, len(lead))
        return inputs, leading, folded


def _wrong_argument(name: str, position: int, given: Any, wanted: str) -> DTypeError:
    found = f"a tensor of {given.dtype}" if isinstance(given, Handle) else type(given).__name__
    return DTypeError(
        f"argument {position} of pattern {name!r} is {found}; give {wanted}, as its example has"
    )


def _operands(nodes: Sequence[Node]) -> list[Operand]:
    return [Operand(node.shape, node.dtype) for node in nodes]


def _fold(x: Node, count: int) -> Node:
    return build.reshape(x, (math.prod(x.shape[:count]), *x.shape[count:]))


def _unfold(x: Node, leading: Shape) -> Node:
    return build.reshape(x, (*leading, *x.shape[1:]))
