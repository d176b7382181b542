"""Registering a kernel for whatever a reference function computes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from zyxc.backends.devices import HOST
from zyxc.backends.gpu.platforms import PLATFORMS
from zyxc.custom.implementation import Implementable, Match
from zyxc.custom.offer import Callbacks
from zyxc.custom.registration import Registration
from zyxc.custom.tracing import pattern_of
from zyxc.egraph.rulefiles import NAME
from zyxc.errors import BackendError
from zyxc.plan import registry

_BACKENDS = (HOST, *PLATFORMS)


def register_pattern(
    name: str,
    reference: Callable[..., Any],
    example: Sequence[Any],
    kernel: Callable[..., Implementable],
    backend: str | None = None,
    *,
    space: Mapping[str, Iterable[object]] | None = None,
    when: Callable[[Match], object] | None = None,
    force: bool = False,
    any_broadcast: bool = False,
    estimate: Callable[[Match], float] | None = None,
) -> Registration:
    """Offer a kernel wherever a graph computes `reference`. It is used if it is right and faster.

    `example` has a tensor or a float for each argument, and fixes ranks and dtypes but not sizes.
    `kernel(match, **point)` gives the code for a match that `when(match)` accepts, at each point of
    `space` that the tuner tries. `backend` keeps it from the others. With `force` it is used even
    where it is slower. `estimate(match)` gives seconds that stand in for a measurement.
    Inputs must broadcast as the example's do, unless `any_broadcast` says that the kernel copes.

    >>> import zyxc
    >>> text = '''void kernel(void **args, int thread, int threads) {
    ...     float *x = args[0], *y = args[1];
    ...     for (int i = thread; i < %d; i += threads) y[i] = -x[i];
    ... }'''
    >>> def negate(match):
    ...     return zyxc.Source(text % match.inputs[0].shape)
    >>> x = zyxc.Tensor([1.0, 2.0])
    >>> with zyxc.register_pattern("negate", lambda x: -x, [x], negate, "c", force=True):
    ...     with zyxc.Tape(x) as tape:
    ...         frozen = tape.freeze([-x], device="c", tune=0)
    >>> frozen.plan.kernels[0].pattern, frozen.replay([x])[0].tolist()
    ('negate', [-1.0, -2.0])
    """
    require_name(name)
    functions = {"reference": reference, "kernel": kernel, "when": when, "estimate": estimate}
    for role, function in functions.items():
        if not callable(function) and (function is not None or role in ("reference", "kernel")):
            raise TypeError(
                f"pattern {name!r} needs a function as `{role}`, got {type(function).__name__}"
            )
    callbacks = Callbacks(name, kernel, _checked_space(name, space), when, estimate)
    entry = registry.Registered(
        name,
        functools.partial(pattern_of, name, reference, example),
        _checked_backend(name, backend),
        bool(force),
        bool(any_broadcast),
        callbacks.offer,
    )
    registry.add(entry)
    return Registration([name], functools.partial(registry.remove, entry))


def require_name(name: str) -> None:
    if not (isinstance(name, str) and NAME.fullmatch(name)):
        raise ValueError(f"{name!r} cannot name a pattern or rule; use letters, digits and hyphens")


def _checked_backend(name: str, backend: str | None) -> str | None:
    if backend is None:
        return None
    spelled = str(backend).strip().lower()
    if spelled not in (*_BACKENDS, "cpu"):
        raise BackendError(
            f"pattern {name!r} names the backend {backend!r}; "
            f"use one of {', '.join(_BACKENDS)}, or None for all"
        )
    return "c" if spelled == "cpu" else spelled


def _checked_space(
    name: str, space: Mapping[str, Iterable[object]] | None
) -> dict[str, tuple[object, ...]]:
    if not isinstance(space, Mapping | None):
        raise TypeError(f"the space of pattern {name!r} is {space!r}; give a dict of lists")
    checked = {}
    for parameter, given in (space or {}).items():
        is_list = isinstance(given, Iterable) and not isinstance(given, str | Mapping)
        values = [v.item() if isinstance(v, np.generic) else v for v in given] if is_list else []
        if not (str(parameter).isidentifier() and values and all(map(_is_simple, values))):
            raise ValueError(
                f"the space of pattern {name!r} has {parameter!r}: {given!r}; give each keyword "
                "of the kernel a list of one or more numbers, strings, booleans or tuples of them"
            )
        # A set's order differs from one process to the next.
        ordered = sorted(values, key=repr) if isinstance(given, set | frozenset) else values
        checked[parameter] = tuple({repr(value): value for value in ordered}.values())
    return checked


def _is_simple(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_simple, value))
    return isinstance(value, int | float | str | None)
