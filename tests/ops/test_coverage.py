"""The tables leave no op out, and their harness notices a wrong answer."""

import operator

import pytest

import zyxc
from tests.ops.harness import Row, floats, run_eagerly, tables
from zyxc import Tensor
from zyxc.tensor.handle import Handle

# Hooks that Python and NumPy call, which compute nothing.
NOT_OPS = {"__array_priority__", "__getattr__", "__setitem__", "__static_attributes__"}
NOT_OPS |= {"requires_grad", "requires_grad_", "dynamic"}
AUGMENTED = [
    "add",
    "sub",
    "mul",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "and",
    "or",
    "xor",
    "lshift",
    "rshift",
    "matmul",
]


def public_ops():
    inherited = set(dir(Handle)) - {"__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__"}
    methods = {
        name
        for name in set(dir(Tensor)) - inherited - NOT_OPS
        if name.endswith("__") or not name.startswith("_")
    }
    return methods | {"einsum"} | {f"linalg.{name}" for name in zyxc.linalg.__all__}


def test_every_public_op_has_a_row():
    covered = {row.op for rows in tables().values() for row in rows}
    assert sorted(public_ops() - covered - {f"__i{name}__" for name in AUGMENTED}) == []


@pytest.mark.parametrize("name", AUGMENTED)
def test_an_augmented_assignment_gives_a_new_tensor(name):
    x, y = Tensor([[7, 5], [3, 9]]), Tensor([[2, 1], [3, 2]])
    result = getattr(operator, f"__i{name}__")(x, y)
    assert result.tolist() == getattr(operator, f"__{name}__")(x, y).tolist()
    assert x.tolist() == [[7, 5], [3, 9]]


@pytest.mark.parametrize(
    "wrong",
    [
        lambda x: x * 2.001,
        lambda x: (x * 2).detach(),
        lambda x: (x * 2).double(),
        lambda x: (x * 2)[None],
    ],
    ids=["value", "gradient", "dtype", "shape"],
)
def test_a_wrong_op_fails_its_row(wrong):
    row = Row("mul", floats(3), call=wrong, reference=lambda x: x * 2)
    with pytest.raises(AssertionError):
        row.check(run_eagerly(row))
