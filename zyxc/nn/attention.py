"""Attention layers, and the positions that they cannot see by themselves."""

import math

import numpy as np

from zyxc.errors import DTypeError, ShapeError
from zyxc.graph.dtypes import AnyDType, DType
from zyxc.graph.node import Shape
from zyxc.nn.arguments import require_between, require_multiple, require_sizes
from zyxc.nn.linear import Linear
from zyxc.nn.module import Module
from zyxc.nn.weights import Maker
from zyxc.tensor.handle import from_array
from zyxc.tensor.tensor import Tensor


class MultiheadAttention(Module):
    """Attention over `(batch, time, features)`. In a Bool mask, True means "do not attend"."""

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = True,
        device: str | None = None,
        dtype: AnyDType | None = None,
    ) -> None:
        kdim, vdim = (embed_dim if size is None else size for size in (kdim, vdim))
        require_sizes(self, embed_dim=embed_dim, num_heads=num_heads, kdim=kdim, vdim=vdim)
        require_multiple(self, embed_dim=embed_dim, num_heads=num_heads)
        require_between(self, 0, 1, dropout=dropout)
        self.embed_dim, self.num_heads, self.kdim, self.vdim = embed_dim, num_heads, kdim, vdim
        self.dropout, self.add_zero_attn, self.batch_first = dropout, add_zero_attn, batch_first
        make = Maker.of(self, device, dtype)
        self.in_proj_weight: Tensor | None = None
        if kdim == vdim == embed_dim:
            self.in_proj_weight = make.xavier(3 * embed_dim, embed_dim)
        else:
            self.q_proj_weight = make.xavier(embed_dim, embed_dim)
            self.k_proj_weight = make.xavier(embed_dim, kdim)
            self.v_proj_weight = make.xavier(embed_dim, vdim)
        self.in_proj_bias = make.filled(0, 3 * embed_dim) if bias else None
        self.bias_k, self.bias_v = (
            make.parameter(Tensor.randn(1, 1, embed_dim) * embed_dim**-0.5) if add_bias_kv else None
            for _ in range(2)
        )
        self.out_proj = Linear(embed_dim, embed_dim, False, device, dtype)
        self.out_proj.bias = make.filled(0, embed_dim) if bias else None

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """The output and the attention weights. `is_causal` needs no `attn_mask` beside it."""
        self._require_inputs(query, key, value)
        q, k, v = map(self._batch_first, self._projections(query, key, value))
        batch, targets, sources = q.shape[0], q.shape[1], k.shape[1]
        if query.ndim == 2 and key_padding_mask is not None:
            key_padding_mask = key_padding_mask.unsqueeze(0)
        masks = self._masks(attn_mask, key_padding_mask, batch, targets, sources, q.dtype)
        k, v = self._extended(k, self.bias_k), self._extended(v, self.bias_v)
        added = k.shape[1] - sources
        q, k, v = (split_heads(part, self.num_heads) for part in (q, k, v))
        dropout = self.dropout if self.dropout and self.training else 0.0
        if is_causal and (masks or added or need_weights):
            masks.append(causal_mask(targets, sources, q.dtype))
            is_causal = False
        mask = sum(masks[1:], masks[0]).pad((0, added)) if masks else None

        weights = None
        if need_weights:  # They cost nothing unless they are used.
            scores = q @ k.transpose(-2, -1) * q.shape[-1] ** -0.5
            weights = (scores if mask is None else scores + mask).softmax(-1)
        if weights is not None and dropout:
            weights = weights.dropout(dropout)
            heads = weights @ v
        else:
            heads = q.scaled_dot_product_attention(k, v, mask, dropout, is_causal)
        output = self.out_proj(merge_heads(heads))
        if weights is not None and average_attn_weights:
            weights = weights.mean(1)
        if query.ndim == 2:
            return output[0], None if weights is None else weights[0]
        return self._batch_first(output), weights

    def _require_inputs(self, query: Tensor, key: Tensor, value: Tensor) -> None:
        batch_axis = (
            slice(0, 0) if query.ndim == 2 else slice(1) if self.batch_first else slice(1, 2)
        )
        if (
            {query.ndim, key.ndim} not in ({2}, {3})
            or key.shape[:-1] != value.shape[:-1]
            or query.shape[batch_axis] != key.shape[batch_axis]
            or [x.shape[-1] for x in (query, key, value)] != [self.embed_dim, self.kdim, self.vdim]
        ):
            layout = "batch, time" if self.batch_first else "time, batch"
            raise ShapeError(
                f"MultiheadAttention needs query, key and value as ({layout}, features), with "
                f"{self.embed_dim}, {self.kdim} and {self.vdim} features, one batch size and a "
                f"value for each key; got {query.shape}, {key.shape} and {value.shape}"
            )

    def _batch_first(self, x: Tensor) -> Tensor:
        if x.ndim == 2:
            return x.unsqueeze(0)
        return x if self.batch_first else x.transpose(0, 1)

    def _projections(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        packed, bias = self.in_proj_weight, self.in_proj_bias
        if packed is not None and query is key is value:
            return list(query.linear(packed, bias).chunk(3, -1))
        if packed is None:
            weights = [self.q_proj_weight, self.k_proj_weight, self.v_proj_weight]
        else:
            weights = list(packed.chunk(3))
        biases = [None] * 3 if bias is None else bias.chunk(3)
        return list(map(Tensor.linear, (query, key, value), weights, biases))

    def _extended(self, x: Tensor, learned: Tensor | None) -> Tensor:
        """Keys or values, then the learned one and the zero one if the layer has those."""
        if learned is not None:
            x = Tensor.cat([x, learned.expand(x.shape[0], 1, self.embed_dim)], 1)
        return x.pad((0, 0, 0, 1)) if self.add_zero_attn else x

    def _masks(
        self,
        attn_mask: Tensor | None,
        key_padding_mask: Tensor | None,
        batch: int,
        targets: int,
        sources: int,
        dtype: DType,
    ) -> list[Tensor]:
        """The masks, as terms to add to scores of `(batch, heads, targets, sources)`."""
        masks, pair = [], (targets, sources)
        if attn_mask is not None:
            mask = _additive("attn_mask", attn_mask, dtype, pair, (batch * self.num_heads, *pair))
            masks.append(mask if mask.ndim == 2 else mask.reshape(batch, self.num_heads, *pair))
        if key_padding_mask is not None:
            mask = _additive("key_padding_mask", key_padding_mask, dtype, (batch, sources))
            masks.append(mask.reshape(batch, 1, 1, sources))
        return masks


class CausalSelfAttention(Module):
    """Each step of `(batch, time, features)` attends to itself and those before it.

    Its two projections have the names that GPT models give them.
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        device: str | None = None,
        dtype: AnyDType | None = None,
    ) -> None:
        require_sizes(self, embed_dim=embed_dim, num_heads=num_heads)
        require_multiple(self, embed_dim=embed_dim, num_heads=num_heads)
        require_between(self, 0, 1, dropout=dropout)
        self.embed_dim, self.num_heads, self.dropout = embed_dim, num_heads, dropout
        self.c_attn = Linear(embed_dim, 3 * embed_dim, bias, device, dtype)
        self.c_proj = Linear(embed_dim, embed_dim, bias, device, dtype)

    def forward(self, x: Tensor) -> Tensor:
        _require_sequence(self, x, self.embed_dim)
        q, k, v = (split_heads(part, self.num_heads) for part in self.c_attn(x).chunk(3, -1))
        dropout = self.dropout if self.dropout and self.training else 0.0
        heads = q.scaled_dot_product_attention(k, v, dropout_p=dropout, is_causal=True)
        output: Tensor = self.c_proj(merge_heads(heads))
        return output.dropout(dropout) if dropout else output


class PositionalEncoding(Module):
    """Adds sines of the position to the even features, and cosines to the odd ones."""

    pe: Tensor

    def __init__(self, d_model: int, dropout: float = 0.0, max_len: int = 5000) -> None:
        require_sizes(self, d_model=d_model, max_len=max_len)
        require_between(self, 0, 1, dropout=dropout)
        self.d_model, self.dropout, self.max_len = d_model, dropout, max_len
        features = np.arange(d_model)
        angles = np.arange(max_len)[:, None] * 10000.0 ** (-(features // 2 * 2) / d_model)
        table = np.where(features % 2, np.cos(angles), np.sin(angles))
        self.register_buffer("pe", from_array(table.astype(np.float32)), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        _require_sequence(self, x, self.d_model)
        if x.shape[-2] > self.max_len:
            raise ShapeError(
                f"PositionalEncoding has {self.max_len} positions, but {x.shape} has "
                f"{x.shape[-2]} time steps; raise max_len"
            )
        table = self.pe[: x.shape[-2]]
        x = x + (table.to(x.dtype) if x.dtype.is_float else table)
        return x.dropout(self.dropout, self.training) if self.dropout else x


def split_heads(x: Tensor, heads: int) -> Tensor:
    """`(..., time, features)` as `(..., heads, time, features of a head)`."""
    return x.reshape(*x.shape[:-1], heads, x.shape[-1] // heads).transpose(-3, -2)


def merge_heads(x: Tensor) -> Tensor:
    return x.transpose(-3, -2).flatten(-2)


def causal_mask(targets: int, sources: int, dtype: AnyDType) -> Tensor:
    """Zero where a source is no later than its target, and minus infinity elsewhere."""
    return Tensor.full((targets, sources), -math.inf, dtype=dtype).triu(1)


def _additive(name: str, mask: Tensor, dtype: DType, *shapes: Shape) -> Tensor:
    if mask.shape not in shapes:
        raise ShapeError(
            f"MultiheadAttention: {name} must have shape {' or '.join(map(str, shapes))}, "
            f"got {mask.shape}"
        )
    if mask.dtype.is_integer:
        raise DTypeError(
            f"MultiheadAttention: {name} must be Bool, with True to hide a key, or floats to add "
            f"to the scores; got {mask.dtype}"
        )
    if mask.dtype.is_float:
        return mask.to(dtype)
    return Tensor.zeros(mask.shape, dtype=dtype).masked_fill(mask, -math.inf)


def _require_sequence(layer: Module, x: Tensor, features: int) -> None:
    if x.ndim < 2 or x.shape[-1] != features:
        raise ShapeError(f"{type(layer).__name__} needs (batch, time, {features}), got {x.shape}")
