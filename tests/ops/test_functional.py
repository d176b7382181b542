"""What a comparison with PyTorch cannot show: edge values, graphs, and state."""

import collections
import itertools
import math

import numpy as np
import pytest
import torch

import zyxc
from tests.graph.inlining import primitives_of
from tests.ops.harness import Row, floats, run_eagerly
from zyxc import DType, Tensor
from zyxc.graph.ops import Op
from zyxc.graph.program import Program

INF = math.inf


@pytest.fixture(params=["eager", "reference", "c"])
def run(request):
    """Calls a function of tensors eagerly, or through a frozen tape on each backend."""

    def call(function, *values):
        tensors = list(map(Tensor, values))
        if request.param == "eager":
            return function(*tensors).numpy()
        with zyxc.Tape() as tape:
            step = tape.freeze([function(*tensors)], inputs=tensors, device=request.param)
        return step.replay(tensors)[0].numpy()

    return call


def training_graph(function, *shapes):
    """The nodes of `function` and of its gradients."""
    tensors = [Tensor(floats(*shape)) for shape in shapes]
    with zyxc.Tape() as tape:
        result = function(*tensors)
        return primitives_of([x._node for x in [result, *tape.gradient(result, tensors)]])


def counted(nodes):
    return collections.Counter(node.op for node in nodes)


def multiply_adds(nodes):
    def depth(node):
        axes = zip(node.attr.left, node.inputs[0].shape, strict=True)
        return math.prod(size for label, size in axes if label < 0)

    return sum(node.size * depth(node) for node in nodes if node.op is Op.CONTRACT)


def test_softmax_subtracts_the_maximum_that_it_computed(run):
    assert run(lambda x, s: (x * s).softmax(0), [7.0, 1.0], 1.1e10).tolist() == [1, 0]


@pytest.mark.parametrize("masked", [2, 16, 67])
def test_softmax_of_a_masked_block(run, masked):
    result = run(lambda x: x.softmax(0), [-INF] * masked + [0.0, 0.0])
    assert result.tolist() == [0] * masked + [0.5, 0.5]


def test_linear_in_half_precision_rounds_once(run):
    x, weight, bias = np.float16([2048, 1]), np.float16([[1, 1]]), np.float16([-2048])
    assert run(Tensor.linear, x, weight, bias).tolist() == [1]


def test_binary_cross_entropy_of_a_confident_logit_keeps_its_digits(run):
    result = run(Tensor.binary_cross_entropy_with_logits, -20.0, 0.0)
    np.testing.assert_allclose(result, math.exp(-20), rtol=1e-6)


def test_an_array_multiplies_a_tensor_from_either_side():
    array = floats(3, 3)
    for product in (array @ Tensor(array.T), Tensor(array) @ array.T):
        assert isinstance(product, Tensor)
        np.testing.assert_allclose(product.numpy(), array @ array.T, atol=1e-6)


@pytest.mark.parametrize("name", ["conv1d", "conv_transpose1d"])
def test_every_small_convolution_geometry(name):
    x = floats(1, 2, 11, dtype=DType.F64)
    for taps, stride, dilation, padding in itertools.product(
        (1, 2, 3, 5), (1, 2, 3, 4), (1, 2), (0, 1, 4)
    ):
        weight = floats(2, 2, taps, dtype=DType.F64)
        row = Row(name, x, weight, stride=stride, dilation=dilation, padding=padding)
        row.check(run_eagerly(row))


@pytest.mark.parametrize(
    ("taps", "stride", "padding"), [(3, 1, 1), (3, 2, 1), (4, 4, 0), (1, 2, 0)]
)
def test_convolution_gradients_multiply_no_inserted_zeros(taps, stride, padding):
    nodes = training_graph(
        lambda x, w: x.conv2d(w, stride=stride, padding=padding), (2, 3, 8, 8), (5, 3, taps, taps)
    )
    assert multiply_adds(nodes) == 3 * (2 * 3 * 5 * (taps * 8 // stride) ** 2)


def test_patches_need_one_contraction_for_each_gradient():
    nodes = training_graph(lambda x, w: x.conv2d(w, stride=8), (1, 3, 16, 16), (5, 3, 8, 8))
    assert counted(nodes)[Op.CONTRACT] == 3


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.max_pool2d(3, 2, 1),
        lambda x: x.adaptive_avg_pool2d(2),
        lambda x: x.interpolate(scale_factor=3),
        lambda x: x.cross_entropy(Tensor(np.zeros((2, 4, 4), int))),
    ],
)
def test_common_layers_neither_gather_nor_scatter(function):
    ops = counted(training_graph(function, (2, 3, 4, 4)))
    assert not ops[Op.GATHER] and not ops[Op.SCATTER]


def test_broadcast_batches_and_grouped_heads_are_not_copied():
    product = training_graph(Tensor.matmul, (1, 3, 5), (7, 5, 2))
    attention = training_graph(
        lambda q, k, v: q.scaled_dot_product_attention(k, v, enable_gqa=True),
        *[(6, 3, 4), (2, 5, 4), (2, 5, 4)],
    )
    for nodes, count in ((product, 3), (attention, 6)):
        contractions = [node for node in nodes if node.op is Op.CONTRACT]
        assert len(contractions) == count
        assert not any(x.op is Op.EXPAND for node in contractions for x in node.inputs)


def test_einsum_multiplies_by_the_vector_first():
    matrix, vector = Tensor(floats(9, 9)), Tensor(floats(9))
    result = zyxc.einsum("ij,jk,kl,l->i", matrix, matrix, matrix, vector)
    assert multiply_adds(primitives_of([result._node])) == 3 * 81


