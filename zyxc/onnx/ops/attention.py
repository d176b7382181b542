"""Attention in its usual forms, through `scaled_dot_product_attention` where that fits."""

from typing import Any, Literal

from zyxc.graph.dtypes import DType
from zyxc.nn.attention import merge_heads, split_heads
from zyxc.onnx.table import op
from zyxc.tensor.tensor import Tensor


@op("Attention")
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    key_counts: Tensor | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int | None = None,
    left_window_size: int = -1,
    q_num_heads: int | None = None,
    qk_matmul_output_mode: Literal[0, 1, 2, 3] = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: DType | None = None,
    output_count: int,
) -> Any:
    is_flat = query.ndim == 3
    if is_flat and q_num_heads and kv_num_heads:
        query = split_heads(query, q_num_heads)
        key, value = split_heads(key, kv_num_heads), split_heads(value, kv_num_heads)
    if past_key is not None and past_value is not None:
        key, value = Tensor.cat([past_key, key], 2), Tensor.cat([past_value, value], 2)
    is_usual = (
        query.ndim == 4
        and query.dtype is value.dtype
        and softmax_precision in (None, query.dtype.accumulator)
        and key_counts is None
        and (left_window_size, right_window_size, softcap) == (-1, -1, 0)
        and not (is_causal and past_key is not None)
        and (mask is None or (mask.shape[-1] == key.shape[2] and not mask.dtype.is_integer))
        and output_count < 4
    )
    if not is_usual:
        return NotImplemented
    is_grouped = query.shape[1] != key.shape[1]
    mixed = query.scaled_dot_product_attention(
        key, value, mask, is_causal=bool(is_causal), scale=scale, enable_gqa=is_grouped
    )
    return merge_heads(mixed) if is_flat else mixed, key, value
