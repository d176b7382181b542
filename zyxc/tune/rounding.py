"""How far a right kernel may be from the interpreter, element by element.

Each value carries a radius: 0 if every order of evaluation gives exactly that value, and infinity
if rounding could make it anything, as it can the sign of a sum that is nearly zero. Integers and
Bools have only those two.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from zyxc.graph.dtypes import Array, DType, from_bits, to_bits
from zyxc.graph.interpreter import evaluate
from zyxc.graph.narrow import WIDE
from zyxc.graph.ops import ELEMENTWISE, TRANSCENDENTAL, VIEWS, Op
from zyxc.graph.program import Instruction, Program

_APPROXIMATE = TRANSCENDENTAL | {Op.DIV, Op.SQRT}
_FUNCTION_ULPS = 8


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


class Ball(NamedTuple):
    """The interpreter's value, and how far from it a right kernel's may be."""

    value: Array
    radius: Array

    @property
    def wide(self) -> Array:
        is_float = self.value.dtype.kind not in "iub"
        return self.value.astype(np.float64) if is_float else self.value

    @property
    def magnitude(self) -> Array:
        return np.asarray(np.nan_to_num(np.abs(self.wide), nan=0, posinf=0))

    @property
    def ends(self) -> tuple[Array, ...]:
        if not self.radius.any():
            return (self.wide,)
        upper = -(-self.wide - self.radius)  # Adding a radius of 0 would turn -0 into 0.
        return np.asarray(self.wide - self.radius), np.asarray(upper)

    def may_be(self, point: Array | float) -> Array:
        """Where rounding decides whether it is at `point`, and so decides on which side."""
        return np.asarray((self.radius > 0) & (np.abs(self.wide - point) <= self.radius))


# From an instruction, its value, its operands, and whether every kernel must round just as it does.
Propagation: TypeAlias = Callable[[Instruction, Array, list[Ball], bool], Array]


def radii(
    program: Program, inputs: Sequence[Array], propagate: Propagation | None = None
) -> list[Array]:
    """The radius of each of the program's outputs. It costs many runs of the interpreter."""
    propagate = propagate or radius_of
    last_use = {at: user for user, each in enumerate(program.instructions) for at in each.operands}
    balls = {slot: Ball(value, _exact(value)) for slot, value in enumerate(inputs)}
    demanded = _narrowings_for_products(program)
    with np.errstate(all="ignore"):
        for at, instruction in list(enumerate(program.instructions))[program.input_count :]:
            operands = [balls[operand] for operand in instruction.operands]
            value = evaluate(instruction, [operand.value for operand in operands])
            balls[at] = Ball(value, propagate(instruction, value, operands, at in demanded))
            for operand in set(instruction.operands).difference(program.outputs):
                if last_use[operand] == at:
                    del balls[operand]
    return [balls[at].radius for at in program.outputs]


def _narrowings_for_products(program: Program) -> set[int]:
    """Casts that no kernel may leave out or do another way, so that their rounding is no excuse."""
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


def _unknown(where: Array | np.bool | bool) -> Array:
    return np.where(where, np.inf, 0.0)


def _in_double(instruction: Instruction, *operands: Array, **changes: object) -> Array:
    """The instruction on F64 operands, with `changes` to its attribute."""
    attr = instruction.attr._replace(**changes) if changes else instruction.attr
    return evaluate(
        instruction._replace(dtype=DType.F64, attr=attr), list(map(np.asarray, operands))
    )


def radius_of(
    instruction: Instruction, value: Array, operands: list[Ball], is_demanded: bool = False
) -> Array:
    op, dtype = instruction.op, instruction.dtype
    spreads = [operand.radius for operand in operands]
    if not operands or not value.size:
        return _exact(value)
    if op in VIEWS:
        return _in_double(instruction, *spreads, **({"fill": 0} if op is Op.PAD else {}))
    if op is Op.WHERE:
        return np.asarray(spreads[0] + np.where(operands[0].value, spreads[1], spreads[2]))
    if op is Op.GATHER:
        return np.asarray(spreads[1] + _in_double(instruction, spreads[0], operands[1].value))
    if op in ELEMENTWISE:
        radius = _elementwise(instruction, value, operands, is_demanded)
    elif op is Op.CALL:
        # Nothing is known of a routine's condition, so half the digits are taken on trust.
        trusted = math.sqrt(Limits.of(dtype).epsilon) if dtype.is_float else 0
        largest = Ball(value, value).magnitude.max()
        radius = trusted * largest + _unknown(any(spread.any() for spread in spreads))
    else:
        radius = _folded(instruction, value, operands)
    is_unknown = ~np.isfinite(radius)
    if dtype.is_float:
        radius = np.where(np.isfinite(value), radius, 0)
        reach = Ball(value, radius).magnitude + radius
        is_unknown |= (radius > 0) & (reach > Limits.of(dtype).largest)
    else:
        is_unknown |= radius > 0
    return np.broadcast_to(np.where(is_unknown, np.inf, radius), value.shape)


