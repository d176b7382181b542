"""Fused ops that between them reach every part of the templates, and schedules drawn at random."""

import math

from tests.graph.inlining import primitives_of
from zyxc import DType, Tape
from zyxc.graph import build
from zyxc.graph.ops import Op
from zyxc.graph.program import Program
from zyxc.kernel.lower.fused_op import FusedOp
from zyxc.tensor.handle import node_of, view_of

CASES = {}


def case(name, function, *types, invariant=()):
    """Each type is a shape, with a dtype after it unless that is F32."""
    CASES[name] = function, types, invariant


def fused_op_of(name, chance=None):
    """Row-major, or with the axes of each argument in an order drawn from `chance`."""
    function, types, invariant = CASES[name]
    inputs = [
        build.placeholder(slot, tensor_type[:-1], tensor_type[-1])
        if tensor_type and isinstance(tensor_type[-1], DType)
        else build.placeholder(slot, tensor_type, DType.F32)
        for slot, tensor_type in enumerate(types)
    ]
    result = function(*inputs)
    outputs = result if isinstance(result, list) else [result]
    ranks = [len(node.shape) for node in (*inputs, *outputs)]
    layouts = [tuple(chance.sample(range(n), n) if chance else range(n)) for n in ranks]
    program = Program.capture(inputs, outputs, invariant=[inputs[slot] for slot in invariant])
    return FusedOp(program, tuple(layouts))


def random_schedule(template, chance):
    """Any legal point if one turns up, else one nearer and nearer to a guess."""
    guess = chance.choice(template.default_schedules)
    for attempt in range(200):
        schedule = {
            name: chance.choice(values) if chance.random() > attempt / 200 else guess[name]
            for name, values in template.space.items()
        }
        if canonical := template.canonicalize(schedule):
            return canonical
    return guess


def einsum(equation):
    left, right, result = equation.replace("->", ",").split(",")
    return lambda a, b: build.contract(a, left, b, right, result)


matmul = einsum("mk,kn->mn")


def total(x, *axes):
    return build.reduce(x, Op.ADD, axes)


def convolution(gradient_of=None, **options):
    def function(x, weight, *upstream):
        operands = [view_of(x), view_of(weight)]
        with Tape() as tape:
            result = operands[0].conv2d(operands[1], **options)
            if upstream:
                (result,) = tape.gradient(result * view_of(*upstream), [operands[gradient_of]])
            nodes = primitives_of([node_of(result)])
        return next(node for node in reversed(nodes) if node.op is Op.CONTRACT)

    return function


def layer(x, weight, bias, residual):
    product = matmul(x, weight)
    biased = product + build.expand(bias, product.shape)
    return [biased.apply(Op.MAX, 0) + residual, biased, product]


def softmax(x):
    peak = build.reduce(x, Op.MAX, [1])
    powers = (x - build.spread(peak, [1], x.shape)).apply(Op.EXP)
    return [powers / build.spread(total(powers, 1), [1], x.shape), peak]


def normalized(axis):
    def function(x, gain):
        centred = x - build.spread(total(x, axis) / x.shape[axis], [axis], x.shape)
        scale = 1 / (total(centred * centred, axis) + 1).apply(Op.SQRT)
        return [centred * build.spread(scale, [axis], x.shape) * gain, scale]

    return function


def pooled(x):
    padded = build.pad(build.pad(x, 1, 1, 1, -math.inf), 2, 1, 1, -math.inf)
    return build.reduce(build.window(build.window(padded, 1, 3, 2), 2, 3, 2), Op.MAX, [3, 4])


def rows_of(table, indices):
    shape = (*indices.shape, table.shape[1])
    return build.spread(indices, [1], shape)


F16, BF16, F64, I8, I32, I64, Bool = (
    DType[name] for name in ["F16", "BF16", "F64", "I8", "I32", "I64", "Bool"]
)

