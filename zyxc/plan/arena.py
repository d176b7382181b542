"""Placing buffers in one block of memory, where those whose lives do not overlap share space."""

import bisect
from collections.abc import Sequence
from typing import NamedTuple

from zyxc.backends.executable import aligned


class Life(NamedTuple):
    first: int  # steps
    last: int
    nbytes: int


def place(lives: Sequence[Life]) -> tuple[list[int], int]:
    """An offset for each life, the lowest that is free when it begins, and the bytes in all."""
    offsets, total = [0] * len(lives), 0
    live: list[tuple[int, int, int]] = []  # start, end and last step, by start
    for number in sorted(range(len(lives)), key=lambda at: (lives[at].first, -lives[at].last)):
        first, last, nbytes = lives[number]
        live = [block for block in live if block[2] >= first]
        size, offset = aligned(nbytes), 0
        for start, end, _ in live:
            if start - offset >= size:
                break
            offset = end
        bisect.insort(live, (offset, offset + size, last))
        offsets[number], total = offset, max(total, offset + size)
    return offsets, total


def place_apart(lives: Sequence[Life]) -> tuple[list[int], int]:
    """Like `place`, but two buffers either start at one offset or never overlap.

    Each offset can then be an allocation of its own, which is what GPUs bind best.
    """
    offsets, total = [0] * len(lives), 0
    blocks: list[tuple[int, list[tuple[int, int]]]] = []  # each offset, and its lives in order
    for number in sorted(range(len(lives)), key=lambda at: -lives[at].nbytes):
        first, last, nbytes = lives[number]
        block = next((each for each in reversed(blocks) if _is_free(each[1], first, last)), None)
        if block is None:
            blocks.append(block := (total, []))
            total += aligned(max(1, nbytes))
        offsets[number] = block[0]
        bisect.insort(block[1], (first, last))
    return offsets, total


def _is_free(spans: list[tuple[int, int]], first: int, last: int) -> bool:
    later = bisect.bisect_left(spans, (last + 1,))
    return not later or spans[later - 1][1] < first
