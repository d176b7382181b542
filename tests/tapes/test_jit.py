"""Each call under jit does to tensors what one plain call would."""

import collections
import dataclasses
import functools
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import zyxc
from tests.tapes.training import assert_same_state, batches, counted, network, train_step
from zyxc import Tape, Tensor, nn, optim
from zyxc.tensor.jit import decorator
from zyxc.tensor.tracing.recording import thread

pytestmark = [pytest.mark.usefixtures("backend"), pytest.mark.filterwarnings("error")]


def like_plain(scenario):
    """Runs `scenario(decorate)` with and without jit, and compares the tensors that it yields."""

    def test():
        runs = []
        for decorate in (lambda function: function, zyxc.jit):
            zyxc.manual_seed(0)
            runs.append([tensor.numpy() for tensor in scenario(decorate)])
        assert runs[0]
        for expected, found in zip(*runs, strict=True):
            np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-6)

    return test


def test_it_freezes_once_per_shapes_dtypes_and_other_values():
    scale = counted(lambda x, by=2: x * by)
    x = Tensor([1.0])
    for _ in range(3):
        x = scale(x)
    assert (x.item(), scale(np.ones(1, np.float32)).item(), scale.traces) == (8, 2, 1)
    for _ in range(2):
        assert scale(Tensor([1.0, 2.0])).tolist() == [2, 4]
        assert scale(Tensor([3])).tolist() == [6]
        assert scale(x, by=3).item() == 24
    assert scale.traces == 4


def test_numbers_that_compare_equal_but_act_differently_are_told_apart():
    scale = counted(lambda x, by: x * by)
    factors = [1, 1.0, 0.0, -0.0, np.float32(0), np.float32(-0.0)]
    for by in factors * 2:
        assert repr(scale(Tensor([1]), by)) == repr(Tensor([1]) * by)
    assert scale.traces == len(factors)


def test_nested_arguments_and_results():
    @dataclasses.dataclass(frozen=True)
    class Pair:
        tensor: Tensor
        name: str

    Point = collections.namedtuple("Point", "x y")
    swap = counted(lambda pair, rest: {pair.name: Point(rest["a"][0], [Pair(-pair.tensor, ""), 4])})
    for n in (1, 2):
        found = swap(Pair(Tensor(n), "key"), {"a": [Tensor(10 * n)]})["key"]
        assert (found.x.item(), found.y[0].tensor.item(), found.y[1]) == (10 * n, -n, 4)
    assert swap.traces == 1


def test_what_it_cannot_replay_is_refused_and_changes_nothing():
    w = Tensor([1.0])
    refused = [
        (lambda x, _: x, {1}, zyxc.DTypeError, "hashable"),
        (lambda x, _: iter([w.assign(x)]), 0, zyxc.DTypeError, "cannot return"),
        (lambda x, _: w.assign(x) if x > 0 else x, 0, zyxc.TapeError, r"w\.assign\(x\) if x > 0"),
        (lambda x, _: w.assign(x)[x.long()], 0, IndexError, "index 5"),
        (lambda x, _: w.assign(x).missing, 0, AttributeError, "missing"),
    ]
    for function, argument, error, message in refused:
        with pytest.raises(error, match=message):
            zyxc.jit(function)(Tensor([5.0]), argument)
        assert (w.item(), thread.open) == (1, [])
    with pytest.raises(zyxc.SettingError, match="tune"):
        zyxc.jit(tune=-1)


def test_training_with_its_own_tape_and_a_fresh_optimizer():
    plain = network()
    expected = [train_step(*plain, *map(Tensor, batch)).item() for batch in batches()]
    twin = network()
    step = counted(functools.partial(train_step, *twin))
    assert [step(*batch).item() for batch in batches()] == pytest.approx(expected, 1e-4)
    assert_same_state(plain, twin)
    assert step.traces == 1


@like_plain
def test_train_and_eval(decorate):
    model, _ = network()
    forward = decorate(lambda x: model(x))
    for mode, (x, _) in zip((True, False, True, False), batches(), strict=True):
        model.train(mode)
        yield forward(Tensor(x))
    yield from model.state_dict().values()


@like_plain
def test_random_draws(decorate):
    noise = decorate(lambda x: x + Tensor.rand(3) * Tensor.rand(3))
    for call in range(4):
        if call == 2:
            zyxc.manual_seed(9)
        yield from (noise(Tensor.zeros(3)), Tensor.rand(2))


@like_plain
def test_assigned_and_repeated_arguments(decorate):
    @decorate
    def add_into(target, other):
        target.assign(target + 1)
        return target * other

    a, b = Tensor([1.0]), Tensor([10.0])
    for pair in ((a, b), (b, a), (a, a), (a, b), (b, b)):
        yield from (add_into(*pair), a, b)


@like_plain
def test_an_argument_that_the_function_also_reaches_by_name(decorate):
    w, other = Tensor([1.0]), Tensor([5.0])

    @decorate
    def step(x):
        w.assign(w * 2)
        return x + w

    for x in (w, other, w, w, other):
        yield from (step(x), w)


