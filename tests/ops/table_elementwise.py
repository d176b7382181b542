"""Arithmetic, mathematical functions, logic, casts and activations."""

import math
import operator

import numpy as np
import torch
import torch.nn.functional as F

from tests.ops.harness import Row, flags, floats, integers, words
from zyxc import DType, Tensor

EDGES = np.float32([0, -0.0, 1, -1, 0.5, -0.5, 1.5, -2.5, 3, -3, 6, 100, -100, 1e30, -1e30, 1e-30])
SPECIAL = np.float32([*EDGES, math.inf, -math.inf, math.nan])
FEW = np.float32([0, -0.0, 1, -1, 2.5, -3, math.inf, -math.inf, math.nan])
PAIRS = FEW[:, None], FEW
X, Y = floats(3, 7), floats(3, 7, seed=1)
POSITIVE, UNIT = floats(3, 7, low=0.2, high=3), floats(3, 7, low=-0.9, high=0.9)
WHOLE = integers(3, 7)
DIVISORS = np.int64([4, -4, 3, -1, 1, 7, -9])
BYTES = integers(3, 7, low=0, high=256, dtype=DType.U8)
HALF, BRAIN = X.astype(np.float16), X.astype(DType.BF16.numpy)
WIDE = floats(3, 7, low=-8, high=8, dtype=DType.F64)

FUNCTIONS = {
    **dict.fromkeys(words("exp exp2 expm1 sin cos atan sinh cosh tanh asinh erf erfc"), X),
    **dict.fromkeys(words("sqrt rsqrt reciprocal log log2 log10 log1p"), POSITIVE),
    **dict.fromkeys(words("tan asin acos atanh erfinv"), UNIT),
    **dict.fromkeys(words("neg abs sign square floor ceil round trunc frac deg2rad rad2deg"), X),
    "acosh": POSITIVE + 1,
    "logit": UNIT / 2 + 0.5,
    "sinc": POSITIVE,
}
ACTIVATIONS = words("""relu relu6 leaky_relu elu selu celu gelu silu mish softplus sigmoid
    logsigmoid softsign tanhshrink hardtanh hardsigmoid hardswish hardshrink softshrink""")
COMPARISONS = words("eq ne lt le gt ge")
BITWISE = words("bitwise_and bitwise_or bitwise_xor")
CASTS = words("half bfloat16 float double char short int long byte bool")


def values(op, /, *arguments, **keywords):
    """A row at points where there is no gradient to agree on."""
    return Row(op, *arguments, gradients=False, **keywords)


def both_sides(name, tensor, scalar):
    function = getattr(operator, f"__{name}__")

    def reflected(left, right):
        return function(torch.tensor(left), right)

    return [
        Row(f"__{name}__", tensor, scalar, call=function),
        Row(f"__r{name}__", scalar, tensor, call=function, reference=reflected),
    ]


def floored(a, b):
    """PyTorch's `//` has no gradient; this spelling has one of zeros."""
    return torch.div(a, b, rounding_mode="floor")


