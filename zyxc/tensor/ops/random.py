"""Random tensors. A draw is a function of the seed and of how many draws came before it."""

from __future__ import annotations

import functools
import itertools
import math
import os
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from zyxc.errors import DTypeError, ShapeError
from zyxc.graph import build
from zyxc.graph.checks import check
from zyxc.graph.dtypes import AnyDType, DType
from zyxc.graph.node import Node, Shape
from zyxc.graph.ops import Op
from zyxc.graph.random import random_bits
from zyxc.graph.sizes.symbols import maximum
from zyxc.tensor import eager
from zyxc.tensor.axes import Ints, args_or_kwarg, integer, require_rank, shape_of
from zyxc.tensor.handle import as_state, assign, from_array, node_of, value_of, wrap
from zyxc.tensor.ops.conversion import placed
from zyxc.tensor.ops.creation import device_like, dtype_or
from zyxc.tensor.ops.ordering import sorting_order
from zyxc.tensor.ops.reductions import first_extreme
from zyxc.tensor.promotion import fractional, require_float, scalar_of
from zyxc.tensor.tracing.recording import is_assigned_in_another_thread, thread

if TYPE_CHECKING:
    from zyxc.tensor.tensor import Tensor

_SIGNIFICANT_BITS = {DType.F16: 11, DType.BF16: 8, DType.F32: 24, DType.F64: 53}
_RANGE_BITS = 36
_ranges = itertools.count(1)


class _Generator(NamedTuple):
    seed: Tensor
    draws: Tensor


@functools.cache
def _generator() -> _Generator:
    starts = int.from_bytes(os.urandom(8)), 0
    return _Generator(*(as_state(from_array(np.array(start, np.uint64))) for start in starts))


def is_draw_count(tensor: object) -> bool:
    return tensor is _generator().draws


def seed_tensor() -> Tensor:
    return _generator().seed


def _word(value: int) -> Node:
    return build.data(np.array(value % 2**64, np.uint64))


def manual_seed(seed: int) -> None:
    """Restart the random sequence from `seed`, for tapes that are already frozen too."""
    seed = integer("manual_seed", seed)
    with eager.state_lock:
        assign(_generator().seed, _word(seed))
        assign(_generator().draws, _word(0))


def _bits(shape: Shape) -> Node:
    """The next draw: U32 noise."""
    with eager.state_lock:
        seed, draws = _generator()
        if thread.open:
            node_of(draws)
            # Use the tape's own draw counter, even if another thread has drawn since.
            draw = thread.open[-1].values_of(draws)[-1]
            assign(draws, draw + 1)
        else:
            # Advancing on the host keeps a lazy chain from growing.
            count = int(value_of(draws))
            draw = _word(count)
            assign(draws, _word(count + 1))
        if is_assigned_in_another_thread(draws):
            # That tape continues its own counter, so jump to a separate range.
            draw = draw + (next(_ranges) << _RANGE_BITS) % 2**64
        key = node_of(seed)
    return random_bits(key, draw, shape)


def _long_bits(shape: Shape) -> Node:
    high, low = (build.cast(_bits(shape), DType.U64) for _ in range(2))
    return high.apply(Op.SHL, 32) | low


def _uniform(shape: Shape, dtype: DType) -> Node:
    """Values of `dtype` in [0, 1), held in its accumulator type."""
    kept = _SIGNIFICANT_BITS[dtype]
    # Signed integers convert to floats in one instruction on every device.
    if dtype is DType.F64:
        whole = build.bitcast(_long_bits(shape) >> (64 - kept), DType.I64)
    else:
        whole = build.bitcast(_bits(shape) >> (32 - kept), DType.I32)
    return build.cast(whole, dtype.accumulator) * 2.0**-kept


def _float_type(name: str, dtype: AnyDType | None) -> DType:
    wanted = dtype_or(dtype, DType.F32)
    if not wanted.is_float:
        raise DTypeError(f"{name} draws floats, not {wanted}; use Tensor.randint for integers")
    return wanted


def rand(*size: Ints, dtype: AnyDType | None = None, device: str | None = None) -> Tensor:
    wanted = _float_type("rand", dtype)
    return placed(build.cast(_uniform(shape_of("rand", size), wanted), wanted), device)


