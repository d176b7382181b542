import copy

import numpy as np
import pytest
import torch

import zyxc
from zyxc import DType, Tensor, nn, optim

RULES = [
    ("SGD", {}),
    ("SGD", {"momentum": 0.9, "weight_decay": 0.1, "nesterov": True}),
    ("SGD", {"momentum": 0.8, "dampening": 0.3, "maximize": True}),
    ("Adam", {}),
    ("Adam", {"betas": (0.0, 0.5), "eps": 0.1, "weight_decay": 0.1, "amsgrad": True}),
    ("AdamW", {}),
    ("AdamW", {"weight_decay": 0.5, "maximize": True}),
    ("RMSprop", {}),
    ("RMSprop", {"alpha": 0.9, "weight_decay": 0.1, "momentum": 0.5, "centered": True}),
]


def starts(dtype=np.float32):
    random = np.random.default_rng(0)
    return [random.standard_normal(shape).astype(dtype) for shape in [(3, 5), (), (7,)]]


def gradients_for(arrays, steps):
    random = np.random.default_rng(1)
    return [
        [np.asarray(random.standard_normal(a.shape), a.dtype) for a in arrays] for _ in range(steps)
    ]


def frozen(optimizer, parameters):
    gradients = [Tensor.ones_like(parameter) for parameter in parameters]
    with zyxc.Tape() as tape:
        optimizer.update(parameters, gradients)
        return tape.freeze([], inputs=gradients)


def step_pytorch(optimizer, parameters, gradients):
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = None if gradient is None else torch.tensor(gradient)
    optimizer.step()


def assert_follow(ours, theirs, tolerance=3e-6):
    for got, wanted in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(got.numpy(), wanted.numpy(), tolerance, tolerance)


@pytest.mark.parametrize(("name", "options"), RULES)
def test_twenty_replays_follow_pytorch(name, options):
    ours, theirs = list(map(Tensor, starts())), list(map(torch.tensor, starts()))
    step = frozen(getattr(optim, name)(learning_rate=0.05, **options), ours)
    their_optimizer = getattr(torch.optim, name)(theirs, 0.05, **options)
    for gradients in gradients_for(starts(), 20):
        step.replay(gradients)
        step_pytorch(their_optimizer, theirs, gradients)
        assert_follow(ours, theirs)


@pytest.mark.parametrize(("name", "options"), RULES)
def test_each_parameter_counts_its_own_steps_in_full_precision(name, options):
    arrays = starts(np.float64)
    ours, theirs = list(map(Tensor, arrays)), list(map(torch.tensor, arrays))
    optimizer = getattr(optim, name)(**options)
    their_optimizer = getattr(torch.optim, name)(theirs, **options)
    for done, gradients in enumerate(gradients_for(arrays, 7)):
        gradients[(2 - done) % 3] = None
        optimizer.update(ours, gradients)
        step_pytorch(their_optimizer, theirs, gradients)
    assert_follow(ours, theirs, 1e-13)


def test_groups_have_their_own_rate_and_decay():
    ours, theirs = list(map(Tensor, starts())), list(map(torch.tensor, starts()))

    def groups(tensors):
        return [{"params": tensors[:1], "lr": 0.3}, {"params": tensors[1:2], "weight_decay": 0}]

    optimizer = optim.AdamW(0.1, weight_decay=0.5, param_groups=groups(ours))
    their_groups = [*groups(theirs), {"params": theirs[2:]}]
    their_optimizer = torch.optim.AdamW(their_groups, 0.1, weight_decay=0.5)
    step = frozen(optimizer, ours)
    for done, gradients in enumerate(gradients_for(starts(), 6)):
        if done == 2:
            optimizer.learning_rate = 0.02
            their_groups[1]["lr"] = their_groups[2]["lr"] = 0.02
        if done == 4:
            optimizer.param_groups[0]["lr"] = their_groups[0]["lr"] = 0.01
        step.replay(gradients)
        step_pytorch(their_optimizer, theirs, gradients)
    assert_follow(ours, theirs)


def test_the_rate_is_not_baked_in():
    weight, optimizer = Tensor(1.0), optim.SGD(learning_rate=0.1)
    step, seen = frozen(optimizer, [weight]), []
    assert optimizer.learning_rate == 0.1
    for rate in (0.5, 0.25, 0.125):
        optimizer.learning_rate = rate
        step.replay([Tensor(1.0)])
        seen.append(weight.item())
    assert seen == [0.5, 0.25, 0.125]


def test_a_rate_computed_on_the_tape_is_computed_by_each_replay():
    weight, rate, optimizer = Tensor(1.0), Tensor(1.0), optim.SGD()
    with zyxc.Tape() as tape:
        optimizer.learning_rate = rate.assign(rate / 2)
        optimizer.update([weight], [Tensor(1.0)])
        step = tape.freeze([])
    for _ in range(3):
        step.replay()
    assert (weight.item(), optimizer.learning_rate) == (0.125, 0.125)


@pytest.mark.parametrize("mode", ["eager", "frozen", "jit", "realize"])
def test_the_step_count_advances(mode):
    weight, optimizer, seen = Tensor(1.0), optim.Adam(learning_rate=0.1), []

    def update(gradient):
        optimizer.update([weight], [gradient])

    def realized(gradient):
        with zyxc.Tape() as tape:
            update(gradient)
            tape.realize()

    step = frozen(optimizer, [weight]) if mode == "frozen" else None
    run = {"eager": update, "jit": zyxc.jit(update), "realize": realized}.get(mode)
    for _ in range(3):
        run(Tensor(1.0)) if run else step.replay([Tensor(1.0)])
        seen.append(weight.item())
    assert seen == pytest.approx([0.9, 0.8, 0.7], abs=2e-7)


