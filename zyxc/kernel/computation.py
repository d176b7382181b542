"""What a kernel computes, element by element, with no word on the order: the algorithm."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from zyxc.graph.dtypes import DType
from zyxc.graph.ops import Op
from zyxc.kernel.index import Index, Variable
from zyxc.kernel.loops import Buffer


@dataclass(frozen=True, eq=False)
class Expression:
    dtype: DType

    @property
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
        own = {v for index in self.indices for v in index.variables if not isinstance(v, Lookup)}
        return frozenset(own).union(*(part.axes for part in self.parts))


@dataclass(frozen=True, eq=False)
class Lookup(Variable):
    """An index that comes from data: `value`, clamped into the extent."""

    value: Expression


@dataclass(frozen=True, eq=False)
class Literal(Expression):
    bits: int


@dataclass(frozen=True, eq=False)
class Counter(Expression):
    """The value of an index."""

    index: Index

    @property
    def indices(self) -> tuple[Index, ...]:
        return (self.index,)


@dataclass(frozen=True, eq=False)
class Element(Expression):
    buffer: Buffer
    index: Index

    @property
    def indices(self) -> tuple[Index, ...]:
        return (self.index,)


@dataclass(frozen=True, eq=False)
class Apply(Expression):
    op: Op
    operands: tuple[Expression, ...]

    def _operands(self) -> tuple[Expression, ...]:
        return self.operands


@dataclass(frozen=True, eq=False)
class Guarded(Expression):
    """`inside` where no condition is negative. Elsewhere it may read out of bounds."""

    conditions: tuple[Index, ...]
    inside: Expression
    outside: Expression

    @property
    def indices(self) -> tuple[Index, ...]:
        return self.conditions

    def _operands(self) -> tuple[Expression, ...]:
        return self.inside, self.outside


@dataclass(frozen=True, eq=False)
class Fold(Expression):
    """The product of `factors`, combined over all of the computation's reduced axes."""

    combine: Op
    factors: tuple[Expression, ...]
    over: frozenset[Variable]
    is_running: bool = False  # a scan: the value so far, at each step

    def _operands(self) -> tuple[Expression, ...]:
        return self.factors

    @functools.cached_property
    def axes(self) -> frozenset[Variable]:
        inner = frozenset().union(*(factor.axes for factor in self.factors))
        return inner | self.over if self.is_running else inner - self.over


class Output(NamedTuple):
    target: Element
    value: Expression


@dataclass(frozen=True)
class Computation:
    """Each output is written once for each value of the axes that its target depends on."""

    kept: tuple[Variable, ...]  # outermost first
    reduced: tuple[Variable, ...]
    outputs: tuple[Output, ...]
    is_ordered: bool = False  # the reduced axes must be visited one step at a time, in order

    @functools.cached_property
    def expressions(self) -> list[Expression]:
        """Everything that the outputs and their places are computed from, operands first."""
        return walk(part for target, value in self.outputs for part in (value, *target.parts))

    @functools.cached_property
    def folds(self) -> list[Fold]:
        return [expression for expression in self.expressions if isinstance(expression, Fold)]

    @functools.cached_property
    def accesses(self) -> list[Element]:
        """The elements written, then those read."""
        read = (expression for expression in self.expressions if isinstance(expression, Element))
        return [*(output.target for output in self.outputs), *read]

    def indices(self) -> Iterator[Index]:
        for expression in (*(output.target for output in self.outputs), *self.expressions):
            for index in expression.indices:
                yield from index.nested()

    def is_per_step(self, output: Output) -> bool:
        """Whether `output` is written inside the reduced loops."""
        return self.is_ordered or not output.target.axes.isdisjoint(self.reduced)

    def rewritten(
        self,
        kept: Iterable[Variable],
        reduced: Iterable[Variable],
        values: Mapping[Variable, Index],
        swapped: Mapping[Expression, Expression] | None = None,
    ) -> Computation:
        """This over other axes, with `values` for the old ones and some expressions `swapped`."""
        reduced = tuple(reduced)
        rewrite = _Rewriter(dict(values), frozenset(reduced), dict(swapped or {}))
        outputs = tuple(
            Output(replace(target, index=rewrite.index(target.index)), rewrite(value))
            for target, value in self.outputs
        )
        return Computation(tuple(kept), reduced, outputs, self.is_ordered)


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


@dataclass
class _Rewriter:
    values: dict[Variable, Index]
    reduced: frozenset[Variable]
    done: dict[Expression, Expression]

    def index(self, index: Index) -> Index:
        for variable in index.variables:
            if isinstance(variable, Lookup) and variable not in self.values:
                self.values[variable] = replace(variable, value=self(variable.value)).index
        return index.substitute(self.values)

    def __call__(self, old: Expression) -> Expression:
        if old not in self.done:
            new = old
            if isinstance(old, Counter | Element):
                new = replace(old, index=self.index(old.index))
            elif isinstance(old, Apply):
                new = replace(old, operands=tuple(map(self, old.operands)))
            elif isinstance(old, Guarded):
                conditions = tuple(map(self.index, old.conditions))
                new = Guarded(old.dtype, conditions, self(old.inside), self(old.outside))
            elif isinstance(old, Fold):
                new = replace(old, factors=tuple(map(self, old.factors)), over=self.reduced)
            self.done[old] = new
        return self.done[old]
