"""jit notices changes to whatever its function reads, and repeats the function's side effects."""

import argparse
import collections
import contextlib
import contextvars
import copy
import cProfile
import dataclasses
import enum
import functools
import gc
import io
import itertools
import logging
import math
import operator
import os
import random
import sys
import threading
import time
import types
import weakref

import numpy as np
import pytest

import zyxc
from tests.tapes.training import assert_same_state, batches, counted, network, train_step
from zyxc import Tensor, nn

pytestmark = pytest.mark.filterwarnings("error")
X = Tensor([[1.0, 2.0]])
SCALE = 2.0
model = opt = None


@pytest.fixture(autouse=True)
def interpreted(monkeypatch):
    monkeypatch.setenv("ZYXC_BACKEND", "reference")


def set_global(value):
    global SCALE
    SCALE = value


def scaled(x):
    return x * SCALE


class Slotted:
    __slots__ = ("by",)


class Scaler:
    by = 2.0

    @property
    def twice(self):
        return 2 * self.by

    def __call__(self, x):
        return x * self.twice

    def __getitem__(self, x):
        return x * self.by


class Net(nn.Module):
    def __init__(self):
        self.fc, self.drop, self.temperature = nn.Linear(2, 2), nn.Dropout(0.0), 1.0
        self.layers, self.losses = [], []

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return self.drop(self.fc(x)) / self.temperature


def setting(owner, name, value):
    return lambda: setattr(owner, name, value)


def storing(container, key, value):
    return lambda: container.__setitem__(key, value)


def a_closure_cell():
    by = 2.0

    def change():
        nonlocal by
        by = 3.0

    return lambda x: sum(x * by for _ in "a"), change


def a_parameter_that_is_added_to():
    net = Net()

    def change():
        net.fc.weight += 1

    return net, change


def a_default():
    def helper(x, by=2.0):
        return x * by

    return lambda x: helper(x), setting(helper, "__defaults__", (3.0,))


def a_decorated_helper():
    state = types.SimpleNamespace(by=2.0)

    @contextlib.contextmanager
    def factor():
        yield state.by

    @functools.singledispatch
    def helper(x):
        with factor() as by:
            return x * by

    return helper, setting(state, "by", 3.0)


def a_cache_that_is_cleared():
    values = [2.0]
    factor = functools.cache(lambda: values[0])
    return lambda x: x * factor(), lambda: (values.insert(0, 3.0), factor.cache_clear())


def an_import_in_the_function():
    def function(x):
        from tests.tapes.test_jit_guards import SCALE

        return x * SCALE

    module = sys.modules["tests.tapes.test_jit_guards"]
    return function, setting(module, "SCALE", module.SCALE + 1)


def a_slot():
    holder = Slotted()
    holder.by = 2.0
    return lambda x: x * holder.by, setting(holder, "by", 3.0)


def a_thread_local():
    holder = threading.local()
    return lambda x: x * getattr(holder, "by", 2.0), setting(holder, "by", 3.0)


def a_weak_reference():
    holder = Scaler()
    first, second = weakref.ref(holder), weakref.proxy(holder)
    return lambda x: x * first().by + second.by, setting(holder, "by", 3.0)


def another_librarys_array():
    import torch

    values = torch.ones(1)
    return lambda x: x * float(values), lambda: values.add_(1)


def over(make, function, change):
    """A case about one object."""

    def case():
        thing = make()
        return lambda x: function(x, thing), lambda: change(thing)

    return case


def called(make, change):
    return over(make, lambda x, thing: thing(x), change)


def sequence():
    return nn.Sequential(nn.Linear(2, 2), nn.Tanh())


def nested():
    return types.SimpleNamespace(a=argparse.Namespace(b=[{"c": (Scaler(),)}]))


