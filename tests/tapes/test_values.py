"""Tensors are values, and lazy ones do a bounded amount of waiting."""

import copy
import gc
import pickle

import numpy as np
import pytest

import zyxc
from zyxc import DType, Tape, Tensor, nn, optim
from zyxc.graph.node import Node
from zyxc.tensor import eager


@pytest.fixture
def programs(monkeypatch):
    """Every program that eager mode runs."""
    seen, interpret = [], eager.interpret
    monkeypatch.setattr(eager, "interpret", lambda p, xs: seen.append(p) or interpret(p, xs))
    return seen


@pytest.mark.parametrize(
    ("data", "dtype"),
    [
        (1.5, DType.F32),
        ([1, 2], DType.I64),
        ([[1, 2.5]], DType.F32),
        ([True], DType.Bool),
        ([], DType.F32),
        (np.float64(2), DType.F64),
        (np.arange(6, dtype=">i2").reshape(2, 3).T[::-1], DType.I16),
        (np.broadcast_to(np.float16(1), (2, 2)), DType.F16),
    ],
)
def test_data_keeps_its_values_and_gets_the_documented_dtype(data, dtype):
    tensor = Tensor(data)
    assert (tensor.dtype, tensor.shape) == (dtype, np.shape(data))
    assert tensor.tolist() == np.asarray(data).tolist()


@pytest.mark.parametrize("dtype", list(DType))
def test_every_dtype_survives_a_replay_and_a_pickle(dtype, backend):
    x = Tensor([0, 1, 1], dtype.numpy)
    step = Tape(x).freeze([x.flip(0)])
    for given in (x, x.numpy()):
        (result,) = step.replay([given])
        assert result.dtype is dtype
        assert pickle.loads(pickle.dumps(result)).tolist() == [1, 1, 0]


@pytest.mark.parametrize(
    ("data", "error"),
    [([[1], [2, 3]], zyxc.ShapeError), ("text", zyxc.DTypeError), (2**64, zyxc.DTypeError)],
)
def test_bad_data_is_refused(data, error):
    with pytest.raises(error, match="Tensor"):
        Tensor(data)


def test_arrays_that_go_in_or_come_out_share_no_memory():
    array = np.ones(3, np.float32)
    tensors = [Tensor(array), zyxc.from_dlpack(array)]
    array[:] = 2
    for tensor in tensors:
        for out in (tensor.numpy(), np.asarray(tensor), np.from_dlpack(tensor)):
            if out.flags.writeable:
                out[:] = 3
        assert tensor.tolist() == [1, 1, 1]


def test_what_was_derived_before_an_assign_keeps_the_old_value():
    t = Tensor([1.0, 2.0])
    derived = [t + 0, t[:], t.reshape(2), t.detach(), t.to(t.dtype), Tensor(t), copy.copy(t)]
    array = t.numpy()
    assert t.assign(t * 10) is t
    assert t.tolist() == [10, 20]
    assert [each.tolist() for each in (*derived, array)] == [[1, 2]] * 8


def test_assign_keeps_shape_dtype_and_device():
    t = Tensor([1.0, 2.0], device="reference")
    with pytest.raises(zyxc.ShapeError, match=r"F32\[2\].*F32\[3\]"):
        t.assign(Tensor.ones(3))
    with pytest.raises(zyxc.DTypeError, match=r"F32\[2\].*I64\[2\]"):
        t.assign(Tensor([1, 2]))
    assert t.tolist() == [1, 2]
    assert (t.assign(7).tolist(), t.device) == ([7, 7], "reference")


def test_ops_wait_until_a_value_is_needed_and_then_run_together(programs):
    hidden = (Tensor([1.0, 2.0]) * 2).exp()
    total = hidden.sum()
    assert not programs
    assert total.item() == pytest.approx(hidden.numpy().sum())
    assert len(programs) == 1


def test_realize_all_leaves_nothing_to_compute(programs):
    x = Tensor([1.0])
    lazy = [x + 1, (x * 3).reshape(1, 1), Tensor(x)]
    Tensor.realize_all()
    count = len(programs)
    assert [each.item() for each in lazy] == [2, 3, 1]
    assert len(programs) == count


