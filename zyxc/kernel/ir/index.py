"""Index expressions: quasi-affine integer arithmetic, simplified by range analysis."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias


@dataclass(frozen=True, eq=False)
class Variable:
    """Takes values in `range(extent)`."""

    name: str
    extent: int

    @property
    def bounds(self) -> tuple[int, int]:
        return 0, self.extent - 1

    @property
    def index(self) -> Index:
        return Index({self: 1}) if self.extent > 1 else ZERO


@dataclass(frozen=True, eq=False)
class Parameter(Variable):
    """Has its value before a computation's own loops start, like the number of a block."""


@dataclass(frozen=True, eq=False)
class LiveAxis(Variable):
    """An axis of which only `range(start, stop)` is in use, which depends on parameters.

    A reduction covers exactly that. A parallel loop may round it out to whole tiles, and so
    compute and store garbage anywhere within the extent.
    """

    start: Index
    stop: Index


@dataclass(frozen=True)
class Quotient:
    operand: Index  # never negative, so C's division is right
    divisor: int

    @property
    def bounds(self) -> tuple[int, int]:
        return self.operand.low // self.divisor, self.operand.high // self.divisor

    def with_operand(self, operand: Index) -> Index:
        return operand // self.divisor


@dataclass(frozen=True)
class Remainder:
    operand: Index  # never negative
    divisor: int

    @property
    def bounds(self) -> tuple[int, int]:
        return 0, self.divisor - 1

    def with_operand(self, operand: Index) -> Index:
        return operand % self.divisor


@dataclass(frozen=True)
class Clamp:
    operand: Index
    bounds: tuple[int, int]

    def with_operand(self, operand: Index) -> Index:
        return operand.clamped(*self.bounds)


Atom: TypeAlias = Variable | Quotient | Remainder | Clamp


