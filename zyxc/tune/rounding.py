"""How far a right kernel may be from the interpreter, element by element.

Each value carries a radius: 0 if every order of evaluation gives exactly that value, and infinity
if rounding could make it anything, as it can the sign of a sum that is nearly zero. Integers and
Bools have only those two.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from zyxc.graph.dtypes import Array, DType, from_bits, to_bits
from zyxc.graph.interpreter import evaluate
from zyxc.graph.narrow import WIDE
from zyxc.graph.ops import ELEMENTWISE, TRANSCENDENTAL, VIEWS, Op
from zyxc.graph.program import Instruction, Program

_APPROXIMATE = TRANSCENDENTAL | {Op.DIV, Op.SQRT}
_FUNCTION_ULPS = 8
# The operands at whose zero an op has a pole or a jump.
_SINGULAR = {Op.DIV: 1, Op.REM: 1, Op.POW: 0, Op.ATAN2: 0}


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


class _Ball(NamedTuple):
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
    def may_be_zero(self) -> Array:
        """Where rounding decides whether it is, and so decides its sign."""
        return np.asarray((self.radius > 0) & (self.radius >= self.magnitude))


def radii(program: Program, inputs: Sequence[Array]) -> list[Array]:
    """The radius of each of the program's outputs. It costs many runs of the interpreter."""
    last_use = {at: user for user, each in enumerate(program.instructions) for at in each.operands}
    balls = {slot: _Ball(value, _exact(value)) for slot, value in enumerate(inputs)}
    demanded = _narrowings_for_products(program)
    with np.errstate(all="ignore"):
        for at, instruction in list(enumerate(program.instructions))[program.input_count :]:
            operands = [balls[operand] for operand in instruction.operands]
            value = evaluate(instruction, [operand.value for operand in operands])
            balls[at] = _Ball(value, _radius(instruction, value, operands, at in demanded))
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


