"""Forward error analysis: how far a correct kernel may be from the interpreter, per element.

Each value carries an error bound: 0 if every order of evaluation gives exactly that value, and
infinity if rounding could make it anything, as it can the sign of a sum that is nearly zero.
Integers and Bools have only those two bounds.
"""

import itertools
import math
from collections.abc import Callable, Container, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from zyxc.graph.dtypes import Array, DType, from_bits, to_bits
from zyxc.graph.editing import reachable
from zyxc.graph.interpreter import evaluate
from zyxc.graph.narrow import WIDE
from zyxc.graph.ops import ELEMENTWISE, TRANSCENDENTAL, VIEWS, Op
from zyxc.graph.program import Instruction, Program
from zyxc.graph.transforms.slicing import Span
from zyxc.tune.verify import chunking

_APPROXIMATE = TRANSCENDENTAL | {Op.DIV, Op.SQRT}
_FUNCTION_ULPS = 8
_GRAIN_SAMPLE = 64  # elements, which nearly always show if there is no grain


class Limits(NamedTuple):
    epsilon: float
    smallest: float  # what underflow may lose
    largest: float

    @classmethod
    def of(cls, dtype: DType) -> "Limits":
        one, infinity = to_bits(1, dtype), to_bits(math.inf, dtype)
        above_one, least, most = (float(from_bits(b, dtype)) for b in (one + 1, 1, infinity - 1))
        wide = np.finfo(dtype.accumulator.numpy)
        smallest = max(least, float(wide.smallest_normal))
        return cls(above_one - 1, smallest, most)


class Interval(NamedTuple):
    """The interpreter's value, and how far from it a correct kernel's may be."""

    value: Array
    bound: Array

    @property
    def wide(self) -> Array:
        is_float = self.value.dtype.kind not in "iub"
        return self.value.astype(np.float64) if is_float else self.value

    @property
    def magnitude(self) -> Array:
        size = np.asarray(np.abs(self.wide))
        return size if np.isfinite(size.max(initial=0)) else np.where(np.isfinite(size), size, 0)

    @property
    def ends(self) -> tuple[Array, ...]:
        if not self.bound.any():
            return (self.wide,)
        upper = -(-self.wide - self.bound)  # Adding a bound of 0 would turn -0 into 0.
        return np.asarray(self.wide - self.bound), np.asarray(upper)

    def may_be(self, point: Array | float) -> Array:
        """Where the value is inexact and `point` is within its error bound."""
        return np.asarray((self.bound > 0) & (np.abs(self.wide - point) <= self.bound))


# Gives an error bound from an instruction, its value, its operands, and `is_required_cast`.
Propagation: TypeAlias = Callable[[Instruction, Array, list[Interval], bool], Array]


def error_bounds(
    program: Program, inputs: Sequence[Array], propagate: Propagation | None = None
) -> list[Array]:
    """The error bound of each output. It costs many runs of the interpreter."""
    propagate = propagate or bound_of
    last_use = {at: user for user, each in enumerate(program.instructions) for at in each.operands}
    values = {slot: Interval(value, _exact(value)) for slot, value in enumerate(inputs)}
    required = _required_casts(program)
    with np.errstate(all="ignore"):
        for at, instruction in list(enumerate(program.instructions))[program.input_count :]:
            operands = [values[operand] for operand in instruction.operands]
            value = evaluate(instruction, [operand.value for operand in operands])
            values[at] = Interval(value, propagate(instruction, value, operands, at in required))
            for operand in set(instruction.operands).difference(program.outputs):
                if last_use[operand] == at:
                    del values[operand]
    return [values[at].bound for at in program.outputs]


class ChunkedBounds:
    """Error bounds in bounded memory, of whole outputs or of a block of one."""

    def __init__(self, program: Program, inputs: Sequence[Array], propagate: Propagation) -> None:
        self._program, self._propagate = program, propagate
        self._inputs = [Interval(value, _exact(value)) for value in inputs]
        self._required = _required_casts(program)

    def lower(self) -> list[Array]:
        """Bounds that take large intermediate values to be exact, and so are quick but smaller."""
        steps, large = self._program.instructions, large_intermediates(self._program)
        analysed = reachable(self._program.outputs, lambda at: set(steps[at].operands) - large)
        chunked = self._analysing(analysed)
        return [each.bound for each in chunked.outputs(self._inputs)]

    def full(self, output: int, spans: Sequence[Span]) -> Array:
        chunked = self._analysing(range(len(self._program.instructions)))
        return chunked.block(self._inputs, output, spans).bound

    def _analysing(self, analysed: Container[int]) -> chunking.ChunkedProgram[Interval]:
        def step(at: int, instruction: Instruction, operands: list[Interval]) -> Interval:
            value = evaluate(instruction, [operand.value for operand in operands])
            if at not in analysed:
                return Interval(value, _exact(value))
            bound = self._propagate(instruction, value, operands, at in self._required)
            return Interval(value, bound)

        def join(first: Interval, second: Interval, axis: int) -> Interval:
            pairs = zip(first, second, strict=True)
            return Interval(*(np.concatenate(pair, axis) for pair in pairs))

        return chunking.ChunkedProgram(self._program, step, join)


