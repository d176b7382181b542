"""Narrow weights: arrays that are stored as a few small parts, and decoded where they are used."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

from zyxc.graph import build
from zyxc.graph.dtypes import Array, DType
from zyxc.graph.host.memory import Contents, Resident
from zyxc.graph.interpreter import interpret
from zyxc.graph.node import Node, Shape, TensorType
from zyxc.graph.program import Instruction, Program

Formula: TypeAlias = Callable[..., Node]


class Encoded(Resident):
    """`formula` of its parts, reshaped and cast. A plan takes the parts, and fuses the formula.

    Code that does not know this class calls `np.asarray`, and so gets a decoded copy.
    """

    def __init__(
        self,
        shape: Shape,
        dtype: DType,
        formula: Formula,
        types: Sequence[TensorType],
        read_parts: Callable[[], Sequence[Array]],
    ) -> None:
        super().__init__(shape, dtype)
        self.formula, self.types, self._result = formula, types, dtype
        self._read_parts = read_parts

    @functools.cached_property
    def parts(self) -> Sequence[Array]:
        parts = self._read_parts()
        self._read_parts = lambda: parts  # This lets go of their file.
        return parts

    def decoded(self, inputs: list[Node]) -> Node:
        """Its value, from placeholders for its parts, which are added to `inputs`."""
        parts = [build.placeholder(at, *each) for at, each in enumerate(self.types, len(inputs))]
        inputs += parts
        return build.cast(build.reshape(self.formula(*parts), self.shape), self._result)

    def read(self) -> Array:
        value = self.decoded(inputs := list[Node]())
        return interpret(Program.capture(inputs, [value]), list(self.parts))[0]

    @functools.cached_property
    def whole(self) -> Array:
        """For a plan that takes it as an input, again and again."""
        return self.read()


def encoding_of(node: Node) -> Encoded | None:
    value = build.strip_aliases(node).value
    return value if isinstance(value, Encoded) else None


def decoding(
    old: Sequence[Node | Instruction], values: Sequence[object]
) -> tuple[list[Node], list[Node]]:
    """Placeholders with parts in place of the encoded `values`, and what stands for each `old`."""
    inputs, stand_ins = list[Node](), []
    for node, value in zip(old, values, strict=True):
        if isinstance(value, Encoded):
            stand_ins.append(value.decoded(inputs))
        else:
            inputs.append(build.placeholder(len(inputs), node.shape, node.dtype))
            stand_ins.append(inputs[-1])
    return inputs, stand_ins


def with_decoding(program: Program, given: Sequence[Contents]) -> tuple[Program, list[Contents]]:
    """A program without state, and its inputs, with parts in place of those that are encoded."""
    inputs, stand_ins = decoding(program.inputs, given)
    nodes = program.nodes(stand_ins)
    program = program.rebuilt(nodes, inputs, [nodes[at] for at in program.outputs], {}, ())
    return program, [
        x for each in given for x in (each.parts if isinstance(each, Encoded) else [each])
    ]


def blocks_in(shape: Shape, weights: int) -> Shape:
    """Blocks of `weights` run along the last axis, or if they do not fit it, through the rows."""
    if shape[-1] % weights:
        return shape[0], math.prod(shape[1:]) // weights
    return *shape[:-1], shape[-1] // weights


def spread_floats(part: Node, shape: Shape) -> Node:
    """In F32, and repeated along the axes of `shape` that follow its own."""
    return build.spread(build.cast(part, DType.F32), range(len(part.shape), len(shape)), shape)


def nibbles(packed: Node) -> Node:
    """The low halves of the bytes along the last axis, and then the high ones."""
    *outer, width = packed.shape
    shape, axis = (*outer, 2, width), len(outer)
    words = build.spread(build.cast(packed, DType.I32), [axis], shape)
    return (words >> build.iota(shape, axis, DType.I32) * 4) & 15


def scaled_bytes(values: Node, scales: Node) -> Node:
    return build.cast(values, DType.F32) * spread_floats(scales, values.shape)


def scaled_nibbles(packed: Node, scales: Node) -> Node:
    # The low bits of the float 2**23 count ones, so setting them converts with no instruction.
    steps = build.bitcast(nibbles(packed) | 0x4B000000, DType.F32) - (2**23 + 8)
    return steps * spread_floats(scales, steps.shape)
