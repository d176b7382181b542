"""Running equality saturation on a program, to get the values that a plan may compute."""

from __future__ import annotations

import bisect
import collections
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass

from zyxc.backends.protocol import Backend
from zyxc.egraph import Alternatives, Match, Operand, Pattern, explore
from zyxc.egraph.match.patterns import traced
from zyxc.egraph.partial import PartialPattern, match_of
from zyxc.graph.node import Node, next_serial
from zyxc.graph.ops import Op
from zyxc.graph.program import Program
from zyxc.kernel.lower.indexing import Layout
from zyxc.kernel.lower.liveness import results_of
from zyxc.plan.fusion.candidates import Candidate, KernelFactory
from zyxc.plan.fusion.output_views import boundary_of
from zyxc.plan.fusion.values import Values
from zyxc.plan.fusion.weights import Prepacking
from zyxc.plan.options import Options
from zyxc.plan.subprograms.linking import Linked, SaturatedPart, link
from zyxc.plan.subprograms.loops import bodies_of
from zyxc.plan.subprograms.outlining import Part, outline


@dataclass
class Problem:
    """A saturated program on one device, under one choice of layouts."""

    saturated: SaturatedProgram
    values: Values
    kernels: KernelFactory

    @property
    def program(self) -> Program:
        return self.saturated.program

    @property
    def value_at(self) -> dict[int, Node]:
        """The value of each input and result, for a program that is planned as one part."""
        return self.saturated.parts[0].boundary.value_at


class SaturatedProgram:
    """Each distinct body and repeated block is a part, with an e-graph of its own.

    The values of all parts form one graph, so that one search chooses the kernels of all.
    """

    def __init__(
        self,
        program: Program,
        options: Options,
        patterns: Sequence[Pattern] = (),
        *,
        outlines: bool = False,
        has_views: bool = True,
        untrusted: Container[str] = (),
        prepacking: Prepacking | None = None,
    ) -> None:
        """Where there is padding, the `untrusted` patterns are used only at their call sites."""
        self._untrusted = untrusted
        self.prepacking = prepacking or Prepacking.options(program, options.memory)[0]
        self.program, self._options, self._patterns = program, options, patterns
        self._outlines, self._has_views = outlines, has_views
        self.parts: list[SaturatedPart] = []
        self._starts: list[int] = []  # a serial before the values of each part
        self._parts_of: dict[Program, list[SaturatedPart]] = {}
        self._runs: collections.Counter[SaturatedPart] = collections.Counter()
        self._add(program, 1)
        self.alternatives = Alternatives.joined([part.alternatives for part in self.parts])

    def _add(self, program: Program, runs: int) -> None:
        if program not in self._parts_of:
            parts = outline(program, self._has_views) if self._outlines else [Part.whole(program)]
            self._parts_of[program] = list(map(self._saturate, parts))
        for part in self._parts_of[program]:
            self._runs[part] += runs * part.part.copy_count
        for value in self._parts_of[program][0].alternatives.values:
            for body in bodies_of(value.attr, self._has_views) if value.op is Op.CONTROL else ():
                self._add(body, runs * value.attr.length)

    def _saturate(self, part: Part) -> SaturatedPart:
        self._starts.append(next_serial())
        program, options, nodes = part.program, self._options, part.program.nodes()
        alternatives = explore(
            nodes,
            [nodes[at] for at in program.results],
            # Its transforms would mix the padding, which may be NaN, into the rest.
            options.disable | {"winograd"} if program.sizes else options.disable,
            invariant=frozenset(nodes[slot] for slot in program.invariant),
            patterns=[
                x for x in self._patterns if not (program.sizes and x.name in self._untrusted)
            ],
            calls=list(_calls(program, nodes, self._patterns)),
            math=options.math,
        )
        boundary = boundary_of(program, nodes, alternatives)
        self.parts.append(SaturatedPart(part, nodes, alternatives, boundary))
        return self.parts[-1]

    def part_number(self, position: int) -> int:
        return bisect.bisect(self._starts, position) - 1

    def runs(self, position: int) -> int:
        """How often a replay computes the value at `position`. A `while` counts as one turn."""
        return self._runs[self.parts[self.part_number(position)]]

    def values(self, row_major: Iterable[Node] = ()) -> Values:
        """The values with their layouts chosen. Those in `row_major` are forced to be row-major."""
        results, invariant, layouts = [], [], dict[Node, Layout]()
        sizes, live = dict[Node, int](), []
        for each in self.parts:
            results += [each.boundary.value_at[at] for at in each.part.program.results]
            invariant += [each.boundary.value_at[at] for at in each.part.program.invariant]
            layouts |= each.boundary.layouts
            program, canonical = each.part.program, each.alternatives.canonical
            sizes |= {each.boundary.value_at[slot]: bound for slot, bound in program.sizes}
            for node, limits in results_of(program, each.nodes):
                own = tuple(limit._replace(size=canonical[limit.size]) for limit in limits)
                live.append((canonical[node], own))
            calls = (x for x in each.alternatives.matches if x.pattern.name in self._untrusted)
            live += [(x, ()) for call in calls for x in call.inputs]  # They read all of these.
        disable = self._options.disable
        return Values(
            self.alternatives,
            results,
            invariant,
            layouts,
            row_major,
            disable,
            sizes,
            live,
            self.prepacking,
        )

    def problem(self, values: Values, backend: Backend) -> Problem:
        return Problem(self, values, KernelFactory(backend, self._options.allowed))

    def linked(self, chosen: Iterable[Candidate], kernels: KernelFactory) -> Linked:
        own: dict[SaturatedPart, list[Candidate]] = {part: [] for part in self.parts}
        for candidate in chosen:
            own[self.parts[self.part_number(candidate.position)]].append(candidate)
        programs = {
            program: link(program, {part: own[part] for part in parts}, kernels)
            for program, parts in self._parts_of.items()
        }
        for each in programs.values():
            each.bodies = programs
        return programs[self.program]

    def note(self) -> list[str]:
        """The line of `explain()` on repeated blocks, if there are any."""
        blocks = [each.part for each in self.parts if each.part.copy_count > 1]
        sizes = ", ".join(f"{x.copy_count} × {len(x.program.instructions)} ops" for x in blocks)
        return [f"Repeated blocks, each planned once: {sizes}."] if blocks else []


def _calls(program: Program, nodes: Sequence[Node], patterns: Iterable[Pattern]) -> Iterator[Match]:
    """A match for each call site whose pattern is among `patterns`, with the same reference."""
    named = {each.name: each for each in patterns if not isinstance(each, PartialPattern)}
    digests: dict[object, str | None] = {}
    for callee, given, position, value in program.call_sites:
        if pattern := named.get(callee.pattern):
            inputs = [nodes[at] for at in given]
            types = tuple(Operand(x.shape, x.dtype) for x in inputs)
            if (callee, types) not in digests:
                reference = traced(pattern, types, callee.scalars)
                digests[callee, types] = reference.digest if reference else None
            if digests[callee, types] == callee.digest:
                yield match_of(pattern, inputs, callee.scalars, {position: nodes[value]}, types)
