"""Whether a device's results are the interpreter's, as far as rounding leaves them determined.

Where every legal plan gives one value, the device must give its very bits: any integer, any exact
sum, an infinity, the sign of a zero. Only the kind of a NaN is free.
"""

import collections
import dataclasses
import itertools
import math

import numpy as np

from tests.fuzz.unrolling import unrolled
from zyxc import DType
from zyxc.graph.dtypes import as_dtype
from zyxc.graph.interpreter import evaluate
from zyxc.graph.ops import Op, Reduction
from zyxc.tune.verify.error_bounds import Interval, Limits, bound_of, error_bounds

_LOOSE_ULPS = 16
_LONG_SUM = 4  # terms; the additions of a shorter sum are held to the order of the trace


class Mismatch(AssertionError):
    pass


class Judge:
    def __init__(self, program, fast_rules=(), *, may_flush=False):
        """Only `fast_rules` get an allowance. With `may_flush`, a subnormal may count as zero."""
        results = (*program.outputs, *(at for _, at in program.updates))
        self._program = dataclasses.replace(program, outputs=results, updates=())
        self._is_loose, self._may_flush = bool(fast_rules), may_flush
        self._is_folded = "fold-batch-norm" in fast_rules
        # Elements that were "equal", "close" within their error bound, or "open" to any value.
        self.tally = collections.Counter()

    def compare(self, inputs, found, expected):
        with np.errstate(all="ignore"):
            unequal = [~_is_same(*pair) for pair in zip(found, expected, strict=True)]
            self.tally["equal"] += sum(int((~each).sum()) for each in unequal)
            if any(each.any() for each in unequal):
                *allowed, _ = self._error_bounds(inputs)
                results = zip(found, expected, unequal, allowed, strict=True)
                for number, result in enumerate(results):
                    self._explain(number, *result)

    def is_path_open(self, inputs):
        """Whether rounding may decide a branch, the length of a loop or a check."""
        with np.errstate(all="ignore"):
            return bool(self._error_bounds(inputs)[-1])

    def _error_bounds(self, inputs):
        self._sums = _Sums(self._program.input_count)
        return error_bounds(unrolled(self._program, inputs), inputs, self._bound)

    def _explain(self, number, found, expected, unequal, bound):
        is_open = unequal & np.isinf(bound)
        # Each of the two is within the error bound of the true value.
        distance = np.abs(found.astype(np.float64) - expected.astype(np.float64))
        is_close = unequal & ~is_open & (bound > 0) & (distance <= 2 * bound)
        if (wrong := unequal & ~is_open & ~is_close).any():
            at = tuple(map(int, np.unravel_index(wrong.argmax(), wrong.shape)))
            raise Mismatch(
                f"{wrong.sum()} of the {wrong.size} elements of result {number} differ; at "
                f"{list(at)} it has {found[at]} for {expected[at]} ± {2 * bound[at]:.3g}"
            )
        self.tally.update(close=int(is_close.sum()), open=int(is_open.sum()))

    def _bound(self, instruction, value, operands, is_required_cast):
        """The tuner's, widened by what only some devices and rules may do."""
        is_product = instruction.op is Op.CONTRACT
        allowances = [_flushable] if self._may_flush else []
        if self._is_loose:
            allowances += [_open_if_huge, _open_unless_ordinary]
        for allow in allowances:
            operands = list(map(allow, operands))
        bound = bound_of(instruction, value, operands, is_required_cast)
        bound = np.maximum(bound, self._sums.bound(instruction, value, operands))
        if self._is_loose and is_product and instruction.dtype.is_float and value.size:
            bound = bound + _by_largest(instruction, *operands)
        if self._is_folded and instruction.op is Op.ADD and instruction.dtype.is_float:
            # Only a shift of -0 shows the sign of a scaled zero, which the rule may lose.
            is_negative_zero = (value == 0) & np.signbit(value)
            bound = bound + Limits.of(instruction.dtype).smallest * is_negative_zero
        result = Interval(value, bound)
        for allow in allowances:
            result = allow(result)
        return result.bound


