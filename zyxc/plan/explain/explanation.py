"""The explanation of a plan: each kernel's work, the candidates that lost, and the arena.

A plan carries it as JSON text, which costs almost nothing until it is read. It refers to the
program's instructions by position, so it is valid for the same program from any source file.
"""

from __future__ import annotations

from typing import NamedTuple

from zyxc.egraph import SaturationReport


class UnusedCandidate(NamedTuple):
    """A candidate for a kernel's result that was not chosen."""

    name: str
    seconds: float | None  # None if it has no schedule that may be used
    measured: bool
    extra_kernels: int  # kernels that the plan would need besides it
    extra_seconds: float
    absorbs: list[int]  # the plan's kernels whose work it would do itself


class KernelInfo(NamedTuple):
    """One kernel. Kernels are numbered from zero: those of a replay, then the prepacks."""

    key: str | None  # of its tuning records
    description: str  # of what it computes
    instructions: list[int]
    producers: list[int]
    flop: int
    nbytes: int  # a lower bound on its memory traffic
    unused: list[UnusedCandidate]


class ArenaBuffer(NamedTuple):
    """A buffer in the arena, and the first and last kernel during which it is live."""

    first: int
    last: int
    offset: int
    nbytes: int
    is_persistent: bool  # kept from one replay to the next


class Explanation(NamedTuple):
    saturation: SaturationReport
    kernels: list[KernelInfo]
    buffers: list[ArenaBuffer]
