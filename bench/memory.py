"""What a memory budget costs in time, and what more plans cost in memory.

python -m bench.memory budgets      a 12-layer transformer with dropout, in ever less memory
python -m bench.memory plans        ten more plans, for other lengths, on 64 MiB of weights
"""

import functools
import itertools
import statistics

import numpy as np
import psutil

import zyxc
from bench import machine
from bench.arguments import add_turns, count, parser_for
from bench.worker import median_step
from zyxc import Tensor, nn, optim, settings

_SHARES = 1 / 2, 1 / 4


def _encoder(layers, width, dropout=0.0):
    layer = functools.partial(
        nn.TransformerEncoderLayer,
        width,
        width // 64,
        4 * width,
        dropout,
        "gelu",
        batch_first=True,
        norm_first=True,
    )
    return nn.Sequential(*(layer() for _ in range(layers)))


def budgets(options):
    model, x = (
        _encoder(12, options.width, options.dropout),
        Tensor.randn(options.batch, options.tokens, options.width),
    )
    optimizer = optim.Adam(learning_rate=0.0)  # All plans then start from the same weights.
    with zyxc.Tape() as tape:
        loss = model(x).square().mean()
        gradients = tape.gradient(loss, model)
        optimizer.update(model, gradients)
        freeze = functools.partial(tape.freeze, [gradients[0]], [x], tune=options.tune)
        steps = [freeze()]
    steps += (freeze(memory=int(share * steps[0].plan.peak_bytes)) for share in _SHARES)
    results, rounds = [], []
    for step in steps:
        zyxc.manual_seed(0)
        results.append(step.replay([x])[0].numpy())
    for _ in range(options.rounds):
        rounds.append(
            [median_step(step.replay, itertools.repeat([x]), options.turn) for step in steps]
        )
    print("budget  MiB    ms  time  kernels run again  first layer's gradient differs by")
    for at, (share, step) in enumerate(zip((1, *_SHARES), steps, strict=True)):
        seconds = statistics.median(times[at] for times in rounds)
        ratio = statistics.median(times[at] / times[0] for times in rounds)
        again = sum(kernel.is_recomputed for kernel in step.plan.kernels)
        error = np.abs(results[at] - results[0]).max() / np.abs(results[0]).max()
        print(
            f"{share:6.2f} {step.plan.peak_bytes / 2**20:4.0f} {seconds * 1e3:5.0f} {ratio:4.2f}×"
            f"  {again:17}  {error:.1e}"
        )
        if options.plan:
            print(step.explain())


def plans(options):
    model = _encoder(5, 512).eval()
    run, process = zyxc.jit(dynamic=False, tune=options.tune)(model), psutil.Process()
    sizes = []
    for length in (128, 1, 2, 5, 8, 16, 23, 40, 64, 100, 200):
        run(Tensor.randn(1, length, 512)).numpy()
        sizes.append(process.memory_info().rss / 2**20)
    weights = sum(4 * each.numel() for each in model.parameters()) / 2**20
    print(f"{weights:.0f} MiB of weights; {sizes[0]:.0f} MiB with one plan")
    print(f"{len(sizes) - 1} more plans add {sizes[-1] - sizes[0]:.0f} MiB")


def main(arguments=None):
    parser = parser_for("-m bench.memory", __doc__)
    add = parser.add_argument
    add("what", choices=["budgets", "plans"])
    add("--width", type=count, default=256, help="for budgets, a multiple of 64 (default: 256)")
    add("--batch", type=count, default=8, help="for budgets (default: 8)")
    add("--tokens", type=count, default=128, help="for budgets (default: 128)")
    add("--dropout", type=float, default=0.1, help="for budgets (default: 0.1)")
    add("--tune", type=settings.seconds, metavar="SECONDS", help="the budget of each search")
    add("--plan", action="store_true", help="print each plan")
    add_turns(parser, seconds=0.3)
    options = parser.parse_args(arguments)
    print(f"{machine.describe()}, {settings.current().threads} threads")
    {"budgets": budgets, "plans": plans}[options.what](options)


if __name__ == "__main__":
    main()
