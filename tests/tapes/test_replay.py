"""Freezing, replaying and realizing."""

import re
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import zyxc
from tests.tapes.training import assert_same_state, batches, network, train_step, values
from zyxc import Tape, Tensor, nn, optim
from zyxc.plan import planner

pytestmark = pytest.mark.usefixtures("backend")


def counting(w):
    """A frozen step that adds one to `w`."""
    with Tape(w) as tape:
        w.assign(w + 1)
        return tape.freeze([])


def frozen_training(model, optimizer):
    x, y = map(Tensor, batches()[0])
    with Tape(model) as tape:
        loss = model(x).cross_entropy(y)
        optimizer.update(model, tape.gradient(loss, model))
        return tape.freeze([loss], inputs=[x, y])


def test_replays_advance_all_state_as_a_plain_loop_does():
    model, optimizer = network()
    expected = [train_step(model, optimizer, *map(Tensor, batch)).item() for batch in batches()]
    next_draw = Tensor.rand(3).tolist()
    twin, its_optimizer = network()
    before = values(twin.state_dict().values())
    step = frozen_training(twin, its_optimizer)
    assert values(twin.state_dict().values()) == before
    assert [step.replay(batch)[0].item() for batch in batches()] == pytest.approx(expected, 1e-4)
    assert_same_state((model, optimizer), (twin, its_optimizer))
    assert Tensor.rand(3).tolist() == next_draw


def test_a_checkpoint_takes_effect_on_the_next_replay():
    model, optimizer = network()
    step = frozen_training(model, optimizer)
    step.replay(batches()[0])
    saved, runs = (model.state_dict(), optimizer.state_dict()), []
    for _ in range(2):
        zyxc.manual_seed(1)
        runs.append([step.replay(batch)[0].item() for batch in batches()])
        model.load_state_dict(saved[0])
        optimizer.load_state_dict(saved[1])
    assert runs[0] == runs[1]


@pytest.mark.parametrize(
    ("damage", "error", "message"),
    [
        (lambda x, y: [x], zyxc.ShapeError, r"2 inputs \(F32\[6, 4\], I64\[6\]\), got 1"),
        (lambda x, y: [x, y[:5]], zyxc.ShapeError, r"input 1 .*I64\[6\], got I64\[5\]"),
        (lambda x, y: [Tensor(x).T, y], zyxc.ShapeError, r"input 0 .*F32\[6, 4\], got F32\[4, 6\]"),
        (lambda x, y: [x.astype("f8"), y], zyxc.DTypeError, r"input 0 .*F32\[6, 4\], got F64"),
        (lambda x, y: x, zyxc.DTypeError, "a list of inputs"),
        (lambda x, y: [x, y * 0 + 3], IndexError, "3"),
    ],
)
def test_a_replay_that_raises_changes_no_state(damage, error, message):
    runs = []
    for fails in (False, True):
        model, optimizer = network()
        step = frozen_training(model, optimizer)
        for batch in batches()[:2]:
            if fails:
                with pytest.raises(error, match=message):
                    step.replay(damage(*batch))
            step.replay(batch)
        state = (*model.state_dict().values(), *optimizer.state_dict().values())
        runs.append(values([*state, Tensor.rand(2)]))
    assert runs[0] == runs[1]


def test_inputs_are_by_default_those_given_less_those_assigned():
    a, w, b = Tensor([1.0]), Tensor([10.0]), Tensor([2.0])
    with Tape(a, w, b) as tape:
        w.assign(w + a - b)
        step = tape.freeze([w])
    assert [step.replay([Tensor([5.0]), Tensor([3.0])])[0].item() for _ in range(2)] == [12, 14]


def test_inputs_may_be_lazy_unused_made_on_the_tape_or_laid_out_in_any_way():
    lazy, unused = Tensor.ones(2, 2) * 2, Tensor([0])
    with Tape() as tape:
        inner = Tensor.zeros(2, 2) + lazy
        step = tape.freeze([inner - lazy, lazy], inputs=[lazy, inner, unused])
    array = np.arange(4, dtype=">f4").reshape(2, 2).T
    array.flags.writeable = False
    found = step.replay([Tensor.ones(2, 2) * 3, array, [7]])
    assert values(found) == [[[-3, -1], [-2, 0]], [[3, 3], [3, 3]]]


def test_an_output_shares_no_memory_with_an_array_that_was_an_input():
    x, array = Tensor([0.0]), np.ones(1, np.float32)
    (same,) = Tape(x).freeze([x]).replay([array])
    array[0] = 2
    assert same.item() == 1


def test_snapshots_and_views_survive_replays():
    w = Tensor(np.zeros((2, 2), np.float32))
    step, kept = counting(w), []
    snapshots = [
        Tensor.numpy,
        Tensor.detach,
        Tensor,
        np.from_dlpack,
        lambda t: t.T,
        lambda t: t[:],
        lambda t: t + 0,
        lambda t: t.reshape(2, 2).realize(),
        lambda t: Tensor.zeros(2, 2).assign(t),
        lambda t: Tape(t).freeze([t]).replay([t])[0],
    ]
    for snapshot in snapshots:
        step.replay([])
        kept.append(snapshot(w))
    step.replay([])
    assert [np.asarray(each)[0, 1] for each in kept] == list(range(1, len(snapshots) + 1))


