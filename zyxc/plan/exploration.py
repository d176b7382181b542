"""From a program, through the e-graph, to the values that a plan may compute."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from zyxc.backends.protocol import Backend
from zyxc.egraph import Pattern, explore
from zyxc.graph.node import Node
from zyxc.graph.program import Program
from zyxc.plan.assembly import Problem
from zyxc.plan.candidates import Kernels
from zyxc.plan.outputs import ends_of
from zyxc.plan.values import Values


class Exploration:
    """A program after saturation. Nothing in it depends on the device."""

    def __init__(
        self, program: Program, disable: frozenset[str], patterns: Sequence[Pattern] = ()
    ) -> None:
        self._program = program
        self.nodes = nodes = program.nodes()
        self._steady = frozenset(nodes[slot] for slot in program.steady)
        roots = [nodes[at] for at in program.results]
        self.alternatives = explore(nodes, roots, disable, steady=self._steady, patterns=patterns)
        self._ends = ends_of(program, nodes, self.alternatives)

    def values(self, row_major: Iterable[Node] = ()) -> Values:
        """With their layouts chosen, but for those that must be `row_major`."""
        results = [self._ends.value_at[at] for at in self._program.results]
        steady = [self.alternatives.canonical[node] for node in self._steady]
        return Values(self.alternatives, results, steady, self._ends.layouts, row_major)

    def problem(self, values: Values, backend: Backend) -> Problem:
        return Problem(self._program, self._ends.value_at, values, Kernels(backend))
