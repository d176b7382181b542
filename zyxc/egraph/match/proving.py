"""Proving a candidate: the reference, traced on its inputs, must have its outputs' normal forms."""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

from zyxc.egraph.match.algebra import Algebra
from zyxc.egraph.match.candidates import MOVING
from zyxc.egraph.match.normal_forms import NormalForms
from zyxc.egraph.match.patterns import Match, Operand, Pattern, instantiate, traced
from zyxc.egraph.match.scalars import Scalars
from zyxc.graph import build
from zyxc.graph.dtypes import DType
from zyxc.graph.editing import strip_views, with_views
from zyxc.graph.node import Node, Shape, ancestors
from zyxc.graph.ops import ELEMENTWISE, Op
from zyxc.graph.program import Program

_MAX_COMBINATIONS, _MAX_TRACED, _MAX_OUTPUT_CHOICES = 4096, 64, 8
# How far apart two coefficients may be: a few roundings.
_TOLERANCE, _F64_TOLERANCE = 5e-7, 1e-15

# Views that the graph lacks, scalars taken to be one, elements read, and unlikeness to the example.
Penalty: TypeAlias = tuple[int, ...]


class _Presentation(NamedTuple):
    """One way to hand a value to the reference: through `views`, and then reshaped."""

    views: tuple[Node, ...]
    shape: Shape
    penalty: Penalty


class _Proof(NamedTuple):
    inputs: tuple[_Presentation, ...]
    scalars: tuple[float, ...]
    outputs: list[list[int]]  # for each output, which of the nodes offered are equal to it


class Prover:
    """Proves the candidates of one pattern. Equal ones, as in repeated layers, share a proof."""

    def __init__(self, pattern: Pattern) -> None:
        self._pattern = pattern
        self._scalars = Scalars(pattern)
        self._programs: dict[object, Program | None] = {}
        self._proofs: dict[object, _Proof | None] = {}

    def matches(
        self, inputs: Sequence[Node], outputs: Sequence[Sequence[Node]], variable: set[Node]
    ) -> Iterator[tuple[Match, Penalty]]:
        """Inputs that are not `variable` stay in the proof as the constants that they are."""
        leaves = [node for node in dict.fromkeys(inputs) if node in variable]
        cone = Program.capture(leaves, [*inputs, *itertools.chain(*outputs)])
        counts = tuple(map(len, outputs))
        if (cone, counts) not in self._proofs:
            try:
                self._proofs[cone, counts] = self._prove(cone, counts)
            except (ArithmeticError, RecursionError):
                self._proofs[cone, counts] = None
        if not (proof := self._proofs[cone, counts]):
            return
        pairs = list(zip(inputs, proof.inputs, strict=True))
        given = tuple(with_views(node, each.views) for node, each in pairs)
        operands = tuple(Operand(each.shape, node.dtype) for node, each in pairs)
        lacking, *rest = _total(proof.inputs)
        for choice in itertools.islice(itertools.product(*proof.outputs), _MAX_OUTPUT_CHOICES):
            results = tuple(nodes[at] for nodes, at in zip(outputs, choice, strict=True))
            match = Match(self._pattern, given, proof.scalars, results, operands)
            yield match, (lacking, proof.scalars.count(1), *rest)

    def _prove(self, cone: Program, counts: Sequence[int]) -> _Proof | None:
        example = self._pattern.operands
        nodes = cone.nodes([build.placeholder(x.attr, x.shape, x.dtype) for x in cone.inputs])
        ports = (nodes[at] for at in cone.outputs)
        inputs, *outputs = (list(itertools.islice(ports, n)) for n in (len(example), *counts))
        views = _views_of(inputs, nodes)
        options = [
            _presentations(views[x], like, nodes) for x, like in zip(inputs, example, strict=True)
        ]
        combinations = itertools.islice(itertools.product(*options), _MAX_COMBINATIONS)
        comparison = _Comparison(self._pattern, nodes, outputs)
        for chosen in heapq.nsmallest(_MAX_TRACED, combinations, key=_total):
            given = [
                build.reshape(with_views(node, each.views), each.shape)
                for node, each in zip(inputs, chosen, strict=True)
            ]
            if found := self._solve(given, nodes, comparison):
                return _Proof(chosen, *found)
        return None

    def _solve(
        self, inputs: Sequence[Node], nodes: Sequence[Node], comparison: _Comparison
    ) -> tuple[tuple[float, ...], list[list[int]]] | None:
        """Find scalars that prove the match, by improving one at a time."""
        best, most = self._scalars.initial, -1
        results = self._results(inputs, best)
        if not results or not all(map(comparison.offered, itertools.count(), results)):
            return None
        if equal := comparison.equal(results):
            return best, equal
        if not comparison.reads_alike():  # No scalar can mend that.
            return None
        for at in [*range(len(best))] * min(2, len(best)):
            for guess in self._scalars.guesses(at, nodes):
                scalars = (*best[:at], guess, *best[at + 1 :])
                if results := self._results(inputs, scalars):
                    if equal := comparison.equal(results):
                        return scalars, equal
                    if (shared := comparison.shared(results)) > most:
                        best, most = scalars, shared
        return None

    def _results(self, inputs: Sequence[Node], scalars: Sequence[float]) -> list[Node] | None:
        operands = tuple(Operand(node.shape, node.dtype) for node in inputs)
        key = operands, repr(scalars)  # Unlike ==, repr tells 0.0 from -0.0.
        if key not in self._programs:
            self._programs[key] = traced(self._pattern, operands, scalars)
        program = self._programs[key]
        return instantiate(program, inputs) if program else None