@like_plain
def test_optimizer_state_follows_parameters_that_are_arguments(decorate):
    optimizer = optim.Adam(learning_rate=0.1)

    @decorate
    def step(w, x):
        with Tape() as tape:
            optimizer.update([w], tape.gradient((w * w * x).sum(), [w]))

    a, b = Tensor([1.0]), Tensor([-3.0])
    for w, size in ((a, 1), (a, 1), (b, 1), (a, 9), (b, 9), (a, 1)):
        step(w, Tensor.ones(size))
        yield from (a, b)
    yield from optimizer.state_dict().values()


@like_plain
def test_an_optimizer_that_each_call_makes_starts_afresh(decorate):
    @decorate
    def descend(x):
        w, optimizer = x * 1, optim.SGD(learning_rate=0.1, momentum=0.9)
        for _ in range(2):
            with Tape() as tape:
                optimizer.update([w], tape.gradient(w * w, [w]))
        return w

    for _ in range(3):
        yield descend(Tensor([1.0]))


@like_plain
def test_state_that_the_first_call_makes(decorate):
    makers = [lambda x: Tensor([0.0]), Tensor.zeros_like, lambda x: x * 2, Tensor]
    for make in makers:
        state = []

        @decorate
        def accumulate(x, state=state, make=make):
            if not state:
                state.append(make(x))
            return state[0].assign(state[0] + x)

        for value in (1.0, 2.0, 3.0):
            yield from (accumulate(Tensor([value])), state[0])


@like_plain
def test_weights_that_the_first_call_draws(decorate):
    made = {}

    @decorate
    def project(x):
        if not made:
            made.update(mask=Tensor.rand(2), layer=nn.Linear(2, 2))
        return made["layer"](x * made["mask"])

    for _ in range(3):
        yield from (project(Tensor.ones(1, 2)), Tensor.rand(1))


def test_keeping_a_new_tensor_on_every_call_is_right_and_reported():
    state = [Tensor([0.0])]

    @zyxc.jit
    def accumulate(x):
        state[0] = state[0] + x

    with pytest.warns(zyxc.ZyxcWarning, match=r"changes state.*assign\(\)") as caught:
        for _ in range(5):
            accumulate(Tensor([1.0]))
    assert (state[0].item(), [warning.filename for warning in caught]) == (5, [__file__])


@like_plain
def test_a_setting_that_python_reads(decorate):
    limit = Tensor(1.0)
    clip = decorate(lambda x: x * 2 if limit > 2 else x)
    for value in (1.0, 3.0, 1.0):
        limit.assign(value)
        yield clip(Tensor([1.0]))


@like_plain
def test_nesting_methods_and_gradients(decorate):
    class Counter:
        def __init__(self):
            self.calls = Tensor(0)

        @decorate
        def square(self, x):
            self.calls.assign(self.calls + 1)
            return x.square()

    first, second = Counter(), Counter()
    fourth = decorate(lambda x: second.square(first.square(x)))
    for value in (2.0, 3.0):
        x = Tensor(value)
        yield from (fourth(x), first.square(x), second.square(x))
        with Tape() as tape:
            yield from tape.gradient(fourth(x), [x])
    yield from (first.calls, second.calls)


def test_arrays_are_arguments_on_an_open_tape_too():
    with Tape():
        assert zyxc.jit(lambda x: x.relu())(np.array([-1.0, 1.0])).tolist() == [0, 1]


def test_threads_may_call_while_another_traces():
    total = Tensor(0.0)
    add = zyxc.jit(lambda x: total.assign(total + x.sum()))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: add(Tensor.ones(1 + n % 4)), range(100)))
    assert total.item() == 250


def test_changes_to_an_argument_reach_the_caller():
    @dataclasses.dataclass
    class Memory:
        last: Tensor

    @counted
    def advance(state, *, memory):
        state["hidden"] = state["hidden"] + state.pop("x")
        state["trail"].append(memory.last)
        memory.last = memory.last * 2

    for n in (1.0, 5.0):
        trail, memory = [], Memory(Tensor(n))
        state = {"hidden": Tensor(n), "x": Tensor(1.0), "trail": trail}
        advance(state, memory=memory)
        assert (list(state), state["trail"] is trail) == (["hidden", "trail"], True)
        assert (state["hidden"].item(), trail[0].item(), memory.last.item()) == (n + 1, n, 2 * n)
    assert advance.traces == 1


@like_plain
def test_a_parameter_that_the_first_call_takes_from_its_input(decorate):
    layer = nn.Module()

    @decorate
    def centred(x):
        if not layer.parameters():
            layer.mean = nn.Parameter(x.mean())
        return x - layer.mean

    for value in (1.0, 2.0, 3.0):
        yield centred(Tensor([value, 4.0]))


@like_plain
def test_a_layer_that_the_first_call_makes_is_drawn_once(decorate):
    layer = functools.cache(lambda: nn.Linear(2, 2))
    project = decorate(lambda x: layer()(x))
    for _ in range(3):
        yield from (project(Tensor.ones(1, 2)), Tensor.rand(1))


