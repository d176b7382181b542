"""The tiled template: a loop over blocks of rows around the other templates' loop nests."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from zyxc.graph.ops import Op
from zyxc.kernel.cpu.target import Target, load_balance
from zyxc.kernel.gpu.target import GpuTarget
from zyxc.kernel.ir.computation import Computation
from zyxc.kernel.ir.index import Index, Parameter, Variable, ceil_div, volume
from zyxc.kernel.ir.loops import Space
from zyxc.kernel.template import LoopModule, Schedule, Template, thread_counts
from zyxc.kernel.tiled.axes import Axis, Division
from zyxc.kernel.tiled.block import Block, Cut
from zyxc.kernel.tiled.loops import PrivateBlocks, SharedBlocks
from zyxc.kernel.tiled.lowering import Loop, LoweredBlock, TiledOp

TemplateFor: TypeAlias = Callable[[Computation, Any], Template]  # given a target of its own kind

_ROWS = (16, 32, 48, 64, 96, 128, 192, 256, 384, 512, 1024, 2048)
_CHOICES = (0, 1, 2, 3)
_MAX_SHARED_TILE_BYTES = 1 << 25
_MAX_SHARED_BLOCKS = 256  # Each is a few more steps in the executable.
_SHARED_BLOCKS = 8  # by default, so that tiles take that much less memory than whole tensors
_GPU_ROWS, _GPU_CACHE = 128, 1 << 22
_MAX_MEMORY_SHARE = 0.3  # of what the whole intermediate would take
_MIN_BALANCE = 0.85


class Tiled(Template):
    """Large intermediates exist only as tiles, for one block of rows.

    side: which side of the first matmul the rows are
    rows: about how many a block has
    shared: 0 if each thread runs its own blocks, 1 if all run one block together, as on a GPU
    transposed: 1 to lay tiles out with a row in each SIMD lane, so that no reduction crosses lanes
    matmul0, matmul1, …: which of its default schedules each matmul takes
    """

    name = "tiled"

    def __init__(self, op: TiledOp, target: Target | GpuTarget, template_for: TemplateFor) -> None:
        self._op, self._target, self._template_for = op, target, template_for
        self._tile = max(op.core, key=lambda node: node.nbytes * (node.op is Op.CONTRACT or 0.5))
        self._matmuls = [node for node in op.core if node.op is Op.CONTRACT and any(node.attr.free)]
        self._loops = functools.cache(self._new_loops)

    @functools.cached_property
    def space(self) -> dict[str, tuple[int, ...]]:
        target = self._target
        space = {"side": tuple(range(len(self._op.divisions))), "rows": _ROWS}
        if isinstance(target, Target):
            space |= {"shared": (0, 1), "transposed": (0, 1)}
            space["threads"] = thread_counts(target.threads)
        return space | {f"matmul{number}": _CHOICES for number in range(len(self._matmuls))}

    @property
    def sizes(self) -> tuple[int, ...]:
        division = self._op.divisions[0]
        batch, rows = _volume(division.batch), _rows(division)
        return batch, rows, self._columns(division), self._depth, 4 ** len(self._matmuls)

    @property
    def _depth(self) -> int:
        return max((x.attr.summed_size(x.inputs[0].shape) for x in self._matmuls[:1]), default=1)

    def _columns(self, division: Division) -> int:
        return max(1, self._tile.size // (_volume(division.batch) * _rows(division)))

    def _canonicalize(self, schedule: Schedule) -> Schedule | None:
        division = self._op.divisions[schedule["side"]]
        if schedule.get("threads") == 1:
            schedule["shared"] = 0
        if "transposed" in schedule and (schedule["shared"] or division.rows_per_index > 1):
            schedule["transposed"] = 0
        sizes = self._sizes(schedule)
        schedule["rows"] = min(n for n in _ROWS if self._sizes(schedule | {"rows": n}) == sizes)
        blocks = math.prod(ceil_div(axis.extent, size) for axis, size in sizes)
        if schedule.get("shared", 1) and blocks > _MAX_SHARED_BLOCKS:
            larger = [rows for rows in _ROWS if rows > schedule["rows"]]
            for rows in (
                rows for rows in larger if self._sizes(schedule | {"rows": rows}) != sizes
            ):
                return self._canonicalize(schedule | {"rows": rows})
        loops = self._loops_for(schedule)
        if isinstance(self._target, GpuTarget) and loops.most_arguments > self._target.arguments:
            return None
        if loops.nbytes > self._max_bytes:
            return None
        for number, template in enumerate(loops.matmuls[: len(self._matmuls)]):
            name = f"matmul{number}"
            schedule[name] = min(schedule[name], len(template.default_schedules) - 1)
        return schedule

    @property
    def _max_bytes(self) -> int:
        """Tiling must save memory, unless the tiles are in cache anyway."""
        target = self._target
        cached = target.threads * target.level2_bytes if isinstance(target, Target) else _GPU_CACHE
        return max(cached, int(self._tile.nbytes * _MAX_MEMORY_SHARE))

    def _sizes(self, schedule: Schedule) -> tuple[tuple[Axis, int], ...]:
        """The size of a block along each axis that is cut, outermost first."""
        division, sizes = self._op.divisions[schedule["side"]], {}
        room, rows = max(1, schedule["rows"] // division.rows_per_index), division.rows_per_index
        for axis in reversed(division.rows):
            size = ceil_div(axis.extent, ceil_div(axis.extent, room))
            multiple = _ROWS[0] if rows == 1 and size < axis.extent else 1
            sizes[axis] = size = ceil_div(size, multiple) * multiple
            room, rows = room // size if size == axis.extent else 1, rows * size
        nbytes = rows * self._columns(division) * self._tile.dtype.itemsize
        room = _MAX_SHARED_TILE_BYTES // nbytes if schedule.get("shared", 1) else 1
        for axis in reversed(division.batch):
            sizes[axis] = _largest_divisor(axis.extent, room)
            room //= axis.extent
        return tuple((axis, size) for axis, size in reversed(sizes.items()) if size < axis.extent)

    def _loops_for(self, schedule: Schedule) -> PrivateBlocks | SharedBlocks:
        given = (schedule.get(*each) for each in (("shared", 1), ("transposed", 0), ("threads", 1)))
        return self._loops(schedule["side"], self._sizes(schedule), *given)

    def _new_loops(
        self,
        side: int,
        sizes: Sequence[tuple[Axis, int]],
        shared: int,
        transposed: int,
        threads: int,
    ) -> PrivateBlocks | SharedBlocks:
        op, target, division = self._op, self._target, self._op.divisions[side]
        cuts = [Cut.of(axis, size) for axis, size in sizes]
        block = Block(op.core, cuts, division.columns, op.live)
        accumulated = filter(block.is_accumulated, op.outputs)
        if any(None in block.lengths(node).values() for node in accumulated):
            even = [(axis, _largest_divisor(axis.extent, size)) for axis, size in sizes]
            return self._new_loops(side, even, shared, transposed, threads)
        if shared or isinstance(target, GpuTarget):
            target = replace(target, threads=threads) if isinstance(target, Target) else target
            loop = Loop([], cuts, Parameter("part", 1), None, None, Space.WORKSPACE)
            lowered = LoweredBlock(op, block, loop)
            return SharedBlocks(lowered, loop, lambda each: self._template_for(each, target))
        tasks = [cut for cut in cuts if cut.axis in division.batch and not cut.axis.reduced_by]
        blocks = [cut for cut in cuts if cut not in tasks]
        counts: dict[Variable, Index] = {
            cut.number: cut.live_count(op.live_size(cut.axis)) for cut in (*tasks, *blocks)
        }
        count = math.prod(max(1, counts[cut.number].low) for cut in tasks)
        most = volume(cut.number for cut in blocks)
        enough = (n for n in range(1, most) if load_balance(count * n, threads) >= _MIN_BALANCE)
        part = Parameter("part", next(enough, most))
        lanes = division.rows[-1] if transposed and division.rows else None
        loop = Loop(tasks, blocks, part, division.columns, lanes, Space.PRIVATE, counts)
        return PrivateBlocks(
            LoweredBlock(op, block, loop),
            loop,
            replace(target, threads=threads),
            self._template_for,
        )

    def _heuristic_schedules(self) -> Iterable[Schedule]:
        first = {name: values[0] for name, values in self.space.items()}
        threads = self.space.get("threads", (1,))[-1]
        for guess in self._guesses(self._op.divisions[0]):
            fewer = (rows for rows in reversed(_ROWS) if rows <= guess["rows"])
            schedules = (first | {"threads": threads} | guess | {"rows": rows} for rows in fewer)
            yield from itertools.islice(filter(None, map(self.canonicalize, schedules)), 1)

    def _guesses(self, division: Division) -> Iterator[Schedule]:
        """Few, since each is costly to model."""
        target = self._target
        # Each block reads all of the weights, which pays only with rows in proportion to K.
        wanted = max(_rows(division) // _SHARED_BLOCKS, self._depth // 4)
        share = max((rows for rows in _ROWS if rows <= wanted), default=_ROWS[0])
        if isinstance(target, GpuTarget):
            yield {"rows": _GPU_ROWS if division.batch else max(share, _ROWS[1])}
            return
        lanes = target.vector_bytes // self._tile.dtype.accumulator.itemsize
        row_bytes = self._columns(division) * self._tile.dtype.itemsize
        row_bytes *= 2 if division.accumulated else 1
        fitting = [n for n in _ROWS if n * row_bytes <= target.level2_bytes // 2]
        # Each block adds to the sums in memory, which takes more rows to pay off.
        is_wide = target.registers >= 32 or division.accumulated
        rows = 4 * lanes if is_wide and 2 * lanes in fitting else 2 * lanes
        yield {"rows": max(_ROWS[0], rows), "transposed": 1}
        if not division.batch:
            yield {"rows": min(share, max([96, *fitting]))}
            yield {"rows": share, "shared": 1}

    def _choices(self, schedule: Schedule) -> list[int]:
        return [schedule[f"matmul{number}"] for number in range(len(self._matmuls))]

    def seconds(self, schedule: Schedule) -> float:
        return self._loops_for(schedule).seconds(self._choices(schedule))

    def build(self, schedule: Schedule, module: LoopModule) -> None:
        self._loops_for(schedule).build(self._choices(schedule), module)


def _volume(axes: Iterable[Axis]) -> int:
    return math.prod(axis.extent for axis in axes)


def _rows(division: Division) -> int:
    return _volume(division.rows) * division.rows_per_index


def _largest_divisor(size: int, most: int) -> int:
    return next(each for each in range(max(1, min(size, most)), 0, -1) if size % each == 0)