class _Comparison:
    """Compares the reference's results with the nodes that a candidate offers for them."""

    def __init__(
        self, pattern: Pattern, nodes: Sequence[Node], outputs: Sequence[Sequence[Node]]
    ) -> None:
        self._nodes, self._outputs = nodes, outputs
        algebra = self._algebra = Algebra(
            _F64_TOLERANCE if any(x.dtype is DType.F64 for x in nodes) else _TOLERANCE
        )
        self._forms, self._reference = [NormalForms(algebra)], NormalForms(algebra)
        # A kernel from BF16 to BF16 may round less often than the program, but not more often.
        dtypes = {each.dtype for each in pattern.operands} | {each[0].dtype for each in outputs}
        match [each for each in dtypes if each.is_float]:
            case [dtype] if dtype.is_half:
                self._forms.append(NormalForms(algebra, dtype))

    def offered(self, position: int, result: Node) -> list[int]:
        nodes = enumerate(self._outputs[position])
        return [at for at, node in nodes if node.size == result.size and node.dtype is result.dtype]

    def equal(self, results: Sequence[Node]) -> list[list[int]] | None:
        """For each result, the nodes that are equal to it. None if one has none."""
        found: list[list[int]] = []
        self._reference = NormalForms(self._algebra)
        for position, (result, nodes) in enumerate(zip(results, self._outputs, strict=True)):
            form, offered = self._reference.of(result), self.offered(position, result)
            found.append(
                [at for at in offered if any(x.of(nodes[at]) == form for x in self._forms)]
            )
            if not found[-1]:
                return None
        return found

    def reads_alike(self) -> bool:
        """Whether the program reads its inputs wherever the results last compared did."""
        inputs = [node for node in self._nodes if node.op is Op.INPUT]
        return self._reference.parts(inputs) <= self._forms[0].parts(inputs)

    def shared(self, results: Sequence[Node]) -> int:
        """How many of the reference's values the program has, after `equal` has compared them."""
        own = self._reference.parts(ancestors(results))
        return max(len(own & each.parts(self._nodes)) for each in self._forms)


def _views_of(inputs: Sequence[Node], nodes: Sequence[Node]) -> dict[Node, list[list[Node]]]:
    """For each input, the chains of views that `nodes` apply to it or to elementwise work on it."""
    chains: dict[Node, list[list[Node]]] = {node: [[node]] for node in inputs}
    found = {node: [[node]] for node in inputs}
    for node in nodes:
        reaching = {id(x): x for source in node.inputs for x in chains.get(source, ())}.values()
        if node in found:
            continue
        if node.op in ELEMENTWISE:
            chains[node] = list(reaching)
        elif node.op in MOVING:
            chains[node] = [[*chain, node] for chain in reaching]
            for chain in chains[node]:
                found[chain[0]].append(chain)
        elif node.op is Op.CONTRACT and any(node.attr.free):
            for chain in reaching:
                if (rank := len(chain[-1].shape)) > 1 and chain[-1] in node.inputs:
                    order = *range(rank - 2), rank - 1, rank - 2
                    found[chain[0]].append([*chain, build.permute(chain[-1], order)])
    return found


def _presentations(
    chains: list[list[Node]], example: Operand, nodes: Sequence[Node]
) -> list[_Presentation]:
    rank, found = len(example.shape), []
    for source, *views in chains:
        shape = (views[-1] if views else source).shape
        extra = len(shape) - rank
        folded = (math.prod(shape[: extra + 1]), *shape[extra + 1 :]) if extra > 0 else shape
        folded = (*[1] * -extra, *folded) if rank else ()
        if math.prod(folded) != math.prod(shape):
            continue
        # Arguments are row-major, so a kernel reads a reshaped value where it is.
        while views and views[-1].op is Op.RESHAPE:
            views.pop()
        is_in_graph = not views or (
            views[-1] in nodes and strip_views(views[-1], MOVING)[0] is source
        )
        unlike = sum((a == 1) != (b == 1) for a, b in zip(folded, example.shape, strict=True))
        penalty = int(not is_in_graph), math.prod(shape), int(extra != 0), unlike
        found.append(_Presentation(tuple(views), folded, penalty))
    found.sort(key=lambda each: each.penalty)
    return list({(each.views, each.shape): each for each in reversed(found)}.values())[::-1]


def _total(chosen: Sequence[_Presentation]) -> Penalty:
    return tuple(map(sum, zip(*(each.penalty for each in chosen), strict=True)))
