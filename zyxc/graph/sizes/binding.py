"""Giving a program's symbols values: from its inputs' shapes, and into its instructions."""

from __future__ import annotations

import functools
import linecache
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from zyxc.errors import ShapeError
from zyxc.graph.control import Cond, Loop, parameter_like
from zyxc.graph.dtypes import to_bits
from zyxc.graph.node import Node, Shape, ancestors
from zyxc.graph.ops import Op, Pad, Slice
from zyxc.graph.program import Control, Instruction, Program
from zyxc.graph.sizes.symbols import Guard, Size, Symbol, most, now, symbols_in, value_of

Values = Mapping[Symbol, int]


def guards_since(symbols: Iterable[Symbol], began: int) -> tuple[Guard, ...]:
    """`began` is a time from `symbols.now`."""
    every = (each for symbol in symbols for each in list(symbol.guards.items()))
    return tuple(dict.fromkeys(guard for guard, time in every if time > began))


def _line(guard: Guard) -> str:
    return f"{guard.file}:{guard.line}"


def _text(guard: Guard) -> str:
    text = linecache.getline(guard.file, guard.line) if guard.has_source else ""
    return f"\n    {text.strip()}".rstrip()


def _names(size: Any) -> str:
    return " and ".join(f"Dim {symbol}" for symbol in symbols_in(size))


def require_general(program: Program) -> None:
    """Raise unless the program can run at other sizes than its examples'."""
    for guard in (guard for guard in program.guards if guard.test == "fixed"):
        raise ShapeError(
            f"freeze: {_line(guard)} needs the value of {_names(guard.size)}, so that size cannot "
            "vary. Compute with the size instead of reading it, leave that axis out of dynamic(), "
            f"or use @zyxc.jit, which plans for each such size.{_text(guard)}"
        )
    given = {_symbol(size) for each in program.inputs for size in each.shape}
    used = symbols_in([*map(Size.of, program.symbols), *(guard.size for guard in program.guards)])
    named: dict[str, Symbol] = {}
    for symbol in used:
        if (other := named.setdefault(symbol.name, symbol)) != symbol and not symbol.automatic:
            raise ShapeError(
                f"freeze: Dim {symbol} stands for axes of the sizes {other.example} and "
                f"{symbol.example}, or for two ranges; give each a Dim with a name of its own"
            )
    for symbol in (symbol for symbol in used if symbol not in given and not symbol.automatic):
        raise ShapeError(
            f"freeze: no input has an axis of the size Dim {symbol}, so a replay could not know "
            "it; add the tensor that dynamic() returned to `inputs`"
        )


def _symbol(size: Any) -> Symbol | None:
    symbols = list(symbols_in(size))
    return symbols[0] if symbols and size.terms == {(symbols[0],): 1} else None


class Binder:
    """Finds the symbols' values from the shapes of a program's inputs."""

    def __init__(self, shapes: Sequence[Shape], guards: Sequence[Guard] = ()) -> None:
        self._guards = guards
        self._axes = [
            (slot, axis, size, _symbol(size))
            for slot, shape in enumerate(shapes)
            for axis, size in enumerate(shape)
            if isinstance(size, Size)
        ]
        self._axes.sort(key=lambda each: each[-1] is None)

    def accepts(self, shapes: Sequence[Shape]) -> bool:
        try:
            self.values(shapes)
        except ShapeError:
            return False
        return True

    def values(self, shapes: Sequence[Shape] | Mapping[int, Shape]) -> dict[Symbol, int]:
        """Raises ShapeError if they are out of range, disagree, or fail a guard."""
        values: dict[Symbol, int] = {}
        for slot, axis, size, symbol in self._axes:
            given = shapes[slot][axis]
            if symbol and symbol not in values:
                if not symbol.low <= given <= symbol.high:
                    raise ShapeError(
                        f"replay: axis {axis} of input {slot} is {given}, but Dim {symbol} is from "
                        f"{symbol.low} to {symbol.high}; freeze again with a wider Dim"
                    )
                values[symbol] = given
            elif given != (wanted := value_of(size, values)):
                raise ShapeError(
                    f"replay: axis {axis} of input {slot} is {given}, but its size is {size}, and "
                    f"{_names(size)} makes that {wanted} in another axis; give inputs that agree"
                )
        _require(self._guards, values)
        return values


