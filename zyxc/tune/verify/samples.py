"""Synthetic inputs for checking kernels and timing plans."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from zyxc.graph.checks import ERRORS
from zyxc.graph.dtypes import Array, DType, as_dtype, from_bits
from zyxc.graph.host.memory import allocate, copied
from zyxc.graph.interpreter import interpret
from zyxc.graph.node import Shape, TensorType
from zyxc.graph.ops import Op
from zyxc.graph.program import Program

Draw: TypeAlias = Callable[[np.random.Generator, Shape], Array]

_SPECIAL = np.array([math.nan, math.inf, -math.inf, 0.0, -0.0])
_MOST_SINGLED_OUT = 3
# A larger input repeats this many values. The count is prime, so no two of its rows are equal.
_MOST_DRAWN = 1_048_573
_WIDEST = 1 << 54  # more than a double holds, and few sums of these overflow


def _among(*values: float) -> Draw:
    choices = np.array(values, np.float32)
    return lambda random, shape: choices[random.integers(len(values), size=shape, dtype=np.uint8)]


def _normal(scale: float, mean: float = 0) -> Draw:
    return lambda random, shape: scale * random.standard_normal(shape) + mean


def _wide(dtype: DType) -> Draw:
    most = min(int(dtype.bounds[1]) // 2, _WIDEST)
    # One integer alone is a count of steps, more often than not.
    return lambda random, shape: random.integers(
        -most if dtype.is_signed and math.prod(shape) > 1 else 0, most, shape
    )


def _special(random: np.random.Generator, shape: Shape) -> Array:
    """Normal values with a few NaNs, infinities and zeros, so that most rows have none."""
    values = np.array(random.standard_normal(shape))
    count = min(2 * len(_SPECIAL), -(-values.size // 4))
    where = random.choice(values.size, count, replace=False)
    values.reshape(-1)[where] = np.resize(random.permutation(_SPECIAL), count)
    return values


_EIGHTHS = [step / 8 for step in range(1, 9)]

# Sums and products of these are exact in any order. None is zero, so that every term counts.
# Later ones are for fused ops that are not finite on the earlier ones.
DYADIC: dict[str, Draw] = {
    "small": _among(*_EIGHTHS, *(-value for value in _EIGHTHS)),
    "positive": _among(*_EIGHTHS[:-1]),
    "tiny positive": _among(*(value / 32 for value in _EIGHTHS)),
    "larger positive": _among(*(1 + value for value in _EIGHTHS)),
}
STRICT: dict[str, Draw] = {"normal": _normal(1), "large": _normal(100), "special": _special}


class EdgeCase(NamedTuple):
    """Finite inputs that numerically naive kernels get wrong."""

    floats: Draw = _normal(1)
    by_slot: Mapping[int, Draw] = {}  # the inputs that are drawn otherwise
    zero_rows: float = 0  # the share of each input's rows that are zero
    is_offset: bool = False


def edge_cases(program: Program) -> dict[str, EdgeCase]:
    """The edge cases that apply to the program's inputs."""
    dtypes, limits = [each.dtype for each in program.inputs], _index_limits(program)
    floats = [slot for slot, dtype in enumerate(dtypes) if dtype.is_float]
    wide = {
        slot: _wide(dtype)
        for slot, dtype in enumerate(dtypes)
        if dtype.is_integer and dtype.itemsize > 1 and slot not in limits | dict(program.sizes)
    }
    negative = _normal(1, -200)
    cases = {"all-zero": EdgeCase(zero_rows=1), "zero-row": EdgeCase(zero_rows=1 / 3)}
    if floats:
        cases["offset (normal + 1000)"] = EdgeCase(_normal(1, 1000), is_offset=True)
        cases["all-negative (normal - 200)"] = EdgeCase(negative, is_offset=True)
        cases["tiny (normal / 10000)"] = EdgeCase(_normal(1e-4))
    # Two negative inputs have a positive product, such as the scores of attention.
    for slot in floats[:_MOST_SINGLED_OUT] if len(floats) > 1 else ():
        name = f"all-negative (input {slot}) and positive"
        cases[name] = EdgeCase(DYADIC["larger positive"], {slot: negative}, is_offset=True)
    if wide:
        cases["wide-integer"] = EdgeCase(by_slot=wide)
    return cases


def at_sizes(program: Program, sizes: Sequence[int]) -> EdgeCase:
    """Ordinary inputs, with these values for the sizes of a padded program."""
    pairs = zip(dict(program.sizes), sizes, strict=True)
    return EdgeCase(by_slot={slot: _among(size) for slot, size in pairs})


