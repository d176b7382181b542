"""Each rule fires, and every e-node that it adds has the right value, at NaN, inf and -0 too."""

import functools
import itertools
import math
import operator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pytest

from tests.egraph.harness import (
    Explored,
    assert_same,
    computed,
    matmul,
    operand,
    verify_whole_egraph,
)
from zyxc.egraph import fast_rule_names, rule_names
from zyxc.egraph.egglog.terms import constant_text, parse_constant
from zyxc.errors import DTypeError
from zyxc.graph import build
from zyxc.graph.build import cast, concat, expand, narrow, pad, permute, reshape, where
from zyxc.graph.dtypes import DType
from zyxc.graph.node import Node, constant
from zyxc.graph.ops import BINARY, UNARY, Op
from zyxc.plan.fusion.rules import FUSION_RULES

F, INT, BOOL = operand(12, 10), operand(12, 10, dtype=DType.I32), operand(12, 10, dtype=DType.Bool)
CUBE, ROW = operand(3, 4, 5), operand(1, 10)


class Case(NamedTuple):
    function: Any
    operands: tuple = (F,)
    ops: list | None = None  # what the preferred e-nodes must come to
    exact: bool = True
    invariant: tuple = ()
    of_reals: bool = False  # It may lose a NaN or the sign of a zero.


def batch_norm(x, w, mean, scale, shift):
    y = matmul(x, w)
    return (y - expand(mean, y.shape)) * expand(scale, y.shape) + expand(shift, y.shape)


def broadcast_product(a, b):
    shape = (12, 7, 10)
    return build.reduce(build.spread(a, [1], shape) * build.spread(b, [0], shape), Op.ADD, [2])


def softmax_by_division(x):
    powers = (x - build.spread(build.reduce(x, Op.MAX, [1]), [1], x.shape)).apply(Op.EXP)
    return powers / build.spread(build.reduce(powers, Op.ADD, [1]), [1], x.shape)


def offsets(x):
    return build.iota(x.shape, 1, DType.I32) - build.iota(x.shape, 0, DType.I32)


def flat(x):
    return reshape(x, (x.size,))


