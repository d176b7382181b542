"""The steps of an executable that run on the host, whichever device runs the others.

A collective is two steps. Its `Call` packs the operands into the bucket and begins to send it, and
a later `WAIT` step, whose only buffer is that bucket, ends it.
"""

from collections.abc import Callable, Sequence

import numpy as np

from zyxc.backends.executable import WAIT, Executable, Step
from zyxc.graph import collectives
from zyxc.graph.collectives import Exchange, is_collective
from zyxc.graph.dtypes import Array, as_dtype
from zyxc.graph.interpreter import evaluate
from zyxc.graph.ops import Call, Op
from zyxc.graph.program import Instruction


class Host:
    """One for each runner."""

    def __init__(self, executable: Executable) -> None:
        self._collectives = sum(is_collective(step.action) for step in executable.steps)
        self._exchange: Exchange | None = None  # of the latest run
        self._is_running = False
        self._tickets: dict[int, int] = {}

    def run(self, walk: Callable[[], None]) -> None:
        """Call `walk`, which takes the steps, in company with the other ranks.

        Outside this, as when a plan is timed, a collective only packs its bucket.
        """
        if not self._collectives:
            return walk()
        if self._exchange:
            self._exchange.drain()
        self._exchange, self._is_running = Exchange(self._collectives), True
        try:
            with self._exchange:
                return walk()
        finally:
            self._is_running = False

    def call(self, step: Step, operands: Sequence[Array], result: Array) -> bool:
        """Take a `Call` step. Returns whether `result`, for its last buffer, now has its value.

        If not, the runner leaves that array alone and gives it again to the `WAIT` step.
        """
        call, exchange = step.action, self._exchange if self._is_running else None
        assert isinstance(call, Call)
        if is_collective(call):
            if exchange:
                self._tickets[step.buffers[-1]] = exchange.send(call, operands, result)
            else:
                collectives.pack(operands, result)
            return False
        if call != WAIT:
            instruction = Instruction(Op.CALL, (), result.shape, as_dtype(result.dtype), call)
            with np.errstate(all="ignore"):
                result[...] = evaluate(instruction, operands)
        elif exchange:
            exchange.wait(self._tickets[step.buffers[-1]])
        return True
