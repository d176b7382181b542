"""Bad arguments are refused with the op's name, the values and a remedy."""

import math
import operator

import numpy as np
import pytest

import zyxc
from zyxc import DType, DTypeError, ShapeError, Tape, Tensor

X, WHOLE = Tensor.ones(2, 3), Tensor([1, 2, 3])

REFUSED = [
    (lambda: X + Tensor.ones(4), ShapeError, r"add cannot broadcast \(2, 3\) with \(4,\)"),
    (lambda: X * [1, 2, 3], DTypeError, r"mul takes tensors.*got list; wrap"),
    (lambda: X + 1j, DTypeError, "got complex"),
    (lambda: X & X, DTypeError, "not defined on F32"),
    (lambda: ~X, DTypeError, "logical_not"),
    (lambda: (X > 0) - (X > 0), DTypeError, "sub is not defined on Bool"),
    (lambda: WHOLE**-1, DTypeError, "pow: I64 to the power -1"),
    (lambda: WHOLE // 0, ZeroDivisionError, "floor_divide"),
    (lambda: WHOLE // 2**64, DTypeError, "floor_divide: I64 holds"),
    (lambda: WHOLE + 2**64, DTypeError, "add: I64 holds"),
    (lambda: WHOLE.add(WHOLE, alpha=0.5), DTypeError, "alpha=0.5"),
    (lambda: (WHOLE % (WHOLE - 1)).numpy(), ZeroDivisionError, "remainder"),
    (lambda: X.div(2, rounding_mode="up"), ValueError, "'up'; use None"),
    (lambda: X.gelu("fast"), ValueError, "'fast'; use 'none'"),
    (lambda: X.softplus(beta=None), DTypeError, "softplus got None"),
    (lambda: X.flip(0, dims=1), DTypeError, "give one"),
    (lambda: X.glu(), ShapeError, "odd"),
    (lambda: X.prelu(Tensor.ones(2)), ShapeError, "3 channels"),
    (lambda: X.clamp(), ValueError, "give min, max or both"),
    (lambda: Tensor.where(X, X, X), DTypeError, "Bool condition, got F32"),
    (lambda: WHOLE.masked_fill(WHOLE > 1, math.inf), DTypeError, "I64 holds"),
    (lambda: X.masked_fill(X > 0, X), ShapeError, "use Tensor.where"),
    (lambda: X.bitcast(DType.I64), DTypeError, "one size"),
    (lambda: X.to("abacus"), zyxc.BackendError, "abacus"),
    (lambda: X.to(np.complex64), DTypeError, "not an element type"),
    (lambda: X.sum(2), IndexError, "sum: dim 2 is out of range for 2 axes; use -2 to 1"),
    (lambda: X.sum(2), ShapeError, "dim 2"),
    (lambda: X.sum((0, -2)), ShapeError, "twice"),
    (lambda: X.sum(0.5), DTypeError, "needs an integer, got 0.5"),
    (lambda: X.argmax((0, 1)), DTypeError, "needs an integer"),
    (lambda: WHOLE.mean(), DTypeError, r"mean needs a float dtype, got I64; cast with \.float"),
    (lambda: Tensor.ones(2, 0).max(1), ShapeError, "no element"),
    (lambda: Tensor.ones(0).argmax(), ShapeError, "no element"),
    (lambda: X.norm("nuc"), ValueError, "'nuc'"),
    (lambda: X.topk(4), ShapeError, "use k from 0 to 3"),
    (lambda: X.reshape(4, -1), ShapeError, r"6 elements of \(2, 3\) as \(4, -1\)"),
    (lambda: X.reshape(-1, -1), ShapeError, "reshape"),
    (lambda: X.reshape(-2, -3), ShapeError, "reshape"),
    (lambda: Tensor.ones(0).reshape(0, -1), ShapeError, "reshape"),
    (lambda: X.expand(4, 3), ShapeError, "broadcast"),
    (lambda: X.expand(-1, 2, 3), ShapeError, "expand"),
    (lambda: X.permute(0), ShapeError, "each axis"),
    (lambda: X.narrow(1, 2, 2), IndexError, "narrow"),
    (lambda: X.split([1, 1], 1), ShapeError, "add up to 3"),
    (lambda: X.split(0), ShapeError, "above zero"),
    (lambda: X.chunk(0), ShapeError, "at least one"),
    (lambda: X.repeat(2), ShapeError, "every axis"),
    (lambda: X.repeat_interleave(-1), ShapeError, "0 or more"),
    (lambda: X.pad((1,)), ShapeError, "pair"),
    (lambda: X.pad((-2, -2)), ShapeError, "crop less"),
    (lambda: X.pad((3, 0), "reflect"), ShapeError, "needs 4 elements"),
    (lambda: X.pad((1, 1), "reflect", 2.0), ValueError, "value=2.0"),
    (lambda: X.pad((1, 1), "mirror"), ValueError, "'mirror'"),
    (lambda: Tensor.cat([]), ShapeError, "empty list"),
    (lambda: Tensor.cat(X, X), DTypeError, "list of tensors"),
    (lambda: Tensor.cat([X, X.T]), ShapeError, r"\(2, 3\) and \(3, 2\)"),
    (lambda: Tensor.cat([X, WHOLE]), ShapeError, "number of axes"),
    (lambda: Tensor.stack([X, X.T]), ShapeError, "equal shapes"),
    (lambda: WHOLE.tril(), ShapeError, "at least 2 axes"),
    (lambda: X[2], IndexError, "index 2 is out of range for an axis of size 2"),
    (lambda: X[0, 0, 0], IndexError, "too many indices"),
    (lambda: X[..., ...], IndexError, "one ellipsis"),
    (lambda: X[[0, -3]], IndexError, "index -3"),
    (lambda: X[Tensor([0, 2**32])], IndexError, "index 4294967296"),
    (lambda: X[WHOLE + 0].numpy(), IndexError, "index 3"),
    (lambda: X[[0, 1], [0, 1, 2]], IndexError, "broadcast"),
    (lambda: X[WHOLE > 1], IndexError, r"mask of shape \(3,\)"),
    (lambda: X[0.5], DTypeError, "integer indices"),
    (lambda: X["a"], DTypeError, "integer indices"),
    (lambda: X[X], DTypeError, "integer indices"),
    (lambda: X[::0], DTypeError, "step"),
    (lambda: X.gather(1, Tensor([[-1]])), IndexError, "gather: index -1"),
    (lambda: X.gather(1, Tensor([[0]] * 3)), ShapeError, "no larger"),
    (lambda: X.scatter(1, Tensor([[0]]), X.double()), DTypeError, "F64 into F32"),
    (lambda: X.scatter_reduce(1, Tensor([[0]]), X, "prod"), ValueError, "'prod'"),
    (lambda: X.index_add(0, Tensor([0]), X), ShapeError, r"the shape \(1, 3\)"),
    (lambda: X.index_put(0, Tensor.ones(2)), ShapeError, "broadcast"),
    (lambda: WHOLE.one_hot(3), IndexError, "one_hot: index 3"),
    (lambda: operator.setitem(X, 0, 1), TypeError, "index_put"),
    (lambda: X.add_(1), AttributeError, "assign"),
    (lambda: X.backward(), AttributeError, "tape.gradient"),
    (lambda: X.uniform_(0, 1), TypeError, "assign"),
    (lambda: iter(Tensor(1.0)), TypeError, "scalar"),
    (lambda: Tensor.zeros(2, -1), ShapeError, "0 or more"),
    (lambda: Tensor.zeros(2.0), DTypeError, "zeros needs an integer"),
    (lambda: Tensor.full((2,), 300, DType.U8), DTypeError, "not 300"),
    (lambda: Tensor.arange(0, 5, -1), ShapeError, "steps of -1"),
    (lambda: Tensor.arange(300, dtype=DType.U8), DTypeError, "not 299"),
    (lambda: Tensor.linspace(0, 300, 3, DType.U8), DTypeError, "linspace: U8 holds"),
    (lambda: Tensor([1, 2**63]), DTypeError, "do not all fit in I64"),
    (lambda: WHOLE.byte().clamp(min=300), DTypeError, "clamp: U8 holds 0 to 255, not 300"),
    (lambda: WHOLE.byte().minimum(-1), DTypeError, "minimum: U8 holds"),
    (lambda: WHOLE.byte().fmax(300), DTypeError, "fmax: U8 holds"),
    (lambda: Tensor.randint(0, 5000, (2,), DType.F16), DTypeError, "to 2048, not 4999"),
    (lambda: Tensor.randperm(300, DType.BF16), DTypeError, "to 256, not 299"),
    (lambda: X.amax(1).values, AttributeError, "argmax and argmin"),
    (lambda: X.batch_norm(np.ones(3), np.ones(3), training=True), DTypeError, "wrap each"),
    (lambda: Tensor.rand(2, dtype=DType.I32), DTypeError, "randint"),
    (lambda: Tensor.randint(3, 3, (2,)), ValueError, "low less than high"),
    (lambda: X.dropout(1.5), ValueError, "p=1.5"),
    (lambda: (X * 2).bernoulli().numpy(), ValueError, "outside 0 to 1"),
    (lambda: (-X).multinomial(1).numpy(), ValueError, "softmax"),
    (lambda: Tensor([1.0, 0]).multinomial(2).numpy(), ValueError, "at least 2 above zero"),
    (lambda: X.multinomial(4), ShapeError, "replacement=True"),
    (lambda: zyxc.manual_seed(0.5), DTypeError, "integer"),
    (lambda: zyxc.from_dlpack([1]), DTypeError, "__dlpack__"),
]


@pytest.mark.parametrize(("call", "error", "words"), REFUSED, ids=[case[2] for case in REFUSED])
def test_bad_arguments_are_refused(call, error, words):
    with pytest.raises(error, match=words):
        call()


@pytest.mark.parametrize(
    ("op", "bad", "error"),
    [
        (lambda at: WHOLE[at], 3, IndexError),
        (lambda at: WHOLE[at], -4, IndexError),
        (lambda at: WHOLE[at], 2**32, IndexError),
        (lambda at: WHOLE.gather(0, at), -1, IndexError),
        (lambda at: WHOLE.scatter_add(0, at, WHOLE), 3, IndexError),
        (lambda at: at.one_hot(3), 3, IndexError),
        (lambda at: 6 // at, 0, ZeroDivisionError),
    ],
)
def test_a_replay_checks_its_own_values(backend, op, bad, error):
    at = Tensor([1, 2])
    with Tape(at) as tape:
        step = tape.freeze([op(at)])
    with pytest.raises(error, match=str(bad) if error is IndexError else "zero"):
        step.replay([Tensor([1, bad])])
    assert step.replay([Tensor([2, 1])])[0].tolist() == op(Tensor([2, 1])).tolist()
