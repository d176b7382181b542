"""Whether a device's results are the interpreter's, as far as rounding leaves them determined.

Where every legal plan gives one value, the device must give its very bits: any integer, any exact
sum, an infinity, the sign of a zero. Only the kind of a NaN is free.
"""

import collections
import dataclasses
import math

import numpy as np

from zyxc import DType
from zyxc.graph.dtypes import as_dtype
from zyxc.graph.ops import Op
from zyxc.tune.rounding import Ball, Limits, radii, radius_of

# docs/rewrites.md allows these more than the rounding of the graph as it was written.
_LOOSE_RULES = frozenset({"reassociate-matmul", "winograd", "fold-batch-norm"})
_LOOSE_ULPS = 16
# These have other intermediate values, which may overflow where the graph's own do not.
_REGROUPING = _LOOSE_RULES | {"merge-sums", "attention"}


class Mismatch(AssertionError):
    pass


class Judge:
    def __init__(self, program, applied=(), *, may_flush=False):
        """`applied` names rules and patterns. With `may_flush`, any subnormal may count as zero."""
        results = (*program.outputs, *(at for _, at in program.updates))
        self._program = dataclasses.replace(program, outputs=results, checks=(), updates=())
        families = {name.partition("/")[0] for name in applied}
        self._is_loose, self._may_flush = bool(families & _LOOSE_RULES), may_flush
        self._is_regrouped = bool(families & _REGROUPING)
        self._is_folded = "fold-batch-norm" in families
        # Elements that were "equal", "close" within their radius, or "open" to any value.
        self.tally = collections.Counter()

    def compare(self, inputs, found, expected):
        with np.errstate(all="ignore"):
            unequal = [~_is_same(*pair) for pair in zip(found, expected, strict=True)]
            self.tally["equal"] += sum(int((~each).sum()) for each in unequal)
            if any(each.any() for each in unequal):
                allowed = radii(self._program, inputs, self._radius)
                results = zip(found, expected, unequal, allowed, strict=True)
                for number, result in enumerate(results):
                    self._explain(number, *result)

    def _explain(self, number, found, expected, unequal, radius):
        is_open = unequal & np.isinf(radius)
        # Each of the two is within the radius of the true value.
        distance = np.abs(found.astype(np.float64) - expected.astype(np.float64))
        is_close = unequal & ~is_open & (radius > 0) & (distance <= 2 * radius)
        if (wrong := unequal & ~is_open & ~is_close).any():
            at = tuple(map(int, np.unravel_index(wrong.argmax(), wrong.shape)))
            raise Mismatch(
                f"{wrong.sum()} of the {wrong.size} elements of result {number} differ; at "
                f"{list(at)} it has {found[at]} for {expected[at]} ± {2 * radius[at]:.3g}"
            )
        self.tally.update(close=int(is_close.sum()), open=int(is_open.sum()))

    def _radius(self, instruction, value, operands, is_demanded):
        """The tuner's, widened by what only some devices and rules may do."""
        is_product = instruction.op is Op.CONTRACT
        allowances = [_flushable] * (self._may_flush or is_product)  # BF16's instruction flushes.
        allowances += [_open_if_huge] * self._is_regrouped + [
            _open_unless_ordinary
        ] * self._is_loose
        for allow in allowances:
            operands = list(map(allow, operands))
        radius = radius_of(instruction, value, operands, is_demanded)
        if self._is_loose and is_product and instruction.dtype.is_float and value.size:
            radius = radius + _by_largest(instruction, *operands)
        if self._is_folded and instruction.op is Op.ADD and instruction.dtype.is_float:
            # Only a shift of -0 shows the sign of a scaled zero, which the rule may lose.
            is_negative_zero = (value == 0) & np.signbit(value)
            radius = radius + Limits.of(instruction.dtype).smallest * is_negative_zero
        result = Ball(value, radius)
        for allow in allowances:
            result = allow(result)
        return result.radius


def _is_same(found, expected):
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        raise Mismatch(f"got {found.dtype}{found.shape} for {expected.dtype}{expected.shape}")
    bits = as_dtype(expected.dtype).unsigned.numpy
    both_nan = (found != found) & (expected != expected)
    return np.asarray((found.view(bits) == expected.view(bits)) | both_nan)


def _flushable(ball):
    dtype = as_dtype(ball.value.dtype)
    if not dtype.is_float or dtype is DType.F16:
        return ball
    smallest, size = Limits.of(dtype).smallest, ball.magnitude
    is_subnormal = (size > 0) & (size < smallest)
    return ball._replace(radius=ball.radius + smallest * is_subnormal)


def _open_if_huge(ball):
    dtype = as_dtype(ball.value.dtype)
    if not dtype.is_float:
        return ball
    is_huge = ball.magnitude > Limits.of(dtype.accumulator).largest ** 0.25
    return ball._replace(radius=np.where(is_huge, math.inf, ball.radius))


def _open_unless_ordinary(ball):
    """An infinity may become NaN, and a tiny factor underflow with another partner."""
    dtype = as_dtype(ball.value.dtype)
    if not dtype.is_float:
        return ball
    is_tiny = (ball.magnitude > 0) & (ball.magnitude < Limits.of(dtype.accumulator).smallest ** 0.5)
    return ball._replace(radius=np.where(is_tiny | ~np.isfinite(ball.wide), math.inf, ball.radius))


def _by_largest(instruction, left, right):
    """The error of a product if every term is as bad as the largest could be."""
    labels, _ = instruction.attr
    depth = math.prod(n for label, n in zip(labels, left.value.shape, strict=True) if label < 0)
    epsilon, smallest, _ = Limits.of(instruction.dtype)
    bulk = depth * math.prod((x.magnitude + x.radius).max(initial=0) for x in (left, right))
    return _LOOSE_ULPS * epsilon * bulk + smallest**0.5 if math.isfinite(bulk) else math.inf
