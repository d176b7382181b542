"""Bad input to a functional op gets an error that names the op and what it got."""

import numpy as np
import pytest

import zyxc
from zyxc import DType, DTypeError, LinAlgError, ShapeError, Tensor, einsum, linalg

ones = Tensor.ones


def whole(*shape):
    return Tensor.ones(shape, dtype=DType.I64)


def attend(query, key, value, *arguments):
    return ones(query).scaled_dot_product_attention(ones(key), ones(value), *arguments)


REFUSALS = [
    (lambda: ones(2, 3) @ ones(4, 5), ShapeError, r"matmul.*\(2, 3\) by \(4, 5\).*3 and 4"),
    (lambda: ones(2, 1, 1) @ ones(3, 1, 1), ShapeError, r"matmul.*\(2,\) with \(3,\)"),
    (lambda: ones(2) @ Tensor(1.0), ShapeError, "matmul.*scalar"),
    (lambda: ones(2) @ whole(2), DTypeError, "matmul.*F32 and I64"),
    (lambda: ones(2) @ [1.0, 2.0], DTypeError, "matmul.*list"),
    (lambda: ones(2).mm(ones(2, 2)), ShapeError, r"mm.*2 and 2 axes, got \(2,\)"),
    (lambda: ones(1, 2, 2).bmm(ones(3, 2, 2)), ShapeError, "bmm needs equal batch"),
    (lambda: whole(1).addmm(whole(1, 1), whole(1, 1), alpha=0.5), DTypeError, "addmm.*alpha=0.5"),
    (lambda: ones(2, 3).linear(ones(3, 4)), ShapeError, r"linear.*\(2, 3\) and \(3, 4\)"),
    (lambda: ones(2, 3).linear(ones(4, 3), ones(3)), ShapeError, r"linear.*bias.*\(3,\)"),
    (lambda: einsum("ij,jk", ones(2, 3), ones(4, 5)), ShapeError, r"einsum.*'j'.*\(4, 5\)"),
    (lambda: einsum("ii", ones(1, 3)), ShapeError, "einsum.*'i'"),
    (lambda: einsum("i,j", ones(2)), ShapeError, "einsum.*2 operands, got 1"),
    (lambda: einsum("i", ones(2, 2)), ShapeError, "einsum.*has 2"),
    (lambda: einsum("i->j", ones(2)), ShapeError, "einsum.*'j' in the result"),
    (lambda: einsum("i..j", ones(2, 2)), ShapeError, "einsum.*only letters"),
    (lambda: einsum(ones(2), [0]), DTypeError, "einsum needs an equation"),
    (lambda: ones(2).softmax(1), IndexError, "softmax: dim 1"),
    (lambda: whole(2).softmax(0), DTypeError, "softmax.*I64"),
    (lambda: ones(5, 5).conv2d(ones(1, 1, 3, 3)), ShapeError, r"conv2d.*height.*\(5, 5\)"),
    (lambda: ones(1, 5, 5, 3).conv2d(ones(4, 3, 3, 3)), ShapeError, "conv2d.*3 input.*has 5"),
    (lambda: ones(1, 2).conv1d(ones(1, 1, 3)), ShapeError, "conv1d.*spans 3.*size 2"),
    (lambda: ones(1, 5).conv1d(ones(1, 1, 3), stride=0), ShapeError, "conv1d: stride.*0"),
    (lambda: ones(1, 5).conv1d(ones(1, 1, 3), padding=(1, 1)), ShapeError, "conv1d: padding"),
    (lambda: ones(1, 5).conv1d(ones(1, 1, 3), None, 2, "same"), ShapeError, "'same'.*stride"),
    (lambda: ones(1, 5).conv1d(ones(1, 1, 3), padding="full"), ValueError, "conv1d.*'full'"),
    (lambda: ones(2, 5).conv1d(ones(3, 1, 3), groups=2), ShapeError, "conv1d: groups"),
    (lambda: ones(1, 5).conv1d(ones(2, 1, 3), ones(1)), ShapeError, r"bias of shape \(2,\)"),
    (lambda: ones(1, 5).conv_transpose1d(ones(1, 1, 3), None, 2, 0, 2), ShapeError, "output_pad"),
    (lambda: ones(1, 1).conv_transpose1d(ones(1, 1, 1), padding=1), ShapeError, "no output"),
    (lambda: ones(1, 5).max_pool1d(2, padding=2), ShapeError, "max_pool1d.*half"),
    (lambda: ones(1, 5, 5).avg_pool2d(2.5), ShapeError, "avg_pool2d: kernel_size.*2.5"),
    (lambda: ones(1, 5, 5).avg_pool2d(2, divisor_override=0), ValueError, "divisor_override"),
    (lambda: ones(1, 0).adaptive_avg_pool1d(2), ShapeError, "adaptive_avg_pool1d.*empty"),
    (lambda: ones(1, 1, 2).interpolate(4, 2), ValueError, "exactly one of size"),
    (lambda: ones(1, 1, 2).interpolate(4, mode="bilinear"), ShapeError, "'bilinear'.*2 spatial"),
    (lambda: ones(1, 1, 2).interpolate(4, align_corners=True), ValueError, "no align_corners"),
    (lambda: ones(1, 1, 2).interpolate(1, antialias=True), ValueError, "antialias"),
    (lambda: ones(1, 1, 2).interpolate(scale_factor=0.1), ShapeError, "scale_factor.*0.1"),
    (lambda: ones(2, 3).layer_norm(2), ShapeError, r"layer_norm.*\(2,\) for \(2, 3\)"),
    (lambda: ones(2, 3).rms_norm(3, ones(1)), ShapeError, r"rms_norm.*weight.*\(3,\)"),
    (lambda: ones(2, 3).group_norm(2), ShapeError, "group_norm.*3 channels"),
    (lambda: ones(2, 3).batch_norm(None, None), ValueError, "batch_norm.*running_mean"),
    (lambda: ones(1, 3).batch_norm(None, None, training=True), ShapeError, "more than one"),
    (lambda: Tensor([3]).embedding(ones(3, 2)), IndexError, "embedding: index 3"),
    (lambda: ones(1).embedding(ones(3, 2)), DTypeError, "embedding.*F32"),
    (lambda: whole(1).embedding(ones(3, 2), 3), IndexError, "padding_idx 3"),
    (lambda: ones(2, 3).rotary_embedding(), ShapeError, "rotary_embedding.*even"),
    (lambda: attend((2, 3), (2, 4), (2, 4)), ShapeError, r"attention.*\(2, 3\), \(2, 4\)"),
    (lambda: attend((4, 1, 1), (2, 1, 1), (2, 1, 1)), ShapeError, "enable_gqa=True"),
    (lambda: attend((2, 1), (2, 1), (2, 1), ones(3, 3)), ShapeError, r"mask.*\(3, 3\)"),
    (lambda: attend((2, 1), (2, 1), (2, 1), whole(2, 2)), DTypeError, "attn_mask, got I64"),
    (lambda: ones(2, 3).cross_entropy(Tensor([0, 3])), IndexError, "cross_entropy: index 3"),
    (lambda: ones(2, 3).nll_loss(Tensor([0, -1])), IndexError, "nll_loss: index -1"),
    (lambda: ones(2, 3).cross_entropy(whole(2, 1)), ShapeError, r"labels of shape \(2,\)"),
    (lambda: ones(2, 3).cross_entropy(ones(2)), ShapeError, "cast class indices"),
    (lambda: ones(3).cross_entropy(ones(3), label_smoothing=2), ValueError, "label_smoothing"),
    (lambda: ones(2).mse_loss(ones(2), reduction="avg"), ValueError, "mse_loss.*'avg'"),
    (lambda: ones(2).huber_loss(ones(2), delta=0), ValueError, "delta"),
    (lambda: ones(2, 1).binary_cross_entropy(ones(2)), ShapeError, r"\(2, 1\) and \(2,\)"),
    (lambda: ones(2, 1, 3).ctc_loss(whole(1, 1), [2, 2], [1]), ShapeError, "input_lengths"),
    (lambda: linalg.det(ones(2, 3)), ShapeError, r"det needs square.*\(2, 3\)"),
    (lambda: linalg.inv(whole(2, 2)), DTypeError, "inv.*I64"),
    (lambda: linalg.solve(ones(2, 2), ones(3)), ShapeError, r"solve.*2 rows.*\(3,\)"),
    (lambda: linalg.eigh(ones(2, 2), "X"), ValueError, "UPLO"),
]


