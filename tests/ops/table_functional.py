"""Products, softmax, norms, embeddings and attention."""

import numpy as np
import torch

from tests.ops.harness import Row, flags, floats, integers
from zyxc import DType

INF = float("inf")


def second(*shape, **options):
    return floats(*shape, seed=1, **options)


def third(*shape, **options):
    return floats(*shape, seed=2, **options)


def in_float32(function):
    """A reference that computes in F32 and rounds once."""
    return lambda *tensors: function(*(x.float() for x in tensors)).to(tensors[0].dtype)


def rotated(x, positions=0, *, base=10000.0, interleaved=False):
    """Rotary embedding as a product of complex numbers."""
    width = x.shape[-1]
    if np.ndim(positions) == 0:
        positions = positions + torch.arange(x.shape[-2])
    angles = positions[..., None] * base ** (-torch.arange(0, width, 2) / width)
    parts = (x[..., ::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)
    turned = torch.complex(*parts) * torch.polar(torch.ones_like(angles), angles)
    if interleaved:
        return torch.view_as_real(turned).flatten(-2)
    return torch.cat([turned.real, turned.imag], -1)


def einsum(equation, *shapes, **options):
    operands = [floats(*shape, seed=seed, low=-1, high=1) for seed, shape in enumerate(shapes)]
    return Row("einsum", equation, *operands, **options)


def attention(query, key, value, *arguments, **options):
    operands = floats(*query), second(*key), third(*value)
    return Row("scaled_dot_product_attention", *operands, *arguments, **options)


def with_running_statistics(x, name, **options):
    """The result, and the statistics that it leaves."""
    mean, variance = x[0, :, 0].detach() * 1, x[0, :, 1].detach().abs()
    if isinstance(x, torch.Tensor):
        return getattr(torch.nn.functional, name)(x, mean, variance, **options), mean, variance
    return getattr(x, name)(mean, variance, **options), mean, variance


def evaluated_batch_norm(x, weight, bias):
    mean, variance = bias.detach() * 0.5, weight.detach().abs()
    function = torch.nn.functional.batch_norm if torch.is_tensor(x) else type(x).batch_norm
    return function(x, mean, variance, weight, bias)


PRODUCTS = [
    Row("matmul", floats(3, 5), second(5, 7), second_order=True),
    Row("matmul", floats(5), second(5)),
    Row("matmul", floats(5), second(2, 5, 3)),
    Row("matmul", floats(2, 3, 5), second(5)),
    Row("matmul", floats(2, 1, 3, 5), second(3, 5, 1)),
    Row("matmul", floats(2, 0), second(0, 3)),
    Row("matmul", floats(0, 2, 3), second(1, 3, 2)),
    Row("matmul", integers(3, 5), integers(5, 2)),
    Row("matmul", floats(3, 37, dtype=DType.BF16), second(37, 2, dtype=DType.BF16)),
    Row("__matmul__", floats(3, 5), second(5, 2)),
    Row("__rmatmul__", floats(3, 5), second(2, 3)),
    Row("mm", floats(17, 9), second(9, 33)),
    Row("bmm", floats(2, 3, 5), second(2, 5, 3)),
    Row("mv", floats(3, 5), second(5)),
    Row("dot", floats(7), second(7)),
    Row("outer", np.int64([0, -1, 2]), second(5)),
    Row("outer", np.float32([0, -1, 2]), second(5), signed_zeros=True),
    Row("addmm", floats(3), second(2, 5), third(5, 3), beta=0.5, alpha=2),
    Row("addmm", np.float32(np.nan)[None], second(2, 5), third(5, 3), beta=0),
    Row("linear", floats(2, 3, 5), second(7, 5), third(7)),
    Row("linear", floats(5), second(5)),
    Row("linear", floats(0, 5), second(3, 5), third(3)),
    Row(
        "linear",
        *(floats(*shape, dtype=DType.F16) for shape in [(3, 37), (5, 37), (5,)]),
        reference=in_float32(torch.nn.functional.linear),
    ),
    einsum("bij,bjk->bik", (2, 3, 5), (2, 5, 3)),
    einsum("ij,jk,kl,l", (3, 5), (5, 7), (7, 3), (3,), second_order=True),
    einsum("ab,bc,cd,de,ef,fa->", *[(2, 2)] * 6),
    einsum("...ii -> ...i", (2, 3, 3)),
    einsum("iji,j", (3, 2, 3), (2,)),
    einsum("...a,...a->...", (2, 1, 3), (5, 1)),
    einsum("bA,,c", (2, 3), (), (5,)),
    einsum("ij,jk->k", (3, 0), (0, 2)),
    Row("einsum", "i,j->ji", [floats(3), second(2)]),
]

SOFTMAXES = [
    Row(name, *arguments, **options)
    for name in ("softmax", "log_softmax")
    for arguments, options in [
        ((floats(3, 19), -1), {"second_order": True}),
        ((floats(3, 5, 2), 1), {}),
        ((floats(), 0), {}),
        ((floats(3, 0), 1), {}),
        ((np.float32([[-INF, 0, 1], [1e30, -1e30, 0], [INF, 0, 0], [-INF] * 3]), 1), {}),
        ((floats(3, 5, dtype=DType.BF16), 1), {}),
        ((integers(5), 0), {"dtype": DType.F64}),
    ]
]

NORMS = [
    Row("layer_norm", floats(2, 3, 19), (19,), second(19), third(19), second_order=True),
    Row("layer_norm", floats(2, 3, 5), (3, 5), eps=0.1),
    Row("layer_norm", floats(0, 5), (5,), second(5)),
    Row("layer_norm", floats(3, 7, dtype=DType.F16), (7,)),
    Row("rms_norm", floats(3, 19), (19,), second(19), second_order=True),
    Row("rms_norm", floats(3, 5, low=-1e-3, high=1e-3), (3, 5), tolerance=1e-3),
    Row("rms_norm", floats(3, 5, low=-0.1, high=0.1, dtype=DType.BF16), (5,), gradients=False),
    Row("group_norm", floats(2, 6, 3, 5), 3, second(6), third(6)),
    Row("group_norm", floats(3, 5), 1, second_order=True),
    Row("batch_norm", floats(3, 2, 5), None, None, second(2), third(2), True, second_order=True),
    Row("batch_norm", floats(3, 2, 5), second(2), third(2), call=evaluated_batch_norm),
    Row(
        "batch_norm",
        floats(3, 2, 5),
        call=lambda x: with_running_statistics(x, "batch_norm", training=True, momentum=0.3),
    ),
    Row("instance_norm", floats(2, 3, 3, 5), weight=second(3), bias=third(3)),
    Row(
        "instance_norm", floats(3, 2, 5), call=lambda x: with_running_statistics(x, "instance_norm")
    ),
    Row("normalize", floats(3, 5), second_order=True),
    Row("normalize", floats(3, 5, 2), p=1, dim=(0, -1)),
    Row("normalize", np.float32([[0, 0], [3, 4]]), eps=0.5),
]

EMBEDDINGS = [
    Row("embedding", integers(3, 5, low=0, high=7), floats(7, 3)),
    Row("embedding", np.int32([2, 0, 2, 1]), floats(3, 5), padding_idx=-1),
    Row("embedding", np.array(1), floats(3, 5)),
    Row("embedding", integers(0, 2), floats(3, 5)),
    Row("rotary_embedding", floats(2, 5, 6), reference=rotated),
    Row("rotary_embedding", floats(5, 6), np.int64(3), reference=rotated),
    Row("rotary_embedding", floats(5, 6), np.array(3), reference=rotated),
    Row("rotary_embedding", floats(5, 6), 3, base=50.0, interleaved=True, reference=rotated),
    Row("rotary_embedding", floats(2, 3, 5, 4), integers(2, 1, 5, low=0), reference=rotated),
]

ONE_ROW_HIDDEN = np.array([[True, False, True], [False, False, False]])

ATTENTION = [
    attention((2, 3, 5, 4), (2, 3, 7, 4), (2, 3, 7, 3)),
    attention((3, 4), (5, 4), (5, 2), is_causal=True, scale=0.3, second_order=True),
    attention((2, 2, 5, 4), (1, 3, 4), (2, 1, 3, 4), flags(2, 1, 5, 3)),
    attention((2, 4), (3, 4), (3, 2), ONE_ROW_HIDDEN),
    attention((2, 4), (3, 4), (3, 2), np.where(ONE_ROW_HIDDEN, floats(2, 3), -INF)),
    attention((2, 6, 3, 4), (2, 2, 5, 4), (2, 3, 5, 4), is_causal=True, enable_gqa=True),
    attention((2, 4), (0, 4), (0, 2)),
    attention((2, 4), (3, 4), (3, 2), dropout_p=1.0),
]

ROWS = PRODUCTS + SOFTMAXES + NORMS + EMBEDDINGS + ATTENTION
