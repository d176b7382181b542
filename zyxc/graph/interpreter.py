"""The NumPy interpreter: it defines each primitive, and is the oracle for every kernel."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

from zyxc.graph.checks import fail
from zyxc.graph.dtypes import Array, DType, as_dtype, from_bits
from zyxc.graph.host.collectives import CollectiveRun, is_collective
from zyxc.graph.host.routines import ROUTINES
from zyxc.graph.ops import ELEMENTWISE, Op, identity
from zyxc.graph.program import Control, Instruction, Program
from zyxc.interrupts import deliver

Evaluator: TypeAlias = Callable[[Instruction, Sequence[Array]], Array]


def interpret(
    program: Program, inputs: Sequence[Array], evaluator: Evaluator | None = None
) -> list[Array]:
    """The program's outputs and then its updates, each a contiguous array of its own."""
    if not program.collectives:
        return _interpret(program, inputs, None, evaluator or evaluate)
    with CollectiveRun(len(program.collectives)) as run:
        return _interpret(program, inputs, run, evaluator or evaluate)


def _interpret(
    program: Program, inputs: Sequence[Array], run: CollectiveRun | None, evaluate: Evaluator
) -> list[Array]:
    results = program.results
    last_use = {at: len(program.instructions) for at in results}
    for at in reversed(range(len(program.instructions))):
        if at in last_use:
            for operand in program.instructions[at].operands:
                last_use.setdefault(operand, at)
    values = dict(enumerate(inputs))
    with np.errstate(all="ignore"):
        for at, instruction in enumerate(program.instructions):
            if at >= program.input_count and at in last_use:
                operands = [values[operand] for operand in instruction.operands]
                if run and is_collective(instruction.attr):
                    _run_checks(program, values)
                    values[at] = np.empty(instruction.shape, instruction.dtype.numpy)
                    run.wait(run.send(instruction.attr, operands, values[at]))
                else:
                    values[at] = evaluate(instruction, operands)
                for operand in instruction.operands:
                    if last_use[operand] == at:
                        values.pop(operand, None)
    _run_checks(program, values)
    wanted = results[: len(program.outputs) + len(program.updates)]
    return _unshared([values[at] for at in wanted], inputs)


def _unshared(results: Sequence[Array], inputs: Sequence[Array]) -> list[Array]:
    """Copy each result, unless it fills a new block of memory that no other result has."""
    taken, unshared = {id(_owner(x)) for x in inputs}, []
    for x in results:
        owner = _owner(x)
        is_new = id(owner) not in taken and owner.flags.owndata and owner.nbytes == x.nbytes
        unshared.append(x if is_new and x.flags.carray else np.array(x, order="C"))
        taken.add(id(owner))
    return unshared


def _owner(x: Array) -> Array:
    return x.base if isinstance(x.base, np.ndarray) else x


def _run_checks(program: Program, values: dict[int, Array]) -> None:
    """Run the checks whose operands have been computed so far."""
    for failure, failed, details in program.checks:
        if values.keys() >= {failed, *details} and values[failed]:
            fail(failure, (values[at] for at in details))


def evaluate(instruction: Instruction, operands: Sequence[Array]) -> Array:
    """The value of one instruction. It may be a view of an operand."""
    op, _, shape, dtype, attr = instruction
    if op is Op.CONTROL:
        return run_control(attr, operands, evaluate)
    if 0 in shape:
        return np.empty(shape, dtype.numpy)
    if op in _COMPUTED_WIDE:
        operands = [x.astype(np.float32) if as_dtype(x.dtype).is_half else x for x in operands]
    if op in _FUNCTIONS:
        result = _FUNCTIONS[op](*operands)
    else:
        result = _STRUCTURED[op](instruction, *operands)
    return np.asarray(result).astype(dtype.numpy, copy=False)


def run_control(control: Control, operands: Sequence[Array], evaluator: Evaluator) -> Array:
    """An array of objects, which holds the results."""
    results, count = np.empty(len(control.result_types), object), control.carry_count
    if control.kind == "cond":
        values = interpret(control.bodies[0 if operands[0] else 1], operands, evaluator)
    else:
        (body,), carries, rest = control.bodies, list(operands[:count]), operands[count:]
        sequences, constants = rest[: control.sequence_count], rest[control.sequence_count :]
        stacks = [np.empty(shape, dtype.numpy) for shape, dtype in control.result_types[count:]]
        steps: Iterable[int] = range(control.length)[:: -1 if control.reverse else 1]
        if control.kind == "while":
            steps = itertools.takewhile(lambda _: carries[0], itertools.count())
        for step in steps:
            deliver()
            values = interpret(
                body, [*carries, *(x[step, ...] for x in sequences), *constants], evaluator
            )
            carries = values[len(stacks) :]
            for stack, value in zip(stacks, values, strict=False):
                stack[step] = value
        values = [*carries, *stacks]
    for at, value in enumerate(values):
        results[at] = value
    return results


