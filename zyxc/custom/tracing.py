"""Turning a user's function of tensors into a pattern that can be traced at any sizes."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from zyxc.egraph import Argument, Operand, Pattern
from zyxc.errors import DTypeError
from zyxc.graph import build
from zyxc.graph.dtypes import as_dtype
from zyxc.graph.program import Program
from zyxc.graph.sizes.symbols import value_of
from zyxc.tensor.handle import Handle, view_of
from zyxc.tensor.tracing.recording import Recording, thread
from zyxc.tensor.tracing.trace import Trace, build_trace


def pattern_of(name: str, function: Callable[..., Any], example: Sequence[Any]) -> Pattern:
    if not isinstance(example, list | tuple):
        raise DTypeError(
            f"the example of {name!r} is a {type(example).__name__}; "
            "give a list with one tensor or float for each argument"
        )
    arguments = tuple(_argument(name, value) for value in example)
    try:
        return Pattern(name, arguments, functools.partial(trace, name, function))
    except Exception as error:
        error.add_note(f"zyxc was tracing {name!r} on its example.")
        raise


def _argument(name: str, value: Any) -> Argument:
    if isinstance(value, Handle | np.ndarray):
        return Operand(tuple(map(value_of, value.shape)), as_dtype(value.dtype))
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        return float(value)
    raise DTypeError(
        f"the example of {name!r} holds {value!r}, but only tensors and floats can be matched; "
        "fix any other argument inside the function"
    )


def trace(name: str, function: Callable[..., Any], arguments: Sequence[Argument]) -> Program:
    """What `function` computes. Tapes that are open in this thread see nothing of it."""
    return record(name, function, arguments)[1]


def outputs_of(result: Any) -> list[Any]:
    return list(result) if isinstance(result, list | tuple) else [result]


def record(
    name: str, function: Callable[..., Any], arguments: Sequence[Argument]
) -> tuple[Trace, Program, type | None]:
    """Its trace, its program, and whether it returns its outputs in a list or a tuple."""
    given = [
        view_of(build.placeholder(slot, *each)) if isinstance(each, Operand) else each
        for slot, each in enumerate(arguments)
    ]
    outer, thread.open = thread.open, []
    recording = Recording(needs_primitives=True)
    try:
        result = function(*given)
        outputs = outputs_of(result)
        if not all(isinstance(output, Handle) for output in outputs):
            kinds = ", ".join(type(output).__name__ for output in outputs)
            raise DTypeError(f"{name!r} must return a tensor or a tuple of tensors, got {kinds}")
        inputs = [each for each in given if isinstance(each, Handle)]
        traced = build_trace(recording, outputs, inputs, given=())
    except Exception:
        if not recording.reads:
            raise
        read = recording.reads[-1]
        raise ValueError(
            f"{name!r} reads a value at {read.file}:{read.line}, but it is traced on shapes "
            "alone; compute with tensors, and branch with Tensor.where"
        ) from None
    finally:
        recording.stop()
        recording.roll_back()
        thread.open = outer
    if traced.written:
        raise ValueError(f"{name!r} assigns a tensor, but it may only compute; return the value")
    container = next((kind for kind in (list, tuple) if isinstance(result, kind)), None)
    return traced, replace(traced.program(), call_sites=()), container
