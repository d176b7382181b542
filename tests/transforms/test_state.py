"""Modules, assigns and random draws inside transforms."""

import numpy as np
import pytest

import zyxc
from tests.transforms.programs import XS, W, assert_close
from zyxc import Tape, TapeError, Tensor, nn, optim

BATCHES = np.random.default_rng(1).normal(size=(3, 4, 3)).astype(np.float32)


@pytest.fixture(params=["eager", "jit"])
def run(request):
    return zyxc.jit(device="reference") if request.param == "jit" else lambda function: function


def looped(f, carry, xs):
    ys = []
    for x in xs:
        carry, y = f(carry, x)
        ys.append(y)
    return carry, Tensor.stack(ys)


def network():
    zyxc.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout(0.3), nn.Tanh())


def test_gradients_statistics_and_draws_are_those_of_a_python_loop(run):
    def outcome(scan):
        model = network()

        @run
        def step(xs):
            with Tape(model) as tape:
                h, ys = scan(lambda h, x: (model(h + x), model(h * x)), xs[0], xs)
                return ys, tape.gradient((h * ys).sum(), model)

        return (
            step(Tensor(BATCHES)),
            step(Tensor(-BATCHES)),
            dict(model.state_dict()),
            Tensor.rand(2),
        )

    assert_close(outcome(zyxc.scan), outcome(looped))


@pytest.mark.parametrize("rule", [optim.Adam, lambda **x: optim.SGD(momentum=0.9, **x)])
@pytest.mark.parametrize("first", [None, 0])
def test_an_optimizer_that_takes_its_first_step_in_a_scan(rule, first, run):
    def outcome(scan):
        model, optimizer = network(), rule(learning_rate=0.1)

        def train(total, x):
            loss, gradients = zyxc.value_and_grad(lambda m: (m(x) - x).square().mean())(model[0])
            optimizer.update(model[0], gradients)
            return None if first is None else total + loss, loss

        epoch = run(lambda xs: scan(train, first, xs))
        return epoch(Tensor(BATCHES)), epoch(Tensor(BATCHES)), dict(model.state_dict())

    assert_close(outcome(zyxc.scan), outcome(looped))


def test_an_optimizer_step_in_a_branch(run):
    w, optimizer = Tensor([1.0]), optim.Adam(learning_rate=0.5)
    step = run(lambda p: zyxc.cond(p, lambda: optimizer.update([w], [w * 0 + 1]), lambda: None))
    for p in (False, True, False, True):
        step(Tensor(p))
    assert w.item() == pytest.approx(0, abs=1e-4)


def test_an_optimizer_skips_a_parameter_that_grad_did_not_reach(run):
    model, optimizer = network(), optim.AdamW(learning_rate=0.1, weight_decay=0.5)
    run(lambda x: optimizer.update(model, zyxc.grad(lambda m: m[0](x).sum())(model)))(Tensor(XS))
    assert model[1].weight.tolist() == [1, 1, 1]


def test_a_gradient_uses_the_draws_of_each_step(run):
    def total(xs):
        def step(_, x):
            return None, zyxc.cond(x[0] > 0, lambda: x.dropout(0.5), lambda: x)

        return (ys := zyxc.scan(step, None, xs)[1]).sum(), ys

    gradient, ys = run(zyxc.grad(total, has_aux=True))(Tensor.ones(4, 64))
    assert gradient.tolist() == ys.tolist()
    assert len(np.unique(ys.numpy(), axis=0)) == 4


def test_members_of_a_batch_draw_differently(run):
    def member(x):
        return zyxc.scan(lambda *_: (None, x + Tensor.rand(2)), None, length=2)[1]

    draw = run(zyxc.vmap(zyxc.vmap(member)))
    values = [draw(Tensor.zeros(2, 3)).numpy() for _ in range(2)]
    assert len(np.unique(values)) == np.size(values)


def test_a_condition_that_draws_is_asked_once_for_each_iteration(run):
    zyxc.manual_seed(3)
    count = run(lambda n: zyxc.while_loop(lambda _: Tensor.rand(1) < 0.9, lambda n: n + 1, n))
    found, after = count(Tensor(0)).item(), Tensor.rand(1).item()
    zyxc.manual_seed(3)
    expected = next(n for n in range(999) if Tensor.rand(1).item() >= 0.9)
    assert (found, after) == (expected, Tensor.rand(1).item())


def test_per_sample_gradients_of_a_module(run):
    model = nn.Sequential(nn.Embedding(5, 3), nn.LayerNorm(3), nn.Linear(3, 5))
    gradient = zyxc.grad(lambda model, ids: model(ids).cross_entropy(ids))
    ids = Tensor([[0, 1], [4, 4], [2, 0]])
    expected = map(Tensor.stack, zip(*(gradient(model, row) for row in ids), strict=True))
    assert_close(run(zyxc.vmap(gradient, (None, 0)))(model, ids), list(expected))


def test_a_gradient_reaches_through_an_assign_in_a_body():
    def function(x):
        total = x * 1

        def step(_, row):
            total.assign(total * row)
            return None, None

        zyxc.scan(step, None, Tensor(XS))
        return total.sum()

    assert_close(zyxc.grad(function)(Tensor(W[0])), XS.prod(0))


def test_assigning_a_carry_or_an_operand_leaves_the_callers_tensor_alone():
    def doubled(x, *_):
        x.assign(x * 2)
        return x, None

    x = Tensor(1.0)
    assert (zyxc.scan(doubled, x, length=3)[0].item(), x.item()) == (8, 1)


def test_a_custom_gradient_passes_to_what_it_closes_over():
    w = Tensor(W)

    @zyxc.custom_gradient
    def reversing(x):
        return (x @ w, x.sum()), lambda g: (-g[0] * g[1],)

    def total(xs):
        y, sums = zyxc.vmap(reversing)(xs)
        return y.sum() + 2 * sums.sum()

    with Tape(w, xs := Tensor(XS)) as tape:
        found = tape.gradient(total(xs), [xs, w])
    assert_close(found, [np.full((4, 3), -2), XS.T @ np.ones((4, 3))])


def test_an_eager_loop_that_fails_assigns_nothing():
    total = Tensor(0.0)

    def body(at):
        total.assign(total + Tensor(XS)[at, 0])
        return at + 1

    with pytest.raises(IndexError, match="index 4"):
        zyxc.while_loop(lambda at: at < 9, body, 0).item()
    assert total.item() == 0


def test_running_statistics_cannot_differ_along_a_batch():
    model = network()
    with pytest.raises(TapeError, match=r"eval\(\)"):
        zyxc.vmap(model)(Tensor(BATCHES))
    assert model[1].running_mean.tolist() == [0, 0, 0]


@pytest.mark.parametrize("transform", ["scan", "cond"])
def test_rebinding_a_modules_tensor_raises(transform):
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.total = Tensor(0.0)

        def forward(self, x):
            self.total = self.total + x
            return x

    counter, xs = Counter(), Tensor([1.0, 2.0])
    calls = {
        "scan": lambda: zyxc.scan(lambda _, x: (None, counter(x)), None, xs),
        "cond": lambda: zyxc.cond(False, counter, lambda x: x, xs[0]),
    }
    with pytest.raises(TapeError, match=r"total\.assign"):
        calls[transform]()


def test_python_cannot_read_what_a_body_changes():
    total = Tensor(0.0)

    def step(_, x):
        total.assign(total + (x if total.item() > 0 else 1))
        return None, None

    with pytest.raises(TapeError, match="runs only once"):
        zyxc.scan(step, None, Tensor([5.0, 6.0]))
    assert total.item() == 0
