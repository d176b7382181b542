import itertools
import operator

import numpy as np
import pytest
import torch

from tests.ops.harness import torch_dtype
from zyxc import DType, DTypeError, Tensor

# PyTorch promotes no wider unsigned type with other integers.
SHARED = [dtype for dtype in DType if dtype not in (DType.U16, DType.U32, DType.U64)]
OPERANDS = [*itertools.product([(2,), ()], SHARED), True, 2, 2.5]


def pair(operand):
    if not isinstance(operand, tuple):
        return operand, operand
    shape, dtype = operand
    return Tensor.ones(shape, dtype=dtype), torch.ones(shape, dtype=torch_dtype(dtype))


@pytest.mark.parametrize(
    "op",
    [operator.add, operator.mul, operator.truediv, operator.floordiv, operator.pow, operator.lt],
)
def test_every_pair_of_operands_promotes_as_in_pytorch(op):
    compared = 0
    for left, right in itertools.product(OPERANDS[:-3], OPERANDS):
        (a, torch_a), (b, torch_b) = pair(left), pair(right)
        try:
            expected = op(torch_a, torch_b)
        except RuntimeError:
            continue
        found = op(a, b)
        assert torch_dtype(found.dtype) == expected.dtype, (left, right)
        assert found.double().tolist() == pytest.approx(expected.double().tolist(), rel=1e-2)
        compared += 1
    assert compared > 400


@pytest.mark.parametrize(
    ("left", "right", "joint"),
    [
        (DType.U16, DType.U32, DType.U32),
        (DType.U16, DType.I8, DType.I32),
        (DType.U32, DType.I32, DType.I64),
        (DType.U64, DType.Bool, DType.U64),
        (DType.U64, DType.F16, DType.F16),
    ],
)
def test_wide_unsigned_types_promote_to_a_type_that_holds_both(left, right, joint):
    assert (Tensor.ones(2, dtype=left) + Tensor.ones(2, dtype=right)).dtype is joint


def test_u64_does_not_mix_with_signed_integers():
    with pytest.raises(DTypeError, match="U64 and I8"):
        Tensor.ones(2, dtype=DType.U64) + Tensor.ones(2, dtype=DType.I8)


@pytest.mark.parametrize("dtype", [DType.U16, DType.U32, DType.U64])
def test_wide_unsigned_arithmetic_matches_numpy(dtype):
    array = np.array([0, 7, dtype.bounds[1]], dtype.numpy)
    for op in (operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod):
        np.testing.assert_array_equal(op(Tensor(array), 3).numpy(), op(array, 3), strict=True)
    assert Tensor(array).argmax().item() == 2
    assert Tensor(array).sort(descending=True).values.tolist() == array[::-1].tolist()


def test_a_scalar_beyond_an_integer_type_does_not_wrap_in_comparisons():
    x = Tensor([0, 44, 255], DType.U8)
    assert (x < 300).all() and (x > -1).all() and not (x == 300).any()
    assert x.clamp(-5, 300).tolist() == [0, 44, 255]


@pytest.mark.parametrize("op", [operator.sub, operator.truediv, operator.lt, operator.eq])
@pytest.mark.parametrize("other", [np.float32([4, 2]), np.float32(4), np.int64(4), np.array(4.0)])
def test_numpy_operands_work_on_either_side(op, other):
    array = np.float32([4, 8])
    for found, expected in [
        (op(Tensor(array), other), op(array, other)),
        (op(other, Tensor(array)), op(other, array)),
    ]:
        assert isinstance(found, Tensor) and found.dtype in (DType.F32, DType.Bool)
        assert found.tolist() == expected.tolist()


def test_an_array_operand_is_copied():
    array, rows = np.float32([1, 2]), np.array([1])
    total, chosen = Tensor.zeros(2) + array, Tensor(array)[rows]
    array[:], rows[:] = 9, 0
    assert (total.tolist(), chosen.tolist()) == ([1, 2], [2])
