"""Lowering a block's stages to computations, and giving each stored value a buffer."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from zyxc.graph import build
from zyxc.graph.dtypes import DType, from_bits
from zyxc.graph.node import Node, ancestors
from zyxc.graph.ops import SLOW_OPS, Op, identity
from zyxc.kernel.cpu.target import stride_along
from zyxc.kernel.ir.computation import (
    Apply,
    Computation,
    Computed,
    Element,
    Literal,
    Output,
    walk,
    where_live,
)
from zyxc.kernel.ir.index import ZERO, Index, LiveAxis, Parameter, Variable, ravel, volume
from zyxc.kernel.ir.loops import Buffer, Space
from zyxc.kernel.lower.fused_op import (
    FusedOp,
    Source,
    Target,
    computations_of,
    elements,
    expressions,
    limited,
    size_sources,
    sizes_of,
)
from zyxc.kernel.lower.indexing import Layout
from zyxc.kernel.lower.layout import choose_layouts
from zyxc.kernel.lower.liveness import Masks, results_of
from zyxc.kernel.lower.simplify_axes import simplify_axes
from zyxc.kernel.tiled.axes import Axis, core_of, divisions
from zyxc.kernel.tiled.block import Block, Cut, Window
from zyxc.kernel.tiled.skipping import Mask, find_skipping
from zyxc.kernel.tiled.stages import Stage, in_order, partition, with_multi_output_fusion


class TiledOp:
    """A fused op's graph, and the ways to divide it."""

    def __init__(self, fused_op: FusedOp, arguments: tuple[Buffer, ...], scan_dtype: DType) -> None:
        self.scan_dtype = scan_dtype
        program, self.arguments = fused_op.program, arguments
        nodes = program.nodes()
        self.outputs = [nodes[at] for at in program.outputs]
        given = [*nodes[: program.input_count], *self.outputs]
        self.buffers = dict(zip(given, self.arguments, strict=True))
        self.layouts = choose_layouts(nodes, (), dict(zip(given, fused_op.layouts, strict=True)))
        self.core = core_of(nodes)
        self.masks, sizes = Masks.of(program, nodes), sizes_of(program, self.arguments)
        self.sizes = {nodes[slot]: size for slot, size in sizes.items()}
        self.live = self.masks.live(nodes, results_of(program, nodes))
        self.divisions = divisions(self.core, self.live)
        inputs = given[: program.input_count]
        sources: dict[Node, Source] = {
            x: elements(self.buffers[x], x, self.layouts[x]) for x in inputs
        }
        sources |= size_sources(sizes, nodes)
        self.expressions = functools.cache(lambda node: expressions(node, sources))

    def live_size(self, axis: Axis) -> Index | None:
        """The size that varies along `axis`, if no output depends on what lies beyond it."""
        found = set(self.sizes)
        for node in self.outputs if found else ():
            places = [(axis.loops[node], self.live.get(node, ()))]
            if axis.loops[node].axis < 0:
                fill = identity(_combine(node), node.dtype)
                operands = enumerate(node.inputs)
                places = [
                    (axis.reads[node, at], (*self.masks.filled(x, fill),)) for at, x in operands
                ]
            for digit, limits in places:
                found &= {each.size for each in limits if each[:3] == (*digit, axis.extent)}
        return self.sizes[found.pop()] if found else None


@dataclass
class Loop:
    """How blocks are cut, and who runs them."""

    tasks: Sequence[Cut]  # Nothing is accumulated across these.
    blocks: Sequence[Cut]
    part: Parameter  # which of the threads that share a task's blocks
    columns: Axis | None  # if some may be skipped
    lanes: Axis | None  # the one that is innermost in tiles, if not as in the whole tensors
    space: Space  # of the tiles
    counts: Mapping[Variable, Index] = field(default_factory=dict)  # of live blocks, by number


