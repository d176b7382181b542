"""Patterns, matches and rewrites, each given by a reference function traced at any sizes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from zyxc.errors import DTypeError, ShapeError
from zyxc.graph import build
from zyxc.graph.dtypes import DType
from zyxc.graph.node import Node, Shape, type_text
from zyxc.graph.program import Program


class Operand(NamedTuple):
    """A tensor argument of a reference."""

    shape: Shape
    dtype: DType


Argument: TypeAlias = Operand | float
# Traces a reference into a program whose inputs are the Operands, in order. It may raise for
# arguments that the reference cannot take.
Tracer: TypeAlias = Callable[[Sequence[Argument]], Program]


@dataclass(frozen=True, eq=False)
class Pattern:
    """What `trace` computes. `example` fixes dtypes and trailing axes; a float is a scalar."""

    name: str
    example: tuple[Argument, ...]
    trace: Tracer

    def __post_init__(self) -> None:
        program, count = self.program, len(self.operands)
        if program.input_count != count or program.updates or not program.outputs or not count:
            raise ValueError(
                f"{self.name!r} must compute one or more tensors from its tensor arguments alone "
                f"and assign nothing, but it has {count} of them, reads {program.input_count} "
                f"tensors, returns {len(program.outputs)} and assigns {len(program.updates)}; "
                "pass every tensor that it reads as an argument"
            )

    @functools.cached_property
    def program(self) -> Program:
        """The reference, traced at the example."""
        return self.trace(self.example)

    @property
    def operands(self) -> list[Operand]:
        return [argument for argument in self.example if isinstance(argument, Operand)]

    def arguments(self, operands: Sequence[Operand], scalars: Sequence[float]) -> list[Argument]:
        """The two kinds of argument, interleaved as in the example, and then any live sizes."""
        tensors, numbers = iter(operands), iter(scalars)
        own = [next(tensors) if isinstance(at, Operand) else next(numbers) for at in self.example]
        return [*own, *tensors]


class Match(NamedTuple):
    """`pattern`, applied to `inputs` and `scalars`, is proven to give `outputs`, but for shapes.

    The reference takes the inputs reshaped to `operands`, which have the ranks of its example.
    """

    pattern: Pattern
    inputs: tuple[Node, ...]
    scalars: tuple[float, ...]
    outputs: tuple[Node, ...]
    operands: tuple[Operand, ...]

    @property
    def arguments(self) -> list[Node]:
        return list(map(build.reshape, self.inputs, (each.shape for each in self.operands)))


@dataclass(frozen=True, eq=False)
class Rewrite:
    """A rule: wherever `pattern` matches, `replacement` of the same arguments is equal to it."""

    pattern: Pattern
    replacement: Tracer

    def __post_init__(self) -> None:
        left, right = (
            [program.instructions[at] for at in program.outputs]
            for program in (self.pattern.program, self.counterpart.program)
        )
        if [(x.shape, x.dtype) for x in left] != [(x.shape, x.dtype) for x in right]:
            same_shapes = [x.shape for x in left] == [x.shape for x in right]
            first, second = (
                ", ".join(type_text(x.shape, x.dtype) for x in xs) for xs in (left, right)
            )
            raise (DTypeError if same_shapes else ShapeError)(
                f"rule {self.pattern.name!r} gives {first} on the left and {second} on the right, "
                "but equal values have one shape and one dtype; correct one side"
            )

    @functools.cached_property
    def counterpart(self) -> Pattern:
        """The right side."""
        return Pattern(self.pattern.name, self.pattern.example, self.replacement)

    @property
    def names(self) -> frozenset[str]:
        return frozenset([self.pattern.name])


def traced(pattern: Pattern, inputs: Sequence[Operand], scalars: Sequence[float]) -> Program | None:
    """Trace the reference at these arguments. None if it raises or its signature changes."""
    try:
        program = pattern.trace(pattern.arguments(inputs, scalars))
    except Exception:  # the reference is user code, and any error means that it does not apply
        return None
    fits = program.input_count == len(inputs) and not program.updates
    return program if fits and len(program.outputs) == len(pattern.program.outputs) else None


def instantiate(program: Program, inputs: Sequence[Node]) -> list[Node]:
    """The outputs of `program` as new nodes over `inputs`."""
    nodes = program.nodes(inputs)
    return [nodes[at] for at in program.outputs]