def test_state_that_nothing_else_holds_is_updated_in_place():
    w = Tensor([0.0])
    step = counting(w)
    step.replay([])
    address = w._node.value.ctypes.data
    assert (w.item(), (w * 2).item()) == (1, 2)
    step.replay([])
    assert (w._node.value.ctypes.data, w.item()) == (address, 2)


def test_two_tensors_with_one_value_part_when_one_is_updated():
    a = Tensor([1.0])
    b = Tensor([0.0])
    with Tape() as tape:
        a.assign(a + 1)
        b.assign(b * 10)
        step = tape.freeze([])
    step.replay([])
    b.assign(a)
    step.replay([])
    assert values([a, b]) == [[3], [20]]


def test_state_can_be_its_own_steps_input():
    w, x = Tensor([1.0, 2.0]), Tensor([0.0, 0.0])
    with Tape(x) as tape:
        w.assign(w + x.flip(0))
        step = tape.freeze([x * 1])
    assert [values(step.replay([w])) for _ in range(2)] == [[[1, 2]], [[3, 3]]]
    assert w.tolist() == [6, 6]


def test_frozen_tapes_share_state():
    w = Tensor([1.0])
    add = counting(w)
    with Tape() as tape:
        w.assign(w * 2)
        double = tape.freeze([])
    look = Tape().freeze([w.exp().log().round()])
    seen = []
    for step in (add, add, double, add, double, double):
        step.replay([])
        seen += look.replay([])
    assert values(seen) == [[2], [3], [6], [7], [14], [28]]


def test_work_on_held_tensors_is_redone_after_an_assign():
    random = np.random.default_rng(0)
    x, w, gain = (Tensor(random.random(s, np.float32)) for s in ((9, 33), (40, 33), (40, 1)))
    with Tape(x) as tape:
        step = tape.freeze([x @ (w * gain.exp()).T])
    changes = [lambda: None, lambda: w.assign(w + 1), lambda: gain.assign(0.5), counting(w).replay]
    for change in changes * 2:
        change()
        expected = x.numpy() @ (w.numpy() * np.exp(gain.numpy())).T
        np.testing.assert_allclose(step.replay([x])[0].numpy(), expected, rtol=1e-5)


def test_only_a_draw_made_on_the_tape_is_drawn_afresh():
    before = Tensor.rand(8)
    with Tape() as tape:
        step = tape.freeze([before + 0, Tensor.rand(8)])
    first, second = (values(step.replay([])) for _ in range(2))
    assert first[0] == second[0] == before.tolist()
    assert first[1] != second[1]


@pytest.mark.parametrize("read", [Tensor.item, Tensor.numpy, Tensor.tolist, bool, np.atleast_2d])
@pytest.mark.parametrize("source", ["input", "state", "draw"])
def test_freeze_names_the_line_that_read_a_varying_value(read, source):
    x, w = Tensor([1.0]), Tensor([2.0])
    with Tape(x) as tape:
        looked_at = {"input": x * 3, "state": w * 3, "draw": Tensor.rand(1)}[source]
        line = sys._getframe().f_lineno + 1
        read(looked_at)
        w.assign(w + x)
        with pytest.raises(zyxc.TapeError, match=re.escape(f"{__file__}:{line} read")):
            tape.freeze([w])
    assert w.item() == 2


@pytest.mark.parametrize(
    "keep",
    [
        lambda value: nn.Parameter(value),
        lambda value: nn.Parameter(value + Tensor.rand(1, 1)),
        lambda value: nn.Module().register_buffer("last", value),
        lambda value: nn.Embedding.from_pretrained(value),
    ],
)
@pytest.mark.parametrize("source", ["input", "state"])
def test_freeze_names_the_line_that_made_state_from_a_varying_value(keep, source):
    x, w = Tensor([[1.0]]), Tensor([[2.0]])
    with Tape(x) as tape:
        keep({"input": x, "state": w * 3}[source])
        w.assign(w + x)
        place = f"{__file__}:{keep.__code__.co_firstlineno}"
        with pytest.raises(zyxc.TapeError, match=re.escape(f"{place} made a parameter")):
            tape.freeze([w])
    assert w.item() == 2


def test_loading_an_optimizer_reads_and_quantizing_is_refused():
    optimizer, rate = optim.SGD(0.1), Tensor(0.5)
    with Tape(rate) as tape:
        optimizer.load_state_dict(optimizer.state_dict() | {"param_groups.0.learning_rate": rate})
        with pytest.raises(zyxc.TapeError, match="quantize cannot be recorded"):
            zyxc.quantize(nn.Linear(1, 1), [rate.reshape(1, 1)])
        with pytest.raises(zyxc.TapeError, match="read a value"):
            tape.freeze([])


def test_reading_a_constant_or_showing_a_value_does_not_stop_a_freeze():
    x, scale = Tensor([1.0]), Tensor([2.0])
    with Tape(x) as tape:
        y = x * (scale + 1).item()
        assert "3." in repr(y)
        assert tape.freeze([y]).replay([Tensor([2.0])])[0].item() == 6


