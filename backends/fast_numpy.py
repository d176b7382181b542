"""The interpreter with faster ops for large arrays, which runs work that is not worth compiling.

It rounds as a kernel may (docs/numerics.md). Whatever has no fast path here is left to the oracle.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from zyxc.graph import interpreter
from zyxc.graph.dtypes import Array, DType
from zyxc.graph.ops import ELEMENTWISE, Contraction, Op
from zyxc.graph.program import Instruction, Program

_MIN_SIZE = 1 << 12  # On fewer elements, a fast path costs more Python than it saves.
_MAX_UNROLLED = 32
_SHORT_AXIS = 4
_SUM_BLOCK = 32
_BLOCK_SIZE = 1 << 15  # elements, so that a few temporaries stay in the L2 cache
_TILE_SIZE = 1 << 19
_MAX_SERIAL_MULTIPLY_ADDS = 1 << 18  # OpenBLAS starts no threads for so few.
_MIN_SPLIT_K = 48


def interpret(program: Program, inputs: Sequence[Array]) -> list[Array]:
    return interpreter.interpret(program, inputs, _evaluate)


def _evaluate(instruction: Instruction, operands: Sequence[Array]) -> Array:
    op, _, shape, _, attr = instruction
    if op is Op.CONTROL:
        return interpreter.run_control(attr, operands, _evaluate)
    fast = _elementwise if op in ELEMENTWISE else _STRUCTURED.get(op)
    if fast and 0 not in shape and max(math.prod(shape), operands[0].size) >= _MIN_SIZE:
        _keep_freed_memory()
        if all(x.size for x in operands) and (result := fast(instruction, *operands)) is not None:
            return result
    return interpreter.evaluate(instruction, operands)


@functools.cache
def _keep_freed_memory() -> None:
    """Otherwise temporaries are unmapped, and their page faults cost more than the arithmetic.

    glibc keeps twice the largest block that it has seen freed, for blocks of under 32 MiB.
    """
    np.empty(31 << 20, np.uint8)


def _unbroadcast(x: Array) -> Array:
    """`x` with a size of one along the axes that only repeat it."""
    return x if all(x.strides) else x[tuple(slice(None if step else 1) for step in x.strides)]


def _elementwise(instruction: Instruction, *operands: Array) -> Array:
    op, _, shape, dtype, _ = instruction
    operands = tuple(map(_unbroadcast, operands))
    if shape[-1] <= _SHORT_AXIS and len({x.strides for x in operands if x.size > 1}) > 1:
        operands = tuple(_short_axes_outermost(x, shape) for x in operands)
    if dtype is DType.F32 and op in _F32_FUNCTIONS:
        result = _F32_FUNCTIONS[op](*operands)
    elif op in _SELECTIONS and not dtype.is_half:
        result = _SELECTIONS[op](*operands)
    else:
        result = interpreter.evaluate(instruction, operands)
    return result if result.shape == shape else np.broadcast_to(result, shape)


def _short_axes_outermost(x: Array, shape: Sequence[int]) -> Array:
    """NumPy's inner loop follows the layout, and is slow if it is short, as over a pool's taps."""
    order = sorted(range(x.ndim), key=lambda axis: shape[axis] > _SHORT_AXIS)
    return np.ascontiguousarray(x.transpose(order)).transpose(np.argsort(order).tolist())


def _where(condition: Array, then: Array, otherwise: Array) -> Any:
    """Selects bits by arithmetic, since `np.where` mispredicts a branch for each other element."""
    a, b = (x.view(f"u{x.itemsize}") for x in (then, otherwise))
    if a.size == 1 and not a.item():
        return (b * ~condition).view(then.dtype)
    if b.size == 1 and not b.item():
        return (a * condition).view(then.dtype)
    return ((a ^ b) * condition ^ b).view(then.dtype)


def _extreme(beats: np.ufunc, a: Array, b: Array) -> Any:
    """Not `np.maximum`, which chooses between +0 and -0 as the processor does."""
    is_nan = a != a
    return _where(beats(a, b) | is_nan if is_nan.any() else beats(a, b), a, b)


# The coefficients of `zx_erf` in c/functions.h, from the highest power down.
_ERF_INSIDE = (0.0004228669, 0.0042153257, 0.0526547, 0.18326238, 1.0)
_ERF_OUTSIDE = (
    *(8.888216e-05, -0.0016831332, 0.01286767, -0.050289143, 0.109534524),
    *(-0.18296897, 0.4577852, -0.99999887, 0.88622695),
)
_ERF_IS_ONE = 3.92


def _erf(x: Array) -> Array:
    flat, result = x.ravel(), np.empty(x.size, x.dtype)
    for start in range(0, x.size, _BLOCK_SIZE):
        block = slice(start, start + _BLOCK_SIZE)
        clipped = flat[block].clip(-_ERF_IS_ONE, _ERF_IS_ONE)
        inside = _polynomial(clipped * clipped, _ERF_INSIDE)
        inside *= clipped
        total = _polynomial(np.abs(clipped), _ERF_OUTSIDE)
        total += np.abs(inside)
        np.divide(inside, total, out=result[block])
    return result.reshape(x.shape)


def _polynomial(x: Array, coefficients: Sequence[float]) -> Array:
    total = x * coefficients[0]
    for coefficient in coefficients[1:-1]:
        total += coefficient
        total *= x
    total += coefficients[-1]
    return total


def _reduce(instruction: Instruction, x: Array) -> Array | None:
    combine, axes = instruction.attr
    if 1 < x.size // math.prod(instruction.shape) <= _MAX_UNROLLED:
        return None if instruction.dtype.is_half else _unrolled(combine, axes, x)
    if combine is Op.ADD and instruction.dtype is DType.F32 and x.flags.c_contiguous:
        return _blocked_sum(axes, x)
    return None


def _blocked_sum(axes: Sequence[int], x: Array) -> Array | None:
    """Sums short blocks in F32, and the blocks in F64, so that the error does not grow."""
    first = last = axes[-1]
    while first - 1 in axes:
        first -= 1
    x3 = x.reshape(math.prod(x.shape[:first]), -1, math.prod(x.shape[last + 1 :]))
    outer, length, inner = x3.shape
    # Along the last axis, a block is spread over the lanes of a vector, and so may be longer.
    block = min(length, _SUM_BLOCK * (8 if inner == 1 else 1))
    if block < _MAX_UNROLLED:
        return None
    whole = length - length % block
    blocks = np.einsum("abkc->abc", x3[:, :whole].reshape(outer, -1, block, inner))
    total = blocks.sum(1, np.float64) + np.einsum("akc->ac", x3[:, whole:])
    total = total.reshape(x.shape[:first] + x.shape[last + 1 :])
    return np.asarray(total.sum(tuple(axis for axis in axes if axis < first)), x.dtype)


def _unrolled(combine: Op, axes: Sequence[int], x: Array) -> Array:
    """A short reduction, such as a pool's, where NumPy would start a loop for each result."""
    sizes = [x.shape[axis] for axis in axes]
    terms = np.moveaxis(x, axes, range(len(axes)))
    first, *rest = (terms[at] for at in np.ndindex(*sizes))
    total = first + 0 if combine is Op.ADD else first.copy("K")
    for term in rest:
        interpreter.COMBINE[combine](total, term, out=total)
    return total


