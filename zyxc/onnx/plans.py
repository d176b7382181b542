"""Running a model part by part, each under `jit`. Most models have only one part."""

from __future__ import annotations

import functools
import math
import warnings
from collections import defaultdict
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
from cachetools import LRUCache

from zyxc import settings
from zyxc.errors import ZyxcError, ZyxcWarning
from zyxc.graph.dtypes import Array, as_dtype
from zyxc.locks import fork_safe_lock
from zyxc.onnx.graph import Graph, results_of
from zyxc.onnx.parts import Handover, Part, Restart, is_setting, tensors_of, trace_part
from zyxc.onnx.values import as_output, known
from zyxc.tensor import eager
from zyxc.tensor.jit.decorator import jit
from zyxc.tensor.tensor import Tensor

_PLANS_KEPT = 32
_LARGEST_SIZE = 1 << 22  # Exporters write larger numbers for "to the end".


class Plans:
    def __init__(self, graph: Graph, dynamic: bool, **options: Any) -> None:
        self._graph, self._dynamic, self._options = graph, dynamic, options
        self._compile = jit(dynamic=dynamic, **options)
        self._outputs = {port.name for port in graph.outputs}
        self._parts = defaultdict[frozenset[str], Part](Part)  # by the values that each starts from
        self._plans: LRUCache[Hashable, Any] = LRUCache(_PLANS_KEPT)
        self._last_call: list[tuple[Part, Any]] = []
        self._lock = fork_safe_lock()

    def __deepcopy__(self, memo: object) -> Plans:
        return Plans(self._graph, self._dynamic, **self._options)

    @property
    def is_whole(self) -> bool:
        """Whether no part has been found to need another."""
        return all(part.is_last and not part.unplanned for part in self._parts.values())

    def run(self, weights: Mapping[str, Tensor], feeds: Mapping[str, Any]) -> list[Any]:
        values, read = dict(feeds), set[str]()
        with self._lock:
            self._last_call = []
            while not (self._last_call and self._outputs <= values.keys()):
                part = self._parts[frozenset(values)]
                if part.unplanned:
                    values = self._unplanned(part, weights, values)
                    continue
                try:
                    handover = self._planned(part, weights, values, read | part.settings)
                except Restart:
                    _warn_if_slow(part)
                    continue
                values = {name: values[name] for name in handover.kept} | handover.computed
                read = set(handover.settings)
        return [as_output(values[port.name]) for port in self._graph.outputs]

    def _planned(
        self, part: Part, weights: Mapping[str, Tensor], values: dict[str, Any], read: set[str]
    ) -> Handover:
        arrays = {n: x.numpy() for n, x in values.items() if n in read and is_setting(x)}
        # The axes of an empty tensor carry numbers through jit, which lets those that vary do so.
        sizes = {
            name: Tensor(np.empty([*array.astype(int).flat, 0], bool))
            for name, array in arrays.items()
            if self._dynamic and _may_be_sizes(array)
        }
        tensors = {name: value for name, value in values.items() if name not in arrays}
        key = (
            tuple(tensors if self._dynamic else ((n, _type_of(x)) for n, x in tensors.items())),
            tuple((n, x.shape, x.dtype, n in sizes or x.tobytes()) for n, x in arrays.items()),
        )
        if (plan := self._plans.get(key)) is None:
            plan = self._compile(functools.partial(_traced, self._graph, part, weights, arrays))
        handover: Handover = plan(tensors, sizes)
        self._plans[key] = plan
        self._last_call.append((part, plan))
        return handover

    def _unplanned(
        self, part: Part, weights: Mapping[str, Tensor], values: dict[str, Any]
    ) -> dict[str, Any]:
        graph = self._graph
        scope, names = {**graph.constants, **weights, **values}, set(values)
        names.update(*(step.outputs for step in part.unplanned))
        if part.schedule is None:
            part.schedule = (
                graph.steps_for(names, scope.keys()),
                graph.sources_of(self._outputs, names),
            )
        steps, needed = part.schedule
        with settings.using_math(self._options["math"]):
            for step in steps:
                scope.update(zip(step.outputs, results_of(step, scope), strict=False))
            values = {name: _as_data(scope[name]) for name in sorted(needed)}
            eager.realize(tensors_of(list(values.values())))
        self._last_call.append((part, None))
        return values

    def explain(self) -> str:
        with self._lock:
            texts = [
                "\n".join([plan.explain(), *part.notes])
                if plan
                else f"Run without a plan: {', '.join(map(str, part.unplanned))}."
                for part, plan in self._last_call
            ]
        if not texts:
            raise ZyxcError("explain: the model has no plan yet; call it first, outside a tape")
        if len(texts) == 1:
            return texts[0]
        parts = (f"Part {at}\n{text}" for at, text in enumerate(texts, 1))
        return "\n\n".join(
            [f"Data decides shapes, so the model runs in {len(texts)} parts.", *parts]
        )


def _traced(
    graph: Graph,
    part: Part,
    weights: Mapping[str, Tensor],
    arrays: Mapping[str, Array],
    tensors: Mapping[str, Any],
    sizes: Mapping[str, Tensor],
) -> Handover:
    numbers = {
        name: known(carrier.shape[:-1], arrays[name].shape, as_dtype(arrays[name].dtype))
        for name, carrier in sizes.items()
    }
    return trace_part(graph, part, weights, {**tensors, **arrays, **numbers})


def _may_be_sizes(array: Array) -> bool:
    if array.dtype not in (np.int32, np.int64, np.float32) or np.signbit(array).any():
        return False
    numbers = array.reshape(-1).tolist()
    are_whole = all(n % 1 == 0 and n <= _LARGEST_SIZE for n in numbers)
    return are_whole and math.prod(filter(None, numbers)) <= _LARGEST_SIZE**2


def _as_data(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_as_data, value))
    return Tensor(value) if isinstance(value, np.ndarray) else value


def _warn_if_slow(part: Part) -> None:
    for step in part.unplanned:
        if not (step.operator and step.operator.selects):
            warnings.warn(
                f"a shape or a branch within {step} depends on data, so it has no plan. Each call "
                "traces that node anew, which is slower.",
                ZyxcWarning,
                stacklevel=5,
            )


def _type_of(value: Any) -> Hashable:
    if isinstance(value, list):
        return tuple(map(_type_of, value))
    return None if value is None else (value.shape, value.dtype)