def test_a_tape_can_be_frozen_again_after_a_mistake_or_a_replay():
    w, x = Tensor([1.0]), Tensor([2.0])
    with Tape(x) as tape:
        w.assign(w * x)
        w.assign(w + 1)
        for mistake in ({"tune": -1}, {"disable": ["no-such"]}, {"device": "tpu"}):
            with pytest.raises(zyxc.ZyxcError, match="|".join(mistake)):
                tape.freeze([w], **mistake)
    assert w.item() == 1
    assert [tape.freeze([w]).replay([x])[0].item() for _ in range(2)] == [3, 7]
    assert w.item() == 7


def test_a_tape_whose_assigns_have_happened_cannot_be_frozen():
    w = Tensor([1.0])
    with Tape() as tape:
        w.assign(w + 1)
    with pytest.raises(zyxc.TapeError, match="inside the `with` block"):
        tape.freeze([])
    assert w.item() == 2


def test_an_inner_freeze_leaves_no_trace_on_the_outer_tape():
    w = Tensor([1.0])
    zyxc.manual_seed(0)
    expected = Tensor.rand(2).tolist()
    zyxc.manual_seed(0)
    with Tape() as outer:
        with Tape() as inner:
            for _ in range(3):
                w.assign(w + Tensor.rand(1))
            inner.freeze([])
        step = outer.freeze([w, Tensor.rand(2)])
    assert values(step.replay([])) == [[1], expected]
    assert w.item() == 1


def test_a_replay_on_an_open_tape_is_recorded():
    x, calls = Tensor([2.0]), Tensor([0])
    with Tape(x) as tape:
        calls.assign(calls + 1)
        square = tape.freeze([x * x])
    with Tape(x) as tape:
        (y,) = square.replay(square.replay([x]))
        step = tape.freeze(tape.gradient(y, [x]))
    assert values([*step.replay([Tensor([3.0])]), calls]) == [[108], [2]]


def test_state_made_on_the_tape_is_reported_unless_it_is_added():
    with Tape() as tape:
        lost, kept = Tensor([0.0]), Tensor.zeros(1)
        tape.add(kept)
        lost.assign(lost + 1)
        kept.assign(kept + 1)
        with pytest.warns(zyxc.ZyxcWarning, match="tape.add") as caught:
            step = tape.freeze([])
    step.replay([])
    step.replay([])
    assert (len(caught), lost.item(), kept.item()) == (1, 1, 2)


def test_the_device_of_a_freeze_is_that_of_its_outputs():
    x = Tensor([1.0])
    step = Tape(x).freeze([x + 1], device="reference")
    assert step.plan.device == step.replay([x])[0].device == "reference"


def test_a_loop_of_realized_tapes_plans_once_and_trains_as_a_plain_loop(monkeypatch):
    model, optimizer = network()
    expected = [train_step(model, optimizer, *map(Tensor, batch)).item() for batch in batches()]
    planned, plan_for = [], planner.plan_for
    monkeypatch.setattr(planner, "_runner_cache", planner._RunnerCache())
    monkeypatch.setattr(planner, "plan_for", lambda *a: planned.append(a) or plan_for(*a))
    twin, its_optimizer = network()
    losses = []
    for x, y in batches():
        with Tape(twin) as tape:
            loss = twin(Tensor(x)).cross_entropy(Tensor(y))
            its_optimizer.update(twin, tape.gradient(loss, twin))
            losses += tape.realize([loss])
    assert len(planned) == 1
    assert values(losses) == pytest.approx(expected, 1e-4)
    assert_same_state((model, optimizer), (twin, its_optimizer))


def test_a_changing_python_number_does_not_keep_a_loop_compiling(monkeypatch):
    planned, plan_for = [], planner.plan_for
    monkeypatch.setattr(planner, "plan_for", lambda *a: planned.append(a) or plan_for(*a))
    w = Tensor([0.0])
    for step in range(10):
        with Tape() as tape:
            w.assign(w + (step + 0.5))
            tape.realize()
    assert w.item() == 50
    assert len(planned) <= 2


def test_a_realize_that_raises_changes_no_state():
    w = Tensor([1.0, 2.0])
    with Tape() as tape, pytest.raises(IndexError):
        optim.SGD(0.1).update([w], tape.gradient(w[Tensor([1]) + 1].sum(), [w]))
        tape.realize()
    assert w.tolist() == [1, 2]


def test_threads_share_frozen_tapes_and_never_see_half_an_update():
    w, x = Tensor.zeros(50_000), Tensor([0.0])
    step, double = counting(w), Tape(x).freeze([x * 2])
    spread = Tape().freeze([w.max() - w.min()])

    def work(number):
        step.replay([])
        assert np.ptp(w.numpy()) == 0 == spread.replay([])[0].item()
        assert double.replay([Tensor([float(number)])])[0].item() == 2 * number
        with Tape() as tape:
            assert tape.gradient(x * number, [x])[0].item() == number

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(200)))
    assert set(w.tolist()) == {200}
