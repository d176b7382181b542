"""What `jit` costs on top of a replay: python -m bench.guards"""

import statistics
import timeit

import jax
import numpy as np

import zyxc
from bench.workloads import Problem
from examples.gpt import GPT
from zyxc import Tape, Tensor, optim

ROUNDS = 21
increment = 1.0


def medians(calls, *actions):
    """The seconds that each action takes, from interleaved rounds."""
    for action in actions:
        action()
    rounds = [
        [timeit.timeit(each, number=calls) / calls for each in actions] for _ in range(ROUNDS)
    ]
    return list(map(statistics.median, zip(*rounds, strict=True)))


def one_element():
    ours, theirs = (jit(lambda x: x + increment) for jit in (zyxc.jit(tune=0), jax.jit))
    x, y = Tensor([1.0]), jax.numpy.ones(1)
    return medians(2000, lambda: ours(x).numpy(), lambda: np.asarray(theirs(y)))


def training_step():
    """The `gpt` workload's sizes, built from modules as a user would."""
    size = Problem("gpt", "standard").size
    model = GPT(size.classes, size.tokens, size.width, size.depth, size.heads)
    optimizer, ids = optim.Adam(), Tensor.randint(0, size.classes, (size.batch, size.tokens))

    @zyxc.jit(tune=0)
    def step(ids):
        with Tape(model) as tape:
            loss = model(ids).flatten(0, 1).cross_entropy(ids.flatten())
            optimizer.update(model, tape.gradient(loss, model))
        return loss

    step(ids)
    (cache,) = step._caches.values()
    (entry,) = cache.entries
    # Each check follows a step, so it finds the caches as cold as it does in a loop.
    return medians(1, lambda: step(ids).item(), lambda: entry.miss_reason({}))


def main():
    ours, theirs = one_element()
    print(f"A call on one element, read back: {ours * 1e6:.1f} µs; jax.jit {theirs * 1e6:.1f} µs")
    step, check = training_step()
    print(f"gpt: guards take {check * 1e6:.0f} µs of {step * 1e3:.1f} ms, or {check / step:.2%}")


if __name__ == "__main__":
    main()
