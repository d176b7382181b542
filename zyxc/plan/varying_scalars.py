"""Lifting constants that vary between calls into inputs, so that a loop does not recompile."""

from __future__ import annotations

from dataclasses import replace

from cachetools import LRUCache

from zyxc.graph.dtypes import Array, from_bits
from zyxc.graph.ops import Op
from zyxc.graph.program import Instruction, Program

_STRUCTURES_KEPT = 256


class VaryingScalars:
    def __init__(self) -> None:
        # By the hash of a program without its constants: the bits of those that never changed,
        # and likewise its call sites, which hold scalars too.
        self._unchanged: LRUCache[int, set[object]] = LRUCache(_STRUCTURES_KEPT)

    def lifted(self, program: Program) -> tuple[Program, list[Array]]:
        """`program` with an input for each constant that has varied, and those inputs' values."""
        steps = program.instructions
        constants = {at: step.attr for at, step in enumerate(steps) if step.op is Op.CONSTANT}
        structure = hash(tuple(step[:-1] if step.op is Op.CONSTANT else step for step in steps))
        now: set[object] = {*constants.items(), *program.call_sites}
        self._unchanged[structure] = unchanged = self._unchanged.get(structure, now) & now
        varying = [at for at in constants if (at, constants[at]) not in unchanged]
        if varying:
            sites = tuple(filter(unchanged.__contains__, program.call_sites))
            program = _with_inputs(replace(program, call_sites=sites), varying)
        scalars = [from_bits(constants[at], steps[at].dtype) for at in varying]
        return program, scalars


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
    positions = moved(*range(len(old)))
    return replace(
        program,
        instructions=tuple(steps),
        input_count=count + len(constants),
        outputs=moved(*program.outputs),
        origins=tuple((moved(at)[0], origin) for at, origin in program.origins),
        call_sites=tuple(site.renumbered(positions) for site in program.call_sites),
        checks=tuple(
            check._replace(failed=moved(check.failed)[0], details=moved(*check.details))
            for check in program.checks
        ),
    )
