"""The normal form of a tensor: that of its element at a symbolic row-major offset.

Views become index arithmetic on the inputs, so it does not matter where they were applied, or how
the axes were folded. Contractions and sums of products become one thing.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from zyxc.egraph.match.algebra import Algebra, Form, negated, power, product
from zyxc.graph.dtypes import Array, DType, from_bits
from zyxc.graph.editing import REARRANGING
from zyxc.graph.interpreter import evaluate
from zyxc.graph.node import Node, Shape
from zyxc.graph.ops import ELEMENTWISE, VIEWS, Op
from zyxc.graph.program import Instruction
from zyxc.kernel.ir.index import Index, Variable, fixed, flatten, unflatten
from zyxc.kernel.lower.indexing import Position, set_axis, through_view

ARITHMETIC = frozenset({Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.NEG})
COMMUTATIVE = frozenset({Op.ADD, Op.MUL, Op.AND, Op.OR, Op.XOR, Op.EQ, Op.NE})
_MAX_EXPONENT = 8
_ONE_SOURCE = REARRANGING | {Op.SLICE}


def whole_exponent(node: Node) -> int | None:
    """The exponent, if `node` is a power that could have been written as a product."""
    if node.op is Op.POW and node.inputs[1].op is Op.CONSTANT:
        exponent = float(from_bits(node.inputs[1].attr, node.dtype))
        if exponent.is_integer() and 0 < abs(exponent) <= _MAX_EXPONENT:
            return int(exponent)
    return None


class NormalForms:
    """Roundings to half precision are part of a form, except those to the dtype `unrounded`."""

    def __init__(self, algebra: Algebra, unrounded: DType | None = None) -> None:
        self._algebra, self._unrounded = algebra, unrounded
        self._known: dict[Node, dict[Position, Form]] = {}

    def of(self, node: Node) -> Form:
        position = _unflattened(_variable(0, node.size), node.shape)
        return self._algebra.canonical(self._rounded(self._at(node, position), node.dtype))

    def parts(self, nodes: Iterable[Node]) -> set[Form]:
        """The forms that `nodes` have had as parts of others."""
        forms = (form for node in nodes for form in self._known.get(node, {}).values())
        return {self._algebra.canonical(form) for form in forms if form.factors}

    def _at(self, node: Node, position: Position) -> Form:
        known = self._known.setdefault(node, {})
        if position not in known:
            form = self._unrounded_at(node, position)
            is_exact = node.op in VIEWS or node.dtype is self._unrounded
            known[position] = form if is_exact else self._rounded(form, node.dtype)
        return known[position]

    def _rounded(self, form: Form, dtype: DType) -> Form:
        if not dtype.is_half or not form.factors:
            return form
        if form.coefficient < 0:
            return negated(self._rounded(negated(form), dtype))
        if form.coefficient == 1 and form.atom and form.atom.key[:2] == ("stored", dtype):
            return form
        return self._algebra.atom("stored", dtype, form)

    def _unrounded_at(self, node: Node, position: Position) -> Form:
        op, algebra = node.op, self._algebra
        if op is Op.INPUT:
            return algebra.atom("stored", node.dtype, node, _flattened(position, node.shape))
        if step := _step(node, position):
            values = (self._constant(value, node.dtype) for value in step.values)
            return self._select(step.guard, *values)
        if op is Op.IOTA:
            return algebra.atom(op, position[node.attr], node.dtype)
        if op in VIEWS:
            return self._view(node, position)
        if op in ELEMENTWISE:
            return self._elementwise(node, position)
        if op in (Op.REDUCE, Op.CONTRACT):
            return self._reduction(node, position)
        if op in (Op.GATHER, Op.SCATTER, Op.SCAN):
            return self._along_axis(node, position)
        operands = [(self.of(source), source.shape) for source in node.inputs]
        return algebra.atom(op, node.attr, node.shape, tuple(operands), *position)

    def _constant(self, value: Array, dtype: DType) -> Form:
        if dtype.is_float and 0 < abs(float(value)) < math.inf:
            return Form(float(value))
        return self._algebra.atom(Op.CONSTANT, repr(float(value) if dtype.is_float else int(value)))

    def _select(self, guard: Index | None, then: Form, otherwise: Form) -> Form:
        if guard is None or guard.low >= 0 or then == otherwise:
            return then
        if guard.high < 0:
            return otherwise
        if guard.offset < 0:  # Of a guard and its opposite, exactly one has this.
            guard, then, otherwise = -1 - guard, otherwise, then
        return self._algebra.atom("select", guard, then, otherwise)

    def _view(self, node: Node, position: Position) -> Form:
        form = None
        if node.op is Op.PAD:
            form = self._constant(from_bits(node.attr.fill, node.dtype), node.dtype)
        for source, (read, guards) in zip(node.inputs, through_view(node, position), strict=True):
            if form is None:
                form = self._at(source, read)
                continue
            # A part of a concatenation is overwritten by the later ones, so one guard is enough.
            inside = self._at(source, read)
            for guard in guards if node.op is Op.PAD else guards[:1]:
                inside = self._select(guard, inside, form)
            form = inside
        assert form
        return form

    def _elementwise(self, node: Node, position: Position) -> Form:
        op, algebra, first = node.op, self._algebra, node.inputs[0]
        forms = [self._at(source, position) for source in node.inputs]
        if op is Op.WHERE:
            return self._where(first, position, *forms[1:])
        if op is Op.CAST and node.dtype.accumulator is first.dtype.accumulator is DType.F32:
            return forms[0]
        if exponent := whole_exponent(node):
            return power(forms[0], exponent)
        if op in ARITHMETIC and node.dtype.is_float:
            if op in (Op.NEG, Op.SUB):
                forms[-1] = negated(forms[-1])
            if op is Op.DIV:
                forms[-1] = power(forms[-1], -1)
            return algebra.sum(*forms) if op in (Op.ADD, Op.SUB) else product(*forms)
        if op in COMMUTATIVE or (op in (Op.MAX, Op.MIN) and not node.dtype.is_float):
            return algebra.commutative(op, forms, node.dtype)
        if op is Op.BITCAST:
            return algebra.atom(op, self._rounded(forms[0], first.dtype), first.dtype, node.dtype)
        return algebra.atom(op, *forms, DType.F32 if node.dtype.is_half else node.dtype)

    def _where(self, condition: Node, position: Position, then: Form, otherwise: Form) -> Form:
        if step := _step(condition, position):
            return self._select(step.guard, *(then if x else otherwise for x in step.values))
        while condition.op in _ONE_SOURCE or is_negation(condition):
            if condition.op is Op.XOR:
                then, otherwise = otherwise, then
            else:
                ((position, _),) = through_view(condition, position)
            condition = condition.inputs[0]
        return self._algebra.atom(Op.WHERE, self._at(condition, position), then, otherwise)

    def _reduction(self, node: Node, position: Position) -> Form:
        shape, labels, combine = node.inputs[0].shape, node.attr, Op.ADD
        if node.op is Op.REDUCE:
            (combine, axes), kept = node.attr, itertools.count()
            labels = [[-1 - axes.index(a) if a in axes else next(kept) for a in range(len(shape))]]
        sizes = [size for label, size in zip(labels[0], shape, strict=True) if label < 0]
        variable = _bound_variable(position, math.prod(sizes))
        # Negative labels count from the end of this list.
        by_label = [*position, *reversed(_unflattened(variable, tuple(sizes)))]
        forms = [
            self._at(source, tuple(by_label[label] for label in own))
            for source, own in zip(node.inputs, labels, strict=True)
        ]
        if combine is Op.ADD and node.dtype.is_float:
            return self._algebra.sum_over(variable, product(*forms))
        body = forms[0] if len(forms) == 1 else self._algebra.commutative(Op.MUL, forms, node.dtype)
        return self._algebra.atom(Op.REDUCE, combine, body, binds=variable)

    def _along_axis(self, node: Node, position: Position) -> Form:
        combine, axis = (None, node.attr) if node.op is Op.GATHER else node.attr
        # A gather's indices and a scatter's base line up with the result. The rest is read whole.
        aligned = {Op.GATHER: 1, Op.SCATTER: 0}.get(node.op)
        sources = [source for at, source in enumerate(node.inputs) if at != aligned]
        variable = _bound_variable(position, sources[0].shape[axis])
        whole = [self._at(each, set_axis(position, axis, variable.index)) for each in sources]
        own = [] if aligned is None else [self._at(node.inputs[aligned], position)]
        here = [] if node.op is Op.GATHER else [position[axis]]
        return self._algebra.atom(node.op, combine, *whole, *own, *here, binds=variable)


def is_negation(node: Node) -> bool:
    last = node.inputs[-1] if node.op is Op.XOR and node.dtype is DType.Bool else None
    return last is not None and last.op is Op.CONSTANT and bool(last.attr)


_flattened = functools.lru_cache(maxsize=4096)(flatten)


@functools.lru_cache(maxsize=4096)
def _unflattened(variable: Variable, shape: Shape) -> Position:
    return tuple(unflatten(variable.index, shape))


@functools.cache
def _variable(depth: int, extent: int) -> Variable:
    return Variable(str(depth), extent)


def _bound_variable(position: Position, extent: int) -> Variable:
    """Named by what `position` uses, so that a row's sum is the same inside and outside another."""
    depths = (int(variable.name) for index in position for variable in index.variables)
    return _variable(1 + max(depths, default=0), extent)


