"""Fine-tuning a Llama on a text with LoRA, and with gradients accumulated over several batches."""

import sys
from collections.abc import Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import Annotated, Any

import numpy as np
import typer

import zyxc
from zyxc import Tensor, optim

if not __package__:
    sys.path.insert(0, str(Path(__file__).parents[1]))

from examples import llama
from examples.published import tokenizer_of


class Trainer:
    """`options` are those of `jit`."""

    def __init__(self, network: llama.Llama, learning_rate: float, **options: Any) -> None:
        self._network, self._optimizer = network, optim.Adam(learning_rate=learning_rate)
        self._totals = [Tensor.zeros_like(each) for each in network.parameters()]
        self._accumulate = zyxc.jit(**options)(self._add_gradients)
        self._update = zyxc.jit(tune=0)(self._apply_gradients)

    def _add_gradients(self, rows: Tensor, share: Tensor) -> Tensor:
        with zyxc.Tape() as tape:
            logits = self._network(rows[:, :-1])
            loss = logits.flatten(0, 1).cross_entropy(rows[:, 1:].flatten()) * share
            gradients = tape.gradient(loss, self._network)
        for total, gradient in zip(self._totals, gradients, strict=True):
            total.assign(total + gradient)
        return loss

    def _apply_gradients(self) -> None:
        self._optimizer.update(self._network, self._totals)
        for total in self._totals:
            total.assign(0.0)

    def step(self, batches: Sequence[np.ndarray]) -> float:
        """One update from the mean loss over all rows. Only one batch is in memory at a time."""
        rows = sum(map(len, batches))
        loss = sum(self._accumulate(Tensor(x), Tensor(len(x) / rows)).item() for x in batches)
        self._update()
        return loss


def main(
    output: Annotated[Path, typer.Argument(help="For the adapters.")] = Path(
        "adapters.safetensors"
    ),
    text: Annotated[
        Path | None, typer.Option(help="By default, Python's language reference.")
    ] = None,
    steps: Annotated[int, typer.Option(min=1)] = 20,
    batch: Annotated[int, typer.Option(min=1, help="Rows at a time.")] = 2,
    accumulate: Annotated[int, typer.Option(min=1, help="Batches for each step.")] = 4,
    length: Annotated[int, typer.Option(min=1, help="Tokens in a row.")] = 64,
    rank: Annotated[int, typer.Option(min=1)] = 8,
    learning_rate: float = 1e-3,
    memory: Annotated[int | None, typer.Option(min=1, help="MiB for activations.")] = None,
    model: llama.ModelOption = llama.MODEL,
    weights: llama.WeightsOption = None,
    bits: llama.BitsOption = None,
) -> list[float]:
    """Train adapters, which `llama.py --adapters` reads."""
    words = text.read_text("utf-8-sig") if text else "\n".join(topics.values())
    tokens = np.array(tokenizer_of(model).encode(words).ids, np.int64)
    if len(tokens) <= length:
        raise SystemExit(f"the text has {len(tokens)} tokens; give more, or a shorter --length")
    rows = np.lib.stride_tricks.sliding_window_view(tokens, length + 1)[::length]
    network = llama.load(model, weights, bits)
    zyxc.manual_seed(0)
    network.adapt(rank)
    trainer = Trainer(network, learning_rate, memory=memory and memory << 20)
    random, losses = np.random.default_rng(0), []
    for step in range(1, steps + 1):
        drawn = rows[random.permutation(len(rows))[: batch * accumulate]]
        losses.append(trainer.step(np.split(drawn, range(batch, len(drawn), batch))))
        print(f"step {step}: loss {losses[-1]:.3f}")
    zyxc.save_weights(output, network.adapters())
    return losses


if __name__ == "__main__":
    typer.run(main)
