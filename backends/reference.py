"""The reference backend: programs run on the NumPy interpreter, with nothing compiled."""

import numpy as np

from zyxc.graph.dtypes import Array
from zyxc.graph.host.memory import Contents
from zyxc.graph.interpreter import interpret
from zyxc.graph.program import Program
from zyxc.graph.sizes.binding import Binder, specialized


class ReferenceRunner:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._binder = Binder([each.shape for each in program.inputs], program.guards)
        self._inputs: dict[int, Array] = {}

    def owned(self, contents: Contents) -> Array:
        return np.asarray(contents).copy()

    def bind(self, slot: int, contents: Contents) -> None:
        self._inputs[slot] = np.asarray(contents)

    def run(self) -> list[Array]:
        program = self._program
        inputs = [self._inputs[slot] for slot in range(program.input_count)]
        if program.symbols:
            program = specialized(program, self._binder.values([each.shape for each in inputs]))
        results = interpret(program, inputs)
        for slot, _ in reversed(program.updates):
            self._inputs[slot][...] = results.pop()
        return results

    def release(self, count: int) -> None:
        for slot in range(count):
            self._inputs.pop(slot, None)
