"""The e-classes and e-nodes of an egglog e-graph as plain data, numbered deterministically."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from zyxc.egraph.egglog.bindings import EGraph
from zyxc.egraph.egglog.terms import CONSTRUCTORS, decode, parse_list
from zyxc.graph.dtypes import DType
from zyxc.graph.ops import OPAQUE, Op
from zyxc.graph.program import Instruction


@dataclass
class EClasses:
    """The e-nodes of each e-class. An e-node's operands are e-class numbers.

    The e-classes of traced nodes come first, in trace order. An e-class's first e-node reads only
    earlier e-classes: it is an input or constant if there is one, else the traced e-node.
    """

    enodes: list[list[Instruction]]
    traced: int  # how many e-classes hold a traced node
    of: list[int]  # the e-class of each instruction that was loaded
    proposed: set[int]  # the e-classes that a user's rule, or one written in Python, has added to
    # Each match of a rule file's fast rule: its name, the e-class, and the new e-node's operands.
    derived: list[tuple[str, int, tuple[int, ...]]]

    @classmethod
    def read(cls, tables: EGraph, loaded: Sequence[Instruction], traced: int) -> EClasses:
        """Read the e-classes that have a shape. `loaded[:traced]` is the traced graph."""
        keys = dict(tables.rows("Id"))
        unnumbered = _read_enodes(tables)
        numbers: dict[Hashable, int] = {}
        firsts: list[Instruction] = []
        for at, instruction in enumerate(loaded):
            if instruction.op in OPAQUE:
                operands = tuple(keys[operand] for operand in instruction.operands)
                unnumbered[keys[at]].append(instruction._replace(operands=operands))
            if at < traced and keys[at] not in numbers:
                numbers[keys[at]] = len(numbers)
                operands = tuple([numbers[keys[operand]] for operand in instruction.operands])
                firsts.append(Instruction(instruction.op, operands, *instruction[2:]))
        traced_eclasses = len(numbers)
        _number_new_eclasses(unnumbered, numbers, firsts)

        enodes = []
        for key, first in zip(numbers, firsts, strict=True):
            found = unnumbered[key]
            if len(found) == 1:
                enodes.append([first])
                continue
            usable = {enode for each in found if (enode := _renumbered(each, numbers))}
            ordered = sorted(usable, key=_sort_key)
            if ordered[0].op in (Op.INPUT, Op.CONSTANT):
                first = ordered[0]
            enodes.append([first, *(enode for enode in ordered if enode != first)])
        proposed = {numbers[key] for _, key, *_ in tables.rows("Proposed") if key in numbers}
        derived = [
            (name, numbers[key], tuple(numbers[operand] for operand in operands))
            for name, key, *operands, _ in tables.rows("FastMatch")
            if numbers.keys() >= {key, *operands}
        ]
        of = [numbers[keys[at]] for at in range(len(loaded))]
        return cls(enodes, traced_eclasses, of, proposed, derived)


def _read_enodes(tables: EGraph) -> dict[Hashable, list[Instruction]]:
    """The e-nodes of each e-class that has a shape, with egglog's own keys as operands."""
    shapes = {key: parse_list(text) for key, text in tables.rows("shape")}
    dtypes = {key: DType[name] for key, name in tables.rows("dtype")}
    enodes: dict[Hashable, list[Instruction]] = {key: [] for key in shapes}
    for constructor in CONSTRUCTORS:
        sorts = tables.sorts(constructor)
        tensors = [column for column, sort in enumerate(sorts) if sort == "Tensor"]
        fields = [column for column, sort in enumerate(sorts) if sort != "Tensor"]
        for row in tables.rows(constructor):
            key = row[-1]
            if key in enodes:
                dtype = dtypes[key]
                op, attr = decode(constructor, tuple([row[at] for at in fields]), dtype)
                operands = tuple([row[at] for at in tensors])
                enodes[key].append(Instruction(op, operands, shapes[key], dtype, attr))
    return enodes


def _number_new_eclasses(
    unnumbered: dict[Hashable, list[Instruction]],
    numbers: dict[Hashable, int],
    firsts: list[Instruction],
) -> None:
    """Number new e-classes breadth first by structure: egglog's order depends on its history."""
    users: dict[Hashable, list[tuple[Hashable, Instruction]]] = {}
    level = [(key, enode) for key in unnumbered if key not in numbers for enode in unnumbered[key]]
    for key, enode in level:
        for operand in enode.operands:
            users.setdefault(operand, []).append((key, enode))
    while level:
        ready = [(key, done) for key, enode in level if (done := _renumbered(enode, numbers))]
        level = []
        for key, enode in sorted(ready, key=lambda entry: _sort_key(entry[1])):
            if key not in numbers:
                numbers[key] = len(numbers)
                firsts.append(enode)
                level += users.get(key, ())


def _renumbered(enode: Instruction, numbers: dict[Hashable, int]) -> Instruction | None:
    op, operands, shape, dtype, attr = enode
    try:
        return Instruction(op, tuple([numbers[key] for key in operands]), shape, dtype, attr)
    except KeyError:
        return None


def _sort_key(enode: Instruction) -> tuple[Any, ...]:
    return enode.op.value, enode.operands, enode.shape, enode.dtype.name, repr(enode.attr)
