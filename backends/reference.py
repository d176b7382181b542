"""The reference backend: programs run on the NumPy interpreter, with nothing compiled."""

import numpy as np

from zyxc.graph.dtypes import Array
from zyxc.graph.interpreter import interpret
from zyxc.graph.memory import Contents
from zyxc.graph.program import Program


class ReferenceRunner:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._inputs: dict[int, Array] = {}

    def owned(self, contents: Contents) -> Array:
        return np.asarray(contents).copy()

    def bind(self, slot: int, contents: Contents) -> None:
        self._inputs[slot] = np.asarray(contents)

    def run(self) -> list[Array]:
        program = self._program
        results = interpret(program, [self._inputs[slot] for slot in range(program.input_count)])
        for slot, _ in reversed(program.updates):
            self._inputs[slot][...] = results.pop()
        return results

    def release(self, count: int) -> None:
        for slot in range(count):
            self._inputs.pop(slot, None)
