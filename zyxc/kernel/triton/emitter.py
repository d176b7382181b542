"""Emitting a computation's expressions for a block of rows and columns at a time."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from zyxc.graph.dtypes import DType, to_bits
from zyxc.graph.ops import SLOW_OPS, Op, identity
from zyxc.kernel.dot_instructions import narrow_source
from zyxc.kernel.generator import Unsupported
from zyxc.kernel.gpu.template import next_power_of_two
from zyxc.kernel.ir.computation import (
    Apply,
    Element,
    Expression,
    Guarded,
    IndexValue,
    Literal,
    Lookup,
    Output,
    Reduce,
)
from zyxc.kernel.ir.index import Index, Variable, ceil_div, unravel, volume
from zyxc.kernel.triton import scalars
from zyxc.kernel.triton.softmax import OnlineSoftmax
from zyxc.kernel.triton.writer import Block, Scope, Writer

MIN_BLOCK = 16  # along each axis of a `tl.dot`
_WHOLE_INNER, _INNER_DEPTH = 128, 64  # of a matmul that is within another reduction's loop
_SLOW_OPERATIONS = 12
# The time of a multiply-add, against one outside the tensor cores.
_NARROW_COST, _TF32_COST, _F32_COST = 1 / 16, 1 / 6, 1.1
_COMBINERS = {Op.ADD: "{} + {}", Op.MAX: "maximum({}, {})", Op.MIN: "minimum({}, {})"}


def block_size(wanted: int, extent: int) -> int:
    return max(MIN_BLOCK, min(wanted, next_power_of_two(extent)))


@dataclass(frozen=True, eq=False)
class Lanes:
    """`size` consecutive points of some axes. Those beyond `flat.extent` are masked."""

    flat: Variable
    size: int
    numbers: Block  # a vector
    is_ragged: bool


class Frame(NamedTuple):
    """An index for each axis, and which lanes are the rows and the columns of a block."""

    axes: Mapping[Variable, Index]
    rows: Lanes | None
    columns: Lanes | None
    guards: tuple[Block, ...] = ()  # Loads are in bounds only where these hold.

    def follows(self, expression: Expression, lanes: Lanes | None) -> bool:
        return bool(lanes and any(lanes.flat in self.axes[x].variables for x in expression.axes))


class Tiling(NamedTuple):
    depth: int  # the steps of a reduction that are taken at a time
    stages: int
    has_tf32: bool
    part: Variable  # of a split reduction


class BlockEmitter:
    def __init__(
        self, writer: Writer, tiling: Tiling, order: Mapping[Reduce, Sequence[Variable]]
    ) -> None:
        """`order` is that of each reduction's axes."""
        self._writer, self._tiling, self._order = writer, tiling, order
        self._variables: dict[Variable, Block] = {}  # all but lanes
        self._known: dict[object, Block] = {}
        self._nesting = self._accumulators = 0

    def scalar(self, variable: Variable, text: str) -> None:
        self._variables[variable] = self._writer.define(text)

    def lanes(self, axes: Sequence[Variable], size: int, start: Index) -> Lanes:
        flat = Variable("flat", volume(axes))
        first = self.index(start, Frame({}, None, None))
        numbers = self._writer.define(f"{first} + tl.arange(0, {size})", [first])
        return Lanes(flat, size, numbers, start.high + size > flat.extent)

    def _spread(self, lanes: Lanes, frame: Frame) -> Block:
        return self._oriented(lanes.numbers, lanes, frame)

    def _oriented(self, vector: Block, lanes: Lanes, frame: Frame) -> Block:
        if lanes is frame.rows:
            return self._writer.define(f"{vector}[:, None]", [vector._replace(rows=lanes.size)], 0)
        return self._writer.define(f"{vector}[None, :]", [vector._replace(columns=lanes.size)], 0)

    def index(self, index: Index, frame: Frame) -> Block:
        local = index.substitute(frame.axes)
        lanes = {each.flat: each for each in (frame.rows, frame.columns) if each}
        is_wide = any(max(-each.low, each.high) >= 2**30 for each in local.nested())
        blocks: dict[Variable, Block] = {}
        for variable in local.variables:
            if isinstance(variable, Lookup):
                value = self.value(variable.value, frame)
                text = f"tl.minimum(tl.maximum({value}.to(tl.int64), 0), {variable.extent - 1})"
                blocks[variable] = self._writer.define(text, [value])
            elif variable in lanes:
                blocks[variable] = self._spread(lanes[variable], frame)
            else:
                blocks[variable] = self._variables[variable]
        if not blocks:
            return self._writer.define(scalars.literal(to_bits(local.offset, DType.I32), DType.I32))
        suffix = ".to(tl.int64)" if is_wide else ""
        text = local.format(lambda variable: f"{blocks[variable]}{suffix}", "clamp")
        return self._writer.define(text.replace(" / ", " // "), list(blocks.values()), 0.25)

    def _in_range(self, lanes: Iterable[Lanes | None], frame: Frame) -> list[Block]:
        spread = [(self._spread(x, frame), x.flat.extent) for x in lanes if x and x.is_ragged]
        return [self._writer.define(f"{x} < {extent}", [x]) for x, extent in spread]

    def _all(self, conditions: Sequence[Block]) -> Block:
        return self._writer.define(" & ".join(map(str, conditions)), conditions, 0.25)

    def _where(self, conditions: Sequence[Block], value: Block, otherwise: Block) -> Block:
        if not conditions:
            return value
        operands = self._all(conditions), value, otherwise
        return self._writer.define("tl.where({}, {}, {})".format(*operands), operands)

    def _constant(self, number: float, dtype: DType) -> Block:
        return self._writer.define(scalars.literal(to_bits(number, dtype), dtype))

    def value(self, expression: Expression, frame: Frame) -> Block:
        if (key := _key(expression, frame)) not in self._known:
            self._known[key] = self._compute(expression, frame)
        return self._known[key]

    def _compute(self, expression: Expression, frame: Frame) -> Block:
        define, dtype = self._writer.define, expression.dtype
        match expression:
            case Apply(op=op, operands=operands):
                blocks = [self.value(each, frame) for each in operands]
                text = scalars.operation(op, dtype, operands[-1].dtype, list(map(str, blocks)))
                return define(text, blocks, _SLOW_OPERATIONS if op in SLOW_OPS else 1)
            case Literal(bits=bits):
                return define(scalars.literal(bits, dtype))
            case IndexValue(index=index):
                block = self.index(index, frame)
                return define(f"{block}.to({scalars.type_of(dtype)})", [block], 0)
            case Element():
                return self._load(expression, frame)
            case Guarded():
                return self._guarded(expression, frame)
        assert isinstance(expression, Reduce)
        return self.reduce([expression], frame)[0]

    def _mask(self, element: Element, frame: Frame, is_operand: bool = False) -> list[Block]:
        used = [
            each
            for each in (frame.rows, frame.columns)
            if is_operand or frame.guards or frame.follows(element, each)
        ]
        return [*self._in_range(used, frame), *frame.guards]

    def _load(self, element: Element, frame: Frame, is_operand: bool = False) -> Block:
        """Masked elements are zero."""
        writer, dtype = self._writer, element.dtype
        scalars.type_of(dtype)
        operands = [self.index(element.index, frame)]
        text = f"tl.load({element.buffer.name} + {operands[0]})"
        if conditions := self._mask(element, frame, is_operand):
            operands.append(mask := self._all(conditions))
            if not frame.follows(element, frame.rows) and not frame.follows(element, frame.columns):
                text = f"{text[:-1]} + tl.zeros((1, 1), tl.int32))"
            text = f"{text[:-1]}, {mask}, 0)"
        block = writer.define(f"{text} != 0" if dtype is DType.Bool else text, operands, 0.25)
        writer.read.add(element.buffer)
        writer.work.loaded_bytes += block.rows * block.columns * dtype.itemsize * block.scope.trips
        return block

    def _conditions(self, guarded: Guarded, frame: Frame) -> list[Block]:
        indices = [self.index(each, frame) for each in guarded.conditions]
        return [self._writer.define(f"{each} >= 0", [each]) for each in indices]

    def _guarded(self, guarded: Guarded, frame: Frame) -> Block:
        holds = self._all(self._conditions(guarded, frame))
        fails = self._writer.define(f"~{holds}", [holds])
        inside = self.value(guarded.inside, frame._replace(guards=(*frame.guards, holds)))
        outside = self.value(guarded.outside, frame._replace(guards=(*frame.guards, fails)))
        return self._where([holds], inside, outside)

    def _operand(self, value: Expression, frame: Frame, depth: Lanes) -> Block:
        """Zero beyond the depth. A plain load is left as it is, so that it can be asynchronous."""
        assert frame.rows and frame.columns
        inner, guarded = value, frame
        if isinstance(value, Guarded) and _is_zero(value.outside):
            conditions = self._conditions(value, frame)
            inner, guarded = value.inside, frame._replace(guards=(*frame.guards, *conditions))
        if isinstance(inner, Element):
            block = self._load(inner, guarded, is_operand=True)
        else:
            zero = self._constant(0, value.dtype)
            block = self._where(self._in_range([depth], frame), self.value(value, frame), zero)
        shape = frame.rows.size, frame.columns.size
        copies = self._tiling.stages if block.scope.parent and isinstance(inner, Element) else 1
        self._writer.work.shared_bytes += copies * shape[0] * shape[1] * value.dtype.itemsize
        if (block.rows, block.columns) == shape:
            return block
        whole = block._replace(rows=shape[0], columns=shape[1])
        return self._writer.define(f"tl.broadcast_to({block}, {shape})", [whole], 0)

    def reduce(
        self, reductions: Sequence[Reduce], frame: Frame, softmax: OnlineSoftmax | None = None
    ) -> list[Block]:
        """They are over the same axes, and share a loop. Each is then known to `value`."""
        if frame.guards:
            raise Unsupported
        writer = self._writer
        used = {x for each in reductions for axis in each.axes for x in frame.axes[axis].variables}
        scopes = [x.numbers.scope for x in (frame.rows, frame.columns) if x and x.flat in used]
        parent = writer.innermost(scopes)
        totals = {each: self._accumulator(each, frame, parent) for each in reductions}
        live = sum(each.rows * each.columns for each in totals.values())
        self._accumulators += live
        writer.work.accumulators = max(writer.work.accumulators, self._accumulators)
        for scope, depth, inner in self._steps(reductions[0], frame, parent):
            for each in (each for each in reductions if each not in (softmax or ())):
                step = self._dot if totals[each].columns > 1 else self._combined
                scope.lines.append(f"{totals[each]} = {step(each, totals[each], inner, depth)}")
            if softmax:
                self._rescale(softmax, totals, scope, inner, depth)
        self._accumulators -= live
        if softmax and not softmax.spares_empty_rows:
            top, total = totals[softmax.maximum], totals[softmax.total]
            parent.lines.append(f"{total} = tl.where({top} == -INFINITY, {top} - {top}, {total})")
        for reduction, total in totals.items():
            if total.columns == 1:
                total = self._oriented(total._replace(rows=1), _side(reduction, frame), frame)
            self._known[_key(reduction, frame)] = totals[reduction] = total
        return list(totals.values())

    def _accumulator(self, reduction: Reduce, frame: Frame, scope: Scope) -> Block:
        shape = [x.size for x in (frame.rows, frame.columns) if x and frame.follows(reduction, x)]
        if not shape or reduction.dtype is not DType.F32 or reduction.combine not in _COMBINERS:
            raise Unsupported
        start = self._constant(identity(reduction.combine, DType.F32), DType.F32)
        name = self._writer.fresh("total")
        scope.lines.append(f"{name} = tl.full({tuple(shape)}, {start}, tl.float32)")
        return Block(name, scope, *shape)

    def _steps(
        self, reduction: Reduce, frame: Frame, parent: Scope
    ) -> Iterator[tuple[Scope, Lanes, Frame]]:
        """Yields the body of a reduction's loop, once."""
        axes, wanted, part = self._order[reduction], self._tiling.depth, self._tiling.part
        if self._nesting:
            wanted = _WHOLE_INNER if volume(axes) <= _WHOLE_INNER else _INNER_DEPTH
        size = block_size(wanted, volume(axes))
        turn = Variable("turn", ceil_div(volume(axes), size * part.extent))
        start = (frame.axes[part] * turn.extent + turn.index) * size
        self._nesting += 1
        for scope, counter in self._writer.loop(parent, turn.extent):
            self._variables[turn] = counter
            depth = self.lanes(axes, size, start)
            bound = unravel(depth.flat.index, axes)
            yield scope, depth, frame._replace(axes={**frame.axes, **bound})
        self._nesting -= 1

    def _dot(self, reduction: Reduce, total: Block, frame: Frame, depth: Lanes) -> str:
        if len(reduction.factors) != 2:
            raise Unsupported
        a, b = sorted(reduction.factors, key=lambda each: frame.follows(each, frame.columns))
        if frame.follows(a, frame.columns) or frame.follows(b, frame.rows):
            raise Unsupported
        narrow_a, narrow_b = narrow_source(a), narrow_source(b)
        option, cost = ("tf32", _TF32_COST) if self._tiling.has_tf32 else ("ieee", _F32_COST)
        precision = f', input_precision="{option}"'
        if narrow_a and narrow_b and narrow_a.dtype is narrow_b.dtype:
            a, b, precision, cost = narrow_a, narrow_b, "", _NARROW_COST
        left = self._operand(a, frame._replace(columns=depth), depth)
        right = self._operand(b, frame._replace(rows=depth), depth)
        trips = self._writer.innermost([total.scope, depth.numbers.scope]).trips
        count, work = total.rows * total.columns * depth.size, self._writer.work
        work.multiply_adds += cost * count * trips
        work.unrolled += count if cost == _F32_COST else 0
        return f"tl.dot({left}, {right}, {total}{precision})"

    def _terms(self, terms: Sequence[Expression], of: Reduce, frame: Frame, depth: Lanes) -> Block:
        """Their product, with a row for each result and the identity beyond the depth."""
        frame = frame._replace(rows=_side(of, frame), columns=depth)
        assert frame.rows
        blocks = [self.value(each, frame) for each in terms]
        product = self._writer.define(" * ".join(map(str, blocks)), blocks)
        neutral = self._constant(identity(of.combine, of.dtype), of.dtype)
        product = self._where(self._in_range([depth], frame), product, neutral)
        whole = product._replace(rows=frame.rows.size, columns=depth.size)
        return self._writer.define(f"tl.broadcast_to({product}, {whole[2:]})", [whole], 2)

    def _combined(self, reduction: Reduce, total: Block, frame: Frame, depth: Lanes) -> str:
        terms = self._terms(reduction.factors, reduction, frame, depth)
        combiner = _COMBINERS[reduction.combine]
        if reduction.combine is Op.ADD:
            return combiner.format(total, f"tl.sum({terms}, 1)")
        return combiner.format(total, f"tl.reduce({terms}, 1, {combiner.partition('(')[0]})")

    def _rescale(
        self,
        softmax: OnlineSoftmax,
        totals: Mapping[Reduce, Block],
        scope: Scope,
        frame: Frame,
        depth: Lanes,
    ) -> None:
        """A step of the online softmax: the sum so far follows the maximum so far."""
        maximum, writer = softmax.maximum, self._writer
        top, total = totals[maximum], totals[softmax.total]
        terms = self._terms(maximum.factors, maximum, frame, depth)
        new, shift = writer.fresh("top"), writer.fresh("shift")
        scope.lines += [
            f"{new} = maximum({top}, tl.reduce({terms}, 1, maximum))",
            f"{shift} = tl.where({new} == -INFINITY, 0.0, {new})",
            f"{total} = {total} * libdevice.exp({top} - {shift})",
            f"{total} = {total} + tl.sum(libdevice.exp({terms} - {shift}[:, None]), 1)",
            f"{top} = {new}",
        ]
        writer.work.operations += _SLOW_OPERATIONS * terms.rows * terms.columns * scope.trips

    def write(self, outputs: Sequence[Output], frame: Frame) -> None:
        """All values are computed before any is stored, since an output may alias an input."""
        writer, stores = self._writer, []
        for target, expression in outputs:
            value, at = self.value(expression, frame), self.index(target.index, frame)
            mask = self._mask(target, frame)
            cast = ".to(tl.uint8)" if target.dtype is DType.Bool else ""
            masked = f", {self._all(mask)}" if mask else ""
            stores.append(f"tl.store({target.buffer.name} + {at}, {value}{cast}{masked})")
            writer.written.add(target.buffer)
            writer.work.loaded_bytes += at.rows * at.columns * target.dtype.itemsize
        writer.root.lines += ["tl.debug_barrier()"] * (len(outputs) > 1) + stores


def _is_zero(expression: Expression) -> bool:
    return isinstance(expression, Literal) and not expression.bits


def _side(reduction: Reduce, frame: Frame) -> Lanes:
    side = frame.rows if frame.follows(reduction, frame.rows) else frame.columns
    assert side
    return side


def _key(expression: Expression, frame: Frame) -> object:
    axes = frozenset((axis, frame.axes[axis]) for axis in expression.axes)
    return expression, axes, frame.rows, frame.columns, frame.guards
