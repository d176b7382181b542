"""The reference backend: programs run on the NumPy interpreter, with nothing compiled."""

from zyxc.graph.dtypes import Array
from zyxc.graph.interpreter import interpret
from zyxc.graph.program import Program


class ReferenceRunner:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._inputs: dict[int, Array] = {}

    def bind(self, slot: int, array: Array) -> None:
        self._inputs[slot] = array

    def run(self) -> list[Array]:
        program = self._program
        results = interpret(program, [self._inputs[slot] for slot in range(program.input_count)])
        for slot, _ in reversed(program.updates):
            self._inputs[slot][...] = results.pop()
        return results