def large_intermediates(program: Program) -> set[int]:
    """The computed values that are larger than a chunk, and than every output."""
    steps = program.instructions
    most = max([chunking.CHUNK, *(math.prod(steps[at].shape) for at in program.outputs)])
    computed = (at for at, step in enumerate(steps) if step.operands and step.op not in VIEWS)
    return {at for at in computed if math.prod(steps[at].shape) > most}


def _required_casts(program: Program) -> set[int]:
    """Narrowing casts of matmul operands. Every kernel must round these exactly alike."""
    steps, found = program.instructions, set()
    operands = (steps[at] for step in steps if step.op is Op.CONTRACT for at in step.operands)
    for at in (operand.operands[0] for operand in operands if operand.op is Op.CAST):
        while steps[at].op in VIEWS:
            at = steps[at].operands[0]
        if steps[at].op is Op.CAST and steps[at].dtype in WIDE:
            found.add(at)
    return found


def _exact(value: Array) -> Array:
    return np.broadcast_to(0.0, value.shape)


def _inf_at(where: Array | np.bool | bool) -> Array:
    return np.where(where, np.inf, 0.0)


def _in_double(instruction: Instruction, *operands: Array, **changes: object) -> Array:
    """The instruction on F64 operands, with `changes` to its attribute."""
    attr = instruction.attr._replace(**changes) if changes else instruction.attr
    return evaluate(
        instruction._replace(dtype=DType.F64, attr=attr), list(map(np.asarray, operands))
    )


def bound_of(
    instruction: Instruction, value: Array, operands: list[Interval], is_required_cast: bool = False
) -> Array:
    op, dtype = instruction.op, instruction.dtype
    bounds = [operand.bound for operand in operands]
    if not operands or not value.size:
        return _exact(value)
    if op in VIEWS:
        return _in_double(instruction, *bounds, **({"fill": 0} if op is Op.PAD else {}))
    if op is Op.WHERE:
        return np.asarray(bounds[0] + np.where(operands[0].value, bounds[1], bounds[2]))
    if op is Op.GATHER:
        return np.asarray(bounds[1] + _in_double(instruction, bounds[0], operands[1].value))
    if op in ELEMENTWISE:
        bound = _elementwise_bound(instruction, value, operands, is_required_cast)
    elif op is Op.CALL:
        # A host routine's condition number is unknown, so assume that half the digits are right.
        trusted = math.sqrt(Limits.of(dtype).epsilon) if dtype.is_float else 0
        largest = Interval(value, value).magnitude.max()
        bound = trusted * largest + _inf_at(any(incoming.any() for incoming in bounds))
    else:
        bound = _reduction_bound(instruction, value, operands)
    is_unbounded = ~np.isfinite(bound)
    if dtype.is_float:
        bound = np.where(np.isfinite(value), bound, 0)
        reach = Interval(value, bound).magnitude + bound
        is_unbounded |= (bound > 0) & (reach > Limits.of(dtype).largest)
    else:
        is_unbounded |= bound > 0
    return np.broadcast_to(np.where(is_unbounded, np.inf, bound), value.shape)


def noisy_bound_of(
    instruction: Instruction, value: Array, operands: list[Interval], is_required_cast: bool = False
) -> Array:
    """`bound_of` for inputs that are a large offset plus noise, with a tighter bound on sums.

    The usual bound on such a sum would hide the cancellation in a one-pass variance. But while the
    noise is as wide as the total's ULP, each rounding may go either way, so the error grows as the
    square root of the count. The kernel is then allowed 12 standard deviations.
    """
    bound = bound_of(instruction, value, operands, is_required_cast)
    is_sum = instruction.op is Op.REDUCE and instruction.attr.combine is Op.ADD
    if not (is_sum and instruction.dtype.is_float and operands[0].value.size):
        return bound
    (terms,), axes = operands, instruction.attr.axes
    count, abs_sum = terms.value.size // value.size, terms.magnitude.sum(axes)
    ulp, noise = (Limits.of(instruction.dtype.accumulator).epsilon * abs_sum, terms.wide.std(axes))
    is_noisy = (ulp < 2 * noise) & (noise < abs_sum / count / 100)
    error = terms.bound.sum(axes) + math.sqrt(count) * ulp
    tight = _rounded(Interval(value, error), instruction.dtype)
    return np.where(is_noisy & np.isfinite(bound), tight, bound)


