"""Branches, loops and recurrent layers, which stay branches and loops."""

import pytest
import torch
from torch import nn
from torch._higher_order_ops import scan, while_loop

from tests.pytorch.harness import assert_like_eager, compiled, no_fallback, outcome
from zyxc import ZyxcWarning
from zyxc.plan.hooks import intercepting


@pytest.fixture
def rnns_allowed():
    with torch._dynamo.config.patch(allow_rnn=True):
        yield


def assert_like(plain, function, *inputs):
    """`plain` has Python's control flow, since PyTorch compiles its own ops even when eager."""
    with no_fallback():
        found = outcome(function, inputs)
    torch.testing.assert_close(found, outcome(plain, inputs), rtol=1e-4, atol=1e-4)


def python_cond(predicate, then, otherwise, operands):
    return (then if predicate else otherwise)(*operands)


def python_while_loop(goes_on, body, state):
    while goes_on(*state):
        state = body(*state)
    return state


def python_scan(step, carry, xs, reverse):
    ys = []
    for x in xs.flip(0) if reverse else xs:
        carry, y = step(carry, x)
        ys.append(y)
    return carry, torch.stack(ys[::-1] if reverse else ys)


def branching(cond):
    def function(x, w):
        def then(x):
            inner = cond(x.max() > 9, lambda x: x.tanh(), lambda x: x.cos(), (x @ w,))
            return inner.reshape(x.shape[0] * 3).softmax(0), x.amax((0, 1))

        def otherwise(x):
            return (x * torch.tensor([1.0, 2.0, 3.0])).flatten() / x.shape[0], x.mean()

        return cond(x.sum() > 0, then, otherwise, (x,))

    return function


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
def test_one_plan_each_way_serves_every_branch(dynamic, native, plans):
    function = compiled(branching(torch.cond), dynamic=dynamic)
    x, w = torch.rand(4, 3), torch.randn(3, 3, requires_grad=True)
    for scale in (1, -1, 50):
        assert_like(branching(python_cond), function, (x * scale).requires_grad_(), w)
    assert len(plans) == 2


def test_a_branch_on_a_size_follows_that_size():
    def by_size(cond):
        return lambda x: cond(x.shape[0] > 3, lambda x: x.sin(), lambda x: x.cos(), (x,))

    function = compiled(by_size(torch.cond), dynamic=True)
    for size in (2, 5):
        assert_like(by_size(python_cond), function, torch.randn(size))


def doubling(loop):
    def function(x, w):
        start = torch.zeros((), dtype=torch.int64), x
        return loop(lambda _, x: x.norm() < 50, lambda n, x: (n + 1, x * 2 + x @ w), start)

    return function


def test_one_plan_serves_every_trip_count(plans):
    function, x, w = compiled(doubling(while_loop)), torch.randn(4, 3), torch.rand(3, 3)
    for scale in (1, 0.01, 100):
        assert_like(doubling(python_while_loop), function, x * scale, w)
    assert len(plans) == 1


@pytest.mark.slow
@pytest.mark.parametrize(("reverse", "dynamic"), [(False, False), (True, True)])
def test_a_scan_and_its_gradient(reverse, dynamic):
    def recurrence(scan):
        def function(first, xs, w):
            return scan(lambda h, x: ((h @ w + x).tanh(), h * x), first, xs, reverse=reverse)

        return function

    inputs = (torch.randn(shape, requires_grad=True) for shape in [(2, 3), (5, 2, 3), (3, 3)])
    assert_like(recurrence(python_scan), compiled(recurrence(scan), dynamic=dynamic), *inputs)


@pytest.mark.parametrize(
    ("then", "reason"),
    [
        (lambda x: x.lgamma(), "it holds aten.lgamma"),
        (lambda x: x + torch.rand(4), "it holds aten.rand"),
        (lambda x: x[:2] * 2, "a size or a number that it returns depends on data"),
    ],
)
def test_a_branch_that_cannot_be_compiled_runs_in_pytorch(then, reason):
    def function(x, cond=torch.cond):
        return cond(x.sum() > 0, then, lambda x: -x, (x.sin(),)) * 2

    x = torch.rand(4)
    with pytest.warns(ZyxcWarning, match=rf"cond \({reason}"):
        found = outcome(compiled(function), [x])
    torch.testing.assert_close(found, outcome(function, [x, python_cond]))


@pytest.mark.slow
def test_a_while_loop_with_a_gradient_runs_in_pytorch():
    inputs = torch.randn(4, 3, requires_grad=True), torch.rand(3, 3, requires_grad=True)
    with pytest.warns(ZyxcWarning, match="while_loop"):
        found = outcome(compiled(doubling(while_loop)), inputs)
    expected = outcome(doubling(python_while_loop), inputs)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("trains", [pytest.param(True, marks=pytest.mark.slow), False])
@pytest.mark.parametrize(
    ("layer", "options"),
    [
        (nn.LSTM, {"batch_first": True, "bidirectional": True}),
        (nn.LSTM, {"num_layers": 2, "proj_size": 2, "dropout": 0.5}),
        (nn.GRU, {"num_layers": 2, "bidirectional": True}),
        (nn.GRU, {"bias": False}),
        (nn.RNN, {}),
        (nn.RNN, {"nonlinearity": "relu", "bias": False}),
    ],
)
@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_recurrent_layers(layer, options, trains, rnns_allowed):
    with torch.set_grad_enabled(trains):
        assert_like_eager(layer(3, 4, **options), torch.randn(2, 5, 3, requires_grad=trains))


@pytest.mark.slow
def test_a_recurrent_layer_s_programs_do_not_grow_with_time(native, rnns_allowed):
    sizes, model = [], nn.LSTM(3, 4)

    def note(planner, program, options):
        sizes.append(len(program.instructions))
        return planner(program, options)

    with intercepting(note):
        for steps in (5, 200):
            first = tuple(torch.randn(1, 2, 4, requires_grad=True) for _ in "hc")
            assert_like_eager(model, torch.randn(steps, 2, 3), first, dynamic=True)
    assert len(sizes) == 4 and sizes[:2] == sizes[2:]


@pytest.mark.slow
def test_a_recurrent_layer_in_half_precision(rnns_allowed):
    model, x = nn.GRU(3, 4, dtype=torch.bfloat16), torch.randn(3, 2, 3, dtype=torch.bfloat16)
    with torch.no_grad():
        assert_like_eager(model, x, tolerance=0.02)
