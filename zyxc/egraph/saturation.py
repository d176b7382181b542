"""The saturation loop: load a graph, then apply rules until a fixed point or a limit."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from zyxc.egraph.eclasses import EClasses
from zyxc.egraph.egglog.engine import Engine
from zyxc.egraph.egglog.terms import encode, list_text
from zyxc.errors import DTypeError, ShapeError
from zyxc.graph import build
from zyxc.graph.editing import invariants
from zyxc.graph.node import Node, ancestors
from zyxc.graph.ops import OPAQUE, Op
from zyxc.graph.program import Instruction

# Limits count work and never time, so that every run stops at the same place.
_ROWS_PER_NODE = 20
_SPARE_ROWS = 20_000
_MIN_ITERATIONS, _MAX_ITERATIONS = 64, 400
_NODE_ITERATIONS = 400_000


@dataclass
class SaturationReport:
    """Statistics of one saturation, and why it stopped."""

    fired: dict[str, int]  # matches of each named rule that had any
    iterations: int
    classes: int
    size: int  # e-nodes, over all e-classes
    stopped: str  # "saturated", "iteration limit" or "node limit"
    matching_stopped: str | None = None  # "saturated" or "candidate limit", if any was sought

    def __add__(self, other: SaturationReport) -> SaturationReport:
        return SaturationReport(
            dict(sorted((Counter(self.fired) + Counter(other.fired)).items())),
            max(self.iterations, other.iterations),
            self.classes + other.classes,
            self.size + other.size,
            other.stopped if self.stopped == "saturated" else self.stopped,
            self.matching_stopped or other.matching_stopped,
        )

    def __str__(self) -> str:
        fired = ", ".join(f"{name} ×{count}" for name, count in self.fired.items())
        matching = f", matching: {self.matching_stopped}" if self.matching_stopped else ""
        return (
            f"{self.size} e-nodes in {self.classes} e-classes after {self.iterations} iterations "
            f"({self.stopped}{matching}); rules fired: {fired or 'none'}"
        )


class Saturation:
    """One graph in an engine. A node's number is its index among the loaded instructions."""

    def __init__(
        self, engine: Engine, nodes: Sequence[Node], invariant: frozenset[Node] = frozenset()
    ) -> None:
        self.engine = engine
        self.numbers: dict[Node, int] = {}
        self.nodes: list[Node] = []  # the first to be given each number
        self.stopped = "saturated"
        self.matching_stopped: str | None = None
        self._loaded: dict[Instruction, int] = {}
        self._proposed: set[tuple[str, int, int]] = set()
        self._flushed = 0
        self._iterations = 0
        for node in nodes:
            self._number(node)
        self._traced = len(self.nodes)
        self.invariant = {self.numbers[node] for node in invariant if node in self.numbers}
        if self.invariant:
            steps = ((number, x.op, x.operands) for x, number in self._loaded.items())
            self.invariant = invariants(self.invariant, steps)
            engine.insert("SteadyRow", ([number] for number in sorted(self.invariant)))

    def add(self, roots: Iterable[Node]) -> list[int]:
        """Add more nodes, built over those already here."""
        roots = list(roots)
        for node in ancestors(roots, self.numbers.__contains__):
            self._number(node)
        return [self.numbers[node] for node in roots]

    def _number(self, node: Node) -> int:
        if node in self.numbers:
            return self.numbers[node]
        sources: Sequence[Node] = node.inputs
        if node.op is Op.CONCAT and len(sources) > 2:
            middle = len(sources) // 2
            sources = [
                build.concat(half, node.attr) for half in (sources[:middle], sources[middle:])
            ]
        operands = tuple([self._number(source) for source in sources])
        enode = Instruction(node.op, operands, node.shape, node.dtype, node.attr)
        number = self.numbers[node] = self._loaded.setdefault(enode, len(self.nodes))
        if number == len(self.nodes):
            self.nodes.append(node)
        return number

    def propose(self, name: str, pairs: Sequence[tuple[Node, Node]]) -> bool:
        """Union the two nodes of each pair on behalf of the rule `name`. True if any is new."""
        numbers = self.add(node for pair in pairs for node in pair)
        rows = zip([name] * len(pairs), numbers[::2], numbers[1::2], strict=True)
        fresh = [row for row in rows if row not in self._proposed]
        self._proposed.update(fresh)
        self.engine.insert("ProposedRow", fresh)
        self.engine.fired[name] += len(fresh)
        return bool(fresh)

    def _flush(self) -> None:
        rows = []
        for number, enode in enumerate(list(self._loaded)[self._flushed :], self._flushed):
            constructor, fields = ("Opaque", (number,)) if enode.op in OPAQUE else encode(enode)
            operands = () if enode.op in OPAQUE else enode.operands
            kind = (list_text(enode.shape), enode.dtype.name)
            rows.append(self.engine.row(number, constructor, operands, fields, kind))
        self._flushed = len(self.nodes)
        self.engine.insert("Row", rows)
        self.engine.run("load")

    def saturate(self) -> None:
        """Simplify as far as possible before each step of the rules that make the graph grow."""
        self._flush()
        count = len(self.nodes)
        max_rows = _SPARE_ROWS + _ROWS_PER_NODE * count
        allowed = min(max(_NODE_ITERATIONS // (count + 1), _MIN_ITERATIONS), _MAX_ITERATIONS)
        for iteration in range(allowed):
            self._iterations += 1
            changed = self.engine.run("simplify")
            # One long chain of simplifications must not keep the other rules from running at all.
            if not changed or iteration % 8 == 7:
                if self.engine.graph.size() <= max_rows:
                    changed |= self.engine.run("grow") | self.engine.run("user")
                if not changed:
                    return
            if self.engine.graph.size() > max_rows:
                self.stopped = "node limit"
                return
        self.stopped = "iteration limit"

    def eclasses(self) -> EClasses:
        self._flush()
        self._check_proposals()
        return EClasses.read(self.engine.graph, list(self._loaded), self._traced)

    def _check_proposals(self) -> None:
        graph = self.engine.graph
        refused = [row[:3] for row in graph.rows("Proposed") if row[1] != row[2]]
        if not refused:
            return
        shapes, dtypes = dict(graph.rows("shape")), dict(graph.rows("dtype"))
        for name, *sides in refused:
            remedy = f"correct or guard the rule, or pass disable=[{name!r}]"
            types = [f"{dtypes[side]}{shapes[side]}" for side in sides if side in shapes]
            if len(types) == 2 and types[0] != types[1]:
                error = ShapeError if shapes[sides[0]] != shapes[sides[1]] else DTypeError
                raise error(
                    f"rule {name!r} equates {types[0]} with {types[1]}, but equal values have one "
                    f"shape and one dtype; {remedy}"
                )
            if len(types) == 1 and self.stopped == "saturated":
                raise ShapeError(
                    f"rule {name!r} equates {types[0]} with a term that has no shape, since an op "
                    f"in it is unknown or does not fit its operands; {remedy}"
                )

    def report(self, eclasses: EClasses) -> SaturationReport:
        fired = {name: count for name, count in sorted(self.engine.fired.items()) if count}
        size = sum(map(len, eclasses.enodes))
        return SaturationReport(
            fired, self._iterations, len(eclasses.enodes), size, self.stopped, self.matching_stopped
        )