def _elementwise(
    instruction: Instruction, value: Array, operands: list[Ball], is_demanded: bool
) -> Array:
    """The furthest that the result moves at the ends of its operands' ranges, and its rounding."""
    op, dtype = instruction.op, instruction.dtype
    spread = np.asarray(sum(operand.radius for operand in operands))
    if op is Op.BITCAST:  # The bits of a NaN are not specified.
        return _unknown((spread > 0) | (operands[0].value != operands[0].value))
    radius = _unknown(np.isinf(spread))
    if operands[0].wide.dtype.kind == "f":
        for corner in itertools.product(*(each.ends for each in operands)) if spread.any() else ():
            moved = evaluate(instruction, corner)
            radius = np.maximum(
                radius, _distance(moved, value) if dtype.is_float else moved != value
            )
        radius = radius + _unknown(_is_singular(instruction, operands))
    if is_demanded or not dtype.is_float:
        return radius
    return np.asarray(radius + _rounding(instruction, value, operands, radius))


def _rounding(instruction: Instruction, value: Array, operands: list[Ball], moved: Array) -> Array:
    """An elementwise op's own error, once its operands have `moved` its result that far."""
    op, dtype = instruction.op, instruction.dtype
    centres = [operand.wide for operand in operands]
    precise = _in_double(instruction, *centres)
    is_exact = (moved == 0) & (precise == value)
    overflows = np.isfinite(precise) & ~np.isfinite(value)
    if dtype is DType.F64:  # Nothing wider can tell, so a result counts as exact if it is short.
        is_exact &= _is_short(value)
        if op in (Op.MUL, Op.DIV):  # A sum may take in either, unrounded.
            left, right = centres
            is_exact &= (_is_short(left) & _is_short(right)) | (left == 0) | (right == 0)
            overflows = np.isinf(value) & np.isfinite(left) & np.isfinite(right) & (right != 0)
    if op in _APPROXIMATE:  # These have to get only a zero right, where it comes from one.
        is_exact &= (precise == 0) & (centres[0] == 0)
    ulps = _FUNCTION_ULPS if op in _APPROXIMATE and not dtype.is_half else 1
    epsilon, smallest, _ = Limits.of(dtype)
    error = ulps * epsilon * (abs(precise) + moved) + smallest
    return np.asarray(np.where(is_exact | ~np.isfinite(precise), 0, error) + _unknown(overflows))


def _is_short(doubles: Array) -> Array:
    return np.asarray(doubles.astype(np.float32) == doubles)


def _distance(a: Array, b: Array) -> Array:
    """The two zeros are as near as different values can be."""
    a, b = a.astype(np.float64), b.astype(np.float64)
    by_sign = (np.signbit(a) != np.signbit(b)) * math.ulp(0.0)
    return np.where(np.isnan(a) & np.isnan(b), 0, np.where(a == b, by_sign, np.abs(a - b)))


def _is_singular(instruction: Instruction, operands: list[Ball]) -> Array:
    """Where the result may move further within the operands' ranges than it does at their ends.

    Every other op is monotonic wherever it is a number, or is even and grows away from zero.
    """
    x, y = operands[0], operands[-1]
    match instruction.op:
        case Op.CAST if instruction.dtype.is_integer:
            lowest = -1 if instruction.dtype is DType.U64 else -(2.0**63)
            is_defined = (x.wide > lowest) & (x.wide < 2.0**63)
            return np.asarray(~is_defined | (x.radius >= 1))  # Both ends may wrap round to it.
        case Op.CAST if instruction.dtype is DType.Bool:
            return x.may_be(0)
        case Op.EQ | Op.NE:
            return Ball(x.value, x.radius + y.radius).may_be(y.wide)
        case Op.ASIN | Op.ACOS | Op.ATANH:  # The whole domain may lie between the ends.
            return x.may_be(1) | x.may_be(-1)
        case Op.SIN | Op.COS:
            return np.asarray(x.radius > 0.1)
        case Op.TAN:
            return Ball(np.cos(x.wide), x.radius).may_be(0)
        case Op.ATAN2:
            return x.may_be(0)
        case Op.DIV:
            return y.may_be(0)
        case Op.REM:  # It jumps at each multiple of the divisor.
            slack = x.radius + np.where(y.radius > 0, y.radius * np.abs(x.wide / y.wide), 0)
            rest = Ball(np.abs(np.fmod(x.wide, y.wide)), slack + y.radius)
            return np.asarray(y.may_be(0) | rest.may_be(0) | rest.may_be(np.abs(y.wide)))
        case Op.POW:
            # A negative base has a power, or one with its sign, only for a whole exponent.
            may_be_whole = np.signbit(x.wide) & y.may_be(np.rint(y.wide))
            may_hide_nan = (np.isnan(x.wide) & y.may_be(0)) | (x.may_be(1) & np.isnan(y.wide))
            return np.asarray(x.may_be(0) | may_be_whole | may_hide_nan)
    return np.asarray(False)


