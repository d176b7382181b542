"""An LSTM on the adding problem: two numbers in a sequence are marked, and it must sum them.

Always answering 1 has a mean squared error of 1/6. Doing better takes memory.
"""

import numpy as np
import typer

import zyxc
from zyxc import Tensor, nn, optim


class Adder(nn.Module):
    def __init__(self, width: int) -> None:
        self.memory = nn.LSTM(2, width)
        self.answer = nn.Linear(width, 1)

    def forward(self, sequences: Tensor) -> Tensor:
        _, (hidden, _) = self.memory(sequences)
        return self.answer(hidden[-1]).squeeze(-1)


def problems(random: np.random.Generator, count: int, length: int) -> list[np.ndarray]:
    """Sequences of (number, mark), and the sum of the marked numbers in each."""
    numbers = random.random((count, length), np.float32)
    marks = random.random((count, length)).argsort(1) < 2
    return [np.stack([numbers, marks], -1), (numbers * marks).sum(1)]


def main(
    steps: int = 600, width: int = 32, length: int = 12, batch: int = 64, seed: int = 0
) -> list[float]:
    """Learn to add the two marked numbers of a sequence."""
    zyxc.manual_seed(seed)
    random = np.random.default_rng(seed)
    model = Adder(width)
    optimizer = optim.Adam(learning_rate=2e-2)
    schedule = optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)

    sequences, sums = map(Tensor, problems(random, batch, length))
    with zyxc.Tape(model) as tape:
        loss = model(sequences).mse_loss(sums)
        optimizer.update(model, optim.clip_grad_norm(tape.gradient(loss, model), 1.0))
        step = tape.freeze([loss], inputs=[sequences, sums])

    losses = []
    for done in range(1, steps + 1):
        (loss,) = step.replay(problems(random, batch, length))
        losses.append(loss.item())
        schedule.step()
        if done in (1, steps) or done % 100 == 0:
            print(f"step {done}  error {np.mean(losses[-100:]):.5f}  (always 1: {1 / 6:.5f})")
    return losses


if __name__ == "__main__":
    typer.run(main)
