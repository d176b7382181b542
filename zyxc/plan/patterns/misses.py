"""Telling the user where a pattern nearly matched, and that a forced one never did.

A program may freeze many graphs, of which few have any use for a pattern. So a forced pattern warns
at once only where it nearly matches, and otherwise when it is removed or the process exits.
"""

from __future__ import annotations

import atexit
import warnings
from collections.abc import Collection, Iterable

from zyxc.egraph.match.nearest import Nearest, nearest
from zyxc.errors import ZyxcWarning
from zyxc.graph.program import Program
from zyxc.plan.patterns.registry import RegisteredPattern

# For each pattern that was looked for: whether it has matched or warned.
_is_settled: dict[str, bool] = {}


def where_nearest(reference: Program, program: Program, must_be_close: bool = False) -> str | None:
    """Such as "nearest at model.py:31, where the program has `sum` and the reference has ..."."""
    found = nearest(reference, program)
    if not found or (must_be_close and not found.is_close):
        return None
    return f"nearest at {_place(found, program)}, where {found.difference}"


def _place(found: Nearest, program: Program) -> str:
    origins = dict(program.origins)
    places = (origins[at].place for at in found.positions if at in origins)
    return next(places, f"instruction %{found.positions[0]}")


def note_matches(
    entries: Iterable[RegisteredPattern], matched: Collection[str], program: Program
) -> list[str]:
    """Note which of the patterns that were looked for in `program` matched. Returns warnings."""
    # A variant, such as "rms/backward", need not match as long as one of its family does.
    _is_settled.update((_family(name), True) for name in matched)
    messages = []
    for entry in entries:
        if not entry.is_forced or _is_settled.setdefault(_family(entry.name), False):
            continue
        if where := where_nearest(entry.pattern.program, program, must_be_close=True):
            _is_settled[_family(entry.name)] = True
            messages.append(f"pattern {entry.name!r} is forced but has not matched: {where}")
    return messages


def _family(name: str) -> str:
    return name.partition("/")[0]


def warn_if_unmatched(names: Iterable[str]) -> None:
    for name in names:
        if not _is_settled.pop(_family(name), True):
            warnings.warn(
                f"pattern {name!r} was forced but never matched, so its kernel did not run; "
                "explain() names the nearest place in each plan",
                ZyxcWarning,
                stacklevel=3,
            )


atexit.register(lambda: warn_if_unmatched(list(_is_settled)))
