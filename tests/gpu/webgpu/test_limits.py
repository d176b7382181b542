"""Within a device's limits a plan is right, and beyond them it is refused."""

import glob
import re

import numpy as np
import pytest

import zyxc
from tests import processes
from tests.availability import unavailable
from tests.gpu import sizes
from tests.patterns.harness import freeze, normal
from zyxc import BackendError, DTypeError, Tape, Tensor, nn, optim

WEAKEST = ["shader-int64", "shader-f64", "subgroup", "subgroups", "timestamp-query"]
SYSTEM_LAVAPIPE = "/usr/share/vulkan/icd.d/lvp_icd*.json"


def assert_like_the_reference(function, arrays):
    frozen = freeze(lambda _, *tensors: function(*tensors), arrays)
    reference = freeze(lambda _, *tensors: function(*tensors), arrays, device="reference")
    for found, wanted in zip(frozen.replay(arrays), reference.replay(arrays), strict=True):
        np.testing.assert_allclose(found.numpy(), wanted.numpy(), rtol=1e-4, atol=1e-4)
    return frozen


def trained(device):
    zyxc.manual_seed(0)
    model = nn.Sequential(nn.Linear(24, 32), nn.GELU(), nn.Dropout(0.25), nn.Linear(32, 4))
    x, y, optimizer = Tensor(*normal((16, 24))), Tensor(np.arange(16) % 4), optim.Adam(0.01)
    with Tape(model) as tape:
        loss = model(x).cross_entropy(y)
        optimizer.update(model, tape.gradient(loss, model))
        step = tape.freeze([loss], inputs=[x, y], device=device)
    losses = [step.replay([x, y])[0].item() for _ in range(5)]
    return [losses, *(each.numpy() for each in model.parameters())]


def test_adam_trains_on_what_webgpu_guarantees(restrict):
    restrict(without=WEAKEST)
    for found, wanted in zip(trained("wgpu"), trained("reference"), strict=True):
        np.testing.assert_allclose(found, wanted, atol=2e-5)


@pytest.mark.parametrize(
    "function",
    [
        lambda *parts: [sum(parts)],
        lambda *parts: [Tensor.cat(parts, 1).tanh()],
        lambda *parts: [Tensor.stack([x.T if at % 7 else x.T * 2 for at, x in enumerate(parts)])],
        lambda *parts: [sum((a * b).sum() for a, b in zip(parts[:6], parts[6:12], strict=True))],
        lambda *parts: [sum(parts[:7]) @ sum(parts[7:14]).T + sum(x[:, :1] for x in parts[14:20])],
    ],
    ids=["sum", "cat", "stack", "dots", "product"],
)
def test_kernels_are_split_to_fit_eight_bindings(restrict, function):
    restrict()
    frozen = assert_like_the_reference(function, normal(*[(3, 4096)] * 40))
    assert len(frozen.plan.kernels) <= 12


def test_f64_arithmetic_needs_no_f64(restrict):
    restrict(without=WEAKEST)
    table = np.random.default_rng(0).normal(size=(5, 300))
    frozen = freeze(lambda _, x: [x.mean(1), x[:2] @ x[2:4].T, Tensor.arange(0.1, 9, 0.7)], [table])
    mean, product, steps = (each.numpy() for each in frozen.replay([table]))
    np.testing.assert_allclose(mean, table.mean(1), atol=1e-15)
    np.testing.assert_allclose(product, table[:2] @ table[2:4].T, atol=1e-12)
    np.testing.assert_array_equal(steps, np.arange(0.1, 9, 0.7).astype(np.float32))


def test_an_updated_tensor_is_bound_once(restrict, monkeypatch):
    device, bound = restrict(), []

    def noted(*, layout, entries, original=device.create_bind_group):
        bound.append([id(entry["resource"]["buffer"]) for entry in entries])
        return original(layout=layout, entries=entries)

    monkeypatch.setattr(device, "create_bind_group", noted)
    start = [np.arange(size).astype(dtype) for size in (7, 64) for dtype in ("i1", "f2", "f4")]
    states = list(map(Tensor, start))
    with Tape() as tape:
        for state in states:
            state.assign(state + 3)
        step = tape.freeze([])
    step.replay([])
    step.replay([])
    assert [each.tolist() for each in states] == [(each + 6).tolist() for each in start]
    # The state, and the word that halts it.
    assert [len({*each}) for each in bound] == list(map(len, bound)) == [2] * len(states)


