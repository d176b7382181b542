"""A checked graph, and running it with tensor ops."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from zyxc.errors import FormatError, ShapeError, ZyxcError
from zyxc.onnx.folding import folded
from zyxc.onnx.ports import Port
from zyxc.onnx.table import Operator
from zyxc.onnx.values import LARGEST_KNOWN, Value
from zyxc.tensor.handle import value_of
from zyxc.tensor.tensor import Tensor


@dataclass
class Step:
    """A node. An empty name stands for an input or an output that is left out."""

    op_type: str
    name: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any] = field(default_factory=dict)
    operator: Operator | None = None
    # The graph that computes it for given inputs, if the op is a function.
    definition: Callable[[Sequence[Any]], Graph] | None = None

    def __str__(self) -> str:
        return f"{self.op_type} node {self.name or ', '.join(self.outputs)!r}"

    @property
    def subgraphs(self) -> dict[str, Graph]:
        return {name: value for name, value in self.attributes.items() if isinstance(value, Graph)}

    @property
    def needs(self) -> set[str]:
        return set(filter(None, self.inputs)).union(*(g.captured for g in self.subgraphs.values()))


class Graph:
    def __init__(
        self,
        inputs: list[Port],
        outputs: list[Port],
        constants: dict[str, Value],
        steps: list[Step],
    ) -> None:
        self.inputs, self.outputs, self.constants = inputs, outputs, constants
        made = {name for step in steps for name in step.outputs}
        kept = {port.name for port in outputs}
        needed = kept.union(*(step.needs for step in steps))
        # The values that it takes from enclosing graphs.
        self.captured = needed - made - {port.name for port in inputs} - constants.keys()
        self.steps = _in_order(steps, made)
        # A lazy tensor that is still held would be stored, not fused.
        last_uses: dict[str, int] = {}
        for at, step in enumerate(self.steps):
            last_uses |= dict.fromkeys([*step.needs, *step.outputs], at)
        self._releases: list[list[str]] = [[] for _ in steps]
        for name in made - kept:
            self._releases[last_uses[name]].append(name)

    def __deepcopy__(self, memo: object) -> Graph:
        return self  # Once loaded it never changes, and onnx's schemas cannot be copied.

    def all_steps(self) -> Iterator[Step]:
        for step in self.steps:
            yield step
            for graph in step.subgraphs.values():
                yield from graph.all_steps()

    def steps_for(self, names: Iterable[str], given: Collection[str]) -> list[Step]:
        """The steps that compute the values `names` from those `given`, in order."""
        wanted, steps = {name for name in names if name and name not in given}, []
        for step in reversed(self.steps):
            if not wanted.isdisjoint(step.outputs):
                steps.append(step)
                wanted.update(name for name in step.needs if name not in given)
        return steps[::-1]

    def sources_of(self, names: set[str], given: set[str]) -> set[str]:
        """Those of the values `given` that are needed for `names`."""
        return given & names.union(*(step.needs for step in self.steps_for(names, given)))

    def run(self, given: Mapping[str, Any], outer: Mapping[str, Any]) -> list[Any]:
        own = {**self.constants, **given}
        scope = ChainMap[str, Any](own, {name: outer[name] for name in self.captured})
        for step, releases in zip(self.steps, self._releases, strict=True):
            own.update(zip(step.outputs, results_of(step, scope), strict=False))
            for name in releases:
                del own[name]
        return [scope[port.name] for port in self.outputs]


class Body(NamedTuple):
    """A graph as a function of its inputs, within the scope of the node that holds it."""

    graph: Graph
    scope: Mapping[str, Any]

    def __call__(self, *inputs: Any) -> list[Any]:
        given = {port.name: value for port, value in zip(self.graph.inputs, inputs, strict=True)}
        return self.graph.run(given, self.scope)


def _in_order(steps: list[Step], made: set[str]) -> list[Step]:
    """The file's order, but for nodes that it lists before their inputs."""
    ordered, pending = [], set(made)
    while steps:
        waiting = []
        for step in steps:
            if pending.isdisjoint(step.needs):
                ordered.append(step)
                pending.difference_update(step.outputs)
            else:
                waiting.append(step)
        if len(waiting) == len(steps):
            raise FormatError(f"{waiting[0]} waits for a cycle of nodes")
        steps = waiting
    return ordered


def results_of(step: Step, scope: Mapping[str, Any]) -> Sequence[Any]:
    try:
        return _results(step, scope)
    except (ZyxcError, IndexError, ZeroDivisionError) as error:
        raise type(error)(f"{step}: {error}") from None
    except ValueError as error:  # NumPy's, or a list of sizes of the wrong length
        raise ShapeError(f"{step} does not fit its inputs: {error}") from error


def _results(step: Step, scope: Mapping[str, Any]) -> Sequence[Any]:
    inputs = [scope[name] if name else None for name in step.inputs]
    results = _applied(step, step.operator, inputs, scope) if step.operator else None
    if results is None:
        assert step.definition
        graph = step.definition(inputs)
        results = Body(graph, scope)(*inputs, *[None] * (len(graph.inputs) - len(inputs)))
    if len(results) < len(step.outputs):
        raise FormatError(f"it names {len(step.outputs)} outputs, but has {len(results)}")
    return results


def _applied(
    step: Step, operator: Operator, inputs: list[Any], scope: Mapping[str, Any]
) -> Sequence[Any] | None:
    if sizes := folded(step.op_type, operator, inputs, step.attributes):
        return sizes
    bodies = {name: Body(graph, scope) for name, graph in step.subgraphs.items()}
    result = operator.apply(inputs, step.attributes | bodies)
    if result is NotImplemented:
        return None
    results = result if isinstance(result, tuple) else (result,)
    if operator.folds and all(each is None or isinstance(each, np.ndarray) for each in inputs):
        return list(map(_folded, results))
    return results


def _folded(value: Any) -> Any:
    is_small = isinstance(value, Tensor) and value.numel() <= LARGEST_KNOWN
    return value_of(value) if is_small else value