def inputs_for(program: Program, draw: Draw | EdgeCase) -> list[Array]:
    """The same inputs every time. Floats come from `draw`, and indices are in range."""
    case, limits = draw if isinstance(draw, EdgeCase) else EdgeCase(draw), _index_limits(program)
    # A program may shift or scale its indices, or divide by an integer, so narrower ranges follow.
    has_integers = any(each.dtype.is_integer for each in program.inputs)
    for shrink, least in itertools.product((1, 2, 8, 1 << 63), (None, 1)) if has_integers else ():
        inputs = _drawn(program, case, {at: n // shrink for at, n in limits.items()}, least)
        if passes_checks(program, inputs):
            return inputs
    return _drawn(program, case, limits, None)


def passes_checks(program: Program, inputs: list[Array]) -> bool:
    """Whether the program takes these inputs without raising, as it would for a bad index."""
    try:
        if program.checks:
            interpret(dataclasses.replace(program, outputs=(), updates=()), inputs)
    except tuple(ERRORS.values()):
        return False
    return True


def _drawn(
    program: Program, case: EdgeCase, limits: Mapping[int, int], least: int | None
) -> list[Array]:
    random, inputs = np.random.default_rng(0), []
    for slot, (_, _, whole, dtype, _) in enumerate(program.inputs):
        shape = whole if math.prod(whole) <= _MOST_DRAWN else (_MOST_DRAWN,)
        if slot in case.by_slot:
            values = case.by_slot[slot](random, shape)
        elif dtype.is_float:
            values = case.floats(random, shape)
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
        values = _repeated(copied(np.asarray(values), dtype), whole)
        if case.zero_rows:
            _zero_rows(random, values, case.zero_rows)
        if least is not None and dtype.is_integer:
            np.maximum(values, least, out=values)
        inputs.append(values)
    for slot, bound in program.sizes:  # At a smaller size, a kernel may leave outputs unwritten.
        inputs[slot][...] = inputs[slot] if slot in case.by_slot else bound
    return inputs


def _repeated(values: Array, shape: Shape) -> Array:
    if values.shape == shape:
        return values
    whole = allocate(shape, as_dtype(values.dtype))
    for start in range(0, whole.size, values.size):
        whole.reshape(-1)[start : start + values.size] = values[: whole.size - start]
    return whole


def _zero_rows(random: np.random.Generator, values: Array, share: float) -> None:
    """A vector's rows are its elements."""
    if values.size:
        rows = values.reshape(-1, values.shape[-1] if values.ndim > 1 else 1)
        rows[random.permutation(len(rows))[: math.ceil(share * len(rows))]] = 0


def _index_limits(program: Program) -> dict[int, int]:
    """For each integer value that indices are made from, the shortest axis that they index."""
    instructions = program.instructions
    limits: dict[int, int] = {}
    # `one_hot` and labels gather nothing. Only the `size <= index` of their check gives the size.
    checked = {c.failed for c in program.checks if c.failure.error == IndexError.__name__}
    for at, (op, operands, _, _, attr) in reversed(list(enumerate(instructions))):
        bounded = [(operand, limits[at]) for operand in operands if at in limits]
        if op in (Op.GATHER, Op.SCATTER):
            axis = attr if op is Op.GATHER else attr.axis
            bounded.append((operands[1], instructions[operands[0]].shape[axis]))
        elif (
            at in checked and op is Op.LE and (size := instructions[operands[0]]).op is Op.CONSTANT
        ):
            bounded.append((operands[1], int(from_bits(size.attr, size.dtype))))
        elif at in checked:
            checked.update(each for each in operands if instructions[each].dtype is DType.Bool)
        for operand, limit in bounded:
            if instructions[operand].dtype.is_integer:
                limits[operand] = min(limit, limits.get(operand, limit))
    return limits


def plan_input(tensor_type: TensorType, random: np.random.Generator) -> Array:
    """An input for a plan of which nothing is known.

    Floats are positive, and a matrix of them leaves the size of what it multiplies about the same,
    so that values neither overflow nor sink into the slow subnormals.
    """
    shape, dtype = tensor_type
    if not dtype.is_float:
        return copied(np.asarray(random.integers(2, size=shape, dtype=np.uint8)), dtype)
    scale = 1 / math.sqrt(max(1, math.prod(shape)))
    values = _among(*(scale * value for value in _EIGHTHS[3:-1]))(random, shape)
    return copied(np.asarray(values), dtype)
