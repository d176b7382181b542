"""Liveness and arena allocation: buffers whose live ranges do not overlap share memory."""

import bisect
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from zyxc.backends.executable import aligned


class LiveRange(NamedTuple):
    first: int  # step numbers, inclusive
    last: int
    nbytes: int


def live_ranges(
    uses: Iterable[Iterable[int]], loops: Iterable[tuple[int, int]] = ()
) -> dict[int, tuple[int, int]]:
    """The first and the last step to use each buffer, given the buffers that each step `uses`.

    `loops` has the first and last step of each, inner ones first. What enters one lasts to its end.
    """
    ranges: dict[int, tuple[int, int]] = {}
    for time, buffers in enumerate(uses):
        for buffer in buffers:
            ranges[buffer] = ranges.get(buffer, (time,))[0], time
    for start, end in loops:
        ranges |= {at: (a, end) for at, (a, b) in ranges.items() if a < start <= b < end}
    return ranges


def place(ranges: Sequence[LiveRange]) -> tuple[list[int], int]:
    """First-fit allocation: an offset for each live range, and the size of the arena."""
    offsets, total = [0] * len(ranges), 0
    live: list[tuple[int, int, int]] = []  # start, end and last step, by start
    for number in sorted(range(len(ranges)), key=lambda at: (ranges[at].first, -ranges[at].last)):
        first, last, nbytes = ranges[number]
        live = [block for block in live if block[2] >= first]
        size, offset = aligned(nbytes), 0
        for start, end, _ in live:
            if start - offset >= size:
                break
            offset = end
        bisect.insort(live, (offset, offset + size, last))
        offsets[number], total = offset, max(total, offset + size)
    return offsets, total


def place_tightly(ranges: Sequence[LiveRange]) -> tuple[list[int], int]:
    """The better of `place` and the largest first, which is slower and mostly leaves fewer gaps."""
    firsts, lasts, sizes = np.array([(a, b, aligned(n)) for a, b, n in ranges]).reshape(-1, 3).T
    offsets = np.full(len(ranges), -1)
    for at in np.argsort(-sizes, kind="stable"):
        (others,) = np.nonzero((offsets >= 0) & (firsts <= lasts[at]) & (lasts >= firsts[at]))
        others = others[np.argsort(offsets[others], kind="stable")]
        ends = np.maximum.accumulate(np.append(0, offsets[others] + sizes[others]))
        offsets[at] = ends[np.argmax(np.append(offsets[others] - ends[:-1] >= sizes[at], True))]
    total = int((offsets + sizes).max(initial=0))
    return min(place(ranges), (offsets.tolist(), total), key=lambda placed: placed[1])


def place_disjoint(ranges: Sequence[LiveRange]) -> tuple[list[int], int]:
    """Like `place`, but two buffers either start at one offset or never overlap.

    Each offset can then be an allocation of its own, which is what GPUs bind best.
    """
    offsets, total = [0] * len(ranges), 0
    blocks: list[tuple[int, list[tuple[int, int]]]] = []  # each offset, and its ranges in order
    for number in sorted(range(len(ranges)), key=lambda at: -ranges[at].nbytes):
        first, last, nbytes = ranges[number]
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