class _Sums:
    """A long chain of additions is one sum, with those of its terms that are sums, in any order."""

    def __init__(self, input_count):
        self._positions = itertools.count(input_count)
        self._known = {}  # by position: the number of terms, and the sum of all their magnitudes

    def bound(self, instruction, value, operands):
        """Call it for each instruction in turn."""
        at, op = next(self._positions), instruction.op
        if not instruction.dtype.is_float or not operands:
            return 0.0
        parts = zip(instruction.operands, operands, strict=True)
        counts, bulks = zip(*(self._known.get(n, (1, x.magnitude)) for n, x in parts), strict=True)
        in_double = instruction._replace(dtype=DType.F64)
        if op is Op.CONTRACT or (op is Op.REDUCE and instruction.attr.combine is Op.ADD):
            self._known[at] = 1, evaluate(in_double, [each.magnitude for each in operands])
        elif op in (Op.RESHAPE, Op.PERMUTE):
            self._known[at] = 1, evaluate(in_double, bulks)
        elif op is Op.ADD and not instruction.dtype.is_half:
            self._known[at] = sum(counts), np.asarray(sum(bulks))
            if sum(counts) >= _LONG_SUM:
                return _reordered(instruction, value, operands, sum(bulks))
        return 0.0


def _reordered(addition, value, operands, bulk):
    """The error bound of a sum of both operands, and of two terms for what cancelled in them."""
    half = np.asarray(np.abs(bulk - sum(each.magnitude for each in operands)) / 2)
    half = half.astype(value.dtype)
    terms = [
        *operands,
        Interval(half, np.where(np.isfinite(half), 0, math.inf)),
        Interval(-half, 0.0),
    ]
    stacks = ([np.broadcast_to(x, value.shape) for x in xs] for xs in zip(*terms, strict=True))
    total = addition._replace(op=Op.REDUCE, attr=Reduction(Op.ADD, (0,)))
    return bound_of(total, value, [Interval(*map(np.stack, stacks))])


def _is_same(found, expected):
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        raise Mismatch(f"got {found.dtype}{found.shape} for {expected.dtype}{expected.shape}")
    bits = as_dtype(expected.dtype).unsigned.numpy
    both_nan = (found != found) & (expected != expected)
    return np.asarray((found.view(bits) == expected.view(bits)) | both_nan)


def _flushable(interval):
    dtype = as_dtype(interval.value.dtype)
    if not dtype.is_float or dtype is DType.F16:
        return interval
    smallest, size = Limits.of(dtype).smallest, interval.magnitude
    is_subnormal = (size > 0) & (size < smallest)
    return interval._replace(bound=interval.bound + smallest * is_subnormal)


def _open_if_huge(interval):
    """Other intermediate values may overflow where the graph's own do not."""
    dtype = as_dtype(interval.value.dtype)
    if not dtype.is_float:
        return interval
    is_huge = interval.magnitude > Limits.of(dtype.accumulator).largest ** 0.25
    return interval._replace(bound=np.where(is_huge, math.inf, interval.bound))


def _open_unless_ordinary(interval):
    """An infinity may become NaN, and a tiny factor underflow with another partner."""
    dtype = as_dtype(interval.value.dtype)
    if not dtype.is_float:
        return interval
    is_tiny = (interval.magnitude > 0) & (
        interval.magnitude < Limits.of(dtype.accumulator).smallest ** 0.5
    )
    return interval._replace(
        bound=np.where(is_tiny | ~np.isfinite(interval.wide), math.inf, interval.bound)
    )


def _by_largest(instruction, left, right):
    """The error of a product if every term is as bad as the largest could be."""
    labels, _ = instruction.attr
    depth = math.prod(n for label, n in zip(labels, left.value.shape, strict=True) if label < 0)
    epsilon, smallest, _ = Limits.of(instruction.dtype)
    bulk = depth * math.prod((x.magnitude + x.bound).max(initial=0) for x in (left, right))
    return _LOOSE_ULPS * epsilon * bulk + smallest**0.5 if math.isfinite(bulk) else math.inf
