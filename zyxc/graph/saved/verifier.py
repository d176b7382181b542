"""Verifies a loaded instruction by building it again through its op's constructor."""

from collections.abc import Callable, Sequence

from zyxc.errors import ZyxcError
from zyxc.graph import build
from zyxc.graph.control import control
from zyxc.graph.dtypes import DType
from zyxc.graph.host import collectives
from zyxc.graph.node import Node, Shape
from zyxc.graph.ops import BINARY, UNARY, Op
from zyxc.graph.program import Control, Instruction
from zyxc.graph.sizes.symbols import Size, maximum

_COMBINERS = (Op.ADD, Op.MUL, Op.MAX, Op.MIN)


def is_well_formed(step: Instruction, operands: Sequence[Node]) -> bool:
    """Whether tracing could have given `step` for these operands.

    Its attribute must have the right fields, and an axis among them may not be negative.
    """
    try:
        node = _CONSTRUCTORS[step.op](step, *operands)
    except (ZyxcError, TypeError, ValueError, LookupError):
        return False
    if node is None or (step.shape, step.dtype) != (node.shape, node.dtype):
        return False
    # Giving sizes their values can leave a view that changes nothing, or that steps only once.
    if step.op in (Op.RESHAPE, Op.EXPAND, Op.SLICE) and node is operands[0]:
        return True
    is_same = step.op is node.op and (step.op is Op.SLICE or step.attr == node.attr)
    return is_same and node.inputs == tuple(operands)


def _fits_dtype(bits: int, dtype: DType) -> bool:
    return 0 <= bits < (2 if dtype is DType.Bool else 1 << 8 * dtype.itemsize)


def _constant(step: Instruction) -> Node | None:
    if isinstance(step.attr, Size):
        return Node(Op.CONSTANT, (), (), DType.I64, step.attr)
    is_valid = _fits_dtype(step.attr, step.dtype)
    return Node(Op.CONSTANT, (), step.shape, step.dtype, step.attr) if is_valid else None


def _iota(step: Instruction) -> Node | None:
    return build.iota(step.shape, step.attr, step.dtype) if step.attr < len(step.shape) else None


def _control(step: Instruction, *operands: Node) -> Node | None:
    attr = step.attr
    if not isinstance(attr, Control) or len(attr.bodies) != (2 if attr.kind == "cond" else 1):
        return None
    types, count = [(x.shape, x.dtype) for x in operands], attr.carry_count
    constants = range(count + attr.sequence_count, len(operands))
    for body in attr.bodies:
        given = [(x.shape, x.dtype) for x in body.inputs]
        for slot in range(count, constants.start):
            given[slot] = (attr.length, *given[slot][0]), given[slot][1]
        if given != types or body.collectives or not set(body.invariant) <= set(constants):
            return None
        if [slot for slot, _ in body.updates] != list(range(count)):
            return None
    outputs = {tuple(body.instructions[at][2:4] for at in body.outputs) for body in attr.bodies}
    is_plain = attr == Control(attr.kind, attr.bodies) and types[:1] == [((), DType.Bool)]
    is_valid = {
        "scan": attr.length != 0,
        "while": is_plain and count and outputs == {()},
        "cond": is_plain and not count and len(outputs) == 1,
    }
    return control(attr, operands) if is_valid[attr.kind] else None


def _result(step: Instruction, x: Node) -> Node:
    shape, dtype = x.attr.result_types[step.attr]
    return Node(Op.RESULT, (x,), shape, dtype, step.attr)


def _slice(step: Instruction, x: Node) -> Node | None:
    axis, start, stride = step.attr
    return build.narrow(x, axis, start, step.shape[axis], stride) if stride else None


def _pad(step: Instruction, x: Node) -> Node | None:
    axis, before, stride, fill = step.attr
    after = step.shape[axis] - before - maximum(0, (x.shape[axis] - 1) * stride + 1)
    node = build.pad(x, axis, before, after, 0, stride)
    is_valid = _fits_dtype(fill, x.dtype)
    return Node(Op.PAD, (x,), node.shape, x.dtype, step.attr) if is_valid else None


def _window(step: Instruction, x: Node) -> Node:
    axis, stride, dilation = step.attr
    return build.window(x, axis, step.shape[-1], stride, dilation)


def _reduce(step: Instruction, x: Node) -> Node | None:
    combine, axes = step.attr
    is_valid = combine in _COMBINERS and set(axes) <= set(range(len(x.shape)))
    return build.reduce(x, combine, set(axes)) if is_valid else None


def _scan(step: Instruction, x: Node) -> Node | None:
    combine, axis = step.attr
    return build.scan(x, combine, axis) if combine in _COMBINERS and axis < len(x.shape) else None


def _contract(step: Instruction, left: Node, right: Node) -> Node | None:
    own, other = step.attr
    result_axes = range(len(step.shape))
    has_repeats = len(set(own)) < len(own) or len(set(other)) < len(other)
    if has_repeats or set(own) - set(result_axes) != set(other) - set(result_axes):
        return None
    return build.contract(left, own, right, other, result_axes)


def _gather(step: Instruction, table: Node, indices: Node) -> Node | None:
    is_valid = step.attr < len(table.shape) == len(indices.shape)
    return build.gather(table, indices, step.attr) if is_valid else None


def _scatter(step: Instruction, base: Node, indices: Node, updates: Node) -> Node | None:
    combine, axis = step.attr
    if combine not in (Op.ADD, Op.MAX, Op.MIN, None):
        return None
    if not axis < len(base.shape) == len(indices.shape):
        return None
    node = build.scatter(base, indices, updates, axis, combine)
    if node.op is Op.CAST:  # Tracing widens an F16 or BF16 sum; a saved tape need not have.
        return Node(Op.SCATTER, (base, indices, updates), base.shape, base.dtype, step.attr)
    return node


def _bucket(step: Instruction, *operands: Node) -> Node | None:
    number, signature, position = step.attr.parameters
    op, dtype = collectives.OPS[number], operands[0].dtype
    is_valid = all(x.size and x.dtype is dtype.accumulator for x in operands)
    if not is_valid or (op == "mean" and not dtype.is_float):
        return None
    node = collectives.bucket(operands, op, signature)
    node.attr = collectives.with_sequence_number(node.attr, position)
    return node


def _call(step: Instruction, x: Node, *others: Node) -> Node | None:
    routine, parameters = step.attr
    if routine == collectives.ALL_REDUCE:
        return _bucket(step, x, *others)
    if routine == "argsort":
        (axis,) = parameters
        is_valid = not others and axis < len(x.shape) and not x.dtype.is_half
        return build.call(routine, [x], x.shape, DType.I64, axis) if is_valid else None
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
    Op.CONTROL: _control,
    Op.RESULT: _result,
}
