"""Small uses of every primitive, and a way to evaluate nodes."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from zyxc.graph import build, control
from zyxc.graph.checks import check
from zyxc.graph.dtypes import DType
from zyxc.graph.inline import Inline
from zyxc.graph.interpreter import interpret
from zyxc.graph.node import Node, ancestors, constant
from zyxc.graph.ops import Callee, CallResult, Op
from zyxc.graph.program import Program
from zyxc.graph.transforms.gradients import checkpointed, with_gradient

CALLED = CallResult(Callee("pattern", "", (), is_forced=False), 0, lambda *_: {})


def evaluated(*nodes):
    leaves = [node for node in ancestors(nodes) if node.op is Op.DATA]
    return interpret(Program.capture(leaves, nodes), [leaf.value for leaf in leaves])


def node(values, dtype=None):
    return build.data(np.array(values, dtype))


class Sample(NamedTuple):
    """`function` of one node for each array ends in the primitive `op`."""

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
ANYWHERE = "BARRIER NEG ABS EXP EXP2 EXPM1 SIN COS ATAN SINH COSH TANH ASINH ERF ERFC"

DIFFERENTIABLE = [
    *(elementwise(op, (-2, 2)) for op in named(ANYWHERE)),
    *(elementwise(op, (1.2, 3)) for op in named("SQRT LOG LOG2 LOG10 LOG1P ACOSH")),
    *(elementwise(op, (-0.8, 0.8)) for op in named("TAN ASIN ACOS ATANH")),
    *(elementwise(op, (-2, 2), (-2, 2)) for op in named("ADD SUB MUL MAX MIN ATAN2")),
    *(elementwise(op, (-5, 5), (0.5, 2)) for op in named("DIV REM")),
    elementwise(Op.POW, (0.5, 2), (-2, 3)),
    sample(Op.WHERE, lambda a, b: build.where(node([True, False, True]), a, b), (3,), (3,)),
    sample(Op.ALIAS, build.alias, (3,)),
    sample(Op.CALL_SITE, lambda x: Node(Op.CALL_SITE, (x, -x), x.shape, x.dtype, CALLED), (3,)),
    sample(Op.CHECKPOINT, lambda x: checkpointed(x * x, [x]), (3,)),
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


def running_products(first, sequence, factor):
    carry, element, scale = (control.parameter_like(first) for _ in range(3))
    update = (carry * element * scale).apply(Op.SIN)
    carries = [control.Carry(carry, first, update)]
    return control.stacked(control.loop(carries, {element: sequence}, {scale: factor}, 4), update)


def branching(a, b):
    x, y = map(control.parameter_like, (a, b))
    is_rising = build.reshape(build.narrow(a, 0, 0, 1) < build.narrow(a, 0, 1, 1), ())
    return control.cond(is_rising, {x: a, y: b}, [[x * y], [x - y]])[0]


def composite(a, b):
    x, y = map(control.parameter_like, (a, b))
    return Inline([x, y], (x * y).apply(Op.SIN)).of([a, b])


def product_with_rule(a, b):
    return with_gradient(a * b, [a, b], lambda g, _, a, b: [g * b, g * a])


# These have no adjoint of their own.
THROUGH_RULES = [
    sample(Op.RESULT, running_products, (3,), (4, 3), (3,)),
    sample(Op.RESULT, branching, (3,), (3,)),
    sample(Op.CALL, composite, (3,), (3,)),
    sample(Op.CUSTOM_GRADIENT, product_with_rule, (3,), (3,)),
]

INTEGERS = [np.array([5, -3, 2, 12]), np.array([1, 0, 2, 3])]

NOT_DIFFERENTIABLE = [
    *(elementwise(op, (-5, 5)) for op in named("FLOOR CEIL ROUND TRUNC")),
    *(
        Sample(op, lambda a, b, op=op: a.apply(op, b), INTEGERS)
        for op in named("AND OR XOR SHL SHR LT LE EQ NE")
    ),
    viewing(Op.CAST, build.cast, (3,), DType.I32),
    viewing(Op.BITCAST, build.bitcast, (3,), DType.I64),
    sample(Op.DETACH, build.detach, (3,)),
    sample(Op.CALL, lambda x: build.call("argsort", [x], x.shape, DType.I64, 0), (4, 2)),
    Sample(
        Op.GATHER, lambda x, at: build.gather(x, at, 1), [np.eye(2, 3, 0, int), np.array(REPEATED)]
    ),
    Sample(Op.SCATTER, lambda x, at: build.scatter(x, at, x, 0, Op.ADD), INTEGERS),
]
