"""A search's outcome as stable candidate ids, so that any process can restore the same plan."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterable, Sequence

from zyxc.autotune_db import Outcome
from zyxc.graph.node import Node, ancestors
from zyxc.graph.ops import Op
from zyxc.kernel.template import Schedule
from zyxc.plan.extract.costs import Costs
from zyxc.plan.extract.search_space import SearchSpace
from zyxc.plan.fusion.candidates import Candidate
from zyxc.tune.measure.timing import WINNING_RATIO
from zyxc.tune.tunable import Tunable

_ID_BYTES = 8


def outcome_of(
    chosen: Sequence[Candidate],
    space: SearchSpace,
    pattern_keys: Iterable[str],
    costs: Costs,
    seconds: float | None,
    greedy_seconds: float | None,
) -> Outcome:
    """`pattern_keys` has the key of every pattern kernel that matched, selected or not."""
    selected = {c.kernel.key for c in space.candidates if c.kernel and c.pattern}
    slower = [each.kernel for each in chosen if each.kernel and not costs.is_fastest(each.kernel)]
    return Outcome(
        tuple(_candidate_ids(chosen, space)),
        measured_times(chosen, costs),
        {key: key in selected for key in pattern_keys},
        seconds,
        greedy_seconds,
        {each.key: costs.of(each).schedule for each in slower},
        {each.key: fastest for each in slower if (fastest := costs.fastest_recorded(each))},
    )


def measured_times(chosen: Sequence[Candidate], costs: Costs) -> dict[str, float]:
    """Of the kernels whose schedules are on record."""
    kernels = (each.kernel for each in chosen if each.kernel)
    known = {each.key: costs.recorded(each, costs.of(each).schedule) for each in kernels}
    return {key: seconds for key, seconds in known.items() if seconds}


def restore_chosen(
    outcome: Outcome, space: SearchSpace, costs: Costs
) -> tuple[tuple[Candidate, ...], Costs] | None:
    """The outcome's candidates and schedules, if they compute the program as fast as recorded."""
    by_id = dict(zip(_candidate_ids(space.candidates, space), space.candidates, strict=True))
    if not by_id.keys() >= set(outcome.choices):
        return None
    chosen = tuple(by_id[name] for name in dict.fromkeys(outcome.choices))
    costs = costs.snapshot(_pinned(outcome, chosen, costs))
    if not (_is_complete(chosen, space.problem.values.results) and _may_run(chosen, costs)):
        return None
    times = measured_times(chosen, costs)
    is_as_fast = all(times.get(key, math.inf) <= was for key, was in outcome.times.items())
    return (chosen, costs) if is_as_fast else None


def _pinned(outcome: Outcome, chosen: Sequence[Candidate], costs: Costs) -> dict[Tunable, Schedule]:
    """A schedule yields to a record that is clearly faster than any that the search knew."""

    def holds(kernel: Tunable) -> bool:
        if (fastest := costs.fastest_recorded(kernel)) is None:
            return True
        known = outcome.overruled.get(kernel.key, 0.0)
        return kernel.key in outcome.times and fastest >= WINNING_RATIO * known

    return {
        kernel: schedule
        for kernel in (each.kernel for each in chosen)
        if kernel and kernel.key in outcome.schedules and holds(kernel)
        if (schedule := kernel.canonicalize(outcome.schedules[kernel.key])) is not None
    }


def _is_complete(chosen: Sequence[Candidate], results: Iterable[Node]) -> bool:
    stored: set[Node] = set()

    def has(values: Iterable[Node]) -> bool:
        return all(value in stored or value.op is Op.INPUT or not value.size for value in values)

    for candidate in chosen:
        if not has(candidate.inputs):
            return False
        stored.update(candidate.outputs)
    return has(results)


def _may_run(chosen: Sequence[Candidate], costs: Costs) -> bool:
    known = ((c.kernel, costs.of(c.kernel)) for c in chosen if c.kernel)
    return all(
        math.isfinite(cost.seconds) and (cost.measured or not kernel.is_strict)
        for kernel, cost in known
    )


def _candidate_ids(candidates: Sequence[Candidate], space: SearchSpace) -> list[str]:
    """A digest of each candidate's kernel and of the graph behind its inputs and outputs."""
    values: dict[Node, str] = {}
    for node in ancestors(value for c in candidates for value in (*c.inputs, *c.outputs)):
        sources = [values[source] for source in node.inputs]
        values[node] = _digest(node.op.name, node.shape, node.dtype.name, node.attr, sources)
    return [
        _digest(
            c.kernel and c.kernel.key,
            space.problem.saturated.part_number(c.position),
            tuple(c.offsets),
            [values[value] for value in c.inputs],
            [values[value] for value in c.outputs],
        )
        for c in candidates
    ]


def _digest(*parts: object) -> str:
    return hashlib.blake2b(repr(parts).encode(), digest_size=_ID_BYTES).hexdigest()