def uniform_(
    *size: Ints,
    from_: float = 0,
    to_: float = 1,
    dtype: AnyDType | None = None,
    device: str | None = None,
) -> Tensor:
    """A new tensor, uniform on [from_, to_)."""
    wanted = _float_type("uniform_", dtype)
    low, high = scalar_of("uniform_", from_), scalar_of("uniform_", to_)
    if not -math.inf < low <= high < math.inf:
        raise ValueError(f"uniform_ got from_={low} and to_={high}; give finite from_ <= to_")
    spread = _uniform(shape_of("uniform_", size), wanted.accumulator) * (high - low) + low
    values = build.cast(spread, wanted)
    # Rounding can reach the upper bound, which is excluded.
    return placed(build.where(values < high, values, low), device)


def randn(*size: Ints, dtype: AnyDType | None = None, device: str | None = None) -> Tensor:
    wanted, shape = _float_type("randn", dtype), shape_of("randn", size)
    # The Box-Muller transform.
    radius = ((1 - _uniform(shape, wanted.accumulator)).apply(Op.LOG) * -2).apply(Op.SQRT)
    angle = _uniform(shape, wanted.accumulator) * math.tau
    return placed(build.cast(radius * angle.apply(Op.COS), wanted), device)


def _require_exact(name: str, first: int, last: int, dtype: DType) -> None:
    """Rounding would draw some of these integers twice as often, and others never."""
    if dtype.is_float:
        highest = 2 ** _SIGNIFICANT_BITS[dtype]
        lowest = -highest
    else:
        lowest, highest = map(int, dtype.bounds)
    for value in (first, last):
        if not lowest <= value <= highest:
            raise DTypeError(
                f"{name}: {dtype} holds every integer from {lowest} to {highest}, not {value}; "
                "choose a wider dtype"
            )


def randint(
    low: int,
    high: Ints | None = None,
    shape: Ints | None = None,
    dtype: AnyDType | None = None,
    device: str | None = None,
    *,
    size: Ints | None = None,
) -> Tensor:
    """Integers in [low, high). `randint(high, shape)` counts from zero.

    `size` is PyTorch's name for `shape`.
    """
    if size is not None:
        shape = args_or_kwarg("randint", () if shape is None else (shape,), size)
    if shape is None and isinstance(high, tuple | list):
        high, shape = None, high
    if high is None:
        low, high = 0, low
    first, end = integer("randint", low), integer("randint", high)
    if first >= end:
        raise ValueError(f"randint got low={first} and high={end}; make low less than high")
    wanted = dtype_or(dtype, DType.I64)
    _require_exact("randint", first, end - 1, wanted)
    exact = wanted if wanted.is_integer else DType.I64
    offsets = _long_bits(shape_of("randint", () if shape is None else shape))
    if end - first < 2**64:
        offsets = offsets.apply(Op.REM, end - first)
    return placed(build.cast(build.cast(offsets, exact) + first, wanted), device)


def randperm(n: int, dtype: AnyDType | None = None, device: str | None = None) -> Tensor:
    shape, wanted = shape_of("randperm", n), dtype_or(dtype, DType.I64)
    _require_exact("randperm", 0, maximum(0, shape[0] - 1), wanted)
    return placed(build.cast(sorting_order(_long_bits(shape), 0, False), wanted), device)


def rand_like(self: Tensor, dtype: AnyDType | None = None, device: str | None = None) -> Tensor:
    return rand(self.shape, dtype=dtype_or(dtype, self.dtype), device=device_like(self, device))


def randn_like(self: Tensor, dtype: AnyDType | None = None, device: str | None = None) -> Tensor:
    return randn(self.shape, dtype=dtype_or(dtype, self.dtype), device=device_like(self, device))


def _any(flags: Node) -> Node:
    return build.reduce(flags, Op.MAX, range(len(flags.shape)))


def _probability(name: str, p: float) -> float:
    chance = scalar_of(name, p)
    if not 0 <= chance <= 1:
        raise ValueError(f"{name} got p={chance}; give a probability from 0 to 1")
    return chance


