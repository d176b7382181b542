"""Guessing where a pattern applies.

A sketch is laid over the graph op by op. Views, axes, sizes and constants are ignored, so most
near misses are candidates too; the proof that follows turns them away.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from zyxc.egraph.choice import is_plain_view
from zyxc.egraph.classes import Classes
from zyxc.egraph.ordering import descend
from zyxc.egraph.sketch import Guess, Sketch, guess
from zyxc.graph.dtypes import to_bits
from zyxc.graph.node import Shape
from zyxc.graph.ops import ELEMENTWISE, Op
from zyxc.graph.program import Instruction

_MOST_BINDINGS = 512
_MOST_VIEWS = 12


class Source(NamedTuple):
    """A class of the graph, seen through more views, innermost first, that the graph may lack."""

    number: int
    views: tuple[Instruction, ...] = ()


# A Source for each input and then a Guess for each scalar, or None where still unknown.
Binding: TypeAlias = tuple[Any, ...]
_Pair: TypeAlias = tuple[int, int]


class Finder:
    """Finds candidates in one graph. Only the classes in `available` may be inputs or outputs."""

    def __init__(self, classes: Classes, available: Iterable[int]) -> None:
        self.forms = classes.forms
        self.available = dict.fromkeys(sorted(available))
        self.truncated = False
        self._beneath: dict[int, list[Source]] = {}

    def candidates(self, sketch: Sketch) -> list[tuple[int, Binding]]:
        """Bindings of every argument, each with the size of the first output that it would give."""
        overlay = _Overlay(self, sketch)
        found: list[tuple[int, Binding]] = []
        for number in self.available:
            size = math.prod(self.forms[number][0].shape)
            found += [(size, binding) for binding in overlay.at(sketch.outputs[0], number)]
        bound = sketch.arguments[sketch.outputs[0]]
        for output in sketch.outputs[1:]:
            if found and not sketch.arguments[output] <= bound:
                shared = [
                    at for at in bound & sketch.arguments[output] if at < len(sketch.operands)
                ]
                found = self._joined(found, overlay, output, shared)
                bound |= sketch.arguments[output]
        return [entry for entry in dict.fromkeys(found) if self._is_complete(sketch, entry[1])]

    def _joined(
        self, found: list[tuple[int, Binding]], overlay: _Overlay, output: int, shared: list[int]
    ) -> list[tuple[int, Binding]]:
        index: dict[Binding, list[Binding]] = {}
        for number in self.available:
            for binding in overlay.at(output, number):
                index.setdefault(tuple(binding[at] for at in shared), []).append(binding)
        joined = (
            (size, both)
            for size, binding in found
            for both in _merged([binding], index.get(tuple(binding[at] for at in shared), []))
        )
        limit = _MOST_BINDINGS + 4 * len(found)
        kept = list(itertools.islice(joined, limit + 1))
        self.truncated |= len(kept) > limit
        return kept[:limit]

    def _is_complete(self, sketch: Sketch, binding: Binding) -> bool:
        return None not in binding and all(
            len(self.shape(source)) == len(operand.shape)
            for source, operand in zip(binding, sketch.operands, strict=False)
        )

    def shape(self, source: Source) -> Shape:
        return (source.views[-1] if source.views else self.forms[source.number][0]).shape

    def beneath(self, number: int) -> list[Source]:
        """The class itself and the nearest that it is a view of, each with the views between."""
        if number not in self._beneath:
            found = self._beneath[number] = [Source(number)]
            seen = {number}
            for above, views in found:
                for form in filter(is_plain_view, self.forms[above]):
                    if form.operands[0] not in seen and len(found) < _MOST_VIEWS:
                        seen.add(form.operands[0])
                        found.append(Source(form.operands[0], (form._replace(operands=()), *views)))
        return self._beneath[number]


class _Overlay:
    """The bindings under which a class of a sketch resembles a class of the graph."""

    def __init__(self, graph: Finder, sketch: Sketch) -> None:
        self._graph = graph
        self._sketch = sketch
        self._nothing: Binding = (None,) * sketch.width
        self._known: dict[_Pair, list[Binding]] = {}

    def at(self, part: int, number: int) -> list[Binding]:
        descend((part, number), self._visit)
        return self._known[part, number]

    def _with(self, argument: int, value: Source | Guess | None) -> Binding:
        return (*self._nothing[:argument], value, *self._nothing[argument + 1 :])

    def _visit(self, pair: _Pair) -> Iterator[_Pair]:
        if pair in self._known:
            return
        part, number = pair
        first, target = self._sketch.forms[part][0], self._graph.forms[number][0]
        found: list[Binding] = []
        if first.dtype is not target.dtype:
            pass
        elif first.op is Op.INPUT:
            found = [self._with(first.attr, source) for source in self._sources(first, number)]
        elif first.op is Op.CONSTANT:
            found = [self._scalar(part, target.attr)] if target.op is Op.CONSTANT else []
        elif not self._sketch.arguments[part]:
            found = [self._nothing]
        else:
            for form in self._sketch.forms[part]:
                yield from self._visit_form(form, number, found)
        distinct = list(dict.fromkeys(found))
        if len(distinct) > _MOST_BINDINGS:
            distinct.sort(key=_views_lacking)
            self._graph.truncated |= not _views_lacking(distinct[_MOST_BINDINGS])
        self._known[pair] = distinct[:_MOST_BINDINGS]

    def _visit_form(self, form: Instruction, number: int, found: list[Binding]) -> Iterator[_Pair]:
        if is_plain_view(form):
            yield form.operands[0], number
            found += self._known[form.operands[0], number]
            return
        if form.op is Op.MUL and form.operands[1] in self._sketch.origins:
            # Nobody writes a factor of one.
            yield form.operands[0], number
            one = self._scalar(form.operands[1], to_bits(1, form.dtype))
            found += _merged(self._known[form.operands[0], number], [one])
        for below, views in self._graph.beneath(number):
            for other in self._graph.forms[below]:
                if not _same_op(form, other) or _ranks_differ(form, other):
                    continue
                bindings = [self._nothing]
                for pair in zip(form.operands, other.operands, strict=True):
                    yield pair
                    choices = self._known[pair]
                    if form.op is Op.CONTRACT:
                        choices = [*choices, *self._transposed(*pair)]
                    is_first = bindings == [self._nothing]
                    bindings = choices if is_first else list(_merged(bindings, choices))
                    if not bindings:
                        break
                found += bindings
                if views and form.op in ELEMENTWISE:
                    found += (self._viewed(binding, other.shape, views) for binding in bindings)

    def _sources(self, wanted: Instruction, number: int) -> Iterator[Source]:
        for below, views in self._graph.beneath(number):
            fits = len(self._graph.forms[below][0].shape) == len(wanted.shape)
            if below in self._graph.available and (fits or not views):
                yield Source(below)

    def _transposed(self, part: int, number: int) -> Iterator[Binding]:
        """A matrix may have been laid out the other way round from the start."""
        wanted, (_, _, shape, dtype, _) = self._sketch.forms[part][0], self._graph.forms[number][0]
        fits = wanted.op is Op.INPUT and wanted.dtype is dtype and len(shape) > 1
        if fits and number in self._graph.available:
            rank = len(shape)
            order = (*range(rank - 2), rank - 1, rank - 2)
            view = Instruction(Op.PERMUTE, (), tuple(shape[at] for at in order), dtype, order)
            yield self._with(wanted.attr, Source(number, (view,)))

    def _viewed(self, binding: Binding, shape: Shape, views: tuple[Instruction, ...]) -> Binding:
        """The graph views an elementwise result, so the pattern may view its inputs instead."""
        return tuple(
            Source(bound.number, bound.views + views)
            if isinstance(bound, Source) and self._graph.shape(bound) == shape
            else bound
            for bound in binding
        )

    def _scalar(self, part: int, bits: int) -> Binding:
        if part not in self._sketch.origins:
            return self._nothing
        argument, inverse = self._sketch.origins[part]
        return self._with(argument, guess(inverse, bits, self._sketch.forms[part][0].dtype))


def _views_lacking(binding: Binding) -> int:
    return sum(len(bound.views) for bound in binding if isinstance(bound, Source))


def _same_op(form: Instruction, other: Instruction) -> bool:
    return (
        form.op is other.op
        and len(form.operands) == len(other.operands)
        and getattr(form.attr, "combine", None) is getattr(other.attr, "combine", None)
    )


def _ranks_differ(form: Instruction, other: Instruction) -> bool:
    """Other sizes may add or drop an axis somewhere in a product, but not everywhere."""
    if form.op is not Op.CONTRACT:
        return False
    mine, theirs = ((x.shape, *x.attr) for x in (form, other))
    return all(len(a) != len(b) for a, b in zip(mine, theirs, strict=True))


def _merged(these: Sequence[Binding], those: Sequence[Binding]) -> Iterator[Binding]:
    """Each union of one of `these` and one of `those` that agree on the inputs."""
    for this, that in _pairs(these, those):
        both = []
        for mine, theirs in zip(this, that, strict=True):
            if mine is None or theirs is None:
                both.append(theirs if mine is None else mine)
            elif mine == theirs or isinstance(mine, Guess):
                both.append(mine if mine == theirs else min(mine, theirs))
            else:
                break
        else:
            yield tuple(both)


def _pairs(these: Sequence[Binding], those: Sequence[Binding]) -> Iterable[tuple[Binding, Binding]]:
    """Every pair, less most of those that disagree, which are nearly all in a backward graph."""
    if len(these) < 2 or len(those) < 2:
        return itertools.product(these, those)
    columns = enumerate(zip(*these, *those, strict=True))
    shared = [at for at, column in columns if all(isinstance(x, Source) for x in column)]
    index: dict[Binding, list[Binding]] = {}
    for that in those:
        index.setdefault(tuple([that[at] for at in shared]), []).append(that)
    return ((a, b) for a in these for b in index.get(tuple([a[at] for at in shared]), ()))
