"""BERT's first layer: the normalized sum of embeddings of words, positions and segments."""

from typing import Literal

from zyxc.graph.dtypes import DType
from zyxc.onnx.contrib.norms import wide_sum
from zyxc.onnx.contrib.signatures import contrib
from zyxc.onnx.ops.norms import layer_norm
from zyxc.onnx.ops.quantization import dequantize
from zyxc.tensor.tensor import Tensor


def _lengths(ids: Tensor, mask: Tensor | None) -> Tensor:
    """Each sequence's length, as Attention takes it. Without a mask they are zeros."""
    return (ids.zeros_like() if mask is None else mask).eq(1).sum(1, dtype=DType.I32)


@contrib("EmbedLayerNormalization")
def embed(
    ids: Tensor,
    segment_ids: Tensor | None,
    words: Tensor,
    positions: Tensor,
    segments: Tensor | None,
    gamma: Tensor,
    beta: Tensor,
    mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: Literal[0, 1] = 1,
) -> tuple[Tensor, Tensor, Tensor]:
    places = Tensor.arange(ids.shape[1]) if position_ids is None else position_ids
    segment = None if segment_ids is None or segments is None else segment_ids.embedding(segments)
    total = wide_sum(ids.embedding(words), places.embedding(positions), segment)
    result, _, _ = layer_norm(total, gamma, beta, epsilon=epsilon)
    return result.to(words.dtype), _lengths(ids, mask), total.to(words.dtype)


@contrib("QEmbedLayerNormalization")
def quantized_embed(
    ids: Tensor,
    segment_ids: Tensor | None,
    words: Tensor,
    positions: Tensor,
    segments: Tensor | None,
    gamma: Tensor,
    beta: Tensor,
    mask: Tensor | None,
    word_scale: Tensor,
    position_scale: Tensor,
    segment_scale: Tensor | None,
    gamma_scale: Tensor,
    beta_scale: Tensor,
    word_zero: Tensor,
    position_zero: Tensor,
    segment_zero: Tensor | None,
    gamma_zero: Tensor,
    beta_zero: Tensor,
    *,
    epsilon: float = 1e-12,
) -> tuple[Tensor, Tensor]:
    total = dequantize(ids.embedding(words), word_scale, word_zero)
    total = total + dequantize(positions.narrow(0, 0, ids.shape[1]), position_scale, position_zero)
    if segment_ids is not None and segments is not None and segment_scale is not None:
        total = total + dequantize(segment_ids.embedding(segments), segment_scale, segment_zero)
    gamma, beta = (
        dequantize(gamma, gamma_scale, gamma_zero),
        dequantize(beta, beta_scale, beta_zero),
    )
    return layer_norm(total, gamma, beta, epsilon=epsilon)[0], _lengths(ids, mask)
