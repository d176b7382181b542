"""The steps of an executable that run on the host, whichever device runs the others.

A collective is two steps. Its `Call` packs the operands into the bucket and begins to send it, and
a later `WAIT` step, whose only buffer is that bucket, ends it.
"""

from collections.abc import Callable, Sequence

import numpy as np

from zyxc.backends.executable import WAIT, Executable, Step
from zyxc.graph.dtypes import Array, as_dtype
from zyxc.graph.host import collectives
from zyxc.graph.host.collectives import CollectiveRun, is_collective
from zyxc.graph.interpreter import evaluate
from zyxc.graph.ops import Call, Op
from zyxc.graph.program import Instruction


class Host:
    """One for each runner."""

    def __init__(self, executable: Executable) -> None:
        self._collectives = sum(is_collective(step.action) for step in executable.steps)
        self._run: CollectiveRun | None = None  # of the latest run
        self._is_running = False
        self._tickets: dict[int, int] = {}

    def run(self, walk: Callable[[], None]) -> None:
        """Call `walk`, which runs the steps, with their collectives enabled.

        Outside this, as when a plan is timed, a collective only packs its bucket.
        """
        if not self._collectives:
            return walk()
        if self._run:
            self._run.drain()
        self._run, self._is_running = CollectiveRun(self._collectives), True
        try:
            with self._run:
                return walk()
        finally:
            self._is_running = False

    def call(self, step: Step, operands: Sequence[Array], result: Array) -> bool:
        """Run a `Call` step. Returns whether `result`, for its last buffer, now has its value.

        If not, the runner leaves that array alone and gives it again to the `WAIT` step.
        """
        call, run = step.action, self._run if self._is_running else None
        assert isinstance(call, Call)
        if is_collective(call):
            if run:
                self._tickets[step.buffers[-1]] = run.send(call, operands, result)
            else:
                collectives.pack(operands, result)
            return False
        if call != WAIT:
            instruction = Instruction(Op.CALL, (), result.shape, as_dtype(result.dtype), call)
            with np.errstate(all="ignore"):
                result[...] = evaluate(instruction, operands)
        elif run:
            run.wait(self._tickets[step.buffers[-1]])
        return True
