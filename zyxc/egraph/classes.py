"""An e-graph's contents as plain data, numbered the same way in every process."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from zyxc.egraph.engine import Tables
from zyxc.egraph.terms import CONSTRUCTORS, decode, parse_list
from zyxc.graph.dtypes import DType
from zyxc.graph.ops import Op
from zyxc.graph.program import Instruction


@dataclass
class Classes:
    """Sets of equal values. Operands of a form are class numbers.

    The classes of traced nodes come first, in the order of the trace. The first form of each class
    reads only earlier classes: it is an input or constant if there is one, else the traced form.
    """

    forms: list[list[Instruction]]
    traced: int
    of: list[int]  # the class of each instruction that was loaded
    contested: set[int]

    @classmethod
    def read(cls, tables: Tables, loaded: Sequence[Instruction], traced: int) -> Classes:
        """The well-formed classes. The first `traced` of the instructions loaded are the trace."""
        keys = dict(tables.rows("Id"))
        unnumbered = _forms(tables)
        numbers: dict[Hashable, int] = {}
        firsts: list[Instruction] = []
        for at, instruction in enumerate(loaded):
            if instruction.op is Op.CALL:
                operands = tuple(keys[operand] for operand in instruction.operands)
                unnumbered[keys[at]].append(instruction._replace(operands=operands))
            if at < traced and keys[at] not in numbers:
                numbers[keys[at]] = len(numbers)
                operands = tuple([numbers[keys[operand]] for operand in instruction.operands])
                firsts.append(Instruction(instruction.op, operands, *instruction[2:]))
        traced_classes = len(numbers)
        _number_the_rest(unnumbered, numbers, firsts)

        forms = []
        for key, first in zip(numbers, firsts, strict=True):
            found = unnumbered[key]
            if len(found) == 1:
                forms.append([first])
                continue
            usable = {form for each in found if (form := _renumbered(each, numbers))}
            ordered = sorted(usable, key=_rank)
            if ordered[0].op in (Op.INPUT, Op.CONSTANT):
                first = ordered[0]
            forms.append([first, *(form for form in ordered if form != first)])
        contested = {numbers[key] for key, _ in tables.rows("Contested") if key in numbers}
        return cls(
            forms, traced_classes, [numbers[keys[at]] for at in range(len(loaded))], contested
        )


def _forms(tables: Tables) -> dict[Hashable, list[Instruction]]:
    """The forms of each class that has a shape, with egglog's own keys as operands."""
    shapes = {key: parse_list(text) for key, text in tables.rows("shape")}
    dtypes = {key: DType[name] for key, name in tables.rows("dtype")}
    forms: dict[Hashable, list[Instruction]] = {key: [] for key in shapes}
    for constructor in CONSTRUCTORS:
        sorts = tables.sorts(constructor)
        tensors = [column for column, sort in enumerate(sorts) if sort == "Tensor"]
        fields = [column for column, sort in enumerate(sorts) if sort != "Tensor"]
        for row in tables.rows(constructor):
            key = row[-1]
            if key in forms:
                dtype = dtypes[key]
                op, attr = decode(constructor, tuple([row[at] for at in fields]), dtype)
                operands = tuple([row[at] for at in tensors])
                forms[key].append(Instruction(op, operands, shapes[key], dtype, attr))
    return forms


def _number_the_rest(
    unnumbered: dict[Hashable, list[Instruction]],
    numbers: dict[Hashable, int],
    firsts: list[Instruction],
) -> None:
    """Number new classes level by level, by structure, since egglog's order depends on its past."""
    users: dict[Hashable, list[tuple[Hashable, Instruction]]] = {}
    level = [(key, form) for key in unnumbered if key not in numbers for form in unnumbered[key]]
    for key, form in level:
        for operand in form.operands:
            users.setdefault(operand, []).append((key, form))
    while level:
        ready = [(key, done) for key, form in level if (done := _renumbered(form, numbers))]
        level = []
        for key, form in sorted(ready, key=lambda entry: _rank(entry[1])):
            if key not in numbers:
                numbers[key] = len(numbers)
                firsts.append(form)
                level += users.get(key, ())


def _renumbered(form: Instruction, numbers: dict[Hashable, int]) -> Instruction | None:
    op, operands, shape, dtype, attr = form
    try:
        return Instruction(op, tuple([numbers[key] for key in operands]), shape, dtype, attr)
    except KeyError:
        return None


def _rank(form: Instruction) -> tuple[Any, ...]:
    return form.op.value, form.operands, form.shape, form.dtype.name, repr(form.attr)