def test_bias_correction_keeps_its_digits():
    weight = Tensor(0.0)
    optim.Adam(1.0, betas=(0.99999, 0.999999), eps=0).update([weight], [Tensor(3.0)])
    assert weight.item() == pytest.approx(-1, abs=5e-7)


def test_moments_skip_subnormals_but_keep_nan():
    weight, optimizer = Tensor.zeros(3), optim.Adam()
    optimizer.update([weight], [Tensor([-2e-38, 1e-19, np.nan])])
    state = optimizer.state_dict()
    np.testing.assert_allclose(state["state.0.exp_avg"].numpy(), [0, 1e-20, np.nan], 1e-6)
    np.testing.assert_array_equal(state["state.0.exp_avg_sq"].numpy(), [0, 0, np.nan])


def test_half_parameters_get_single_moments():
    weight, optimizer = Tensor([1.0, 1.0], DType.F16), optim.Adam(0.25)
    optimizer.update([weight], [Tensor([1e-4, 0.0], DType.F16)])
    assert (weight.tolist(), weight.dtype) == ([0.75, 1.0], DType.F16)
    assert optimizer.state_dict()["state.0.exp_avg_sq"].dtype is DType.F32


def test_a_parameter_listed_twice_takes_one_step():
    weight = Tensor(1.0)
    optim.SGD(0.25).update([weight, weight], [Tensor(1.0), Tensor(1.0)])
    assert weight.item() == 0.75


def test_a_copy_goes_on_by_itself():
    weight, optimizer = Tensor(1.0), optim.SGD(1.0, momentum=0.5)
    optimizer.update([weight], [Tensor(1.0)])
    twin, twin_optimizer = copy.deepcopy((weight, optimizer))
    twin_optimizer.update([twin], [Tensor(0.0)])
    assert (weight.item(), twin.item()) == (0, -0.5)


def test_only_the_rate_can_be_set():
    optimizer = optim.SGD(momentum=0.9)
    optimizer.lr = 0.5
    assert (optimizer.learning_rate, optimizer.momentum) == (0.5, 0.9)
    with pytest.raises(AttributeError, match="momentum cannot be set"):
        optimizer.momentum = 0.5
    with pytest.raises(AttributeError, match="weight_decay cannot be set"):
        optimizer.param_groups[0]["weight_decay"] = 0.5
    with pytest.raises(ValueError, match="learning_rate must be finite and at least 0, got nan"):
        optimizer.learning_rate = float("nan")


SHARED = nn.Linear(1, 1)


@pytest.mark.parametrize(
    ("mistake", "error", "words"),
    [
        (lambda: optim.Adam(SHARED.parameters()), zyxc.DTypeError, "and no parameters"),
        (lambda: optim.Adam().step(), AttributeError, "call update"),
        (lambda: optim.SGD(-1), ValueError, "learning_rate must be"),
        (lambda: optim.SGD(nesterov=True), ValueError, "needs a positive momentum"),
        (lambda: optim.Adam(betas=(0.9, 1.0)), ValueError, "betas must be"),
        (lambda: optim.RMSprop(eps=-1), ValueError, "RMSprop: eps must be"),
        (lambda: optim.SGD(param_groups=[{"params": [], "betas": 0}]), ValueError, "'betas'"),
        (lambda: optim.SGD(param_groups=[{"params": SHARED}] * 2), ValueError, "already in a"),
    ],
)
def test_mistakes_are_named(mistake, error, words):
    with pytest.raises(error, match=words):
        mistake()


@pytest.mark.parametrize(
    ("gradients", "error", "words"),
    [
        ([[1.0]], zyxc.ShapeError, "each of the 2 parameters, got 1"),
        ([[1.0], [1.0]], zyxc.ShapeError, r"parameter 1 is F32\[2\] and its gradient is F32\[1\]"),
        ([[1.0], [1, 1]], zyxc.DTypeError, r"I64\[2\]"),
    ],
)
def test_a_refused_update_changes_nothing(gradients, error, words):
    parameters, optimizer = [Tensor([1.0]), Tensor([1.0, 2.0])], optim.Adam()
    with pytest.raises(error, match=words):
        optimizer.update(parameters, list(map(Tensor, gradients)))
    assert parameters[0].tolist() == [1]
    assert optimizer.state_dict().keys() == optim.Adam().state_dict().keys()


GRADIENTS = gradients_for(starts(), 1)[0]


@pytest.mark.parametrize(("limit", "order"), [(1.0, 2.0), (99.0, 2.0), (1.0, 1.0), (1.0, np.inf)])
def test_clipping_by_norm_follows_pytorch(limit, order):
    theirs = list(map(torch.tensor, starts()))
    for parameter, gradient in zip(theirs, GRADIENTS, strict=True):
        parameter.grad = torch.tensor(gradient)
    norm, ours = torch.nn.utils.clip_grad_norm_(theirs, limit, order), list(map(Tensor, GRADIENTS))
    assert optim.grad_norm(ours, order).item() == pytest.approx(norm.item())
    assert_follow(optim.clip_grad_norm(ours, limit, order), [p.grad for p in theirs])


def test_clipping_by_value_and_edge_cases():
    assert optim.clip_grad_value([Tensor([-3.0, 0.5, 2.0])], 1.0)[0].tolist() == [-1, 0.5, 1]
    (half,) = optim.clip_grad_norm([Tensor([3000.0, 4000.0], DType.F16)], 5.0)
    assert (half.tolist(), half.dtype) == ([3, 4], DType.F16)
    assert optim.clip_grad_norm([], 1.0) == []
    with pytest.raises(ValueError, match="max_norm must be at least 0"):
        optim.clip_grad_norm([half], -1.0)
