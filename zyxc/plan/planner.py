"""Finding the plan for a program."""

from collections.abc import Sequence

from zyxc.graph.dtypes import Array
from zyxc.graph.interpreter import interpret
from zyxc.graph.program import Program
from zyxc.plan.options import Options


class Runner:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._inputs: dict[int, Array] = {}

    def bind(self, slot: int, array: Array) -> None:
        self._inputs[slot] = array

    def run(self) -> list[Array]:
        results = interpret(self._program, [self._inputs[at] for at in range(len(self._inputs))])
        for slot, _ in reversed(self._program.updates):
            self._inputs[slot][...] = results.pop()
        return results


class Plan:
    def __init__(self, program: Program) -> None:
        self._program = program

    def runner(self) -> Runner:
        return Runner(self._program)

    def explain(self) -> str:
        return str(self._program)


def plan_for(program: Program, options: Options) -> Plan:
    return Plan(program)


def run_once(program: Program, inputs: Sequence[Array], options: Options) -> list[Array]:
    return interpret(program, inputs)