def _require(guards: Iterable[Guard], values: Values) -> None:
    for guard in (guard for guard in guards if not guard.holds(values)):
        found = ", ".join(f"{each} = {value_of(each, values)}" for each in symbols_in(guard.size))
        raise ShapeError(
            f"replay: {_line(guard)} held {_names(guard.size)} to {guard.size} "
            f"{guard.test} 0, which fails for {found}; freeze again at this size, or use "
            f"@zyxc.jit{_text(guard)}"
        )


def specialized(program: Program, values: Values | None = None) -> Program:
    """The program at exact sizes, by default those of the examples."""
    if not program.symbols:
        return program

    steps = (
        step._replace(shape=shape, attr=_attribute_at(step, shape, values))
        for step in program.instructions
        for shape in [_shape_at(step.shape, values)]
    )
    return replace(program, instructions=tuple(steps), guards=())


def _shape_at(shape: Shape, values: Values | None) -> Shape:
    return tuple([value_of(size, values) for size in shape])


def _attribute_at(step: Instruction | Node, shape: Shape, values: Values | None) -> Any:
    attr = step.attr
    if isinstance(attr, Size):
        value = value_of(attr, values)
        return value if isinstance(value, Size) else to_bits(value, step.dtype)
    if isinstance(attr, Slice) and not most(shape[attr.axis]):
        return Slice(attr.axis, 0, 1)
    if isinstance(attr, Slice | Pad):
        return type(attr)(*(value_of(each, values) for each in attr))
    if isinstance(attr, Control):
        bodies = tuple(specialized(body, values) for body in attr.bodies)
        return replace(attr, bodies=bodies, length=value_of(attr.length, values))
    return attr


def at_sizes(roots: Sequence[Node], given: Mapping[Node, Node], values: Values) -> list[Node]:
    """`node.substitute`, where the `given` nodes have other sizes: integers, or ones that vary."""
    copies = dict(given)

    def copy(roots: Iterable[Node]) -> None:
        for node in ancestors(roots, copies.__contains__):
            if node not in copies:
                copies[node] = copy_of(node)

    def copy_of(node: Node) -> Node:
        shape = _shape_at(node.shape, values)
        attr = _attribute_at(node, shape, values)
        if isinstance(attr, Loop):
            copy([*attr.parameters, *attr.updates])
            attr = replace(attr.copied(copies), length=value_of(attr.length, values))
        elif isinstance(attr, Cond):
            copy(sum(attr.branches, attr.parameters))
            attr = attr.copied(copies)
        elif isinstance(attr, Node):  # what a loop stacks
            copy([attr])
            attr = copies[attr]
        elif node.op is Op.CUSTOM_GRADIENT:
            attr = functools.partial(_gradients_at, node, values)
        elif node.op in (Op.DATA, Op.CALL_SITE):  # A pattern's kernel is for the traced sizes.
            return copies[node.inputs[0]] if node.inputs else node
        return Node(node.op, tuple(copies[x] for x in node.inputs), shape, node.dtype, attr)

    copy(roots)
    return [copies[root] for root in roots]


def _gradients_at(node: Node, values: Values, *arguments: Node) -> list[Node | None]:
    """A custom gradient's rule knows the sizes that were traced, so it runs on those."""
    began, models = now(), [parameter_like(each) for each in (node, node, *node.inputs[1:])]
    parts = node.attr(*models)
    _require(guards_since(values, began), values)
    given = dict(zip(models, arguments, strict=True))
    copies = iter(at_sizes(list(filter(None, parts)), given, values))
    return [part and next(copies) for part in parts]
