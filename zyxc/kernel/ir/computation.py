"""The computation IR: what a kernel computes for each element, with no schedule."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from zyxc.graph.dtypes import DType
from zyxc.graph.ops import Op
from zyxc.kernel.ir.index import Index, LiveAxis, Parameter, Variable
from zyxc.kernel.ir.loops import Buffer


@dataclass(frozen=True, eq=False)
class Expression:
    dtype: DType

    @functools.cached_property
    def parts(self) -> tuple[Expression, ...]:
        """The expressions that this one is computed from."""
        looked_up = (v for index in self.indices for v in index.variables if isinstance(v, Lookup))
        return (*self._operands(), *(lookup.value for lookup in looked_up))

    @property
    def indices(self) -> tuple[Index, ...]:
        return ()

    def _operands(self) -> tuple[Expression, ...]:
        return ()

    @functools.cached_property
    def axes(self) -> frozenset[Variable]:
        """The loop variables that the value depends on."""
        variables = (each for index in self.indices for each in index.variables)
        own = {each for each in variables if not isinstance(each, Lookup | Parameter)}
        return frozenset(own).union(*(part.axes for part in self.parts))


@dataclass(frozen=True, eq=False)
class Lookup(Variable):
    """A data-dependent index, as in a gather: `value`, clamped into the extent."""

    value: Expression


@dataclass(frozen=True, eq=False)
class Computed(Parameter):
    """Follows from a kernel's arguments alone, as a size that varies does."""

    value: Expression


@dataclass(frozen=True, eq=False)
class Literal(Expression):
    bits: int


@dataclass(frozen=True, eq=False)
class IndexValue(Expression):
    """The value of an index."""

    index: Index

    @property
    def indices(self) -> tuple[Index, ...]:
        return (self.index,)


@dataclass(frozen=True, eq=False)
class Element(Expression):
    buffer: Buffer
    index: Index
    needed: tuple[Index, ...] = ()  # As a target, it is unused where one of these is negative.

    @property
    def indices(self) -> tuple[Index, ...]:
        return self.index, *self.needed


@dataclass(frozen=True, eq=False)
class Apply(Expression):
    op: Op
    operands: tuple[Expression, ...]

    def _operands(self) -> tuple[Expression, ...]:
        return self.operands


@dataclass(frozen=True, eq=False)
class Guarded(Expression):
    """`inside` where no condition is negative, else `outside`, since `inside` may be unreadable."""

    conditions: tuple[Index, ...]
    inside: Expression
    outside: Expression

    @property
    def indices(self) -> tuple[Index, ...]:
        return self.conditions

    def _operands(self) -> tuple[Expression, ...]:
        return self.inside, self.outside


@dataclass(frozen=True, eq=False)
class Reduce(Expression):
    """The product of `factors`, combined over all of the computation's reduction axes."""

    combine: Op
    factors: tuple[Expression, ...]
    reduction_axes: frozenset[Variable]
    is_scan: bool = False  # then it is the running value at each step

    def _operands(self) -> tuple[Expression, ...]:
        return self.factors

    @functools.cached_property
    def axes(self) -> frozenset[Variable]:
        inner = frozenset().union(*(factor.axes for factor in self.factors))
        return inner | self.reduction_axes if self.is_scan else inner - self.reduction_axes


class Output(NamedTuple):
    target: Element
    value: Expression


