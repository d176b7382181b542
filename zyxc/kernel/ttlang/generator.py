"""The generator that writes TT-Lang, and its templates. It takes only some fused ops."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Sequence

from zyxc.kernel.generator import Allowed, Generator, Unsupported
from zyxc.kernel.gpu.shared_tiles import GpuGemmView
from zyxc.kernel.gpu.template import next_power_of_two
from zyxc.kernel.ir.computation import Computation, Expression
from zyxc.kernel.ir.index import Variable, ceil_div, volume
from zyxc.kernel.lower.fused_op import FusedOp, Lowered, lower
from zyxc.kernel.template import LoopModule, Schedule, Template
from zyxc.kernel.ttlang.emitter import TILE, Side, checked
from zyxc.kernel.ttlang.operation import LANGUAGE, REDUCTIONS, Operation

_MAX_BUFFERS, _L1_BYTES = 32, 1 << 20  # on one core, with room left for its programs
_MAX_TENSOR_BYTES = 256 << 20  # of one kernel, with the padding, which may be most of them
_MAX_PATHS = 10_000  # from a value to the operands. The simulator keeps a list of them all.
_BLOCK_TILES = (1, 2, 4, 8)
_COUNTERS = {"rows": "row", "columns": "column", "depth": "step"}
# These only have to rank schedules sensibly.
_LAUNCH_SECONDS, _BLOCK_SECONDS, _TILE_SECONDS = 1e-5, 2e-6, 1e-7
_Axes = Sequence[Variable]


class _Tiles(Template):
    """rows, columns, depth: the tiles of a block along each"""

    def __init__(
        self,
        computation: Computation,
        batch: _Axes,
        sides: tuple[_Axes, _Axes, _Axes],
        factors: tuple[Expression, Expression] | None = None,
    ) -> None:
        super().__init__(computation)
        self._batch, self._factors = tuple(batch), factors
        self._axes = dict(zip(_COUNTERS, map(tuple, sides), strict=True))
        self._operation = functools.cache(self._built)

    def _built(self, *tiles: int) -> Operation:
        rows, columns, depth = (
            Side(axes, count, _COUNTERS[name]) if axes else Side()
            for (name, axes), count in zip(self._axes.items(), tiles, strict=True)
        )
        return Operation(self.computation, self._batch, (rows, columns, depth), self._factors)

    @property
    def space(self) -> dict[str, tuple[int, ...]]:
        return dict.fromkeys(self._axes, _BLOCK_TILES)

    @property
    def sizes(self) -> tuple[int, ...]:
        return volume(self._batch), *map(volume, self._axes.values())

    def _canonicalize(self, schedule: Schedule) -> Schedule | None:
        for name, axes in self._axes.items():
            schedule[name] = min(schedule[name], next_power_of_two(ceil_div(volume(axes), TILE)))
        operation = self._operation(*schedule.values())
        fits = len(operation.buffers) <= _MAX_BUFFERS and operation.memory_bytes <= _L1_BYTES
        return schedule if fits and operation.tensor_bytes <= _MAX_TENSOR_BYTES else None

    def _heuristic_schedules(self) -> Iterable[Schedule]:
        return (dict.fromkeys(self._axes, tiles) for tiles in _BLOCK_TILES)

    def seconds(self, schedule: Schedule) -> float:
        operation = self._operation(*map(schedule.get, self._axes))
        work = ceil_div(operation.blocks, operation.cores) * operation.tile_operations
        return _LAUNCH_SECONDS + _BLOCK_SECONDS * operation.blocks + _TILE_SECONDS * work

    def build(self, schedule: Schedule, module: LoopModule) -> None:
        module.functions.append(self._operation(*map(schedule.get, self._axes)).function())


class TileMap(_Tiles):
    name = "ttlang-elementwise"

    def __init__(self, computation: Computation) -> None:
        axes = computation.parallel_axes
        if len(axes) == 1 and axes[0].extent % TILE == 0:  # One row would waste most of a tile.
            row, column = Variable("row", axes[0].extent // TILE), Variable("column", TILE)
            folded = {axes[0]: row.index * TILE + column.index}
            computation = computation.rewritten(axes := (row, column), (), folded)
        longest = sorted(axes, key=lambda axis: axis.extent)[-2:]
        sides = [axis for axis in axes if axis in longest]
        batch = [axis for axis in axes if axis not in longest]
        super().__init__(computation, batch, (sides[:-1], sides[-1:], ()))


class TileReduce(_Tiles):
    name = "ttlang-reduction"

    def __init__(self, computation: Computation) -> None:
        depth = computation.reduction_axes or (Variable("step", 1),)  # Its padding needs a mask.
        super().__init__(computation, (), (computation.parallel_axes, (), depth))


class TileGemm(_Tiles):
    name = "ttlang-contraction"

    def __init__(self, computation: Computation, view: GpuGemmView) -> None:
        _, batch, a, b = view
        super().__init__(computation, batch, (a.axes, b.axes, a.k_axes), (a.value, b.value))


TEMPLATES = (TileMap.name, TileReduce.name, TileGemm.name)


class TtLangGenerator(Generator):
    name = LANGUAGE

    def __init__(self, fused_op: FusedOp, allowed: Allowed) -> None:
        super().__init__(fused_op)
        self._left_out = allowed.disable

    def _lower(self) -> Lowered:
        return lower(self.fused_op)

    def _templates(self) -> list[Template]:
        if self.fused_op.program.sizes:
            raise Unsupported("sizes that vary")
        if self.fused_op.is_tiled or len(self.lowered.computations) != 1:
            raise Unsupported("several passes")
        (computation,) = self.lowered.computations
        _require_tiles(computation)
        template: Template
        if view := GpuGemmView.of(computation):
            template = TileGemm(computation, view)
        else:
            template = (TileReduce if computation.reductions else TileMap)(computation)
        if not self._left_out.isdisjoint((self.name, template.name)):
            raise Unsupported(f"{template.name}, which is left out")
        if not template.default_schedules:
            raise Unsupported("operands that are too many or too large")
        return [template]


def _require_tiles(computation: Computation) -> None:
    if computation.is_ordered:
        raise Unsupported("a scan or a scatter")
    targets = [target for target, _ in computation.outputs]
    for expression in itertools.chain(computation.expressions, targets):
        checked(expression)
    paths: dict[Expression, int] = {}
    for expression in computation.expressions:
        paths[expression] = sum(map(paths.__getitem__, expression.parts)) or 1
    if max(paths.values()) > _MAX_PATHS:
        raise Unsupported("a long chain of values that are each used twice")
    for reduction in computation.reductions:
        if reduction.combine not in REDUCTIONS:
            raise Unsupported(f"a reduction by {reduction.combine.name.lower()}")
    if not volume((*computation.parallel_axes, *computation.reduction_axes)):
        raise Unsupported("an empty tensor")
    if any(target.axes != set(computation.parallel_axes) for target in targets):
        raise Unsupported("results of several shapes")
    if not computation.reductions and computation.reduction_axes:
        raise Unsupported("several passes")
