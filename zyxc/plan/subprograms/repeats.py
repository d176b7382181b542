"""Finding the repeated blocks of a flat program, such as a model's layers.

A block starts from one instruction in each copy, and grows along operands and users for as long as
all copies agree. So it holds a layer's forward pass, its gradient and its optimizer step together,
and fusion and patterns see all three.
"""

from __future__ import annotations

import bisect
import collections
import heapq
import math
from collections.abc import Collection, Iterator, Sequence
from typing import TypeAlias

from zyxc.graph.editing import reachable
from zyxc.graph.node import TensorType
from zyxc.graph.ops import ELEMENTWISE, LEAVES, SLOW_OPS, VIEWS, Op
from zyxc.graph.program import Program

Copies: TypeAlias = tuple[int, ...]  # the position of one instruction in each copy of a block
Block: TypeAlias = list[Copies]  # in the order of the trace

_CHEAP = (LEAVES | VIEWS | ELEMENTWISE) - SLOW_OPS.keys() - {Op.INPUT}
_MAX_CLONED_DEPTH = 32
_MIN_SAVED = 100  # instructions that need not be planned, for a block to be worth its cuts
_SAVED_AT_ANY_COST = 5000  # Planning this many more takes too long, whatever it would gain.
_FLOP_PER_BYTE = 10  # that a processor computes in the time that it moves a byte
_MAX_CUT_SHARE = 0.05  # of a block's time


class Graph:
    """A program as seen by outlining, which never cuts at a view or at a cheap constant.

    Those are `cloned` into each part that reads them, so edges here pass through them.
    """

    def __init__(self, program: Program) -> None:
        self.steps = steps = program.instructions
        results, invariant, sizes = (
            set(program.results),
            set(program.invariant),
            dict(program.sizes),
        )
        self.live = sorted(reachable(results, lambda at: steps[at].operands))
        self.cloned: dict[int, int] = {}  # with the length of the longest chain of such values
        self.source: dict[int, int | None] = {}  # what lies behind each one's views
        self.signature: dict[int, int] = {}
        self.users: dict[int, list[tuple[int, int]]] = {}  # each user, and which operand it is
        signatures: dict[object, int] = {}
        for at in self.live:
            op, operands, shape, dtype, attr = steps[at]
            sources = [self.source[operand] for operand in operands]
            depth = 1 + max((self.cloned.get(operand, 0) for operand in operands), default=0)
            is_formula = at in sizes or (op in _CHEAP and all(x is None for x in sources))
            is_view = op in VIEWS and len(operands) == 1
            inner = [self.signature[x] if x in self.cloned else steps[x][2:4] for x in operands]
            if op is Op.INPUT and at not in sizes:
                attr = at in invariant
            elif op is Op.SLICE and not is_formula:  # Each copy may have a slice of its own.
                attr = attr._replace(start=0)
            key = op, shape, dtype, attr, *inner
            self.signature[at] = signatures.setdefault(key, len(signatures))
            if (is_formula or is_view) and depth <= _MAX_CLONED_DEPTH and at not in results:
                self.cloned[at], self.source[at] = depth, None if is_formula else sources[0]
                continue
            self.source[at], self.users[at] = at, []
            for position, source in enumerate(sources):
                if source is not None:
                    self.users[source].append((at, position))

    def sources(self, copies: Copies) -> Iterator[Copies]:
        """For each operand that is no constant, what lies behind the views that copies share."""
        for operands in self.operands(copies):
            if self.source[operands[0]] is not None:
                while operands[0] in self.cloned and self.are_equal(operands):
                    (operands,) = self.operands(operands)
                yield operands

    def operands(self, copies: Copies) -> Iterator[Copies]:
        return zip(*[self.steps[at].operands for at in copies], strict=True)

    def are_equal(self, copies: Copies) -> bool:
        """Of copies with one signature."""
        first = self.steps[copies[0]]
        return first.op is not Op.SLICE or all(self.steps[at].attr == first.attr for at in copies)


def find_blocks(graph: Graph, excluded: Collection[int] = ()) -> list[Block]:
    """Blocks that share no instruction, and are worth planning once."""
    alike: dict[int, list[int]] = {}
    for at in graph.users:
        if graph.steps[at].op is not Op.INPUT and at not in excluded:
            alike.setdefault(graph.signature[at], []).append(at)
    counts = collections.Counter(map(len, alike.values()))

    def rank(copies: Copies) -> tuple[int, bool, int]:
        """Instructions that occur once in each copy of a large block make the best seeds."""
        saved = (len(copies) - 1) * counts[len(copies)]
        return -saved, graph.steps[copies[0]].op is not Op.CONTRACT, copies[0]

    blocks, taken, tried = [], set(excluded), set[int]()
    for seed in sorted((tuple(each) for each in alike.values() if len(each) > 1), key=rank):
        if not tried.issuperset(seed):
            block = _in_one_order(_grown(graph, seed, taken))
            tried.update(*block)
            if _is_worthwhile(graph, block):
                blocks.append(block)
                taken.update(*block)
    return blocks