case("matmul", matmul, (37, 301), (301, 83))
case("matmul, right transposed", einsum("mk,nk->mn"), (67, 131), (35, 131))
case("matmul, left transposed", einsum("km,kn->mn"), (70, 19), (70, 130))
case("matmul, both transposed", einsum("km,nk->mn"), (33, 141), (17, 33))
case("matmul, even", matmul, (48, 128), (128, 64))
case("matmul, deep", matmul, (5, 4099), (4099, 3))
case("matmul, invariant right", einsum("mk,nk->mn"), (13, 150), (70, 150), invariant=[1])
case("matmul, invariant left", matmul, (45, 77), (77, 21), invariant=[0])
case("matmul, F64", matmul, (11, 67, F64), (67, 21, F64))
case("matmul, I32", matmul, (9, 20, I32), (20, 19, I32))
case("matmul, BF16", matmul, (9, 70, BF16), (70, 35, BF16))
case("batched", einsum("bhmk,bhnk->bhmn"), (2, 3, 13, 9), (2, 3, 19, 9))
case("two summed axes", einsum("bkm,bkn->mn"), (5, 29, 14), (5, 29, 37))
case("matrix by vector", einsum("mk,k->m"), (37, 131), (131,))
case("vector by matrix", einsum("k,kn->n"), (131,), (131, 37))
case("outer product", einsum("m,n->mn"), (21,), (37,))
case("layer", layer, (23, 140), (140, 51), (51,), (23, 51))
case("prologue", lambda a, b: matmul(a.apply(Op.TANH), b * b), (14, 75), (75, 33))
case(
    "padded operands",
    lambda a, b: matmul(build.pad(a, 1, 2, 3, 1), build.pad(b, 1, 1, 2, step=2)),
    (15, 20),
    (25, 11),
)
case(
    "joined operands",
    lambda a, b, c, d: matmul(build.concat([a, b], 1), build.concat([c, d], 1)),
    *[(9, 13), (9, 22), (35, 7), (35, 30)],
)
_IMAGE, _KERNEL = (2, 5, 9, 11), (19, 5, 3, 3)
case("convolution", convolution(padding=1), _IMAGE, _KERNEL)
case("convolution, strided", convolution(stride=2, dilation=2), _IMAGE, _KERNEL, invariant=[1])
case("convolution, grouped", convolution(groups=2, padding=1), (1, 6, 7, 8), (10, 3, 3, 2))
case(
    "convolution, depthwise, packed",
    convolution(groups=19, padding=1, stride=2),
    (2, 19, 7, 8),
    (19, 1, 3, 3),
    invariant=(1,),
)
case("convolution, depthwise", convolution(groups=5, padding=1), _IMAGE, (5, 1, 3, 3))
case("convolution's input gradient", convolution(0), _IMAGE, _KERNEL, (2, 19, 7, 9))
case("convolution's weight gradient", convolution(1, padding=1), _IMAGE, _KERNEL, (2, 19, 9, 11))

case("elementwise", lambda a, b: [(a * b).apply(Op.EXP) + a, a * b], (7, 331), (7, 331))
case("scalar", lambda a: a + 1, ())
case(
    "broadcast",
    lambda a, b: build.expand(a, (5, 7, 3)) - build.expand(b, (5, 7, 3)),
    (5, 1, 3),
    (7, 1),
)
case(
    "select",
    lambda c, a, b: [build.where(c & (a < b), a, b), a < b],
    (77, Bool),
    (77, F16),
    (77, F16),
)
case("casts", lambda a, b: build.cast(a, F64) * build.cast(b, F64), (3, 45, I8), (3, 45, BF16))
case("counting", lambda a: (a + build.iota(a.shape, 1, I64)).apply(Op.DIV, 3), (5, 23, I64))
case("softmax", softmax, (13, 131))
case("softmax of short rows", softmax, (67, 3))
case("norm of rows", normalized(1), (9, 70), (9, 70))
case("norm of columns", normalized(0), (70, 37), (70, 37))
case("column sums", lambda x: total(x, 0), (1031, 21))
case("channel sums", lambda x: total(x * x, 0, 2), (7, 5, 53))
case("long sum", lambda x: total(x, 0), (70_001,))
case("sum of halves", lambda x: total(x, 1), (3, 300, F16))
case("sum of bytes", lambda x: total(x, 1), (5, 99, I8))
case("product", lambda x: build.reduce(x, Op.MUL, [1]), (19, 6, F64))
case("any", lambda x: build.reduce(x < -0.9, Op.MAX, [1]), (41, 9))
case("pooling", pooled, (3, 9, 37))
case("transpose", lambda x: build.permute(x, [2, 0, 1]), (3, 35, 41))
case("regroup", lambda x: build.reshape(build.permute(x, [1, 0]), (21, 10)), (6, 35))
case("flip and stride", lambda x: build.narrow(build.flip(x, 1), 1, 1, 20, 3), (4, 67))
case("pad", lambda x: build.pad(1 / x, 1, 3, 18, step=2), (5, 21))
case("join", lambda a, b: build.concat([a, -b, a], 1), (4, 19), (4, 5))
case("gather rows", lambda t, i: build.gather(t, rows_of(t, i), 0), (11, 37), (23, I32))
case("gather and sum", lambda t, i: total(build.gather(t, i, 1), 1), (9, 13), (9, 35, I64))
case(
    "scatter rows",
    lambda t, i, u: build.scatter(t, rows_of(t, i), u, 0, Op.ADD),
    *[(11, 37), (23, I32), (23, 37)],
)
case("scatter", lambda t, i, u: build.scatter(t, i, u, 1, None), (9, 13), (9, 35, I64), (9, 35))
case("scan of rows", lambda x: build.scan(x, Op.ADD, 1), (19, 45))
case("scan of columns", lambda x: build.scan(x, Op.MAX, 0), (19, 45, I32))
case("scan of one long row", lambda x: build.scan(x, Op.ADD, 0), (3001,))
case("even softmax", softmax, (12, 256))
case("even column sums", lambda x: total(x, 0), (600, 24))
case("even transposed matmul", einsum("km,nk->mn"), (96, 72), (40, 96))
