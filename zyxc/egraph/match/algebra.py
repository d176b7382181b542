"""A normal form for arithmetic, in which association, order and common factors make no difference.

A form is a coefficient times powers of atoms. A sum is an atom too, with the factors that its terms
share taken out. Only identities that move a result by about the rounding of its terms are used: two
sums are never multiplied out, and nothing cancels, so `a - a` and `a / a` stay as they are.
"""

from __future__ import annotations

import bisect
import functools
import math
import operator
from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from zyxc.graph.ops import Op
from zyxc.kernel.ir.index import Index, Remainder, Variable, weighted_sum


@dataclass(frozen=True, eq=False)
class Atom:
    """An op and its arguments. Atoms are hash-consed, so equal ones are one object."""

    serial: int
    key: tuple[Hashable, ...]
    variables: frozenset[Variable]


# The flag is true in the denominator, which is kept apart so that it does not cancel.
Factors: TypeAlias = frozenset[tuple[tuple[Atom, bool], int]]


class Form(NamedTuple):
    coefficient: float
    factors: Factors = frozenset()

    @property
    def atom(self) -> Atom | None:
        """The atom that this form is a multiple of, if there is one."""
        match list(self.factors):
            case [((atom, False), 1)]:
                return atom
        return None


def product(*forms: Form) -> Form:
    powers = Counter[tuple[Atom, bool]]()
    for form in forms:
        powers.update(dict(form.factors))
    coefficient = math.prod(form.coefficient for form in forms)
    if not 0 < abs(coefficient) < math.inf:
        raise OverflowError("a coefficient is out of range")
    return Form(coefficient, frozenset(powers.items()))


def power(form: Form, exponent: int) -> Form:
    factors = (((x, below != (exponent < 0)), n * abs(exponent)) for (x, below), n in form.factors)
    return product(Form(form.coefficient**exponent, frozenset(factors)))


def negated(form: Form) -> Form:
    return Form(-form.coefficient, form.factors)


class Algebra:
    """Makes the forms that can be compared with each other."""

    def __init__(self, tolerance: float) -> None:
        self._tolerance = tolerance
        self._atoms: dict[Hashable, Atom] = {}
        self._coefficients = [1.0]

    def canonical(self, form: Form) -> Form:
        """Coefficients that differ only by rounding, as x / 3 and x * (1 / 3) give, become one."""
        size, known = abs(form.coefficient), self._coefficients
        at = bisect.bisect_left(known, size * (1 - self._tolerance))
        if at == len(known) or known[at] > size * (1 + self._tolerance):
            known.insert(at, size)
        return Form(math.copysign(known[at], form.coefficient), form.factors)

    def atom(self, *parts: Hashable, binds: Variable | None = None) -> Form:
        key, variables = list(parts), set[Variable]()
        for at, part in enumerate(parts):
            if isinstance(part, Form):
                key[at] = self.canonical(part) if part.factors else part  # A threshold is exact.
                variables.update(*(atom.variables for (atom, _), _ in part.factors))
            elif isinstance(part, Index):
                key[at] = _without_remainders(part)
                variables.update(part.variables)
        new = Atom(len(self._atoms), (*key, binds), frozenset(variables - {binds}))
        return Form(1.0, frozenset([((self._atoms.setdefault(new.key, new), False), 1)]))

    def commutative(self, op: Op, forms: Iterable[Form], *parts: Hashable) -> Form:
        return self.atom(op, *sorted(forms, key=_order), *parts)

    def sum(self, *forms: Form) -> Form:
        merged: dict[tuple[Factors, bool], float] = {}
        for coefficient, factors in (term for form in forms for term in _terms(form)):
            key = factors, coefficient < 0
            merged[key] = merged.get(key, 0) + coefficient
        powers = [Counter(dict(factors)) for factors, _ in merged]
        common = functools.reduce(operator.and_, powers)
        rests = (frozenset((each - common).items()) for each in powers)
        terms = sorted(map(Form, merged.values(), rests), key=_order)
        content = Form(terms[0].coefficient, frozenset(common.items()))
        terms = [self.canonical(Form(c / content.coefficient, rest)) for c, rest in terms]
        match terms:
            case [_]:
                return content
            case [Form(1.0, rest), Form(1.0) as other] if not rest and other.atom:
                if other.atom.key[0] is Op.TANH:  # GELU has both 1 + tanh(u) and 2 sigmoid(2u).
                    _, u, dtype, _ = other.atom.key
                    assert isinstance(u, Form)
                    exp = self.atom(Op.EXP, product(u, Form(-2.0)), dtype)
                    return product(content, Form(2.0), power(self.sum(Form(1.0), exp), -1))
        return product(content, self.atom("sum", *terms))

    def sum_over(self, variable: Variable, body: Form) -> Form:
        """Factors that are constant along the sum move out of it."""
        inside = frozenset(each for each in body.factors if variable in each[0][0].variables)
        total = Form(float(variable.extent))
        if inside:
            total = self.atom(Op.REDUCE, Form(1.0, inside), binds=variable)
        return product(Form(body.coefficient, body.factors - inside), total)


def _terms(form: Form) -> list[Form]:
    """`form` multiplied out, if exactly one of its factors is a sum."""
    match [(x, n) for (x, below), n in form.factors if x.key[0] == "sum" and not below]:
        case [(atom, 1)]:
            rest = Form(form.coefficient, form.factors - {((atom, False), 1)})
            return [product(rest, term) for term in atom.key if isinstance(term, Form)]
    return [form]


def _order(form: Form) -> tuple[list[tuple[int, bool, int]], float]:
    return sorted((x.serial, below, n) for (x, below), n in form.factors), form.coefficient


@functools.lru_cache(maxsize=4096)
def _without_remainders(index: Index) -> Index:
    """With x % d written as x - x // d * d, it does not matter how an axis was split."""
    parts: list[tuple[Index, int]] = []
    for atom, weight in index.terms.items():
        if isinstance(atom, Remainder):
            whole = atom.operand - atom.operand // atom.divisor * atom.divisor
            if atom not in whole.terms:
                parts.append((_without_remainders(whole), weight))
                continue
        parts.append((Index({atom: 1}), weight))
    return weighted_sum(parts, index.offset)