CASES = {
    "fold-unary": Case(lambda x: x * -x.like(0.0), ops=[Op.MUL]),
    "fold-binary": Case(lambda x: x + (x.like(0.1) + 0.2) / 0, ops=[Op.ADD]),
    "fold-cast": Case(lambda x: x + cast(constant(-3, x.shape, DType.I8), x.dtype), ops=[Op.ADD]),
    "fold-bitcast": Case(
        lambda x: x * build.bitcast(constant(2**31, x.shape, DType.U32), x.dtype), ops=[Op.MUL]
    ),
    "fold-reduction": Case(lambda x: build.reduce(x.like(-0.0), Op.ADD, [1]), ops=[]),
    "fold-view": Case(
        lambda x, i: [
            build.window(
                pad(permute(expand(constant(3, (10,), x.dtype), x.shape), (1, 0)), 0, 1, 1, 3), 0, 2
            ),
            narrow(concat([x.like(-0.0), x.like(-0.0)], 0), 0, 5, 12),
            build.gather(x.like(math.nan), i, 1),
        ],
        (F, INT),
        ops=[],
    ),
    "commute": Case(lambda a, b: (a * b + a) - (a + b * a), (F, F), [Op.MUL, Op.ADD, Op.SUB]),
    "commute-integer-extreme": Case(
        lambda a, b: [a.apply(Op.MAX, b), b.apply(Op.MAX, a)], (INT, INT), [Op.MAX]
    ),
    "multiply-by-one": Case(lambda x: x.like(1) * x, ops=[]),
    "divide-by-one": Case(lambda x: x / 1, ops=[]),
    "first-power": Case(lambda x: x.apply(Op.POW, 1), ops=[]),
    "square": Case(lambda x: x.apply(Op.POW, 2), ops=[Op.MUL]),
    "same-operands": Case(lambda x, i: [x.apply(Op.MAX, x), i & i, i | i], (F, INT), []),
    "subtract-zero": Case(lambda x: x - 0.0, ops=[]),
    "add-negative-zero": Case(lambda x: x + -0.0, ops=[]),
    "add-zero-again": Case(lambda x: x + 0.0 + 0.0, ops=[Op.ADD]),
    "divide-by-power-of-two": Case(lambda x: [x / 2, x / -0.125], ops=[Op.MUL, Op.MUL]),
    "double-negation": Case(lambda x: (-x).apply(Op.NEG), ops=[]),
    "multiply-by-minus-one": Case(lambda x, i: [x * -1, i * -1], (F, INT), [Op.NEG, Op.NEG]),
    "add-negated": Case(lambda a, b: -b + a, (F, F), [Op.SUB]),
    "subtract-negated": Case(lambda a, b: a - -b, (F, F), [Op.ADD]),
    "multiply-negated": Case(lambda a, b: -a * -b, (F, F), [Op.MUL]),
    "abs-of-negated": Case(lambda x: (-x).apply(Op.ABS), ops=[Op.ABS]),
    "abs-of-abs": Case(lambda x: x.apply(Op.ABS).apply(Op.ABS), ops=[Op.ABS]),
    "integer-zero-operand": Case(lambda i: (((i + 0) | 0) ^ 0).apply(Op.SHL, 0) >> 0, (INT,), []),
    "integer-times-zero": Case(lambda i: i * 0, (INT,), []),
    "integer-minus-itself": Case(lambda i: i - i, (INT,), []),
    "xor-itself": Case(lambda i, b: [i ^ i, b ^ b], (INT, BOOL), []),
    "xor-twice": Case(lambda i, b: [i ^ 5 ^ 5, b ^ True ^ True], (INT, BOOL), []),
    "and-nothing": Case(lambda i, b: [i & 0, b & False], (INT, BOOL), []),
    "and-everything": Case(lambda i, b: [i & -1, b & True], (INT, BOOL), []),
    "or-everything": Case(lambda i, b: [i | -1, b | True], (INT, BOOL), []),
    "where-true": Case(lambda a, b: where(a.like(1) < 2, a, -b), (F, F), []),
    "where-false": Case(lambda a, b: where(a.like(math.nan) <= 2, -a, b), (F, F), []),
    "where-same": Case(lambda a, c: where(c, a, a * 1), (F, BOOL), []),
    "where-not": Case(lambda a, b, c: where(c ^ True, a, b), (F, F, BOOL), [Op.WHERE]),
    "cast-of-cast": Case(lambda x: cast(cast(x, DType.F64), DType.F16), ops=[Op.CAST]),
    "identity-cast": Case(lambda i: cast(cast(i, DType.I64), DType.I32), (INT,), []),
    "bitcast-of-bitcast": Case(
        lambda x: build.bitcast(build.bitcast(x, DType.U32), DType.I32), ops=[Op.BITCAST]
    ),
    "identity-bitcast": Case(lambda x: build.bitcast(build.bitcast(x, DType.U32), x.dtype), ops=[]),
    "reshape-of-reshape": Case(lambda x: reshape(flat(x), (2, 60)), ops=[Op.RESHAPE]),
    "expand-of-expand": Case(
        lambda x: expand(expand(x, (3, 4, 1)), (3, 4, 5)), (operand(1, 4, 1),), [Op.EXPAND]
    ),
    "permute-of-permute": Case(
        lambda x: permute(permute(x, (1, 2, 0)), (1, 0, 2)), (CUBE,), [Op.PERMUTE]
    ),
    "permute-as-reshape": Case(lambda x: permute(permute(x, (1, 2, 0)), (2, 0, 1)), (CUBE,), []),
    "identity-reshape": Case(lambda x: reshape(flat(x), x.shape), ops=[]),
    "identity-slice": Case(lambda x: build.flip(build.flip(x, 1), 1), ops=[]),
    "identity-pad": Case(lambda x: pad(x, 0, 0, 12) + pad(-x, 0, 12, 0)),
    "slice-of-slice": Case(lambda x: narrow(narrow(x, 0, 10, 5, -2), 0, 1, 2, 3), ops=[Op.SLICE]),
    "slice-of-one": Case(lambda x: narrow(narrow(x, 0, 1, 5, 2), 0, 3, 1), ops=[Op.SLICE]),
    "slice-of-first-part": Case(
        lambda a, b: narrow(concat([a, -a, b, b, b], 1), 1, 9, 4, -3), (F, F), [Op.SLICE]
    ),
    "slice-of-second-part": Case(
        lambda a, b: narrow(concat([a, -a, a, b], 0), 0, 36, 12), (F, F), []
    ),
    "slice-of-pad": Case(lambda x: narrow(pad(x, 1, 3, 2, 7), 1, 3, 10), ops=[]),
    "sum-of-pads": Case(
        lambda a, b, c: pad(c, 0, 24, 0) + pad(a, 0, 12, 12) + pad(b, 0, 0, 24),
        (F, F, F),
        [Op.ADD, Op.ADD, Op.ADD, Op.CONCAT],
    ),
    "commute-contraction": Case(
        lambda a, b: [
            build.contract(a, "ijk", b, "kjn", "ni"),
            build.contract(b, "kjn", a, "ijk", "ni"),
        ],
        (CUBE, operand(5, 4, 2)),
        [Op.CONTRACT],
    ),
    "transpose-into-operand": Case(
        lambda a, b: build.contract(b, "jkn", permute(a, (1, 2, 0)), "jki", "in"),
        (CUBE, operand(4, 5, 2)),
        [Op.CONTRACT],
    ),
    "transpose-into-result": Case(
        lambda a, b: permute(build.contract(a, "ijk", b, "kn", "ijn"), (2, 0, 1)),
        (CUBE, operand(5, 2)),
        [Op.CONTRACT],
    ),
    "multiply-then-sum": Case(
        lambda a, b: build.reduce(a * b, Op.ADD, [0, 2]), (CUBE, CUBE), [Op.MUL, Op.REDUCE]
    ),
    "drop-broadcast": Case(broadcast_product, (F, operand(7, 10)), [Op.CONTRACT]),
    "reassociate-matmul": Case(
        lambda a, b, v: matmul(matmul(a, b), v), (F, operand(10, 9), operand(9)), exact=False
    ),
    "merge-matmuls": Case(
        lambda x, a, b: [matmul(x, a), matmul(x, b)], (F, operand(10, 3), operand(10, 5))
    ),
    "merge-sums": Case(
        lambda x, w: [
            functools.reduce(operator.add, terms)
            for rows in [[build.narrow(x, 0, at, 2) for at in (0, 2, 6, 4)]]
            for terms in (
                [matmul(row, w) for row in rows],
                [build.reduce(row, Op.ADD, [0]) for row in rows],
                [build.pad(row, 0, 3 * at, 10 - 3 * at) for at, row in enumerate(rows)],
            )
        ],
        (operand(8, 10), operand(10, 3)),
        exact=False,
    ),
    "widen-last": Case(
        lambda x, w: matmul(
            build.pad(build.cast(build.cast(x, DType.BF16), DType.F32), 0, 1, 2), w
        ),
        (F, operand(10, 3)),
        [Op.CAST, Op.PAD, Op.CAST, Op.CONTRACT],
    ),
    "select-first": Case(
        lambda x, w, i: [
            narrow(softmax_by_division(matmul(x, w)), 0, 11, 1),
            build.gather(matmul(-x, w), i, 1),
            narrow(flat(matmul(x + 1, w)), 0, 1, 9, 11),
        ],
        (F, operand(10, 10), operand(12, 2, dtype=DType.I32)),
        exact=False,
    ),
    "repeat-last": Case(
        lambda x, w: matmul(reshape(build.spread(x, [1], (12, 3, 10)), (36, 10)), w),
        (F, operand(10, 3)),
    ),
    "sum-first": Case(
        lambda x, w: build.reduce(matmul(x, w) * 2, Op.ADD, [0, 1]),
        (F, operand(10, 9)),
        of_reals=True,
    ),
    "one-hot-product": Case(
        lambda x, w: matmul(where(offsets(x).equals(1), x, 0), w),
        (F, operand(10, 9)),
        of_reals=True,
    ),
    "common-factor": Case(
        lambda x, a, b: matmul(x, a) - matmul(x, b),
        (F, operand(10, 9), operand(10, 9)),
        of_reals=True,
    ),
    "winograd": Case(
        lambda x, w: build.contract(
            build.window(build.window(x, 1, 3), 2, 3), "chwij", w, "fcij", "fhw"
        ),
        (operand(24, 6, 7), operand(24, 24, 3, 3)),
        exact=False,
    ),
    "fold-batch-norm": Case(
        lambda x, w, mean, scale, shift: batch_norm(x, w, mean, scale, shift + 0),
        (operand(12, 3), operand(3, 10), ROW, ROW, ROW),
        exact=False,
        invariant=(1, 2, 3, 4),
    ),
}
# Nothing that is traced or built in makes a broadcast that changes no size.
CASES["identity-expand"] = Case(lambda x: Node(Op.EXPAND, (x,), x.shape, x.dtype), ops=[])