@pytest.mark.parametrize("is_open", [True, False])
def test_gradients_read_one_by_one_are_computed_once(programs, is_open):
    sources = [Tensor([float(value)]) for value in (2, 3, 5)]
    with Tape() as tape:
        product = sources[0] * sources[1] * sources[2]
        found = tape.gradient(product, sources)
        values = [each.item() for each in found] if is_open else None
    assert (values or [each.item() for each in found]) == [15, 10, 6]
    assert len(programs) == 1


@pytest.mark.parametrize("end", [Tape.realize, Tape.freeze])
def test_the_gradients_of_a_finished_tape_do_not_burden_other_work(programs, end):
    x = Tensor([1.0])
    with Tape() as tape:
        found = tape.gradient(x.sin(), [x])
        end(tape, [x * 2])
    assert (Tensor([1.0]) + 1).item() == 2
    assert "cos" not in str(programs[-1])
    assert found[0].item() == pytest.approx(np.cos(1))


def test_a_bad_index_fails_only_the_value_that_needs_it():
    x = Tensor([1.0, 2.0])
    with Tape() as tape:
        bad = x[Tensor([2]) + 1].sum()
        good = x.sum()
        tape.gradient(bad + good, [x])
        tape.gradient(good, [x])
    assert good.item() == 3
    with pytest.raises(IndexError, match="index 3"):
        bad.item()


def test_random_values_depend_on_the_order_of_creation_alone(backend):
    def draws():
        zyxc.manual_seed(5)
        return [Tensor.rand(40), Tensor.randint(0, 100, (7,)), Tensor.rand(3, 3)]

    forwards = [each.tolist() for each in draws()]
    assert [each.tolist() for each in draws()[::-1]][::-1] == forwards
    with Tape() as tape:
        step = tape.freeze(draws())
    assert [each.tolist() for each in step.replay([])] == forwards


def _add(x):
    return x + 1


def _assign(x):
    return x.assign(x + 1)


def _slide(x):
    return Tensor.cat([x[1:], Tensor([1.0])], 0)


def _view(x):
    return Tensor(x.flip(0).detach())


def _draw(x):
    return x + Tensor.rand(4)


def _tape(x):
    with Tape(x) as tape:
        return x.assign(x - 0.1 * tape.gradient(x.sin(), [x])[0])


def _gradient_after_the_block(x):
    with Tape(x) as tape:
        y = x.sin()
    return x.assign(x - 0.1 * tape.gradient(y, [x])[0])


def _realized_tape(x):
    with Tape(x) as tape:
        return tape.realize([x.assign(x + 1)])[0]


def _live_nodes():
    gc.collect()
    return sum(type(each) is Node for each in gc.get_objects())


@pytest.mark.parametrize(
    "step", [_add, _assign, _slide, _view, _draw, _tape, _gradient_after_the_block, _realized_tape]
)
def test_a_long_loop_runs_in_flat_memory(step, monkeypatch):
    monkeypatch.setattr(eager, "PENDING_LIMIT", 64)
    before, x = _live_nodes(), Tensor.zeros(4)
    for _ in range(1500):
        x = step(x)
    assert _live_nodes() - before < 200
    assert len(eager._lazy.single) + len(eager._lazy.groups) < 1300
    assert np.isfinite(x.numpy()).all()


def test_a_training_loop_that_never_reads_a_value_runs_in_flat_memory():
    model, optimizer, x = nn.Linear(2, 1), optim.Adam(learning_rate=0.1), Tensor([[1.0, 2.0]])
    before = _live_nodes()
    for _ in range(200):
        tape = Tape(model)  # The last one is dropped only now.
        loss = (model(x) - 3).square().sum()
        optimizer.update(model, tape.gradient(loss, model))
    assert _live_nodes() - before < 2 * eager.PENDING_LIMIT
    del tape
    assert model(x).item() == pytest.approx(3, abs=0.01)


def test_large_arrays_are_not_left_waiting():
    block, total = np.ones(1 << 20, np.float32), Tensor.zeros(())
    for _ in range(200):
        total = total + Tensor(block)[0]
        assert total._node.pending * (1 << 18) < 300e6
    assert total.item() == 200


def test_a_broadcast_is_never_computed_early():
    x = Tensor([0.0])
    for _ in range(eager.PENDING_LIMIT - 4):
        x = x + 1
    for _ in range(8):
        x = x.expand(1 << 40)
        x = x.flip(0)
    assert x[0].item() == eager.PENDING_LIMIT - 4
