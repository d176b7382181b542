"""Loading a graph into an engine, and applying rules until nothing changes or a limit is met."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from zyxc.egraph.classes import Classes
from zyxc.egraph.engine import Engine
from zyxc.egraph.terms import encode, list_text
from zyxc.graph import build
from zyxc.graph.node import Node, ancestors
from zyxc.graph.ops import Op
from zyxc.graph.program import Instruction

# Limits count work and never time, so that every run stops at the same place.
_ROWS_PER_NODE = 24
_SPARE_ROWS = 20_000
_FEWEST_ITERATIONS, _MOST_ITERATIONS = 40, 400
_NODE_ITERATIONS = 400_000


@dataclass
class Report:
    """How saturation went."""

    fired: dict[str, int]  # matches of each named rule that had any
    iterations: int
    classes: int
    size: int  # forms, over all classes
    stopped: str  # "saturated", "iteration limit" or "node limit"

    def __str__(self) -> str:
        fired = ", ".join(f"{name} ×{count}" for name, count in self.fired.items())
        return (
            f"{self.size} forms in {self.classes} classes after {self.iterations} iterations "
            f"({self.stopped}); rules fired: {fired or 'none'}"
        )


class Saturation:
    """One graph in an engine. Nodes go by number: their place among the instructions loaded."""

    def __init__(self, engine: Engine, nodes: Sequence[Node], steady: frozenset[Node]) -> None:
        self.engine = engine
        self.numbers: dict[Node, int] = {}
        self._loaded: dict[Instruction, int] = {}
        self._sent = 0
        self._iterations = 0
        self._stopped = "saturated"
        for node in nodes:
            self.numbers[node] = self._number(node)
        self._traced = len(self._loaded)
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
            if node not in self.numbers:
                self.numbers[node] = self._number(node)
        return [self.numbers[node] for node in roots]

    def _number(self, node: Node) -> int:
        if node.op is Op.CONCAT and len(node.inputs) > 2:
            middle = len(node.inputs) // 2
            sides = (node.inputs[:middle], node.inputs[middle:])
            halves = [build.concat(parts, node.attr) for parts in sides]
            operands = [self.numbers[x] if x in self.numbers else self._number(x) for x in halves]
        else:
            operands = [self.numbers[source] for source in node.inputs]
        form = Instruction(node.op, tuple(operands), node.shape, node.dtype, node.attr)
        return self._loaded.setdefault(form, len(self._loaded))

    def propose(self, name: str, pairs: Sequence[tuple[Node, Node]]) -> None:
        """Have the rule `name` make the two nodes of each pair equal."""
        numbers = self.add(node for pair in pairs for node in pair)
        rows = zip([name] * len(pairs), numbers[::2], numbers[1::2], strict=True)
        self.engine.insert("ProposedRow", rows)
        self.engine.fired[name] += len(pairs)

    def _send(self) -> None:
        rows = []
        for number, form in enumerate(list(self._loaded)[self._sent :], self._sent):
            constructor, fields = ("Opaque", (number,)) if form.op is Op.CALL else encode(form)
            operands = () if form.op is Op.CALL else form.operands
            kind = (list_text(form.shape), form.dtype.name)
            rows.append(self.engine.row(number, constructor, operands, fields, kind))
        self._sent = len(self._loaded)
        self.engine.insert("Row", rows)
        self.engine.run("load")

    def saturate(self, growing: Sequence[str] = ("grow",)) -> None:
        """Simplify as far as possible before each step of the rulesets that make the graph grow."""
        self._send()
        nodes = len(self._loaded)
        most_rows = _SPARE_ROWS + _ROWS_PER_NODE * nodes
        allowed = min(max(_NODE_ITERATIONS // (nodes + 1), _FEWEST_ITERATIONS), _MOST_ITERATIONS)
        for iteration in range(allowed):
            self._iterations += 1
            changed = self.engine.run("simplify")
            # One long chain of simplifications must not keep the other rules from running at all.
            if not changed or iteration % 8 == 7:
                for ruleset in growing:
                    changed |= self.engine.run(ruleset)
            if not changed:
                return
            if self.engine.size() > most_rows:
                self._stopped = "node limit"
                return
        self._stopped = "iteration limit"

    def classes(self) -> Classes:
        return Classes.read(self.engine.tables(), list(self._loaded), self._traced)

    def report(self, classes: Classes) -> Report:
        fired = {name: count for name, count in sorted(self.engine.fired.items()) if count}
        size = sum(map(len, classes.forms))
        return Report(fired, self._iterations, len(classes.forms), size, self._stopped)
