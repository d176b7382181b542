"""The fast paths of the NumPy tier, against the interpreter."""

import numpy as np
import pytest

from zyxc import DType, Tape, Tensor
from zyxc.backends import fast_numpy
from zyxc.graph.interpreter import evaluate, interpret
from zyxc.graph.ops import Op
from zyxc.graph.program import Instruction
from zyxc.tensor import eager

EDGES = [0.0, -0.0, np.nan, np.inf, -np.inf, 1.0, -1.0, 1e-45]


def both(op, *operands):
    instruction = Instruction(op, (), operands[0].shape, DType.F32, None)
    with np.errstate(all="ignore"):
        return fast_numpy._evaluate(instruction, operands), evaluate(instruction, operands)


def assert_same_bits(found, expected):
    np.testing.assert_array_equal(found, expected, strict=True)
    assert (np.signbit(found) == np.signbit(expected))[expected == expected].all()


@pytest.mark.parametrize("op", fast_numpy._F32_FUNCTIONS)
def test_functions_are_within_4_ulp_and_exact_at_the_edges(op):
    bits = np.arange(0, 1 << 32, 40_009).astype(np.uint32)
    x = np.concatenate([bits.view(np.float32), np.linspace(-5, 5, 50_000, dtype=np.float32)])
    found, expected = both(op, x)
    is_finite = np.isfinite(expected)
    assert_same_bits(found[~is_finite], expected[~is_finite])
    found, expected = found[is_finite], expected[is_finite]
    assert (abs(found - expected) <= 4 * np.spacing(abs(expected))).all()
    assert op in (Op.EXP, Op.LOG) or abs(found).max() == 1
    assert_same_bits(*both(op, np.tile(np.float32(EDGES[:5]), 1000)))


@pytest.mark.parametrize("op", [Op.MAX, Op.MIN, Op.WHERE])
def test_selections_keep_nans_and_the_signs_of_zeros(op):
    random = np.random.default_rng(0)
    full = [random.choice(np.float32(EDGES), 5000) for _ in range(2)]
    choices = [*full, *(np.broadcast_to(np.float32(each), 5000) for each in EDGES[:3])]
    condition = [random.random(5000) < 0.5] if op is Op.WHERE else []
    for a in choices:
        for b in choices:
            assert_same_bits(*both(op, *condition, a, b))


ROWS = Tensor(np.arange(300) * 7 % 50)
CASES = {
    "matmul": (lambda a, b: a @ b.T, (70, 90), (80, 90)),
    "split K": (lambda a, b: a @ b, (2, 40, 500), (2, 500, 30)),
    "broadcast matmul": (lambda a, b: a.expand(3, 70, 90) @ b, (1, 90), (3, 90, 40)),
    "flipped matmul": (lambda a, b: a.flip(0)[:, ::2] @ b, (90, 140), (70,)),
    "outer product": (lambda a, b: (a * 0) @ b, (90, 1), (1, 70)),
    "convolution": (lambda x, w: x.conv2d(w, padding=1), (5, 3, 18, 17), (4, 3, 3, 3)),
    "one image": (lambda x, w: x.conv2d(w, stride=2, dilation=2), (1, 6, 40, 41), (4, 6, 3, 2)),
    "depthwise": (lambda x, w: x.conv2d(w, groups=8), (3, 8, 16, 16), (8, 1, 3, 3)),
    "max pool": (lambda x: x.max_pool2d(2), (4, 5, 16, 18)),
    "overlapping pool": (lambda x: x.avg_pool2d(3, 2, 1), (4, 5, 16, 18)),
    "sums": (lambda x: x.sum(0).sum() + x.sum((0, 2)).sum() + x.sum(2) + x.sum(), (41, 3, 300)),
    "sum of inner axes": (lambda x: x.sum((1, 2)), (3, 7, 11, 40)),
    "short rows": (lambda x, b: (x + b).relu().amax(1), (3000, 3), (3,)),
    "embedding": (lambda table: table[ROWS], (50, 20)),
    "columns": (lambda table: table[:, ROWS], (20, 50)),
}


@pytest.mark.parametrize("dtype", [DType.F32, DType.BF16])
@pytest.mark.parametrize("case", CASES)
def test_values_and_gradients_on_small_integers_are_the_interpreters(case, dtype, monkeypatch):
    function, *shapes = CASES[case]
    random, compared = np.random.default_rng(0), []

    def checked(program, inputs):
        expected = interpret(program, inputs)
        compared.extend(zip(fast_numpy.interpret(program, inputs), expected, strict=True))
        return expected

    monkeypatch.setattr(fast_numpy, "_TILE_SIZE", 2000)
    monkeypatch.setattr(eager, "interpret", checked)
    inputs = [Tensor(random.integers(-2, 3, shape).astype(dtype.numpy)) for shape in shapes]
    with Tape() as tape:
        result = function(*inputs)
    for each in (result, *tape.gradient(result, inputs)):
        each.numpy()
    assert len(compared) > len(inputs)
    for found, expected in compared:
        assert found.flags.c_contiguous
        assert_same_bits(found, expected)


def test_the_error_of_a_sum_does_not_grow_with_its_length():
    x = Tensor(np.full((100_003, 8), 0.1, np.float32))
    np.testing.assert_allclose(x.sum(0).numpy(), 10_000.3, 1e-6)
    np.testing.assert_allclose(x.sum().numpy(), 80_002.4, 1e-6)