def test_every_rule_has_a_case():
    assert set(CASES) == rule_names()


def test_every_rule_is_documented():
    manual = (Path(__file__).parents[2] / "docs" / "rewrites.md").read_text(encoding="utf-8")
    assert {
        name
        for name in rule_names().union(FUSION_RULES, ["tile-rows"])
        if f"`{name}`" not in manual
    } == set()


@pytest.mark.parametrize("name", CASES)
def test_rule(name):
    function, operands, ops, exact, invariant, of_reals = CASES[name]
    explored = Explored(function, *operands, invariant=invariant)
    if of_reals:
        fired = explored.verify_of_reals().fired
    else:
        fired = verify_whole_egraph(explored.verify(exact), exact)
    assert name in explored.fired | fired
    assert explored.found.report.stopped == "saturated"
    assert ops is None or explored.ops() == ops
    assert name not in Explored(function, *operands, invariant=invariant, disable=[name]).fired


@pytest.mark.parametrize("name", sorted(fast_rule_names()))
def test_a_fast_rule_is_left_out_of_strict_math(name):
    function, operands, _, _, invariant, _ = CASES[name]
    assert (
        name not in Explored(function, *operands, invariant=invariant, math="strict").verify().fired
    )


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: a * 0,
        lambda a, b: a + 0.0,
        lambda a, b: a - -0.0,
        lambda a, b: 0 - a,
        lambda a, b: a - a,
        lambda a, b: a / a,
        lambda a, b: a / 3,
        lambda a, b: a / 2.0**-149,
        lambda a, b: a / 2.0**127,
        lambda a, b: -(a - b),
        lambda a, b: a + b - b,
        lambda a, b: a.apply(Op.LOG).apply(Op.EXP),
        lambda a, b: a.apply(Op.POW, 0.5),
        lambda a, b: a.equals(a),
        lambda a, b: [a.apply(Op.MAX, b), b.apply(Op.MAX, a)],
        lambda a, b: cast(cast(a, DType.BF16), DType.F32),
        lambda a, b: pad(a.like(0.0), 0, 1, 1, -0.0),
        lambda a, b: pad(1 / a, 0, 1, 1),
        lambda a, b: narrow(concat([a, b], 0), 0, 1, 12),
        lambda a, b: narrow(pad(a, 0, 1, 1), 0, 2, 12),
        lambda a, b: pad(a, 0, 0, 11) + pad(b, 0, 11, 0),
    ],
)
def test_what_is_unsafe_is_left_alone(function):
    explored = Explored(function, F, F).verify()
    verify_whole_egraph(explored)
    assert explored.ops() == [node.op for node in explored.nodes if node.inputs]


