"""Softmax and attention."""

import math
from typing import Any

from zyxc.graph.dtypes import DType
from zyxc.pytorch.ops.table import aten, lowers, pulled_back, widened
from zyxc.tensor.functional.softmaxes import probabilities
from zyxc.tensor.handle import node_of, wrap
from zyxc.tensor.tensor import Tensor

ATTENTION = aten._scaled_dot_product_flash_attention_for_cpu.default
ATTENTION_BACKWARD = aten._scaled_dot_product_flash_attention_for_cpu_backward.default
_KEY_PADDING = 1


@lowers(aten._softmax)
def _softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    return widened(x).softmax(dim)


@lowers(aten._log_softmax)
def _log_softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    return widened(x).log_softmax(dim)


@lowers(aten._safe_softmax)
def _safe_softmax(x: Tensor, dim: int, dtype: DType | None) -> Tensor:
    scores = widened(x.to(dtype or x.dtype)).reshape(x.shape or (1,))
    return wrap(probabilities(node_of(scores), [dim % scores.ndim], masked=True)).reshape(x.shape)


@lowers(aten._softmax_backward_data)
def _softmax_backward(gradient: Tensor, y: Tensor, dim: int, input_dtype: DType) -> Tensor:
    gradient, y = widened(gradient), widened(y)
    return y * (gradient - (gradient * y).sum(dim, keepdim=True))


def _attend(q: Tensor, k: Tensor, v: Tensor, dropout: float, causal: bool, **more: Any) -> Tensor:
    if dropout:
        raise NotImplementedError("this op has no dropout")
    is_grouped = 1 < k.shape[-3] < q.shape[-3]
    return q.scaled_dot_product_attention(k, v, is_causal=causal, enable_gqa=is_grouped, **more)


@lowers(ATTENTION)
def _attention(
    q: Tensor, k: Tensor, v: Tensor, dropout: float, causal: bool, **more: Any
) -> tuple[Tensor, Tensor]:
    return _attend(q, k, v, dropout, causal, **more), _log_totals(q, k, causal, **more)


def _log_totals(
    q: Tensor, k: Tensor, causal: bool, attn_mask: Tensor | None, scale: float | None
) -> Tensor:
    """What PyTorch's own backward would read. zyxc's does not, so this is seldom computed."""
    keys = widened(k).repeat_interleave(q.shape[-3] // k.shape[-3], -3)
    scores = widened(q) @ keys.mT * (1 / math.sqrt(q.shape[-1]) if scale is None else scale)
    if attn_mask is not None:
        scores = scores + attn_mask
    if causal:
        scores = Tensor.where(scores.ones_like(bool).tril(), scores, -math.inf)
    totals = scores.logsumexp(-1)
    return totals.masked_fill(totals.isneginf(), 0)


@lowers(ATTENTION_BACKWARD)
def _attention_backward(
    gradient: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    output: None,
    log_totals: None,
    dropout: float,
    causal: bool,
    **more: Any,
) -> list[Tensor]:
    return pulled_back(gradient, lambda q, k, v: _attend(q, k, v, dropout, causal, **more), q, k, v)


@lowers(aten._transformer_encoder_layer_fwd)
def _encoder_layer(x: Tensor, width: int, heads: int, *rest: Any) -> Tensor:
    """What `nn.TransformerEncoderLayer` calls for inference."""
    use_gelu, norm_first, eps = rest[4:7]
    hidden, mask_kind = rest[15:]
    # The other arguments are pairs of a weight and a bias.
    mix_in, mix_out, *norms, up, down = (rest[at : at + 2] for at in (0, 2, 7, 9, 11, 13))
    allowed = None if hidden is None else hidden == 0
    if allowed is not None and mask_kind == _KEY_PADDING:
        allowed = allowed[:, None, None]

    def attend(x: Tensor) -> Tensor:
        parts = x.linear(*mix_in).chunk(3, 2)
        q, k, v = (part.unflatten(2, (heads, -1)).transpose(1, 2) for part in parts)
        mixed = q.scaled_dot_product_attention(k, v, allowed)
        return mixed.transpose(1, 2).flatten(2).linear(*mix_out)

    def feed_forward(x: Tensor) -> Tensor:
        x = x.linear(*up)
        return (x.gelu() if use_gelu else x.relu()).linear(*down)

    for block, (weight, bias) in zip((attend, feed_forward), norms, strict=True):
        if norm_first:
            x = x + block(x.layer_norm(width, weight, bias, eps))
        else:
            x = (x + block(x)).layer_norm(width, weight, bias, eps)
    return x
