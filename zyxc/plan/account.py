"""What a search learnt beyond the plan itself, for those who ask why the plan is what it is.

A plan carries its account as JSON text, which costs next to nothing until it is read. It refers to
the program's instructions by position, so it holds for the same program from any source file.
"""

from __future__ import annotations

import json
from dataclasses import asdict
from typing import NamedTuple

from zyxc.egraph import Report


class Rival(NamedTuple):
    """A candidate for a kernel's result that was not chosen."""

    name: str
    seconds: float | None  # None if it has no schedule that may be used
    measured: bool
    further: int  # kernels that the plan would need besides it
    further_seconds: float
    absorbs: list[int]  # the plan's kernels whose work it would do itself


class Work(NamedTuple):
    """One kernel. Kernels are numbered from zero: those of a replay, then those of the setup."""

    key: str | None  # of its tuning records
    instructions: list[int]
    producers: list[int]
    flop: int
    nbytes: int  # that it has to move at the least
    rivals: list[Rival]


class Block(NamedTuple):
    """A buffer in the arena, and the first and last kernel of a replay during which it is held."""

    first: int
    last: int
    offset: int
    nbytes: int
    is_kept: bool  # from one replay to the next


class Account(NamedTuple):
    saturation: Report
    works: list[Work]
    blocks: list[Block]

    def text(self) -> str:
        return json.dumps([asdict(self.saturation), self.works, self.blocks], separators=(",", ":"))

    @classmethod
    def parse(cls, text: str) -> Account:
        saturation, works, blocks = json.loads(text)
        return cls(
            Report(**saturation),
            [Work._make([*work, list(map(Rival._make, rivals))]) for *work, rivals in works],
            list(map(Block._make, blocks)),
        )
