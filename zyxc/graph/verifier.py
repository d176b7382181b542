"""Checking instructions from outside, by making each again through its constructor."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from zyxc.errors import ZyxcError
from zyxc.graph import build, collectives
from zyxc.graph.dtypes import DType
from zyxc.graph.node import Node, Shape
from zyxc.graph.ops import BINARY, UNARY, Op
from zyxc.graph.program import Instruction

_FOLDS = (Op.ADD, Op.MUL, Op.MAX, Op.MIN)


def is_sound(step: Instruction, operands: Sequence[Node]) -> bool:
    """Whether tracing could have given `step` for these operands.

    Its attribute must have the right fields, and an axis among them may not be negative.
    """
    try:
        made = _CONSTRUCTORS[step.op](step, *operands)
    except (ZyxcError, TypeError, ValueError, LookupError):
        return False
    if made is None or made.inputs != tuple(operands):
        return False
    return step == Instruction(made.op, step.operands, made.shape, made.dtype, made.attr)


def _are_bits(bits: int, dtype: DType) -> bool:
    return 0 <= bits < (2 if dtype is DType.Bool else 1 << 8 * dtype.itemsize)


def _constant(step: Instruction) -> Node | None:
    is_fit = _are_bits(step.attr, step.dtype)
    return Node(Op.CONSTANT, (), step.shape, step.dtype, step.attr) if is_fit else None


def _iota(step: Instruction) -> Node | None:
    return build.iota(step.shape, step.attr, step.dtype) if step.attr < len(step.shape) else None


def _slice(step: Instruction, x: Node) -> Node | None:
    axis, start, stride = step.attr
    return build.narrow(x, axis, start, step.shape[axis], stride) if stride else None


def _pad(step: Instruction, x: Node) -> Node | None:
    axis, before, stride, fill = step.attr
    after = step.shape[axis] - before - max(0, (x.shape[axis] - 1) * stride + 1)
    made = build.pad(x, axis, before, after, 0, stride)
    if made is x or not _are_bits(fill, x.dtype):
        return None
    made.attr = made.attr._replace(fill=fill)
    return made


def _window(step: Instruction, x: Node) -> Node:
    axis, stride, dilation = step.attr
    return build.window(x, axis, step.shape[-1], stride, dilation)


def _reduce(step: Instruction, x: Node) -> Node | None:
    combine, axes = step.attr
    is_fit = combine in _FOLDS and set(axes) <= set(range(len(x.shape)))
    return build.reduce(x, combine, set(axes)) if is_fit else None


def _scan(step: Instruction, x: Node) -> Node | None:
    combine, axis = step.attr
    return build.scan(x, combine, axis) if combine in _FOLDS and axis < len(x.shape) else None


def _contract(step: Instruction, left: Node, right: Node) -> Node | None:
    own, other = step.attr
    kept = range(len(step.shape))
    has_repeats = len(set(own)) < len(own) or len(set(other)) < len(other)
    if has_repeats or set(own) - set(kept) != set(other) - set(kept):
        return None
    return build.contract(left, own, right, other, kept)


def _gather(step: Instruction, table: Node, indices: Node) -> Node | None:
    is_fit = step.attr < len(table.shape) == len(indices.shape)
    return build.gather(table, indices, step.attr) if is_fit else None


def _scatter(step: Instruction, base: Node, indices: Node, updates: Node) -> Node | None:
    combine, axis = step.attr
    if combine not in (Op.ADD, Op.MAX, Op.MIN, None):
        return None
    if not axis < len(base.shape) == len(indices.shape):
        return None
    made = build.scatter(base, indices, updates, axis, combine)
    if made.op is Op.CAST:  # Tracing widens a sum of halves, but a saved tape need not have.
        return Node(Op.SCATTER, (base, indices, updates), base.shape, base.dtype, step.attr)
    return made


def _bucket(step: Instruction, *operands: Node) -> Node | None:
    number, signature, turn = step.attr.parameters
    op, dtype = collectives.OPS[number], operands[0].dtype
    is_fit = all(x.size and x.dtype is dtype.accumulator for x in operands)
    if not is_fit or (op == "mean" and not dtype.is_float):
        return None
    made = collectives.bucket(operands, op, signature)
    made.attr = collectives.in_turn(made.attr, turn)
    return made


def _call(step: Instruction, x: Node, *others: Node) -> Node | None:
    routine, parameters = step.attr
    if routine == collectives.ALL_REDUCE:
        return _bucket(step, x, *others)
    if routine == "argsort":
        (axis,) = parameters
        is_fit = not others and axis < len(x.shape) and not x.dtype.is_half
        return build.call(routine, [x], x.shape, DType.I64, axis) if is_fit else None
    *batch, rows, columns = x.shape
    if x.dtype not in (DType.F32, DType.F64):
        return None
    if routine in ("fft", "ifft"):
        return build.call(routine, [x], x.shape, x.dtype) if rows and columns == 2 else None
    if rows != columns:
        return None
    tails: dict[str, Shape] = {
        "cholesky": (rows, rows),
        "cofactors": (rows, rows),
        "det": (),
        "eigh": (rows + 1, rows),
        "eigvalsh": (rows,),
        "slogdet": (2,),
    }
    if routine != "solve":
        return build.call(routine, [x], (*batch, *tails[routine]), x.dtype)
    (right,) = others
    if (right.shape[:-1], right.dtype) != (x.shape[:-1], x.dtype):
        return None
    return build.call(routine, [x, right], (*batch, rows, right.shape[-1] + 1), x.dtype)


_CONSTRUCTORS: dict[Op, Callable[..., Node | None]] = {
    **dict.fromkeys(UNARY, lambda step, x: x.apply(step.op)),
    **dict.fromkeys(BINARY, lambda step, left, right: left.apply(step.op, right)),
    Op.CONSTANT: _constant,
    Op.IOTA: _iota,
    Op.WHERE: lambda step, *operands: build.where(*operands),
    Op.CAST: lambda step, x: build.cast(x, step.dtype),
    Op.BITCAST: lambda step, x: build.bitcast(x, step.dtype),
    Op.RESHAPE: lambda step, x: build.reshape(x, step.shape),
    Op.EXPAND: lambda step, x: build.expand(x, step.shape),
    Op.PERMUTE: lambda step, x: build.permute(x, step.attr),
    Op.SLICE: _slice,
    Op.PAD: _pad,
    Op.WINDOW: _window,
    Op.CONCAT: lambda step, *parts: build.concat(parts, step.attr),
    Op.REDUCE: _reduce,
    Op.SCAN: _scan,
    Op.CONTRACT: _contract,
    Op.GATHER: _gather,
    Op.SCATTER: _scatter,
    Op.CALL: _call,
}