@pytest.mark.parametrize("kept", [30, 32])
def test_an_update_may_keep_the_start_of_a_tensor(kept):
    state, news = Tensor(np.arange(64, dtype=np.float32)), Tensor.ones(64 - kept).realize()
    with Tape() as tape:
        state.assign(Tensor.cat([state[:kept], news]) + 1)
        tape.freeze([]).replay([])
    assert state.tolist() == [*range(1, kept + 1), *[2] * (64 - kept)]


def test_groups_spill_into_a_second_dimension(restrict):
    restrict(groups_across=7)
    frozen = assert_like_the_reference(lambda x: [x.softmax(-1)], normal((1013, 70)))
    (code,) = frozen._plan.executable.codes
    assert max(code.groups) <= 7 < code.groups[0] * code.groups[1]


def test_what_a_device_lacks_is_refused_with_the_remedy(restrict):
    restrict(without=WEAKEST, binding_bytes=4096)
    with pytest.raises(DTypeError, match=r"exp needs F64.*\.float\(\)"):
        freeze(lambda _, x: [x.exp()], [np.ones(3)])
    with pytest.raises(BackendError, match=r"4,100 bytes.*at most 4,096; use a smaller batch"):
        freeze(lambda _, x: [x * 2], normal((1025,)))
    assert_like_the_reference(lambda x: [x.cumsum(0)], normal((1024,)))


def test_the_tuner_passes_over_schedules_whose_loops_are_too_long(restrict):
    restrict(loop_steps=40)
    arrays = normal((8192,))
    frozen = freeze(lambda _, x: [x.sum()], arrays, tune=2)
    assert frozen.plan.trials
    assert frozen.replay(arrays)[0].item() == pytest.approx(arrays[0].sum(), abs=1e-3)


def test_the_systems_lavapipe_is_quiet_and_never_silently_wrong(monkeypatch):
    """Debian 12's ends a thread's loops after 65,535 steps."""
    if not (drivers := glob.glob(SYSTEM_LAVAPIPE)):
        unavailable("needs Mesa's Vulkan drivers")
    script = """
        import json, numpy as np, zyxc
        from zyxc.backends.gpu.platforms import survey

        def result(function, length):
            x = zyxc.Tensor(np.ones(length, np.float32))
            try:
                with zyxc.Tape(x) as tape:
                    return tape.freeze([function(x)]).replay([x])[0].numpy().ravel()[-1].item()
            except zyxc.BackendError as error:
                return str(error)

        scan, total = lambda x: x.cumprod(0), lambda x: x.sum()
        is_real = survey("wgpu").adapters[0].is_real
        print(json.dumps([is_real, result(total, 10**6), result(scan, 65000), result(scan, 70000)]))
    """
    monkeypatch.delenv("XDG_RUNTIME_DIR", raising=False)
    process = processes.start(script, VK_ICD_FILENAMES=drivers[0], VK_DRIVER_FILES=drivers[0])
    *found, too_long = processes.result_of(process)
    assert found == [False, 10**6, 1]
    assert too_long == 1 or re.search("after 65,535; install a newer Mesa", too_long)
    assert process.communicate()[1] == ""


@pytest.mark.parametrize(
    "function",
    [
        lambda *parts: [sum(parts).sum(), sum(parts[:7]).softmax(1), sum(parts[:6]).cumsum(1)],
        lambda *parts: [Tensor.cat(parts, 1).tanh().amax(0)],
        lambda *parts: [sum(parts[:6]).flatten(0, 1).T @ sum(parts[6:]).flatten(0, 1)],
    ],
    ids=["sum", "cat", "product"],
)
def test_sizes_that_vary_count_among_the_eight_bindings(restrict, function):
    restrict()
    shapes = [("B", "T", "S")] * 12
    sizes.assert_like_eager(sizes.frozen(function, shapes), function, shapes)
