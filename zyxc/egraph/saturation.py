"""Loading a graph into an engine, and applying rules until nothing changes or a limit is met."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from zyxc.egraph.classes import Classes
from zyxc.egraph.engine import Engine, Tables
from zyxc.egraph.terms import encode, list_text
from zyxc.errors import DTypeError, ShapeError
from zyxc.graph import build
from zyxc.graph.node import Node, ancestors
from zyxc.graph.ops import Op
from zyxc.graph.program import Instruction

# Limits count work and never time, so that every run stops at the same place.
_ROWS_PER_NODE = 20
_SPARE_ROWS = 20_000
_FEWEST_ITERATIONS, _MOST_ITERATIONS = 64, 400
_NODE_ITERATIONS = 400_000


@dataclass
class Report:
    """How saturation went."""

    fired: dict[str, int]  # matches of each named rule that had any
    iterations: int
    classes: int
    size: int  # forms, over all classes
    stopped: str  # "saturated", "iteration limit" or "node limit"
    matching_stopped: str | None = None  # likewise for patterns, or "candidate limit"

    def __str__(self) -> str:
        fired = ", ".join(f"{name} ×{count}" for name, count in self.fired.items())
        matching = f", matching: {self.matching_stopped}" if self.matching_stopped else ""
        return (
            f"{self.size} forms in {self.classes} classes after {self.iterations} iterations "
            f"({self.stopped}{matching}); rules fired: {fired or 'none'}"
        )


class Saturation:
    """One graph in an engine. Nodes go by number: their place among the instructions loaded."""

    def __init__(
        self, engine: Engine, nodes: Sequence[Node], steady: frozenset[Node] = frozenset()
    ) -> None:
        self.engine = engine
        self.numbers: dict[Node, int] = {}
        self.nodes: list[Node] = []  # the first to be given each number
        self.stopped = "saturated"
        self.matching_stopped: str | None = None
        self._loaded: dict[Instruction, int] = {}
        self._proposed: set[tuple[str, int, int]] = set()
        self._sent = 0
        self._iterations = 0
        for node in nodes:
            self._number(node)
        self._traced = len(self.nodes)
        self.steady = {self.numbers[node] for node in steady if node in self.numbers}
        if self.steady:
            for form, number in self._loaded.items():
                if form.op is not Op.INPUT and self.steady.issuperset(form.operands):
                    self.steady.add(number)
            engine.insert("SteadyRow", ([number] for number in sorted(self.steady)))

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
        form = Instruction(node.op, operands, node.shape, node.dtype, node.attr)
        number = self.numbers[node] = self._loaded.setdefault(form, len(self.nodes))
        if number == len(self.nodes):
            self.nodes.append(node)
        return number

    def propose(self, name: str, pairs: Sequence[tuple[Node, Node]]) -> bool:
        """Have the rule `name` make the two nodes of each pair equal. True if that is news."""
        numbers = self.add(node for pair in pairs for node in pair)
        rows = zip([name] * len(pairs), numbers[::2], numbers[1::2], strict=True)
        fresh = [row for row in rows if row not in self._proposed]
        self._proposed.update(fresh)
        self.engine.insert("ProposedRow", fresh)
        self.engine.fired[name] += len(fresh)
        return bool(fresh)

    def _send(self) -> None:
        rows = []
        for number, form in enumerate(list(self._loaded)[self._sent :], self._sent):
            constructor, fields = ("Opaque", (number,)) if form.op is Op.CALL else encode(form)
            operands = () if form.op is Op.CALL else form.operands
            kind = (list_text(form.shape), form.dtype.name)
            rows.append(self.engine.row(number, constructor, operands, fields, kind))
        self._sent = len(self.nodes)
        self.engine.insert("Row", rows)
        self.engine.run("load")

    def saturate(self, *, matching: bool = False) -> None:
        """Simplify as far as possible before each step of the rules that make the graph grow."""
        self._send()
        count = len(self.nodes)
        most_rows = _SPARE_ROWS + _ROWS_PER_NODE * count
        if matching:
            most_rows += self.engine.size()
        allowed = min(max(_NODE_ITERATIONS // (count + 1), _FEWEST_ITERATIONS), _MOST_ITERATIONS)
        for iteration in range(allowed):
            self._iterations += 1
            changed = self.engine.run("simplify")
            if matching:
                changed |= self.engine.run("match")
            # One long chain of simplifications must not keep the other rules from running at all.
            if not changed or iteration % 8 == 7:
                if self.engine.size() <= most_rows:
                    changed |= self.engine.run("grow") | self.engine.run("user")
                if not changed:
                    return
            if self.engine.size() > most_rows:
                self.stopped = "node limit"
                return
        self.stopped = "iteration limit"

    @contextmanager
    def scratch(self) -> Iterator[Saturation]:
        """A copy whose changes are forgotten afterwards."""
        self._send()
        other = copy.copy(self)
        other.numbers, other._loaded = dict(self.numbers), dict(self._loaded)
        other.nodes, other.stopped = list(self.nodes), "saturated"
        with self.engine.scope():
            yield other

    def classes(self) -> Classes:
        self._send()
        tables = self.engine.tables()
        self._check_proposals(tables)
        return Classes.read(tables, list(self._loaded), self._traced)

    def name_every_class(self, classes: Classes) -> None:
        """Give a node to each class that only rules have made so far."""
        nodes = {number: self.nodes[at] for at, number in enumerate(classes.of)}
        for number, (first, *_) in enumerate(classes.forms):
            if number not in nodes:
                op, operands, shape, dtype, attr = first
                nodes[number] = Node(op, tuple([nodes[at] for at in operands]), shape, dtype, attr)
                self._number(nodes[number])

    def _check_proposals(self, tables: Tables) -> None:
        refused = [row[:3] for row in tables.rows("Proposed") if row[1] != row[2]]
        if not refused:
            return
        shapes, dtypes = dict(tables.rows("shape")), dict(tables.rows("dtype"))
        for name, *sides in refused:
            remedy = f"correct or guard the rule, or pass disable=[{name!r}]"
            forms = [f"{dtypes[side]}{shapes[side]}" for side in sides if side in shapes]
            if len(forms) == 2 and forms[0] != forms[1]:
                error = ShapeError if shapes[sides[0]] != shapes[sides[1]] else DTypeError
                raise error(
                    f"rule {name!r} equates {forms[0]} with {forms[1]}, but equal values have one "
                    f"shape and one dtype; {remedy}"
                )
            if len(forms) == 1 and self.stopped == "saturated":
                raise ShapeError(
                    f"rule {name!r} equates {forms[0]} with a term that has no shape, since an op "
                    f"in it is unknown or does not fit its operands; {remedy}"
                )

    def report(self, classes: Classes) -> Report:
        fired = {name: count for name, count in sorted(self.engine.fired.items()) if count}
        size = sum(map(len, classes.forms))
        return Report(
            fired, self._iterations, len(classes.forms), size, self.stopped, self.matching_stopped
        )
