"""Tiered execution: a program runs on NumPy until that has cost about as much as compiling it.

Costs are estimated from the program, in operations on one element (about half a nanosecond).
Neither the clock nor the cache on disk has a say, so a script rounds alike on every run.
"""

import math
from collections import deque

from cachetools import LRUCache

from zyxc.backends.devices import HOST
from zyxc.backends.fast_numpy import is_vectorized
from zyxc.graph.ops import LEAVES, TRANSCENDENTAL, VIEWS, Op
from zyxc.graph.program import Instruction, Program
from zyxc.machine import usable_memory
from zyxc.plan.hooks import is_intercepted
from zyxc.plan.options import Options
from zyxc.ranks import world

_COMPILE_COST = 1 << 29
_COMPILE_COST_PER_OP = 1 << 24
_LOADS_PER_COMPILE = 32
_DISPATCH_COST = 1 << 13  # of interpreting one instruction
_MULTIPLY_ADDS_PER_OPERATION = 32
_FREE_OPS = LEAVES | VIEWS
# NumPy materializes these, while a kernel computes only the elements that it reads.
_STORED_BY_NUMPY = frozenset({Op.IOTA, Op.PAD, Op.CONCAT})
_STORES_PER_OPERATION = 16
_SCALAR_LOOP_COST = 16
_PYTHON_LOOP_COST = 256
_ASSUMED_WHILE_TRIPS = 1000

_MAX_TEMPORARY_BYTES = 1 << 27
_REPEATS_OF_A_STEP = 3
_PROGRAMS_KEPT = 1024


class Tiers:
    """Decides when to compile, from the programs that ran before."""

    def __init__(self) -> None:
        # By a program's hash: how much more may be spent on interpreting it.
        self._budgets: LRUCache[int, int] = LRUCache(_PROGRAMS_KEPT)
        self._last_tapes = deque[int](maxlen=_REPEATS_OF_A_STEP)

    def should_compile(self, program: Program, options: Options) -> bool:
        """Count one run of `program`, for which no plan is loaded."""
        # Ranks must round alike, whatever else each of them has run.
        if options.device != HOST or is_intercepted(options) or world.has_peers():
            return True
        if _needs_fusion(program) or program.calls_forced_pattern:
            return True
        steps = program.instructions
        key = hash((steps, program.outputs))
        price = _COMPILE_COST + _COMPILE_COST_PER_OP * sum(s.op not in _FREE_OPS for s in steps)
        cost = estimate_ops(program) + _DISPATCH_COST * len(steps)
        budget = self._budgets.get(key, price) - cost
        if not options.is_eager:
            # A tape that comes several times in a row is a training loop, which will go on.
            self._last_tapes.append(key)
            if self._last_tapes.count(key) == _REPEATS_OF_A_STEP:
                budget = 0
        # If the plan is unloaded later, it only has to be read from the cache.
        self._budgets[key] = budget if budget > 0 else price // _LOADS_PER_COMPILE
        return budget <= 0


def estimate_ops(program: Program) -> int:
    """Roughly how many elements NumPy would work on."""
    steps, total = program.instructions, 0
    for op, operands, shape, dtype, attr in steps[program.input_count :]:
        size = math.prod(steps[operands[0]].shape if op is Op.REDUCE else shape)
        if op is Op.CONTROL:
            once = max(estimate_ops(f) + _DISPATCH_COST * len(f.instructions) for f in attr.bodies)
            total += once * (_ASSUMED_WHILE_TRIPS if attr.kind == "while" else attr.length)
        elif op is Op.CONTRACT:
            k = attr.summed_size(steps[operands[0]].shape)
            total += size * (1 + k // _MULTIPLY_ADDS_PER_OPERATION if dtype.is_float else k)
        elif op in TRANSCENDENTAL and not is_vectorized(op, dtype):
            total += size * (_PYTHON_LOOP_COST if op in (Op.ERF, Op.ERFC) else _SCALAR_LOOP_COST)
        elif op not in _FREE_OPS:
            total += size
        elif op in _STORED_BY_NUMPY:
            total += size // _STORES_PER_OPERATION
    return total


def _needs_fusion(program: Program) -> bool:
    """Whether NumPy would store too much that a plan may not, such as attention's scores."""
    steps = program.instructions
    if any(_needs_fusion(f) for step in steps if step.op is Op.CONTROL for f in step.attr.bodies):
        return True
    stored = [
        math.prod(step.shape) * step.dtype.itemsize for step in steps if _may_store(step, steps)
    ]
    return max(stored, default=0) > _MAX_TEMPORARY_BYTES or sum(stored) > usable_memory() // 4


def _may_store(step: Instruction, steps: tuple[Instruction, ...]) -> bool:
    if step.op is Op.RESHAPE:
        return steps[step.operands[0]].op in VIEWS
    # Even a view of F16 or BF16 is stored, in F32, by what reads it.
    return step.op not in _FREE_OPS or step.op in _STORED_BY_NUMPY or step.dtype.is_half