Level = enum.Enum("Level", {"LOW": 2.0, "HIGH": 3.0})
CHANGES = {
    "a global": lambda: (lambda x: x * SCALE, lambda: set_global(SCALE + 1)),
    "a helper's global": lambda: (lambda x: scaled(x), lambda: set_global(SCALE + 1)),
    "a layer's function": called(lambda: nn.Sequential(scaled), lambda _: set_global(SCALE + 1)),
    "an inner jit": called(lambda: zyxc.jit(scaled), lambda _: set_global(SCALE + 1)),
    "a callback of NumPy": over(
        lambda: np.vectorize(scaled),
        lambda x, f: x * float(f(1.0)),
        lambda _: set_global(SCALE + 1),
    ),
    "dropout.p": called(Net, lambda net: setattr(net.drop, "p", 1.0)),
    "a float attribute": called(Net, lambda net: setattr(net, "temperature", 2.0)),
    "a layer": called(Net, lambda net: setattr(net, "fc", nn.Linear(2, 2))),
    "a bias": called(Net, lambda net: setattr(net.fc, "bias", None)),
    "a list of layers": called(Net, lambda net: net.layers.append(nn.Tanh())),
    "a patched forward": called(Net, lambda net: setattr(net.drop, "forward", Tensor.neg)),
    "a dtype": over(Net, lambda x, net: net.fc.weight * 1, lambda net: net.to("float16")),
    "seq[0]": called(sequence, lambda seq: seq.__setitem__(0, nn.Linear(2, 2))),
    "seq.append": called(sequence, lambda seq: seq.append(nn.Linear(2, 2))),
    **{
        name: over(Net, lambda x, net: sum(p.sum() for p in net.parameters()), change)
        for name, change in {
            "a new parameter": lambda net: setattr(net, "extra", Tensor([5.0])),
            "a parameter in a list": lambda net: net.losses.append(Tensor([5.0])),
            "a fixed parameter": lambda net: net.fc.bias.requires_grad_(False),
        }.items()
    },
    "an array": over(lambda: np.ones(2, "f"), lambda x, a: x * a, lambda a: a.fill(2)),
    "a strided array": over(lambda: np.ones(4, "f")[::-2], lambda x, a: x * a, lambda a: a.fill(2)),
    "a bytearray": over(lambda: bytearray(1), lambda x, a: x + a[0], lambda a: a.insert(0, 7)),
    "an item": over(lambda: {"by": 2.0}, lambda x, d: x * d["by"], lambda d: d.update(by=3.0)),
    "a new key": over(dict, lambda x, d: x * d.get("by", 2.0), lambda d: d.update(by=3.0)),
    "a signed zero": over(lambda: [0.0], lambda x, d: 1 / (x * d[0]), lambda d: d.insert(0, -0.0)),
    "a set": over(set, lambda x, s: x * ("a" in s), lambda s: s.add("a")),
    "a deque": over(collections.deque, lambda x, q: x + sum(q), lambda q: q.append(1)),
    "an order": over(
        lambda: collections.OrderedDict(a=2.0, b=3.0),
        lambda x, d: x * next(iter(d.values())),
        lambda d: d.move_to_end("a"),
    ),
    "a chain map": over(
        lambda: collections.ChainMap({}, {"by": 2.0}),
        lambda x, d: x * d["by"],
        lambda d: d.maps[0].update(by=3.0),
    ),
    "an enum": over(
        lambda: [Level.LOW], lambda x, d: x * d[0].value, lambda d: d.insert(0, Level.HIGH)
    ),
    "a deep attribute": over(
        nested,
        lambda x, top: top.a.b[0]["c"][0](x),
        lambda top: setattr(top.a.b[0]["c"][0], "by", 3.0),
    ),
    "a class attribute": over(
        lambda: type("Sub", (Scaler,), {})(), lambda x, s: s[x], lambda s: setattr(type(s), "by", 3)
    ),
    "a partial": called(
        lambda: functools.partial(lambda x, by: x * by, by=2.0), lambda f: f.keywords.update(by=3.0)
    ),
    "a computed name": over(
        lambda: types.SimpleNamespace(by0=2.0),
        lambda x, s: x * getattr(s, f"by{x.ndim - 2}"),
        lambda s: setattr(s, "by0", 3.0),
    ),
    "an attrgetter": over(
        lambda: (operator.attrgetter("by"), Scaler()),
        lambda x, pair: x * pair[0](pair[1]),
        lambda pair: setattr(pair[1], "by", 3.0),
    ),
    "a missing layer": over(
        nn.ModuleDict,
        lambda x, heads: heads.last(x) if hasattr(heads, "last") else x,
        lambda heads: heads.update({"last": nn.Tanh()}),
    ),
    "len or another function": over(
        lambda: [2.0], lambda x, d: x * (sum if x.ndim else len)(d), lambda d: d.__setitem__(0, 3.0)
    ),
    "vars": over(
        Scaler, lambda x, s: x + sum(vars(s).values()), lambda s: setattr(s, "anything", 3.0)
    ),
    "a context variable": over(
        lambda: contextvars.ContextVar("by", default=2.0),
        lambda x, by: x * by.get(),
        lambda by: by.set(3.0),
    ),
    "the environment": over(
        lambda: os.environ.pop("SCALE_IN_A_TEST", None),
        lambda x, _: x * float(os.environ.get("SCALE_IN_A_TEST", 2)),
        lambda _: os.environ.update(SCALE_IN_A_TEST="3"),
    ),
    **{
        case.__name__: case
        for case in (
            a_closure_cell,
            a_parameter_that_is_added_to,
            a_default,
            a_decorated_helper,
            a_cache_that_is_cleared,
            an_import_in_the_function,
            a_slot,
            a_thread_local,
            a_weak_reference,
            another_librarys_array,
        )
    },
}