ROWS = [
    *(Row(op, x) for op, x in FUNCTIONS.items()),
    *(values(op, SPECIAL, signed_zeros=op != "sign") for op in FUNCTIONS if op != "sinc"),
    *(Row(op, WHOLE) for op in words("exp sqrt reciprocal neg abs sign square floor round")),
    *(Row(op, x) for op in ("exp", "tanh", "gelu", "sigmoid") for x in (HALF, BRAIN)),
    *(Row(op, x) for op in ("exp", "relu", "neg") for x in (floats(), floats(2, 0))),
    *(Row(op, x) for op in ("abs", "sign") for x in (BYTES, EDGES)),
    Row("sinc", np.float32([0, 1, -0.5])),
    Row("rsqrt", POSITIVE.astype(np.float64), second_order=True),
    Row("erfinv", np.float64([0, 1e-200, 1e-9, 0.1, 0.5, -0.7, 0.999, -0.9999]), second_order=True),
    values("erfinv", np.float32([1 - 2**-24, 2**-24 - 1, 0.9999])),
    Row("round", X * 100, decimals=1),
    Row("round", X * 100, decimals=-1),
    Row("logit", UNIT, eps=0.1),
    # Activations
    *(Row(op, X * 3) for op in ACTIVATIONS),
    *(Row(op, EDGES) for op in ACTIVATIONS),
    *(values(op, SPECIAL) for op in ACTIVATIONS if op != "gelu"),
    *(Row(op, WIDE, second_order=True) for op in words("gelu silu mish softplus sigmoid elu")),
    Row("relu", SPECIAL, signed_zeros=True),
    Row("relu", WHOLE),
    Row("swish", X, reference=F.silu),
    Row("gelu", WIDE, approximate="tanh", second_order=True),
    Row("gelu", np.float32([0, 30, -30, 1e4, -1e4]), approximate="tanh"),
    Row("leaky_relu", X, 0.2),
    Row("elu", X, alpha=0.3),
    Row("celu", X, alpha=0.3),
    Row("softplus", X * 3, beta=2, threshold=4),
    Row("hardtanh", X, -0.5, 1.25),
    Row("hardshrink", X, 1.0),
    Row("softshrink", X, 1.0),
    Row("threshold", X, 0.25, 7.0),
    Row("glu", floats(3, 6)),
    Row("glu", floats(4, 3), dim=0),
    Row("prelu", floats(2, 3, 5), floats(3)),
    Row("prelu", floats(5), floats(1)),
    # Arithmetic
    *(
        Row(op, a, b)
        for op in ("add", "sub", "mul", "div")
        for a, b in [
            (X, Y),
            (floats(2, 1, 5), floats(3, 1)),
            (floats(), X),
            (X, Y[0]),
            (floats(0, 1), floats(3)),
            (WHOLE, DIVISORS),
            (WHOLE, 2.5),
            (HALF, 1.3),
            (BRAIN, Y),
        ]
    ),
    *(values(op, *PAIRS, signed_zeros=True) for op in words("add sub mul div pow atan2")),
    *(values(op, *PAIRS, signed_zeros=True) for op in words("floor_divide fmod copysign")),
    *(values(op, *PAIRS) for op in words("remainder maximum minimum fmax fmin")),
    *(values(op, *PAIRS) for op in words("hypot logaddexp xlogy isclose")),
    *(Row(op, X * 3, POSITIVE[0]) for op in words("remainder fmod atan2 hypot logaddexp xlogy")),
    *(Row(op, X, Y[0]) for op in words("maximum minimum fmax fmin copysign max min")),
    *(Row(op, WHOLE, DIVISORS) for op in words("floor_divide remainder fmod maximum minimum")),
    *(row for op in words("add sub mul truediv mod pow") for row in both_sides(op, POSITIVE, 1.5)),
    *(row for op in words("floordiv mod and or xor") for row in both_sides(op, DIVISORS, 9)),
    *(row for op in ("lshift", "rshift") for row in both_sides(op, np.int32([0, 3, 31, 40]), 5)),
    *(Row(f"__{op}__", X, call=getattr(operator, op)) for op in ("neg", "pos", "abs")),
    Row("maximum", WHOLE.astype(np.float32), WHOLE[0].astype(np.float32)),
    Row("add", X, Y, alpha=0.5),
    Row("sub", WHOLE, DIVISORS, alpha=3),
    Row("add", flags(9), flags(9, seed=1)),
    Row("mul", flags(9), flags(9, seed=1)),
    Row("add", BYTES, 200),
    Row("add", X[0], Y[:1]),
    Row("mul", X, 0, signed_zeros=True),
    values("mul", np.float32([2, math.nan, -math.inf, -3]), 0, signed_zeros=True),
    values("mul", np.float16([1e-3, 0.25]), 1e5),
    Row("floor_divide", X * 5, Y, reference=floored),
    Row("floor_divide", np.float32([1, 6]), np.float32([0.1, 0.1]), reference=floored),
    *(Row(op, np.int32([-9, 9]), 4) for op in ("floor_divide", "remainder", "fmod")),
    *(Row(op, BYTES, 7) for op in ("floor_divide", "remainder")),
    *(Row("div", x, DIVISORS, rounding_mode=m) for x in (WHOLE, X * 9) for m in ("floor", "trunc")),
    *(Row("pow", POSITIVE, power) for power in (0, 1, 2, 3, 4, 7, 0.5, -0.5, -1, -2, 1.7)),
    *(values("pow", SPECIAL, power, signed_zeros=True) for power in (0, 2, 3, 4, -1, -2, 5)),
    *(Row("pow", np.float32([0, 2]), power) for power in (0, 1, 2, 0.5, -1, -2)),
    Row("pow", WIDE, 3, second_order=True),
    Row("pow", POSITIVE, Y[0]),
    *(Row("pow", WHOLE, power) for power in (0, 1, 2, 5, 0.5)),
    Row("pow", np.int64([[0], [1], [-1], [2], [-3]]), np.int64([0, 1, 2, 7, 39, 65, -1, -2])),
    Row("pow", BYTES, BYTES[0]),
    Row("hypot", np.float32([3e30, 3e-30]), np.float32([4e30, 4e-30])),
    Row("logaddexp", np.float32([1e4, -1e4, 3]), np.float32([1e4, 0, -math.inf])),
    Row("atan2", np.float32([0, 0, 1]), np.float32([0, 1, 0])),
    Row("lerp", X, Y, 0.3),
    Row("lerp", X, Y[0], POSITIVE / 3),
    Row("addcmul", X, Y, POSITIVE[0], value=0.5),
    Row("addcdiv", X, Y, POSITIVE[0], value=-2),
    # Comparisons and logic
    *(Row(op, *operands) for op in COMPARISONS for operands in [PAIRS, (WHOLE, 2), (WHOLE, 2.5)]),
    *(Row(f"__{op}__", WHOLE, DIVISORS, call=getattr(operator, op)) for op in COMPARISONS),
    Row("eq", np.float16([0.1, 0.2]), 0.1),
    Row("lt", flags(9), flags(9, seed=1)),
    *(Row(op, *ab) for op in BITWISE for ab in [(WHOLE, DIVISORS), (flags(9), flags(2, 1))]),
    *(Row(f"bitwise_{way}_shift", WHOLE, np.arange(7) * 11) for way in ("left", "right")),
    *(Row("bitwise_not", x) for x in (WHOLE, BYTES, flags(9))),
    Row("__invert__", flags(9), call=operator.invert),
    *(Row(f"logical_{op}", *PAIRS) for op in ("and", "or", "xor")),
    *(Row("logical_not", x) for x in (SPECIAL, flags(9))),
    *(
        Row(op, x)
        for op in words("isnan isinf isposinf isneginf isfinite signbit")
        for x in (SPECIAL, WHOLE)
    ),
    Row("isclose", X, X + np.float32(0.01) * Y, rtol=0.01, atol=0.001),
    Row("isclose", *PAIRS, equal_nan=True),
    *(Row(op, X, y, frozen=False) for op in ("allclose", "equal") for y in (X, X + 1e-7, Y)),
    *(Row("__contains__", WHOLE, at, call=operator.contains, frozen=False) for at in (2, 99)),
    Row("where", X, flags(7), Y),
    *(
        Row("where", *operands, call=Tensor.where, reference=torch.where)
        for operands in [
            (flags(2, 1, 1), X, Y[0]),
            (flags(3, 7), X, -math.inf),
            (flags(7), 1, 2.5),
            (flags(7), WHOLE, X),
        ]
    ),
    Row("masked_fill", X, flags(7), -math.inf),
    Row("masked_fill", WHOLE, flags(3, 1), 3),
    Row("masked_fill", X, flags(3, 7), floats()),
    Row("clamp", EDGES, -1, 1.5),
    Row("clamp", SPECIAL, min=0, signed_zeros=True),
    Row("clamp", X, 1, -1),
    Row("clamp", X, -POSITIVE[0] / 2, POSITIVE[1] / 2),
    Row("clamp", WHOLE, -2, 3),
    Row("clip", WHOLE, max=2.5),
    Row("clamp_min", X, 0.5),
    Row("clamp_max", X, Y),
    *(values("nan_to_num", SPECIAL.astype(dtype)) for dtype in (np.float32, np.float64)),
    Row("nan_to_num", FEW.astype(DType.BF16.numpy)),
    Row("nan_to_num", FEW, 1.0, 2.0, -3.0),
    # Casts
    *(Row(op, x) for op in CASTS for x in (POSITIVE * 40, BYTES)),
    *(Row("to", WHOLE * 37, dtype) for dtype in DType),
    *(Row("to", X * 50, dtype) for dtype in (DType.I8, DType.I32, DType.I64)),
    *(values("to", SPECIAL, dtype) for dtype in (DType.F16, DType.BF16, DType.F64, DType.Bool)),
    *(Row("float", WHOLE.astype(dtype.numpy)) for dtype in DType),
    Row("type_as", X, WIDE),
    *(
        values("bitcast", x, dtype, reference=torch.Tensor.view)
        for x, dtype in [(X, DType.I32), (BYTES, DType.I8), (HALF, DType.U16)]
    ),
    values("view", X.view(np.int32), DType.F32),
    Row("detach", X, call=lambda x: x.detach() * x),
    *(Row(op, X) for op in ("clone", "contiguous", "cpu")),
]
