"""A subroutine is the function that it stands for, traced once."""

import copy
import functools
import math

import pytest

from zyxc import DType, ShapeError, Tape, TapeError, Tensor, optim
from zyxc.graph.node import ancestors
from zyxc.graph.ops import LEAVES, MARKERS, Op
from zyxc.graph.program import Program
from zyxc.tensor.handle import wrap
from zyxc.tensor.tracing.subroutine import Subroutine, composite


def function(a, b, unused):
    shared = (a * b).softmax(0)
    return [shared * a, shared.log() - b.sum(), a]


def through(subroutine, function, *arguments):
    return list(map(wrap, subroutine.call(function, *arguments)))


def program_of(tensors):
    nodes = [tensor._node for tensor in tensors]
    return Program.capture([node for node in ancestors(nodes) if node.op is Op.DATA], nodes)


def test_it_gives_the_program_of_the_plain_call():
    arguments = Tensor([1.0, 2.0]), Tensor([3.0, 5.0]), Tensor(0)
    results = through(Subroutine(), function, *arguments)
    assert program_of(results) == program_of(function(*arguments))


def test_it_is_traced_once_for_each_signature():
    subroutine, traced = Subroutine(), []
    for dtype in (DType.F32, DType.F32, DType.F64):
        (y,) = through(subroutine, lambda x: traced.append(x.dtype) or [x + 1], Tensor(1, dtype))
        assert (y.item(), y.dtype) == (2, dtype)
    assert traced == [DType.F32, DType.F64]


def test_it_has_the_gradients_of_the_plain_call(backend):
    a, unused = Tensor([1.0, 2.0]), Tensor(0.0)

    def slopes(call):
        with Tape() as tape:
            first = tape.gradient(sum(y * y for y in call(function, a, a, unused)), [a, unused])
            second = tape.gradient(first[0].square(), [a])
            return Tensor.cat([y.reshape(-1) for y in tape.realize(first + second)], 0).tolist()

    traced = slopes(functools.partial(through, Subroutine()))
    assert traced == pytest.approx(slopes(lambda f, *xs: f(*xs)), rel=1e-4)


def test_an_optimizer_that_has_been_traced_can_be_copied():
    w, optimizer = Tensor([1.0]), optim.Adam(learning_rate=0.1)
    optimizer.update([w], [Tensor([1.0])])
    twin, its_optimizer = copy.deepcopy((w, optimizer))
    its_optimizer.update([twin], [Tensor([1.0])])
    assert [w.item(), twin.item()] == pytest.approx([0.9, 0.8])


def test_a_composite_op_and_each_of_its_gradients_is_one_node():
    x, weight = Tensor.randn(2, 4).realize(), Tensor.randn(4).realize()
    with Tape() as tape:
        slopes = tape.gradient(x.layer_norm(4, weight), [x, weight])
        ops = [node.op for node in ancestors(slope._node for slope in slopes)]
    assert [op for op in ops if op not in LEAVES | MARKERS] == [Op.CALL, Op.CALL]


def test_a_composite_op_is_traced_once_for_each_setting():
    traced = []

    @composite
    def scaled(x, factor=2):
        traced.append(factor)
        return x * factor

    x, factors = Tensor([3]), [1, 1.0, True, 0.0, -0.0]
    with Tape():
        found = [scaled(x, factor=factor) for factor in factors * 2]
    assert list(map(repr, traced)) == list(map(repr, factors))
    assert list(map(repr, found)) == [repr(x * factor) for factor in factors * 2]


def test_a_composite_op_adds_nothing_to_the_gradient_of_what_it_detaches():
    x = Tensor([1.0])
    with Tape() as tape:
        blocked = composite(lambda x: x.detach() * 2)(x)
        (slope,) = tape.gradient(blocked + x * -0.0, [x])
    assert math.copysign(1, slope.item()) == -1


def test_a_composite_op_reads_a_tensor_that_stands_for_a_number():
    x, eps = Tensor([1.0, 3.0]), Tensor(3.0)
    for deviation in (2, 3):
        eps.assign(deviation**2 - 1.0)
        with Tape() as tape:
            y = x.layer_norm(2, eps=eps)
            assert y.tolist() == pytest.approx([-1 / deviation, 1 / deviation])
            with pytest.raises(TapeError, match="read a value that depends on an input"):
                tape.freeze([y], inputs=[eps])


def test_a_composite_op_names_the_real_arguments_when_it_refuses_them():
    with Tape(), pytest.raises(ShapeError, match=r"stride .* got Tensor\(\[1, 2\]"):
        Tensor.ones(1, 1, 4, 4).conv2d(Tensor.ones(1, 1, 2, 2), stride=Tensor([1, 2]))
