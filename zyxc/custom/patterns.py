"""Registering a kernel for whatever a reference function computes."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np

from zyxc.backends.devices import HOST
from zyxc.backends.gpu.platforms import GPUS
from zyxc.custom.backward import backward_pattern, gradient_reference, single_gradients
from zyxc.custom.callback_kernel import Callbacks
from zyxc.custom.calls import PatternFunction, PatternHandle
from zyxc.custom.implementation import Implementable, Match
from zyxc.custom.tracing import pattern_of
from zyxc.egraph import Operand
from zyxc.egraph.match.patterns import traced
from zyxc.egraph.rules.files import NAME
from zyxc.errors import BackendError
from zyxc.graph.node import TensorType
from zyxc.kernel.lower.fused_op import Tolerance
from zyxc.plan.patterns import registry

_BACKENDS = (HOST, *GPUS)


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
    backward: Callable[..., Implementable] | None = None,
    tolerance: tuple[float, float] | None = None,
    live_sizes: bool = False,
) -> PatternHandle:
    """Register a kernel for subgraphs that compute `reference`. It is used if correct and faster.

    `example` has a tensor or a float for each argument, and fixes ranks and dtypes but not sizes.
    `kernel(match, **point)` gives the code for a match that `when(match)` accepts, at each point of
    `space` that the tuner tries. `backend` limits it to one backend. With `force` it is used even
    where it is slower. `estimate(match)` gives seconds to use in place of a measurement.
    Inputs must broadcast as the example's do, unless `any_broadcast` says that the kernel copes.
    `backward(match, **point)` gives a kernel from the inputs and the outputs' gradients to the
    float inputs' gradients. `tolerance=(rtol, atol)` admits kernels that approximate on purpose.
    With `live_sizes`, shapes that vary are given as their bounds, and `match.live` says which of
    the kernel's further inputs holds each real size.

    Calling the handle that it returns computes the reference, at a place that needs no match.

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
    for role, function in (*functions.items(), ("backward", backward)):
        if not callable(function) and (function is not None or role in ("reference", "kernel")):
            raise TypeError(
                f"pattern {name!r} needs a function as `{role}`, got {type(function).__name__}"
            )
    allowed = _checked_tolerance(name, tolerance)
    callbacks = Callbacks(name, kernel, _checked_space(name, space), when, estimate, allowed)
    entry = registry.RegisteredPattern(
        name,
        functools.partial(pattern_of, name, reference, example),
        _checked_backend(name, backend),
        bool(force),
        bool(any_broadcast),
        callbacks.kernel_for,
        tolerance=allowed,
        takes_live_sizes=bool(live_sizes),
    )
    registry.add(entry)
    try:
        gradient = _register_backward(entry, reference, callbacks, backward) if backward else None
    except BaseException:
        registry.remove(entry)
        raise
    return PatternHandle(PatternFunction(entry, reference, gradient))


def _register_backward(
    forward: registry.RegisteredPattern,
    reference: Callable[..., Any],
    callbacks: Callbacks,
    kernel: Callable[..., Implementable],
) -> PatternFunction:
    name, count = f"{forward.name}/backward", len(forward.pattern.example)

    def accepts(match: Match) -> object:
        """`when` was written for the forward match."""
        given = match.inputs[: len(forward.pattern.operands)]
        program = traced(forward.pattern, [Operand(*each) for each in given], match.scalars)
        assert program and callbacks.when
        results = (program.instructions[at] for at in program.outputs)
        outputs = tuple(TensorType(each.shape, each.dtype) for each in results)
        return callbacks.when(replace(match, inputs=given, outputs=outputs, live={}))

    when = accepts if callbacks.when else None
    own = replace(callbacks, name=name, kernel=kernel, when=when, estimate=None, role="backward")
    gradient = gradient_reference(reference, count)
    entry = replace(
        forward,
        name=name,
        trace=functools.partial(backward_pattern, name, gradient, forward.pattern),
        make_kernel=own.kernel_for,
        trace_parts=functools.partial(single_gradients, reference, count),
    )
    registry.add(entry)
    return PatternFunction(entry, gradient)


def require_name(name: str) -> None:
    if not (isinstance(name, str) and NAME.fullmatch(name)):
        raise ValueError(f"{name!r} cannot name a pattern or rule; use letters, digits and hyphens")


def _checked_backend(name: str, backend: str | None) -> str | None:
    if backend is None:
        return None
    normalized = str(backend).strip().lower()
    if normalized not in (*_BACKENDS, "cpu"):
        raise BackendError(
            f"pattern {name!r} names the backend {backend!r}; "
            f"use one of {', '.join(_BACKENDS)}, or None for all"
        )
    return "c" if normalized == "cpu" else normalized


def _checked_tolerance(name: str, tolerance: Any) -> Tolerance | None:
    if tolerance is None:
        return None
    is_pair = isinstance(tolerance, tuple | list) and len(tolerance) == 2
    if not (is_pair and all(isinstance(x, Real) and not isinstance(x, bool) for x in tolerance)):
        raise TypeError(
            f"the tolerance of pattern {name!r} is {tolerance!r}; give two numbers, (rtol, atol)"
        )
    rtol, atol = map(float, tolerance)
    if not (0 <= rtol < 1 and 0 <= atol < math.inf):
        raise ValueError(
            f"the tolerance of pattern {name!r} is {tolerance!r}; give an rtol from 0 to below 1, "
            "and an atol that is finite and not negative"
        )
    return Tolerance(rtol, atol) if rtol or atol else None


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