class _Step(NamedTuple):
    """One constant where `guard` is not negative, and another elsewhere, as in a causal mask."""

    guard: Index | None
    values: Sequence[Array]


def _step(node: Node, position: Position) -> _Step | None:
    if node.pending < 0:  # It depends on an input.
        return None
    if node.op is Op.CONSTANT:
        return _Step(None, [from_bits(node.attr, node.dtype)] * 2)
    if node.op in _ONE_SOURCE:
        return _step(node.inputs[0], through_view(node, position)[0][0])
    if node.op in (Op.LE, Op.LT):
        left, right = (_affine(source, position) for source in node.inputs)
        if left and right:
            return _Step(right - left - (node.op is Op.LT), [np.array(True), np.array(False)])
    if node.op not in ELEMENTWISE:
        return None
    steps = [step for source in node.inputs if (step := _step(source, position))]
    guards = {step.guard for step in steps if step.guard}
    if len(steps) < len(node.inputs) or len(guards) > 1:
        return None
    instruction = Instruction(node.op, (), (), node.dtype, node.attr)
    with np.errstate(all="ignore"):
        values = [evaluate(instruction, [step.values[at] for step in steps]) for at in (0, 1)]
    return _Step(next(iter(guards), None), values)


def _affine(node: Node, position: Position) -> Index | None:
    if node.dtype not in (DType.I32, DType.I64):
        return None
    if node.op is Op.IOTA:
        return position[int(node.attr)]
    if node.op is Op.CONSTANT:
        return fixed(int(from_bits(node.attr, node.dtype)))
    if node.op in _ONE_SOURCE:
        return _affine(node.inputs[0], through_view(node, position)[0][0])
    if node.op in (Op.ADD, Op.SUB):
        left, right = (_affine(source, position) for source in node.inputs)
        if left and right:
            return left + right if node.op is Op.ADD else left - right
    return None