def test_a_broadcast_is_not_moved_out_of_a_sum():
    explored = Explored(
        lambda a, s: build.reduce(a * expand(s, a.shape), Op.ADD, [1]), F, operand(12, 1)
    )
    assert "drop-broadcast" not in verify_whole_egraph(explored)


@pytest.mark.parametrize(
    "term",
    [
        lambda rows, at: matmul(rows, permute(rows, (1, 0))),
        lambda rows, at: pad(rows, 0, 8 * at, 24 - 8 * at),
    ],
)
def test_terms_that_cancel_stay_together_when_others_merge(term):
    def function(x):
        terms = [term(narrow(x, 0, 8 * at, 8), at) for at in range(4)]
        large = (expand(build.reduce(x, Op.MAX, [0, 1]), terms[0].shape) + 5) * 1e9
        return functools.reduce(operator.add, terms, large + large * -1.0)

    assert "merge-sums" in Explored(function, operand(32, 1)).verify(specials=[0]).fired


def test_f16_products_are_not_moved():
    def function(a, b, v):
        return [matmul(matmul(a, b), v), build.reduce(a * a, Op.ADD, [1])]

    shapes = (12, 10), (10, 9), (9,)
    explored = Explored(function, *(operand(*shape, dtype=DType.F16) for shape in shapes))
    assert not {"reassociate-matmul", "multiply-then-sum"} & explored.fired.keys()