def test_attention_drops_weights_and_rescales_the_rest():
    zyxc.manual_seed(0)
    blank = Tensor.zeros(64, 2)
    weights = blank.scaled_dot_product_attention(blank, Tensor.eye(64), dropout_p=0.5).numpy()
    assert set(weights.flat) == {0, 2 / 64}
    assert 0.45 < (weights == 0).mean() < 0.55


def test_running_statistics_advance_with_each_replay():
    x, mean, variance = Tensor([[1.0], [3.0]]), Tensor([0.0]), Tensor([0.0])
    with zyxc.Tape() as tape:
        step = tape.freeze([x.batch_norm(mean, variance, training=True, momentum=0.5)], [x])
    assert mean.item() == 0
    for expected in (1, 1.5, 1.75):
        step.replay([x])
        assert (mean.item(), variance.item()) == (expected, expected)


def test_batch_norms_gradient_sums_the_batch_only_twice():
    def normalized(x, weight, bias):
        return x.batch_norm(None, None, weight, bias, training=True).sin()

    tensors = [Tensor(floats(*shape)) for shape in [(4, 3, 5), (3,), (3,)]]
    with zyxc.Tape() as tape:
        gradients = tape.gradient(normalized(*tensors), tensors)
        program = Program.capture([x._node for x in tensors], [g._node for g in gradients])
    assert counted(program.instructions)[Op.REDUCE] == 4  # The mean and the variance are two.


@pytest.mark.parametrize("name", ["batch_norm", "instance_norm"])
def test_a_weighted_norm_has_pytorchs_second_derivatives_and_tangents(name):
    values = [floats(*shape, seed=at) for at, shape in enumerate([(4, 3, 5), (3,), (3,)])]
    values[1][0] = 0

    def derivatives(library, transforms, tensors):
        def loss(x, weight, bias):
            return getattr(library, name)(x, None, None, weight, bias, True).sin().sum()

        def penalty(*tensors):
            return sum((g * g).sum() for g in transforms.grad(loss, (0, 1, 2))(*tensors))

        tangent = transforms.jvp(loss, tensors, tuple(x.cos() for x in tensors))[1]
        return [x.numpy() for x in (*transforms.grad(penalty, (0, 1, 2))(*tensors), tangent)]

    found = derivatives(Tensor, zyxc, tuple(map(Tensor, values)))
    expected = derivatives(torch.nn.functional, torch.func, tuple(map(torch.tensor, values)))
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4)


def test_a_refused_batch_norm_keeps_the_running_statistics():
    mean, variance = Tensor([0.0]), Tensor([1.0])
    with pytest.raises(zyxc.ShapeError):
        Tensor([[1.0], [3.0]]).batch_norm(mean, variance, Tensor.ones(2), training=True)
    assert (mean.item(), variance.item()) == (0, 1)


def test_gradient_rules_follow_a_jitted_function_to_new_inputs():
    def loss(library, x, labels):
        pooled = library.max_pool1d(library.layer_norm(x, (6,)), 2)
        return library.cross_entropy(pooled, labels)

    jitted = zyxc.jit(lambda x, labels: loss(Tensor, x, labels))
    for seed, labels in enumerate(([0, 1], [2, 0])):
        row = Row(
            "jit",
            floats(2, 6, seed=seed),
            np.array(labels),
            call=jitted,
            reference=lambda x, labels: loss(torch.nn.functional, x, labels),
        )
        row.check(run_eagerly(row))


def test_ctc_derivatives_match_finite_differences():
    def derivatives(values):
        x = Tensor(values)
        with zyxc.Tape() as tape:
            loss = x.ctc_loss(Tensor([[1, 1], [2, 0]]), [4, 3], [2, 1])
            (first,) = tape.gradient(loss, [x])
            slope = (first * Tensor(direction)).sum()
            (second,) = tape.gradient(slope, [x])
        return np.array([loss.item(), slope.item(), (second.numpy() * direction).sum()])

    point, direction = (floats(4, 2, 3, dtype=DType.F64, seed=seed) for seed in (0, 1))
    change = derivatives(point + 1e-6 * direction) - derivatives(point - 1e-6 * direction)
    np.testing.assert_allclose(derivatives(point)[1:], change[:2] / 2e-6, rtol=1e-6)


def gradient_of(function):
    def call(x):
        with zyxc.Tape() as tape:
            return tape.gradient(function(x), [x])[0]

    return call


def test_the_determinant_of_a_singular_matrix_has_a_gradient(run):
    result = run(gradient_of(zyxc.linalg.det), np.float64([[[1, 2], [2, 4]], [[1, 2], [3, 4]]]))
    np.testing.assert_allclose(result, [[[4, -2], [-2, 1]], [[4, -3], [-2, 1]]])


def test_equal_eigenvalues_have_a_gradient(run):
    result = run(gradient_of(lambda x: zyxc.linalg.eigh(x).eigenvalues), np.eye(3))
    np.testing.assert_allclose(result, np.eye(3))


@pytest.mark.parametrize("shape", [(1, 1, 4), (1, 1, 1, 4), (1, 1, 2, 1, 2)])
def test_a_nearest_resize_to_the_same_size_changes_nothing(shape):
    x = Tensor([10.0, 20.0, 30.0, 40.0]).reshape(shape)
    assert x.interpolate(scale_factor=1.2).tolist() == x.tolist()
