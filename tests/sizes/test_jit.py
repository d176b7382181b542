"""`jit` lets the sizes vary that it sees vary, and stays what a plain call would be."""

import numbers
import weakref

import numpy as np
import pytest

import zyxc
from zyxc import Tensor, nn, optim
from zyxc.plan.hooks import intercepting

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return Tensor(RANDOM.standard_normal(shape, np.float32))


@pytest.fixture
def plans():
    made = []

    def note(planner, program, options):
        made.append(planner(program, options))
        return made[-1]

    with intercepting(note):
        yield made


def agrees(function, shapes, **options):
    jitted = zyxc.jit(function, **{"device": "reference"} | options)
    for each in shapes:
        arguments = [normal(*shape) for shape in each]
        found, expected = jitted(*arguments), function(*arguments)
        np.testing.assert_allclose(found.numpy(), expected.numpy(), 1e-4, 1e-5, strict=True)


def test_300_shapes_make_a_handful_of_plans(plans):
    weight = normal(4, 3)
    sizes = RANDOM.permutation([(b, t) for b in range(1, 11) for t in range(1, 300, 10)]).tolist()
    agrees(
        lambda x: (x @ weight).tanh().mean(1), [[(*each, 4)] for each in sizes], device="c", tune=0
    )
    assert len(plans) <= 4


def test_a_size_that_keeps_growing_makes_few_plans_and_keeps_only_the_last():
    runners = []

    def note(planner, program, options):
        runners.append(weakref.ref(program))
        return planner(program, options)

    jitted = zyxc.jit(lambda cache, x: Tensor.cat([cache, x]), device="reference")
    cache = normal(0, 2).to("reference")
    with intercepting(note):
        for step in range(300):
            cache = jitted(cache, Tensor.full((1, 2), step * 1.0))
    assert cache[:, 0].tolist() == list(range(300))
    assert len(runners) <= 5
    assert sum(each() is not None for each in runners) == 2  # the empty cache's, and the widest


def test_a_smaller_last_batch_takes_one_more_plan_and_trains_alike(plans):
    def trained(wrap):
        zyxc.manual_seed(0)
        model, optimizer = nn.Linear(3, 2), optim.Adam(0.1)

        @wrap
        def step(x):
            with zyxc.Tape(model) as tape:
                optimizer.update(model, tape.gradient(model(x).square().mean(), model))

        for rows in (8, 8, 8, 5, 8, 3):
            step(Tensor.arange(rows * 3.0).view(rows, 3).sin())
        return model.weight.numpy()

    np.testing.assert_allclose(trained(zyxc.jit(tune=0)), trained(lambda f: f), 1e-5)
    assert [bool(plan.padded) for plan in plans][-2:] == [False, True]


SHAPES = [[(rows, columns)] for rows, columns in [(2, 3), (4, 5), (3, 4), (1, 1), (3, 9), (6, 2)]]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * (2 if x.shape[0] > 2 else 3),
        lambda x: x * (x.shape[0] == 3),
        lambda x: x * {3: 5.0}.get(x.shape[0], 1.0),
        lambda x: x * len(f"{x.shape[0] * 3}"),
        lambda x: x * len(str(x.shape)),
        lambda x: x * isinstance(x.shape[0], int) * isinstance(x.shape[1], numbers.Integral),
        lambda x: x * sum(range(x.shape[0])) / len(x),
        lambda x: x * x.shape[0].bit_length() * (x.shape[1] & 1) * (x.shape[1] << 1),
        lambda x: x + Tensor(np.arange(x.shape[1], dtype=np.float32)),
        lambda x: x * np.sqrt(x.shape[1]).item() * x.shape[1] ** -0.5,
        lambda x: x.squeeze() + 1,
        lambda x: sum(row for row in x),
    ],
)
def test_python_cannot_tell_a_size_from_an_int(function):
    agrees(function, SHAPES)


def test_sizes_that_were_equal_may_part_and_one_may_broadcast():
    pairs = [(2, 2), (3, 3), (4, 1), (1, 5), (6, 6), (2, 1)]
    agrees(lambda a, b: a + b, [[(a,), (b,)] for a, b in pairs])


def test_sizes_that_differ_by_a_constant_share_a_plan(plans):
    agrees(lambda a, b: a[1:] + b, [[(n + 1,), (n,)] for n in (9, 5, 7, 3, 2)])
    assert len(plans) == 2


def test_bad_shapes_raise_as_usual_and_leave_the_plan_general(plans):
    add = zyxc.jit(lambda a, b: a + b, device="reference")
    for size in (9, 5):
        add(normal(size), normal(size))
    with pytest.raises(zyxc.ShapeError, match=r"\(4,\).*\(3,\)"):
        add(normal(4), normal(3))
    before = len(plans)
    assert [add(normal(size), normal(size)).shape for size in (2, 7, 4)] == [(2,), (7,), (4,)]
    assert len(plans) <= before + 1


def test_only_the_size_that_python_reads_is_specialized_and_it_is_reported(plans):
    jitted = zyxc.jit(lambda x: x / len(x), device="reference")
    for columns in range(9, 0, -1):
        jitted(normal(2, columns))
    assert len(plans) == 2
    with pytest.warns(zyxc.ZyxcWarning, match=r"each size, since .*test_jit.py:\d+ needs a size"):
        for rows in range(3, 14):
            assert jitted(Tensor.ones(rows, 2)).sum().item() == pytest.approx(2)


def test_a_size_is_returned_as_an_int():
    jitted = zyxc.jit(lambda x: (x + 1, x.shape[0]), device="reference")
    sizes = [jitted(normal(size))[1] for size in (5, 3, 4)]
    assert [(type(size), size) for size in sizes] == [(int, 5), (int, 3), (int, 4)]


def test_a_table_that_grows_with_the_size_stays_right():
    table = {"values": Tensor.arange(8.0)}

    def add_positions(x):
        if x.shape[0] > table["values"].shape[0]:
            table["values"] = Tensor.arange(x.shape[0]).float()
        return x + table["values"][: x.shape[0]]

    jitted = zyxc.jit(add_positions, device="reference")
    for size in (3, 5, 12, 7, 12, 11, 14, 2):
        assert jitted(Tensor.zeros(size)).tolist() == list(range(size))


def test_dynamic_false_keeps_a_plan_for_each_shape(plans):
    agrees(lambda x: x * 2, SHAPES * 2, dynamic=False)
    assert len(plans) == len(SHAPES)