@pytest.mark.parametrize("source", DType)
def test_cast_chains(source):
    def chains(x):
        return [cast(cast(x, through), to) for through, to in itertools.product(DType, DType)]

    explored = Explored(chains, operand(64, dtype=source)).verify()
    random = np.random.default_rng(0)
    noise = random.integers(256, size=64 * source.itemsize).astype(np.uint8)
    arrays = [noise > 127 if source is DType.Bool else noise.view(source.numpy)]
    expected, values = computed(explored.roots, arrays), computed(explored.outputs, arrays)
    for root, output in zip(explored.roots, explored.outputs, strict=True):
        assert_same(values[output], expected[root])


@pytest.mark.parametrize("dtype", DType)
def test_folding_is_bit_exact(dtype):
    numbers = [0.1, -0.0, math.inf, math.nan, 1e-7] if dtype.is_float else [0, 3, *dtype.bounds]

    def folds(x):
        results = []
        for a in map(x.like, numbers):
            results += [cast(a, to) for to in DType]
            for op in sorted(UNARY | BINARY, key=lambda op: op.value):
                try:
                    results += [a.apply(op, b) for b in (numbers if op in BINARY else [None])]
                except DTypeError:
                    continue
        return results

    explored = Explored(folds, operand(2, dtype=dtype)).verify(specials=[0])
    assert explored.ops() == []


@pytest.mark.parametrize("dtype", [dtype for dtype in DType if dtype is not DType.Bool])
def test_a_constant_survives_as_text(dtype):
    random = np.random.default_rng(0)
    for bits in random.integers(256**dtype.itemsize, size=2000, dtype=np.uint64).tolist():
        assert parse_constant(constant_text(bits, dtype), dtype) == bits


def _random_graph(random, *inputs):
    pool = list(inputs)

    def pick(options):
        return options[random.integers(len(options))]

    def alike(x):
        return pick([y for y in pool if y.shape == x.shape])

    def axis(x):
        return int(random.integers(len(x.shape)))

    steps = [
        lambda x: -x,
        lambda x: x.apply(pick([Op.ADD, Op.SUB, Op.MUL, Op.MAX]), alike(x)),
        lambda x: x.apply(pick([Op.ADD, Op.SUB, Op.MUL]), pick([0.0, -0.0, 1, -1, 2])),
        lambda x: x.like(pick([0.0, -0.0, 1])),
        lambda x: permute(x, random.permutation(len(x.shape)).tolist()),
        lambda x: reshape(x, x.shape[::-1]),
        lambda x: build.flip(x, axis(x)),
        lambda x: narrow(x, (at := axis(x)), pick([0, x.shape[at] // 2]), -(-x.shape[at] // 2)),
        lambda x: pad(x, (at := axis(x)), 0, x.shape[at]) + pad(alike(x), at, x.shape[at], 0),
        lambda x: concat([x, alike(x), x][: pick([2, 3])], axis(x)),
        lambda x: build.spread(build.reduce(x * alike(x), Op.ADD, [at := axis(x)]), [at], x.shape),
        lambda x: matmul(x, permute(alike(x), (1, 0))),
    ]
    while len(pool) < 24:
        node = pick(steps)(pick(pool[-6:]))
        if node.size <= 64:
            pool.append(node)
    return [pool[-1], pick(pool), pick(pool)]


@pytest.mark.parametrize("seed", range(40))
def test_random_graphs(seed):
    random = np.random.default_rng(seed)
    square = operand(4, 4, dtype=DType.F64)
    explored = Explored(
        lambda *inputs: _random_graph(random, *inputs), square, square, math="strict"
    )
    verify_whole_egraph(explored.verify())