@dataclass(eq=False)
class Step:
    """A computation reads and writes tiles under names of its own, which are then `moved`."""

    computation: Computation
    moved: dict[Buffer, Buffer] = field(default_factory=dict)
    is_trimmed: bool = False  # to the visible columns

    @property
    def is_invariant(self) -> bool:
        return self.computation.outputs[0].target.buffer.is_invariant


class LoweredBlock:
    """Steps by how often they run, in the order `before`, `per_task`, `per_block`, `check`,
    `accumulate` and `after`."""

    def __init__(self, op: TiledOp, block: Block, loop: Loop) -> None:
        self._op, self._block, self._loop = op, block, loop
        self.before, self.per_task, self.per_block = list[Step](), list[Step](), list[Step]()
        self.check, self.accumulate, self.after = list[Step](), list[Step](), list[Step]()
        self.workspaces, self.tiles = list[Buffer](), list[Buffer]()
        self.ranges: list[Element] = []  # for each mask: its first column, followed by its end
        self._homes: dict[Node, tuple[Buffer, Target]] = {}
        self._tiles: dict[Node, Buffer] = {}
        self._probes = {entry: self._probe(entry) for entry in block.entries}
        entries = list(block.entries)  # Skipping may add more.
        outputs = [block.own[node] for node in op.outputs]
        for node in op.outputs:
            self._place_output(node)
        skipping = None
        if loop.columns:
            skipping = find_skipping(
                block, outputs, self._varying(), self._constants(), op.masks.limit
            )
            self.visible = [Parameter(name, loop.columns.extent + 1) for name in ("first", "stop")]
        for mask in skipping.masks if skipping else ():
            self._add_range(mask)
        roots = [*outputs, skipping.is_safe] if skipping else outputs
        costs = {entry: _operations(probe) for entry, probe in self._probes.items()}
        stages = partition(roots, filter(self._is_worth_copying, entries), costs)
        stages = with_multi_output_fusion(sorted(stages, key=self._phase), block.own.values())
        self._add_stages(in_order(stages, self._phase))
        self.is_safe = self._tiles[skipping.is_safe] if skipping else None

    def _entry(self, entry: Node) -> Source:
        whole, window = self._op.expressions(self._block.whole[entry]), self._block.windows[entry]
        return lambda position: whole(window.position(position))

    def _probe(self, entry: Node) -> Computation:
        """Copies an entry, with one loop for each of its axes."""
        axes = tuple(Variable("i", size) for size in entry.shape)
        target = Element(
            entry.dtype, Buffer("", entry.dtype, entry.size, Space.OUTPUT), ravel(axes)
        )
        value = self._entry(entry)(tuple(axis.index for axis in axes))
        return Computation(axes, (), (Output(target, value),))

    def _varying(self) -> set[Node]:
        return {
            entry
            for entry, probe in self._probes.items()
            if entry in self._block.columns
            and probe.parallel_axes[self._block.columns[entry]] in probe.outputs[0].value.axes
        }

    def _constants(self) -> dict[Node, float]:
        found = {}
        for entry, probe in self._probes.items():
            value = probe.outputs[0].value
            while isinstance(value, Apply) and value.op is Op.CAST:
                (value,) = value.operands
            if isinstance(value, Literal):
                found[entry] = float(from_bits(value.bits, value.dtype))
        return found

    def _is_per_task(self, computation: Computation) -> bool:
        return computation.parameters.isdisjoint(cut.number for cut in self._loop.blocks)

    def _is_worth_copying(self, entry: Node) -> bool:
        """As an operand that all of a task's blocks read, or as a mask that lies across lanes."""
        probe, users = self._probes[entry], self._users[entry]
        value = probe.outputs[0].value
        if all(user.op is Op.CONTRACT for user in users):
            is_reused = self._loop.tasks and self._loop.blocks and self._is_per_task(probe)
            return bool(is_reused and probe.parameters and not _is_dense(value))
        if (lanes := self._lanes(entry)) is None or any(x.op is Op.REDUCE for x in users):
            return False
        loads = (each for each in probe.accesses[1:] if len(each.axes) > 1)
        return any(stride_along(x, probe.parallel_axes[lanes]) not in (0, 1) for x in loads)

    @functools.cached_property
    def _users(self) -> dict[Node, list[Node]]:
        users: dict[Node, list[Node]] = {}
        for node in self._block.own.values():
            for source in node.inputs:
                users.setdefault(source, []).append(node)
        return users

    def _lanes(self, node: Node) -> int | None:
        axis, whole = self._loop.lanes, self._block.whole
        if not axis or node not in whole:
            return None
        digit = axis.loops.get(whole[node])
        if node in self._block.entries:
            user = self._users[node][0]
            digit = axis.reads.get((whole[user], user.inputs.index(node)))
        return digit.axis if digit and digit.axis >= 0 else None

    def _layout(self, node: Node) -> Layout:
        whole = self._block.whole.get(node)
        natural = self._op.layouts[whole] if whole else range(len(node.shape))
        lanes = None if node in self._homes else self._lanes(node)
        return tuple(sorted(natural, key=lambda axis: axis == lanes))

    def _phase(self, stage: Stage) -> int:
        """The block's own work, then the check that skipping was safe, then adding to the sums."""
        return 2 if self._accumulates(stage) else int(stage.outputs[0] not in self._block.whole)

    def _accumulates(self, stage: Stage) -> bool:
        root = stage.outputs[0]
        return root in self._homes and self._block.is_accumulated(self._block.whole[root])

    def _place_output(self, node: Node) -> None:
        own, part, layout = self._block.own[node], self._loop.part, self._op.layouts[node]
        buffer, window = self._op.buffers[node], self._block.windows[own]
        limits, sizes = self._op.live.get(node, ()), self._op.sizes.__getitem__
        whole = final = limited(elements(buffer, node, layout), limits, sizes)
        is_accumulated = self._block.is_accumulated(node)
        # Threads that share a task's blocks each have a sum of their own.
        parts = part.extent if is_accumulated else 1
        if parts > 1 or own.dtype is not node.dtype:
            sums = build.placeholder(0, (parts, *node.shape), own.dtype)
            buffer = self.workspace("sums", own.dtype, sums.size)
            every = elements(buffer, sums, (0, *(axis + 1 for axis in layout)))
            total = build.cast(build.reduce(sums, _combine(node), [0]), node.dtype)
            (computation,) = computations_of([total], {sums: every}, [final], layout)
            self.after.append(Step(simplify_axes(computation)))
            whole = limited(lambda position: every((part.index, *position)), limits, sizes)
        self._homes[own] = buffer, lambda position: whole(window.position(position))
        if is_accumulated:
            task = Window(node.shape, [(cut, cut.axis.loops[node]) for cut in self._loop.tasks])
            zeros = build.placeholder(0, task.shape, own.dtype)
            zeros = zeros.like(identity(_combine(node), own.dtype))
            (fill,) = computations_of([zeros], {}, [lambda at: whole(task.position(at))], layout)
            self.per_task.append(Step(simplify_axes(fill)))

    def workspace(self, name: str, dtype: DType, size: int, is_invariant: bool = False) -> Buffer:
        buffer = Buffer(
            f"{name}_{len(self.workspaces)}", dtype, size, Space.WORKSPACE, is_invariant
        )
        self.workspaces.append(buffer)
        return buffer

    def _add_range(self, mask: Mask) -> None:
        """A table of the visible range, for each block in which the mask may differ."""
        probe = self._probes[mask.entry]
        is_invariant = all(each.buffer.is_invariant for each in probe.accesses[1:])
        is_invariant &= not any(isinstance(each, Computed) for each in probe.parameters)
        roots = mask.visible_range(self._block, is_stored=not is_invariant)
        sources = {x: self._entry(x) for x in ancestors(roots) if x.op is Op.INPUT}
        used = {x for entry in sources for x in self._probe(entry).parameters}
        axes: dict[Variable, Variable] = {
            x: LiveAxis(x.name, x.extent, ZERO, count)
            if count.terms and not is_invariant
            else Variable(x.name, x.extent)
            for x, count in self._loop.counts.items()
            if x in used
        }
        table = self.workspace("visible", DType.I32, 2 * volume(axes), is_invariant)
        ends = [Element(DType.I32, table, ravel(list(axes)) * 2 + end) for end in (0, 1)]
        (computation,) = computations_of(roots, sources, [lambda _: ends[0], lambda _: ends[1]], ())
        values: dict[Variable, Index] = {number: axis.index for number, axis in axes.items()}
        computation = computation.rewritten(axes.values(), computation.reduction_axes, values)
        self.before.append(Step(simplify_axes(computation)))
        self.ranges.append(ends[0])

    def _add_stages(self, stages: Sequence[Stage]) -> None:
        block, per_task = self._block, set[Node]()
        last_use = {node: stage for stage in stages for node in stage.inputs}
        free: list[Buffer] = []
        for stage in stages:
            root = stage.outputs[0]
            names, computations = self._lowered(stage)
            is_core = root in block.whole and root not in block.entries
            is_outer = not is_core and per_task.issuperset(stage.inputs)
            is_outer = is_outer and all(map(self._is_per_task, computations))
            per_task.update(stage.outputs if is_outer else ())
            dead = [x for x in stage.inputs if last_use[x] is stage and x not in per_task]
            dead = [node for node in dead if node in self._tiles]
            for node in (node for node in stage.outputs if node in names):
                old = next(
                    (x for x in dead if self._may_overwrite(computations, names, x, node)), None
                )
                if old:
                    self._tiles[node] = self._tiles[dead.pop(dead.index(old))]
                else:
                    self._tiles[node] = self._tile(
                        node, free if node in block.whole and not is_outer else []
                    )
            free += (self._tiles[node] for node in dead)
            moved = {name: self._tiles.get(x) or self._homes[x][0] for x, name in names.items()}
            live = {} if is_outer or root not in block.whole else self._live(stage)
            steps = (
                self.per_task if is_outer else self.per_block if root in block.whole else self.check
            )
            for computation in computations:
                computation = self._restricted(computation, stage, live)
                step = Step(simplify_axes(computation), moved, bool(live) and bool(self.ranges))
                (self.accumulate if self._accumulates(stage) else steps).append(step)

    def _tile(self, node: Node, free: list[Buffer]) -> Buffer:
        for at, tile in enumerate(free):
            if (tile.dtype, tile.size) == (node.dtype, node.size):
                return free.pop(at)
        self.tiles.append(Buffer(f"tile{len(self.tiles)}", node.dtype, node.size, self._loop.space))
        return self.tiles[-1]

    def _lowered(self, stage: Stage) -> tuple[dict[Node, Buffer], list[Computation]]:
        """What a stage only reads is an input to it, so that its loads can be hoisted."""
        names: dict[Node, Buffer] = {}

        def place(node: Node, space: Space) -> Target:
            if node in self._homes and space is Space.OUTPUT:
                return self._homes[node][1]
            if node in self._homes:
                buffer, home = self._homes[node]
                name = names[node] = replace(buffer, space=space)
                return lambda position: replace(home(position), buffer=name)
            names[node] = Buffer("", node.dtype, node.size, space)
            tile, limits = elements(names[node], node, self._layout(node)), self._block.limits(node)
            if not limits or space is Space.INPUT:
                return tile
            return limited(
                tile, limits, self._op.sizes.__getitem__, self._block.windows[node].position
            )

        sources = {entry: self._entry(entry) for entry in self._block.entries}
        sources |= {node: place(node, Space.INPUT) for node in stage.inputs}
        targets = [place(node, Space.OUTPUT) for node in stage.outputs]
        layout, scan_dtype = self._layout(stage.outputs[0]), self._op.scan_dtype
        return names, computations_of(stage.outputs, sources, targets, layout, scan_dtype)

    def _may_overwrite(
        self,
        computations: Sequence[Computation],
        names: Mapping[Node, Buffer],
        old: Node,
        new: Node,
    ) -> bool:
        """Whether each element of `old` is read once, just before `new`'s is written there."""
        first, *later = computations
        if later or first.is_ordered or (old.size, old.dtype) != (new.size, new.dtype):
            return False
        (written,) = (each for each in first.accesses if each.buffer is names[new])
        is_streamed = self._loop.space is Space.PRIVATE and len(first.outputs) > 1
        again = [] if is_streamed else walk(first.reductions)
        reads = [each for each in first.accesses if each.buffer is names[old]]
        return all(each.index == written.index and each not in again for each in reads)

    def _live(self, stage: Stage) -> dict[int, tuple[Index, Index]]:
        """The ranges of the stage's loops, by the root's axis or the reduction's label."""
        block, root, live = self._block, stage.outputs[0], {}
        if self._accumulates(stage):
            lengths = block.lengths(block.whole[root]).items()
            live = {axis: (ZERO, length) for axis, length in lengths if length}
        reduced = block.columns.get(stage.reduction, 0) if stage.reduction else 0
        column = reduced if reduced < 0 else block.columns.get(root)
        if self.ranges and column is not None:
            live[column] = self.visible[0].index, self.visible[1].index
        return live

    def _restricted(
        self, computation: Computation, stage: Stage, live: Mapping[int, tuple[Index, Index]]
    ) -> Computation:
        """Over the `live` ranges, and for a sum over blocks, adding to what is there."""
        root, old = stage.outputs[0], (computation.parallel_axes, computation.reduction_axes)
        labels = [axis for axis in self._layout(root) if root.shape[axis] > 1]
        labels += [-1 - at for at, size in enumerate(_reduced_sizes(stage.reduction)) if size > 1]
        if live:
            axes = zip(labels, (*old[0], *old[1]), strict=True)
            new = {x: LiveAxis(x.name, x.extent, *live[at]) for at, x in axes if at in live}
            parallel, reduction = ([new.get(axis, axis) for axis in each] for each in old)
            values = {axis: live_axis.index for axis, live_axis in new.items()}
            computation = computation.rewritten(parallel, reduction, values)
        if not self._accumulates(stage):
            return computation
        (target, value), *others = computation.outputs
        added = Apply(value.dtype, _combine(root), (target, value))
        total = where_live(computation.parallel_axes, added, target)
        return replace(computation, outputs=(Output(target, total), *others))


def _combine(node: Node) -> Op:
    return Op.ADD if node.op is Op.CONTRACT else Op(node.attr.combine)


def _reduced_sizes(node: Node | None) -> list[int]:
    if node is None or node.op not in (Op.REDUCE, Op.CONTRACT):
        return []
    shape = node.inputs[0].shape
    if node.op is Op.REDUCE:
        return [shape[axis] for axis in node.attr.axes]
    return [size for label, size in zip(node.attr.left, shape, strict=True) if label < 0]


def _operations(probe: Computation) -> int:
    """Those that a loop over a tile cannot hoist."""
    applied = (x for x in probe.expressions if isinstance(x, Apply) and len(x.axes) > 1)
    return sum(SLOW_OPS[each.op].weight if each.op in SLOW_OPS else 1 for each in applied)


def _is_dense(value: object) -> bool:
    if not isinstance(value, Element):
        return False
    first = value.index.substitute({x: ZERO for x in value.index.variables if x not in value.axes})
    return first.high - first.low < volume(value.axes)
