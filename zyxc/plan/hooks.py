"""Hooks that intercept planning, for the commands that inspect a user's program."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeAlias

from zyxc.graph.program import Program
from zyxc.plan.options import Options
from zyxc.plan.plan import Plan

Planner: TypeAlias = Callable[[Program, Options], Plan]
Hook: TypeAlias = Callable[[Planner, Program, Options], Plan]

_hooks: list[Hook] = []


@contextmanager
def intercepting(hook: Hook) -> Iterator[None]:
    """Inside the block, any thread gets its plans from `hook(planner, program, options)`.

    That covers `freeze`, `jit`, `load` and `Tape.realize`, but not eager evaluation.
    """
    _hooks.append(hook)
    try:
        yield
    finally:
        _hooks.remove(hook)


def is_intercepted(options: Options) -> bool:
    return bool(_hooks) and not options.is_eager


def interceptable(planner: Planner) -> Planner:
    @functools.wraps(planner)
    def plan(program: Program, options: Options) -> Plan:
        if is_intercepted(options):
            return _hooks[-1](planner, program, options)
        return planner(program, options)

    return plan
