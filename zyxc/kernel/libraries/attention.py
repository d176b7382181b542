"""Plain or causal attention, or its gradients, as a library's fused attention."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple, TypeAlias

from zyxc.graph.dtypes import DType, from_bits
from zyxc.graph.ops import Op
from zyxc.kernel.generator import Unsupported
from zyxc.kernel.gpu.template import outermost_first
from zyxc.kernel.ir.computation import (
    Apply,
    Element,
    Expression,
    IndexValue,
    Literal,
    Output,
    Reduce,
    outermost_reductions,
    substituted,
    walk,
)
from zyxc.kernel.ir.index import Variable, volume
from zyxc.kernel.libraries.staging import LibraryCall
from zyxc.kernel.lower.nesting import Nesting, are_equal

_Operands: TypeAlias = dict[str, tuple[Expression, Variable, Variable]]  # with their own two axes


class _Softmax(NamedTuple):
    """Of `scale * q @ k.T`, perhaps under a causal `mask`."""

    value: Expression
    q: Expression
    k: Expression
    scale: float
    mask: Expression | None
    queries: Variable
    keys: Variable
    features: Variable


class _Result(NamedTuple):
    role: str
    product: Reduce
    softmax: _Softmax
    operands: _Operands


def describe_attention(call: LibraryCall, nesting: Nesting) -> None:
    found: list[tuple[_Result, Output]] = []
    for node, place in zip(nesting.outputs, nesting.targets, strict=True):
        position = tuple(axis.index for axis in nesting.axes(node.shape))
        output = Output(place(position), nesting.value(node, position))
        products = outermost_reductions([output.value])
        _require(len(products) == 1 and products[0].axes == output.target.axes)
        found.append((_result(products[0]), output))
    first, roles = found[0][0].softmax, [result.role for result, _ in found]
    batch = [Variable("batch", axis.extent) for axis in _batch(first)]
    operands: dict[str, Expression] = {}
    sides: dict[str, list[Variable]] = {}
    for (_, _, softmax, given), _ in found:
        _require((softmax.scale, not softmax.mask) == (first.scale, not first.mask))
        _require([x.extent for x in _batch(softmax)] == [x.extent for x in batch])
        for role, (value, *axes) in given.items():
            own = sides.setdefault(role, [Variable(role, axis.extent) for axis in axes])
            names = dict(zip((*_batch(softmax), *axes), (*batch, *own), strict=True))
            _require(value.axes == names.keys())
            value = substituted(value, {old: new.index for old, new in names.items()})
            _require(are_equal(operands.setdefault(role, value), value))
    dtype, is_gradient = operands["q"].dtype, roles != ["o"]
    _require(len(set(roles)) == len(roles) and "v" in operands)
    _require(dtype.is_half and all(each.dtype is dtype for each in operands.values()))
    shapes = {}
    for role, value in operands.items():
        call.operand(role, value, _layout(batch, *sides[role]))
        shapes[role] = [volume(batch[:-1]), volume(batch[-1:]), *(x.extent for x in sides[role])]
    shapes["o"] = [*shapes["q"][:-1], shapes["v"][-1]]
    for (role, product, softmax, _), output in found:
        length = softmax.queries if role in ("o", "dq") else softmax.keys
        axes = _layout(_batch(softmax), length, _only(product.axes - {*_batch(softmax), length}))
        call.result(role, product, dtype, axes, [output])
    if is_gradient:
        call.scratch("statistics", DType.F32, math.prod(shapes["q"][:-1]))
        for role in (each for each in ("o", "dq", "dk", "dv") if each not in roles):
            call.scratch(role, dtype, math.prod(shapes[role[-1]]))
    call.call = {
        "kind": "attention gradient" if is_gradient else "attention",
        "shapes": {role: shapes[role] for role in "qkvo"},
        "scale": first.scale,
        "is_causal": first.mask is not None,
        "dtypes": [dtype.name, dtype.name],
    }


def _layout(batch: Sequence[Variable], length: Variable, width: Variable) -> list[Variable]:
    """The heads are within each token, as a projection leaves them."""
    return [*batch[:-1], length, *batch[-1:], width]


def _batch(softmax: _Softmax) -> list[Variable]:
    loads = [each for each in walk([softmax.q]) if isinstance(each, Element)]
    return outermost_first(softmax.q.axes - {softmax.queries, softmax.features}, loads)


def _result(product: Reduce) -> _Result:
    """Which of the attention's results `product` is, and all that it is computed from."""
    _require(product.combine is Op.ADD and len(product.factors) == 2)
    weights, other = sorted(map(_unrounded, product.factors), key=_is_plain)
    summed, other = _only(product.reduction_axes), _narrow(other)
    operands: _Operands
    try:
        softmax, operands = _softmax(weights), {}
    except Unsupported:
        softmax, operands = _score_gradient(weights)
    _, q, k, _, _, queries, keys, features = softmax
    is_gradient = bool(operands)
    operands |= {"q": (q, queries, features), "k": (k, keys, features)}
    _require(summed in (queries, keys))
    width = _only(other.axes - weights.axes)
    if is_gradient:
        role, name = ("dq", "k") if summed is keys else ("dk", "q")
        _require(are_equal(substituted(operands[name][0], {features: width.index}), other))
    else:
        role, name = ("o", "v") if summed is keys else ("dv", "do")
        operands[name] = other, summed, width
    return _Result(role, product, softmax, operands)


