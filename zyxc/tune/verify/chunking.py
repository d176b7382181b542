"""Evaluating a program in bounded memory, by computing large values in halves, recursively.

Only the axes that a result keeps are split, so every sum has all its terms at once. A small value
that both halves read whole, such as the row sums under a column's gradient, is computed first.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Generic, TypeVar

import numpy as np

from zyxc.graph.editing import REARRANGING, strip_views
from zyxc.graph.node import Node, ancestors
from zyxc.graph.ops import Op
from zyxc.graph.program import Instruction, Program
from zyxc.graph.transforms.slicing import Span, operand_spans, sliced

Value = TypeVar("Value")

CHUNK = 1 << 20  # elements
# Both halves repeat the work on what they read whole. So they may each be this share of the work,
# or a larger share if some value has more than `_HUGE` elements.
_HALF_SHARE, _HALF_SHARE_IF_HUGE, _HUGE = 0.6, 0.8, 1 << 22
_FREE = REARRANGING | {Op.SLICE, Op.CONSTANT, Op.IOTA}  # NumPy stores nothing for these


class ChunkedProgram(Generic[Value]):
    """`step` evaluates an instruction, and `join` concatenates two values along an axis.

    `step` also gets the position in the program of the instruction that this is a part of.
    """

    def __init__(
        self,
        program: Program,
        step: Callable[[int, Instruction, list[Value]], Value],
        join: Callable[[Value, Value, int], Value],
    ) -> None:
        self._program, self._step, self._join = program, step, join
        self._nodes: list[Node] = []
        for op, operands, shape, dtype, attr in program.instructions:
            sources = tuple(self._nodes[at] for at in operands)
            self._nodes.append(Node(op, sources, shape, dtype, attr))
        self._positions = {node: at for at, node in enumerate(self._nodes)}

    def outputs(self, inputs: Sequence[Value]) -> list[Value]:
        return self._run([self._nodes[at] for at in self._program.outputs], inputs)

    def block(self, inputs: Sequence[Value], output: int, spans: Iterable[Span]) -> Value:
        """A block of one output, computed from only what it depends on."""
        root = self._nodes[self._program.outputs[output]]
        for span in spans:
            (root,) = self._sliced({root: span}, {})
        return self._run([root], inputs)[0]

    def _run(self, roots: Sequence[Node], inputs: Sequence[Value]) -> list[Value]:
        with np.errstate(all="ignore"):
            return self._compute(roots, dict(zip(self._nodes, inputs, strict=False)))

    def _sliced(self, spans: Mapping[Node, Span], known: Mapping[Node, Value]) -> list[Node]:
        parts = sliced(spans.items(), known)
        self._positions |= {part: self._positions[node] for (node, _), part in parts.items()}
        return [parts[wanted] for wanted in spans.items()]

    def _compute(self, roots: Sequence[Node], given: Mapping[Node, Value]) -> list[Value]:
        known = dict(given)
        if axes := _splits(roots, known):
            halves = [
                self._sliced({node: _halves(node, at)[half] for node, at in axes.items()}, known)
                for half in (0, 1)
            ]
            shared = _read_whole([*halves[0], *halves[1]], _unknown(axes, known), known)
            known.update(zip(shared, self._compute(shared, known), strict=True))
            first, second = (self._compute(half, known) for half in halves)
            known.update(zip(axes, map(self._join, first, second, axes.values()), strict=True))
            del first, second
        graph = _unknown(roots, known)
        last_use = {operand: node for node in graph for operand in node.inputs}
        for node in graph:
            instruction = Instruction(node.op, (), node.shape, node.dtype, node.attr)
            operands = [known[operand] for operand in node.inputs]
            known[node] = self._step(self._positions[node], instruction, operands)
            for operand in set(node.inputs).difference(roots):
                if last_use[operand] is node:
                    del known[operand]
        return [known[root] for root in roots]


def _unknown(roots: Iterable[Node], known: Mapping[Node, object]) -> list[Node]:
    return [node for node in ancestors(roots, known.__contains__) if node not in known]


def _halves(node: Node, axis: int) -> tuple[Span, Span]:
    half = node.shape[axis] // 2
    return Span(axis, 0, half), Span(axis, half, node.shape[axis] - half)


def _touched(node: Node) -> list[int]:
    """The sizes of the arrays that evaluating `node` goes through."""
    return [] if node.op in _FREE else [each.size for each in (node, *node.inputs)]


def _read_whole(
    parts: Sequence[Node], originals: Iterable[Node], known: Mapping[Node, object]
) -> list[Node]:
    """The values to store among `originals`, which `parts` read as they are."""
    old = set(originals)
    read = (x for x in ancestors(parts, lambda x: x in old or x in known) if x in old)
    sources = (strip_views(x, _FREE - {Op.CONSTANT, Op.IOTA}, known)[0] for x in read)
    return list(dict.fromkeys(x for x in sources if x.inputs and x not in known))


def _splits(roots: Sequence[Node], known: Mapping[Node, object]) -> dict[Node, int]:
    """The values nearest to `roots` that are worth computing in halves, each with its axis."""
    graph, peaks = _unknown(roots, known), dict[Node, int]()
    for node in graph:
        peaks[node] = max([0, *_touched(node), *(peaks.get(x, 0) for x in node.inputs)])
    wanted, axes = set(roots), {}
    for node in reversed(graph):
        if node in wanted and peaks[node] > CHUNK:
            if (axis := _best_axis(node, known, peaks)) is None:
                wanted.update(node.inputs)
            else:
                axes[node] = axis
    return axes


def _best_axis(node: Node, known: Mapping[Node, object], peaks: Mapping[Node, int]) -> int | None:
    graph = _unknown([node], known)
    # Only a huge value is worth much repeated work, or being computed twice.
    is_huge = max(*_touched(node), 0, *(x.size for x in graph if x.op not in _FREE)) > _HUGE
    share = _HALF_SHARE_IF_HUGE if is_huge else _HALF_SHARE
    allowed, options = share * sum(sum(_touched(x)) for x in graph), []
    for axis, size in enumerate(node.shape):
        if size > 1 and operand_spans(node, span := _halves(node, axis)[0]) is not None:
            half = sliced([(node, span)], known)[node, span]
            shared = _read_whole([half], graph, known)
            own = _unknown([half], {**known, **dict.fromkeys(shared)})
            work = sum(sum(_touched(x)) for x in own)
            stores = max([CHUNK, *(x.size for x in shared)])
            takes_two_passes = any(peaks[x] > CHUNK for x in shared)
            if work <= allowed and (is_huge or not takes_two_passes):
                options.append((stores, takes_two_passes, work, axis))
    return min(options)[-1] if options else None


def largest_chunk(program: Program) -> int:
    """The most elements in any one value that is stored while `program` is evaluated in chunks."""
    sizes = [0]

    def step(_: int, instruction: Instruction, operands: list[int]) -> int:
        size = math.prod(instruction.shape)
        sizes.extend(() if instruction.op in _FREE else (size, *operands))
        return size

    chunked = ChunkedProgram(program, step, lambda first, second, _: first + second)
    inputs = [math.prod(each.shape) for each in program.inputs]
    return max(*chunked.outputs(inputs), *sizes)
