"""Explaining a miss: the part of a program that is most like a reference, and how they differ.

This is tree alignment. It knows nothing of normal forms, and is only run for a message.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from zyxc.egraph.egglog.terms import constant_text
from zyxc.egraph.match.candidates import MOVING
from zyxc.graph.dtypes import DType, from_bits
from zyxc.graph.narrow import WIDE
from zyxc.graph.ops import Op
from zyxc.graph.program import Instruction, Program

_SAME, _SAME_OP, _EDIT = 1.0, 0.6, -0.3  # the score for aligning two ops
_MIN_LIKENESS, _CLOSE_LIKENESS = 0.3, 0.5  # as a share of the reference's score against itself
_ELSEWHERE = "the same ops have other operands, axes or broadcasts than in the reference"
_NAMES = {Op.ADD: "sum", Op.MUL: "prod", Op.MAX: "amax", Op.MIN: "amin"}
# Matching does not mind where these are, so they are the last thing to report.
_PLAIN = {("mul", ""), ("div", ""), ("mul", " with 1"), ("div", " with 1"), ("neg", "")}


class Nearest(NamedTuple):
    positions: tuple[int, ...]  # the instruction that differs, if there is one, then the result
    difference: str
    is_close: bool  # whether that is the only difference


class _Step(NamedTuple):
    """An op as a user would name it. Views, widening casts and constants are no steps."""

    position: int
    name: str
    detail: str
    dtype: DType
    operands: tuple[int, ...]


_Edit = tuple[_Step | None, _Step | None]  # the program's step, and the reference's


class _Alignment(NamedTuple):
    score: float = 0.0
    edits: tuple[_Edit, ...] = ()


def nearest(reference: Program, program: Program) -> Nearest | None:
    """For the output of `reference` that is least like anything in `program`."""
    (wanted, sources), (present, _) = _steps(reference), _steps(program)
    table, perfect = _aligned(wanted, present), _aligned(wanted, wanted)
    found = []
    for output in (sources[at] for at in reference.outputs):
        if output in wanted and present:
            best = max(present, key=lambda at: table[output, at].score)
            found.append((table[output, best].score / perfect[output, output].score, output, best))
    likeness, output, best = min(found, default=(0.0, 0, 0))
    if likeness < _MIN_LIKENESS:
        return None
    differences = list(_differences(table[output, best].edits))
    step, text = differences[0] if differences else (None, _ELSEWHERE)
    is_close = likeness >= _CLOSE_LIKENESS and len({each for _, each in differences}) <= 1
    return Nearest((step.position, best) if step else (best,), text, is_close)


def _steps(program: Program) -> tuple[dict[int, _Step], list[int]]:
    """The steps, and for each instruction the position of the step or leaf that it comes from."""
    steps: dict[int, _Step] = {}
    sources: list[int] = []
    instructions = program.instructions
    for at, each in enumerate(instructions):
        operands = tuple(dict.fromkeys(sources[x] for x in each.operands))
        is_widening = (
            each.op is Op.CAST and WIDE.get(instructions[each.operands[0]].dtype) is each.dtype
        )
        is_view = each.op in MOVING or is_widening
        sources.append(operands[0] if is_view else at)
        if is_view or not operands:
            continue
        constants = [instructions[x] for x in operands if instructions[x].op is Op.CONSTANT]
        operands = tuple(x for x in operands if instructions[x].op is not Op.CONSTANT)
        name, detail = _label(each, instructions[each.operands[0]], constants)
        inner = steps.get(operands[0]) if operands else None
        if name == "div" and constants and inner and inner.name == "sum":
            total = instructions[inner.position]
            count = math.prod(
                instructions[total.operands[0]].shape[axis] for axis in total.attr.axes
            )
            if from_bits(constants[0].attr, constants[0].dtype) == count:
                name, detail, operands = "mean", inner.detail, inner.operands
        steps[at] = _Step(at, name, detail, each.dtype, operands)
    return steps, sources


def _label(
    step: Instruction, first: Instruction, constants: Sequence[Instruction]
) -> tuple[str, str]:
    if step.op is Op.REDUCE:
        axes = ", ".join(str(axis - len(first.shape)) for axis in step.attr.axes)
        return _NAMES[step.attr.combine], f" over dim {axes}"
    values = " and ".join(constant_text(each.attr, each.dtype) for each in constants)
    name = "matmul" if step.op is Op.CONTRACT else step.op.name.lower()
    return name, f" with {values}" if values else ""


def _aligned(
    wanted: dict[int, _Step], present: dict[int, _Step]
) -> dict[tuple[int, int], _Alignment]:
    """The best alignment of each step of the reference with each step or leaf of the program."""
    table: dict[tuple[int, int], _Alignment] = {}
    leaves = {x: None for step in present.values() for x in step.operands if x not in present}
    nothing = _Alignment()
    for at, theirs in (leaves | present).items():
        below = theirs.operands if theirs else ()
        for own in wanted.values():
            options: list[tuple[float, list[tuple[int, int]], _Edit]]
            options = [(_EDIT, [(x, at)], (None, own)) for x in own.operands or (-1,)]
            if theirs:
                gain = (
                    _SAME if own[1:4] == theirs[1:4] else _SAME_OP if _alike(own, theirs) else _EDIT
                )
                options[:0] = [
                    (gain, list(zip(own.operands, order, strict=False)), (theirs, own))
                    for order in (below, below[::-1])
                ]
                options += [(_EDIT, [(own.position, x)], (theirs, None)) for x in below]
            scores = [g + sum(table.get(x, nothing).score for x in xs) for g, xs, _ in options]
            gain, pairs, edit = options[scores.index(score := max(scores))]
            edits = itertools.chain.from_iterable(table.get(x, nothing).edits for x in pairs)
            edits = itertools.chain(edits, [edit] * (gain != _SAME))
            table[own.position, at] = _Alignment(score, tuple(dict.fromkeys(edits)))
    return table


def _alike(this: _Step, that: _Step) -> bool:
    return this.name == that.name or {this.name, that.name} in ({"sum", "mean"}, {"mul", "div"})


def _differences(edits: Sequence[_Edit]) -> Iterator[tuple[_Step | None, str]]:
    """Passes over ops that both sides have, since matching allows for their order."""
    shared = {has[1:4] for has, _ in edits if has} & {wants[1:4] for _, wants in edits if wants}
    for edit in edits:
        has, wants = (
            x if x and x[1:4] not in shared and x[1:3] not in _PLAIN else None for x in edit
        )
        if has and wants:
            this, that = (_text(each, has.detail == wants.detail) for each in (has, wants))
            if has.dtype is not wants.dtype and this == that:
                this, that = str(has.dtype), str(wants.dtype)
            yield has, f"the program has {this} and the reference has {that}"
        elif has:
            yield has, f"the program has {_text(has)} and the reference does not"
        elif wants:
            yield None, f"the reference has {_text(wants)} and the program does not"


def _text(step: _Step, is_short: bool = False) -> str:
    return f"`{step.name}`{'' if is_short else step.detail}"
