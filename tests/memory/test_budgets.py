"""`memory=` bounds a plan's peak, and `checkpoint` recomputes, with the same gradients."""

import numpy as np
import pytest
import torch

import zyxc
from zyxc import SettingError, Tape, Tensor, nn, optim
from zyxc.backends.c.runtime import runner

ROWS, WIDTH, DEPTH = 512, 32, 12


def network(dropout=0.0):
    zyxc.manual_seed(0)

    def block():
        return nn.Sequential(
            nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Dropout(dropout), nn.Linear(2 * WIDTH, WIDTH)
        )

    return nn.ModuleList(block() for _ in range(DEPTH))


def loss_of(blocks, x):
    for block in blocks:
        x = x + block(x)
    return x.square().mean()


def replayed(step, x):
    zyxc.manual_seed(1)
    return np.concatenate([each.numpy().ravel() for each in step.replay([x])])


def frozen(model, x, wrap=lambda block: block, **options):
    with Tape() as tape:
        gradients = tape.gradient(loss_of(map(wrap, model), x), model)
        return tape.freeze(gradients, [x], **options)


@pytest.mark.parametrize("share", [0.6, 0.35])
def test_a_budget_is_met_with_the_same_gradients_and_draws(compiled, share):
    model, x = network(0.2), Tensor.randn(ROWS, WIDTH)
    free = frozen(model, x)
    tight = frozen(model, x, memory=(budget := int(share * free.plan.peak_bytes)))
    assert tight.plan.peak_bytes <= budget
    np.testing.assert_allclose(replayed(tight, x), replayed(free, x), rtol=1e-4, atol=1e-6)
    assert "again: " in tight.explain() and "Recomputed: " in tight.explain()
    assert "Recomputed" not in free.explain()


def test_what_is_recomputed_reads_weights_before_their_update():
    def trained(**options):
        model, optimizer = network(), optim.SGD(0.1)
        x = Tensor.randn(ROWS, WIDTH)
        with Tape() as tape:
            loss = loss_of(model, x)
            optimizer.update(model, tape.gradient(loss, model))
            step = tape.freeze([loss], [x], **options)
        return step, [step.replay([x])[0].item() for _ in range(4)]

    free, expected = trained()
    tight, found = trained(memory=free.plan.peak_bytes // 3)
    assert any(kernel.is_recomputed for kernel in tight.plan.kernels)
    assert found == pytest.approx(expected, rel=1e-5)


def test_an_impossible_budget_names_one_that_is_possible():
    model, x = network()[:3], Tensor.randn(ROWS, WIDTH)
    with pytest.raises(MemoryError, match=r"memory=100\. The least was (\d+) bytes") as caught:
        frozen(model, x, memory=100)
    assert frozen(model, x, memory=caught.value.least).plan.peak_bytes == caught.value.least


@pytest.mark.parametrize("memory", [-1, "1 GB", True, float("nan")])
def test_a_budget_is_a_number_of_bytes(memory):
    with pytest.raises(SettingError, match="give a number of bytes"):
        zyxc.jit(memory=memory)


def test_a_plan_that_does_not_fit_the_device_is_made_again(monkeypatch):
    model, x = network(), Tensor.randn(ROWS, WIDTH)
    free = frozen(model, x)

    def require_memory(nbytes, purpose):
        if nbytes > 0.7 * free.plan.peak_bytes:
            raise MemoryError(f"{purpose} is too large")

    monkeypatch.setattr(runner, "require_memory", require_memory)
    fitted = frozen(model, x)
    assert fitted.plan.peak_bytes < 0.7 * free.plan.peak_bytes
    assert "did not fit" in fitted.explain()
    np.testing.assert_allclose(replayed(fitted, x), replayed(free, x), rtol=1e-4, atol=1e-6)


def test_a_saved_tape_keeps_its_budget(tmp_path):
    model, x = network(), Tensor.randn(ROWS, WIDTH)
    budget = frozen(model, x).plan.peak_bytes // 2
    frozen(model, x, memory=budget).save(tmp_path / "step.zyxc")
    assert zyxc.load(tmp_path / "step.zyxc").plan.peak_bytes <= budget


def test_torch_compile_takes_a_budget():
    compiled = torch.compile(lambda x: (x @ x).relu() @ x, backend="zyxc", options={"memory": 64})
    with pytest.raises(Exception, match="no plan was found within memory=64"):
        compiled(torch.ones(40, 40))


def test_checkpoint_keeps_less_and_draws_the_same(compiled):
    model, x = network(0.2), Tensor.randn(ROWS, WIDTH)
    plain, lean = frozen(model, x), frozen(model, x, zyxc.checkpoint)
    assert lean.plan.peak_bytes < 0.5 * plain.plan.peak_bytes
    assert "Recomputed: " in lean.explain()
    np.testing.assert_allclose(replayed(lean, x), replayed(plain, x), rtol=1e-4, atol=1e-6)


def _scanned(f):
    return lambda x: zyxc.scan(lambda carry, row: (f(carry * row), None), x[0], x)[0].sum()


@pytest.mark.parametrize(
    "use",
    [
        lambda f: zyxc.grad(lambda x: f(f(x)).sum()),
        lambda f: zyxc.grad(lambda x: zyxc.checkpoint(lambda y: f(y) * y)(x).sum()),
        lambda f: zyxc.hessian(lambda x: f(x).sum()),
        lambda f: zyxc.vmap(zyxc.grad(lambda x: f(x).sum())),
        lambda f: zyxc.grad(lambda x: zyxc.vmap(f)(x).sum()),
        lambda f: lambda x: zyxc.jvp(f, (x,), (x,))[1],
        lambda f: zyxc.grad(_scanned(f)),
        lambda f: zyxc.grad(lambda x: f(x)[0].sum() + x.sum()),
    ],
)
def test_checkpoint_composes(use):
    def f(x):
        return (x.sin() * x).tanh()

    x = Tensor.randn(3, 4)
    np.testing.assert_allclose(
        zyxc.jit(use(zyxc.checkpoint(f)))(x), use(f)(x), rtol=1e-5, atol=1e-6
    )


def test_checkpoint_updates_running_statistics_once():
    norms, x = [nn.BatchNorm1d(4), nn.BatchNorm1d(4)], Tensor.randn(8, 4) + 3
    for norm, wrap in zip(norms, (zyxc.checkpoint, lambda f: f), strict=True):
        with Tape() as tape:
            tape.realize(tape.gradient(wrap(norm)(x).tanh().sum(), norm))
    np.testing.assert_allclose(*(norm.running_mean.numpy() for norm in norms), rtol=1e-6)
