"""Sizes that vary as JSON: a program's Dims, polynomials in them, and its guards."""

import functools
import math
from collections.abc import Iterable, Sequence
from pathlib import PurePath
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from zyxc.errors import FormatError
from zyxc.graph.limits import MAX_AXES, MAX_BYTES
from zyxc.graph.sizes.binding import guards_since
from zyxc.graph.sizes.symbols import Derived, Guard, Size, Symbol, now
from zyxc.serialization import Count, Int64, Text

_MAX_TERMS = 1024  # of a size, and of the product of a shape
_Bound = Annotated[int, Meta(ge=0, le=MAX_BYTES)]


class SavedDim(Struct):
    name: Text
    min: _Bound
    max: _Bound
    example: _Bound
    automatic: bool


class _Derived(Struct, frozen=True):
    op: Literal["//", "min", "max"]
    left: "Int64 | Polynomial"
    right: "Int64 | Polynomial"


class _Term(Struct, frozen=True):
    times: Int64
    of: Annotated[tuple[Count | _Derived, ...], Meta(max_length=MAX_AXES)]  # A number is a Dim's.


Polynomial = Annotated[tuple[_Term, ...], Meta(max_length=_MAX_TERMS)]


class SavedGuard(Struct):
    size: Polynomial
    test: Literal["==", "!=", ">="]
    file: Text
    line: Count


class SizeEncoder:
    def __init__(self) -> None:
        self._numbers: dict[Symbol, int] = {}

    def __call__(self, size: Any) -> Any:
        """Anything but a Size stays as it is."""
        if not isinstance(size, Size):
            return size
        return tuple(_Term(c, tuple(map(self._atom, atoms))) for atoms, c in size.terms.items())

    def _atom(self, atom: Symbol | Derived) -> int | _Derived:
        if isinstance(atom, Symbol):
            return self._numbers.setdefault(atom, len(self._numbers))
        op: Any = atom.op
        return _Derived(op, self(atom.left), self(atom.right))

    def guard(self, guard: Guard) -> SavedGuard:
        test: Any = "==" if guard.test == "fixed" else guard.test
        return SavedGuard(self(guard.size), test, PurePath(guard.file).name, guard.line)

    @property
    def dims(self) -> list[SavedDim]:
        """Those of all that has been encoded."""
        return [
            SavedDim(x.name, x.low, x.high, x.example, bool(x.automatic)) for x in self._numbers
        ]


class SizeDecoder:
    def __init__(self, dims: Sequence[SavedDim]) -> None:
        self._symbols, self._began = list(map(_symbol, dims)), now()
        self._size = functools.cache(self._polynomial)

    def __call__(self, size: Any) -> Any:
        """Anything but a polynomial stays as it is."""
        return self._size(size)[0] if isinstance(size, tuple) else size

    def shape(self, saved: Iterable[Any]) -> tuple[Any, ...]:
        shape = tuple(map(self, saved))
        varying = [size for size in shape if not isinstance(size, int) or size < 0]
        if not all(size >= 0 for size in varying):
            raise FormatError("a size is negative")
        if math.prod(len(size.terms) for size in varying) > _MAX_TERMS:
            raise FormatError(f"the sizes of a shape multiply to more than {_MAX_TERMS} terms")
        return shape

    def _polynomial(self, terms: int | tuple[_Term, ...]) -> tuple[Any, int]:
        """The size, and a bound on every integer that goes into it."""
        if isinstance(terms, int):
            return terms, abs(terms)
        total, reach = 0, 0
        for term in terms:
            atoms = list(map(self._atom, term.of))
            reach += abs(term.times) * math.prod(max(1, bound) for _, bound in atoms)
            if reach >= 2**63:
                raise FormatError("a size does not fit in 64 bits")
            total += math.prod(size for size, _ in atoms) * term.times
        return total, reach

    def _atom(self, saved: int | _Derived) -> tuple[Any, int]:
        if isinstance(saved, int):
            if saved >= len(self._symbols):
                raise FormatError(f"a size names Dim {saved}, of {len(self._symbols)}")
            return Size.of(self._symbols[saved]), self._symbols[saved].high
        (left, a), (right, b) = self._size(saved.left), self._size(saved.right)
        if saved.op == "//" and not right > 0:
            raise FormatError("a size is divided by one that is not positive")
        return Size.of(Derived(saved.op, left, right)), max(a, b)

    def guards(self, saved: Iterable[SavedGuard]) -> tuple[Guard, ...]:
        """Those of the file, then any others that verifying its steps has left."""
        found = [Guard(self(x.size), x.test, _printable(x.file), x.line, False) for x in saved]
        if not all(isinstance(guard.size, Size) and guard.holds({}) for guard in found):
            raise FormatError("each guard must depend on a Dim, and hold for the examples")
        known = {(guard.size, guard.test) for guard in found}
        return *found, *(x for x in guards_since(self._symbols, self._began) if x[:2] not in known)


def _symbol(dim: SavedDim) -> Symbol:
    name = _printable(dim.name)
    if not (name and dim.max and dim.min <= dim.example <= dim.max):
        raise FormatError("each Dim must have a name, min <= example <= max, and max >= 1")
    return Symbol(name, dim.min, dim.max, dim.example, now() if dim.automatic else 0)


def _printable(text: str) -> str:
    """Messages quote it, and a terminal would obey control characters."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