def _folded(instruction: Instruction, value: Array, operands: list[Ball]) -> Array:
    """Reductions, scans, contractions and scatters."""
    op, dtype = instruction.op, instruction.dtype
    terms = operands[::2] if op is Op.SCATTER else operands

    def total(*parts: Array) -> Array:
        if op is Op.SCATTER:
            return _in_double(instruction, parts[0], operands[1].value, parts[1], combine=Op.ADD)
        return _in_double(instruction, *parts, **({} if op is Op.CONTRACT else {"combine": Op.ADD}))

    sizes = [term.magnitude.astype(np.float64) for term in terms]
    if op is Op.CONTRACT:
        left, right = (term.radius for term in terms)
        carried = total(left, sizes[1] + right) + total(sizes[0], right)
        if not np.isfinite(value).all():  # An infinity times what may have either sign, or none.
            infinite = [np.isinf(term.wide) * 1.0 for term in terms]
            doubtful = [term.may_be(0) * 1.0 for term in terms]
            meetings = total(doubtful[0], infinite[1]) + total(infinite[0], doubtful[1])
            carried = carried + _unknown(meetings > 0)
    else:
        carried = total(*(term.radius for term in terms))
    if op is Op.SCATTER:
        carried = carried + _unknown(operands[1].radius.any())
    combine = Op.ADD if op is Op.CONTRACT else instruction.attr.combine
    if not dtype.is_float or combine is None:
        return np.asarray(carried)
    if combine in (Op.MAX, Op.MIN):  # The order decides which zero wins.
        return np.asarray(carried + (value == 0) * Limits.of(dtype).smallest)

    # A scatter accumulates in memory, and so in the result's own type.
    running = Limits.of(dtype if op is Op.SCATTER else dtype.accumulator)
    count = total(*map(np.ones_like, sizes))
    if combine is Op.MUL:
        precise = _in_double(instruction, terms[0].wide)
        logarithms = np.log(np.where(sizes[0] > 0, sizes[0], 1))
        reach = np.maximum(total(logarithms.clip(min=0)), total((-logarithms).clip(min=0)))
        relative = total(np.where(terms[0].radius > 0, terms[0].radius / sizes[0], 0))
        may_leave_range = (reach > 0.95 * math.log(running.largest)) | (relative >= 1)
        error = Ball(precise, relative).magnitude * np.expm1(relative + count * running.epsilon)
        return np.asarray(_stored(Ball(precise, error), dtype) + _unknown(may_leave_range))
    precise, bulk = total(*(term.wide for term in terms)), total(*sizes)
    grains = list(map(_grain, sizes))
    grain = math.prod(grains) if op is Op.CONTRACT else min(grains)
    is_exact = (carried == 0) & (bulk * running.epsilon <= grain) & (precise == value)
    if op is Op.CONTRACT and not grain:  # A fused product that underflows keeps its sign.
        is_exact &= total(*(np.sign(size) for size in sizes)) == 0
    # The roundings of a long sum do not all fall one way. Its underflows may.
    roundings = np.minimum(count, 32 * np.sqrt(count)) * running.epsilon * (bulk + carried)
    error = _stored(Ball(precise, carried + roundings + count * running.smallest), dtype)
    return np.asarray(np.where(is_exact, 0, error) + _unknown(bulk + carried > running.largest))


def _stored(total: Ball, dtype: DType) -> Array:
    """The radius of an accumulator once it is rounded to `dtype`, in which it may overflow."""
    epsilon, smallest, largest = Limits.of(dtype)
    radius = total.radius + epsilon * (total.magnitude + total.radius) + smallest
    return np.asarray(radius + _unknown(Ball(total.magnitude, radius).may_be(largest)))


def _grain(sizes: Array) -> float:
    """The largest power of two that divides all of `sizes`, or 0 if it is too small to matter."""
    scaled = sizes * 2.0**24
    whole = scaled.astype(np.int64)
    if not np.array_equal(whole, scaled):
        return 0.0
    bits = int(np.bitwise_or.reduce(whole, axis=None))
    return (bits & -bits) / 2.0**24 if bits else 1.0