@dataclass(frozen=True)
class Computation:
    """Each output is written once for each value of the axes that its target depends on."""

    parallel_axes: tuple[Variable, ...]  # outermost first
    reduction_axes: tuple[Variable, ...]
    outputs: tuple[Output, ...]
    is_ordered: bool = False  # the reduction axes must be visited one step at a time, in order

    @functools.cached_property
    def expressions(self) -> list[Expression]:
        """Everything that the outputs and their indices are computed from, operands first."""
        return walk(part for target, value in self.outputs for part in (value, *target.parts))

    @functools.cached_property
    def reductions(self) -> list[Reduce]:
        return [expression for expression in self.expressions if isinstance(expression, Reduce)]

    @functools.cached_property
    def accesses(self) -> list[Element]:
        """The elements written, then those read."""
        read = (expression for expression in self.expressions if isinstance(expression, Element))
        return [*(output.target for output in self.outputs), *read]

    def indices(self) -> Iterator[Index]:
        for expression in (*(output.target for output in self.outputs), *self.expressions):
            for index in expression.indices:
                yield from index.nested()

    @functools.cached_property
    def parameters(self) -> set[Parameter]:
        live = (x for x in (*self.parallel_axes, *self.reduction_axes) if isinstance(x, LiveAxis))
        indices = (*self.indices(), *(end for axis in live for end in (axis.start, axis.stop)))
        return {x for index in indices for x in index.variables if isinstance(x, Parameter)}

    @functools.cached_property
    def buffers(self) -> set[Buffer]:
        """Those that it accesses, and those that hold the sizes of its axes."""
        sizes = walk(each.value for each in self.parameters if isinstance(each, Computed))
        return {each.buffer for each in (*self.accesses, *sizes) if isinstance(each, Element)}

    def is_per_step(self, output: Output) -> bool:
        """Whether `output` is written inside the reduction loops."""
        return self.is_ordered or not output.target.axes.isdisjoint(self.reduction_axes)

    @functools.cached_property
    def epilogue(self) -> list[Output]:
        """The outputs that are written after the reduction loops."""
        return [output for output in self.outputs if not self.is_per_step(output)]

    @property
    def contraction(self) -> Reduce | None:
        """The sole reduction, if it is a sum of products and everything else is its epilogue."""
        is_sum = self.reduction_axes and [len(each.factors) for each in self.reductions] == [2]
        return self.reductions[0] if is_sum and len(self.epilogue) == len(self.outputs) else None

    def rewritten(
        self,
        parallel_axes: Iterable[Variable],
        reduction_axes: Iterable[Variable],
        values: Mapping[Variable, Index],
        swapped: Mapping[Expression, Expression] | None = None,
        aliases: Mapping[Expression, Expression] | None = None,
    ) -> Computation:
        """A copy over other axes, with `values` for the old ones and expressions `swapped`.

        `aliases` replace expressions too, and are then rewritten themselves.
        """
        reduction_axes = tuple(reduction_axes)
        rewrite = _Rewriter(dict(values), frozenset(reduction_axes), dict(swapped or {}))
        rewrite.aliases = aliases or {}
        outputs = tuple(Output(rewrite.element(at), rewrite(value)) for at, value in self.outputs)
        return Computation(tuple(parallel_axes), reduction_axes, outputs, self.is_ordered)


def where_live(axes: Iterable[Variable], value: Expression, otherwise: Expression) -> Expression:
    """`value` where all of `axes` are in use."""
    for axis in axes:
        if isinstance(axis, LiveAxis):
            value = Apply(value.dtype, Op.WHERE, (is_live(axis), value, otherwise))
    return value


@functools.lru_cache(maxsize=16)
def is_live(axis: LiveAxis) -> Expression:
    dtype = DType.I32 if axis.extent < 2**31 else DType.I64
    start, at, stop = (IndexValue(dtype, each) for each in (axis.start, axis.index, axis.stop))
    tests = Apply(DType.Bool, Op.LE, (start, at)), Apply(DType.Bool, Op.LT, (at, stop))
    return tests[1] if not axis.start.high else Apply(DType.Bool, Op.AND, tests)


def walk(
    roots: Iterable[Expression], stop: Callable[[Expression], bool] = lambda _: False
) -> list[Expression]:
    """`roots` and their parts, operands first, not looking inside a `stop` expression."""
    seen: dict[Expression, None] = {}

    def visit(expression: Expression) -> None:
        if expression not in seen:
            for part in () if stop(expression) else expression.parts:
                visit(part)
            seen[expression] = None

    for root in roots:
        visit(root)
    return list(seen)


def outermost_reductions(roots: Iterable[Expression]) -> list[Reduce]:
    found = walk(roots, lambda each: isinstance(each, Reduce))
    return [each for each in found if isinstance(each, Reduce)]


def substituted(value: Expression, values: Mapping[Variable, Index]) -> Expression:
    """`value`, which has no reduction, with indices for some of its axes."""
    return _Rewriter(dict(values), frozenset(), {})(value)


@dataclass
class _Rewriter:
    values: dict[Variable, Index]
    reduction_axes: frozenset[Variable]
    done: dict[Expression, Expression]
    aliases: Mapping[Expression, Expression] = field(default_factory=dict)

    def element(self, old: Element) -> Element:
        return replace(old, index=self.index(old.index), needed=tuple(map(self.index, old.needed)))

    def index(self, index: Index) -> Index:
        for variable in index.variables:
            if isinstance(variable, Lookup) and variable not in self.values:
                self.values[variable] = replace(variable, value=self(variable.value)).index
        return index.substitute(self.values)

    def __call__(self, old: Expression) -> Expression:
        if old not in self.done:
            new = old
            if old in self.aliases:
                new = self(self.aliases[old])
            elif isinstance(old, Element):
                new = self.element(old)
            elif isinstance(old, IndexValue):
                new = replace(old, index=self.index(old.index))
            elif isinstance(old, Apply):
                new = replace(old, operands=tuple(map(self, old.operands)))
            elif isinstance(old, Guarded):
                conditions = tuple(map(self.index, old.conditions))
                new = Guarded(old.dtype, conditions, self(old.inside), self(old.outside))
            elif isinstance(old, Reduce):
                factors = tuple(map(self, old.factors))
                new = replace(old, factors=factors, reduction_axes=self.reduction_axes)
            self.done[old] = new
        return self.done[old]