def bernoulli(self: Tensor, p: float | None = None) -> Tensor:
    """One with the probability that each element holds, or with `p`, and otherwise zero."""
    if p is not None:
        ones = _uniform(self.shape, DType.F32) < _probability("bernoulli", p)
        return placed(build.cast(ones, self.dtype), device_like(self, None))
    require_float("bernoulli", self.dtype)
    chances, dtype = fractional(self)
    ones = build.cast(_uniform(self.shape, chances.dtype) < chances, dtype)
    invalid = _any(((chances >= 0) & (chances <= 1)) ^ True)
    message = "bernoulli got a probability outside 0 to 1; clamp it, or apply sigmoid first"
    return wrap(check(ones, invalid, ValueError, message))


def multinomial(self: Tensor, num_samples: int, replacement: bool = False) -> Tensor:
    """Positions along the last axis, drawn in proportion to the weights there."""
    require_float("multinomial", self.dtype)
    require_rank("multinomial", self.shape, 1)
    weights, _ = fractional(self)
    count, last, choices = integer("multinomial", num_samples), self.ndim - 1, self.shape[-1]
    if count < 1 or choices < (1 if replacement else count):
        raise ShapeError(
            f"multinomial cannot draw {count} samples from {choices} categories; draw at least "
            "one, and no more than there are categories unless replacement=True"
        )
    shape = (*self.shape[:-1], count)
    if replacement:
        running = build.scan(weights, Op.ADD, last)
        total = build.expand(build.narrow(running, last, choices - 1, 1), shape)
        targets, pairs = _uniform(shape, weights.dtype) * total, (*shape, choices)
        passed = build.spread(running, [last], pairs) <= build.spread(targets, [last + 1], pairs)
        drawn = build.reduce(build.cast(passed, DType.I32), Op.ADD, [last + 1])
    else:
        # An exponential race: the smallest of Exp(1) / weight are a sample without replacement.
        waits = -_uniform(self.shape, weights.dtype).apply(Op.MAX, 2.0**-60).apply(Op.LOG)
        if count == 1:
            drawn = build.reshape(first_extreme(weights / waits, Op.MAX, last), shape)
        else:
            drawn = build.narrow(sorting_order(weights / waits, last, True), last, 0, count)
    needed = 1 if replacement else count
    positive = build.reduce(build.cast(weights > 0, DType.I32), Op.ADD, [last])
    invalid = _any(((weights >= 0) & (weights < math.inf)) ^ True) | _any(positive < needed)
    message = (
        f"multinomial needs finite weights that are not negative, with at least {needed} above "
        "zero in each row; apply softmax to logits first"
    )
    return wrap(check(build.cast(drawn, DType.I64), invalid, ValueError, message))


def _dropped(name: str, self: Tensor, p: float, training: bool, mask_shape: Shape) -> Tensor:
    chance = _probability(name, p)
    if not training or not chance:
        return wrap(node_of(self))
    require_float(name, self.dtype)
    x, dtype = fractional(self)
    if chance == 1:
        return wrap(build.cast(x * 0, dtype))
    kept = build.expand(_bits(mask_shape) >= int(chance * 2**32), x.shape)
    return wrap(build.cast(x * build.where(kept, x.like(1 / (1 - chance)), 0), dtype))


def dropout(self: Tensor, p: float = 0.5, training: bool = True) -> Tensor:
    return _dropped("dropout", self, p, training, self.shape)


def _dropped_channels(self: Tensor, p: float, training: bool, spatial: int) -> Tensor:
    name = f"dropout{spatial}d"
    require_rank(name, self.shape, spatial + 1)
    # PyTorch's dropout2d takes three axes as a batch of sequences, not as one image.
    leading = 2 if self.ndim > spatial + 1 or spatial == 2 else 1
    return _dropped(name, self, p, training, self.shape[:leading] + (1,) * (self.ndim - leading))


def dropout1d(self: Tensor, p: float = 0.5, training: bool = True) -> Tensor:
    return _dropped_channels(self, p, training, 1)


def dropout2d(self: Tensor, p: float = 0.5, training: bool = True) -> Tensor:
    return _dropped_channels(self, p, training, 2)


def dropout3d(self: Tensor, p: float = 0.5, training: bool = True) -> Tensor:
    return _dropped_channels(self, p, training, 3)
