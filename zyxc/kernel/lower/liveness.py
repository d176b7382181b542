"""Liveness of elements: which part of each value in a padded program is ever used."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence

from zyxc.graph.dtypes import Scalar, from_bits
from zyxc.graph.editing import REARRANGING, strip_views
from zyxc.graph.node import Node
from zyxc.graph.ops import ELEMENTWISE, OPAQUE, VIEWS, Op
from zyxc.graph.program import Program
from zyxc.graph.sizes.masks import UNUSED, Limit, Limits
from zyxc.kernel.ir.computation import Apply, IndexValue
from zyxc.kernel.ir.index import Parameter, Quotient, Variable
from zyxc.kernel.lower.digits import Digit, Straddles, mixed_axes, operand_labels, reshaped
from zyxc.kernel.lower.fused_op import expressions

_FORMULA_OPS = ELEMENTWISE | VIEWS | {Op.CONSTANT, Op.IOTA}


class Masks:
    """The masks among `nodes`, which are in order. `sizes` has each size input's upper bound."""

    def __init__(self, nodes: Iterable[Node], sizes: Mapping[Node, int]) -> None:
        self.sizes = sizes
        self.limit: dict[Node, Limit] = {}
        self.unused: set[Node] = set()  # those whose fill nothing depends on
        self.varying = set(sizes)  # formulas of the index and of a size
        self._parameters = {Parameter("size", bound + 2): size for size, bound in sizes.items()}
        formulas, limit_of = set(sizes), functools.cache(self._limit_of)
        for node in nodes if sizes else ():
            if node.op in _FORMULA_OPS and formulas.issuperset(node.inputs):
                formulas.add(node)
                self.varying.update([] if self.varying.isdisjoint(node.inputs) else [node])
            is_masked = node.op is Op.WHERE and node.inputs[0] in self.varying
            if is_masked and (limit := limit_of(node.inputs[0])):
                self.limit[node] = limit
                if sizes.get(strip_views(node.inputs[2], REARRANGING | {Op.CAST})[0]) == UNUSED:
                    self.unused.add(node)

    @classmethod
    def of(cls, program: Program, nodes: Sequence[Node]) -> Masks:
        return cls(nodes, {nodes[slot]: bound for slot, bound in program.sizes})

    def _limit_of(self, condition: Node) -> Limit | None:
        """By its index expression, since rules rearrange the views that it is made of."""
        axes = [Variable("i", size) for size in condition.shape]
        values = {x: IndexValue(x.dtype, each.index) for each, x in self._parameters.items()}
        sources = {x: lambda _, value=value: value for x, value in values.items()}
        match expressions(condition, sources)(tuple(axis.index for axis in axes)):
            case Apply(op=Op.LT, operands=(IndexValue(index=digit), bound)):
                size = next((x for x, value in values.items() if value is bound), None)
                atoms = (atom for index in digit.nested() for atom in index.terms)
                stride = next((atom.divisor for atom in atoms if isinstance(atom, Quotient)), 1)
                extent = digit.high + 1
                for at, axis in enumerate(axes if size else ()):
                    is_digit = digit == axis.index // stride % extent
                    if is_digit and axis.extent % (stride * extent) == 0:
                        return Limit(at, stride, extent, size)
        return None

    def filled(self, node: Node, fill: Scalar) -> Iterator[Limit]:
        """The limits beyond which the masks that make up `node` give it the value `fill`."""
        while node in self.limit and (own := strip_views(node.inputs[2], REARRANGING)[0]):
            if own.op is not Op.CONSTANT or from_bits(own.attr, own.dtype).item() != fill:
                return
            yield self.limit[node]
            node = node.inputs[1]

    def live(
        self,
        nodes: Sequence[Node],
        results: Iterable[tuple[Node, Limits]],
        other_enodes: Mapping[Node, Sequence[Node]] = {},
        whole: Container[Node] = (),
    ) -> dict[Node, Limits]:
        """For each node that has any, the limits beyond which no user reads it."""
        found: dict[Node, Limits] = {}

        def use(node: Node, limits: Limits) -> None:
            found[node] = tuple(each for each in found.get(node, limits) if each in limits)

        for node, limits in results if self.sizes else ():
            use(node, limits)
        for node in filter(found.__contains__, reversed(nodes if found else ())):
            own = found[node] = () if node in whole else found[node]
            for enode in (node, *other_enodes.get(node, ())):
                is_external = enode.op is Op.CONTROL and enode.attr.kind == "external"
                for at, operand in enumerate(() if is_external else enode.inputs):
                    mask = [self.limit[enode]] if at == 1 and enode in self.limit else []
                    use(operand, tuple(dict.fromkeys([*_read(enode, at, own), *mask])))
        return {node: limits for node, limits in found.items() if limits}


def results_of(program: Program, nodes: Sequence[Node]) -> Iterator[tuple[Node, Limits]]:
    """The values that leave the program, and the limits on their use outside it."""
    results: dict[int, Limits] = dict.fromkeys(program.results if program.sizes else (), ())
    for at, limits in (results | dict(program.live)).items():
        yield nodes[at], tuple(each._replace(size=nodes[each.size]) for each in limits)


def _read(node: Node, at: int, limits: Limits) -> Iterator[Limit]:
    """The limits on an operand that follow from those on `node`."""
    for axis, stride, extent, size in limits if node.op not in OPAQUE else ():
        if node.op is Op.RESHAPE:
            with contextlib.suppress(Straddles):
                if digit := reshaped(Digit(axis, stride), extent, node.shape, node.inputs[0].shape):
                    yield Limit(*digit, extent, size)
            continue
        is_prefix = node.op is Op.SCAN and stride * extent == node.shape[axis]
        is_aligned = (node.op, at) in ((Op.GATHER, 1), (Op.SCATTER, 0))
        labels = operand_labels(node, at)
        if axis in labels and (is_prefix or is_aligned or axis not in mixed_axes(node)):
            yield Limit(labels.index(axis), stride, extent, size)
