"""Turning constants into inputs once they prove to vary, so that a loop need not keep compiling."""

from __future__ import annotations

from dataclasses import replace

from zyxc.graph.dtypes import Array, from_bits
from zyxc.graph.ops import Op
from zyxc.graph.program import Instruction, Program

_STRUCTURES_KEPT = 256


class VaryingScalars:
    def __init__(self) -> None:
        # By the hash of a structure: the bits that each of its constants has had every time.
        self._unchanged: dict[int, dict[int, int]] = {}

    def lifted(self, program: Program) -> tuple[Program, list[Array]]:
        """`program` with an input for each constant that has differed, and those inputs' values."""
        steps = program.instructions
        constants = {at: step.attr for at, step in enumerate(steps) if step.op is Op.CONSTANT}
        structure = hash(tuple(step[:-1] if step.op is Op.CONSTANT else step for step in steps))
        before = self._unchanged.pop(structure, constants)
        self._unchanged[structure] = unchanged = dict(before.items() & constants.items())
        if len(self._unchanged) > _STRUCTURES_KEPT:
            del self._unchanged[next(iter(self._unchanged))]
        varying = [at for at in constants if at not in unchanged]
        scalars = [from_bits(constants[at], steps[at].dtype) for at in varying]
        return _with_inputs(program, varying) if varying else program, scalars


def _with_inputs(program: Program, constants: list[int]) -> Program:
    count, old = program.input_count, program.instructions
    slots = {at: slot for slot, at in enumerate(constants, count)}
    steps = list(old[:count])
    for at, slot in slots.items():
        steps.append(Instruction(Op.INPUT, (), (1,) * len(old[at].shape), old[at].dtype, slot))

    def moved(*positions: int) -> tuple[int, ...]:
        return tuple(at if at < count else at + len(constants) for at in positions)

    for at, step in enumerate(old[count:], count):
        if at in slots:
            steps.append(step._replace(op=Op.EXPAND, operands=(slots[at],), attr=None))
        else:
            steps.append(step._replace(operands=moved(*step.operands)))
    return replace(
        program,
        instructions=tuple(steps),
        input_count=count + len(constants),
        outputs=moved(*program.outputs),
        origins=tuple((moved(at)[0], origin) for at, origin in program.origins),
        checks=tuple(
            check._replace(failed=moved(check.failed)[0], details=moved(*check.details))
            for check in program.checks
        ),
    )
