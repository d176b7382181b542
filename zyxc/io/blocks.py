"""Block formats, GGUF's and our own. Each is split into aligned parts, which a formula decodes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from zyxc.graph.dtypes import Array, DType
from zyxc.graph.encoded import (
    Encoded,
    Formula,
    blocks_in,
    nibbles,
    scaled_bytes,
    scaled_nibbles,
    spread_floats,
)
from zyxc.graph.host.memory import copied
from zyxc.graph.node import Node, Shape, TensorType

_U8, _I8, _F16, _BF16 = DType.U8, DType.I8, DType.F16, DType.BF16


def _twice_scaled_bytes(values: Node, scales: Node, outer: Node) -> Node:
    return scaled_bytes(values, scaled_bytes(scales, outer))


def _shifted_nibbles(packed: Node, scales: Node, lows: Node, outer: Node, outer_low: Node) -> Node:
    steps = nibbles(packed)
    scaled = scaled_bytes(steps, scaled_bytes(scales, outer))
    return scaled - spread_floats(scaled_bytes(lows, outer_low), steps.shape)


def _half(blocks: Array, at: int) -> Array:
    return blocks[:, at : at + 2].view(np.float16)


def _fields(packed: Array, bits: int, width: int) -> Array:
    """For each run of `width` bytes: the lowest `bits` of each, then the next, and so on."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    fields: Array = packed.reshape(len(packed), -1, 1, width) >> shifts & (1 << bits) - 1
    return fields.reshape(len(packed), -1)


def _split_q5_0(blocks: Array) -> list[Array]:
    values = _fields(blocks[:, 6:], 4, 16) | _fields(blocks[:, 2:6], 1, 1) << 4
    return [values.view(np.int8) - 16, _half(blocks, 0)]


def _split_q4_k(blocks: Array) -> list[Array]:
    """Twelve bytes hold eight scales and eight minimums of six bits."""
    scales, lows, rest = np.split(blocks[:, 4:16], 3, axis=1)
    scales = np.hstack([scales & 63, rest & 15 | scales >> 6 << 4])
    lows = np.hstack([lows & 63, rest >> 4 | lows >> 6 << 4])
    return [blocks[:, 16:], scales, lows, _half(blocks, 0), _half(blocks, 2)]


def _split_q6_k(blocks: Array) -> list[Array]:
    values = _fields(blocks[:, :128], 4, 64) | _fields(blocks[:, 128:192], 2, 32) << 4
    return [values.view(np.int8) - 32, blocks[:, 192:208].view(np.int8), _half(blocks, 208)]


@dataclass(frozen=True, eq=False)
class BlockFormat:
    weights: int  # in a block
    formula: Formula
    split: Callable[[Array], list[Array]]  # bytes, with a block in each row, into the parts
    parts: Sequence[tuple[Shape, DType]]  # of one block

    def types(self, shape: Shape) -> list[TensorType]:
        blocks = blocks_in(shape, self.weights)
        return [TensorType((*blocks, *own), dtype) for own, dtype in self.parts]

    def parts_of(self, data: Array, shape: Shape) -> list[Array]:
        count = math.prod(shape) // self.weights
        parts = self.split(data.reshape(count, data.size // max(count, 1)))
        pairs = zip(parts, self.types(shape), strict=True)
        return [copied(part, dtype).reshape(own) for part, (own, dtype) in pairs]


_OWN = {8: (scaled_bytes, _I8), 4: (scaled_nibbles, _U8)}
_SCALE = (), _F16
# Decoding 4 bits is bound by arithmetic, and a scale in F32 takes none.
GGUF_FORMATS = {
    "Q8_0": BlockFormat(
        32, scaled_bytes, lambda x: [x[:, 2:].view(np.int8), _half(x, 0)], [((32,), _I8), _SCALE]
    ),
    "Q4_0": BlockFormat(
        32, scaled_nibbles, lambda x: [x[:, 2:], _half(x, 0)], [((16,), _U8), ((), DType.F32)]
    ),
    "Q5_0": BlockFormat(32, scaled_bytes, _split_q5_0, [((32,), _I8), _SCALE]),
    "Q4_K": BlockFormat(
        256,
        _shifted_nibbles,
        _split_q4_k,
        [((4, 32), _U8), ((4, 2), _U8), ((4, 2), _U8), _SCALE, _SCALE],
    ),
    "Q6_K": BlockFormat(
        256, _twice_scaled_bytes, _split_q6_k, [((16, 16), _I8), ((16,), _I8), _SCALE]
    ),
}


def own_format(bits: int, block_bytes: int) -> BlockFormat:
    """Like Q8_0 or Q4_0, but of any length, and with a BF16 scale, which has F32's range."""
    width, (formula, dtype) = block_bytes - 2, _OWN[bits]

    def split(blocks: Array) -> list[Array]:
        return [blocks[:, 2:].view(dtype.numpy), blocks[:, :2].view(_BF16.numpy)]

    return BlockFormat(width * 8 // bits, formula, split, (((width,), dtype), ((), _BF16)))


def own_bits(encoded: Encoded) -> int | None:
    kind = encoded.formula, *(part.dtype for part in encoded.types)
    return next((bits for bits, own in _OWN.items() if kind == (*own, _BF16)), None)


def joined(encoded: Encoded) -> Array:
    """The bytes of a weight in one of our own formats, with a block along the last axis."""
    values, scales = encoded.parts
    return np.concatenate([scales[..., None].view(np.uint8), values.view(np.uint8)], -1)
