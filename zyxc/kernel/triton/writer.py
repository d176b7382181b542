"""Writing one Triton function: nested loops, common subexpressions, and what they cost."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from zyxc.graph.dtypes import DType
from zyxc.kernel.ir.loops import Buffer, Foreign

LANGUAGE = "triton"
ENTRY_POINT = "zyxc_kernel"
# `tl.max` and `tl.min` would drop a NaN.
_HELPERS = """\
INFINITY = tl.constexpr(float("inf"))

@jit
def clamp(x, low, high):
    return tl.minimum(tl.maximum(x, low), high)

@jit
def maximum(a, b):
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)

@jit
def minimum(a, b):
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)
"""
_POINTERS = {DType.Bool: "u8", DType.F32: "fp32", DType.F16: "fp16"}


@dataclass(eq=False)
class Scope:
    """The body of the function, or of a loop."""

    parent: Scope | None = None
    trips: int = 1  # in one program, with those of the loops around it
    lines: list[str] = field(default_factory=list)
    names: dict[str, str] = field(default_factory=dict)  # by their definitions

    @functools.cached_property
    def depth(self) -> int:
        return self.parent.depth + 1 if self.parent else 0


class Block(NamedTuple):
    """A value: a scalar, or a tensor of two axes of which either may be broadcast."""

    name: str
    scope: Scope
    rows: int = 1
    columns: int = 1

    def __str__(self) -> str:
        return self.name


@dataclass
class Work:
    """What one program does."""

    operations: float = 0.0
    multiply_adds: float = 0.0  # in `tl.dot`, weighted by their cost
    loaded_bytes: float = 0.0
    trips: int = 0
    shared_bytes: int = 0
    unrolled: int = 0  # multiply-adds in the `tl.dot`s that have no tensor cores
    accumulators: int = 0  # the most elements in one loop and those around it


class Writer:
    """Puts each definition in the outermost loop that it can be in."""

    def __init__(self) -> None:
        self.root, self.work = Scope(), Work()
        self.read: set[Buffer] = set()
        self.written: set[Buffer] = set()
        self._numbers = itertools.count()

    def fresh(self, stem: str = "v") -> str:
        return f"{stem}{next(self._numbers)}"

    def innermost(self, scopes: Iterable[Scope]) -> Scope:
        return max(scopes, key=lambda scope: scope.depth, default=self.root)

    def define(self, text: str, operands: Sequence[Block] = (), operations: float = 1) -> Block:
        scope = self.innermost(each.scope for each in operands)
        rows = max((each.rows for each in operands), default=1)
        columns = max((each.columns for each in operands), default=1)
        if text not in scope.names:
            scope.names[text] = self.fresh()
            scope.lines.append(f"{scope.names[text]} = {text}")
            self.work.operations += operations * rows * columns * scope.trips
        return Block(scope.names[text], scope, rows, columns)

    def loop(self, parent: Scope, trips: int) -> Iterator[tuple[Scope, Block]]:
        """Yields its scope and its counter once. Lines for `parent` meanwhile go before it."""
        if trips == 1:
            yield parent, Block("0", parent)
            return
        scope, counter = Scope(parent, parent.trips * trips), self.fresh("turn")
        yield scope, self.define(counter, [Block(counter, scope)])
        parent.lines += [f"for {counter} in range({trips}):", *(f"    {x}" for x in scope.lines)]
        self.work.trips += scope.trips

    def function(self, programs: int, warps: int, stages: int, version: str) -> Foreign:
        options = {"num_warps": warps, "num_stages": stages}

        def source(arguments: Sequence[Buffer]) -> str:
            types = {x.name: f"*{_POINTERS.get(x.dtype, x.dtype.name.lower())}" for x in arguments}
            *_, halt = types
            lines = [f"if tl.load({halt}) != 0:", "    return", *self.root.lines]
            return "\n".join(
                [
                    f"# Triton {version}",
                    f"SIGNATURE = {types}",
                    f"OPTIONS = {options}\n",
                    _HELPERS,
                    f"@jit\ndef {ENTRY_POINT}({', '.join(types)}):",
                    *(f"    {line}" for line in lines),
                    "",
                ]
            )

        return Foreign(LANGUAGE, source, self.read, self.written, programs)
