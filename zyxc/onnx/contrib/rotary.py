"""Rotary position embedding."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from zyxc.errors import ShapeError
from zyxc.nn.attention import merge_heads, split_heads
from zyxc.onnx.contrib.signatures import contrib
from zyxc.onnx.table import Foreseen
from zyxc.tensor.tensor import Tensor


def rotated(x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, interleaved: int) -> Tensor:
    """`x` is (batch, heads, length, width). Features beyond the tables' pairs stay as they are."""
    half, axis = cos.shape[1], -1 if interleaved else -2
    cos, sin = (positions.embedding(table).unsqueeze(-3) for table in (cos, sin))
    pairs = x.narrow(-1, 0, 2 * half).unflatten(-1, (half, 2) if interleaved else (2, half))
    a, b = pairs.unbind(axis)
    turned = Tensor.stack([a * cos - b * sin, b * cos + a * sin], axis).flatten(-2)
    return turned if 2 * half == x.shape[-1] else Tensor.cat([turned, x[..., 2 * half :]], -1)


def _scaled(attributes: Mapping[str, Any], inputs: Sequence[Foreseen]) -> str | None:
    scale = attributes.get("scale", 1)
    return None if scale == 1 else f"scale={scale}"


@contrib("RotaryEmbedding", objection=_scaled)
def rotary_embedding(
    x: Tensor,
    positions: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: Literal[0, 1] = 0,
    is_packed_batching: Literal[0] = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Tensor:
    width = 2 * cos.shape[1]
    heads = split_heads(x, num_heads or x.shape[-1] // width) if x.ndim == 3 else x
    if width != (wanted := rotary_embedding_dim or heads.shape[-1]):
        raise ShapeError(f"its tables rotate {width} features of a head, but it needs {wanted}")
    if positions.ndim < 2:  # the first position of every sequence
        positions = positions.reshape(()) + Tensor.arange(heads.shape[2])
    result = rotated(heads, positions, cos, sin, interleaved)
    return merge_heads(result) if x.ndim == 3 else result
