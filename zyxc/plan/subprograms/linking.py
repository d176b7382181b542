"""Linking: from the kernels chosen for each part, to those of every copy in the whole program."""

from __future__ import annotations

import bisect
import dataclasses
import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from zyxc.egraph import Alternatives
from zyxc.graph import build
from zyxc.graph.node import Node
from zyxc.graph.ops import Op
from zyxc.graph.program import Program
from zyxc.plan.fusion.candidates import Candidate, KernelFactory
from zyxc.plan.fusion.output_views import Boundary
from zyxc.plan.subprograms.outlining import EXTERNAL, Part


@dataclass(eq=False)
class SaturatedPart:
    part: Part
    nodes: Sequence[Node]  # one for each of its instructions
    alternatives: Alternatives
    boundary: Boundary

    def value(self, at: int) -> Node | None:
        return self.boundary.value_at.get(at) or self.alternatives.canonical.get(self.nodes[at])

    @functools.cached_property
    def _traced(self) -> list[tuple[int, int]]:
        """Each value's serial, and the first instruction that it stands for."""
        values = reversed(list(enumerate(map(self.alternatives.canonical.get, self.nodes))))
        return sorted({value.serial: at for at, value in values if value}.items())

    def instruction_at(self, position: int) -> int:
        """For a value's position. One that a rule made counts as the next that was traced."""
        return self._traced[min(bisect.bisect(self._traced, (position,)), len(self._traced) - 1)][1]


@dataclass
class Linked:
    """A program's kernels. `value_at` has the value of each of its inputs and results."""

    program: Program
    value_at: Mapping[int, Node]
    candidates: Sequence[Candidate]
    bodies: Mapping[Program, Linked] = field(default_factory=dict)  # of its loops and branches


def link(
    program: Program, chosen: Mapping[SaturatedPart, Sequence[Candidate]], kernels: KernelFactory
) -> Linked:
    if len(chosen) == 1:
        ((part, candidates),) = chosen.items()
        located = [_located(each, part, 0) for each in candidates]
        return Linked(program, part.boundary.value_at, located)
    linker = _Linker(program, chosen)
    linked = [
        linker.copy_of(candidate, part, number)
        for part, candidates in chosen.items()
        for number in range(part.part.copy_count)
        for candidate in candidates
        if not _is_external(candidate.outputs[0])
    ]
    value_at = linker.value_at()
    # Only a kernel can take an argument at an offset.
    stored = [*value_at.values(), *(x for each in linked if not each.kernel for x in each.inputs)]
    for value in filter(linker.slices.__contains__, dict.fromkeys(stored)):
        linked.append(dataclasses.replace(kernels.copy(value), outputs=(value,)))
    for each in (each for each in linked if each.kernel):
        places = [linker.slices.get(value, (value, 0)) for value in each.inputs]
        own = itertools.chain(each.offsets, itertools.repeat(0))
        each.inputs, each.offsets = (
            tuple(x for x, _ in places),
            [at + next(own) for _, at in places],
        )
    return Linked(program, value_at, sorted(linked, key=lambda each: each.position))


def _located(candidate: Candidate, part: SaturatedPart, number: int) -> Candidate:
    positions = part.part.positions
    return dataclasses.replace(
        candidate,
        template=candidate,
        locate=lambda at: positions[at][number],
        site=positions[part.instruction_at(candidate.position)][number],
    )


def _is_external(value: Node) -> bool:
    return (value.inputs[0] if value.op is Op.RESULT else value).attr is EXTERNAL


class _Linker:
    def __init__(self, program: Program, parts: Iterable[SaturatedPart]) -> None:
        self._inputs = [build.placeholder(x.attr, x.shape, x.dtype) for x in program.inputs]
        self._values: dict[tuple[Node, int], Node] = {}  # for each value of a part, in each copy
        self._sources: dict[Node, Sequence[int]] = {}  # the parts' inputs and imports
        self._exports: dict[int, tuple[Node, int]] = {}
        self._results: dict[int, tuple[Node, int]] = {}
        self._sliced: dict[int, tuple[int, int]] = {}
        self.slices: dict[Node, tuple[Node, int]] = {}  # what each is part of, and at which byte
        for each in parts:
            _, positions, exports, results, slices = each.part
            self._sliced |= slices
            for at, node in enumerate(each.nodes):
                is_source = node.op is Op.INPUT or (node.op is Op.RESULT and _is_external(node))
                if is_source and (value := each.value(at)):
                    # A later instruction may be the same node, as an empty scatter is its base.
                    self._sources.setdefault(value, positions[at])
            for table, given in ((self._exports, exports), (self._results, results)):
                for at in given:
                    value = each.value(at)
                    assert value
                    table |= {whole: (value, n) for n, whole in enumerate(positions[at])}

    def value_at(self) -> dict[int, Node]:
        results = {at: self._value(*found) for at, found in self._results.items()}
        return dict(enumerate(self._inputs)) | results

    def _value(self, value: Node, number: int) -> Node:
        while value.op is Op.RESULT and value in self._sources:
            at = self._sources[value][number]
            if at in self._sliced:
                source, offset = self._sliced[at]
                whole, view = self._value(*self._exports[source]), build.alias(value)
                whole, before = self.slices.get(whole, (whole, 0))
                self.slices[view] = whole, before + offset
                return view
            value, number = self._exports[at]
        if value.op is Op.INPUT:
            return self._inputs[self._sources[value][number]]
        if (value, number) not in self._values:
            self._values[value, number] = build.alias(value)
        return self._values[value, number]

    def copy_of(self, candidate: Candidate, part: SaturatedPart, number: int) -> Candidate:
        copy = _located(candidate, part, number)
        copy.inputs = tuple(self._value(value, number) for value in candidate.inputs)
        copy.outputs = tuple(self._value(value, number) for value in candidate.outputs)
        copy.position = copy.site
        copy.priority = part.part.positions[part.instruction_at(candidate.priority)][number]
        return copy
