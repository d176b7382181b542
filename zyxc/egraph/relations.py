"""The relations that rules consult and Python computes: arithmetic on axes, labels and bits.

Each function takes a relation's leading columns. It returns the remaining columns, True if there
are none, or a false value where the relation does not hold.
"""

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np

from zyxc.egraph.terms import (
    Field,
    constant_text,
    list_text,
    parse_constant,
    parse_list,
    parse_op,
)
from zyxc.errors import ZyxcError
from zyxc.graph import build
from zyxc.graph.dtypes import Array, DType, from_bits, to_bits
from zyxc.graph.interpreter import evaluate
from zyxc.graph.node import Node, Shape
from zyxc.graph.ops import BINARY, UNARY, Op, Reduction
from zyxc.graph.program import Instruction

Labels: TypeAlias = tuple[int, ...]
_Function = TypeVar("_Function", bound=Callable[..., Any])

_PARSERS: dict[Any, Callable[[str], Any]] = {
    int: int,
    str: str,
    Shape: parse_list,
    DType: DType.__getitem__,
    Op: parse_op,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {}
# For each relation, what reads the columns that a query must bind.
COMPUTED: dict[str, list[Callable[[str], Any]]] = {}

_LONGEST_FOLD = 1 << 20


@functools.lru_cache(maxsize=1 << 14)
def answer(relation: str, question: tuple[str, ...]) -> tuple[Field, ...] | None:
    """The row of `relation` that starts with `question`, if there is one."""
    try:
        given = [parse(text) for parse, text in zip(COMPUTED[relation], question, strict=True)]
        found = _FUNCTIONS[relation](*given)
    except (ZyxcError, ValueError, TypeError, LookupError):
        return None  # a user's rule can ask about any nonsense
    if not found:
        return None
    return (*question, *(() if found is True else map(_field, found)))


def _field(value: Shape | DType | Field) -> Field:
    if isinstance(value, tuple):
        return list_text(value)
    return value.name if isinstance(value, DType) else value


def _relation(function: _Function) -> _Function:
    name = function.__name__.strip("_").replace("_", "-")
    parameters = inspect.signature(function).parameters.values()
    COMPUTED[name] = [_PARSERS[parameter.annotation] for parameter in parameters]
    _FUNCTIONS[name] = function
    return function


def _tensor(shape: Shape, dtype: DType = DType.F32) -> Node:
    if min(shape, default=0) < 0:
        raise ValueError(f"{shape} is not a shape")
    return build.placeholder(0, shape, dtype)


def _has(shape: Shape, axis: int) -> bool:
    return 0 <= axis < len(shape)


# Shapes and dtypes


@_relation
def _float(dtype: DType) -> bool:
    return dtype.is_float


@_relation
def _exact(dtype: DType) -> bool:
    return not dtype.is_float


@_relation
def _length(shape: Shape, axis: int) -> tuple[int] | None:
    return (_tensor(shape).shape[axis],) if _has(shape, axis) else None


@_relation
def _spelling(value: str, dtype: DType, shape: Shape) -> tuple[str]:
    _tensor(shape)
    return (constant_text(parse_constant(value, dtype), dtype),)


@_relation
def _unary_dtype(op: Op, dtype: DType) -> tuple[DType] | None:
    return (_tensor((), dtype).apply(op).dtype,) if op in UNARY else None


@_relation
def _binary_dtype(op: Op, dtype: DType) -> tuple[DType] | None:
    return (_tensor((), dtype).apply(op, 0).dtype,) if op in BINARY else None


@_relation
def _combines(op: str, dtype: DType) -> bool:
    return op in ("max", "min", "replace") or (op in ("add", "mul") and dtype is not DType.Bool)


@_relation
def _converts(op: Op, source: DType, target: DType) -> bool:
    return op is Op.CAST or bool(build.bitcast(_tensor((), source), target))


@_relation
def _reshapes(source: Shape, target: Shape) -> bool:
    return _tensor(source).size == _tensor(target).size


@_relation
def _expands(source: Shape, target: Shape) -> bool:
    pairs = zip(source, _tensor(target).shape, strict=True)
    return all(have in (1, want) for have, want in pairs)


@_relation
def _permuted(numbers: Shape, order: Shape) -> tuple[Shape] | None:
    if sorted(order) != list(range(len(numbers))):
        return None
    return (tuple(numbers[axis] for axis in order),)


@_relation
def _keeps_order(shape: Shape, order: Shape) -> bool:
    moved = [axis for axis in order if shape[axis] != 1]
    return moved == sorted(moved)


@_relation
def _sliced(shape: Shape, axis: int, start: int, step: int, count: int) -> tuple[Shape] | None:
    if not _has(shape, axis) or count < 1 or not step:
        return None
    return (build.narrow(_tensor(shape), axis, start, count, step).shape,)


@_relation
def _padded(shape: Shape, axis: int, before: int, step: int, length: int) -> tuple[Shape] | None:
    after = length - before - (shape[axis] - 1) * step - 1
    if not _has(shape, axis):
        return None
    return (build.pad(_tensor(shape), axis, before, after, step=step).shape,)


@_relation
def _windowed(shape: Shape, axis: int, step: int, dilation: int, size: int) -> tuple[Shape] | None:
    if not _has(shape, axis):
        return None
    return (build.window(_tensor(shape), axis, size, step, dilation).shape,)


@_relation
def _joined(first: Shape, second: Shape, axis: int) -> tuple[Shape] | None:
    if not _has(first, axis):
        return None
    return (build.concat([_tensor(first), _tensor(second)], axis).shape,)


@_relation
def _reduced(shape: Shape, axes: Shape) -> tuple[Shape] | None:
    if not axes or list(axes) != [axis for axis in range(len(shape)) if axis in axes]:
        return None
    return (build.reduce(_tensor(shape), Op.ADD, axes).shape,)


@_relation
def _contracted(first: Shape, left: Labels, second: Shape, right: Labels) -> tuple[Shape] | None:
    repeats = len(set(left)) < len(left) or len(set(right)) < len(right)
    if repeats or any(label < 0 for label in set(left) ^ set(right)):
        return None
    node = build.contract(_tensor(first), left, _tensor(second), right, _result(left, right))
    return (node.shape,) if node.attr == (left, right) else None


@_relation
def _indexes(table: Shape, indices: Shape, dtype: DType, axis: int) -> bool:
    return _has(indices, axis) and bool(build.gather(_tensor(table), _tensor(indices, dtype), axis))


# Constants


def _array(value: str, dtype: DType) -> Array:
    return from_bits(parse_constant(value, dtype), dtype)


def _evaluated(op: Op, dtype: DType, *operands: Array, attr: Any = None) -> str:
    with np.errstate(all="ignore"):
        result = evaluate(Instruction(op, (), (), dtype, attr), operands)
    return constant_text(int(result.view(dtype.unsigned.numpy)), dtype)


@_relation
def _folded_unary(op: Op, dtype: DType, x: str) -> tuple[str] | None:
    return _unary_dtype(op, dtype) and (_evaluated(op, dtype, _array(x, dtype)),)


@_relation
def _folded_binary(op: Op, dtype: DType, a: str, b: str) -> tuple[str, DType] | None:
    result = _binary_dtype(op, dtype)
    return result and (_evaluated(op, result[0], _array(a, dtype), _array(b, dtype)), result[0])


@_relation
def _folded_conversion(op: Op, source: DType, target: DType, x: str) -> tuple[str]:
    return (_evaluated(op, target, _array(x, source)),)


@_relation
def _folded_reduction(op: Op, dtype: DType, x: str, shape: Shape, axes: Shape) -> tuple[str] | None:
    count = math.prod(shape[axis] for axis in axes)
    if count > _LONGEST_FOLD:
        return None
    row = np.broadcast_to(_array(x, dtype), count)
    return (_evaluated(Op.REDUCE, dtype, row, attr=Reduction(op, (0,))),)


@_relation
def _reciprocal(value: str, dtype: DType) -> tuple[str] | None:
    number = float(_array(value, dtype))
    if not dtype.is_float or abs(math.frexp(number)[0]) != 0.5:
        return None
    bits = to_bits(1 / number, dtype)
    inverse = float(from_bits(bits, dtype))
    # Devices may flush subnormals, and those of F32 reach highest among the wider floats.
    normal = min(abs(number), abs(inverse)) >= np.finfo(np.float32).smallest_normal
    return (constant_text(bits, dtype),) if normal and inverse * number == 1 else None


@_relation
def _negated(value: str, dtype: DType) -> tuple[str] | None:
    return _folded_unary(Op.NEG, dtype, value)


@_relation
def _all_ones(dtype: DType) -> tuple[str]:
    return (constant_text(to_bits(-1, dtype), dtype),)


# The bits of significand and of exponent.
_FLOAT_BITS = {DType.F16: (11, 5), DType.BF16: (8, 8), DType.F32: (24, 8), DType.F64: (53, 11)}


@_relation
def _lossless(source: DType, through: DType, target: DType) -> bool:
    low, high = source.bounds
    if not through.is_float:
        return through.bounds[0] <= low and high <= through.bounds[1]
    digits, exponent = _FLOAT_BITS[through]
    if source.is_float:
        return _FLOAT_BITS[source][0] <= digits and _FLOAT_BITS[source][1] <= exponent
    # A negative integer wraps into U64, but a negative float has no defined value there.
    return max(-low, high) <= 2**digits and not (low and target is DType.U64)


# Contractions


def _result(left: Labels, right: Labels) -> range:
    return range(max((*left, *right, -1)) + 1)


def _numbered(
    left: Sequence[int], right: Sequence[int], result: Sequence[int]
) -> tuple[Labels, Labels]:
    """Any labels, renamed as `Contraction` wants them."""
    summed = [label for label in left if label not in result]
    names = {label: axis for axis, label in enumerate(result)}
    names |= {label: -1 - order for order, label in enumerate(summed)}
    return tuple(names[label] for label in left), tuple(names[label] for label in right)


@_relation
def _swapped(left: Labels, right: Labels) -> tuple[Labels, Labels]:
    return _numbered(right, left, _result(left, right))


@_relation
def _operand_unpermuted(order: Shape, left: Labels, right: Labels) -> tuple[Labels, Labels]:
    before = [left[order.index(axis)] for axis in range(len(order))]
    return _numbered(before, right, _result(left, right))


@_relation
def _result_permuted(order: Shape, left: Labels, right: Labels) -> tuple[Labels, Labels]:
    return _numbered(left, right, order)


@_relation
def _summed_labels(shape: Shape, axes: Shape) -> tuple[Labels]:
    every = range(len(shape))
    return _numbered(every, every, [axis for axis in every if axis not in axes])[:1]


@_relation
def _unbroadcast(
    small: Shape, shape: Shape, left: Labels, right: Labels
) -> tuple[Shape, Labels, Labels] | None:
    # Summing the other operand first would lose the NaN of inf - inf, so summed axes must stay.
    kept = [
        axis for axis, label in enumerate(left) if not (small[axis] == 1 and 0 <= label in right)
    ]
    if any(small[axis] != shape[axis] for axis in kept):
        return None
    return tuple(small[axis] for axis in kept), tuple(left[axis] for axis in kept), right


@_relation
def _regrouped(
    a_shape: Shape,
    b_shape: Shape,
    c_shape: Shape,
    inner_left: Labels,
    inner_right: Labels,
    ab: Labels,
    c: Labels,
) -> tuple[Labels, ...] | None:
    # A dot product of rows is often subtracted from its own terms, as in softmax's gradient,
    # and cancels exactly only while it is computed from them.
    if set(ab) == set(c):
        return None
    a, b = (
        [ab[label] if label >= 0 else label - len(ab) for label in labels]
        for labels in (inner_left, inner_right)
    )
    sizes = dict(zip((*a, *b, *c), (*a_shape, *b_shape, *c_shape), strict=True))

    def work(*operands: Sequence[int]) -> int:
        return math.prod(sizes[label] for label in set().union(*operands))

    # C's new axes take the place of the first one summed away, as in a product of matrices.
    survives = [label >= 0 or label in a for label in b]
    place = [*survives, False].index(False)
    bc = [label for label, survived in zip(b, survives, strict=True) if survived]
    bc[place:place] = [label for label in c if label not in b]
    if work(b, c) + work(a, bc) >= work(a, b) + work(ab, c):
        return None
    return (*_numbered(b, c, bc), *_numbered(a, bc, _result(ab, c)))


@_relation
def _weight_layout(
    scale: Shape, weights: Shape, left: Labels, right: Labels
) -> tuple[Shape] | None:
    """The shape that lines a scale of the result up with the right operand's axes."""
    varying = [axis for axis, size in enumerate(scale) if size != 1]
    if [label for label in right if label in varying] != varying:
        return None
    pairs = zip(right, weights, strict=True)
    return (tuple(size if label in varying else 1 for label, size in pairs),)
