"""Race eager mode against eager PyTorch, on batches that each have a shape of their own.

Each loop runs in a new process with an empty cache, so any compile is part of its time.
"""

import json
import os
import subprocess
import sys
import tempfile
import time

import numpy as np

from bench.arguments import count, parser_for

FRAMEWORKS = ("zyxc", "torch")
MLP = [(256, 256), (256,), (10, 256), (10,)]
CNN = [(16, 3, 3, 3), (16,), (32, 16, 3, 3), (32,), (10, 32), (10,)]


def mlp(f, x, labels, w, activation="relu"):
    hidden = getattr(f, activation)(f.linear(x, w[0], w[1]))
    return f.cross_entropy(f.linear(hidden, w[2], w[3]), labels)


def gelu_mlp(f, x, labels, w):
    return mlp(f, x, labels, w, "gelu")


def standardize(f, x, labels, w):
    return ((x - x.mean(0)) / x.std(0)).abs().mean()


def softmax(f, x, labels, w):
    return (f.softmax(x, -1) * x).sum(-1).mean()


def cnn(f, x, labels, w):
    x = f.max_pool2d(f.relu(f.conv2d(x, w[0], w[1], padding=1)), 2)
    x = f.relu(f.conv2d(x, w[2], w[3], padding=1))
    return f.cross_entropy(f.linear(x.mean((2, 3)), w[4], w[5]), labels)


# The loss, the shape of the first batch, the shapes of the weights, and whether they are trained.
LOOPS = {
    "mlp": (mlp, (2000, 256), MLP, False),
    "gelu": (gelu_mlp, (2000, 256), MLP, False),
    "standardize": (standardize, (2000, 256), [], False),
    "softmax": (softmax, (2000, 256), [], False),
    "cnn": (cnn, (64, 3, 32, 32), CNN, False),
    "mlp-training": (mlp, (2000, 256), MLP, True),
    "cnn-training": (cnn, (64, 3, 32, 32), CNN, True),
}


def zyxc_step(loss_of, arrays, is_training):
    from zyxc import Tape, Tensor, optim

    weights, optimizer = list(map(Tensor, arrays)), optim.SGD(0.01)

    def infer(x, labels):
        return loss_of(Tensor, Tensor(x), Tensor(labels), weights).item()

    def train(x, labels):
        with Tape() as tape:
            loss = loss_of(Tensor, Tensor(x), Tensor(labels), weights)
            optimizer.update(weights, tape.gradient(loss, weights))
            tape.realize([loss])
        return loss.item()

    return train if is_training else infer


def torch_step(loss_of, arrays, is_training):
    import torch

    weights = [torch.tensor(each, requires_grad=is_training) for each in arrays]
    optimizer = torch.optim.SGD(weights, 0.01) if is_training else None

    def step(x, labels):
        loss = loss_of(torch.nn.functional, torch.from_numpy(x), torch.from_numpy(labels), weights)
        if optimizer:
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        return loss.item()

    return step


def run_loop(framework, name, batch_count):
    loss_of, (rows, *rest), shapes, is_training = LOOPS[name]
    random = np.random.default_rng(0)
    weights = [random.standard_normal(shape, np.float32) / 16 for shape in shapes]
    batches = [
        (random.standard_normal((size, *rest), np.float32), random.integers(0, 10, size))
        for size in range(rows, rows + batch_count)
    ]
    step = (zyxc_step if framework == "zyxc" else torch_step)(loss_of, weights, is_training)
    began, cpu_began = time.perf_counter(), time.process_time()
    losses = [step(*batch) for batch in batches]
    seconds, cpu = time.perf_counter() - began, time.process_time() - cpu_began
    return {"seconds": seconds, "cpu": cpu + os.times().children_user, "losses": losses}


def in_new_process(framework, name, batch_count):
    command = [sys.executable, "-m", "bench.eager", name, f"--batches={batch_count}"]
    with tempfile.TemporaryDirectory() as cache:
        environment = {**os.environ, "ZYXC_CACHE": cache, "ZYXC_BACKEND": "c"}
        return json.loads(subprocess.check_output([*command, "--only", framework], env=environment))


def main():
    parser = parser_for("-m bench.eager", __doc__)
    parser.add_argument("loops", nargs="*", metavar="LOOP", help=f"of {', '.join(LOOPS)}")
    parser.add_argument("--batches", type=count, default=20, help="in a loop (default: 20)")
    parser.add_argument("--rounds", type=count, default=3, help="the best counts (default: 3)")
    parser.add_argument("--only", choices=FRAMEWORKS, help="run it in this process, and print JSON")
    options = parser.parse_args()
    if unknown := set(options.loops) - set(LOOPS):
        parser.error(f"there is no loop {min(unknown)!r}; choose from {', '.join(LOOPS)}")
    for name in options.loops or LOOPS:
        if options.only:
            print(json.dumps(run_loop(options.only, name, options.batches)))
            continue
        rounds = [
            [in_new_process(framework, name, options.batches) for framework in FRAMEWORKS]
            for _ in range(options.rounds)
        ]
        ours, theirs = (
            min(runs, key=lambda run: run["seconds"]) for runs in zip(*rounds, strict=True)
        )
        np.testing.assert_allclose(ours["losses"], theirs["losses"], rtol=1e-4)
        print(
            f"{name:13} zyxc {ours['seconds']:.3f} s, PyTorch {theirs['seconds']:.3f} s: "
            f"{ours['seconds'] / theirs['seconds']:.2f}× the time, "
            f"{ours['cpu'] / theirs['cpu']:.2f}× the CPU time"
        )


if __name__ == "__main__":
    main()