def _contract(instruction: Instruction, left: Array, right: Array) -> Array:
    dtype = instruction.dtype
    if dtype.is_half:
        left, right = (_widened(x, dtype.accumulator) for x in (left, right))
    return _tiled_product(instruction.attr, left, right).astype(dtype.numpy, copy=False)


def _widened(x: Array, dtype: DType) -> Array:
    return np.broadcast_to(_unbroadcast(x).astype(dtype.numpy), x.shape)


def _tiled_product(labels: Contraction, left: Array, right: Array) -> Array:
    """Packs a large operand, such as a convolution's windows, one tile at a time."""
    sizes = dict(zip(labels.left + labels.right, left.shape + right.shape, strict=True))
    batch, (m, n), k = labels.batch, labels.free, [label for label in labels.left if label < 0]
    operands = (left, labels.left, [batch, m, k]), (right, labels.right, [batch, k, n])
    # Each tile may pack the smaller operand again, so tiles grow with it, up to a point.
    limit = min(max(_TILE_SIZE, min(left.size, right.size)), 16 * _TILE_SIZE)
    matrices = []
    for x, own, groups in operands:
        x = x.transpose([own.index(label) for group in groups for label in group])
        shape = [math.prod(sizes[label] for label in group) for group in groups]
        matrix = _as_matrices(x, shape)
        if matrix is None and x.size > limit:
            label = next(each for each in groups[shape.index(max(shape))] if sizes[each] > 1)
            step = max(1, sizes[label] * limit // x.size)
            return _product_by_tiles(labels, left, right, sizes, label, step)
        matrices.append(_packed(x, groups, shape) if matrix is None else matrix)
    product = _matmul(*matrices)
    product += 0  # A sum starts from +0.
    produced = batch + m + n
    ungrouped = product.reshape([sizes[label] for label in produced])
    return np.transpose(ungrouped, np.argsort(produced).tolist())


def _matmul(a: Array, b: Array) -> Array:
    """Splits a long K under a small result, as in a weight's gradient, into serial matmuls.

    BLAS's threads would meet after each block of K, which on a busy machine takes a time slice.
    """
    (batch, m, k), n = a.shape, b.shape[2]
    part = _MAX_SERIAL_MULTIPLY_ADDS // (m * n)
    if not _MIN_SPLIT_K <= part < k:
        return a @ b
    whole = k - k % part
    rows = a[..., :whole].reshape(batch, m, -1, part).swapaxes(1, 2)
    partial_sums = rows @ b[:, :whole].reshape(batch, -1, part, n)
    total: Array = partial_sums.sum(1, a.dtype) + a[..., whole:] @ b[:, whole:]
    return total


def _product_by_tiles(
    labels: Contraction, left: Array, right: Array, sizes: dict[int, int], label: int, step: int
) -> Array:
    axes = sorted(each for each in sizes if each >= 0)
    result = np.zeros([sizes[axis] for axis in axes], left.dtype)
    for start in range(0, sizes[label], step):
        cut = {label: slice(start, start + step)}
        a, b, tile = (
            x[tuple(cut.get(each, slice(None)) for each in own)] if own else x
            for x, own in ((left, labels.left), (right, labels.right), (result, axes))
        )
        tile += _tiled_product(labels, a, b)
    return result


def _as_matrices(x: Array, shape: Sequence[int]) -> Array | None:
    """A view of `x` that BLAS can read, if there is one."""
    try:
        view = np.reshape(x, shape, copy=False)
    except ValueError:
        return None
    (inner, length), (outer, count) = sorted(zip(view.strides[1:], shape[1:], strict=True))
    is_dense = inner == x.itemsize and (count == 1 or outer >= inner * length)
    return view if is_dense else None


def _packed(x: Array, groups: Sequence[Sequence[int]], shape: Sequence[int]) -> Array:
    """A copy of `x` as matrices, by rows or by columns: whichever copies longer runs."""
    first, split = len(groups[0]), len(groups[0]) + len(groups[1])
    batch, rows, columns = range(first), range(first, split), range(split, x.ndim)

    def run(axes: range) -> float:
        last = next((axis for axis in reversed(axes) if x.shape[axis] > 1), None)
        return 0 if last is None else min(x.shape[last], 64) / (abs(x.strides[last]) or x.itemsize)

    if run(columns) >= run(rows):
        return x.copy().reshape(shape)
    return x.transpose(*batch, *columns, *rows).copy().reshape(shape[0], shape[2], shape[1]).mT


def _shared_indices(indices: Array, axis: int, size: int) -> Array | None:
    """The clamped indices if they select whole rows, as an embedding's do."""
    indices = _unbroadcast(indices)
    is_shared = indices.size == indices.shape[axis]
    return interpreter.clamped(indices.ravel(), size) if is_shared else None


def _gather(instruction: Instruction, table: Array, indices: Array) -> Array | None:
    axis = instruction.attr
    rows = _shared_indices(indices, axis, table.shape[axis])
    if rows is None or not table.flags.c_contiguous:  # `take` would copy the whole table.
        return None
    return np.broadcast_to(table.take(rows, axis), instruction.shape)


def _scatter(instruction: Instruction, base: Array, indices: Array, updates: Array) -> Array | None:
    """Sums through flat indices, for which alone `ufunc.at` has a fast loop."""
    combine, axis = instruction.attr
    if combine is not Op.ADD:
        return None
    result = base.copy()
    positions: list[Array] = list(np.indices(indices.shape, sparse=True))
    positions[axis] = interpreter.clamped(_unbroadcast(indices), base.shape[axis])
    flat = sum(at * math.prod(base.shape[each + 1 :]) for each, at in enumerate(positions))
    np.add.at(result.reshape(-1), np.broadcast_to(flat, indices.shape).ravel(), updates.ravel())
    return result


# NumPy's own F32 versions of these are within 4 ulp. Its `exp2` is inexact on integers.
_F32_FUNCTIONS: dict[Op, Callable[..., Array]] = {
    Op.EXP: np.exp,
    Op.LOG: np.log,
    Op.SIN: np.sin,
    Op.COS: np.cos,
    Op.TANH: np.tanh,
    Op.ERF: _erf,
}

_SELECTIONS: dict[Op, Callable[..., Array]] = {
    Op.WHERE: _where,
    Op.MAX: functools.partial(_extreme, np.greater),
    Op.MIN: functools.partial(_extreme, np.less),
}

# Each returns None for a case that it does not cover.
_STRUCTURED: dict[Op, Callable[..., Array | None]] = {
    Op.REDUCE: _reduce,
    Op.CONTRACT: _contract,
    Op.GATHER: _gather,
    Op.SCATTER: _scatter,
}


def is_vectorized(op: Op, dtype: DType) -> bool:
    """Whether a transcendental function has a fast path."""
    return dtype is DType.F32 and op in _F32_FUNCTIONS
