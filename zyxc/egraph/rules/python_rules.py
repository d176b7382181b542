"""Running the rules that are written in Python, in turn with those that egglog runs."""

from collections.abc import Collection, Iterable, Sequence

from zyxc.egraph.eclasses import EClasses
from zyxc.egraph.extract.provenance import witness
from zyxc.egraph.extract.selection import as_nodes, extract
from zyxc.egraph.saturation import Saturation
from zyxc.graph.editing import REARRANGING, descendants, strip_views
from zyxc.graph.node import Node, ancestors
from zyxc.graph.ops import Op
from zyxc.rewrites.rules.graph import Graph
from zyxc.rewrites.rules.python_rules import PYTHON_RULES

_MAX_ROUNDS = 8
_NODES_PER_TRACED_NODE, _SPARE_NODES = 20, 20_000

Witness = tuple[str, frozenset[int]]  # a fast rule, and e-classes; see `extract/provenance.py`


class PythonRules:
    """Each round shows the rules what extraction would give the planner, and saturates again.

    That graph has e-classes that any rule made, and its use counts tell whether a rewrite saves
    work, which a query cannot ask. A rule rewrites an e-class only once.
    """

    def __init__(
        self,
        saturation: Saturation,
        nodes: Sequence[Node],
        roots: Sequence[Node],
        disable: Collection[str],
    ) -> None:
        self._saturation, self._roots = saturation, roots
        self._rules = {name: rule for name, rule in PYTHON_RULES.items() if name not in disable}
        self._max_nodes = _SPARE_NODES + _NODES_PER_TRACED_NODE * len(nodes)
        # Terms go by their numbers in `saturation`, which outlast the numbers of e-classes.
        self._rewritten: set[tuple[str, int]] = set()
        self._fast: list[tuple[str, int, list[int], list[int]]] = []
        # Starting from the trace spares most graphs a second saturation.
        self._apply(Graph(nodes, set(roots)), {}, range(len(saturation.nodes)), ())

    def saturate(self) -> EClasses:
        saturation = self._saturation
        for rounds in range(1, _MAX_ROUNDS + 1):
            saturation.saturate()
            eclasses = saturation.eclasses()
            if saturation.stopped != "saturated" or not self._rules:
                break
            if len(saturation.nodes) > self._max_nodes:
                saturation.stopped = "node limit"
            elif rounds == _MAX_ROUNDS:
                saturation.stopped = "iteration limit"
            elif self._apply(*self._extracted(eclasses), eclasses.of, self.witnesses(eclasses)):
                continue
            break
        return eclasses

    def _extracted(self, eclasses: EClasses) -> tuple[Graph, dict[Node, int]]:
        """The graph, and the e-class of each of its nodes."""
        saturation = self._saturation
        roots = [eclasses.of[saturation.numbers[root]] for root in self._roots]
        invariant = {eclasses.of[number] for number in saturation.invariant}
        values, other_enodes = as_nodes(extract(eclasses, roots, invariant, ())[0])
        eclass_of = {
            x: at for at, value in values.items() for x in (value, *other_enodes.get(value, ()))
        }
        numbers = {eclass: number for number, eclass in reversed(list(enumerate(eclasses.of)))}
        saturation.numbers |= {x: numbers[at] for x, at in eclass_of.items() if at in numbers}
        needed = dict.fromkeys(ancestors(results := {values[root] for root in roots}))
        return Graph(list(needed), results, [x for x in eclass_of if x not in needed]), eclass_of

    def _apply(
        self,
        graph: Graph,
        eclass_of: dict[Node, int],
        of: Sequence[int],
        witnesses: Collection[Witness],
    ) -> bool:
        """Apply every rule once. `of` has the e-class of each number. True if anything is new."""
        saturation, grew = self._saturation, False
        known = {*graph.nodes, *graph.others}
        done: set[tuple[str, int | Node]] = {(name, of[at]) for name, at in self._rewritten}
        for name, rule in self._rules.items():
            pairs = []
            for node, equal in rule.pairs(graph):
                if (key := (name, eclass_of.get(node, node))) not in done:
                    done.add(key)
                    pairs.append((node, equal))
            grew |= saturation.propose(name, pairs)
            self._rewritten.update((name, saturation.numbers[node]) for node, _ in pairs)
            for node, equal in pairs if rule.is_fast or witnesses else ():
                old = {x for x in ancestors([equal], known.__contains__) if x in known}
                # What is built from the result of a fast rule relies on that rule too.
                read = set(map(eclass_of.get, ancestors([node], old.__contains__)))
                names = {fast for fast, members in witnesses if members <= read}
                self._record(names | {name} if rule.is_fast else names, node, equal, old)
        return grew

    def _record(self, names: Iterable[str], node: Node, equal: Node, old: set[Node]) -> None:
        numbers = self._saturation.numbers
        new = [x for x in ancestors([equal], old.__contains__) if x not in old]
        work = [x for x in new if x.op in (Op.CONTRACT, Op.REDUCE, Op.GATHER)]
        results = [numbers[x] for x in descendants(work, new)]
        top = strip_views(equal, REARRANGING, old)[0].inputs
        self._fast += [(name, numbers[node], [numbers[x] for x in top], results) for name in names]

    def witnesses(self, eclasses: EClasses) -> set[Witness]:
        """Those of all fast rules, whether written in Python or not."""
        found = {(name, witness(eclasses, at, sources)) for name, at, sources in eclasses.derived}
        of = eclasses.of
        for name, value, operands, results in self._fast:
            found.add((name, witness(eclasses, of[value], [of[at] for at in operands])))
            found |= {(name, frozenset([of[at]])) for at in results if of[at] >= eclasses.traced}
        return found