def _in_double(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *operands: function(*(x.astype(np.float64) for x in operands))


def _divide(a: Array, b: Array) -> Any:
    if a.dtype.kind == "f":
        return a / b
    return (a - np.fmod(a, b)) // b


def _extreme(beats: Callable[[Array, Array], Any]) -> Callable[[Array, Array], Any]:
    return lambda a, b: np.where(beats(a, b) | (a != a), a, b)


def _cast(instruction: Instruction, x: Array) -> Array:
    dtype = instruction.dtype
    if x.dtype.kind == "f" and dtype.is_integer and dtype is not DType.U64:
        return x.astype(np.int64)
    return x.astype(np.float32) if dtype.is_half else x


def _iota(instruction: Instruction) -> Array:
    shape, axis = instruction.shape, instruction.attr
    counted = np.arange(shape[axis]).astype(instruction.dtype.accumulator.numpy)
    return np.broadcast_to(counted.reshape((-1,) + (1,) * (len(shape) - axis - 1)), shape)


def _along(axis: int, start: int, count: int, step: int) -> tuple[slice, ...]:
    stop = start + count * step
    return (*[slice(None)] * axis, slice(start, stop if stop >= 0 else None, step))


def _slice(instruction: Instruction, x: Array) -> Array:
    axis, start, step = instruction.attr
    return x[_along(axis, start, instruction.shape[axis], step)]


def _pad(instruction: Instruction, x: Array) -> Array:
    axis, before, step, fill = instruction.attr
    padded = np.full(instruction.shape, from_bits(fill, instruction.dtype))
    padded[_along(axis, before, x.shape[axis], step)] = x
    return padded


def _window(instruction: Instruction, x: Array) -> Array:
    axis, step, dilation = instruction.attr
    span = (instruction.shape[-1] - 1) * dilation + 1
    windows = np.lib.stride_tricks.sliding_window_view(x, span, axis)
    return windows[_along(axis, 0, instruction.shape[axis], step)][..., ::dilation]


COMBINE: dict[Op, np.ufunc] = {
    Op.ADD: np.add,
    Op.MUL: np.multiply,
    Op.MAX: np.maximum,
    Op.MIN: np.minimum,
}


def _sum_dtype(combine: Op, x: Array) -> np.dtype[Any]:
    """Sums run in double, so that the oracle does not depend on their order."""
    return np.dtype(np.float64) if combine is Op.ADD and x.dtype.kind == "f" else x.dtype


def _reduce(instruction: Instruction, x: Array) -> Any:
    combine, axes = instruction.attr
    start = identity(combine, instruction.dtype)
    return COMBINE[combine].reduce(x, axis=axes, dtype=_sum_dtype(combine, x), initial=start)


def _scan(instruction: Instruction, x: Array) -> Array:
    combine, axis = instruction.attr
    running = COMBINE[combine].accumulate(x, axis=axis, dtype=_sum_dtype(combine, x))
    return running + 0 if combine is Op.ADD else running


def _contract(instruction: Instruction, left: Array, right: Array) -> Array:
    left_labels, right_labels = instruction.attr
    sizes = dict(zip(left_labels + right_labels, left.shape + right.shape, strict=True))
    k = [label for label in left_labels if label < 0]
    batch, (m, n) = instruction.attr.batch, instruction.attr.free

    def grouped(x: Array, labels: tuple[int, ...], *groups: list[int]) -> Array:
        order = [labels.index(label) for group in groups for label in group]
        return x.transpose(order).reshape([math.prod(map(sizes.__getitem__, g)) for g in groups])

    product = grouped(left, left_labels, batch, m, k) @ grouped(right, right_labels, batch, k, n)
    produced = batch + m + n
    ungrouped: Array = (product + 0).reshape([sizes[label] for label in produced])
    return np.transpose(ungrouped, np.argsort(produced).tolist())


def clamped(indices: Array, size: int) -> Array:
    return np.asarray(np.clip(indices, 0, size - 1), np.int64)


_MAX_INDEXED_AXES = 32


def _as_3d(axis: int, x: Array) -> Array:
    """`x` on three axes, since NumPy's indexing fails or crashes on many."""
    return x.reshape(math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :]))


