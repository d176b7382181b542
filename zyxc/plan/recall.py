"""Naming the candidates of a plan so that any process can pick the same ones again."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterable, Sequence

from zyxc.autotune_db import Outcome
from zyxc.graph.node import Node, ancestors
from zyxc.graph.ops import Op
from zyxc.plan.candidates import Candidate
from zyxc.plan.choices import Choices
from zyxc.plan.costs import Costs

_NAME_BYTES = 8


def outcome_of(
    chosen: Sequence[Candidate],
    choices: Choices,
    offers: Iterable[str],
    costs: Costs,
    seconds: float | None,
    greedy_seconds: float | None,
) -> Outcome:
    """`offers` are the keys of all the patterns' kernels that matched."""
    admitted = {c.kernel.key for c in choices.candidates if c.kernel and c.pattern}
    return Outcome(
        tuple(_names(chosen)),
        times_of(chosen, costs),
        {key: key in admitted for key in offers},
        *(s if s is not None and math.isfinite(s) else None for s in (seconds, greedy_seconds)),
    )


def times_of(chosen: Sequence[Candidate], costs: Costs) -> dict[str, float]:
    known = {c.kernel.key: costs.of(c.kernel) for c in chosen if c.kernel}
    return {key: cost.seconds for key, cost in known.items() if cost.measured}


def recalled(outcome: Outcome, choices: Choices, costs: Costs) -> tuple[Candidate, ...] | None:
    """The outcome's plan, if it computes the program and the records still bear it out."""
    named = dict(zip(_names(choices.candidates), choices.candidates, strict=True))
    if not named.keys() >= set(outcome.choices):
        return None
    chosen = tuple(named[name] for name in dict.fromkeys(outcome.choices))
    if not (_is_complete(chosen, choices.problem.values.results) and _may_run(chosen, costs)):
        return None
    times = times_of(chosen, costs)
    is_as_fast = all(times.get(key, math.inf) <= was for key, was in outcome.times.items())
    return chosen if is_as_fast else None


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
        cost.measured or (math.isfinite(cost.seconds) and not kernel.is_strict)
        for kernel, cost in known
    )


def _names(candidates: Sequence[Candidate]) -> list[str]:
    """By kernel, and by the whole history of each value that is read or written."""
    values: dict[Node, str] = {}
    for node in ancestors(value for c in candidates for value in (*c.inputs, *c.outputs)):
        sources = [values[source] for source in node.inputs]
        values[node] = _digest(node.op.name, node.shape, node.dtype.name, node.attr, sources)
    return [
        _digest(
            c.kernel and c.kernel.key,
            tuple(c.offsets),
            [values[value] for value in c.inputs],
            [values[value] for value in c.outputs],
        )
        for c in candidates
    ]


def _digest(*facts: object) -> str:
    return hashlib.blake2b(repr(facts).encode(), digest_size=_NAME_BYTES).hexdigest()
