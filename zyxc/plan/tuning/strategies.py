"""Strategies: the choices that span kernels, as a space for Optuna to search.

A strategy leans extraction towards or away from kinds of candidate, and gives one parameter the
same value in all of a plan's schedules. What it finds is measured, and then competes by its time.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from zyxc.graph.ops import LEAVES, VIEWS
from zyxc.kernel.template import Schedule
from zyxc.plan.fusion.candidates import Candidate
from zyxc.plan.fusion.regions import is_matmul
from zyxc.tune.search.study import Proposal
from zyxc.tune.tunable import Generated, Tunable

_LEANING = 1.35  # the factor on the cost of what is avoided
_OWN = -1  # in place of a common value: each kernel keeps its own


def _has_fused(candidate: Candidate, step: int) -> bool:
    """Whether it has a matmul with work after it (1), or before it (-1)."""
    work = [each for each in candidate.members if each.op not in LEAVES | VIEWS][::step]
    return not candidate.is_tiled and any(map(is_matmul, work[1:]))


_TRAITS: dict[str, Callable[[Candidate], bool]] = {
    "row blocks": lambda each: each.is_tiled,
    "patterns": lambda each: each.pattern is not None,
    "layouts": lambda each: each.has_other_layouts,
    "epilogues": lambda each: _has_fused(each, 1),
    "prologues": lambda each: _has_fused(each, -1),
    "stored values": lambda each: len(each.outputs) > 1 and not each.is_tiled,
}
# Parameters whose values matter to a kernel's neighbours, since they decide which core has what.
_COMMON = (("contraction", "divide"), ("contraction", "threads"), ("rows", "threads"))


class Strategies:
    def __init__(self, candidates: Sequence[Candidate], kernels: Iterable[Tunable]) -> None:
        """`kernels` are those of a plan that is extracted from `candidates`."""
        self._having = {name: set(filter(test, candidates)) for name, test in _TRAITS.items()}
        self.space: dict[str, tuple[int, ...]] = {
            name: (0, -1, 1) for name, having in self._having.items() if having
        }
        generated = [each for each in kernels if isinstance(each, Generated)]
        options = dict.fromkeys(
            (family, name, value)
            for family, name in _COMMON
            for kernel in generated
            if kernel.family == family and len(kernel.space.get(name, ())) > 1
            for value in kernel.space[name]
        )
        self._common = list(options)
        self.space |= {"common": (_OWN, *range(len(self._common)))} if self._common else {}
        if any(each.fused_op.is_tiled for each in generated):
            self.space["block size"] = (0, -2, 2)

    @property
    def neutral(self) -> Schedule:
        return {name: values[0] for name, values in self.space.items()}

    def factor(self, strategy: Schedule, candidate: Candidate) -> float:
        leanings = (strategy.get(name, 0) for name, own in self._having.items() if candidate in own)
        return math.pow(_LEANING, -sum(leanings))

    def proposals(
        self, strategy: Schedule, schedules: Mapping[Tunable, Schedule]
    ) -> Iterator[Proposal]:
        """Changes to a plan's `schedules`, which are to be tried together."""
        number, steps = strategy.get("common", _OWN), strategy.get("block size", 0)
        for kernel, schedule in schedules.items():
            changed = dict(schedule)
            if number != _OWN and kernel.family == self._common[number][0]:
                _, name, changed[name] = self._common[number]
            elif steps and isinstance(kernel, Generated) and kernel.fused_op.is_tiled:
                sizes = kernel.space["rows"]
                at = sizes.index(schedule["rows"]) + steps
                changed["rows"] = sizes[min(max(at, 0), len(sizes) - 1)]
            if changed != schedule and (legal := kernel.canonicalize(changed)):
                yield Proposal(kernel, legal, "strategy")
