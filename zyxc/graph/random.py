"""Counter-based random bits, composed of integer primitives so that every backend agrees."""

import math

from zyxc.graph import build
from zyxc.graph.dtypes import DType
from zyxc.graph.node import Node, Shape
from zyxc.graph.sizes.symbols import most, symbols_in

_GOLDEN_RATIO = 0x9E3779B97F4A7C15


def random_bits(seed: Node, draw: Node, shape: Shape) -> Node:
    """U32 noise that depends only on the U64 scalars `seed` and `draw`, and on position."""
    key = _mix64(_mix64(seed + _GOLDEN_RATIO) + draw * _GOLDEN_RATIO)
    # A reshape would have to move the counts, since a size that varies leaves holes.
    counted = shape if symbols_in(shape) else (math.prod(shape),)
    low, high = (build.expand(build.cast(half, DType.U32), counted) for half in (key, key >> 32))
    if most(math.prod(shape)) > 2**32:
        high += _mix32(build.cast(_positions(counted, DType.U64) >> 32, DType.U32))
    return build.reshape(_mix32(_mix32(_positions(counted, DType.U32) + low) ^ high), shape)


def _positions(shape: Shape, dtype: DType) -> Node:
    flat = build.iota(shape, 0, dtype)
    for axis in range(1, len(shape)):
        flat = flat * shape[axis] + build.iota(shape, axis, dtype)
    return flat


def split_seed(seed: Node, count: int) -> Node:
    """`count` seeds whose noise is independent of each other's, and of that of `seed`."""
    return build.expand(_mix64(seed ^ _GOLDEN_RATIO), (count,)) + build.iota((count,), 0, DType.U64)


def _mix64(x: Node) -> Node:
    """The finalizer of SplitMix64."""
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    return x ^ (x >> 31)


def _mix32(x: Node) -> Node:
    """A 32-bit permutation with the constants of Chris Wellons's lowbias32."""
    x = (x ^ (x >> 16)) * 0x7FEB352D
    x = (x ^ (x >> 15)) * 0x846CA68B
    return x ^ (x >> 16)
