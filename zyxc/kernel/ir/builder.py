"""The loop IR's builder, which does CSE and loop-invariant code motion as it goes."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from zyxc.graph.dtypes import DType, Scalar, to_bits
from zyxc.graph.ops import COMPARISONS, Op, identity
from zyxc.kernel.ir.index import ZERO, Index, Parameter, Variable, fixed
from zyxc.kernel.ir.loops import (
    Access,
    Assign,
    Bind,
    Buffer,
    Define,
    Function,
    If,
    Intrinsic,
    Kind,
    Loop,
    Prefetch,
    Space,
    Statement,
    Store,
    Value,
)


@dataclass
class _Scope:
    statements: list[Statement]
    is_branch: bool
    floor: int  # the depth of the innermost scope that may not run at all
    known: dict[Hashable, Value] = field(default_factory=dict)


class Builder:
    def __init__(self, threads: int = 1, is_invariant: bool = False) -> None:
        self.function = Function(threads=threads, is_invariant=is_invariant)
        self._scopes = [_Scope(self.function.body, False, 0)]
        self._depths: dict[Value | Variable, int] = {}
        self._bound: dict[tuple[Value, int], Variable] = {}

    def emit(self, statement: Statement) -> None:
        self._scopes[-1].statements.append(statement)

    def local(self, name: str, dtype: DType, size: int, space: Space = Space.PRIVATE) -> Buffer:
        buffer = Buffer(f"{name}{len(self.function.locals)}", dtype, size, space)
        self.function.locals.append(buffer)
        return buffer

    @contextmanager
    def _scope(
        self, statements: list[Statement], is_branch: bool, may_not_run: bool
    ) -> Iterator[None]:
        floor = len(self._scopes) if may_not_run else self._scopes[-1].floor
        self._scopes.append(_Scope(statements, is_branch, floor))
        yield
        self._scopes.pop()

    @contextmanager
    def loop(
        self,
        name: str,
        stop: Index | int,
        kind: Kind = Kind.SERIAL,
        *,
        start: Index = ZERO,
        unroll: int = 1,
    ) -> Iterator[Index]:
        """A loop over `range(start, stop)`. One that runs exactly once is not emitted."""
        stop = fixed(stop) if isinstance(stop, int) else stop
        if stop - start == fixed(1) and (kind is Kind.SERIAL or self.function.threads == 1):
            yield start
            return
        variable = Variable(name, stop.high)
        self._depths[variable] = len(self._scopes)
        loop = Loop(variable, start, stop, kind, [], unroll)
        is_parallel = kind not in (Kind.SERIAL, Kind.UNROLLED)  # a thread may get no iteration
        may_not_run = is_parallel or (stop - start).low < 1
        with self._scope(loop.body, is_branch=False, may_not_run=may_not_run):
            yield variable.index
        self.emit(loop)

    def branches(self, conditions: Iterable[Index]) -> Iterator[bool]:
        """Yields True inside the branch where no condition is negative, then False in the other.

        A branch that can never be taken is left out, and then so is the test.
        """
        open_conditions = tuple(condition for condition in conditions if condition.low < 0)
        if not open_conditions or any(condition.high < 0 for condition in open_conditions):
            yield not open_conditions
            return
        choice = If(open_conditions, [], [])
        for holds, statements in ((True, choice.then), (False, choice.otherwise)):
            with self._scope(statements, is_branch=True, may_not_run=True):
                yield holds
        if choice.then or choice.otherwise:
            self.emit(choice)

    def when(self, *conditions: Index) -> Iterator[None]:
        """Yields inside a branch that is taken where no condition is negative, if it can be."""
        return (None for holds in self.branches(conditions) if holds)

    def is_visible(self, value: Value) -> bool:
        depth = self._depths[value]
        return depth < len(self._scopes) and self._scopes[depth].known.get(value) is value

    def _define(
        self,
        op: Op | Intrinsic,
        operands: Sequence[Value],
        value: Value,
        attr: int | Index | Access | tuple[int, ...] | None = None,
    ) -> Value:
        depths, here = self._depths, len(self._scopes) - 1
        depth = max([depths[operand] for operand in operands], default=0)
        varies = value.is_mutable or any(operand.is_mutable for operand in operands)
        if isinstance(attr, Index | Access):
            index = attr.index if isinstance(attr, Access) else attr
            # A parameter that is not set here is set before the function starts.
            depth = max([depth, *(depths.get(variable, 0) for variable in index.variables)])
            varies |= isinstance(attr, Access) and attr.buffer.space is not Space.INPUT
        key = (op, *operands, value.dtype, value.lanes, attr)
        if varies:
            depth = here
        else:
            for scope in self._scopes[depth:]:
                if key in scope.known:
                    return scope.known[key]
            # Hoisted further, a load could fault, or race with the thread that writes there.
            if isinstance(attr, Access) and (
                not attr.is_in_bounds or attr.buffer.may_be_overwritten
            ):
                depth = max(depth, self._scopes[-1].floor)
            # Hoisting out of a branch gains nothing unless it also leaves a loop.
            while depth < here and self._scopes[depth + 1].is_branch:
                depth += 1
            self._scopes[depth].known[key] = value
        depths[value] = depth
        self._scopes[depth].known[value] = value
        self._scopes[depth].statements.append(Define(value, op, tuple(operands), attr))
        return value

    def literal(self, bits: int, dtype: DType) -> Value:
        return self._define(Intrinsic.LITERAL, (), Value(dtype), bits)

    def constant(self, number: Scalar, dtype: DType, lanes: int = 1) -> Value:
        return self.splat(self.literal(to_bits(number, dtype), dtype), lanes)

    def identity(self, combine: Op, dtype: DType, lanes: int = 1) -> Value:
        return self.constant(identity(combine, dtype), dtype, lanes)

    def index(self, index: Index, dtype: DType) -> Value:
        return self._define(Intrinsic.INDEX, (), Value(dtype), index)

    def bind(self, value: Value, extent: int) -> Index:
        """An integer scalar as an index, clamped into `range(extent)`."""
        if value.dtype is DType.U64:  # As an I64, a huge one would be negative.
            value = self.apply(Op.MIN, value, self.constant(extent - 1, DType.U64))
        wide = self.cast(value, DType.I64)
        wide = self.apply(Op.MAX, wide, self.constant(0, DType.I64))
        return self._bind(self.apply(Op.MIN, wide, self.constant(extent - 1, DType.I64)), extent)

    def _bind(self, value: Value, extent: int) -> Index:
        if (value, extent) not in self._bound:
            self._bound[value, extent] = variable = Variable("at", extent)
            self._depths[variable] = depth = self._depths[value]
            self._scopes[depth].statements.append(Bind(variable, value))
        return self._bound[value, extent].index

    def product(self, a: Index, b: Index) -> Index:
        """Of two indices that are not negative."""
        if not (a.terms and b.terms):
            return b * a.offset if b.terms else a * b.offset
        return self._arithmetic(Op.MUL, a, b, a.high * b.high)

    def divmod(self, a: Index, b: Index) -> tuple[Index, Index]:
        """Of two indices that are not negative. Both results are zero if `b` is."""
        if not b.terms:
            return a // b.offset, a % b.offset
        return self._arithmetic(Op.DIV, a, b, a.high), self._arithmetic(Op.REM, a, b, b.high - 1)

    def _arithmetic(self, op: Op, a: Index, b: Index, most: int) -> Index:
        dtype = DType.I32 if max(most, a.high, b.high) < 2**31 else DType.I64
        return self._bind(self.apply(op, self.index(a, dtype), self.index(b, dtype)), most + 1)

    def set(self, parameter: Parameter, value: Value) -> None:
        """From here to the end of the scope. The value is known to lie within the extent."""
        if parameter.extent > 1:
            self._depths[parameter] = len(self._scopes) - 1
            self.emit(Bind(parameter, value))

    def apply(self, op: Op | Intrinsic, *operands: Value, dtype: DType | None = None) -> Value:
        """An elementwise operation. Scalars among vectors are broadcast."""
        lanes = max(operand.lanes for operand in operands)
        dtype = dtype or (DType.Bool if op in COMPARISONS else operands[-1].dtype)
        return self._define(op, [self.splat(x, lanes) for x in operands], Value(dtype, lanes))

    def cast(self, value: Value, dtype: DType) -> Value:
        return value if value.dtype is dtype else self.apply(Op.CAST, value, dtype=dtype)

    def splat(self, value: Value, lanes: int) -> Value:
        if value.lanes == lanes:
            return value
        return self._define(Intrinsic.SPLAT, [value], Value(value.dtype, lanes))

    def pack(self, scalars: Sequence[Value], lanes: int) -> Value:
        return self._define(Intrinsic.PACK, scalars, Value(scalars[0].dtype, lanes))

    def lane(self, value: Value, lane: int) -> Value:
        if value.lanes == 1:
            return value
        return self._define(Intrinsic.LANE, [value], Value(value.dtype), lane)

    def shuffle(self, left: Value, right: Value, sources: Iterable[int]) -> Value:
        result = Value(left.dtype, left.lanes)
        return self._define(Intrinsic.SHUFFLE, [left, right], result, tuple(sources))

    def mutable(self, initial: Value) -> Value:
        return self._define(Intrinsic.COPY, [initial], Value(initial.dtype, initial.lanes, True))

    def snapshot(self, value: Value) -> Value:
        """An immutable copy of a mutable value's current contents."""
        return self._define(Intrinsic.COPY, [value], Value(value.dtype, value.lanes))

    def assign(self, target: Value, value: Value) -> None:
        self.emit(Assign(target, self.splat(value, target.lanes)))

    def load(self, access: Access, lanes: int = 1) -> Value:
        return self._define(Intrinsic.LOAD, (), Value(access.buffer.dtype, lanes), access)

    def load_words(self, access: Access) -> Value:
        """Neighbouring narrow elements, as the 32-bit words that they fill."""
        lanes = access.width * access.buffer.dtype.itemsize // DType.I32.itemsize
        return self._define(Intrinsic.LOAD_WORDS, (), Value(DType.I32, lanes), access)

    def store(self, access: Access, value: Value) -> None:
        self.emit(Store(access, value))

    def prefetch(self, buffer: Buffer, index: Index) -> None:
        self.emit(Prefetch(Access(buffer, index)))

    def reduce_pairwise(self, combine: Op, values: Sequence[Value]) -> Value:
        """`values`, whose count is a power of two, combined in a balanced tree."""
        while len(values) > 1:
            pairs = zip(values[::2], values[1::2], strict=True)
            values = [self.apply(combine, *pair) for pair in pairs]
        return values[0]

    def reduce_lanes(self, combine: Op, value: Value) -> Value:
        """The lanes of `value` combined into one scalar, pairwise."""
        distance = value.lanes // 2
        while distance:
            partners = self.shuffle(value, value, (lane ^ distance for lane in range(value.lanes)))
            value, distance = self.apply(combine, value, partners), distance // 2
        return self.lane(value, 0)

    def transpose(self, rows: Sequence[Value]) -> list[Value]:
        """Transpose a square block in registers, by shuffles that are single CPU instructions."""
        rows, lanes = list(rows), len(rows)
        distance = 1
        while distance < lanes:
            low, high = (_transpose_shuffle(lanes, distance, half) for half in (0, 1))
            for first in (row for row in range(lanes) if not row & distance):
                pair = rows[first], rows[first + distance]
                rows[first], rows[first + distance] = (self.shuffle(*pair, s) for s in (low, high))
            distance *= 2
        if lanes < 4:
            return rows
        # Interleaving leaves the middle two of every four columns swapped.
        return [rows[column ^ 3 if column % 4 in (1, 2) else column] for column in range(lanes)]


def _transpose_shuffle(lanes: int, distance: int, half: int) -> list[int]:
    if distance == 1 and lanes >= 4:
        return [
            lane // 4 * 4 + 2 * half + lane % 4 // 2 + lane % 2 * lanes for lane in range(lanes)
        ]
    return [
        (lane & ~distance) + half * distance + (lanes if lane & distance else 0)
        for lane in range(lanes)
    ]
