"""Where values live, and what a replay on a GPU promises."""

import multiprocessing

import numpy as np
import pytest

import zyxc
from tests import processes
from tests.gpu.training import training_step
from tests.patterns.harness import normal
from zyxc import BackendError, Tape, Tensor, nn
from zyxc.backends.devices import canonical_device
from zyxc.backends.gpu import platforms
from zyxc.backends.gpu.driver import MAX_PENDING, Adapter, OutOfMemory


@pytest.fixture
def traffic(gpu, monkeypatch):
    """The bytes of each upload and download, and the count of allocations, as they happen."""
    with platforms.open_device(gpu).driver() as driver:
        calls = {"upload": [], "download": [], "allocate": []}
        for name, seen in calls.items():

            def noted(*arguments, seen=seen, original=getattr(driver, name)):  # noqa: B008
                seen.append(getattr(arguments[-1], "nbytes", arguments[-1]))
                return original(*arguments)

            monkeypatch.setattr(driver, name, noted)
    return calls


def test_state_and_tensors_stay_on_the_device_in_pooled_memory(gpu, traffic):
    step, model, batch = training_step(gpu)
    for _ in range(4):
        (loss,) = step.replay(batch)
    for seen in traffic.values():
        seen.clear()
    for _ in range(6):
        (loss,) = step.replay(batch)
    # All that comes back is the word that says whether the labels were in range.
    assert traffic == {"upload": [], "download": [4] * 6, "allocate": []}
    assert loss.device == gpu

    on_host, twin, batch = training_step("c")
    expected = [on_host.replay(batch)[0].item() for _ in range(10)][-1]
    assert loss.item() == pytest.approx(expected, rel=1e-5)
    for own, theirs in zip(model.parameters(), twin.parameters(), strict=True):
        np.testing.assert_allclose(own.numpy(), theirs.numpy(), atol=1e-5)


def test_a_replay_that_raises_changes_no_state(gpu):
    step, model, (x, y) = training_step(gpu)
    step.replay([x, y])
    before = [each.numpy() for each in model.parameters()]
    for label in (4, -7):
        with pytest.raises(IndexError, match=f"{label} is out of range"):
            step.replay([x, np.full(16, label)])
    assert all(map(np.array_equal, before, (each.numpy() for each in model.parameters())))
    step.replay([x, y])
    assert not np.array_equal(before[0], model.parameters()[0].numpy())


def test_the_first_of_several_failed_checks_is_raised(gpu):
    short, long, picks = Tensor.ones(3), Tensor.ones(9), [Tensor([0]), Tensor([0])]
    with Tape() as tape:
        frozen = tape.freeze([short[picks[0]] + long[picks[1]]], inputs=picks)
    for first, second, culprit in ((0, 20, 20), (10, 20, 10), (0, 30, 30)):
        with pytest.raises(IndexError, match=f"index {culprit} "):
            frozen.replay([np.array([first]), np.array([second])])
    assert frozen.replay(picks)[0].tolist() == [2]


def test_tapes_on_two_devices_take_turns_with_one_state(gpu):
    w, steps = Tensor.ones(5), []
    for device, change in ((gpu, lambda: w * 2), ("c", lambda: w + 1)):
        with Tape() as tape:
            w.assign(change())
            steps.append(tape.freeze([], device=device))
    seen = []
    for at in (0, 0, 1, 0, 1, 1):
        steps[at].replay([])
        seen.append(w[:1])
    assert [each.item() for each in seen] == [2, 4, 5, 10, 11, 12]


def test_to_moves_values_and_passes_gradients(gpu, monkeypatch):
    monkeypatch.setenv("ZYXC_BACKEND", "c")
    x = Tensor([1.0, 2.0, 3.0])
    assert (x.device, x.to(gpu).device, x.to(gpu).cpu().device) == ("c", gpu, "c")
    assert (x.to(gpu) * 2).tolist() == [2, 4, 6]
    with Tape(x) as tape:
        y = (x.to(gpu) ** 2).sum()
        frozen = tape.freeze([y, *tape.gradient(y.to("c") * 3, [x])])
    assert frozen.plan.device == gpu
    assert [each.tolist() for each in frozen.replay([x])] == [14, [6, 12, 18]]

    layer = nn.Linear(3, 2)
    expected = layer(x).tolist()
    assert [layer.to(device).weight.device for device in (gpu, "c")] == [gpu, "c"]
    assert layer(x).tolist() == expected


