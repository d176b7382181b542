"""Computed relations for shape and dtype inference."""

from zyxc.egraph.egglog.terms import constant_text, parse_constant
from zyxc.egraph.relations.table import relation
from zyxc.graph import build
from zyxc.graph.dtypes import DType
from zyxc.graph.node import Node, Shape
from zyxc.graph.ops import BINARY, UNARY, Op


def tensor(shape: Shape, dtype: DType = DType.F32) -> Node:
    if min(shape, default=0) < 0:
        raise ValueError(f"{shape} is not a shape")
    return build.placeholder(0, shape, dtype)


def _has(shape: Shape, axis: int) -> bool:
    return 0 <= axis < len(shape)


@relation
def _float(dtype: DType) -> bool:
    return dtype.is_float


@relation
def _exact(dtype: DType) -> bool:
    return not dtype.is_float


@relation
def _length(shape: Shape, axis: int) -> tuple[int] | None:
    return (tensor(shape).shape[axis],) if _has(shape, axis) else None


@relation
def _spelling(value: str, dtype: DType, shape: Shape) -> tuple[str]:
    tensor(shape)
    return (constant_text(parse_constant(value, dtype), dtype),)


@relation
def unary_dtype(op: Op, dtype: DType) -> tuple[DType] | None:
    return (tensor((), dtype).apply(op).dtype,) if op in UNARY else None


@relation
def binary_dtype(op: Op, dtype: DType) -> tuple[DType] | None:
    return (tensor((), dtype).apply(op, 0).dtype,) if op in BINARY else None


@relation
def _combines(op: str, dtype: DType) -> bool:
    return op in ("max", "min", "replace") or (op in ("add", "mul") and dtype is not DType.Bool)


@relation
def _converts(op: Op, source: DType, target: DType) -> bool:
    return op is Op.CAST or bool(build.bitcast(tensor((), source), target))


@relation
def _reshapes(source: Shape, target: Shape) -> bool:
    return tensor(source).size == tensor(target).size


@relation
def _expands(source: Shape, target: Shape) -> bool:
    pairs = zip(source, tensor(target).shape, strict=True)
    return all(have in (1, want) for have, want in pairs)


@relation
def _permuted(numbers: Shape, order: Shape) -> tuple[Shape] | None:
    if sorted(order) != list(range(len(numbers))):
        return None
    return (tuple(numbers[axis] for axis in order),)


@relation
def _keeps_order(shape: Shape, order: Shape) -> bool:
    moved = [axis for axis in order if shape[axis] != 1]
    return moved == sorted(moved)


@relation
def _sliced(shape: Shape, axis: int, start: int, step: int, count: int) -> tuple[Shape] | None:
    if not _has(shape, axis) or count < 1 or not step:
        return None
    return (build.narrow(tensor(shape), axis, start, count, step).shape,)


@relation
def _padded(shape: Shape, axis: int, before: int, step: int, length: int) -> tuple[Shape] | None:
    after = length - before - (shape[axis] - 1) * step - 1
    if not _has(shape, axis):
        return None
    return (build.pad(tensor(shape), axis, before, after, step=step).shape,)


@relation
def _windowed(shape: Shape, axis: int, step: int, dilation: int, size: int) -> tuple[Shape] | None:
    if not _has(shape, axis):
        return None
    return (build.window(tensor(shape), axis, size, step, dilation).shape,)


@relation
def _joined(first: Shape, second: Shape, axis: int) -> tuple[Shape] | None:
    if not _has(first, axis):
        return None
    return (build.concat([tensor(first), tensor(second)], axis).shape,)


@relation
def _reduced(shape: Shape, axes: Shape) -> tuple[Shape] | None:
    if not axes or list(axes) != [axis for axis in range(len(shape)) if axis in axes]:
        return None
    return (build.reduce(tensor(shape), Op.ADD, axes).shape,)


@relation
def _indexes(table: Shape, indices: Shape, dtype: DType, axis: int) -> bool:
    return _has(indices, axis) and bool(build.gather(tensor(table), tensor(indices, dtype), axis))
