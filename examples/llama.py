"""SmolLM2, or another Llama, writing text from safetensors or GGUF weights that stay narrow."""

import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

import zyxc
from zyxc import Tensor, nn

if not __package__:
    sys.path.insert(0, str(Path(__file__).parents[1]))

from examples.published import config_of, file_of, tokenizer_of
from examples.writer import attend, write

MODEL = "HuggingFaceTB/SmolLM2-135M"
_ASSUMED = {
    "model_type": "llama",
    "hidden_act": "silu",
    "rope_scaling": None,
    "attention_bias": False,
    "mlp_bias": False,
}
# Hugging Face's names, and GGUF's.
GGUF_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "model.layers": "blk",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    **{f"self_attn.{x}_proj": f"attn_{x}" for x in "qkv"},
    **{f"mlp.{x}_proj": f"ffn_{x}" for x in ("gate", "up", "down")},
}


def gguf_name(name: str) -> str:
    return re.sub("|".join(GGUF_NAMES), lambda found: GGUF_NAMES[found[0]], name)


class Projection(nn.Module):
    """A fixed weight in whatever type it was stored, and perhaps an adapter of low rank."""

    def __init__(self, weight: Tensor) -> None:
        self.weight = weight.requires_grad_(False)
        self.adapter: nn.Module | None = None

    def adapt(self, rank: int) -> None:
        down, up = (
            nn.Linear(self.weight.shape[1], rank, False),
            nn.Linear(rank, len(self.weight), False),
        )
        up.weight.assign(0.0)
        self.adapter = nn.Sequential(down, up)

    def forward(self, x: Tensor) -> Tensor:
        y = x.linear(self.weight.float())  # The kernel widens it in registers.
        return y if self.adapter is None else y + self.adapter(x)


class Norm(nn.Module):
    def __init__(self, weight: Tensor, epsilon: float) -> None:
        self.weight, self.epsilon = weight.requires_grad_(False), epsilon

    def forward(self, x: Tensor) -> Tensor:
        return x.rms_norm(self.weight.shape, self.weight.float(), self.epsilon)


class Layer(nn.Module):
    def __init__(self, weights: Mapping[str, Tensor], name: str, epsilon: float) -> None:
        def weight(part: str) -> Tensor:
            return weights[f"{name}.{part}.weight"]

        self.attention_norm, self.mlp_norm = (
            Norm(weight(x), epsilon) for x in ("attn_norm", "ffn_norm")
        )
        self.query, self.key, self.value, self.mix = (
            Projection(weight(f"attn_{x}")) for x in ("q", "k", "v", "output")
        )
        self.gate, self.up, self.down = (
            Projection(weight(f"ffn_{x}")) for x in ("gate", "up", "down")
        )


