"""`zyxc train`: a small classifier, trained through the whole compiler."""

import contextlib
import copy
import statistics
import time
from collections.abc import Iterable
from math import isfinite
from pathlib import Path
from typing import Annotated

import numpy as np
from typer import Option

import zyxc
from zyxc import FrozenTape, Tape, Tensor, distributed, nn, optim
from zyxc.backends.devices import AUTO, canonical_or_auto
from zyxc.cli import display
from zyxc.cli.checks import Math, positive
from zyxc.cli.train import datasets
from zyxc.cli.train.dashboard import Dashboard
from zyxc.cli.train.datasets import Examples
from zyxc.cli.train.networks import Model, network
from zyxc.errors import ZyxcError
from zyxc.graph.dtypes import Array
from zyxc.plan.fusion.rules import FUSION_RULES

_JUDGED_AT_ONCE = 1000
_TIMED_ROUNDS, _STEPS_PER_ROUND = 8, 10


def train(
    data: Annotated[
        Path | None,
        Option(
            metavar="DIR",
            help="Folder of IDX files, plain or gzipped.",
            show_default="5,000 MNIST digits",
        ),
    ] = None,
    model: Annotated[
        Model, Option(help="One hidden layer, or two convolutions before that.")
    ] = Model.MLP,
    device: Annotated[
        str | None,
        Option(metavar="NAME", help="Where to run.", show_default="ZYXC_BACKEND, or the best"),
    ] = None,
    tui: Annotated[bool, Option("--tui", help="Draw live curves, if on a terminal.")] = False,
    epochs: Annotated[int, Option(min=1, help="Passes over the training images.")] = 15,
    batch_size: Annotated[int, Option(min=1, help="Images in each step.")] = 64,
    hidden: Annotated[int, Option(min=1, help="Width of the hidden layer.")] = 128,
    learning_rate: Annotated[float, Option(callback=positive, help="Adam's step size.")] = 1e-3,
    tune: Annotated[
        float | None,
        Option(
            min=0,
            metavar="SECONDS",
            help="Time to search for a faster plan.",
            show_default="a short search, once",
        ),
    ] = None,
    math: Math = None,
    seed: Annotated[int, Option(min=0, max=2**63 - 1, help="Seeds weights and shuffling.")] = 0,
) -> None:
    """Train a small image classifier, and compare its step time with that of unfused kernels.

    Under mpiexec, the ranks divide each batch among them.
    """
    rank, ranks = distributed.rank(), distributed.size()
    console = display.open_console()
    console.quiet = rank > 0
    device = canonical_or_auto(device)
    dataset = datasets.digits() if data is None else datasets.from_idx(data)
    training, held_out = dataset.training, dataset.held_out
    share = min(batch_size, len(training)) // ranks
    if not share:
        raise ZyxcError(
            f"each of the {ranks} ranks needs an image from every batch, but a batch has "
            f"{min(batch_size, len(training))}; raise --batch-size or start fewer ranks"
        )
    batch_size = share * ranks
    zyxc.manual_seed(seed)
    classifier, widths = network(model, dataset, hidden)
    distributed.broadcast(classifier)
    console.print(f"Data: {dataset.name}, {len(training):,} to train, {len(held_out):,} held out")
    console.print(f"Network: {widths}, Adam, batches of {batch_size}, on {device}")
    if ranks > 1:
        console.print(f"Ranks: {ranks}, each with {share} images of a batch")

    is_live = tui and rank == 0 and console.is_terminal and not console.is_dumb_terminal

    def freeze(net: nn.Module, tune: float | None, disable: Iterable[str] = ()) -> FrozenTape:
        optimizer = optim.Adam(learning_rate=learning_rate)
        inputs = images, labels = Tensor(training.images[:share]), Tensor(training.labels[:share])
        with Tape(net) as tape:
            scores = net(images)
            loss = scores.cross_entropy(labels)
            loss, *gradients = distributed.all_reduce([loss, *tape.gradient(loss, net)])
            optimizer.update(net, gradients)
            outputs = [loss, scores] if is_live else [loss]
            return tape.freeze(
                outputs, inputs, device=device, tune=tune, disable=disable, math=math
            )

    started = time.perf_counter()
    with display.search_progress(console):
        step = freeze(classifier, tune)
    planning = display.duration(time.perf_counter() - started)
    console.print(f"Planned in {planning} with {step.plan.trials} trials")
    if device == AUTO:
        console.print(f"The planner chose {step.plan.device}")

    shuffler = np.random.default_rng(seed)
    steps, title = len(training) // batch_size, f"{model} on {step.plan.device}"
    board = Dashboard(console, title, epochs, steps, batch_size, step.plan.peak_bytes)
    with board.live if is_live else contextlib.nullcontext():
        for epoch in range(1, epochs + 1):
            # Every replay has the same shape, so a different remainder sits out each epoch.
            order = shuffler.permutation(len(training))[len(training) % batch_size :]
            batches = order.reshape(steps, ranks, share)[:, rank]
            mean, seconds = _run_epoch(step, training, batches, board)
            if not isfinite(mean):
                raise ZyxcError(f"the loss became {mean} in epoch {epoch}; lower --learning-rate")
            accuracy = board.held_out_accuracy = _accuracy(classifier, held_out, device)
            line = f"Epoch {epoch:2}/{epochs}  loss {mean:.4f}  accuracy {accuracy:.1%}"
            if not is_live:
                console.print(f"{line}  {steps * batch_size / sum(seconds):,.0f} images/s")

    console.print(display.plan_summary(step.plan))
    console.print(f"Held-out accuracy: {accuracy:.1%}", style="bold")

    # A replay trains, so both steps are timed on copies. The first plan comes from the cache.
    fusion = set(FUSION_RULES) - {"fuse-view"}
    fused = freeze(copy.deepcopy(classifier), tune)
    unfused = freeze(copy.deepcopy(classifier), 0, fusion)
    ours, theirs = _step_times([fused, unfused], training, batches[:_STEPS_PER_ROUND])
    console.print(
        f"Step time: {display.duration(ours)}, against {display.duration(theirs)} with "
        f"{len(unfused.plan.kernels)} unfused, untuned kernels ({theirs / ours:.1f}x)",
        style="bold",
    )