def _radius(
    instruction: Instruction, value: Array, operands: list[_Ball], is_demanded: bool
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
        largest = _Ball(value, value).magnitude.max()
        radius = trusted * largest + _unknown(any(spread.any() for spread in spreads))
    else:
        radius = _folded(instruction, value, operands)
    is_unknown = ~np.isfinite(radius)
    if dtype.is_float:
        is_unknown |= (radius > 0) & (
            _Ball(value, radius).magnitude + radius > Limits.of(dtype).largest
        )
        radius = np.where(np.isfinite(value), radius, 0)
    else:
        is_unknown |= radius > 0
    return np.broadcast_to(np.where(is_unknown, np.inf, radius), value.shape)


def _elementwise(
    instruction: Instruction, value: Array, operands: list[_Ball], is_demanded: bool
) -> Array:
    """The furthest that the result moves at the ends of its operands' ranges, and its rounding."""
    op, dtype = instruction.op, instruction.dtype
    spread = np.asarray(sum(operand.radius for operand in operands))
    if op is Op.BITCAST:  # The bits of a NaN are not specified.
        return _unknown((spread > 0) | (operands[0].value != operands[0].value))
    centres = [operand.wide for operand in operands]
    radius = _unknown(np.isinf(spread))
    if centres[0].dtype.kind == "f":
        ends = [
            (centre - ball.radius, centre + ball.radius) if ball.radius.any() else (centre,)
            for centre, ball in zip(centres, operands, strict=True)
        ]
        for corner in itertools.product(*ends) if spread.any() else ():
            moved = evaluate(instruction, list(map(np.asarray, corner)))
            radius = np.maximum(
                radius, _distance(moved, value) if dtype.is_float else moved != value
            )
        radius = radius + _unknown(_is_singular(instruction, centres, operands))
    if is_demanded or not dtype.is_float:
        return radius
    precise = _in_double(instruction, *centres)
    epsilon, smallest, _ = Limits.of(dtype)
    # F64 has nothing wider to compare with, so there a result counts as exact if it is short.
    rounded = value.astype(np.float32) if dtype is DType.F64 else value
    is_exact = (radius == 0) & (precise == rounded)
    if op in _APPROXIMATE:  # These have to get only a zero right, where it comes from one.
        is_exact &= (precise == 0) & (centres[0] == 0)
    ulps = _FUNCTION_ULPS if op in _APPROXIMATE and not dtype.is_half else 1
    rounding = np.where(
        is_exact | ~np.isfinite(precise), 0, ulps * epsilon * abs(precise) + smallest
    )
    return np.asarray(radius + rounding + _unknown(np.isfinite(precise) & ~np.isfinite(value)))


def _distance(a: Array, b: Array) -> Array:
    """The two zeros are as near as different values can be."""
    a, b = a.astype(np.float64), b.astype(np.float64)
    by_sign = (np.signbit(a) != np.signbit(b)) * math.ulp(0.0)
    return np.where(np.isnan(a) & np.isnan(b), 0, np.where(a == b, by_sign, np.abs(a - b)))


def _is_singular(instruction: Instruction, centres: list[Array], operands: list[_Ball]) -> Array:
    """Where the result between the ends of the operands' ranges need not lie between theirs."""
    op = instruction.op
    spread = np.asarray(sum(operand.radius for operand in operands))
    if op is Op.CAST and instruction.dtype.is_integer:  # C leaves these undefined.
        lowest = -1 if instruction.dtype is DType.U64 else -(2.0**63)
        return np.asarray(~((centres[0] > lowest) & (centres[0] < 2.0**63)))
    if op in (Op.EQ, Op.NE):
        gap = centres[0] - centres[1]
    elif op is Op.CAST and instruction.dtype is DType.Bool:
        gap = centres[0]
    elif op in (Op.SIN, Op.COS):
        return np.asarray(spread > 0.1)
    elif op is Op.TAN:
        gap = np.cos(centres[0])
    elif op in _SINGULAR:
        gap, spread = centres[_SINGULAR[op]], operands[_SINGULAR[op]].radius
    else:
        return np.asarray(False)
    return np.asarray((spread > 0) & (np.abs(gap) <= spread))


def _folded(instruction: Instruction, value: Array, operands: list[_Ball]) -> Array:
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
            doubtful = [term.may_be_zero * 1.0 for term in terms]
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
    epsilon, _, largest = Limits.of(dtype if op is Op.SCATTER else dtype.accumulator)
    count = total(*map(np.ones_like, sizes))
    size = _Ball(value, carried).magnitude
    last_rounding = Limits.of(dtype).epsilon * size + Limits.of(dtype).smallest
    if combine is Op.MUL:
        logarithms = np.log(np.where(sizes[0] > 0, sizes[0], 1))
        reach = np.maximum(total(logarithms.clip(min=0)), total((-logarithms).clip(min=0)))
        relative = total(np.where(terms[0].radius > 0, terms[0].radius / sizes[0], 0))
        may_leave_range = _unknown((reach > 0.95 * math.log(largest)) | (relative >= 1))
        return np.asarray(
            size * np.expm1(relative + count * epsilon) + last_rounding + may_leave_range
        )
    bulk = total(*sizes)
    grains = list(map(_grain, sizes))
    grain = math.prod(grains) if op is Op.CONTRACT else min(grains)
    is_exact = (
        (carried == 0) & (bulk * epsilon <= grain) & (total(*(t.wide for t in terms)) == value)
    )
    if op is Op.CONTRACT and not grain:  # A fused product that underflows keeps its sign.
        is_exact &= total(*(np.sign(size) for size in sizes)) == 0
    # The roundings of a long sum do not all fall one way.
    rounding = np.minimum(count, 32 * np.sqrt(count)) * epsilon * bulk + last_rounding
    return np.asarray(carried + np.where(is_exact, 0, rounding) + _unknown(bulk > largest))


def _grain(sizes: Array) -> float:
    """The largest power of two that divides all of `sizes`, or 0 if it is too small to matter."""
    scaled = sizes * 2.0**24
    whole = scaled.astype(np.int64)
    if not np.array_equal(whole, scaled):
        return 0.0
    bits = int(np.bitwise_or.reduce(whole, axis=None))
    return (bits & -bits) / 2.0**24 if bits else 1.0
