"""Padding: a program with varying sizes becomes one with fixed sizes, their upper bounds.

The sizes become further inputs. What lies beyond them may be anything, even NaN, so a mask keeps it
out of each reduction. A reshape moves no data: an axis of `batch * length` has holes, and is
described by its digits.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

from zyxc.graph import build
from zyxc.graph.dtypes import DType, Scalar, from_bits
from zyxc.graph.node import Node, constant
from zyxc.graph.ops import ELEMENTWISE, Op, identity
from zyxc.graph.program import Control, Program
from zyxc.graph.sizes.masks import UNUSED, Limit, Limits, masked
from zyxc.graph.sizes.symbols import Size, bounds, exact_quotient, is_surely, most, same, symbols_in
from zyxc.graph.transforms.indexed_scans import COUNTER, indexed_body

# An axis' sizes, outermost first. Each takes up its upper bound.
Digits: TypeAlias = tuple[Any, ...]
Axes: TypeAlias = tuple[
    Digits | None, ...
]  # None: the value is the same all along, and stored once


class Padded(NamedTuple):
    node: Node
    axes: Axes


class PaddedProgram(NamedTuple):
    program: Program
    sizes: list[Size | int]  # its last inputs
    inputs: Sequence[Sequence[Digits]]
    outputs: Sequence[Sequence[Digits]]


def padded(program: Program) -> PaddedProgram:
    padding = _Padding(program.input_count)
    values = padding.values(program)
    inputs, outputs = values[: program.input_count], [values[at] for at in program.outputs]
    layouts = ([[digits or () for digits in x.axes] for x in each] for each in (inputs, outputs))
    return PaddedProgram(padding.program(program, values), list(padding.sizes), *layouts)


def _digits(size: Any) -> Digits:
    """For an axis that nothing else has laid out. A product has a digit for each factor."""
    if not isinstance(size, Size) or len(size.terms) > 1:
        return _merged([size])
    ((atoms, coefficient),) = size.terms.items()
    factors = [*map(Size.of, atoms), coefficient]
    # Factors that are not independent, as in `n * (12 // n)`, would take far more than the bound.
    is_tight = all(map(is_surely, factors)) and _extent(tuple(factors)) == size.high
    return _merged(factors if is_tight else [size])


def _merged(digits: Iterable[Any]) -> Digits:
    runs = itertools.groupby(digits, lambda digit: isinstance(digit, Size))
    merged = (digit for varies, run in runs for digit in (run if varies else [math.prod(run)]))
    return tuple(digit for digit in merged if digit != 1)


def _extent(digits: Digits | None) -> int:
    return math.prod(map(most, digits or ()))


def _varies(digits: Digits | None) -> bool:
    return digits is None or any(isinstance(digit, Size) for digit in digits)


class _Padding:
    def __init__(self, input_count: int) -> None:
        self.sizes: dict[Size | int, Node] = {}
        self._bounds: dict[Node, int] = {}  # of those that masks read
        self._input_count = input_count

    def values(self, program: Program) -> list[Padded]:
        """Inputs and results have the layout that their shapes imply, as loops need."""
        nodes, values = program.nodes(), dict[Node, Padded]()
        for node in nodes:
            value = self._convert(node, [values[source] for source in node.inputs])
            for axis, size in enumerate(node.shape):  # A guard may equate it with one that varies.
                value = self.laid_out(value, axis, None if symbols_in(size) else _digits(size))
            values[node] = value
        found = [values[node] for node in nodes]
        for at in (*program.outputs, *(at for _, at in program.updates)):
            found[at] = self._standard(found[at], nodes[at])
            self._limits(found[at], range(len(found[at].axes)))
        return found

    def program(self, old: Program, values: Sequence[Padded]) -> Program:
        nodes = [value.node for value in values]
        inputs = [*nodes[: old.input_count], *self.sizes.values()]
        updates = {nodes[slot]: nodes[at] for slot, at in old.updates}
        invariant = [nodes[x] for x in old.invariant if not symbols_in(old.inputs[x].shape)]
        new = old.rebuilt(nodes, inputs, [nodes[at] for at in old.outputs], updates, invariant)
        live: dict[int, Limits] = {}
        ends = ([*x.outputs, *(at for _, at in x.updates)] for x in (old, new))
        for before, at in zip(*ends, strict=True):
            limits = self._limits(values[before], range(len(values[before].axes)))
            own = [limit._replace(size=limit.size.attr) for limit in limits]
            live[at] = tuple(limit for limit in live.get(at, own) if limit in own)
        sizes = tuple(sorted((size.attr, bound) for size, bound in self._bounds.items()))
        return replace(new, sizes=sizes, live=tuple(each for each in live.items() if each[1]))

    def scalar(self, size: Any) -> Node:
        if not isinstance(size, Size):
            return constant(size, (), DType.I32 if abs(size) < 2**31 else DType.I64)
        return self._input(size)

    def _input(self, size: Any) -> Node:
        if size not in self.sizes:
            dtype = DType.I32 if max(map(abs, bounds(size))) < 2**31 else DType.I64
            self.sizes[size] = build.placeholder(self._input_count + len(self.sizes), (), dtype)
        return self.sizes[size]

    def _like(self, size: Any, node: Node) -> Node:
        return build.expand(build.cast(self.scalar(size), node.dtype), node.shape)

    def _bounded(self, size: Any) -> Node:
        if (node := self._input(size)).dtype is DType.I32:
            self._bounds[node] = most(size)
        return node

    def _limits(self, value: Padded, axes: Iterable[int]) -> list[Limit]:
        return [
            Limit(axis, _extent(digits[at + 1 :]), digit.high, self._bounded(digit))
            for axis in axes
            for digits in [value.axes[axis] or ()]
            for at, digit in enumerate(digits)
            if isinstance(digit, Size)
        ]

    def mask(self, value: Padded, axes: Iterable[int], fill: Scalar | None = None) -> Padded:
        """With no `fill`, it only says that the rest is unused."""
        node = value.node
        for limit in self._limits(value, axes):
            node = masked(node, limit, self._bounded(UNUSED) if fill is None else fill)
        return value._replace(node=node)

    def laid_out(self, value: Padded, axis: int, digits: Digits | None) -> Padded:
        node, own = value.node, value.axes[axis]
        if digits is None or same(own, digits):
            return value
        if own is None:
            node = build.expand(node, build.resized(node.shape, axis, _extent(digits)))
        elif _is_dense(own) and _is_dense(digits):
            node = _resized(self.mask(value, [axis]).node, axis, _extent(digits), 0)
        else:
            return self._taken(value, axis, self._places(own, self._counted(digits)), digits)
        return _with_axis(node, value, axis, digits)

    def dense(self, value: Padded, axis: int, size: Any) -> Padded:
        """With no holes along `axis`, which has that size."""
        own = value.axes[axis]
        return value if own is not None and _is_dense(own) else self.laid_out(value, axis, (size,))

    def _standard(self, value: Padded, like: Node) -> Padded:
        for axis, size in enumerate(like.shape):
            value = self.laid_out(value, axis, _digits(size))
        return value

    def _iota(self, extent: int) -> Node:
        return build.iota((extent,), 0, DType.I32 if extent < 2**30 else DType.I64)

    def _counted(self, digits: Digits) -> Node:
        """At each place of such an axis, how many elements come before it."""
        places = self._iota(_extent(digits))
        if _is_dense(digits):
            return places
        total = places.like(0)
        for at, digit in enumerate(digits):
            own = (places / _extent(digits[at + 1 :])).apply(Op.REM, most(digit))
            total = total * self._like(digit, places) + own
        return total

    def _places(self, digits: Digits, counts: Node) -> Node:
        """The inverse of `_counted`."""
        if _is_dense(digits):
            return counts
        places = counts.like(0)
        for at in reversed(range(len(digits))):
            size = self._like(digits[at], counts)
            places += counts.apply(Op.REM, size) * _extent(digits[at + 1 :])
            counts /= size
        return places

    def _taken(self, value: Padded, axis: int, places: Node, digits: Digits) -> Padded:
        table = self.mask(value, [axis]).node
        shape = build.resized(table.shape, axis, places.size)
        node = build.gather(table, build.broadcast_along(places, [axis], shape), axis)
        return _with_axis(node, value, axis, digits)

    def _alike(self, values: Sequence[Padded], axes: Iterable[int]) -> list[Padded]:
        """Along each of `axes`, laid out as the one that would take most work to move."""
        for axis in axes:
            wanted = max((x.axes[axis] for x in values), key=lambda x: -1 if x is None else len(x))
            values = [self.laid_out(value, axis, wanted) for value in values]
        return list(values)

    def _convert(self, node: Node, operands: Sequence[Padded]) -> Padded:
        given = (
            [node.attr.length, *(x.symbols for x in node.attr.bodies)]
            if node.op is Op.CONTROL
            else node.attr
        )
        if node.op is Op.RESULT:
            return self._result_op(node, *operands)
        if not symbols_in([node.shape, given, *(source.shape for source in node.inputs)]):
            fixed = node.with_inputs(tuple(x.node for x in operands)) if operands else node
            return Padded(fixed, tuple(map(_digits, node.shape)))
        if node.op in ELEMENTWISE:
            first, *_ = operands = self._alike(operands, range(len(node.shape)))
            inputs = tuple(x.node for x in operands)
            return first._replace(node=Node(node.op, inputs, first.node.shape, node.dtype))
        rule: Callable[..., Padded] = getattr(self, f"_{node.op.name.lower()}_op")
        return rule(node, *operands)

    def _input_op(self, node: Node) -> Padded:
        axes = tuple(map(_digits, node.shape))
        return Padded(build.placeholder(node.attr, tuple(map(_extent, axes)), node.dtype), axes)

    def _control_op(self, node: Node, *operands: Padded) -> Padded:
        control = node.attr
        given = [self._standard(*each) for each in zip(operands, node.inputs, strict=True)]
        if isinstance(control.length, Size):  # It becomes a `while`, which writes into stacks.
            types = [*control.result_types[control.carry_count :], ((), COUNTER)]
            zeros = [constant(0, *each) for each in types]
            added = [self._standard(self._convert(each, []), each) for each in zeros]
            given[control.carry_count : control.carry_count] = added
            given.insert(0, Padded(self.scalar(control.length) > 0, ()))
            control = Control("while", (indexed_body(control, is_while=True),))
        inner = _Padding(len(given))
        values = [inner.values(body) for body in control.bodies]
        control = replace(control, bodies=tuple(map(inner.program, control.bodies, values)))
        inputs = [self.mask(each, range(len(each.axes))).node for each in given]
        inputs += map(self._input, inner.sizes)
        return Padded(Node(Op.CONTROL, tuple(inputs), (), node.dtype, control), ())

    def _result_op(self, node: Node, control: Padded) -> Padded:
        position = node.attr + isinstance(node.inputs[0].attr.length, Size)
        axes = tuple(map(_digits, node.shape))
        shape = tuple(map(_extent, axes))
        return Padded(Node(Op.RESULT, (control.node,), shape, node.dtype, position), axes)

    def _constant_op(self, node: Node) -> Padded:
        if isinstance(node.attr, Size):
            return Padded(build.cast(self.scalar(node.attr), node.dtype), ())
        axes = _broadcast(node)
        return Padded(Node(node.op, (), tuple(map(_extent, axes)), node.dtype, node.attr), axes)

    def _iota_op(self, node: Node) -> Padded:
        axes = _replaced(_broadcast(node), node.attr, _merged([node.shape[node.attr]]))
        return Padded(build.iota(tuple(map(_extent, axes)), node.attr, node.dtype), axes)

    def _expand_op(self, node: Node, x: Padded) -> Padded:
        sizes = zip(node.inputs[0].shape, x.axes, _broadcast(node), strict=True)
        axes = tuple(grown if size == 1 else own for size, own, grown in sizes)
        return Padded(build.expand(x.node, tuple(map(_extent, axes))), axes)

    def _permute_op(self, node: Node, x: Padded) -> Padded:
        return Padded(build.permute(x.node, node.attr), tuple(x.axes[axis] for axis in node.attr))

    def _reshape_op(self, node: Node, x: Padded) -> Padded:
        old, new = node.inputs[0].shape, node.shape
        axes: list[Digits | None] = [()] * len(new)
        grown: list[Digits | None] = list(axes)
        # From the last group, so that merging one leaves the numbers of the earlier axes alone.
        for sources, targets in reversed(list(_groups(old, new))):
            sizes = [new[axis] for axis in targets]
            if all(x.axes[axis] is None for axis in sources):
                for axis in targets:
                    axes[axis] = None if isinstance(new[axis], Size) else ()
                    grown[axis] = None if isinstance(new[axis], Size) else _digits(new[axis])
                continue
            for axis in (axis for axis in sources if x.axes[axis] is None):
                x = self.laid_out(x, axis, _digits(old[axis]))
            digits = _merged(digit for axis in sources for digit in x.axes[axis] or ())
            if (found := _split(digits, sizes)) is None:
                found, first, last = list(map(_digits, sizes)), sources[0], sources[-1] + 1
                shape = (*x.node.shape[:first], _extent(digits), *x.node.shape[last:])
                x = Padded(build.reshape(x.node, shape), (*x.axes[:first], digits, *x.axes[last:]))
                x = self.laid_out(x, first, _merged(itertools.chain(*found)))
            for axis, own in zip(targets, found, strict=True):
                axes[axis] = grown[axis] = own
        reshaped = build.reshape(x.node, tuple(map(_extent, axes)))
        return Padded(build.expand(reshaped, tuple(map(_extent, grown))), tuple(grown))

    def _slice_op(self, node: Node, x: Padded) -> Padded:
        axis, start, step = node.attr
        digits = _merged([node.shape[axis]])
        if x.axes[axis] is None:
            same = _with_axis(x.node, x, axis, None)
            return same if _varies(digits) else self.laid_out(same, axis, digits)
        count, own = _extent(digits), x.axes[axis] or ()
        ends = start, start + (count - 1) * step
        if (
            not symbols_in(node.attr)
            and all(0 <= at < _extent(own) for at in ends)
            and _is_dense(own)
        ):
            part = build.narrow(self.mask(x, [axis]).node, axis, start, count, step)
            return _with_axis(part, x, axis, digits)
        steps = self._iota(count)
        counts = steps * self._like(step, steps) + self._like(start, steps)
        return self._taken(x, axis, self._places(own, counts), digits)

    def _pad_op(self, node: Node, x: Padded) -> Padded:
        axis, before, step, bits = node.attr
        size, fill = node.inputs[0].shape[axis], from_bits(bits, node.dtype).item()
        x, digits = self.dense(x, axis, size), _merged([node.shape[axis]])
        if not symbols_in(node.attr):
            spread = build.pad(self.mask(x, [axis], fill).node, axis, before, 0, fill, step)
            return _with_axis(_resized(spread, axis, _extent(digits), fill), x, axis, digits)
        inner = (places := self._iota(_extent(digits))) - self._like(before, places)
        step = self._like(step, places)
        is_inside = (inner >= 0) & inner.apply(Op.REM, step).equals(0)
        is_inside &= inner / step < self._like(size, places)
        moved = self._taken(x, axis, inner / step, digits)
        holds = build.broadcast_along(is_inside, [axis], moved.node.shape)
        return moved._replace(node=build.where(holds, moved.node, fill))

    def _window_op(self, node: Node, x: Padded) -> Padded:
        axis, step, dilation = node.attr
        x, size = self.dense(x, axis, node.inputs[0].shape[axis]), node.shape[-1]
        digits = _merged([node.shape[axis]])
        span = (_extent(digits) - 1) * step + (size - 1) * dilation + 1
        source = self.mask(x, [axis]).node
        source = _resized(source, axis, span, 0) if _varies(digits) else source
        axes = (*_replaced(x.axes, axis, digits), _digits(size))
        return Padded(build.window(source, axis, size, step, dilation), axes)

    def _concat_op(self, node: Node, *parts: Padded) -> Padded:
        axis, sizes = node.attr, [source.shape[node.attr] for source in node.inputs]
        alike = self._alike(parts, (each for each in range(len(node.shape)) if each != axis))
        first, *_ = alike = [
            self.dense(x, axis, size) for x, size in zip(alike, sizes, strict=True)
        ]
        digits = _merged([node.shape[axis]])
        if not symbols_in(sizes[:-1]):
            joined = build.concat([self.mask(x, [axis]).node for x in alike], axis)
            return _with_axis(_resized(joined, axis, _extent(digits), 0), first, axis, digits)
        joined, places = self.laid_out(first, axis, digits).node, self._iota(_extent(digits))
        for x, start in zip(alike[1:], itertools.accumulate(sizes), strict=False):
            own = self._taken(x, axis, places - self._like(start, places), digits).node
            is_before = build.broadcast_along(places < self._like(start, places), [axis], own.shape)
            joined = build.where(is_before, joined, own)
        return _with_axis(joined, first, axis, digits)

    def _reduce_op(self, node: Node, x: Padded) -> Padded:
        combine, axes = node.attr
        for axis in (axis for axis in axes if x.axes[axis] is None):
            x = self.laid_out(x, axis, _digits(node.inputs[0].shape[axis]))
        terms = self.mask(x, axes, identity(combine, node.dtype)).node
        kept = tuple(digits for axis, digits in enumerate(x.axes) if axis not in axes)
        return Padded(build.reduce(terms, combine, axes), kept)

    def _scan_op(self, node: Node, x: Padded) -> Padded:
        x = self.dense(x, node.attr.axis, node.shape[node.attr.axis])
        return x._replace(node=build.scan(x.node, *node.attr))

    def _call_op(self, node: Node, *operands: Padded) -> Padded:
        if node.attr.routine == "argsort":  # It is stable, so the padding stays last.
            (axis,), dtype = node.attr.parameters, node.inputs[0].dtype
            x = self.dense(operands[0], axis, node.shape[axis])
            keys = self.mask(x, [axis], math.nan if dtype.is_float else dtype.bounds[1]).node
            return x._replace(node=Node(node.op, (keys,), keys.shape, node.dtype, node.attr))
        # Only batch axes vary. A routine is slow on what it rejects, so it gets the last one again.
        given, axes = list(operands), tuple(_merged([size]) for size in node.shape)
        for axis, size in enumerate(node.inputs[0].shape[:-2]):
            if isinstance(size, Size):
                counts = (places := self._iota(size.high)).apply(
                    Op.MIN, self._like(size - 1, places)
                )
                given = [
                    self._taken(self.dense(x, axis, size), axis, counts, (size,)) for x in given
                ]
        inputs, shape = tuple(x.node for x in given), tuple(map(_extent, axes))
        return Padded(Node(node.op, inputs, shape, node.dtype, node.attr), axes)

    def _contract_op(self, node: Node, *operands: Padded) -> Padded:
        options: dict[int, list[Digits]] = {}
        for x, source, labels in zip(operands, node.inputs, node.attr, strict=True):
            for label, own, size in zip(labels, x.axes, source.shape, strict=True):
                known = options.setdefault(label, [_digits(size)])
                known[1:] += [] if own is None else [own]
        layout = {label: max(x[1:] or x, key=len) for label, x in options.items()}
        factors = []
        for x, labels in zip(operands, node.attr, strict=True):
            for axis, label in enumerate(labels):
                x = self.laid_out(x, axis, layout[label])
            factors.append(self.mask(x, (a for a, label in enumerate(labels) if label < 0), 0).node)
        axes = tuple(layout[label] for label in range(len(node.shape)))
        shape = tuple(map(_extent, axes))
        return Padded(Node(node.op, tuple(factors), shape, node.dtype, node.attr), axes)

    def _indices(self, indices: Padded, table: Digits, size: Any) -> Node:
        """Clamped into the size, and then moved past any holes."""
        if not isinstance(size, Size):
            return indices.node
        at = indices.node
        if at.dtype is not DType.I32:
            at = build.cast(at.apply(Op.MIN, min(at.dtype.bounds[1], size.high)), DType.I64)
        return self._places(table, at.apply(Op.MIN, self._like(size - 1, at)).apply(Op.MAX, 0))

    def _gather_op(self, node: Node, table: Padded, indices: Padded) -> Padded:
        axis, size = node.attr, node.inputs[0].shape[node.attr]
        table, indices = self._alike([table, indices], set(range(len(node.shape))) - {axis})
        table = self.laid_out(table, axis, table.axes[axis] or _digits(size))
        places = self._indices(indices, table.axes[axis] or (), size)
        return indices._replace(node=build.gather(self.mask(table, [axis]).node, places, axis))

    def _scatter_op(self, node: Node, *operands: Padded) -> Padded:
        (combine, axis), size = node.attr, node.shape[node.attr.axis]
        base, *others = self._alike(operands, set(range(len(node.shape))) - {axis})
        base = self.laid_out(base, axis, base.axes[axis] or _digits(size))
        indices, updates = self._alike(others, [axis])
        count = updates.axes[axis] or _digits(node.inputs[1].shape[axis])
        indices, updates = (self.laid_out(x, axis, count) for x in (indices, updates))
        indices = indices._replace(node=self._indices(indices, base.axes[axis] or (), size))
        extent, target = base.node.shape[axis], base.node
        if combine:
            indices = self.mask(indices, [axis])
            updates = self.mask(updates, [axis], identity(combine, node.dtype))
        elif _varies(count):  # Updates beyond the size go to one more element.
            wide = build.cast(indices.node, DType.I64).apply(Op.MIN, extent - 1)
            indices = self.mask(indices._replace(node=wide), [axis], extent)
            target = build.pad(target, axis, 0, 1)
        result = build.scatter(target, indices.node, updates.node, axis, combine)
        return base._replace(node=build.narrow(result, axis, 0, extent))


def _is_dense(digits: Digits) -> bool:
    return not _varies(digits[1:])


def _broadcast(node: Node) -> Axes:
    return tuple(None if isinstance(size, Size) else _digits(size) for size in node.shape)


def _replaced(axes: Axes, axis: int, digits: Digits | None) -> Axes:
    return (*axes[:axis], digits, *axes[axis + 1 :])


def _with_axis(node: Node, like: Padded, axis: int, digits: Digits | None) -> Padded:
    return Padded(node, _replaced(like.axes, axis, digits))


def _resized(node: Node, axis: int, size: int, fill: Scalar) -> Node:
    missing = size - node.shape[axis]
    return (
        build.pad(node, axis, 0, missing, fill)
        if missing > 0
        else build.narrow(node, axis, 0, size)
    )


def _groups(old: Sequence[Any], new: Sequence[Any]) -> Iterator[tuple[list[int], list[int]]]:
    """The shortest runs of axes that always hold the same elements. The last has all the rest."""
    lefts, rights = ([axis for axis, size in enumerate(x) if size != 1] for x in (old, new))
    while lefts and rights:
        counts = sorted(
            itertools.product(*(range(1, len(x) + 1) for x in (lefts, rights))), key=sum
        )
        for i, j in counts:
            if same(
                *(math.prod(s[a] for a in x) for s, x in ((old, lefts[:i]), (new, rights[:j])))
            ):
                break
        if i == len(lefts) or j == len(rights):  # What is left is 1 only by a guard.
            i, j = len(lefts), len(rights)
        yield lefts[:i], rights[:j]
        lefts, rights = lefts[i:], rights[j:]


def _split(digits: Digits, sizes: Sequence[Any]) -> list[Digits] | None:
    """The digits of each of `sizes`, if they are the same digits in the same order."""
    left, found = list(digits), []
    for size in sizes:
        own = []
        while size != 1 and left:
            digit = left.pop(0)
            if type(digit) is int and exact_quotient(size, digit) is None:
                common = math.gcd(digit, *size.terms.values() if isinstance(size, Size) else [size])
                left[:0], digit = [digit // common], common
            if digit == 1 or (size := exact_quotient(size, digit)) is None:
                return None
            own.append(digit)
        found.append(_merged(own))
        if size != 1:
            return None
    return None if left else found
