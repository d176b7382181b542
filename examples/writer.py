"""Writing text with a language model, from one frozen step and a key-value cache."""

import itertools
import math
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

import zyxc
from zyxc import Tensor

PROMPT_BLOCK = 32  # Weights are read once for this many tokens of a prompt.
CACHE_GRAIN = 8 * PROMPT_BLOCK  # Texts of similar lengths share their plans.


def attend(
    query: Tensor, key: Tensor, value: Tensor, positions: Tensor, cache: Sequence[Tensor]
) -> Tensor:
    """Attention from new tokens, whose keys and values join the cache, to all those before."""
    keys, values = cache
    keys.assign(keys.index_copy(-2, positions, key))  # state: a replay writes these rows in place
    values.assign(values.index_copy(-2, positions, value))
    is_visible = Tensor.arange(keys.shape[-2]) <= positions[:, None]
    return query.scaled_dot_product_attention(keys, values, is_visible, enable_gqa=True)


class Writer:
    """Continues prompts, up to `length` tokens in all. A temperature of 0 takes the likeliest."""

    def __init__(self, network: Any, length: int, temperature: float = 0.0) -> None:
        if length > (longest := network.longest):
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


def write(network: Any, tokenizer: Any, prompt: str, tokens: int, temperature: float) -> list[int]:
    """Print `prompt` with up to `tokens` more, and return those."""
    given = tokenizer.encode(prompt).ids or [network.config["bos_token_id"]]
    writer = Writer(network, len(given) + tokens, temperature)
    began, ends = time.perf_counter(), np.ravel(network.config["eos_token_id"])
    added = list(itertools.takewhile(lambda token: token not in ends, writer.continuation(given)))
    seconds = time.perf_counter() - began
    print(tokenizer.decode(given + added))
    print(f"{len(added)} tokens in {seconds:.2f} s", file=sys.stderr)
    return added