@pytest.mark.parametrize("case", CHANGES)
def test_a_change_to_what_was_read_gives_the_new_result(case):
    function, change = CHANGES[case]()
    jitted, results = counted(function), []
    for _ in range(2):
        results.append(repr(function(X)))
        assert repr(jitted(X)) == repr(jitted(X)) == results[-1]
        traces = jitted.traces
        jitted(X)
        assert jitted.traces == traces
        change()
    assert results[0] != results[1]


def test_an_attribute_of_an_argument():
    apply, scaler, net = zyxc.jit(lambda f, x: f(x)), Scaler(), Net()
    for value in (2.0, 4.0):
        scaler.by = net.temperature = value
        assert [repr(apply(f, X)) for f in (scaler, net)] == [repr(scaler(X)), repr(net(X))]


class Named:
    """Equal by name alone."""

    def __init__(self, name, by):
        self.name, self.settings, self.itself = name, {"by": [by]}, self

    def __eq__(self, other):
        return self.name == other.name

    def __hash__(self):
        return hash(self.name)


def test_arguments_that_are_equal_but_not_the_same():
    function = counted(lambda x, named: x * named.settings["by"][0] * SCALE)
    for by in (1.0, 1.0, 2.0, 2.0, 1.0):
        assert function(Tensor(1.0), Named("a", by)).item() == by * SCALE
    set_global(SCALE + 1)
    for _ in range(3):
        assert function(Tensor(1.0), Named("a", 1.0)).item() == SCALE
    assert function.traces == 3


class Trainer:
    def __init__(self):
        self.model, self.opt = network()

    @zyxc.jit
    def step(self, x, y):
        return train_step(self.model, self.opt, x, y)


@pytest.mark.parametrize("reached_by", ["name", "argument", "self"])
def test_a_model_that_is_dropped_is_freed(reached_by):
    trainer = None
    step = {
        "name": zyxc.jit(lambda *batch: train_step(trainer.model, trainer.opt, *batch)),
        "argument": lambda *batch: by_argument(trainer.model, trainer.opt, *batch),
        "self": lambda *batch: trainer.step(*batch),
    }[reached_by]
    by_argument = zyxc.jit(train_step)
    for _ in range(10):  # Nor do ten folds warn.
        trainer = Trainer()
        step(*batches()[0]), step(*batches()[1])
        weight, trainer = weakref.ref(trainer.model[0].weight), None
        gc.collect()
        assert weight() is None


