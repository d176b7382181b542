"""Weight-only quantization: blocks of 8 or 4 bits with a scale each, and no calibration."""

import math

import numpy as np

from zyxc.errors import SettingError
from zyxc.graph.dtypes import Array, DType, as_dtype
from zyxc.graph.encoded import Encoded, blocks_in, scaled_bytes, scaled_nibbles
from zyxc.graph.host.memory import copied
from zyxc.graph.node import Shape, TensorType

_BLOCK, _SHORTEST_BLOCK, _LONGEST_BLOCK = 32, 8, 128
_BLOCKS_AT_ONCE = 1 << 12
# For 4 bits, the steps that a block's largest weight may be from zero. It may be worth clipping.
_REACHES = {8: (127.0,), 4: (8.0, 7.0, 7.5, 8.5, 9.0)}


def block_length(shape: Shape, bits: int) -> int | None:
    """32, or the nearest length that divides the rows."""
    lengths = range(_SHORTEST_BLOCK, _LONGEST_BLOCK + 1, 8 // bits)
    fitting = (n for n in lengths if len(shape) > 1 and math.prod(shape[1:]) % n == 0)
    return min(fitting, key=lambda n: abs(math.log(n / _BLOCK)), default=None)


def in_blocks(name: str, weight: Array, bits: int, length: int) -> Encoded:
    rows = weight.reshape(-1, length)
    pieces = np.array_split(rows, -(-len(rows) // _BLOCKS_AT_ONCE))
    if not all(np.isfinite(piece.astype(np.float32)).all() for piece in pieces):
        raise SettingError(f"quantize: {name} has infinity or NaN; name it in skip")
    rounded = zip(*(_rounded(piece.astype(np.float32), bits) for piece in pieces), strict=True)
    values, scales = map(np.concatenate, rounded)
    blocks = blocks_in(weight.shape, length)
    types = (
        TensorType((*blocks, values.shape[1]), as_dtype(values.dtype)),
        TensorType(blocks, DType.BF16),
    )
    parts = [
        copied(x.reshape(t.shape), t.dtype) for x, t in zip((values, scales), types, strict=True)
    ]
    formula = scaled_bytes if bits == 8 else scaled_nibbles
    return Encoded(weight.shape, as_dtype(weight.dtype), formula, types, parts.copy)


def _rounded(blocks: Array, bits: int) -> tuple[Array, Array]:
    """Each block's values and scale, with the least squared error among those tried."""
    largest = np.take_along_axis(blocks, np.abs(blocks).argmax(1, keepdims=True), 1)
    # The negative side has one more step, so the largest weight goes there.
    scales = np.stack([copied(largest / -reach, DType.BF16) for reach in _REACHES[bits]])
    wide, low = scales.astype(np.float32), -(1 << bits - 1)
    steps = np.rint(blocks / np.where(wide, wide, 1)).clip(low, -low - 1)
    errors = np.square((steps * wide - blocks) / np.where(largest, largest, 1)).sum(2)
    best = errors.argmin(0), np.arange(len(blocks))
    if bits == 8:
        return steps[best].astype(np.int8), scales[best]
    first, second = np.split((steps[best] - low).astype(np.uint8), 2, axis=1)
    return first | second << 4, scales[best]
