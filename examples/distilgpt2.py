"""distilgpt2, or another GPT-2, writing text from one frozen step with a key-value cache."""

import sys
from pathlib import Path
from typing import Annotated

import typer

import zyxc
from zyxc import Tensor

if not __package__:
    sys.path.insert(0, str(Path(__file__).parents[1]))

from examples.published import config_of, file_of, tokenizer_of
from examples.writer import attend, write

MODEL = "distilbert/distilgpt2"
_ASSUMED = {
    "model_type": "gpt2",
    "activation_function": "gelu_new",
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "tie_word_embeddings": True,
}


class GPT2:
    """The network, over the published tensors as they are named and laid out."""

    def __init__(self, model: str) -> None:
        self.config = config_of(model, _ASSUMED)
        self.longest = self.config["n_positions"]
        stored = zyxc.load_weights(file_of(model, "model.safetensors"))
        self.weights = {
            name.removeprefix("transformer."): tensor.float().realize()
            for name, tensor in stored.items()
        }

    def empty_cache(self, capacity: int) -> list[tuple[Tensor, Tensor]]:
        """Keys and values for each layer."""
        heads = self.config["n_head"]
        shape = heads, capacity, self.config["n_embd"] // heads
        return [(Tensor.zeros(shape), Tensor.zeros(shape)) for _ in range(self.config["n_layer"])]

    def read(self, tokens: Tensor, start: Tensor, cache: list[tuple[Tensor, Tensor]]) -> Tensor:
        """The final states of tokens that stand from `start` on, which join the cache."""
        positions = start + Tensor.arange(len(tokens))
        # The padding of a prompt's last block may lie past the last position.
        known = positions.clamp(max=self.longest - 1)
        x = self.weights["wte.weight"][tokens] + self.weights["wpe.weight"][known]
        for layer, kept in enumerate(cache):
            name = f"h.{layer}"
            mixed = self._dense(f"{name}.attn.c_attn", self._norm(f"{name}.ln_1", x))
            x = x + self._dense(f"{name}.attn.c_proj", _attend(mixed, positions, kept))
            hidden = self._dense(f"{name}.mlp.c_fc", self._norm(f"{name}.ln_2", x))
            x = x + self._dense(f"{name}.mlp.c_proj", hidden.gelu(approximate="tanh"))
        return self._norm("ln_f", x)

    def logits(self, states: Tensor) -> Tensor:
        return states.linear(self.weights["wte.weight"])

    def _dense(self, name: str, x: Tensor) -> Tensor:
        return x @ self.weights[f"{name}.weight"] + self.weights[f"{name}.bias"]

    def _norm(self, name: str, x: Tensor) -> Tensor:
        weight, bias = self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]
        return x.layer_norm(weight.shape, weight, bias, self.config["layer_norm_epsilon"])


def _attend(mixed: Tensor, positions: Tensor, cache: tuple[Tensor, Tensor]) -> Tensor:
    heads, _, width = cache[0].shape
    query, key, value = mixed.reshape(-1, 3, heads, width).permute(1, 2, 0, 3)
    return attend(query, key, value, positions, cache).transpose(0, 1).flatten(1)


def main(
    prompt: Annotated[str, typer.Argument()] = "The best thing about a compiler is",
    tokens: Annotated[int, typer.Option(min=1, help="The most to add.")] = 50,
    temperature: Annotated[float, typer.Option(min=0, help="0 takes the likeliest token.")] = 0.0,
    seed: int = 0,
    model: Annotated[str, typer.Option(help="A folder, or a name on the Hub.")] = MODEL,
) -> list[int]:
    """Continue a text."""
    tokenizer, network = tokenizer_of(model), GPT2(model)
    zyxc.manual_seed(seed)
    return write(network, tokenizer, prompt, tokens, temperature)


if __name__ == "__main__":
    typer.run(main)
