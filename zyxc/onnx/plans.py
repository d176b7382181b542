"""One plan for each shape of a model's inputs, and for each value of those that decide shapes."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeAlias

from zyxc.errors import TapeError, ZyxcWarning
from zyxc.graph.node import ancestors
from zyxc.locks import fork_safe_lock
from zyxc.tensor import eager
from zyxc.tensor.handle import node_of
from zyxc.tensor.jit import jit
from zyxc.tensor.recording import thread
from zyxc.tensor.tape import tensors_in
from zyxc.tensor.tensor import Tensor

_Function: TypeAlias = Callable[[Mapping[str, Any]], list[Any]]

_PLANS_KEPT = 32  # Each holds its own packed weights.
_LONGEST_SETTING = 16  # A shape or a list of axes is no longer, and data seldom is so short.


class _ValuesRead(Exception):
    """Tracing needed the values of the inputs `names`."""

    def __init__(self, names: set[str]) -> None:
        self.names = names


class Plans:
    def __init__(self, **options: Any) -> None:
        self._options = options
        self._compile = jit(**options)
        self._settings: set[str] = set()  # the inputs that are specialized by value
        self._plans: dict[Hashable, _Function] = {}  # the one used longest ago comes first
        self._lock = fork_safe_lock()

    def __deepcopy__(self, memo: object) -> Plans:
        return Plans(**self._options)

    def run(self, function: _Function, feeds: Mapping[str, Any]) -> list[Any]:
        """`function(feeds)`, by a plan that is frozen on first use."""
        with self._lock:
            known = {n: feeds[n].numpy() for n in self._settings if _is_setting(feeds.get(n))}
            values = tuple((name, array.tobytes()) for name, array in known.items())
            key = tuple((name, _form(value)) for name, value in feeds.items()), values
            tensors = {name: value for name, value in feeds.items() if name not in known}
            if (plan := self._plans.pop(key, None)) is None:
                plan = self._compile(functools.partial(_watched, function, known))
            self._keep(key, plan)
            try:
                return plan(tensors)
            except _ValuesRead as read:
                del self._plans[key]
                if all(_is_setting(feeds[name]) for name in read.names):
                    self._settings |= read.names
                    return self.run(function, feeds)
                cause = f"the values of {', '.join(sorted(read.names))}"
            except TapeError:
                cause = "random values"
            warnings.warn(
                f"a shape or a branch of this model depends on {cause}, so it cannot be frozen "
                "whole. Each call traces it anew and runs it in parts, which is slower.",
                ZyxcWarning,
                stacklevel=4,
            )
            self._keep(key, functools.partial(_in_parts, function, known))
            return self._plans[key](tensors)

    def _keep(self, key: Hashable, plan: _Function) -> None:
        self._plans[key] = plan
        if len(self._plans) > _PLANS_KEPT:
            del self._plans[next(iter(self._plans))]


def _watched(function: _Function, known: dict[str, Any], tensors: Mapping[str, Any]) -> list[Any]:
    """Trace `function`, and stop if that has read a value which depends on `tensors`."""
    outputs = function({**tensors, **known})
    sources = set(ancestors([read.node for read in thread.open[-1].reads]))
    names = {n for n, value in tensors.items() if sources & set(map(node_of, _tensors([value])))}
    if names:
        raise _ValuesRead(names)
    return outputs


def _in_parts(function: _Function, known: dict[str, Any], tensors: Mapping[str, Any]) -> list[Any]:
    outputs = function({**tensors, **known})
    eager.realize(_tensors(outputs))
    return outputs


def _tensors(values: list[Any]) -> list[Tensor]:
    return tensors_in([value for value in values if value is not None], "the model")


def _is_setting(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim <= 1 and value.numel() <= _LONGEST_SETTING


def _form(value: Any) -> Hashable:
    if isinstance(value, list):
        return tuple(map(_form, value))
    return None if value is None else (value.shape, value.dtype)
