"""Selections and sums keep their values, whatever chain of ops they move through."""

import numpy as np
import pytest

from tests.egraph.harness import Explored, matmul, operand
from zyxc.graph import build
from zyxc.graph.dtypes import DType
from zyxc.graph.ops import Op

_INPUTS = operand(6, 4), operand(4, 12), operand(256), operand(4096, dtype=DType.I8)


def _chain(random, a, b, numbers, indices):
    def pick(options):
        return options[random.integers(len(options))]

    def filled(source, shape):
        """Of `shape`, but constant along some axes."""
        small = tuple(pick([size, size, 1]) for size in shape)
        count = int(np.prod(small))
        repeats = build.expand(source, (-(-count // source.size), source.size))
        flat = build.narrow(build.reshape(repeats, (repeats.size,)), 0, 0, count)
        return build.expand(build.reshape(flat, small), shape)

    def reshaped(x, _):
        shape, left = [], x.size
        for _ in range(random.integers(3)):
            shape.append(pick([n for n in range(1, left + 1) if left % n == 0]))
            left //= shape[-1]
        return build.reshape(x, (*shape, left))

    def multiplied(x, axis):
        own = list(range(len(x.shape)))
        batch = [at for at in own if at != axis and random.random() < 0.3]
        w = filled(numbers, (*(x.shape[at] for at in batch), x.shape[axis], pick([1, 2, 6])))
        result = ["new" if at == axis else at for at in own]
        return build.contract(x, own, w, [*batch, axis, "new"], result)

    def sliced(x, axis):
        places = range(x.shape[axis])[random.integers(x.shape[axis]) :: pick([1, 2, 5, -1, -3])]
        return build.narrow(x, axis, places.start, min(len(places), pick([1, 2, 9])), places.step)

    def gathered(x, axis):
        shape = build.resized(x.shape, axis, pick([1, 2, 2 * x.shape[axis]]))
        return build.gather(x, filled(indices, shape), axis)

    steps = [
        *[reshaped, multiplied, sliced, gathered] * 2,
        lambda x, _: build.permute(x, random.permutation(len(x.shape)).tolist()),
        lambda x, _: x.apply(pick([Op.ADD, Op.SUB, Op.MUL, Op.MAX]), filled(numbers, x.shape)),
        lambda x, axis: x - build.spread(build.reduce(x, Op.MAX, [axis]), [axis], x.shape),
        lambda x, axis: build.spread(x, [axis], (*x.shape[:axis], 2, *x.shape[axis:])),
        lambda x, axis: build.reduce(x, Op.ADD, [axis]) if len(x.shape) > 1 else x,
        lambda x, axis: build.window(build.pad(x, axis, 1, 1), axis, 2),
        lambda x, axis: build.concat([x, -x], axis),
        lambda x, axis: build.scan(x, Op.ADD, axis),
        lambda x, _: build.cast(build.cast(x, DType.F64) / 2, x.dtype),
    ]
    x = matmul(a, b)
    for _ in range(6):
        y = pick(steps)(x, int(random.integers(len(x.shape))))
        x = y if y.size <= 2000 else x
    return x


@pytest.mark.parametrize(
    ("math", "rules"),
    [("strict", {"select-first", "repeat-last"}), ("fast", {"sum-first", "reassociate-matmul"})],
)
@pytest.mark.parametrize("count", [25, pytest.param(250, marks=pytest.mark.slow)])
def test_random_chains(math, rules, count):
    """Indices go out of range, and strict rules meet NaN, infinities and -0."""
    fired = set()
    for seed in range(count):
        random = np.random.default_rng(seed)
        explored = Explored(lambda *xs, r=random: _chain(r, *xs), *_INPUTS, math=math)
        explored.verify(specials=(0, 0.05)) if math == "strict" else explored.verify_of_reals()
        assert explored.found.report.stopped == "saturated"
        fired |= explored.fired.keys()
    assert fired >= rules


@pytest.mark.parametrize(
    "function",
    [
        lambda y: [y, build.narrow(y, 0, 0, 1)],
        lambda y: [build.narrow(y, 1, start, 4) for start in (0, 4, 8)],
        lambda y: build.narrow(y, 1, 0, 11),
        lambda y: build.narrow(build.scan(y, Op.ADD, 0), 0, 5, 1),
    ],
)
def test_a_selection_stays_where_moving_it_saves_nothing(function):
    explored = Explored(lambda a, b: function(matmul(a, b)), *_INPUTS[:2])
    assert "select-first" not in explored.fired
