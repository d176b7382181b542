"""Transformer layers, and stacks of them."""

import copy
from collections.abc import Callable
from typing import ClassVar, TypeAlias

from zyxc.graph.dtypes import AnyDType, DType
from zyxc.nn.arguments import require_choice, require_sizes
from zyxc.nn.attention import MultiheadAttention, causal_mask
from zyxc.nn.containers import ModuleList
from zyxc.nn.init import xavier_uniform_
from zyxc.nn.linear import Dropout, Linear
from zyxc.nn.module import Module
from zyxc.nn.normalization import LayerNorm
from zyxc.nn.state import Parameter
from zyxc.tensor.tensor import Tensor

Function: TypeAlias = Callable[[Tensor], Tensor]


class _Layer(Module):
    _has_memory: ClassVar[bool]

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | Function = "relu",
        layer_norm_eps: float = 1e-5,
        batch_first: bool = True,
        norm_first: bool = False,
        bias: bool = True,
        device: str | None = None,
        dtype: AnyDType | None = None,
    ) -> None:
        def attention() -> MultiheadAttention:
            return MultiheadAttention(
                d_model, nhead, dropout, bias, batch_first=batch_first, device=device, dtype=dtype
            )

        def norm() -> LayerNorm:
            return LayerNorm(d_model, layer_norm_eps, True, bias, device, dtype)

        if not callable(activation):
            require_choice(self, ("relu", "gelu"), activation=activation)
            activation = Tensor.relu if activation == "relu" else Tensor.gelu
        self.self_attn = attention()
        if self._has_memory:
            self.multihead_attn = attention()
        self.linear1 = Linear(d_model, dim_feedforward, bias, device, dtype)
        self.linear2 = Linear(dim_feedforward, d_model, bias, device, dtype)
        self.norm1, self.norm2 = norm(), norm()
        if self._has_memory:
            self.norm3 = norm()
        self.dropout, self.activation, self.norm_first = Dropout(dropout), activation, norm_first

    def _residual(self, x: Tensor, norm: Function, branch: Function) -> Tensor:
        dropout: Function = self.dropout
        if self.norm_first:
            return x + dropout(branch(norm(x)))
        return norm(x + dropout(branch(x)))

    def _feed_forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.linear2(self.dropout(self.activation(self.linear1(x))))
        return output


class TransformerEncoderLayer(_Layer):
    _has_memory = False

    def forward(
        self,
        src: Tensor,
        src_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool = False,
    ) -> Tensor:
        to_self = _attending(self.self_attn, None, src_mask, src_key_padding_mask, is_causal)
        x = self._residual(src, self.norm1, to_self)
        return self._residual(x, self.norm2, self._feed_forward)


class TransformerDecoderLayer(_Layer):
    _has_memory = True

    def forward(
        self,
        tgt: Tensor,
        memory: Tensor,
        tgt_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        tgt_key_padding_mask: Tensor | None = None,
        memory_key_padding_mask: Tensor | None = None,
        tgt_is_causal: bool = False,
        memory_is_causal: bool = False,
    ) -> Tensor:
        to_self = _attending(self.self_attn, None, tgt_mask, tgt_key_padding_mask, tgt_is_causal)
        to_memory = _attending(
            self.multihead_attn, memory, memory_mask, memory_key_padding_mask, memory_is_causal
        )
        x = self._residual(tgt, self.norm1, to_self)
        x = self._residual(x, self.norm2, to_memory)
        return self._residual(x, self.norm3, self._feed_forward)


class _Stack(Module):
    def __init__(self, layer: Module, num_layers: int, norm: Module | None) -> None:
        require_sizes(self, num_layers=num_layers)
        self.layers = ModuleList(_cloned(layer) for _ in range(num_layers))
        self.num_layers, self.norm = num_layers, norm

    def _through(self, x: Tensor, *others: Tensor | bool | None) -> Tensor:
        for layer in self.layers:
            x = layer(x, *others)
        return x if self.norm is None else self.norm(x)