@like_plain
def test_a_parameter_that_copies_a_setting(decorate):
    setting = Tensor(1.0)
    scale = decorate(lambda x: x * nn.Parameter(setting))
    for value in (2.0, 3.0, 4.0):
        setting.assign(value)
        yield scale(Tensor(1.0))


@pytest.mark.parametrize("make", [nn.Parameter, lambda x: nn.Linear(1, 1)(x)])
def test_a_parameter_that_differs_on_each_call_is_right_and_reported(make):
    def results(function):
        zyxc.manual_seed(0)
        return [function(Tensor([value])).item() for value in (1.0, 2.0, 3.0, 4.0)]

    with pytest.warns(zyxc.ZyxcWarning, match="traced on every call"):
        assert results(zyxc.jit(make)) == pytest.approx(results(make))


class Batch(dict):
    def __init__(self, name, **tensors):
        super().__init__(tensors)
        self.name = name


class Attributes(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class Stack(list):
    __slots__ = ("top",)

    def __init__(self, bottom, top):
        super().__init__([bottom])
        self.top = top


class Doubled(tuple):
    def __new__(cls, value):
        return super().__new__(cls, [value * 2])


@dataclasses.dataclass
class Squared:
    root: Tensor

    def __post_init__(self):
        self.square = self.root * self.root


@dataclasses.dataclass(frozen=True, slots=True)
class Slotted:
    value: Tensor


CONTAINERS = {
    "ordered": (lambda x: collections.OrderedDict(b=x, a=-x), lambda held: [*held.values()][1]),
    "default": (lambda x: collections.defaultdict(int, a=x), lambda held: held["a"] + held["b"]),
    "counter": (lambda x: collections.Counter(a=x), lambda held: held["a"] + held["b"]),
    "named dict": (lambda x: Batch("a", a=x), lambda held: held[held.name]),
    "attributes": (lambda x: Attributes(a=x), lambda held: held.a + held["a"]),
    "list": (lambda x: Stack(x, x * 3), lambda held: held[0] + held.top),
    "tuple": (Doubled, lambda held: held[0]),
    "native tuple": (lambda x: os.terminal_size([x, 2]), lambda held: held.columns * held.lines),
    "derived field": (Squared, lambda held: held.square),
    "slots": (Slotted, lambda held: held.value),
}


@pytest.mark.parametrize("kind", CONTAINERS)
@pytest.mark.parametrize("backend", ["reference"], indirect=True)
def test_containers_keep_their_class_and_attributes(kind):
    pack, unpack = CONTAINERS[kind]
    packing, unpacking = counted(pack), counted(unpack)
    for x in (Tensor(2.0), Tensor(3.0)):
        assert type(packing(x)) is type(pack(x))
        assert unpack(packing(x)).item() == unpacking(pack(x)).item() == unpack(pack(x)).item()
    assert packing.traces == unpacking.traces == 1


def test_containers_that_differ_only_in_class_or_attributes_are_told_apart():
    x = Tensor(1.0)
    describe = zyxc.jit(lambda held: (type(held).__name__, getattr(held, "name", None)))
    found = list(map(describe, [{"a": x}, Batch("one", a=x), Batch("two", a=x)]))
    assert found == [("dict", None), ("Batch", "one"), ("Batch", "two")]
    missing = zyxc.jit(lambda held: held["b"])
    assert [missing(collections.defaultdict(kind, a=x)) for kind in (int, str)] == [0, ""]


@pytest.mark.parametrize("backend", ["reference"], indirect=True)
def test_a_float_that_keeps_changing_is_reported_once():
    scale = zyxc.jit(lambda x, options: x * options["by"])
    with pytest.warns(zyxc.ZyxcWarning, match="pass it as a tensor") as caught:
        for step in range(20):
            assert scale(Tensor(2.0), {"by": step / 2}).item() == step
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize("backend", ["reference"], indirect=True)
def test_only_the_signatures_that_were_used_last_are_kept(monkeypatch):
    monkeypatch.setattr(decorator, "_MAX_SIGNATURES", 3)
    total = counted(Tensor.sum, dynamic=False)
    with pytest.warns(zyxc.ZyxcWarning, match="keeps only the 3"):
        for size in (1, 2, 3, 1, 4):
            assert total(Tensor.ones(size)).item() == size
    assert [total(Tensor.ones(size)).item() for size in (1, 3, 4)] == [1, 3, 4]
    assert total.traces == 4
    assert (total(Tensor.ones(2)).item(), total.traces) == (2, 5)


@pytest.mark.parametrize("backend", ["reference"], indirect=True)
def test_a_value_that_python_reads_and_that_keeps_changing_is_reported():
    factor = Tensor(0)
    scale = zyxc.jit(lambda x: x * factor.item())
    with pytest.warns(zyxc.ZyxcWarning, match="for the same signature"):
        for value in range(10):
            factor.assign(value)
            assert scale(Tensor(2)).item() == 2 * value
