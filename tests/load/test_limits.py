"""The limits of docs/limits.md, and what happens past them."""

from pathlib import Path

import numpy as np
import pytest

from tests import processes
from tests.io.tape_files import SAMPLES
from zyxc import DType, FormatError, ShapeError, Tape, TapeError, Tensor, load, nn
from zyxc.graph import limits
from zyxc.graph.saved import encoding
from zyxc.tune.measure import trials

TERABYTES = 10**12


def test_the_manual_states_them():
    page = (Path(__file__).parents[2] / "docs" / "limits.md").read_text()
    stated = limits.MAX_AXES, f"2^{limits.MAX_BYTES.bit_length() - 1}", f"{limits.MAX_NODES:,}"
    assert [figure for figure in stated if f"| {figure}" not in page] == []


@pytest.mark.parametrize(
    "make",
    [
        lambda: Tensor.zeros([1] * 65),
        lambda: Tensor.ones(2).reshape(2, *[1] * 64),
        lambda: Tensor.ones([1] * 64).unsqueeze(0),
        lambda: Tensor.stack([Tensor.ones([1] * 64)] * 2),
    ],
)
def test_too_many_axes(make):
    with pytest.raises(ShapeError, match=r"at most 64 axes, and this one would have 65"):
        make()


@pytest.mark.parametrize(
    "make",
    [
        lambda: Tensor.zeros(2**48 + 1),
        lambda: Tensor.zeros(0, 2**70),
        lambda: Tensor.zeros(2**48).to(DType.F64),
        lambda: Tensor.arange(1e30),
        lambda: Tensor.ones(1).expand(2**32, 2**32),
        lambda: Tensor.ones(3).pad((0, 2**60)),
        lambda: Tensor.cat([Tensor.ones(2**48)] * 2),
        lambda: Tensor.ones(2**30, 1) @ Tensor.ones(1, 2**30),
    ],
)
def test_too_many_bytes(make):
    with pytest.raises(ShapeError, match=r"at most 2\^50 bytes"):
        make()


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x @ x.mT).softmax(-1),
        lambda x: x.gather(-1, x.argsort(-1, descending=True)),
        lambda x: x.scatter_add(-1, x.argsort(-1), x).cumsum(-2),
    ],
)
def test_ops_work_on_the_most_axes(backend, function):
    small = Tensor([[3.0, 1.0, 2.0], [0.5, 0.25, 1.0]])
    x, expected = small.reshape(*[1] * 62, 2, 3), function(small).numpy()
    np.testing.assert_allclose(function(x).numpy().squeeze(), expected)
    with Tape(x) as tape:
        (found,) = tape.freeze([function(x)]).replay([x])
    np.testing.assert_allclose(found.numpy().squeeze(), expected, rtol=1e-5)


def test_the_end_of_the_longest_axis_is_in_reach():
    assert Tensor.arange(2**47)[-2:].tolist() == [2**47 - 2, 2**47 - 1]


def test_a_stride_may_be_longer_than_any_axis():
    x = Tensor([1.0, 2.0, 3.0])
    assert frozen(lambda x: x.unfold(0, 2, 2**70), x).replay([x])[0].tolist() == [[1, 2]]


@pytest.mark.parametrize("end", [Tape.freeze, Tape.realize])
def test_too_many_nodes(backend, end, monkeypatch):
    monkeypatch.setattr(limits, "MAX_NODES", 50)
    w = Tensor([1.0])
    with Tape() as tape, pytest.raises(TapeError, match=r"at most 50 nodes, and this one has 6\d"):
        for _ in range(60):
            w.assign(w.sin())
        end(tape, [])
    assert w.item() == 1


def test_too_many_nodes_in_a_file(monkeypatch):
    monkeypatch.setattr(encoding, "MAX_NODES", 5)
    with pytest.raises(FormatError, match="at most 5 nodes"):
        load(SAMPLES / "adam_2.zyxc")


def frozen(function, x, **options):
    with Tape(x) as tape:
        return tape.freeze([function(x)], **options)


@pytest.mark.parametrize(
    "attempt",
    [
        lambda: Tensor.zeros(TERABYTES).numpy(),
        lambda: Tensor.randn(TERABYTES).realize(),
        lambda: Tensor(np.broadcast_to(np.float32(1), [TERABYTES])),
        lambda: nn.Linear(10**6, 10**6).weight.numpy(),
        lambda: frozen(lambda x: x * 2, Tensor.zeros(TERABYTES)),
        lambda: frozen(lambda x: x * 2, Tensor.zeros(TERABYTES), tune=1),
        lambda: frozen(lambda x: (x[:, None] * x).cumsum(0).cumsum(1).sum(), Tensor.zeros(10**6)),
    ],
)
def test_more_than_the_machine_has(attempt):
    with pytest.raises(MemoryError, match=r"would take [\d,.]+ GiB, and this machine has"):
        attempt()
    assert (Tensor.ones(2048, 2048) * 2).sum().item() == 2**23


def test_a_value_that_nobody_asked_for_need_not_fit():
    table = Tensor.ones(10**6, 1) * Tensor.arange(10**6)
    assert table[3, -2:].tolist() == [999_998, 999_999]


def test_a_replay_that_is_refused_memory_changes_no_state():
    script = """
    import json, re, resource
    from zyxc import Tape, Tensor

    count = Tensor(0.0)
    with Tape() as tape:
        count.assign(count + 1)
        step = tape.freeze([count.expand(2**24) * 2])
    kept = step.replay([])
    mapped = 1024 * int(re.search(r"VmSize:\\s*(\\d+)", open("/proc/self/status").read())[1])
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (mapped + 2**24, before[1]))
    try:
        step.replay([])
    except MemoryError:
        refused_at = count.item()
    resource.setrlimit(resource.RLIMIT_AS, before)
    print(json.dumps([refused_at, step.replay([])[0][-1].item(), kept[0][-1].item()]))
    """
    if not Path("/proc/self/status").exists():
        pytest.skip("only Linux enforces a limit on address space")
    assert processes.run(script) == [1, 4, 2]


def test_what_is_too_large_to_time_is_modelled(empty_cache, monkeypatch):
    monkeypatch.setattr(trials, "usable_memory", lambda: 100_000)
    x = Tensor.ones(200, 100)
    step = frozen(lambda x: (x * 2).sum(1), x, tune=1)
    assert (step.plan.trials, step.plan.measured) == (0, False) and 0 < step.plan.seconds < 1
    assert "modelled" in step.explain() and step.replay([x])[0].tolist() == [200] * 200
