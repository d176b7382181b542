"""A character-level GPT. By default it learns from the language reference that Python ships."""

from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import typer

import zyxc
from zyxc import Tensor, nn, optim


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        self.attend = nn.Sequential(nn.LayerNorm(width), nn.CausalSelfAttention(width, heads))
        self.mix = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attend(x)
        return x + self.mix(x)


class GPT(nn.Module):
    def __init__(self, symbols: int, context: int, width: int, layers: int, heads: int) -> None:
        self.symbols = nn.Embedding(symbols, width)
        self.positions = Tensor.randn(context, width)
        self.blocks = nn.Sequential(*[Block(width, heads) for _ in range(layers)])
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, symbols))

    def forward(self, ids: Tensor) -> Tensor:
        return self.head(self.blocks(self.symbols(ids) + self.positions))


def continuation(model: GPT, prompt: np.ndarray, length: int) -> list[int]:
    window = Tensor(prompt[None])
    with zyxc.Tape() as tape:
        drawn = (model(window)[:, -1] / 0.8).softmax(-1).multinomial(1)
        window.assign(Tensor.cat([window[:, 1:], drawn], 1))  # state: each replay slides it on
        step = tape.freeze([drawn])
    return [step.replay()[0].item() for _ in range(length)]


def main(
    text: Path | None = None,
    steps: int = 1000,
    width: int = 128,
    layers: int = 2,
    heads: int = 4,
    context: int = 64,
    batch: int = 16,
    sample: int = 400,
    seed: int = 0,
) -> list[float]:
    """Learn to predict the next character of a UTF-8 text, then write some."""
    corpus = text.read_text("utf-8-sig") if text else "\n".join(topics.values())
    if len(corpus) <= context:
        raise SystemExit(f"the text has {len(corpus)} characters; it needs more than {context}")
    alphabet, ids = np.unique(list(corpus), return_inverse=True)
    windows = np.lib.stride_tricks.sliding_window_view(ids, context + 1)
    zyxc.manual_seed(seed)
    chooser = np.random.default_rng(seed)
    model = GPT(len(alphabet), context, width, layers, heads)
    optimizer = optim.AdamW(learning_rate=5e-3, betas=(0.9, 0.99))
    schedule = optim.lr_scheduler.WarmupCosineLR(optimizer, steps // 20, steps, eta_min=3e-4)

    rows = Tensor.zeros(batch, context + 1, dtype=ids.dtype)
    with zyxc.Tape(model) as tape:
        loss = model(rows[:, :-1]).flatten(0, 1).cross_entropy(rows[:, 1:].flatten())
        optimizer.update(model, optim.clip_grad_norm(tape.gradient(loss, model), 1.0))
        step = tape.freeze([loss], inputs=[rows])

    losses = []
    for done in range(1, steps + 1):
        (loss,) = step.replay([windows[chooser.integers(len(windows), size=batch)]])
        losses.append(loss.item())
        schedule.step()
        if done in (1, steps) or done % 100 == 0:
            print(f"step {done}  loss {np.mean(losses[-100:]):.3f}")
    if sample:
        print(corpus[:context] + "".join(alphabet[continuation(model, ids[:context], sample)]))
    return losses


if __name__ == "__main__":
    typer.run(main)