class Llama(nn.Module):
    """`model` gives the settings, and the weights too unless `weights` names another file."""

    def __init__(
        self, model: str = MODEL, weights: Path | None = None, widen: bool = False
    ) -> None:
        self.config = config = config_of(model, _ASSUMED)
        found = zyxc.load_weights(
            weights or (model if Path(model).is_dir() else file_of(model, "model.safetensors"))
        )
        self._pairs_are_adjacent = "token_embd.weight" in found  # as GGUF orders each head's rows
        stored = {gguf_name(name): found.pop(name) for name in list(found)}
        for name in stored if widen else ():
            stored[name] = Tensor(stored[name].numpy(), zyxc.DType.F32)
        self.longest, epsilon = config["max_position_embeddings"], config["rms_norm_eps"]
        self.head_width = (
            config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
        )
        self.embedding = stored["token_embd.weight"].requires_grad_(False)
        self.layers = [
            Layer(stored, f"blk.{at}", epsilon) for at in range(config["num_hidden_layers"])
        ]
        self.norm = Norm(stored["output_norm.weight"], epsilon)
        self.logits = Projection(stored.get("output.weight", self.embedding))
        rotary = config.get("rope_parameters") or config
        if rotary.get("rope_type", "default") != "default":
            raise SystemExit(f"{model} scales its rotary positions; this example does not")
        rates = rotary.get("rope_theta", 1e4) ** -(
            np.arange(0, self.head_width, 2) / self.head_width
        )
        self.register_buffer("rates", rates.astype(np.float32), persistent=False)

    def adapt(self, rank: int) -> None:
        """Give each query and value projection an adapter. Those are the only parameters."""
        for layer in self.layers:
            layer.query.adapt(rank)
            layer.value.adapt(rank)

    def adapters(self) -> dict[str, Tensor]:
        return dict(self.named_parameters())

    def empty_cache(self, capacity: int) -> list[tuple[Tensor, Tensor]]:
        """Keys and values for each layer."""
        shape = len(self.layers[0].key.weight) // self.head_width, capacity, self.head_width
        return [(Tensor.zeros(shape), Tensor.zeros(shape)) for _ in self.layers]

    def read(
        self, tokens: Tensor, start: Any = 0, cache: Sequence[Sequence[Tensor]] = ()
    ) -> Tensor:
        """The final states of tokens that stand from `start` on, which join any cache."""
        positions = start + Tensor.arange(tokens.shape[-1])
        angles = positions.float()[:, None] * self.rates
        cos, sin, x = angles.cos(), angles.sin(), self.embedding[tokens].float()
        for at, layer in enumerate(self.layers):
            y = layer.attention_norm(x)
            query, key, value = (
                self._heads(part(y)) for part in (layer.query, layer.key, layer.value)
            )
            query, key = (self._rotated(each, cos, sin) for each in (query, key))
            if cache:
                y = attend(query, key, value, positions, cache[at])
            else:
                y = query.scaled_dot_product_attention(key, value, is_causal=True, enable_gqa=True)
            x = x + layer.mix(y.transpose(-3, -2).flatten(-2))
            y = layer.mlp_norm(x)
            x = x + layer.down(layer.gate(y).silu() * layer.up(y))
        return self.norm(x)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.logits(self.read(tokens))

    def _heads(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (-1, self.head_width)).transpose(-3, -2)

    def _rotated(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """Queries and keys only meet each other, so the order of the result's features is free."""
        a, b = (x[..., ::2], x[..., 1::2]) if self._pairs_are_adjacent else x.chunk(2, -1)
        return Tensor.cat([a * cos - b * sin, b * cos + a * sin], -1)


ModelOption = Annotated[str, typer.Option(help="A folder, or a name on the Hub.")]
WeightsOption = Annotated[
    Path | None, typer.Option(help="The same model in another file, such as a GGUF.")
]
BitsOption = Annotated[int | None, typer.Option(help="Quantize the weights to 8 or 4 bits.")]


def load(model: str, weights: Path | None, bits: int | None) -> Llama:
    network = Llama(model, weights)
    return zyxc.quantize(network, bits=bits) if bits else network


def main(
    prompt: Annotated[str, typer.Argument()] = "The best thing about a compiler is",
    tokens: Annotated[int, typer.Option(min=1, help="The most to add.")] = 50,
    temperature: Annotated[float, typer.Option(min=0, help="0 takes the likeliest token.")] = 0.0,
    seed: int = 0,
    model: ModelOption = MODEL,
    weights: WeightsOption = None,
    bits: BitsOption = None,
    adapters: Annotated[Path | None, typer.Option(help="A file that lora.py wrote.")] = None,
) -> list[int]:
    """Continue a text."""
    tokenizer, network = tokenizer_of(model), load(model, weights, bits)
    if adapters:
        trained = zyxc.load_weights(adapters)
        network.adapt(min(min(each.shape) for each in trained.values()))
        network.set_params(trained[name] for name in network.adapters())
    zyxc.manual_seed(seed)
    return write(network, tokenizer, prompt, tokens, temperature)


if __name__ == "__main__":
    typer.run(main)