def _step_times(steps: list[FrozenTape], examples: Examples, batches: Array) -> list[float]:
    """The median time of each. They take turns, so that the machine's drift affects all alike."""
    seconds: list[list[float]] = [[] for _ in steps]
    for _ in range(_TIMED_ROUNDS):  # Ranks must all replay equally often, so this is no deadline.
        for step, own in zip(steps, seconds, strict=True):
            own += _run_epoch(step, examples, batches)[1]
    return list(map(statistics.median, seconds))


def _run_epoch(
    step: FrozenTape, examples: Examples, batches: Array, board: Dashboard | None = None
) -> tuple[float, list[float]]:
    """The mean loss over `batches`, which are rows of indices, and the time of each step.

    A step that also gives its scores is shown on `board`.
    """
    total, seconds = 0.0, []
    for batch in batches:
        inputs = [examples.images[batch], examples.labels[batch]]
        started = time.perf_counter()
        loss, *scores = step.replay(inputs)
        total += loss.item()
        seconds.append(time.perf_counter() - started)
        if board and scores:
            board.note_step(loss.item(), np.mean(scores[0].numpy().argmax(1) == inputs[1]))
    return total / len(batches), seconds


def _accuracy(classifier: nn.Module, examples: Examples, device: str) -> float:
    place = None if device == AUTO else device
    own = slice(distributed.rank(), None, distributed.size())
    images, labels = examples.images[own], examples.labels[own]
    parts = np.split(images, range(_JUDGED_AT_ONCE, len(images), _JUDGED_AT_ONCE))
    guesses = [classifier(Tensor(part, device=place)).argmax(dim=1).numpy() for part in parts]
    (right,) = distributed.all_reduce([Tensor(np.sum(np.concatenate(guesses) == labels))], "sum")
    return int(right) / len(examples)
