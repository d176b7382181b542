"""zyxc with stages of the compiler left out, or used in other ways, to show what each is worth."""

import functools
from dataclasses import replace
from unittest import mock

from bench.contenders import with_zyxc
from bench.workloads import LEARNING_RATE
from zyxc import Tape, Tensor, optim, quantize
from zyxc.egraph import rule_names
from zyxc.plan.extraction import Extraction
from zyxc.plan.registry import in_force


def prepare(entry, problem, weights, batches):
    variant = entry.contender.removeprefix("zyxc:")
    if variant == "realize":
        return _tracing_every_step(problem, weights, batches)
    if variant in ("bf16", "f16"):
        frozen = with_zyxc.freeze(entry, problem, weights, batches[0], precision=variant)
        return with_zyxc.replaying(frozen, problem, batches)
    if variant == "int8":
        return with_zyxc.replaying(
            _quantized(entry, problem, weights, batches[0]), problem, batches
        )
    if variant in ("default", "warm"):
        return with_zyxc.prepare(replace(entry, tune=None), problem, weights, batches)
    if variant == "untuned":
        return with_zyxc.prepare(replace(entry, tune=0), problem, weights, batches)
    # A view is only index arithmetic, so even unfused kernels read through one.
    kept = "fuse-view" if variant == "unfused" else "fuse-"
    names = {*rule_names(), *(pattern.name for pattern in in_force())}
    entry = replace(entry, tune=0, disable=[name for name in names if not name.startswith(kept)])
    with mock.patch.object(Extraction, "best", lambda extraction, *_: extraction.greedy()):
        return with_zyxc.prepare(entry, problem, weights, batches)


def _quantized(entry, problem, weights, batch):
    """It is calibrated on one batch, and its results are checked on another too."""
    layers = with_zyxc.ZyxcLayers(weights)
    model = quantize(functools.partial(problem.output, layers), [batch])
    inputs = [Tensor(array) for array in batch]
    with Tape(inputs) as tape:
        return tape.freeze([model(*inputs)], tune=entry.tune, disable=entry.disable)


def _tracing_every_step(problem, weights, batches):
    layers = with_zyxc.ZyxcLayers(weights)
    parameters = list(layers.weights.values())
    optimizer = optim.Adam(learning_rate=LEARNING_RATE)

    def step(batch):
        with Tape(parameters) as tape:
            loss = problem.output(layers, *batch)
            optimizer.update(parameters, tape.gradient(loss, parameters))
            tape.realize([loss])
        return loss.item()

    return step, [[Tensor(array) for array in batch] for batch in batches]