class TransformerEncoder(_Stack):
    """`num_layers` copies of a layer, which all start with its weights.

    `enable_nested_tensor` and `mask_check` tune a fast path of PyTorch's, and change nothing here.
    """

    def __init__(
        self,
        encoder_layer: Module,
        num_layers: int,
        norm: Module | None = None,
        enable_nested_tensor: bool = True,
        mask_check: bool = True,
    ) -> None:
        super().__init__(encoder_layer, num_layers, norm)

    def forward(
        self,
        src: Tensor,
        mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool | None = None,
    ) -> Tensor:
        return self._through(src, mask, src_key_padding_mask, bool(is_causal))


class TransformerDecoder(_Stack):
    """`num_layers` copies of a layer, which all start with its weights."""

    def __init__(self, decoder_layer: Module, num_layers: int, norm: Module | None = None) -> None:
        super().__init__(decoder_layer, num_layers, norm)

    def forward(
        self,
        tgt: Tensor,
        memory: Tensor,
        tgt_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        tgt_key_padding_mask: Tensor | None = None,
        memory_key_padding_mask: Tensor | None = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
    ) -> Tensor:
        masks = tgt_mask, memory_mask, tgt_key_padding_mask, memory_key_padding_mask
        return self._through(tgt, memory, *masks, bool(tgt_is_causal), memory_is_causal)


class Transformer(Module):
    """An encoder, and a decoder that attends to its output."""

    def __init__(
        self,
        d_model: int = 512,
        nhead: int = 8,
        num_encoder_layers: int = 6,
        num_decoder_layers: int = 6,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | Function = "relu",
        custom_encoder: Module | None = None,
        custom_decoder: Module | None = None,
        layer_norm_eps: float = 1e-5,
        batch_first: bool = True,
        norm_first: bool = False,
        bias: bool = True,
        device: str | None = None,
        dtype: AnyDType | None = None,
    ) -> None:
        sizes = d_model, nhead, dim_feedforward, dropout, activation, layer_norm_eps
        layer = *sizes, batch_first, norm_first, bias, device, dtype
        norm = d_model, layer_norm_eps, True, bias, device, dtype
        encoder, decoder = custom_encoder, custom_decoder
        if encoder is None:
            encoder_layer = TransformerEncoderLayer(*layer)
            encoder = TransformerEncoder(encoder_layer, num_encoder_layers, LayerNorm(*norm))
        if decoder is None:
            decoder_layer = TransformerDecoderLayer(*layer)
            decoder = TransformerDecoder(decoder_layer, num_decoder_layers, LayerNorm(*norm))
        self.encoder, self.decoder = encoder, decoder
        for parameter in self.parameters():
            if parameter.ndim > 1:
                xavier_uniform_(parameter)

    def forward(
        self,
        src: Tensor,
        tgt: Tensor,
        src_mask: Tensor | None = None,
        tgt_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        tgt_key_padding_mask: Tensor | None = None,
        memory_key_padding_mask: Tensor | None = None,
        src_is_causal: bool | None = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
    ) -> Tensor:
        memory = self.encoder(src, src_mask, src_key_padding_mask, src_is_causal)
        masks = tgt_mask, memory_mask, tgt_key_padding_mask, memory_key_padding_mask
        output: Tensor = self.decoder(tgt, memory, *masks, tgt_is_causal, memory_is_causal)
        return output

    @staticmethod
    def generate_square_subsequent_mask(sz: int, *, dtype: AnyDType = DType.F32) -> Tensor:
        return causal_mask(sz, sz, dtype)


def _attending(
    attention: MultiheadAttention,
    memory: Tensor | None,
    mask: Tensor | None,
    padding: Tensor | None,
    is_causal: bool,
) -> Function:
    """Attention to `memory`, or to the input itself if there is none."""

    def attend(x: Tensor) -> Tensor:
        keys = x if memory is None else memory
        output: Tensor = attention(x, keys, keys, padding, False, mask, is_causal=is_causal)[0]
        return output

    return attend


def _cloned(layer: Module) -> Module:
    tensors = {id(held.tensor): Parameter(held.tensor) for held in layer._tensors()}
    return copy.deepcopy(layer, tensors)