def _elementwise_bound(
    instruction: Instruction, value: Array, operands: list[Interval], is_required_cast: bool
) -> Array:
    """The error propagated from the ends of the operands' intervals, plus the op's rounding."""
    op, dtype = instruction.op, instruction.dtype
    incoming = np.asarray(sum(operand.bound for operand in operands))
    if op is Op.BITCAST:  # The bits of a NaN are not specified.
        return _inf_at((incoming > 0) | (operands[0].value != operands[0].value))
    bound = _inf_at(np.isinf(incoming))
    if operands[0].wide.dtype.kind == "f":
        for corner in (
            itertools.product(*(each.ends for each in operands)) if incoming.any() else ()
        ):
            moved = evaluate(instruction, corner)
            bound = np.maximum(bound, _distance(moved, value) if dtype.is_float else moved != value)
        bound = bound + _inf_at(_is_singular(instruction, operands))
    if is_required_cast or not dtype.is_float:
        return bound
    return np.asarray(bound + _roundoff(instruction, value, operands, bound))


def _roundoff(
    instruction: Instruction, value: Array, operands: list[Interval], moved: Array
) -> Array:
    """An elementwise op's own rounding error, given the error `moved` from its operands."""
    op, dtype = instruction.op, instruction.dtype
    centres = [operand.wide for operand in operands]
    precise = _in_double(instruction, *centres)
    is_exact = (moved == 0) & (precise == value)
    overflows = np.isfinite(precise) & ~np.isfinite(value)
    if dtype is DType.F64:  # No wider type can check it, so it counts as exact if it fits F32.
        is_exact &= _fits_f32(value)
        if op in (Op.MUL, Op.DIV):  # A later sum may use the unrounded result, as in an FMA.
            left, right = centres
            is_exact &= (_fits_f32(left) & _fits_f32(right)) | (left == 0) | (right == 0)
            overflows = np.isinf(value) & np.isfinite(left) & np.isfinite(right) & (right != 0)
    if op in _APPROXIMATE:  # These must be exact only where they map zero to zero.
        is_exact &= (precise == 0) & (centres[0] == 0)
    ulps = _FUNCTION_ULPS if op in _APPROXIMATE and not dtype.is_half else 1
    epsilon, smallest, _ = Limits.of(dtype)
    error = ulps * epsilon * (abs(precise) + moved) + smallest
    return np.asarray(np.where(is_exact | ~np.isfinite(precise), 0, error) + _inf_at(overflows))


def _fits_f32(doubles: Array) -> Array:
    return np.asarray(doubles.astype(np.float32) == doubles)


def _distance(a: Array, b: Array) -> Array:
    """The absolute difference, with 0 and -0 the smallest subnormal apart."""
    a, b = a.astype(np.float64), b.astype(np.float64)
    by_sign = (np.signbit(a) != np.signbit(b)) * math.ulp(0.0)
    return np.where(np.isnan(a) & np.isnan(b), 0, np.where(a == b, by_sign, np.abs(a - b)))


def _is_singular(instruction: Instruction, operands: list[Interval]) -> Array:
    """Where the result may move further within the operands' ranges than it does at their ends.

    Every other op is monotonic wherever it is a number, or is even and grows away from zero.
    """
    x, y = operands[0], operands[-1]
    match instruction.op:
        case Op.CAST if instruction.dtype.is_integer:
            lowest = -1 if instruction.dtype is DType.U64 else -(2.0**63)
            is_defined = (x.wide > lowest) & (x.wide < 2.0**63)
            return np.asarray(~is_defined | (x.bound >= 1))  # Both ends may wrap round to it.
        case Op.CAST if instruction.dtype is DType.Bool:
            return x.may_be(0)
        case Op.EQ | Op.NE:
            return Interval(x.value, x.bound + y.bound).may_be(y.wide)
        case Op.ASIN | Op.ACOS | Op.ATANH:  # The whole domain may lie between the ends.
            return x.may_be(1) | x.may_be(-1)
        case Op.SIN | Op.COS:
            return np.asarray(x.bound > 0.1)
        case Op.TAN:
            return Interval(np.cos(x.wide), x.bound).may_be(0)
        case Op.ATAN2:
            return x.may_be(0)
        case Op.DIV:
            return y.may_be(0)
        case Op.REM:  # It jumps at each multiple of the divisor.
            slack = x.bound + np.where(y.bound > 0, y.bound * np.abs(x.wide / y.wide), 0)
            rest = Interval(np.abs(np.fmod(x.wide, y.wide)), slack + y.bound)
            return np.asarray(y.may_be(0) | rest.may_be(0) | rest.may_be(np.abs(y.wide)))
        case Op.POW:
            # A negative base has a power, or one with its sign, only for a whole exponent.
            may_be_whole = np.signbit(x.wide) & y.may_be(np.rint(y.wide))
            may_hide_nan = (np.isnan(x.wide) & y.may_be(0)) | (x.may_be(1) & np.isnan(y.wide))
            return np.asarray(x.may_be(0) | may_be_whole | may_hide_nan)
    return np.asarray(False)


