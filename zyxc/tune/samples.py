"""Made-up inputs for kernels and plans."""

import math
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from zyxc.backends.executable import Form
from zyxc.graph.dtypes import Array, DType
from zyxc.graph.memory import copied
from zyxc.graph.node import Shape
from zyxc.graph.ops import Op
from zyxc.graph.program import Program

Draw: TypeAlias = Callable[[np.random.Generator, Shape], Array]

_SPECIAL = np.array([math.nan, math.inf, -math.inf, 0.0, -0.0])


def _among(*values: float) -> Draw:
    choices = np.array(values, np.float32)
    return lambda random, shape: choices[random.integers(len(values), size=shape, dtype=np.uint8)]


def _normal(scale: float) -> Draw:
    return lambda random, shape: scale * random.standard_normal(shape)


def _special(random: np.random.Generator, shape: Shape) -> Array:
    """Few enough that most rows of a reduction have none."""
    values = np.array(random.standard_normal(shape))
    count = min(2 * len(_SPECIAL), -(-values.size // 4))
    where = random.choice(values.size, count, replace=False)
    values.reshape(-1)[where] = np.resize(random.permutation(_SPECIAL), count)
    return values


_EIGHTHS = [step / 8 for step in range(1, 9)]

# Sums and products of these are exact in any order. None is zero, so that every term counts.
# Later ones are for pieces that are not finite on the earlier ones.
DYADIC: dict[str, Draw] = {
    "small": _among(*_EIGHTHS, *(-value for value in _EIGHTHS)),
    "positive": _among(*_EIGHTHS[:-1]),
    "tiny positive": _among(*(value / 32 for value in _EIGHTHS)),
    "larger positive": _among(*(1 + value for value in _EIGHTHS)),
}
STRICT: dict[str, Draw] = {"normal": _normal(1), "large": _normal(100), "special": _special}


def inputs_for(program: Program, draw: Draw) -> list[Array]:
    """The same inputs every time. Floats come from `draw`, and indices are in range."""
    random, limits = np.random.default_rng(0), _index_limits(program)
    inputs = []
    for slot, (_, _, shape, dtype, _) in enumerate(program.inputs):
        if dtype.is_float:
            values = draw(random, shape)
        elif dtype is DType.Bool:
            values = random.integers(2, size=shape, dtype=np.uint8)
        elif slot in limits:
            values = random.integers(max(1, min(limits[slot], int(dtype.bounds[1]))), size=shape)
        elif dtype.itemsize == 1:  # The whole range, where signs and saturation show.
            values = random.integers(256, size=shape, dtype=np.uint8).view(dtype.numpy)
        elif math.prod(shape) == 1:  # a count of steps, more often than not
            values = np.full(shape, 3)
        else:
            values = random.integers(-3 * dtype.is_signed, 10, size=shape, dtype=np.int8)
        inputs.append(copied(np.asarray(values), dtype))
    return inputs


def _index_limits(program: Program) -> dict[int, int]:
    """For each integer value that indices are made from, the shortest axis that they index."""
    instructions = program.instructions
    limits: dict[int, int] = {}
    for at, (op, operands, _, _, attr) in reversed(list(enumerate(instructions))):
        bounded = [(operand, limits[at]) for operand in operands if at in limits]
        if op in (Op.GATHER, Op.SCATTER):
            axis = attr if op is Op.GATHER else attr.axis
            bounded.append((operands[1], instructions[operands[0]].shape[axis]))
        for operand, limit in bounded:
            if instructions[operand].dtype.is_integer:
                limits[operand] = min(limit, limits.get(operand, limit))
    return limits


def plan_input(form: Form, random: np.random.Generator) -> Array:
    """An input for a plan of which nothing is known.

    Floats are positive, and a matrix of them leaves the size of what it multiplies about the same,
    so that values neither overflow nor sink into the slow subnormals.
    """
    shape, dtype = form
    if not dtype.is_float:
        return copied(np.asarray(random.integers(2, size=shape, dtype=np.uint8)), dtype)
    scale = 1 / math.sqrt(max(1, math.prod(shape)))
    values = _among(*(scale * value for value in _EIGHTHS[3:-1]))(random, shape)
    return copied(np.asarray(values), dtype)
