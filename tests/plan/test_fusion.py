"""How many kernels the usual compositions take."""

import pytest

from tests.plan.steps import arrays, frozen
from zyxc import Tape, Tensor, nn, optim

ROWS, ROW = (64, 96), (96,)
CASES = {
    "elementwise chain": (1, lambda x, y: (x * y + 1).tanh() - x, ROWS, ROW),
    "views": (1, lambda x: x.T.reshape(-1)[::2].pad((1, 1)) * 2, ROWS),
    "two outputs": (1, lambda x, b: [(y := x + b), y.relu()], ROWS, ROW),
    "softmax": (1, lambda x: x.softmax(-1), ROWS),
    "layer norm": (1, lambda x, w, b: x.layer_norm(ROW, w, b), ROWS, ROW, ROW),
    "mean of squares": (1, lambda x, y: (x - y).square().mean(), ROWS, ROWS),
    "linear and gelu": (1, lambda x, w, b: x.linear(w, b).gelu(), ROWS, (96, 96), ROW),
    "residual": (1, lambda x, w: x + x @ w, ROWS, (96, 96)),
    "product by broadcast": (1, lambda a, b: (a[:, :, None] * b).sum(1), ROWS, (96, 32)),
    "two layers": (2, lambda x, w: ((x @ w).relu() @ w.T).relu(), ROWS, (96, 96)),
    "convolution": (1, lambda x, w: x.conv2d(w).relu(), (2, 8, 12, 12), (16, 8, 1, 1)),
}


@pytest.mark.parametrize("name", CASES)
def test_kernel_count(name):
    count, *case = CASES[name]
    step = frozen(*case)
    assert len(step.plan.kernels) == count, step.explain()


def test_a_training_step_of_two_layers_takes_few_kernels():
    model = nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))
    x, y = Tensor.ones(64, 784), Tensor.arange(64) % 10
    with Tape(model) as tape:
        optimizer, loss = optim.Adam(), model(x).cross_entropy(y)
        optimizer.update(model, tape.gradient(loss, model))
        step = tape.freeze([loss], inputs=[x, y], device="c")
    assert len(step.plan.kernels) <= 32, step.explain()
    assert sum(kernel.ops.count("contract") for kernel in step.plan.kernels) >= 5


def test_work_on_held_tensors_alone_is_no_part_of_a_replay():
    gain = Tensor(*arrays(ROW))
    plan = frozen(lambda x: x * gain.exp().sin(), ROWS).plan
    assert [("exp" in kernel.ops) for kernel in (*plan.kernels, *plan.setup)] == [False, True]


def _reshaped_and_read(x, w):
    y = (x @ w).tanh()
    return [y.reshape(8, 8, 96), y.reshape(-1), y.T @ x]


def _channels_last_and_read(x, w):
    y = x.conv2d(w).tanh()
    return [y.permute(0, 2, 3, 1), y.conv2d(w)]


def test_an_output_that_only_views_a_stored_value_is_not_stored_again():
    images = frozen(_channels_last_and_read, (2, 16, 6, 6), (16, 16, 1, 1))
    assert len(images.plan.kernels) == 2, images.explain()
    # Two outputs never share memory, so one of them is a copy.
    rows = frozen(_reshaped_and_read, ROWS, (96, 96))
    assert len(rows.plan.kernels) == 3, rows.explain()
