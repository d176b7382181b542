"""`zyxc train`: a small classifier, trained through the whole compiler."""

import math
import statistics
import time
from pathlib import Path
from typing import Annotated

import numpy as np
from typer import BadParameter, Option

import zyxc
from zyxc import FrozenTape, Tape, Tensor, nn, optim
from zyxc.cli import datasets, display
from zyxc.cli.datasets import Examples
from zyxc.errors import ZyxcError
from zyxc.graph.dtypes import Array


def _positive(value: float) -> float:
    if not 0 < value < math.inf:
        raise BadParameter(f"{value} is not a positive number.")
    return value


def train(
    data: Annotated[
        Path | None,
        Option(
            metavar="DIR",
            help="Folder of IDX files, plain or gzipped.",
            show_default="5,000 MNIST digits",
        ),
    ] = None,
    epochs: Annotated[int, Option(min=1, help="Passes over the training images.")] = 15,
    batch_size: Annotated[int, Option(min=1, help="Images in each step.")] = 64,
    hidden: Annotated[int, Option(min=1, help="Width of the hidden layer.")] = 128,
    learning_rate: Annotated[float, Option(callback=_positive, help="Adam's step size.")] = 1e-3,
    tune: Annotated[
        float | None,
        Option(
            min=0,
            metavar="SECONDS",
            help="Time to search for a faster plan.",
            show_default="a short search, once",
        ),
    ] = None,
    seed: Annotated[int, Option(min=0, max=2**63 - 1, help="Seeds weights and shuffling.")] = 0,
) -> None:
    """Train a one-hidden-layer image classifier, and show the plan that ran it."""
    console = display.open_console()
    dataset = datasets.digits() if data is None else datasets.from_idx(data)
    training, held_out = dataset.training, dataset.held_out
    pixels = training.images.shape[1]
    batch_size = min(batch_size, len(training))
    console.print(f"Data: {dataset.name}, {len(training):,} to train, {len(held_out):,} held out")
    console.print(f"Network: {pixels}-{hidden}-{dataset.classes}, Adam, batches of {batch_size}")

    zyxc.manual_seed(seed)
    model = nn.Sequential(nn.Linear(pixels, hidden), nn.ReLU(), nn.Linear(hidden, dataset.classes))
    optimizer = optim.Adam(learning_rate=learning_rate)
    images, labels = Tensor(training.images[:batch_size]), Tensor(training.labels[:batch_size])
    started = time.perf_counter()
    with display.search_progress(console), Tape(model) as tape:
        loss = model(images).cross_entropy(labels)
        optimizer.update(model, tape.gradient(loss, model))
        step = tape.freeze([loss], inputs=[images, labels], tune=tune)
    planning = display.duration(time.perf_counter() - started)
    console.print(f"Planned in {planning} with {step.plan.trials} trials")

    shuffler = np.random.default_rng(seed)
    step_seconds: list[float] = []
    for epoch in range(1, epochs + 1):
        # Every replay has the same shape, so a different remainder sits out each epoch.
        order = shuffler.permutation(len(training))[len(training) % batch_size :]
        mean_loss, seconds = _run_epoch(step, training, order.reshape(-1, batch_size))
        if not math.isfinite(mean_loss):
            raise ZyxcError(f"the loss became {mean_loss} in epoch {epoch}; lower --learning-rate")
        step_seconds += seconds
        accuracy = _accuracy(model, held_out)
        console.print(f"Epoch {epoch:2}/{epochs}  loss {mean_loss:.4f}  accuracy {accuracy:.1%}")

    display.show_plan(console, step.plan)
    median = display.duration(statistics.median(step_seconds))
    console.print(f"Step time: {median} (median of {len(step_seconds):,}, loss read back)")
    console.print(f"Held-out accuracy: {accuracy:.1%}", style="bold")


def _run_epoch(step: FrozenTape, examples: Examples, batches: Array) -> tuple[float, list[float]]:
    """The mean loss over `batches`, which are rows of indices, and the time of each step."""
    total, seconds = 0.0, []
    for batch in batches:
        inputs = [examples.images[batch], examples.labels[batch]]
        started = time.perf_counter()
        (loss,) = step.replay(inputs)
        total += loss.item()
        seconds.append(time.perf_counter() - started)
    return total / len(batches), seconds


def _accuracy(model: nn.Module, examples: Examples) -> float:
    guesses = model(Tensor(examples.images)).argmax(dim=1).numpy()
    return float(np.mean(guesses == examples.labels))
