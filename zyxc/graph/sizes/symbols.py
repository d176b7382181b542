"""`Size`: an integer that varies between replays, as a polynomial in bounded symbols.

While a tape records, each symbol has the value of its example. A comparison that the bounds do not
decide is answered for the examples, and leaves a guard that every replay must pass.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
import sys
import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from numbers import Integral
from types import FrameType
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from zyxc.graph.sizes.callers import is_users, user_frame

_MAX_TRIED = 1 << 18
_CACHED = 2048
now = itertools.count(1).__next__


class Guard(NamedTuple):
    """`size` compares with zero as `test` says. "fixed" is "==", from reading its value."""

    size: Size
    test: str
    file: str
    line: int
    has_source: bool = True  # or else a saved tape named the file, which must not be opened

    def holds(self, values: Mapping[Symbol, int]) -> bool:
        size = value_of(self.size, values)
        return bool(size >= 0) if self.test == ">=" else is_zero(size) == (self.test != "!=")


class _Guards(dict[Guard, int]):
    """Each guard on a symbol, and when that last arose."""


_guards = weakref.WeakValueDictionary[tuple[Any, ...], _Guards]()


@dataclass(frozen=True)
class Symbol:
    name: str
    low: int
    high: int
    example: int
    # Nonzero, and unique, if no user asked for it. Their code must then not be able to tell.
    automatic: int = field(default=0, repr=False)
    guards: _Guards = field(init=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        key = self.name, self.low, self.high, self.example, self.automatic
        object.__setattr__(self, "guards", _guards.setdefault(key, _Guards()))  # as equals have

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True, eq=False)
class Derived:
    """`//`, `min` or `max` of two sizes."""

    op: str
    left: Int
    right: Int

    def __hash__(self) -> int:
        return hash((self.op, self.left, self.right))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Derived):
            return False
        return same((self.op, self.left, self.right), (other.op, other.left, other.right))

    @functools.cached_property
    def ends(self) -> tuple[int, int]:
        pairs = itertools.product(bounds(self.left), bounds(self.right))
        corners = [_DERIVED[self.op](a, max(b, 1) if self.op == "//" else b) for a, b in pairs]
        return min(corners), max(corners)

    def __str__(self) -> str:
        if self.op == "//":
            return f"(({self.left}) // {self.right if type(self.right) is int else [self.right]})"
        return f"{self.op}({self.left}, {self.right})"


# These take arrays too.
_DERIVED: dict[str, Callable[[int, int], int]] = {
    "//": operator.floordiv,
    "min": lambda a, b: (a + b - abs(a - b)) // 2,
    "max": lambda a, b: (a + b + abs(a - b)) // 2,
}
_UFUNCS: dict[np.ufunc, Callable[..., Any]] = {
    np.add: operator.add,
    np.subtract: operator.sub,
    np.multiply: operator.mul,
    np.divide: operator.truediv,
    np.floor_divide: operator.floordiv,
    np.remainder: operator.mod,
    np.sqrt: lambda x: x**0.5,
    np.less: operator.lt,
    np.less_equal: operator.le,
    np.greater: operator.gt,
    np.greater_equal: operator.ge,
}
Atom: TypeAlias = Symbol | Derived
_Term: TypeAlias = tuple[tuple[Atom, ...], int]
_Terms: TypeAlias = Mapping[tuple[Atom, ...], int]  # the coefficient of each product


def _on_values(op: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """An operator that cannot stay general."""
    return lambda a, b: op(fixed(a), fixed(b)) if isinstance(b, Number) else NotImplemented


class _Arithmetic:
    """What sizes and the floats that follow from them share."""

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        if ufunc in _UFUNCS and method == "__call__" and not options:
            scalars = [x.item() if isinstance(x, np.generic) else x for x in operands]
            if all(isinstance(x, Number) for x in scalars):
                return _UFUNCS[ufunc](*scalars)
        return getattr(ufunc, method)(*map(fixed, operands), **options)

    def __getattr__(self, name: str) -> Any:
        """What else a number has, such as `bit_length`, needs its value."""
        if name.startswith("_") or not hasattr(int if isinstance(self, Size) else float, name):
            raise AttributeError(name)
        return getattr(fixed(self), name)

    def __truediv__(self, other: Any) -> Any:
        return _real(operator.truediv, self, other)

    def __rtruediv__(self, other: Any) -> Any:
        return _real(operator.truediv, other, self)

    def __pow__(self, other: Any) -> Any:
        if isinstance(self, Size) and type(other) is int and other >= 0:
            return math.prod([self] * other)
        return _real(operator.pow, self, fixed(other))

    def __rpow__(self, other: Any) -> Any:
        if isinstance(other, int) and isinstance(self, Size):
            return other ** fixed(self)
        return _real(operator.pow, other, self)

    __floordiv__, __mod__ = _on_values(operator.floordiv), _on_values(operator.mod)
    __rfloordiv__, __rmod__ = _on_values(lambda b, a: a // b), _on_values(lambda b, a: a % b)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __float__(self) -> float:
        return float(fixed(self))


class Size(_Arithmetic):
    """In zyxc's own code, sizes are equal only if they always are, and so never equal 1."""

    is_in_use = False  # Until a symbol is made, nothing has to look for them.

    def __init__(self, terms: _Terms) -> None:
        self._set(terms)

    def _set(self, terms: _Terms) -> None:
        self.terms = terms
        self._hash = hash(frozenset((x, 2 * c) for x, c in terms.items()))  # -1 hashes as -2.
        low = high = 0
        for atoms, coefficient in terms.items():
            ends = [coefficient]
            for atom in atoms:
                own = atom.ends if isinstance(atom, Derived) else (atom.low, atom.high)
                ends = [end * each for end in (min(ends), max(ends)) for each in own]
            low, high = low + min(ends), high + max(ends)
        every = [atom for atoms in terms for atom in atoms]
        sides = [(x.left, x.right) if isinstance(x, Derived) else (x,) for x in every]
        uses = [symbol for pair in sides for side in pair for symbol in symbols_in(side)]
        # Intervals are exact as long as nothing is used twice.
        is_loose = Derived in map(type, every) and len(set(uses)) < len(uses)
        self.low, self.high = (is_loose and _exact_bounds(terms)) or (low, high)

    @classmethod
    def of(cls, atom: Atom) -> Size:
        Size.is_in_use = True
        return Size({(atom,): 1})

    def __hash__(self) -> int:
        # The user's `size in {3, 4}` depends on the value, and would compare nothing.
        is_read = type(self) is Size and is_users(sys._getframe(1))
        return hash(fixed(self)) if is_read else self._hash

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return int if is_users(sys._getframe(1)) else type(self)

    def _poses_as_int(self) -> bool:
        return is_users(sys._getframe(2)) and _is_automatic(self)

    def __format__(self, spec: str) -> str:
        return format(fixed(self), spec) if spec or self._poses_as_int() else repr(self)

    def __copy__(self) -> Size:
        return self

    def __deepcopy__(self, _: object) -> Size:
        return self

    def __repr__(self) -> str:
        if self._poses_as_int():
            return repr(fixed(self))

        def term(atoms: tuple[Atom, ...], coefficient: int) -> str:
            factors = [*[coefficient] * (coefficient != 1 or not atoms), *atoms]
            return "*".join(map(str, factors))

        ordered = sorted(self.terms.items(), key=lambda each: (not each[0], str(each[0])))
        return " + ".join(itertools.starmap(term, ordered)).replace("+ -", "- ")

    def __add__(self, other: Any) -> Any:
        if (terms := _terms(other)) is None:
            return _real(operator.add, self, other)
        return _sum([*self.terms.items(), *terms.items()])

    def __mul__(self, other: Any) -> Any:
        if (terms := _terms(other)) is None:
            return _real(operator.mul, self, other)
        return _product(tuple(self.terms.items()), tuple(terms.items()))

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Any:
        return self * -1

    def __pos__(self) -> Size:
        return self if type(self) is Size else Size(self.terms)  # A Dim changes when it is bound.

    def __abs__(self) -> Any:
        return maximum(self, -self)

    def __sub__(self, other: Any) -> Any:
        return self + -other if isinstance(other, Number) else NotImplemented

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __floordiv__(self, other: Any) -> Any:
        return super().__floordiv__(other) if _terms(other) is None else _quotient(self, other)

    def __rfloordiv__(self, other: Any) -> Any:
        return super().__rfloordiv__(other) if _terms(other) is None else _quotient(other, self)

    def __mod__(self, other: Any) -> Any:
        return super().__mod__(other) if _terms(other) is None else self - self // other * other

    def __rmod__(self, other: Any) -> Any:
        return super().__rmod__(other) if _terms(other) is None else other - other // self * self

    def __lshift__(self, bits: Any) -> Any:
        return self * 2**bits if isinstance(bits, int | Size) else NotImplemented

    def __rshift__(self, bits: Any) -> Any:
        return self // 2**bits if isinstance(bits, int | Size) else NotImplemented

    def __invert__(self) -> Any:
        return -1 - self

    __and__ = __rand__ = _on_values(operator.and_)
    __or__ = __ror__ = _on_values(operator.or_)
    __xor__ = __rxor__ = _on_values(operator.xor)
    __rlshift__ = _on_values(lambda bits, x: x << bits)
    __rrshift__ = _on_values(lambda bits, x: x >> bits)

    def __index__(self) -> int:
        return int(fixed(self))

    __int__ = __index__

    def __round__(self, digits: int = 0) -> Any:
        return self if digits >= 0 else round(fixed(self), digits)

    __floor__ = __ceil__ = __trunc__ = __pos__

    def __eq__(self, other: object) -> Any:
        return _equals(self, other, sys._getframe(1))

    def __ne__(self, other: object) -> Any:
        is_equal = _equals(self, other, sys._getframe(1))
        return is_equal if is_equal is NotImplemented else not is_equal

    def __bool__(self) -> bool:
        return not _equals(self, 0, sys._getframe(1))

    def __ge__(self, other: Any) -> Any:
        return _at_least(self, other, math.ceil, 0)

    def __gt__(self, other: Any) -> Any:
        return _at_least(self, other, math.floor, 1)

    def __le__(self, other: Any) -> Any:
        return (
            _at_least(-self, -other, math.ceil, 0) if isinstance(other, Number) else NotImplemented
        )

    def __lt__(self, other: Any) -> Any:
        return (
            _at_least(-self, -other, math.floor, 1) if isinstance(other, Number) else NotImplemented
        )


