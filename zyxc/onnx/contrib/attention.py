"""Attention with a padding mask, and a past that each call appends to."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from zyxc.graph.sizes.symbols import is_zero
from zyxc.nn.attention import merge_heads, split_heads
from zyxc.onnx.contrib.products import scaled_integer_matmul
from zyxc.onnx.contrib.signatures import contrib
from zyxc.onnx.reading.refusals import refuse
from zyxc.onnx.table import Foreseen, Objection
from zyxc.tensor.tensor import Tensor


@dataclass(frozen=True)
class _Heads:
    """The attributes that these ops share."""

    num_heads: int
    mask_filter_value: float = -10000.0
    scale: float = 0.0
    unidirectional: Literal[0, 1] = 0
    do_rotary: Literal[0] = 0
    rotary_embedding_dim: int = 0
    past_present_share_buffer: Literal[0] = 0

    def split(self, x: Tensor) -> Tensor:
        return split_heads(x, self.num_heads) if x.ndim == 3 else x

    def attend(
        self,
        operands: Sequence[Tensor],
        past: Sequence[Tensor | None],
        mask: Tensor | None,
        bias: Tensor | None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The result for queries, keys and values, and the last two with their past."""
        query, key, value = map(self.split, operands)
        batch, _, length, _ = query.shape
        if self.unidirectional and not is_zero(key.shape[2] - length):
            refuse("unidirectional attention to more or fewer new keys than there are queries")
        key, value = (
            new if old is None else Tensor.cat([old, new], 2)
            for old, new in zip(past, (key, value), strict=True)
        )
        places, zero = Tensor.arange(key.shape[2]), Tensor.zeros((), dtype=query.dtype.accumulator)
        if mask is not None:
            padding = Tensor.where(_is_kept(mask, batch, places), zero, self.mask_filter_value)
            bias = padding if bias is None else bias + padding
        is_causal = bool(self.unidirectional)
        if is_causal and past[0] is not None:
            is_seen = places <= places[past[0].shape[2] :, None]
            bias, is_causal = (
                Tensor.where(is_seen, zero if bias is None else bias, -math.inf),
                False,
            )
        mixed = query.scaled_dot_product_attention(
            key, value, bias, is_causal=is_causal, scale=self.scale or None
        )
        return merge_heads(mixed), key, value


def _is_kept(mask: Tensor, batch: int, places: Tensor) -> Tensor:
    """A mask has a flag for each key or score. A vector has each row's end, and then its start."""
    if mask.ndim in (2, 3):
        return (mask[:, None, None] if mask.ndim == 2 else mask[:, None]) > 0
    if mask.ndim == 1 and is_zero(mask.shape[0] - batch):
        return places < mask[:, None, None, None]
    if mask.ndim != 1 or not is_zero(mask.shape[0] - 2 * batch):
        refuse(f"a mask of shape {mask.shape} for a batch of {batch}")
    ends, starts = mask.reshape(2, batch, 1, 1, 1)
    return (starts <= places) & (places < ends)


def _mask_at(position: int) -> Objection:
    def objection(attributes: Mapping[str, Any], inputs: Sequence[Foreseen]) -> str | None:
        ranks = [len(x.shape or ()) for x in inputs[position : position + 1] if x is not None]
        return "a mask of 4 axes" if 4 in ranks else None

    return objection


def _self_attention(
    projected: Tensor,
    widths: list[int] | None,
    past: Tensor | None,
    mask: Tensor | None,
    bias: Tensor | None,
    heads: _Heads,
) -> tuple[Tensor, Tensor | None]:
    """Here keys and values are stacked in one past, so there is none if their widths differ."""
    operands = projected.split(widths or [projected.shape[-1] // 3] * 3, -1)
    mixed, key, value = heads.attend(
        operands, [None] * 2 if past is None else past.unbind(), mask, bias
    )
    return mixed, Tensor.stack([key, value]) if key.shape[-1] == value.shape[-1] else None


@contrib("Attention", objection=_mask_at(3), passes_to=_Heads)
def attention(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_sequence_length: None = None,
    *,
    num_heads: int,
    qkv_hidden_sizes: list[int] | None = None,
    **attributes: Any,
) -> tuple[Tensor, Tensor | None]:
    projected, heads = x.linear(weight.T, bias), _Heads(num_heads, **attributes)
    return _self_attention(projected, qkv_hidden_sizes, past, mask, attention_bias, heads)


@contrib("QAttention", objection=_mask_at(5), passes_to=_Heads)
def quantized_attention(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    x_scale: Tensor,
    weight_scale: Tensor,
    mask: Tensor | None = None,
    x_zero: Tensor | None = None,
    weight_zero: Tensor | None = None,
    past: Tensor | None = None,
    *,
    num_heads: int,
    **attributes: Any,
) -> tuple[Tensor, Tensor | None]:
    projected = scaled_integer_matmul(x, weight, x_scale, weight_scale, x_zero, weight_zero, bias)
    return _self_attention(projected, None, past, mask, None, _Heads(num_heads, **attributes))


@contrib("MultiHeadAttention", objection=_mask_at(4), passes_to=_Heads)
def multi_head_attention(
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    past_sequence_length: None = None,
    cache_indirection: None = None,
    *,
    num_heads: int,
    **attributes: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    operands = [x for each in (query, key, value) if each is not None for x in _unpacked(each)]
    if len(operands) != 3:
        refuse(f"a query of shape {query.shape} without keys and values")
    if bias is not None:
        width = operands[0].shape[-1]
        parts = bias.split([width, width, bias.shape[0] - 2 * width])
        # Keys and values that come as heads are cached ones, and have their bias already.
        operands = [x + part if x.ndim == 3 else x for x, part in zip(operands, parts, strict=True)]
    heads = _Heads(num_heads, **attributes)
    return heads.attend(operands, [past_key, past_value], mask, attention_bias)


def _unpacked(x: Tensor) -> list[Tensor]:
    """Several operands may come as one, of shape (batch, length, heads, operands, width)."""
    return [each.flatten(2) for each in x.unbind(3)] if x.ndim == 5 else [x]