def _softmax(value: Expression) -> _Softmax:
    powers, share = _binary(value, Op.MUL, lambda first: _is(first, Op.EXP))
    one, total = _operands(share, Op.DIV)
    scores, maximum = _operands(_operands(powers, Op.EXP)[0], Op.SUB)
    keys = _reduces(maximum, Op.MAX, scores)
    _require(_number(one) == 1 and _reduces(total, Op.ADD, powers) is keys)
    mask = None
    if _is(scores, Op.WHERE):
        mask, scores, fill = _operands(scores, Op.WHERE)
        _require(_number(fill) == -math.inf)
    product, scale = _scaled(scores)
    q, k, features = _product(product, keys)
    queries = _only(q.axes - k.axes)
    if mask:
        sides = (IndexValue(DType.I32, axis.index) for axis in (keys, queries))
        _require(are_equal(mask, Apply(DType.Bool, Op.LE, tuple(sides))))
    return _Softmax(value, q, k, scale, mask, queries, keys, features)


def _score_gradient(
    value: Expression,
) -> tuple[_Softmax, _Operands]:
    """`scale * p * (dp - sum(dp * p))`, where `dp` is `do @ v.T`."""
    value, scale = _scaled(value)
    mask = None
    if _is(value, Op.WHERE):
        mask, value, fill = _operands(value, Op.WHERE)
        _require(_number(fill) == 0)
    centred, weights = _binary(value, Op.MUL, lambda first: _is(first, Op.SUB))
    softmax, (slope, mean) = _softmax(weights), _operands(centred, Op.SUB)
    _require(scale == softmax.scale and (not mask or bool(softmax.mask)))
    _require(not (mask and softmax.mask) or are_equal(mask, softmax.mask))
    _require(isinstance(mean, Reduce) and mean.combine is Op.ADD)
    assert isinstance(mean, Reduce)
    terms = mean.factors if len(mean.factors) == 2 else _operands(mean.factors[0], Op.MUL)
    is_mean = any(all(map(are_equal, pair, (slope, weights))) for pair in (terms, terms[::-1]))
    _require(is_mean and mean.reduction_axes == {softmax.keys})
    do, v, width = _product(slope, softmax.keys)
    return softmax, {"do": (do, softmax.queries, width), "v": (v, softmax.keys, width)}


def _product(value: Expression, keys: Variable) -> tuple[Expression, Expression, Variable]:
    """Its narrow operands, the one along `keys` last, and the axis that it sums over."""
    if not (isinstance(value, Reduce) and len(value.factors) == 2):
        raise Unsupported
    a, b = sorted(map(_narrow, value.factors), key=lambda each: keys in each.axes)
    _require(_is_plain(a) and _is_plain(b))
    return a, b, _only(value.reduction_axes)


def _scaled(value: Expression) -> tuple[Expression, float]:
    if _is(value, Op.MUL) and any(isinstance(each, Literal) for each in value.parts):
        factor, rest = _binary(value, Op.MUL, lambda first: isinstance(first, Literal))
        return rest, _number(factor)
    return value, 1.0


def _reduces(value: Expression, combine: Op, term: Expression) -> Variable:
    if not (isinstance(value, Reduce) and value.combine is combine and len(value.factors) == 1):
        raise Unsupported
    _require(are_equal(value.factors[0], term))
    return _only(value.reduction_axes)


def _is_plain(value: Expression) -> bool:
    return not outermost_reductions([value])


def _narrow(value: Expression) -> Expression:
    return value.parts[0] if _is(value, Op.CAST) and value.parts[0].dtype.is_half else value


def _unrounded(value: Expression) -> Expression:
    """Weights that were rounded to a narrow type, as the library rounds them too."""
    narrow = _narrow(value)
    is_rounded = narrow is not value and _is(narrow, Op.CAST) and not _is_plain(narrow)
    return narrow.parts[0] if is_rounded else value


def _is(value: Expression, op: Op) -> bool:
    return isinstance(value, Apply) and value.op is op


def _operands(value: Expression, op: Op) -> tuple[Expression, ...]:
    _require(_is(value, op))
    return value.parts


def _binary(
    value: Expression, op: Op, is_first: Callable[[Expression], bool]
) -> tuple[Expression, ...]:
    """The operands of a commutative op, in the wanted order."""
    operands = _operands(value, op)
    return operands if is_first(operands[0]) else operands[::-1]


def _number(value: Expression) -> float:
    return float(from_bits(value.bits, value.dtype)) if isinstance(value, Literal) else math.nan


def _only(axes: Collection[Variable]) -> Variable:
    _require(len(axes) == 1)
    return next(iter(axes))


def _require(condition: object) -> None:
    if not condition:
        raise Unsupported
