"""Convolution, pooling and interpolation."""

import numpy as np

from tests.ops.harness import Row, floats, integers
from zyxc import DType

INF, NAN = float("inf"), float("nan")


def convolution(name, x, weight, bias=None, dtype=DType.F32, **options):
    shapes = [x, weight] if bias is None else [x, weight, (bias,)]
    operands = [
        floats(*shape, low=-1, high=1, seed=seed, dtype=dtype) for seed, shape in enumerate(shapes)
    ]
    return Row(name, *operands, **options)


def with_ties(*shape):
    return floats(*shape).round()


CONVOLUTIONS = [
    convolution("conv1d", (2, 3, 11), (5, 3, 3), 5, stride=2, padding=1, second_order=True),
    convolution("conv1d", (3, 13), (2, 3, 4), stride=4, dilation=2, padding=5),
    convolution("conv1d", (2, 2, 14), (3, 2, 2), stride=5),
    convolution("conv1d", (2, 2, 14), (3, 2, 5), stride=3, padding="valid"),
    convolution("conv1d", (0, 2, 5), (3, 2, 3), 3),
    Row("conv1d", integers(1, 2, 7), integers(3, 2, 3), integers(3)),
    convolution("conv2d", (2, 3, 7, 9), (5, 3, 3, 3), 5, padding=1),
    convolution("conv2d", (2, 4, 7, 8), (6, 2, 3, 2), stride=(2, 1), dilation=(1, 2), groups=2),
    convolution("conv2d", (1, 3, 7, 6), (3, 1, 3, 3), 3, stride=2, padding=1, groups=3),
    convolution("conv2d", (1, 2, 5, 6), (3, 2, 2, 4), padding="same"),
    convolution("conv2d", (2, 3, 9, 8), (5, 3, 4, 4), stride=4),
    convolution("conv2d", (2, 5, 5, 4), (3, 5, 1, 1), stride=2),
    convolution("conv2d", (1, 2, 5, 5), (3, 2, 3, 3), 3, dtype=DType.BF16),
    convolution("conv3d", (1, 2, 4, 5, 3), (3, 2, 2, 3, 1), 3, stride=(2, 1, 1), padding=(0, 1, 1)),
    convolution("conv_transpose1d", (2, 3, 5), (3, 2, 3), 2, stride=2, second_order=True),
    convolution("conv_transpose1d", (3, 5), (3, 2, 3), dilation=3, output_padding=2, padding=4),
    convolution("conv_transpose2d", (2, 3, 3, 5), (3, 2, 4, 4), 2, stride=2, padding=1),
    convolution(
        "conv_transpose2d", (1, 4, 3, 2), (4, 3, 3, 2), 6, stride=3, output_padding=(2, 0), groups=2
    ),
    convolution("conv_transpose3d", (1, 2, 2, 3, 2), (2, 3, 2, 2, 2), stride=2),
]

POOLS = [
    Row("max_pool1d", with_ties(2, 3, 11), 3, 2, 1),
    Row("max_pool1d", np.float32([[-INF, -INF, -INF, 1, NAN, 2, -INF]]), 2, padding=1),
    Row("max_pool2d", with_ties(2, 3, 7, 9), 2),
    Row("max_pool2d", with_ties(3, 7, 8), 3, 2, 1, ceil_mode=True, return_indices=True),
    Row("max_pool2d", floats(1, 2, 7, 8), (2, 3), 1, dilation=2),
    Row("max_pool2d", integers(1, 2, 5, 5, high=0), 3, padding=1),
    Row("max_pool2d", floats(0, 2, 4, 4), 2),
    Row("max_pool3d", with_ties(1, 2, 4, 5, 4), 2, ceil_mode=True),
    Row("avg_pool1d", floats(2, 3, 11), 3, 2, 1),
    Row("avg_pool1d", floats(2, 5), 2, 2, 1, ceil_mode=True, count_include_pad=False),
    Row("avg_pool2d", floats(2, 3, 7, 9), 2),
    Row("avg_pool2d", floats(1, 2, 6, 8), 3, 2, 1, ceil_mode=True),
    Row("avg_pool2d", floats(2, 6, 7), 3, 2, 1, ceil_mode=True, count_include_pad=False),
    Row("avg_pool2d", floats(1, 2, 5, 5, dtype=DType.F16), 3, 2, divisor_override=4),
    Row("avg_pool3d", floats(1, 2, 4, 5, 4), (2, 3, 1)),
    Row("adaptive_max_pool1d", with_ties(2, 3, 11), 4, return_indices=True),
    Row("adaptive_max_pool2d", with_ties(2, 6, 5), (3, None)),
    Row("adaptive_max_pool3d", with_ties(1, 2, 3, 5, 2), (2, 2, 3)),
    Row("adaptive_avg_pool1d", np.float32([[NAN, 1, 2, 3, 4, 5, INF]]), 3),
    Row("adaptive_avg_pool2d", floats(2, 3, 7, 7), 1),
    Row("adaptive_avg_pool2d", floats(2, 7, 3), (3, 5)),
    Row("adaptive_avg_pool3d", floats(1, 2, 4, 6, 3), (2, 3, None)),
]

INTERPOLATIONS = [
    Row("interpolate", floats(2, 3, 3, 5), scale_factor=2),
    Row("interpolate", floats(1, 2, 7, 5), (3, 8)),
    Row("interpolate", np.float32([[[[10, 20, 30, 40]]]]), scale_factor=1.2),
    Row("interpolate", floats(1, 2, 4, 7), scale_factor=(2.2, 1.1)),
    Row("interpolate", floats(1, 2, 4, 3), scale_factor=(1.2, 2.3), mode="nearest-exact"),
    Row("interpolate", integers(1, 2, 3, 3, low=0, dtype=DType.U8), 5),
    Row("interpolate", floats(1, 2, 7), scale_factor=1.7, mode="nearest-exact"),
    Row("interpolate", floats(1, 2, 7), scale_factor=1.7, mode="linear"),
    Row("interpolate", floats(1, 2, 7), None, 1.7, "linear", recompute_scale_factor=True),
    Row("interpolate", np.float32([[[NAN, 1, 2, 3, 4]]]), 9, mode="linear"),
    Row("interpolate", floats(2, 1, 3, 5), (7, 4), mode="bilinear"),
    Row("interpolate", floats(1, 2, 3, 5), (1, 8), mode="bilinear", align_corners=True),
    Row("interpolate", floats(1, 2, 3, 5), (7, 4), mode="bicubic"),
    Row("interpolate", floats(1, 1, 3, 5), (4, 9), mode="bicubic", align_corners=True),
    Row("interpolate", floats(1, 1, 2, 3, 2), scale_factor=(2, 1, 1.5), mode="trilinear"),
    Row("interpolate", floats(1, 2, 7, 6), (3, 2), mode="area"),
]

ROWS = CONVOLUTIONS + POOLS + INTERPOLATIONS
