"""Arithmetic, logic, activations and casts."""

from collections.abc import Callable
from typing import Any

import torch._inductor.inductor_prims  # noqa: F401  It defines `prims.fma`.

from zyxc.graph.dtypes import DType, Scalar
from zyxc.pytorch.ops.table import as_methods, aten, lowers, prims, pulled_back, widened
from zyxc.pytorch.scalars import narrowing
from zyxc.tensor.tensor import Tensor

as_methods("""
    neg abs sign reciprocal lerp addcmul addcdiv
    isnan isinf isposinf isneginf signbit
    bitwise_and bitwise_or bitwise_xor bitwise_not bitwise_left_shift bitwise_right_shift
    logical_and logical_or logical_xor logical_not
    masked_fill maximum minimum fmax fmin clamp clamp_min clamp_max copysign
    sqrt rsqrt hypot exp exp2 expm1 log log2 log10 log1p logaddexp erf erfc erfinv
    sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh floor ceil round trunc
    relu leaky_relu gelu silu mish softplus sigmoid hardtanh hardsigmoid hardswish
""")

for _name in ("add", "sub", "remainder", "fmod", "pow", "eq", "ne", "lt", "le", "gt", "ge"):
    lowers(getattr(aten, _name))(narrowing(getattr(Tensor, _name)))

lowers(aten.mul)(narrowing(Tensor.mul, scales=True))
lowers(aten.floor_divide)(narrowing(Tensor.floor_divide, scales=True))
lowers(aten.true_divide)(Tensor.div)
lowers(aten.where.self)(Tensor.where)
lowers(aten.__lshift__)(Tensor.bitwise_left_shift)
lowers(aten.__rshift__)(Tensor.bitwise_right_shift)
lowers(aten.view.dtype)(Tensor.bitcast)


@lowers(aten.add.Scalar)
def _add(x: Tensor, other: Scalar, alpha: Scalar) -> Tensor:
    return narrowing(Tensor.add)(x, other, alpha=alpha)


@lowers(aten.sub.Scalar)
def _sub(x: Tensor, other: Scalar, alpha: Scalar) -> Tensor:
    return narrowing(Tensor.sub)(x, other, alpha=alpha)


@lowers(aten.div)
def _div(x: Tensor, other: Tensor | Scalar, *, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode is None:  # Integers are divided as floats.
        return Tensor.div(x, other)
    return narrowing(Tensor.div, scales=True)(x, other, rounding_mode=rounding_mode)


@lowers(prims.fma)
def _multiply_add(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    return a * b + c


@lowers(aten._to_copy, prims.convert_element_type)
def _converted(x: Tensor, dtype: DType) -> Tensor:
    return x.to(dtype)


@lowers(aten.elu)
def _elu(x: Tensor, alpha: Scalar, scale: Scalar, input_scale: Scalar) -> Tensor:
    x = widened(x)
    return Tensor.where(x > 0, x * scale, (x * input_scale).expm1() * (alpha * scale))


def _gradient_of(activation: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def lowering(gradient: Tensor, x: Tensor, **options: Any) -> Tensor:
        return pulled_back(gradient, lambda x: activation(x, **options), x)[0]

    return lowering


lowers(aten.gelu_backward)(_gradient_of(Tensor.gelu))
lowers(aten.silu_backward)(_gradient_of(Tensor.silu))
lowers(aten.mish_backward)(_gradient_of(Tensor.mish))
