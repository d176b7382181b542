"""What a tape records, and the gradients that it gives."""

import gc
import threading

import pytest

import zyxc
from tests.tapes.training import values
from zyxc import Tape, Tensor, nn
from zyxc.tensor.tracing.recording import thread


def test_a_thing_is_a_tensor_a_list_a_module_or_anything_with_parameters():
    class Holder:
        def get_params(self):
            return [held]

    a, b, c, d, held = (Tensor([float(n)]) for n in range(5))
    model = nn.Linear(1, 1)
    with zyxc.GradientTape(a, [b], model, Holder()) as tape:
        tape.add(c)
        tape.extend([d, a])
        step = tape.freeze([a, b, model.weight[0], model.bias, held, c, d])
    given = [Tensor([1.0]), Tensor([2.0]), Tensor([[3.0]]), *(Tensor([n + 4.0]) for n in range(4))]
    assert values(step.replay(given)) == [[1], [2], [3], [4], [5], [6], [7]]


def test_a_bad_thing_is_refused_and_opens_no_tape():
    with pytest.raises(zyxc.DTypeError, match=r"Tape takes tensors.*float"):
        Tape([1.0])
    assert not thread.open


def test_any_float_tensor_is_a_source_and_an_unrelated_one_gets_zeros():
    x, unrelated = Tensor([2.0]), Tensor([1.0, 1.0])
    with Tape() as tape:
        data, ones = Tensor([3.0]), Tensor.ones(1)
        hidden = x * data
        y = hidden * hidden * ones
        found = tape.gradient(y, [x, data, ones, hidden, y, unrelated, x])
    assert values(found) == [[36], [24], [36], [12], [1], [0, 0], [36]]


def test_equal_tensors_are_separate_sources():
    a = Tensor([2.0])
    b = Tensor([0.0]).assign(a)
    with Tape() as tape:
        first, second, same = a * 2, a * 2, a.reshape(1)
        y = first + 10 * second + 100 * b + 1000 * same
        found = tape.gradient(y, [a, b, first, second, same])
    assert values(found) == [[1022], [100], [1], [10], [1000]]


def test_a_tensor_made_lazily_before_the_tape_enters_as_a_value():
    x = Tensor([3.0])
    square = (x * x).detach()
    with Tape(x) as tape:
        y = square * x
        found = tape.gradient(y, [x, square])
        step = tape.freeze([y, *found])
    assert values(step.replay([Tensor([2.0])])) == [[18], [9], [2]]


def test_detach_stops_a_gradient():
    x = Tensor([3.0])
    with Tape() as tape:
        assert values(tape.gradient(x * x.detach(), [x])) == [[3]]


@pytest.mark.parametrize("read", [False, True])
@pytest.mark.parametrize("inside", [False, True])
def test_gradients_of_any_order(inside, read):
    def orders(y):
        found = []
        for _ in range(5):
            (y,) = tape.gradient(y, [x])
            found.append(y.item() if read else y)
        return list(map(float, found))

    x = Tensor(2.0)
    with Tape() as tape:
        y = x * x * x * x
        found = orders(y) if inside else None
    assert (found or orders(y)) == [32, 48, 48, 24, 0]


def test_gradients_after_the_block_survive_reads_and_assigns():
    x = Tensor([3.0])
    with Tape() as tape:
        hidden = x * x
        y = hidden * x
    assert (y.item(), hidden.item()) == (27, 9)
    x.assign(100)
    assert values(tape.gradient(y, [x, hidden])) == [[27], [3]]


def test_gradients_after_realize_and_freeze():
    for end in (Tape.realize, Tape.freeze):
        x = Tensor([3.0])
        tape = Tape(x)
        y = x * x
        end(tape, [y])
        assert values(tape.gradient(y, [x])) == [[6]]


def test_what_is_computed_after_the_block_never_joins_the_tape():
    x = Tensor([3.0])
    with Tape() as tape:
        y = x * x
    late = y + x
    for _ in range(2):
        with pytest.raises(zyxc.TapeError, match="after the tape ended"):
            tape.gradient(late, [x])
        assert values(tape.gradient(y, [x, late])) == [[6], [0]]
    with pytest.raises(zyxc.TapeError, match="after the tape ended"):
        tape.freeze([late])


def test_an_assigned_source_is_the_value_that_the_target_used():
    w = Tensor([3.0])
    with Tape() as tape:
        early = w * w
        w.assign(w + 2)
        late = w * w
        w.assign(w * 0)
        assert values(tape.gradient(early, [w]) + tape.gradient(late, [w])) == [[6], [10]]


def test_integers_have_no_gradient():
    x, count = Tensor([1.0]), Tensor([1])
    with Tape() as tape:
        with pytest.raises(zyxc.DTypeError, match=r"source, got I64\[1\]"):
            tape.gradient(x * count, [count])
        with pytest.raises(zyxc.DTypeError, match="target"):
            tape.gradient(count, [x])


def test_nested_tapes():
    x = Tensor(3.0)
    with Tape() as outer:
        square = x * x
        with Tape() as inner:
            y = square * x * x
        (partial,) = inner.gradient(y, [x])
        (whole,) = outer.gradient(y, [x])
        (second,) = outer.gradient(partial, [x])
    assert values([partial, whole, second]) == [54, 108, 54]


def test_overlapping_tapes():
    x = Tensor(3.0)
    first = Tape()
    a = x * x
    second = Tape()
    b = a * x
    assert first.realize([b])[0].item() == 27
    c = b * x
    assert values(first.gradient(b, [x])) == [27]
    assert values(second.gradient(c, [x, a])) == [54, 9]
    del second
    assert not thread.open


def test_a_gradient_through_an_update():
    w, rate = Tensor(3.0), Tensor(0.25)
    with Tape() as outer:
        start = w * 1
        with Tape() as inner:
            start.assign(start - rate * inner.gradient(start * start, [start])[0])
        assert values(outer.gradient(start * start, [w, rate])) == [1.5, -18]


@pytest.mark.parametrize("in_cycle", [False, True])
def test_a_dropped_tape_ends_and_keeps_its_assigns(in_cycle):
    w = Tensor([1.0])
    holder = [Tape(w)]
    holder += [holder] * in_cycle
    w.assign(w + 1)
    del holder
    if in_cycle:
        gc.collect()
    assert not thread.open
    assert w.item() == 2


def test_an_exception_ends_the_tape():
    with pytest.raises(KeyError), Tape():
        raise KeyError
    assert not thread.open


def test_a_tape_records_only_its_own_thread():
    x, w, made = Tensor([2.0]), Tensor([0.0]), []
    with Tape(x) as tape:
        other = threading.Thread(target=lambda: made.append((x * w.assign(5)).realize()))
        other.start()
        other.join()
        step = tape.freeze([made[0] * x])
    assert w.item() == 5
    assert values(step.replay([Tensor([3.0])])) == [[30]]
