"""Small uses of every primitive, and a way to evaluate nodes."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from zyxc.graph import build
from zyxc.graph.checks import check
from zyxc.graph.dtypes import DType
from zyxc.graph.interpreter import interpret
from zyxc.graph.node import ancestors, constant
from zyxc.graph.ops import Op
from zyxc.graph.program import Program


def evaluated(*nodes):
    leaves = [node for node in ancestors(nodes) if node.op is Op.DATA]
    return interpret(Program.capture(leaves, nodes), [leaf.value for leaf in leaves])


def node(values, dtype=None):
    return build.data(np.array(values, dtype))


class Sample(NamedTuple):
    """`function` of one F64 node for each array ends in the primitive `op`."""

    op: Op
    function: Callable
    arrays: list


_generator = np.random.default_rng(0)


def between(low, high, *shape):
    return _generator.uniform(low, high, shape)


def sample(op, function, *shapes):
    return Sample(op, function, [between(-2, 2, *shape) for shape in shapes])


def elementwise(op, *ranges):
    arrays = [between(low, high, 5) for low, high in ranges]
    return Sample(op, lambda x, *other: x.apply(op, *other), arrays)


def named(text):
    return [Op[name] for name in text.split()]


def reducing(combine, axes, x):
    return Sample(Op.REDUCE, lambda x: build.reduce(x, combine, axes), [x])


def scanning(combine, axis, x):
    return Sample(Op.SCAN, lambda x: build.scan(x, combine, axis), [x])


def scattering(combine):
    def function(base, updates):
        return build.scatter(base, node(REPEATED), updates, 1, combine)

    return sample(Op.SCATTER, function, (2, 3), (2, 4))


def viewing(op, view, shape, *arguments):
    return sample(op, lambda x: view(x, *arguments), shape)


def contracting(left, right, result):
    sizes = {"b": 2, "i": 2, "j": 3, "k": 2, "l": 3}
    shapes = [[sizes[label] for label in labels] for labels in (left, right)]
    return sample(Op.CONTRACT, lambda a, b: build.contract(a, left, b, right, result), *shapes)


REPEATED = [[2, 0, 2, 2], [1, 1, 0, 1]]
WITH_ZEROS = np.array([[0.0, 1.5, -2, 0.5, 3], [2, 0, 0.5, 0, -1], [1, 2, 3, 0.5, -1]])
COMBINERS = named("ADD MUL MAX MIN")
ANYWHERE = "NEG ABS EXP EXP2 EXPM1 SIN COS ATAN SINH COSH TANH ASINH ERF ERFC"

DIFFERENTIABLE = [
    *(elementwise(op, (-2, 2)) for op in named(ANYWHERE)),
    *(elementwise(op, (1.2, 3)) for op in named("SQRT LOG LOG2 LOG10 LOG1P ACOSH")),
    *(elementwise(op, (-0.8, 0.8)) for op in named("TAN ASIN ACOS ATANH")),
    *(elementwise(op, (-2, 2), (-2, 2)) for op in named("ADD SUB MUL MAX MIN ATAN2")),
    *(elementwise(op, (-5, 5), (0.5, 2)) for op in named("DIV REM")),
    elementwise(Op.POW, (0.5, 2), (-2, 3)),
    sample(Op.WHERE, lambda a, b: build.where(node([True, False, True]), a, b), (3,), (3,)),
    sample(Op.ALIAS, build.alias, (3,)),
    sample(Op.CHECK, lambda x: check(x, constant(0, (), DType.Bool), ValueError, ""), (3,)),
    viewing(Op.RESHAPE, build.reshape, (2, 3), (3, 1, 2)),
    viewing(Op.EXPAND, build.expand, (2, 1), (3, 2, 2)),
    viewing(Op.PERMUTE, build.permute, (2, 3, 2), (1, 2, 0)),
    *(
        viewing(Op.SLICE, build.narrow, (2, 7), 1, *span)
        for span in [(1, 3), (1, 2, 3), (6, 7, -1), (5, 3, -2), (4, 1), (0, 0)]
    ),
    *(
        viewing(Op.PAD, build.pad, shape, 0, *widths)
        for shape in [(3, 2), (1,)]
        for widths in [(1, 2), (0, 1, 7.0), (2, 0, 0, 3)]
    ),
    *(
        viewing(Op.WINDOW, build.window, (8, 2), 0, *window)
        for window in [(3, 1), (2, 2), (3, 3), (2, 5), (3, 2, 2), (1, 1), (8, 1), (2, 9)]
    ),
    sample(Op.CONCAT, lambda a, b: build.concat([a, b, a], 1), (2, 1), (2, 3)),
    *(reducing(op, axes, between(-2, 2, 2, 3, 2)) for op in COMBINERS for axes in [[1], [0, 2]]),
    *(scanning(op, axis, between(-2, 2, 5, 2)) for op in COMBINERS for axis in (0, 1)),
    reducing(Op.MUL, [1], WITH_ZEROS),
    reducing(Op.MUL, [0], between(-2, 2, 1, 3)),
    scanning(Op.MUL, 1, WITH_ZEROS),
    scanning(Op.MUL, 0, between(-2, 2, 1, 3)),
    *(
        contracting(*labels.split(","))
        for labels in ["ik,kj,ij", "kbi,jbk,jib", "k,k,", "i,j,ji", "ikl,lk,i"]
    ),
    sample(Op.GATHER, lambda table: build.gather(table, node(REPEATED), 1), (2, 3)),
    *map(scattering, [None, Op.ADD, Op.MAX, Op.MIN]),
]
