"""zyxc with stages of the compiler left out, or used in other ways, to show what each is worth."""

import functools
from dataclasses import replace
from unittest import mock

from bench.contenders import with_zyxc
from bench.workloads import LEARNING_RATE
from zyxc import Tape, Tensor, optim, quantize
from zyxc.egraph import rule_names
from zyxc.plan.extract.integer_program import Extraction
from zyxc.plan.fusion.rules import FUSION_RULES
from zyxc.plan.patterns.registry import active_patterns


def prepare(entry, problem, weights, batches):
    variant = entry.contender.removeprefix("zyxc:")
    if variant == "realize":
        return _tracing_every_step(problem, weights, batches)
    if variant in ("bf16", "f16"):
        return with_zyxc.prepare(entry, problem, weights, batches, precision=variant)
    if variant == "fast":
        return with_zyxc.prepare(entry, problem, weights, batches, math="fast")
    if variant in ("flat", "no-rules"):
        rewrites = [name for name in rule_names() if not name.startswith("fuse-")]
        names = ["repeated-blocks"] if variant == "flat" else rewrites
        entry = replace(entry, disable=[*entry.disable, *names])
        return with_zyxc.prepare(entry, problem, weights, batches)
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
    names = {*rule_names(), *FUSION_RULES, *(pattern.name for pattern in active_patterns())}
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
