"""Tracing as much of a graph as can be done before a shape depends on data.

That is one part. The next starts from its results, of which some are then known on the host.
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from zyxc.graph.node import ancestors
from zyxc.graph.sizes.symbols import most, symbols_in
from zyxc.onnx.graph import Graph, Step, results_of
from zyxc.onnx.values import Known, NotKnown, as_output, checking_reads
from zyxc.tensor.tensor import Tensor
from zyxc.tensor.tracing.recording import thread

_LONGEST_SETTING = 16  # A shape or a list of axes is no longer, and data seldom is so short.


@dataclass
class Part:
    """What tracing has found out about the part that starts from some set of values."""

    settings: set[str] = field(default_factory=set)  # those of them that decide shapes
    unplanned: list[Step] = field(default_factory=list)  # if any, they are the whole part
    schedule: tuple[list[Step], set[str]] | None = None  # all steps for those, and what to hand on
    is_last: bool = True
    notes: dict[str, None] = field(default_factory=dict)


class Handover(NamedTuple):
    """What the rest of the graph needs."""

    computed: dict[str, Any]
    kept: tuple[str, ...]  # of the values that the part was given
    settings: tuple[str, ...]


class Restart(Exception):
    """The part has changed, and must be started again."""


def is_setting(value: Any) -> bool:
    is_array = isinstance(value, Tensor | Known)
    if not is_array or value.ndim > 1 or symbols_in(value.shape):
        return False
    return all(most(size) <= _LONGEST_SETTING for size in value.shape)


def tensors_of(values: list[Any]) -> list[Tensor]:
    flat = (x for value in values for x in (value if isinstance(value, list) else [value]))
    return [each for each in flat if isinstance(each, Tensor)]


def trace_part(
    graph: Graph, part: Part, weights: Mapping[str, Tensor], given: Mapping[str, Any]
) -> Handover:
    scope = {**graph.constants, **weights, **given}
    symbols = symbols_in([getattr(x, "entries", getattr(x, "shape", ())) for x in given.values()])
    # These follow from constants and shapes, so a later part can compute them again.
    settled = scope.keys() - {name for name in given if tensors_of([given[name]])}
    made, blocked, fixed = set[str](), list[tuple[Step, set[str]]](), set[Any]()
    outputs = {port.name for port in graph.outputs}
    for step in graph.steps_for(outputs, scope.keys()):
        if not (needs := step.needs) <= scope.keys():
            continue
        data = needs - settled
        try:
            with checking_reads(functools.partial(_require_known, data, scope)):
                results = dict(zip(step.outputs, results_of(step, scope), strict=False))
        except NotKnown as error:
            blocked.append((step, error.names))
            continue
        scope |= results
        if not data and step.operator and (step.operator.folds or step.op_type == "Constant"):
            settled |= results.keys()
        else:
            made |= results.keys()
            settled |= {n for n, x in results.items() if isinstance(x, Known) and is_setting(x)}
        for symbol in symbols.keys() - fixed:
            if any(guard.test == "fixed" for guard in symbol.guards):
                fixed.add(symbol)
                part.notes[f"{step} needs the value of a size, so each has its own plan."] = None

    settings = _settings(graph, part, blocked, scope, made, given)
    part.is_last = not blocked
    made |= outputs & scope.keys()
    needed = graph.sources_of(outputs, made | given.keys())
    settings |= {name for name in needed if isinstance(scope[name], Known)} - outputs
    ordered = [port.name for port in graph.outputs] + sorted(needed)  # as export needs them
    return Handover(
        {name: as_output(scope[name]) for name in ordered if name in needed and name in made},
        tuple(sorted(needed - made)),
        tuple(settings & needed),
    )


def _require_known(data: set[str], scope: Mapping[str, Any], tensor: Tensor) -> None:
    """Raise if `tensor` depends on the values `data`, or on a random draw."""
    nodes = {name: {each._node for each in tensors_of([scope[name]])} for name in data}
    sources = set(ancestors([tensor._node], set().union(*nodes.values()).__contains__))
    names = {name for name, own in nodes.items() if own & sources}
    if sources & thread.open[0].assigned().keys():
        raise NotKnown(set())
    if names:
        raise NotKnown(names)


def _settings(
    graph: Graph,
    part: Part,
    blocked: list[tuple[Step, set[str]]],
    scope: Mapping[str, Any],
    made: set[str],
    given: Mapping[str, Any],
) -> set[str]:
    """What the blocked steps must know. If this part is not needed for that, it starts again."""
    settings, unplanned = set[str](), []
    for step, names in blocked:
        selects = step.operator and step.operator.selects
        if names and not selects and all(is_setting(scope[name]) for name in names):
            settings |= names
        elif made.isdisjoint(graph.sources_of(step.needs, made | given.keys())):
            unplanned.append(step)
    if early := settings & given.keys():
        part.settings |= early
        raise Restart
    if unplanned:
        part.unplanned = unplanned
        raise Restart
    return settings