def _gather(instruction: Instruction, table: Array, indices: Array) -> Array:
    axis = instruction.attr
    indices = clamped(indices, table.shape[axis])
    if table.ndim > _MAX_INDEXED_AXES:  # Merging axes would store a table that is broadcast.
        table, indices, axis = _as_3d(axis, table), _as_3d(axis, indices), 1
    return np.take_along_axis(table, indices, axis).reshape(instruction.shape)


def _scatter(instruction: Instruction, base: Array, indices: Array, updates: Array) -> Array:
    combine, axis = instruction.attr
    result, indices, updates = (_as_3d(axis, x) for x in (base.copy(), indices, updates))
    where: list[Array] = list(np.indices(indices.shape, sparse=True))
    where[1] = clamped(indices, base.shape[axis])
    if combine is None:
        result[tuple(where)] = updates
    else:
        COMBINE[combine].at(result, tuple(where), updates)
    return result.reshape(base.shape)


def _call(instruction: Instruction, *operands: Array) -> Array:
    routine, parameters = instruction.attr
    return np.reshape(ROUTINES[routine](*operands, *parameters), instruction.shape)


_ROUNDED_ONCE: dict[Op, Callable[..., Any]] = {
    Op.EXP: np.exp,
    Op.EXP2: np.exp2,
    Op.EXPM1: np.expm1,
    Op.LOG: np.log,
    Op.LOG2: np.log2,
    Op.LOG10: np.log10,
    Op.LOG1P: np.log1p,
    Op.SIN: np.sin,
    Op.COS: np.cos,
    Op.TAN: np.tan,
    Op.ASIN: np.arcsin,
    Op.ACOS: np.arccos,
    Op.ATAN: np.arctan,
    Op.SINH: np.sinh,
    Op.COSH: np.cosh,
    Op.TANH: np.tanh,
    Op.ASINH: np.arcsinh,
    Op.ACOSH: np.arccosh,
    Op.ATANH: np.arctanh,
    Op.ERF: np.frompyfunc(math.erf, 1, 1),
    Op.ERFC: np.frompyfunc(math.erfc, 1, 1),
    Op.POW: np.float_power,
    Op.ATAN2: np.arctan2,
}

_FUNCTIONS: dict[Op, Callable[..., Any]] = {
    **{op: _in_double(function) for op, function in _ROUNDED_ONCE.items()},
    Op.BARRIER: lambda x: x,
    Op.NEG: np.negative,
    Op.ABS: np.abs,
    Op.SQRT: np.sqrt,
    Op.FLOOR: np.floor,
    Op.CEIL: np.ceil,
    Op.ROUND: np.rint,
    Op.TRUNC: np.trunc,
    Op.ADD: np.add,
    Op.SUB: np.subtract,
    Op.MUL: np.multiply,
    Op.DIV: _divide,
    Op.REM: np.fmod,
    Op.MAX: _extreme(np.greater),
    Op.MIN: _extreme(np.less),
    Op.AND: np.bitwise_and,
    Op.OR: np.bitwise_or,
    Op.XOR: np.bitwise_xor,
    Op.SHL: np.left_shift,
    Op.SHR: np.right_shift,
    Op.LT: np.less,
    Op.LE: np.less_equal,
    Op.EQ: np.equal,
    Op.NE: np.not_equal,
    Op.WHERE: np.where,
}

_STRUCTURED: dict[Op, Callable[..., Any]] = {
    Op.CONSTANT: lambda at: np.broadcast_to(from_bits(at.attr, at.dtype), at.shape),
    Op.IOTA: _iota,
    Op.CAST: _cast,
    Op.BITCAST: lambda at, x: x.view(at.dtype.numpy),
    Op.RESHAPE: lambda at, x: x.reshape(at.shape),
    Op.EXPAND: lambda at, x: np.broadcast_to(x, at.shape),
    Op.PERMUTE: lambda at, x: x.transpose(at.attr),
    Op.SLICE: _slice,
    Op.PAD: _pad,
    Op.WINDOW: _window,
    Op.CONCAT: lambda at, *parts: np.concatenate(parts, at.attr),
    Op.REDUCE: _reduce,
    Op.SCAN: _scan,
    Op.CONTRACT: _contract,
    Op.GATHER: _gather,
    Op.SCATTER: _scatter,
    Op.CALL: _call,
    Op.RESULT: lambda at, results: results[at.attr],
}

# F16 and BF16 operands of these are widened to F32, and the result is rounded once.
_COMPUTED_WIDE = (ELEMENTWISE - {Op.BITCAST}) | {
    Op.REDUCE,
    Op.SCAN,
    Op.CONTRACT,
    Op.SCATTER,
    Op.CALL,
}

INTERPRETED = frozenset({*_FUNCTIONS, *_STRUCTURED, Op.CONTROL})