class Real(_Arithmetic):
    """A float that follows from sizes, such as `1 / length`."""

    def __init__(self, op: Callable[[Any, Any], Any], left: Any, right: Any) -> None:
        self.op, self.operands = op, (left, right)

    def __add__(self, other: Any) -> Any:
        return _real(operator.add, self, other)

    def __mul__(self, other: Any) -> Any:
        return _real(operator.mul, self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Any:
        return self * -1

    def __sub__(self, other: Any) -> Any:
        return _real(operator.sub, self, other)

    def __rsub__(self, other: Any) -> Any:
        return _real(operator.sub, other, self)

    def __int__(self) -> int:
        return int(float(self))

    def __floor__(self) -> Any:
        """A quotient of sizes, if that is what the floats give at every size."""
        if (ratio := _ratio(self)) and (values := _grid(self)):
            whole = ratio[0] // ratio[1]
            if np.all(np.floor(value_of(self, values)) == value_of(whole, values)):
                return whole
        return math.floor(float(self))

    def __ceil__(self) -> Any:
        return -math.floor(-self)

    def __abs__(self) -> float:
        return abs(float(self))

    def __round__(self, digits: int | None = None) -> float:
        return round(float(self), digits)

    __trunc__ = __int__
    __eq__ = _on_values(operator.eq)
    __lt__, __le__ = _on_values(operator.lt), _on_values(operator.le)
    __gt__, __ge__ = _on_values(operator.gt), _on_values(operator.ge)

    def __bool__(self) -> bool:
        return bool(float(self))

    def __hash__(self) -> int:
        return hash(float(self))

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return float if is_users(sys._getframe(1)) else Real

    def __format__(self, spec: str) -> str:
        return format(float(self), spec)

    def __repr__(self) -> str:
        return repr(float(self))


Int: TypeAlias = "int | Size"
Number = (int, float, Size, Real, np.integer, np.floating)


def _terms(value: Any) -> _Terms | None:
    if isinstance(value, Size):
        return value.terms
    return {(): int(value)} if type(value) is int or isinstance(value, Integral) else None


def _sum(terms: Iterable[_Term]) -> Any:
    total: dict[tuple[Atom, ...], int] = {}
    for atoms, coefficient in terms:
        total[atoms] = total.get(atoms, 0) + coefficient
    total = {atoms: coefficient for atoms, coefficient in total.items() if coefficient}
    if not any(total):
        return total.get((), 0)
    return _interned(tuple(total.items()))


@functools.lru_cache(maxsize=_CACHED)
def _interned(terms: tuple[_Term, ...]) -> Any:
    size = Size(dict(terms))
    return size.low if size.low == size.high and _is_derived(size) else size


@functools.lru_cache(maxsize=_CACHED)
def _product(left: tuple[_Term, ...], right: tuple[_Term, ...]) -> Any:
    """Every node takes that of its shape."""
    pairs = itertools.product(left, right)
    return _sum((tuple(sorted(a + b, key=str)), x * y) for (a, x), (b, y) in pairs)


def _is_automatic(size: Size) -> bool:
    return any(symbol.automatic for symbol in symbols_in(size))


def _is_derived(size: Any) -> bool:
    return any(isinstance(atom, Derived) for atoms in _terms(size) or () for atom in atoms)


def _exact_bounds(terms: _Terms) -> tuple[int, int] | None:
    """By trying every value, since intervals take `x - x // 2` for a difference of strangers."""
    if not (values := _grid(list(terms))):
        return None
    varying = [term for term in terms.items() if term[0]]
    with np.errstate(divide="ignore"):
        every = sum(c * math.prod([value_of(x, values) for x in atoms]) for atoms, c in varying)
    offset = terms.get((), 0)  # It may not fit in NumPy's integers.
    return int(np.min(every)) + offset, int(np.max(every)) + offset


def _grid(size: Any) -> dict[Symbol, Any] | None:
    """Every value of its symbols, as arrays that broadcast, unless there are too many."""
    symbols = list(symbols_in(size))
    if math.prod(each.high - each.low + 1 for each in symbols) > _MAX_TRIED:
        return None
    grid = np.ix_(*(np.arange(each.low, each.high + 1) for each in symbols))
    return dict(zip(symbols, grid, strict=True))


def _ratio(value: Any) -> tuple[Any, Any] | None:
    """A numerator and a denominator that come close to it."""
    if isinstance(value, float | np.floating):
        is_finite = math.isfinite(value)
        return Fraction(float(value)).limit_denominator().as_integer_ratio() if is_finite else None
    if not isinstance(value, Real):
        return value, 1
    left, right = map(_ratio, value.operands)
    if not left or not right or value.op is operator.pow:
        return None
    (a, b), (c, d) = left, right[:: -1 if value.op is operator.truediv else 1]
    is_sum = value.op in (operator.add, operator.sub)
    return value.op(a * d, c * b) if is_sum else a * c, b * d


def _real(op: Callable[[Any, Any], Any], left: Any, right: Any) -> Any:
    are_numbers = isinstance(left, Number) and isinstance(right, Number)
    return Real(op, left, right) if are_numbers else NotImplemented


def exact_quotient(size: Any, divisor: Any) -> Any:
    """None unless `divisor` is a factor of `size` whatever the symbols are."""
    rest, quotient, terms = size, 0, _terms(divisor) or {}

    def leading(terms: _Terms) -> _Term:
        return max(terms.items(), key=lambda term: (len(term[0]), list(map(str, term[0]))))

    atoms, coefficient = leading(terms)
    for _ in range(len(_terms(size) or ()) + 1):
        if type(rest) is int and not rest:
            return quotient
        own, times = leading(_terms(rest) or {})
        left = list(own)
        if (
            not coefficient
            or times % coefficient
            or any(own.count(x) < atoms.count(x) for x in atoms)
        ):
            return None
        for atom in atoms:
            left.remove(atom)
        term = _sum([(tuple(left), times // coefficient)])
        rest, quotient = rest - term * divisor, quotient + term
    return None


def _quotient(size: Any, divisor: Any) -> Any:
    if (exact := exact_quotient(size, divisor)) is not None:
        return exact
    if not divisor > 0:
        return _quotient(-size, -divisor) if divisor < 0 else 1 // 0
    if isinstance(divisor, Size):
        return (
            0
            if is_surely(size) and is_surely(divisor - size - 1)
            else _derived("//", size, divisor)
        )
    if all(coefficient < 0 for atoms, coefficient in size.terms.items() if atoms):
        return -((divisor - 1 - size) // divisor)  # so that rounding up has one form
    whole = _sum((x, c // divisor) for x, c in size.terms.items() if not x or c % divisor == 0)
    rest = size - whole * divisor
    for atom, *others in (atoms for atoms, c in (_terms(rest) or {}).items() if atoms and c == 1):
        if isinstance(atom, Derived) and atom.op == "//" and type(atom.right) is int and not others:
            # A quotient of a quotient is one quotient, as after several strided layers.
            dividend = (rest - Size.of(atom)) * atom.right + atom.left
            return whole + dividend // (atom.right * divisor)
    low, high = (end // divisor for end in bounds(rest))
    return whole + (low if low == high else _derived("//", rest, divisor))


def _derived(op: str, left: Any, right: Any) -> Size:
    return Size.of(Derived(op, *(+x if isinstance(x, Size) else int(x) for x in (left, right))))


def bounds(size: Any) -> tuple[int, int]:
    return (size.low, size.high) if isinstance(size, Size) else (size, size)


def most(size: Any) -> int:
    """The upper bound, for memory and for choices that only affect speed."""
    return size.high if isinstance(size, Size) else int(size)


def is_surely(size: Any) -> bool:
    """Whether `size` is never negative, as far as can be told without a guard."""
    if not isinstance(size, Size) or size.low >= 0:
        return bounds(size)[0] >= 0
    for (atom, *others), times in ((x, c) for x, c in size.terms.items() if x):
        if isinstance(atom, Derived) and not others:
            rest = size - Size.of(atom) * times
            if atom.op == "//" and type(divisor := atom.right) is int:
                slack = divisor - 1 if times > 0 else 0
                return is_surely(rest * divisor + (atom.left - slack) * times + (divisor - 1))
            if atom.op != "//":
                sides = (is_surely(rest + side * times) for side in (atom.left, atom.right))
                return any(sides) if (atom.op == "max") == (times > 0) else all(sides)
    return False


def same(a: Any, b: Any) -> bool:
    """Whether two sizes, or tuples of them, are always equal. Unlike `==`, it leaves no guard."""
    return bool((not Size.is_in_use or hash(a) == hash(b)) and a == b)


def minimum(a: Any, b: Any) -> Any:
    """Unlike `min`, it leaves no guard."""
    return a if is_surely(b - a) else b if is_surely(a - b) else _derived("min", a, b)


def maximum(a: Any, b: Any) -> Any:
    return a if is_surely(a - b) else b if is_surely(b - a) else _derived("max", a, b)


def symbols_in(value: Any) -> dict[Symbol, None]:
    """Those of a size, or of a tuple that holds sizes at any depth."""
    if isinstance(value, Symbol):
        return {value: None}
    parts: Iterable[Any] = ()
    if isinstance(value, Size):
        parts = itertools.chain(*value.terms)
    elif isinstance(value, Derived | Real):
        parts = value.operands if isinstance(value, Real) else (value.left, value.right)
    elif isinstance(value, tuple | list):
        parts = (each for each in value if type(each) is not int)
    return {symbol: None for part in parts for symbol in symbols_in(part)}


def value_of(size: Any, values: Mapping[Symbol, int] | None = None) -> Any:
    """For these values of the symbols, or by default their examples. Non-sizes are kept."""
    if isinstance(size, Symbol):
        return values.get(size, size.example) if values else size.example
    if isinstance(size, Derived):
        left, right = value_of(size.left, values), value_of(size.right, values)
        if size.op != "//" and (isinstance(left, Size) or isinstance(right, Size)):
            return (minimum if size.op == "min" else maximum)(left, right)
        return _DERIVED[size.op](left, right)
    if isinstance(size, Real):
        return size.op(*(value_of(each, values) for each in size.operands))
    if isinstance(size, Size):
        terms = size.terms.items()
        return sum(c * math.prod([value_of(atom, values) for atom in atoms]) for atoms, c in terms)
    return size


def _guard(size: Size, test: str) -> None:
    frame = user_frame()
    guard = Guard(+size, test, frame.f_code.co_filename, frame.f_lineno)
    for symbol in symbols_in(size):
        symbol.guards[guard] = now()


def fixed(size: Any) -> Any:
    """The value for the examples, to which the symbols are then held."""
    for symbol in symbols_in(size):
        _guard(Size.of(symbol) - symbol.example, "fixed")
    return value_of(size)


def is_zero(size: Any) -> bool:
    """Guarded, as a user's comparison is."""
    if not isinstance(size, Size):
        return bool(size == 0)
    if is_surely(size - 1) or is_surely(-size - 1):
        return False
    answer: bool = value_of(size) == 0
    _guard(size, "==" if answer else "!=")
    return answer


def _equals(size: Size, other: Any, caller: FrameType) -> Any:
    if isinstance(other, float | np.floating):
        return other.is_integer() and _equals(size, int(other), caller)
    if (terms := _terms(other)) is None:
        return NotImplemented
    if size.terms == terms:
        return True
    if is_users(caller):
        return is_zero(size - other)
    # A test that sizes divide, as in a reshape, has to be made for the examples.
    if not isinstance(difference := size - other, Size):
        return not difference
    divides = _is_derived(difference) and terms != {(): 1}
    # So does one between sizes that no user has said are the same.
    are_strangers = isinstance(other, Size) and _is_automatic(difference)
    return (divides or are_strangers) and value_of(difference) == 0 and is_zero(difference)


def _at_least(size: Any, other: Any, rounded: Callable[[float], int], margin: int) -> Any:
    if isinstance(other, Real | np.floating):
        other = float(other)
    if isinstance(other, float):
        if not math.isfinite(other):
            return other < 0
        other = rounded(other)
    if _terms(other) is None:
        return NotImplemented
    difference = size - other - margin
    if is_surely(difference) or is_surely(-1 - difference):
        return is_surely(difference)
    answer = value_of(difference) >= 0
    _guard(difference if answer else -1 - difference, ">=")
    return answer
