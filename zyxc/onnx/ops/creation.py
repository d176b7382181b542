"""Constants, ranges and random draws. The draws take no `seed`: `zyxc.manual_seed` sets theirs."""

import math
from typing import Any

import numpy as np

from zyxc.graph.dtypes import DType
from zyxc.onnx.table import op
from zyxc.onnx.values import Known, Value, as_tensor, constant, dtype_of, entries_of
from zyxc.tensor.tensor import Tensor


@op("Constant", folds=False)
def constant_of(
    *,
    value: Value | None = None,
    sparse_value: Value | None = None,
    value_float: float | None = None,
    value_floats: list[float] | None = None,
    value_int: int | None = None,
    value_ints: list[int] | None = None,
) -> Value:
    given = [each for each in (value, sparse_value) if each is not None]
    given += (np.array(n, np.float32) for n in (value_float, value_floats) if n is not None)
    given += (np.array(n, np.int64) for n in (value_int, value_ints) if n is not None)
    (only,) = given
    return only


@op("ConstantOfShape")
def constant_of_shape(shape: list[int], *, value: Value | None = None) -> Tensor:
    return Tensor.zeros(shape) if value is None else as_tensor(value).reshape(()).expand(shape)


@op("EyeLike")
def eye_like(x: Value, *, dtype: DType | None = None, k: int = 0) -> Value:
    rows, columns = map(int, x.shape)
    return constant(np.eye(rows, columns, k, (dtype or dtype_of(x)).numpy))


@op("Range")
def range_of(start: Known, limit: Known, delta: Known, *, stash_type: DType = DType.F32) -> Tensor:
    dtype = dtype_of(start)
    (first,), (end,), (step,) = map(entries_of, (start, limit, delta))
    if any(isinstance(each, float) for each in (first, end, step)):
        count = max(0, math.ceil(float(end - first) / step))
    else:
        count = max(0, -((first - end) // step))
    working = stash_type if dtype.is_half else dtype
    numbers: Tensor = Tensor.arange(count, dtype=working) * step + first
    return numbers.to(dtype)


@op("RandomUniform", folds=False)
def uniform(
    *, shape: list[int], dtype: DType = DType.F32, low: float = 0.0, high: float = 1.0
) -> Tensor:
    return Tensor.uniform_(shape, from_=low, to_=high, dtype=dtype)


@op("RandomUniformLike", folds=False, passes_to=uniform)
def uniform_like(x: Value, *, dtype: DType | None = None, **attributes: Any) -> Tensor:
    return uniform(shape=list(x.shape), dtype=dtype or dtype_of(x), **attributes)


@op("RandomNormal", folds=False)
def normal(
    *, shape: list[int], dtype: DType = DType.F32, mean: float = 0.0, scale: float = 1.0
) -> Tensor:
    return Tensor.randn(shape, dtype=dtype) * scale + mean


@op("RandomNormalLike", folds=False, passes_to=normal)
def normal_like(x: Value, *, dtype: DType | None = None, **attributes: Any) -> Tensor:
    return normal(shape=list(x.shape), dtype=dtype or dtype_of(x), **attributes)


@op("Bernoulli", folds=False)
def bernoulli(chances: Tensor, *, dtype: DType | None = None) -> Tensor:
    return chances.bernoulli().to(dtype or chances.dtype)


@op("Multinomial", folds=False)
def multinomial(logits: Tensor, *, dtype: DType = DType.I32, sample_size: int = 1) -> Tensor:
    return logits.softmax(-1).multinomial(sample_size, replacement=True).to(dtype)