def test_models_that_take_turns_are_traced_once_each():
    nets, net = [Net(), Net()], None
    function = counted(lambda x: net(x))
    for net in nets * 3:
        assert repr(function(X)) == repr(net(X))
    assert function.traces == 2


def test_a_new_object_for_every_call_warns():
    scaler = None
    function = zyxc.jit(lambda x: scaler(x))
    with pytest.warns(zyxc.ZyxcWarning, match="traced more than 8 times"):
        for _ in range(10):
            scaler = Scaler()
            function(X)


def test_a_copy_of_a_model_with_a_jitted_method_uses_its_own_weights():
    net = Net()
    net.run = zyxc.jit(net.forward)
    net.run(X)
    twin = copy.deepcopy(net)
    twin.fc.bias.assign(5.0)
    assert repr(twin.run(X)) == repr(twin(X)) != repr(net.run(X))


def test_a_tensor_that_the_function_fixes_is_fixed_by_every_call():
    w = Tensor(1.0).requires_grad_(False)
    function = zyxc.jit(lambda: w.requires_grad_(False) * 2)
    function(), w.requires_grad_(True), function()
    assert not w.requires_grad


def test_editing_a_list_keeps_its_other_items():
    others = [Tensor(1.0), {}, nn.Tanh()]
    items, push = [*others], zyxc.jit(lambda items, x: items.extend([x, x * 2]))
    push(items, X)
    assert items[4].tolist() == [[2, 4]]
    zyxc.jit(lambda items: [items.pop(), items.pop()])(items)
    assert list(map(id, items)) == list(map(id, others))


def test_printing_in_a_notebook_costs_no_trace():
    class Cell(io.TextIOBase):
        def write(self, text):
            written.write(f"{os.getpid()}{text}")

    written = io.StringIO()
    function = counted(lambda x: print(f"{x.shape}") or sys.stderr.flush() or x * SCALE)
    with contextlib.redirect_stdout(Cell()):
        function(X), function(X)
    assert function.traces == 1
    assert "(1, 2)" in written.getvalue()


def test_a_second_fold_trains_the_new_model():
    global model, opt
    step = zyxc.jit(lambda x, y: train_step(model, opt, x, y))
    plain = network()
    expected = [train_step(*plain, *map(Tensor, batch)).item() for batch in batches()]
    for _ in range(2):
        model, opt = network()
        assert [step(*batch).item() for batch in batches()] == pytest.approx(expected, 1e-4)
        assert_same_state(plain, (model, opt))


def test_changes_to_what_was_not_read_cost_no_trace():
    class Trainer:
        def __init__(self):
            self.net, self.step, self.history = Net(), 0, [0]
            self.config, self.data = {"by": 2.0, "epoch": 0}, np.zeros(3)

        def loss(self, x):
            logging.getLogger("a test").debug("tracing")
            total = sum(p.sum() for p in self.net.parameters()) * math.sqrt(self.config["by"])
            return (self.net(x) + total) / len(self.data) * getattr(self, "gain", 1)

    trainer = Trainer()
    trainer.net.losses.append(0.0)
    loss = counted(trainer.loss)
    for step in range(1, 4):
        loss(X)
        trainer.step = trainer.config["epoch"] = trainer.data[0] = step
        trainer.history.append(step)
        trainer.net.losses.append(step / 2)
        trainer.net.temperature = float("1.0")
    assert loss.traces == 1


def counting_in_a_cell():
    calls = 0

    def function(x):
        nonlocal calls
        calls += 1
        return x * calls

    return function


def counting_in_a_module():
    class Counting(nn.Module):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return x * self.calls

    return Counting()