def _reduction_bound(instruction: Instruction, value: Array, operands: list[Interval]) -> Array:
    """Reductions, scans, contractions and scatters."""
    op, dtype = instruction.op, instruction.dtype
    terms = operands[::2] if op is Op.SCATTER else operands

    def total(*parts: Array) -> Array:
        if op is Op.SCATTER:
            return _in_double(instruction, parts[0], operands[1].value, parts[1], combine=Op.ADD)
        return _in_double(instruction, *parts, **({} if op is Op.CONTRACT else {"combine": Op.ADD}))

    sizes = [term.magnitude.astype(np.float64, copy=False) for term in terms]
    if op is Op.CONTRACT:
        left, right = (term.bound for term in terms)
        carried = total(left, sizes[1] + right) if left.any() else _exact(value)
        carried = carried + total(sizes[0], right) if right.any() else carried
        if not np.isfinite(value).all():  # An infinity times what may have either sign, or none.
            infinite = [np.isinf(term.wide) * 1.0 for term in terms]
            doubtful = [term.may_be(0) * 1.0 for term in terms]
            meetings = total(doubtful[0], infinite[1]) + total(infinite[0], doubtful[1])
            carried = carried + _inf_at(meetings > 0)
    else:
        carried = total(*(term.bound for term in terms))
    if op is Op.SCATTER:
        carried = carried + _inf_at(operands[1].bound.any())
    combine = Op.ADD if op is Op.CONTRACT else instruction.attr.combine
    if not dtype.is_float or combine is None:
        return np.asarray(carried)
    if combine in (Op.MAX, Op.MIN):  # The order decides which zero wins.
        return np.asarray(carried + (value == 0) * Limits.of(dtype).smallest)

    # A scatter accumulates in memory, and so in the result's own type.
    running = Limits.of(dtype if op is Op.SCATTER else dtype.accumulator)
    if op is Op.CONTRACT:
        count = np.asarray(float(instruction.attr.summed_size(sizes[0].shape)))
    else:
        count = total(*map(np.ones_like, sizes))
    if combine is Op.MUL:
        precise = _in_double(instruction, terms[0].wide)
        logarithms = np.log(np.where(sizes[0] > 0, sizes[0], 1))
        reach = np.maximum(total(logarithms.clip(min=0)), total((-logarithms).clip(min=0)))
        relative = total(np.where(terms[0].bound > 0, terms[0].bound / sizes[0], 0))
        may_leave_range = (reach > 0.95 * math.log(running.largest)) | (relative >= 1)
        error = Interval(precise, relative).magnitude * np.expm1(relative + count * running.epsilon)
        return np.asarray(_rounded(Interval(precise, error), dtype) + _inf_at(may_leave_range))
    precise, abs_sum = total(*(term.wide for term in terms)), total(*sizes)
    grains = list(map(_grain, sizes))
    grain = math.prod(grains) if op is Op.CONTRACT else min(grains)
    is_exact = (carried == 0) & (abs_sum * running.epsilon <= grain) & (precise == value)
    # A fused product that underflows keeps its sign.
    if op is Op.CONTRACT and not grain and is_exact.any():
        is_exact &= total(*(np.sign(size) for size in sizes)) == 0
    # A long sum's rounding errors partly cancel. Its underflows may not.
    roundings = np.minimum(count, 32 * np.sqrt(count)) * running.epsilon * (abs_sum + carried)
    error = _rounded(Interval(precise, carried + roundings + count * running.smallest), dtype)
    return np.asarray(np.where(is_exact, 0, error) + _inf_at(abs_sum + carried > running.largest))


def _rounded(total: Interval, dtype: DType) -> Array:
    """The error bound of an accumulator after rounding to `dtype`, in which it may overflow."""
    epsilon, smallest, largest = Limits.of(dtype)
    bound = total.bound + epsilon * (total.magnitude + total.bound) + smallest
    return np.asarray(bound + _inf_at(Interval(total.magnitude, bound).may_be(largest)))


def _grain(sizes: Array) -> float:
    """The largest power of two that divides all of `sizes`, or 0 if it is too small to matter."""
    if sizes.size > _GRAIN_SAMPLE and not _grain(sizes.flat[:_GRAIN_SAMPLE]):
        return 0.0
    scaled = sizes * 2.0**24
    whole = scaled.astype(np.int64)
    if not np.array_equal(whole, scaled):
        return 0.0
    bits = int(np.bitwise_or.reduce(whole, axis=None))
    return (bits & -bits) / 2.0**24 if bits else 1.0