@pytest.mark.parametrize(("call", "error", "message"), REFUSALS, ids=[row[2] for row in REFUSALS])
def test_refused_at_once(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_loss_warns_when_it_broadcasts():
    with pytest.warns(UserWarning, match=r"mse_loss.*\(2, 1\).*\(2,\).*\(2, 2\)") as caught:
        loss = Tensor([[0.0], [1.0]]).mse_loss(Tensor([0.0, 1.0]))
    assert loss.item() == 0.5
    assert caught[0].filename == __file__


def diagonals(*rows):
    return np.stack([np.diag(np.float32(row)) for row in rows])


GOOD = diagonals([1, 1, 1], [1, 2, 3])
INDEFINITE = diagonals([1, 1, 1], [1, -1, 1])
SINGULAR = diagonals([1, 1, 1], [1, 0, 1])
NOT_A_NUMBER = diagonals([1, 1, 1], [1, 1, np.nan])
LOPSIDED = np.float32([np.eye(3), [[1e6, 0, 0], [0, 1, 2], [0, 0, 1]]])
NAN_ABOVE = np.float32([[[1, 0, np.nan], [0, 1, 0], [0, 0, 1]], np.eye(3)])


def cholesky_gradient(x):
    with zyxc.Tape() as tape:
        return tape.gradient(linalg.cholesky(x), [x])[0]


def ctc(targets, input_lengths, target_lengths):
    return ones(2, 1, 3).ctc_loss(targets, input_lengths, target_lengths)


FAILURES = [
    (lambda y: ones(2, 3).cross_entropy(y), [0, 1], [-100, 7], IndexError, "index 7.*size 3"),
    (lambda ids: ids.embedding(ones(3, 2)), [0], [-1], IndexError, "embedding: index -1"),
    (lambda x: x.binary_cross_entropy(ones(1)), [0.5], [1.5], ValueError, "input.*got 1.5"),
    (lambda y: ones(1).binary_cross_entropy(y), [1.0], [np.nan], ValueError, "target.*got nan"),
    (lambda n: ctc(whole(1, 1), n, [1]), [2], [3], ValueError, "input_lengths.*to 2, got 3"),
    (lambda n: ctc(whole(1, 1), [2], n), [1], [2], ValueError, "target_lengths.*to 1, got 2"),
    (lambda y: ctc(y, [2], [1]), [[1, 9]], [[3, 9]], IndexError, "ctc_loss: index 3"),
    (linalg.cholesky, GOOD, INDEFINITE, LinAlgError, "batch element 1 pivot 1.*order 2"),
    (linalg.cholesky, GOOD, NOT_A_NUMBER, LinAlgError, "batch element 1 pivot 2"),
    (cholesky_gradient, GOOD, SINGULAR, LinAlgError, "batch element 1 pivot 1"),
    (linalg.inv, GOOD, SINGULAR, LinAlgError, "inv.*batch element 1 is singular"),
    (lambda x: linalg.solve(x, ones(3)), GOOD, SINGULAR, LinAlgError, "solve.*element 1"),
    (linalg.eigvalsh, GOOD, NOT_A_NUMBER, LinAlgError, "eigvalsh.*batch element 1"),
    (lambda x: linalg.eigh(x)[1], GOOD, NOT_A_NUMBER, LinAlgError, "eigh.*batch element 1"),
    (
        lambda x: linalg.eigh(x)[0],
        [[1.0, 2.0], [2.0, 1.0]],
        [[1.0, 2.0], [0.0, 1.0]],
        LinAlgError,
        "eigh needs symmetric.*by up to 2.0.*UPLO",
    ),
    (linalg.eigvalsh, GOOD, LOPSIDED, LinAlgError, "eigvalsh needs symmetric.*element 1.*to 2.0"),
    (linalg.cholesky, GOOD, LOPSIDED, LinAlgError, "cholesky needs symmetric.*element 1.*to 2.0"),
    (cholesky_gradient, GOOD, NAN_ABOVE, LinAlgError, "symmetric.*element 0.*to nan"),
]


@pytest.mark.parametrize(
    ("function", "good", "bad", "error", "message"), FAILURES, ids=[row[4] for row in FAILURES]
)
def test_bad_values_raise_eagerly_and_on_replay(function, good, bad, error, message, backend):
    with pytest.raises(error, match=message):
        function(Tensor(bad)).numpy()
    x = Tensor(good)
    with zyxc.Tape() as tape:
        step = tape.freeze([function(x)], inputs=[x])
    with pytest.raises(error, match=message):
        step.replay([Tensor(bad)])
    np.testing.assert_allclose(step.replay([x])[0].numpy(), function(x).numpy(), atol=1e-6)


@pytest.mark.parametrize("dtype", [DType.BF16, DType.F16, DType.F32, DType.F64])
def test_a_matrix_that_only_rounding_made_asymmetric_passes(dtype):
    basis = np.linalg.qr(np.random.default_rng(0).standard_normal((20, 20), np.float32)).Q
    spectrum = np.linspace(1, 30, 20, dtype=np.float32)
    matrix = basis * spectrum @ basis.T
    assert (matrix != matrix.T).any()
    values = linalg.eigvalsh(Tensor(matrix, dtype))
    np.testing.assert_allclose(values.float().numpy(), spectrum, atol=0.2)
    root = linalg.cholesky(Tensor(matrix, dtype)).float()
    np.testing.assert_allclose((root @ root.T).numpy(), matrix, atol=0.3)