class Index:
    """A constant plus a weighted sum of atoms."""

    __slots__ = ("_hash", "high", "low", "offset", "terms", "variables")

    def __init__(self, terms: dict[Atom, int], offset: int = 0) -> None:
        self.terms = terms
        self.offset = offset
        low = high = offset
        variables: dict[Variable, None] = {}
        for atom, weight in terms.items():
            least, most = atom.bounds
            low += weight * (least if weight > 0 else most)
            high += weight * (most if weight > 0 else least)
            if isinstance(atom, Variable):
                variables[atom] = None
            else:
                variables |= atom.operand.variables
        self.low: int = low
        self.high: int = high
        self.variables: dict[Variable, None] = variables  # a set with a repeatable order
        self._hash = hash((frozenset(terms.items()), offset))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Index) and (self.offset, self.terms) == (other.offset, other.terms)

    def __repr__(self) -> str:
        return self.format(lambda variable: variable.name)

    def __add__(self, other: Index | int) -> Index:
        if isinstance(other, int):
            return Index(self.terms, self.offset + other) if other else self
        return weighted_sum([(self, 1), (other, 1)])

    def __sub__(self, other: Index | int) -> Index:
        return self + other * -1

    def __rsub__(self, other: int) -> Index:
        return self * -1 + other

    def __mul__(self, factor: int) -> Index:
        return self if factor == 1 else weighted_sum([(self, factor)])

    def __floordiv__(self, divisor: int) -> Index:
        whole, rest = self._multiples_of(divisor)
        if rest.high < divisor:
            return whole
        if parts := rest._factored(divisor):
            factor, coarse, _ = parts
            return whole + coarse // (divisor // factor)
        inner = rest._only_atom()
        if isinstance(inner, Quotient):
            return whole + inner.operand // (inner.divisor * divisor)
        if isinstance(inner, Remainder) and inner.divisor % divisor == 0:
            return whole + inner.operand // divisor % (inner.divisor // divisor)
        return whole + Index({Quotient(rest, divisor): 1})

    def __mod__(self, divisor: int) -> Index:
        _, rest = self._multiples_of(divisor)
        if rest.high < divisor:
            return rest
        if parts := rest._factored(divisor):
            factor, coarse, fine = parts
            return coarse % (divisor // factor) * factor + fine
        inner = rest._only_atom()
        if isinstance(inner, Remainder) and inner.divisor % divisor == 0:
            return inner.operand % divisor
        return Index({Remainder(rest, divisor): 1})

    def _multiples_of(self, divisor: int) -> tuple[Index, Index]:
        """`whole` and `rest` with `self = whole * divisor + rest` and `0 <= rest.low < divisor`."""
        whole = {atom: w // divisor for atom, w in self.terms.items() if w % divisor == 0}
        rest = Index({a: w for a, w in self.terms.items() if a not in whole}, self.offset)
        carried = rest.low // divisor
        return Index(whole, carried), rest - carried * divisor

    def _factored(self, divisor: int) -> tuple[int, Index, Index] | None:
        """A factor of `divisor`, and `coarse` and `fine` digits with `fine` below that factor."""
        for factor in sorted({math.gcd(w, divisor) for w in self.terms.values()}, reverse=True):
            if factor > 1:
                coarse, fine = self._multiples_of(factor)
                if fine.high < factor:
                    return factor, coarse, fine
        return None

    def _only_atom(self) -> Atom | None:
        if self.offset or list(self.terms.values()) != [1]:
            return None
        return next(iter(self.terms))

    def clamped(self, low: int, high: int) -> Index:
        if low <= self.low and self.high <= high:
            return self
        bounds = min(max(self.low, low), high), max(min(self.high, high), low)
        return fixed(bounds[0]) if bounds[0] == bounds[1] else Index({Clamp(self, bounds): 1})

    def at_most(self, limit: int) -> Index:
        return self.clamped(min(self.low, limit), limit)

    def stride(self, variable: Variable) -> int | None:
        """The coefficient of `variable`, or None if the index is not affine in it."""
        if variable not in self.variables:
            return 0
        for atom in self.terms:
            if not isinstance(atom, Variable) and variable in atom.operand.variables:
                return None
        return self.terms[variable]

    def substitute(self, values: Mapping[Variable, Index]) -> Index:
        if values.keys().isdisjoint(self.variables):
            return self
        parts = [
            (values.get(atom) or atom.index, weight)
            if isinstance(atom, Variable)
            else (atom.with_operand(atom.operand.substitute(values)), weight)
            for atom, weight in self.terms.items()
        ]
        return weighted_sum(parts, self.offset)

    def nested(self) -> Iterator[Index]:
        """This index, and the operand of every atom within it."""
        yield self
        for atom in self.terms:
            if not isinstance(atom, Variable):
                yield from atom.operand.nested()

    def format(self, name: Callable[[Variable], str], clamp: str = "clamp") -> str:
        text = ""
        for atom, weight in self.terms.items():
            if isinstance(atom, Variable):
                term = name(atom)
            elif isinstance(atom, Clamp):
                low, high = atom.bounds
                term = f"{clamp}({atom.operand.format(name, clamp)}, {low}, {high})"
            else:
                operand = atom.operand.format(name, clamp)
                operand = operand if atom.operand._only_atom() else f"({operand})"
                term = f"({operand} {'/' if isinstance(atom, Quotient) else '%'} {atom.divisor})"
            scaled = term if abs(weight) == 1 else f"{term} * {abs(weight)}"
            text += f" {'+' if weight > 0 else '-'} {scaled}"
        if self.offset or not text:
            text += f" {'+' if self.offset >= 0 else '-'} {abs(self.offset)}"
        return text[3:] if text[1] == "+" else f"-{text[3:]}"


def fixed(value: int) -> Index:
    return Index({}, value)


ZERO = fixed(0)


def weighted_sum(parts: Iterable[tuple[Index, int]], offset: int = 0) -> Index:
    terms: dict[Atom, int] = {}
    for index, factor in parts:
        offset += index.offset * factor
        for atom, weight in index.terms.items():
            terms[atom] = terms.get(atom, 0) + weight * factor
    terms = {atom: weight for atom, weight in terms.items() if weight}
    total = Index(terms, offset)
    if len(terms) > 1:
        for atom, weight in terms.items():
            if isinstance(atom, Remainder):
                # x // d * d + x % d is x again.
                quotient, scale = atom.operand // atom.divisor, weight * atom.divisor
                if quotient.terms and all(
                    terms.get(other) == own * scale for other, own in quotient.terms.items()
                ):
                    undone = [(Index({atom: 1}), -weight), (quotient, -scale)]
                    return weighted_sum([(total, 1), *undone, (atom.operand, weight)])
    return total


def maximum(a: Index, b: Index) -> Index:
    if a.low >= b.high or b.low >= a.high:
        return a if a.low >= b.high else b
    return (b + (a - b).clamped(0, a.high - b.low)).clamped(max(a.low, b.low), max(a.high, b.high))


def minimum(a: Index, b: Index) -> Index:
    if a.high <= b.low or b.high <= a.low:
        return a if a.high <= b.low else b
    return (a - (a - b).clamped(0, a.high - b.low)).clamped(min(a.low, b.low), min(a.high, b.high))


def strides_of(shape: Sequence[int]) -> list[int]:
    """The row-major strides of `shape`, in elements."""
    strides = [1] * len(shape)
    for axis in reversed(range(len(shape) - 1)):
        strides[axis] = strides[axis + 1] * shape[axis + 1]
    return strides


def flatten(position: Sequence[Index], shape: Sequence[int]) -> Index:
    return weighted_sum(zip(position, strides_of(shape), strict=True))


def unflatten(flat: Index, shape: Sequence[int]) -> list[Index]:
    """The position of `flat` in `shape`. The outermost axis takes whatever is out of range."""
    outermost = next((axis for axis, size in enumerate(shape) if size > 1), 0)
    return [
        ZERO if size == 1 else flat // stride if axis == outermost else flat // stride % size
        for axis, (size, stride) in enumerate(zip(shape, strides_of(shape), strict=True))
    ]


def volume(variables: Iterable[Variable]) -> int:
    return math.prod(variable.extent for variable in variables)


def unravel(flat: Index, variables: Sequence[Variable]) -> dict[Variable, Index]:
    """Split the row-major index `flat` into an index for each of `variables`."""
    extents = [variable.extent for variable in variables]
    return dict(zip(variables, unflatten(flat, extents), strict=True))


def ravel(variables: Sequence[Variable]) -> Index:
    return flatten([v.index for v in variables], [v.extent for v in variables])


def ceil_div(size: int, step: int) -> int:
    return -(-size // step)
