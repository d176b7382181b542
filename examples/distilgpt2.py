"""distilgpt2, or another GPT-2, writing text from one frozen step with a key-value cache."""

import itertools
import math
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

import zyxc
from zyxc import Tensor

if not __package__:
    sys.path.insert(0, str(Path(__file__).parents[1]))

from examples.published import config_of, file_of, library

MODEL = "distilbert/distilgpt2"
PROMPT_BLOCK = 32  # Weights are read once for this many tokens of a prompt.
CACHE_GRAIN = 8 * PROMPT_BLOCK  # Texts of similar lengths share their plans.
# Settings that would change the network, with the values that this one is written for.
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
        self.config = config_of(model)
        for name, value in _ASSUMED.items():
            if (found := self.config.get(name, value)) != value:
                raise SystemExit(f"{model} has {name} = {found!r}; this example needs {value!r}")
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
        known = positions.clamp(max=self.config["n_positions"] - 1)
        x = self.weights["wte.weight"][tokens] + self.weights["wpe.weight"][known]
        for layer, (keys, values) in enumerate(cache):
            name = f"h.{layer}"
            mixed = self._dense(f"{name}.attn.c_attn", self._norm(f"{name}.ln_1", x))
            x = x + self._dense(f"{name}.attn.c_proj", _attend(mixed, positions, keys, values))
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


def _attend(mixed: Tensor, positions: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    heads, capacity, width = keys.shape
    query, key, value = mixed.reshape(-1, 3, heads, width).permute(1, 2, 0, 3)
    keys.assign(keys.index_copy(1, positions, key))  # state: a replay writes these rows in place
    values.assign(values.index_copy(1, positions, value))
    is_visible = Tensor.arange(capacity) <= positions[:, None]
    attended = query.scaled_dot_product_attention(keys, values, is_visible)
    return attended.transpose(0, 1).flatten(1)


class Writer:
    """Continues prompts, up to `length` tokens in all. A temperature of 0 takes the likeliest."""

    def __init__(self, network: GPT2, length: int, temperature: float = 0.0) -> None:
        if length > (longest := network.config["n_positions"]):
            raise SystemExit(f"the prompt and the new tokens are {length}; the limit is {longest}")
        self._length = length
        cache = network.empty_cache(math.ceil(length / CACHE_GRAIN) * CACHE_GRAIN)
        block, token, position = Tensor([0] * PROMPT_BLOCK), Tensor([0]), Tensor(0)
        with zyxc.Tape() as tape:
            network.read(block, position, cache)
            self._read_block = tape.freeze([], inputs=[block, position])
        with zyxc.Tape() as tape:
            logits = network.logits(network.read(token, position, cache))[0]
            if temperature:
                chosen = (logits / temperature).softmax(-1).multinomial(1)
            else:
                chosen = logits.argmax(-1, keepdim=True)
            self.step = tape.freeze([chosen], inputs=[token, position])

    def continuation(self, prompt: Sequence[int]) -> Iterator[int]:
        *context, last = prompt
        padded = np.array(context + [0] * (-len(context) % PROMPT_BLOCK), np.int64)
        for number, block in enumerate(padded.reshape(-1, PROMPT_BLOCK)):
            self._read_block.replay([block, np.int64(number * PROMPT_BLOCK)])
        token = Tensor([last])
        for position in range(len(context), self._length - 1):
            (token,) = self.step.replay([token, np.int64(position)])
            yield token.item()


def main(
    prompt: Annotated[str, typer.Argument()] = "The best thing about a compiler is",
    tokens: Annotated[int, typer.Option(min=1, help="The most to add.")] = 50,
    temperature: Annotated[float, typer.Option(min=0, help="0 takes the likeliest token.")] = 0.0,
    seed: int = 0,
    model: Annotated[str, typer.Option(help="A folder, or a name on the Hub.")] = MODEL,
) -> list[int]:
    """Continue a text."""
    tokenizer = library("tokenizers").Tokenizer.from_file(str(file_of(model, "tokenizer.json")))
    network = GPT2(model)
    given = tokenizer.encode(prompt).ids or [network.config["bos_token_id"]]
    zyxc.manual_seed(seed)
    writer = Writer(network, len(given) + tokens, temperature)

    began, end = time.perf_counter(), network.config["eos_token_id"]
    added = list(itertools.takewhile(lambda token: token != end, writer.continuation(given)))
    seconds = time.perf_counter() - began
    print(tokenizer.decode(given + added))
    print(f"{len(added)} tokens in {seconds:.2f} s", file=sys.stderr)
    return added


if __name__ == "__main__":
    typer.run(main)