def drawing(make, draw):
    def case():
        source = make()
        return lambda x: x * draw(source)

    return case


SIDE_EFFECTS = {
    "np.random": drawing(lambda: np.random.seed(0), lambda _: np.random.rand()),
    "np.random.ranf": drawing(lambda: np.random.seed(0), lambda _: np.random.ranf()),
    "a generator": drawing(lambda: np.random.default_rng(0), lambda g: g.random(2, np.float32)),
    "random": drawing(lambda: random.seed(0), lambda _: random.gauss(0, 1)),
    "a count": drawing(itertools.count, next),
    "an iterator": drawing(lambda: (n * n for n in range(9)), next),
    "a list": drawing(list, lambda seen: seen.append(0) or len(seen)),
    "an array": drawing(lambda: np.zeros(2, "f"), lambda a: np.add(a, 1, out=a)),
    "a cell": counting_in_a_cell,
    "a module": counting_in_a_module,
}


@pytest.mark.parametrize("case", SIDE_EFFECTS)
def test_a_side_effect_happens_on_every_call(case):
    def results(decorate):
        function = decorate(SIDE_EFFECTS[case]())
        return [function(X).tolist() for _ in range(5)]

    expected = results(lambda function: function)
    with pytest.warns(zyxc.ZyxcWarning, match="traced on every call"):
        assert results(zyxc.jit) == expected


@pytest.mark.parametrize(
    "source", [lambda: time.perf_counter_ns() % 2**20, lambda: np.random.default_rng().random()]
)
def test_a_value_from_outside_the_process_is_read_on_every_call(source):
    function = zyxc.jit(lambda x: x * source())
    with pytest.warns(zyxc.ZyxcWarning, match="traced on every call"):
        assert len({repr(function(X)) for _ in range(3)}) == 3


def test_state_advances_in_calls_that_are_not_frozen(monkeypatch):
    monkeypatch.setenv("ZYXC_BACKEND", "c")
    total, calls = Tensor(0.0), []

    @zyxc.jit
    def add(x):
        calls.append(None)
        x.assign(x + 1)
        return total.assign(total + x * len(calls))

    x = Tensor(0.0)
    with pytest.warns(zyxc.ZyxcWarning, match="changes calls"):
        assert [add(x).item() for _ in range(5)] == [1, 5, 14, 30, 55]
    assert (x.item(), total.item()) == (5, 55)


def test_a_side_effect_that_ends_leaves_a_frozen_function():
    left = [4]

    def warming_up(x):
        left[0] = max(left[0] - 1, 0)
        return x * left[0]

    function = counted(warming_up)
    with pytest.warns(zyxc.ZyxcWarning, match="changes left"):
        assert [function(Tensor(1)).item() for _ in range(8)] == [3, 2, 1, 0, 0, 0, 0, 0]
    assert function.traces == 5


def test_work_on_objects_that_the_call_makes_is_no_side_effect():
    @dataclasses.dataclass
    class Options:
        by: float

    options = Options(2.0)

    def function(x):
        own = dataclasses.replace(copy.deepcopy(options), by=np.random.default_rng(0).random())
        own.by += 1
        return nn.Sequential(nn.ReLU(), nn.Softmax(1)).eval()(x * own.by)

    jitted = counted(function)
    jitted(X)
    traces = jitted(X) is not None and jitted.traces
    assert (repr(jitted(X)), jitted.traces) == (repr(function(X)), traces)


def test_a_side_effect_is_not_silently_doubled():
    w, calls = Tensor(1.0), []
    with pytest.raises(zyxc.TapeError, match="traced twice"):
        zyxc.jit(lambda x: calls.append(0) or x + w)(w)


def test_a_profiler_keeps_running():
    def afterwards():
        pass

    function = counted(scaled)
    with cProfile.Profile() as profile:
        function(X), function(X), afterwards()
    assert afterwards.__code__ in [entry.code for entry in profile.getstats()]
    assert function.traces == 1