def test_host_routines_run_between_kernels(gpu):
    (matrix,) = normal((5, 5))
    x = Tensor(matrix)
    with Tape(x) as tape:
        frozen = tape.freeze([zyxc.linalg.inv(x * 2) + 1])
    np.testing.assert_allclose(frozen.replay([x])[0], np.linalg.inv(matrix * 2) + 1, atol=1e-4)


def test_slices_at_any_offset(gpu):
    (data,) = normal((3, 256))
    x = Tensor(data)
    with Tape(x) as tape:
        frozen = tape.freeze([x[1:].exp(), x.reshape(-1)[3:].exp()])
    for found, wanted in zip(frozen.replay([x]), (data[1:], data.ravel()[3:]), strict=True):
        np.testing.assert_allclose(found, np.exp(wanted), rtol=1e-5)


def test_out_of_memory_raises_after_the_pool_has_given_back_its_own(gpu, monkeypatch):
    device, attempts = platforms.open_device(gpu), []
    Tensor(np.ones(5000), device=gpu)

    def refuse(nbytes):
        attempts.append(device._idle_bytes)
        raise OutOfMemory("full")

    with monkeypatch.context() as patch, device.driver() as driver:
        patch.setattr(driver, "allocate", refuse)
        with pytest.raises(BackendError, match=r"out of memory for 3\.\d MiB.*smaller batch"):
            Tensor(np.ones(777_777, np.float32), device=gpu)
    assert attempts[0] > 0 == attempts[1]
    assert Tensor([1.0], device=gpu).tolist() == [1]


def test_more_memory_than_the_device_has(gpu):
    with pytest.raises(BackendError, match="device='c'"):
        platforms.open_device(gpu).block(1 << 42)


@pytest.mark.parametrize("gpu", ["opencl"], indirect=True)
def test_replays_that_nothing_reads_do_not_pile_up(gpu):
    count = Tensor.zeros(1)
    with Tape() as tape:
        count.assign(count + 1)
        step = tape.freeze([])
    for _ in range(3 * MAX_PENDING):
        step.replay([])
    with platforms.open_device(gpu).driver() as driver:
        assert len(driver.pending) == MAX_PENDING
    assert count.item() == 3 * MAX_PENDING


def read_in_child(tensor, connection):
    try:
        connection.send(tensor.tolist())
    except BackendError as error:
        connection.send(str(error))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_is_told_instead_of_hanging(gpu):
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    child = context.Process(target=read_in_child, args=(Tensor([1.0], device=gpu), theirs))
    child.start()
    assert ours.poll(60) and "'spawn'" in ours.recv()
    child.join()


def test_a_device_that_is_not_there_is_named(gpu):
    assert canonical_device(f" {gpu.upper()}:0") == gpu
    with pytest.raises(BackendError, match=f"'{gpu}:99', which is not available: use one of {gpu}"):
        Tensor([1.0], device=f"{gpu}:99")


@pytest.mark.parametrize(
    ("adapters", "default"),
    [
        ({"opencl": [Adapter("PoCL", False)], "wgpu": [Adapter("lavapipe", False)]}, "c"),
        ({"opencl": [Adapter("PoCL", False)], "wgpu": [Adapter("Apple", True)]}, "wgpu"),
        ({"opencl": [Adapter("Intel", True)], "wgpu": [Adapter("AMD", True, True)]}, "wgpu"),
        ({"cuda": [Adapter("H100", True, True)], "opencl": [Adapter("H100", True, True)]}, "cuda"),
    ],
)
def test_the_default_is_the_best_real_gpu(adapters, default, monkeypatch):
    monkeypatch.delenv("ZYXC_BACKEND")
    monkeypatch.setattr(platforms, "_DEVICE_FILES", [__file__])
    monkeypatch.setattr(platforms, "survey", lambda x: platforms.Survey(adapters.get(x, []), "", 0))
    monkeypatch.setattr(platforms, "real_gpus", platforms.real_gpus.__wrapped__)
    assert canonical_device(None) == default


def test_a_missing_extra_is_named():
    script = """
        import json, sys, zyxc
        sys.modules["pyopencl"] = None
        try:
            zyxc.Tensor([1.0], device="opencl")
        except zyxc.BackendError as error:
            print(json.dumps(str(error)))
    """
    assert 'pip install ".[opencl]"' in processes.run(script)
