"""A subroutine is the function that it stands for, traced once."""

import copy

import pytest

from zyxc import DType, Tape, Tensor, optim
from zyxc.graph.node import ancestors
from zyxc.graph.ops import Op
from zyxc.graph.program import Program
from zyxc.tensor.subroutine import Subroutine


def function(a, b, unused):
    shared = (a * b).softmax(0)
    return [shared * a, shared.log() - b.sum(), a]


def program_of(tensors):
    nodes = [tensor._node for tensor in tensors]
    return Program.capture([node for node in ancestors(nodes) if node.op is Op.DATA], nodes)


def test_it_gives_the_program_of_the_plain_call():
    arguments = Tensor([1.0, 2.0]), Tensor([3.0, 5.0]), Tensor(0)
    assert program_of(Subroutine().call(function, *arguments)) == program_of(function(*arguments))


def test_it_is_traced_once_for_each_form():
    subroutine, traced = Subroutine(), []
    for dtype in (DType.F32, DType.F32, DType.F64):
        (y,) = subroutine.call(lambda x: traced.append(x.dtype) or [x + 1], Tensor(1, dtype))
        assert (y.item(), y.dtype) == (2, dtype)
    assert traced == [DType.F32, DType.F64]


def test_it_has_the_gradients_of_the_plain_call(backend):
    a, unused = Tensor([1.0, 2.0]), Tensor(0.0)

    def slopes(call):
        with Tape() as tape:
            first = tape.gradient(sum(y * y for y in call(function, a, a, unused)), [a, unused])
            second = tape.gradient(first[0].square(), [a])
            return Tensor.cat([y.reshape(-1) for y in tape.realize(first + second)], 0).tolist()

    assert slopes(Subroutine().call) == pytest.approx(slopes(lambda f, *xs: f(*xs)), rel=1e-4)


def test_an_optimizer_that_has_been_traced_can_be_copied():
    w, optimizer = Tensor([1.0]), optim.Adam(learning_rate=0.1)
    optimizer.update([w], [Tensor([1.0])])
    twin, its_optimizer = copy.deepcopy((w, optimizer))
    its_optimizer.update([twin], [Tensor([1.0])])
    assert [w.item(), twin.item()] == pytest.approx([0.9, 0.8])
