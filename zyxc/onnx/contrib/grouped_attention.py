"""Causal attention with grouped heads, over a cache in which each sequence has its own length."""

import math
from typing import Literal

from zyxc.errors import FormatError
from zyxc.graph.checks import check
from zyxc.graph.sizes.symbols import is_zero
from zyxc.nn.attention import merge_heads, split_heads
from zyxc.onnx.contrib.rotary import rotated
from zyxc.onnx.contrib.signatures import contrib
from zyxc.onnx.reading.refusals import refuse
from zyxc.tensor.functional.softmaxes import probabilities
from zyxc.tensor.handle import node_of, wrap
from zyxc.tensor.tensor import Tensor


@contrib("GroupQueryAttention")
def grouped_attention(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    last_places: Tensor,
    total: int,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    positions: Tensor | None = None,
    bias: Tensor | None = None,
    head_sink: None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    causal: Literal[1] = 1,
    do_rotary: Literal[0, 1] = 0,
    k_quant_type: Literal["NONE"] = "NONE",
    local_window_size: int = -1,
    qk_norm_epsilon: float = 1e-6,
    qk_output: Literal[0] = 0,
    rotary_interleaved: Literal[0, 1] = 0,
    scale: float = 0.0,
    sliding_window_cache: Literal[0] = 0,
    smooth_softmax: Literal[-1, 0] = -1,
    softcap: float = 0.0,
    v_quant_type: Literal["NONE"] = "NONE",
) -> tuple[Tensor, Tensor, Tensor]:
    """`last_places` has each sequence's length less one, and `total` is at least the longest."""
    counts = [num_heads, kv_num_heads, kv_num_heads]
    if key is None or value is None:
        query, key, value = split_heads(query, sum(counts)).split(counts, 1)
    else:
        query, key, value = map(split_heads, (query, key, value), counts)
    length, lengths = query.shape[2], last_places.reshape(-1, 1) + 1
    if not is_zero(key.shape[2] - length):
        refuse("more or fewer new keys than there are queries")
    starts = _starts(lengths, length, 0 if past_key is None else past_key.shape[2], total)
    places = starts + Tensor.arange(length, dtype=starts.dtype)
    if do_rotary:
        if cos is None or sin is None:
            raise FormatError("do_rotary needs the inputs cos_cache and sin_cache")
        if positions is not None and is_zero(total - length):  # A first prompt has one offset.
            positions = positions.flatten()[0] + places
        turns = places if positions is None else positions
        query, key = (rotated(x, turns, cos, sin, rotary_interleaved) for x in (query, key))
    key, value = (_cache(*pair, places, total) for pair in ((past_key, key), (past_value, value)))

    columns, rows = Tensor.arange(total, dtype=places.dtype), places[:, None, :, None]
    mask = (columns <= rows) & (columns < lengths[:, None, None])
    if local_window_size >= 0:
        mask = mask & (columns > rows - local_window_size)
    seen = key.narrow(2, 0, total), value.narrow(2, 0, total)
    if bias is not None:
        mask = Tensor.where(mask, bias.narrow(-1, 0, total), -math.inf)
    scale = scale or query.shape[-1] ** -0.5
    if softcap > 0:
        mixed = _capped(query, *seen, mask, scale, softcap)
    else:
        mixed = query.scaled_dot_product_attention(*seen, mask, scale=scale, enable_gqa=True)
    return merge_heads(mixed), key, value


def _starts(lengths: Tensor, length: int, past: int, total: int) -> Tensor:
    """Where each sequence's new tokens go. Only a first prompt may be padded, at its end."""
    starts = (lengths - length).clamp(min=0)
    shortest = 1 if is_zero(total - length) else length
    is_wrong = ((lengths < shortest) | (lengths > total) | (starts > past)).any()
    message = "GroupQueryAttention: seqlens_k does not fit the past and the new tokens"
    message += "; give each sequence's length less one"
    return wrap(check(node_of(starts), node_of(is_wrong), ValueError, message))


def _cache(past: Tensor | None, new: Tensor, places: Tensor, total: int) -> Tensor:
    """The past up to `places`, then `new`, then zeros. A past longer than `total` stays so long."""
    if past is None or is_zero(past.shape[2]):
        return new.pad((0, 0, 0, total - new.shape[2]))
    if total > past.shape[2]:
        past = past.pad((0, 0, 0, total - past.shape[2]))
    rows = places[:, None, :, None]
    is_old = Tensor.arange(past.shape[2], dtype=places.dtype)[:, None] < rows[:, :, :1]
    return Tensor.where(is_old, past, 0).scatter(2, rows.expand(new.shape), new)


def _capped(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float, cap: float
) -> Tensor:
    q, k, v = (x.to(x.dtype.accumulator) for x in (query, key, value))
    groups = k.shape[1], q.shape[1] // k.shape[1]
    scores = (q.unflatten(1, groups) @ k[:, :, None].mT).flatten(1, 2)
    scores = (scores * (scale / cap)).tanh() * cap
    scores = scores + mask if mask.dtype.is_float else Tensor.where(mask, scores, -math.inf)
    weights = wrap(probabilities(node_of(scores), [3], masked=True))
    return (weights.unflatten(1, groups) @ v[:, :, None]).flatten(1, 2).to(query.dtype)
