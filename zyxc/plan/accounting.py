"""Drawing up the account of a plan that was just found."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Mapping, Sequence

from zyxc.backends.executable import WAIT, Executable
from zyxc.egraph import Alternatives
from zyxc.graph.node import Node
from zyxc.graph.ops import ELEMENTWISE, LEAVES, VIEWS, Failure, Op
from zyxc.kernel.target import traffic
from zyxc.plan.account import Account, Block, Rival, Work
from zyxc.plan.candidates import Candidate
from zyxc.plan.costs import Costs
from zyxc.tune.tunable import Generated

_RIVALS_KEPT = 6
_NO_WORK = LEAVES | VIEWS


def account_of(
    nodes: Sequence[Node],
    alternatives: Alternatives,
    candidates: Sequence[Candidate],
    chosen: Sequence[Candidate],
    costs: Costs,
    executable: Executable,
) -> Account:
    """`nodes` are the program's, and `chosen` are the executable's kernels as they run."""
    kernels = sorted(chosen, key=lambda kernel: kernel.is_steady)
    numbers = {kernel: number for number, kernel in enumerate(kernels)}
    producers = {value: numbers[kernel] for kernel in reversed(chosen) for value in kernel.outputs}
    instructions = _instructions(nodes, alternatives.canonical, kernels, producers)
    rivals = _Rivals(candidates, producers, costs)
    moved = functools.cache(lambda kernel: sum(map(traffic, kernel.generator.lowered.computations)))
    works = [
        Work(
            kernel.kernel.key if kernel.kernel else None,
            positions,
            sorted({producers[value] for value in kernel.inputs if value in producers}),
            sum(map(_flop, kernel.members)),
            moved(kernel.kernel)
            if isinstance(kernel.kernel, Generated)
            else sum(value.nbytes for value in (*kernel.inputs, *kernel.outputs)),
            rivals.of(kernel),
        )
        for kernel, positions in zip(kernels, instructions, strict=True)
    ]
    return Account(alternatives.report, works, _blocks(executable))


def _flop(node: Node) -> int:
    """A multiply-add counts as two, and any other operation on a float as one."""
    if not node.inputs or not node.inputs[-1].dtype.is_float:
        return 0
    if node.op is Op.CONTRACT:
        left = zip(node.attr.left, node.inputs[0].shape, strict=True)
        return 2 * node.size * math.prod(size for label, size in left if label < 0)
    if node.op in (Op.REDUCE, Op.SCAN, Op.SCATTER):
        return node.inputs[-1].size
    return node.size if node.op in ELEMENTWISE else 0


def _instructions(
    nodes: Sequence[Node],
    canonical: Mapping[Node, Node],
    kernels: Sequence[Candidate],
    producers: Mapping[Node, int],
) -> list[list[int]]:
    """For each kernel, the positions of the instructions that it stands for."""
    computing: dict[Node, set[int]] = {}
    for number, kernel in enumerate(kernels):
        for value in (*kernel.members, *kernel.outputs):
            computing.setdefault(value, set()).add(number)
    found: list[list[int]] = [[] for _ in kernels]
    # What the rules rewrote away is part of the kernels that compute its users.
    of_users: dict[Node, set[int]] = {}
    for at, node in reversed(list(enumerate(nodes))):
        value = canonical.get(node, node)
        owners = computing.get(value) or of_users.get(node, set())
        for source in node.inputs:
            of_users.setdefault(source, set()).update(owners)
        for number in owners:
            if node.op not in _NO_WORK or producers.get(value) == number:
                found[number].append(at)
    # What the rules brought in serves the kernels that read it, and a copy the one that it reads.
    for number, kernel in sorted(enumerate(kernels), key=lambda each: -each[1].position):
        for producer in (producers[value] for value in kernel.inputs if value in producers):
            found[producer] = found[producer] or found[number]
            found[number] = found[number] or found[producer]
    return [positions[::-1] for positions in found]


class _Rivals:
    def __init__(
        self, candidates: Sequence[Candidate], producers: Mapping[Node, int], costs: Costs
    ) -> None:
        self._producers = producers
        self._costs = costs
        self._for_value: dict[Node, list[Candidate]] = {}
        # The quickest way to add each value to the plan, counting shared work each time.
        self._quickest: dict[Node, tuple[float, Candidate]] = {}
        for candidate in candidates:
            root = candidate.outputs[0]
            self._for_value.setdefault(root, []).append(candidate)
            missing = (value for value in candidate.inputs if value not in producers)
            before = sum(self._quickest[value][0] for value in missing if value in self._quickest)
            seconds = before + self._seconds(candidate)
            if root not in self._quickest or seconds < self._quickest[root][0]:
                self._quickest[root] = seconds, candidate

    def _seconds(self, candidate: Candidate) -> float:
        return 0.0 if candidate.is_steady else self._costs.of_candidate(candidate).seconds

    def of(self, kernel: Candidate) -> list[Rival]:
        others = (each for each in self._for_value.get(kernel.outputs[0], ()) if each is not kernel)
        rivals = [self._rival(other, kernel) for other in others]
        rivals.sort(key=lambda rival: (rival.seconds or math.inf) + rival.further_seconds)
        return rivals[:_RIVALS_KEPT]

    def _rival(self, other: Candidate, kernel: Candidate) -> Rival:
        cost, further = self._costs.of_candidate(other), self._further(other, kernel)
        further_seconds = sum(map(self._seconds, further))
        is_usable = math.isfinite(cost.seconds + further_seconds)
        taken_in = set(other.covers).difference(kernel.covers, kernel.outputs)
        return Rival(
            other.name,
            cost.seconds if is_usable else None,
            cost.measured,
            len(further),
            further_seconds if is_usable else 0.0,
            sorted({self._producers[value] for value in taken_in if value in self._producers}),
        )

    def _further(self, other: Candidate, kernel: Candidate) -> list[Candidate]:
        """What the plan would lack with `other` in the place of `kernel`."""
        added, given = [], set(other.outputs)
        waiting = [*other.inputs, *kernel.outputs]
        for value in waiting:
            is_stored = value in given or (value in self._producers and value not in kernel.outputs)
            if not is_stored and value in self._quickest:
                _, provider = self._quickest[value]
                added.append(provider)
                given.update(provider.outputs)
                waiting += provider.inputs
        return added


def _blocks(executable: Executable) -> list[Block]:
    steps = (step for step in executable.steps if not isinstance(step.action, Failure))
    steps = (step for step in steps if step.action != WAIT)
    spans: dict[int, tuple[int, int]] = {}
    number = 0
    # The steps of one kernel are all given the same buffers.
    for number, (_, group) in enumerate(itertools.groupby(steps, lambda step: step.buffers)):
        for buffer in (buffer for step in group for buffer in step.touched):
            spans[buffer] = spans.get(buffer, (number,))[0], number
    kept = {at for setup in executable.setups for step in setup.steps for at in step.touched}
    return [
        Block(
            *((0, number) if buffer in kept else span), place.at, place.form.nbytes, buffer in kept
        )
        for buffer, span in spans.items()
        if (place := executable.places[buffer]).kind == "arena"
    ]
