"""Arithmetic, mathematical functions, comparisons, logic and casts."""

import functools
from collections.abc import Callable
from typing import Literal

import numpy as np

from zyxc.graph.dtypes import DType
from zyxc.onnx.table import op
from zyxc.onnx.values import Sizes, Value, as_tensor, dtype_of, known
from zyxc.tensor.tensor import Tensor

_UNARY: dict[str, Callable[[Tensor], Tensor]] = {
    "Abs": Tensor.abs,
    "Acos": Tensor.acos,
    "Acosh": Tensor.acosh,
    "Asin": Tensor.asin,
    "Asinh": Tensor.asinh,
    "Atan": Tensor.atan,
    "Atanh": Tensor.atanh,
    "BitwiseNot": Tensor.bitwise_not,
    "Ceil": Tensor.ceil,
    "Cos": Tensor.cos,
    "Cosh": Tensor.cosh,
    "Erf": lambda x: x.erf().to(x.dtype),
    "Exp": Tensor.exp,
    "Expm1": Tensor.expm1,
    "Floor": Tensor.floor,
    "HardSwish": Tensor.hardswish,
    "IsNaN": Tensor.isnan,
    "Log": Tensor.log,
    "Log1p": Tensor.log1p,
    "Mish": Tensor.mish,
    "Neg": Tensor.neg,
    "Not": Tensor.logical_not,
    "Reciprocal": Tensor.reciprocal,
    "Relu": Tensor.relu,
    "Round": Tensor.round,
    "Sigmoid": Tensor.sigmoid,
    "Sign": lambda x: Tensor.where(x.isnan(), x.detach(), x.sign()),
    "Sin": Tensor.sin,
    "Sinh": Tensor.sinh,
    "Softplus": Tensor.softplus,
    "Softsign": Tensor.softsign,
    "Sqrt": Tensor.sqrt,
    "Tan": Tensor.tan,
    "Tanh": Tensor.tanh,
}

# Those that take more than two inputs fold them from the left.
_BINARY: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "Add": Tensor.add,
    "And": Tensor.logical_and,
    "BitwiseAnd": Tensor.bitwise_and,
    "BitwiseOr": Tensor.bitwise_or,
    "BitwiseXor": Tensor.bitwise_xor,
    "Div": lambda a, b: a.div(b, rounding_mode=None if a.dtype.is_float else "trunc"),
    "Equal": Tensor.eq,
    "Greater": Tensor.gt,
    "GreaterOrEqual": Tensor.ge,
    "Less": Tensor.lt,
    "LessOrEqual": Tensor.le,
    "Max": Tensor.maximum,
    "Min": Tensor.minimum,
    "Mul": Tensor.mul,
    "Or": Tensor.logical_or,
    "Sub": Tensor.sub,
    "Sum": Tensor.add,
    "Xor": Tensor.logical_xor,
}


def _enter_unary(name: str, function: Callable[[Tensor], Tensor]) -> None:
    @op(name)
    def unary(x: Tensor) -> Tensor:
        return function(x)


def _enter_binary(name: str, function: Callable[[Tensor, Tensor], Tensor]) -> None:
    @op(name)
    def binary(*operands: Tensor) -> Tensor:
        return functools.reduce(function, operands)


for _name in _UNARY:
    _enter_unary(_name, _UNARY[_name])
for _name in _BINARY:
    _enter_binary(_name, _BINARY[_name])


@op("Mean")
def mean(*operands: Tensor) -> Tensor:
    return functools.reduce(Tensor.add, operands) / len(operands)


@op("Mod")
def mod(a: Tensor, b: Tensor, *, fmod: Literal[0, 1] = 0) -> Tensor:
    if fmod:
        return a.fmod(b)
    rest = a.remainder(b)
    return rest.copysign(b.detach()) if rest.dtype.is_float else rest


@op("Pow")
def power(base: Tensor, exponent: Value) -> Tensor:
    """The result has the base's dtype, whatever the exponent's."""
    if isinstance(exponent, np.ndarray) and exponent.size == 1 and base.dtype.is_float:
        leading = [1] * (exponent.ndim - base.ndim)
        return base.pow(exponent.item()).reshape((*leading, *base.shape))
    if base.dtype.is_float:
        working = base.dtype.accumulator
    else:
        working = DType.F64 if dtype_of(exponent).is_float else base.dtype
    return base.to(working).pow(as_tensor(exponent).to(working)).to(base.dtype)


@op("BitShift")
def bit_shift(x: Tensor, count: Tensor, *, direction: Literal["LEFT", "RIGHT"]) -> Tensor:
    return x << count if direction == "LEFT" else x >> count


@op("IsInf")
def is_infinite(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    return (x.isneginf() & bool(detect_negative)) | (x.isposinf() & bool(detect_positive))


@op("Where")
def where(condition: Tensor, then: Tensor, otherwise: Tensor) -> Tensor:
    return Tensor.where(condition, then, otherwise)


@op("Clip")
def clip(x: Tensor, min: Tensor | None = None, max: Tensor | None = None) -> Tensor:
    return x if min is None and max is None else x.clamp(min, max)


@op("Cast")
def cast(x: Tensor, *, to: DType, saturate: int = 1, round_mode: str = "up") -> Tensor:
    """`saturate` and `round_mode` concern only 8-bit floats."""
    return x.to(to)


@op("CastLike")
def cast_like(x: Value, model: Value, *, saturate: int = 1, round_mode: str = "up") -> Value:
    if isinstance(x, Sizes) and (sizes := known(x.entries, x.shape, dtype_of(model))) is not None:
        return sizes
    if not isinstance(x, np.ndarray):
        return as_tensor(x).to(dtype_of(model))
    # What is known stays so, though `model` is not.
    with np.errstate(over="ignore", invalid="ignore"):
        return x.astype(dtype_of(model).numpy)


@op("BitCast")
def bit_cast(x: Tensor, *, to: DType) -> Tensor:
    if x.dtype is DType.Bool:
        x = x.to(DType.U8)
    return x.bitcast(DType.U8).to(to) if to is DType.Bool else x.bitcast(to)