def _grown(graph: Graph, seed: Copies, taken: set[int]) -> Block:
    """Earlier instructions grow first, so that a gradient joins the copy whose values it reads."""
    claimed, waiting, block = set[int](), list[Copies](), []

    def claim(copies: Copies) -> None:
        is_free = claimed.isdisjoint(copies) and taken.isdisjoint(copies)
        is_alike = is_free and len({graph.signature[at] for at in copies}) == 1
        is_alike = is_alike and graph.are_equal(copies) and graph.cloned.keys().isdisjoint(copies)
        is_control = graph.steps[copies[0]].op in (Op.CONTROL, Op.RESULT)
        if is_alike and len(set(copies)) == len(copies) and not is_control:
            claimed.update(copies)
            heapq.heappush(waiting, copies)

    claim(seed)
    while waiting:
        copies = heapq.heappop(waiting)
        if graph.steps[copies[0]].op is not Op.INPUT:
            block.append(copies)
        for neighbours in (*graph.sources(copies), *_users(graph, copies)):
            claim(neighbours)
    return sorted(block)


def _users(graph: Graph, copies: Copies) -> Iterator[Copies]:
    """Users that read each copy in the same way, paired in the order of the trace."""
    groups: dict[tuple[int, int], list[list[int]]] = {}
    for number, at in enumerate(copies):
        for user, position in graph.users[at]:
            if (key := (graph.signature[user], position)) not in groups:
                groups[key] = [[] for _ in copies]
            groups[key][number].append(user)
    for users in groups.values():
        if len(set(map(len, users))) == 1:
            yield from zip(*users, strict=True)


def _in_one_order(block: Block) -> Block:
    """Without the instructions that the copies trace in different orders."""
    for number in range(1, len(block[0]) if block else 0):
        block = [block[at] for at in _longest_increasing([copies[number] for copies in block])]
    return block


def _longest_increasing(values: Sequence[int]) -> list[int]:
    ends, before = list[int](), []  # where the best run of each length ends, and each one's link
    for at, value in enumerate(values):
        length = bisect.bisect(ends, value, key=values.__getitem__)
        before.append(ends[length - 1] if length else -1)
        ends[length : length + 1] = [at]
    run = ends[-1:]
    while run and before[run[-1]] >= 0:
        run.append(before[run[-1]])
    return run[::-1]


def _is_worthwhile(graph: Graph, block: Block) -> bool:
    """Whether it saves much planning, and what cannot fuse across its cuts costs little."""
    saved = sum(len(copies) - 1 for copies in block)
    if saved < _MIN_SAVED:
        return False
    steps, own = graph.steps, {copies[0] for copies in block}
    is_inside = set(block).__contains__
    cuts = {c[0] for c in block if any(user not in own for user, _ in graph.users[c[0]])}
    stored, flop, largest, shares_weights = set[int](), 0, 0, False
    for copies in block:
        op, operands, shape, _, attr = steps[copies[0]]
        sources = list(graph.sources(copies))
        imports = (x for x in sources if not is_inside(x) and len(set(x)) > 1)
        cuts.update(x[0] for x in imports if steps[x[0]].op is not Op.INPUT)
        if op is Op.CONTRACT:
            flop += 2 * math.prod(shape) * attr.summed_size(steps[operands[0]].shape)
            if not attr.batch:
                stored.update(x[0] for x in sources)
                largest = max(largest, *(math.prod(steps[x[0]].shape) for x in (copies, *sources)))
                shares_weights |= any(len(set(x)) == 1 for x in sources)

    def nbytes(values: set[int]) -> int:
        return sum(TensorType(*steps[at][2:4]).nbytes for at in values)

    # A cut through attention would store its scores, which are larger than any of these.
    if any(math.prod(steps[at].shape) > largest for at in cuts):
        return False
    # An unrolled loop's weights are packed once, and their gradient is one product, only if flat.
    time = flop / _FLOP_PER_BYTE + 2 * nbytes(stored)
    is_cheap = not shares_weights and nbytes(cuts - stored) <= _MAX_CUT_SHARE * time
    return is_cheap or saved >= _SAVED_AT_ANY_COST
