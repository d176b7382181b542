"""The loops of a CPU GEMM: the cache blocks, the register-tile microkernel and the epilogue."""

from collections.abc import Iterator, Sequence

from zyxc.graph.host.memory import CACHE_LINE
from zyxc.kernel.cpu.map_reduce import MapReduce
from zyxc.kernel.cpu.packing import KBlock, OperandA, OperandB, Word
from zyxc.kernel.cpu.target import step_cycles
from zyxc.kernel.cpu.tiling import SPLIT_N, Tiling, streamed_by_epilogue
from zyxc.kernel.emitter import Emitter
from zyxc.kernel.ir.builder import Builder
from zyxc.kernel.ir.computation import Computation, Output
from zyxc.kernel.ir.index import ZERO, Index, Variable, unravel
from zyxc.kernel.ir.loops import Access, Buffer, Value
from zyxc.kernel.loop_nests import Share, Span, per_vector, tasks
from zyxc.kernel.reductions import accumulate, split_reductions
from zyxc.kernel.template import LoopModule

# An epilogue of at most this many cycles a vector runs straight from the accumulator registers.
_CHEAP_EPILOGUE_CYCLES = 4.0


class GemmLoops:
    """Emits one GEMM under one schedule.

    for each task: an M block by an N block
        for each K block
            pack B's block into panels, each NR wide
            for each MR rows
                pack those rows of A
                for each panel: run the microkernel
                after the last K block: run the epilogue on those rows, and store them
    """

    def __init__(self, computation: Computation, tiling: Tiling, module: LoopModule) -> None:
        self._computation = computation
        self._tiling = tiling
        self._module = module
        self._outputs: Sequence[Output] = computation.outputs
        self._builder = builder = Builder(tiling.schedule["threads"])
        self._b, self._a = OperandB(tiling, builder, module), OperandA(tiling, builder)
        # Holds the accumulators between K blocks, or for an epilogue that is too long to unroll.
        self._sums = None
        cycles = step_cycles([], computation.outputs, tiling.view.n_axis, tiling.lanes)
        is_costly = cycles > _CHEAP_EPILOGUE_CYCLES and tiling.k_splits == 1
        if tiling.accumulates_in_memory or tiling.transposes_c or is_costly:
            rows = tiling.group_rows if tiling.transposes_c else tiling.mr
            rows = tiling.m_blocks.size if tiling.accumulates_in_memory else rows
            self._sums = builder.local("sums", tiling.view.reduction.dtype, rows * self._sums_pitch)

    @property
    def _sums_pitch(self) -> int:
        return self._tiling.n_blocks.size + CACHE_LINE // 4

    def emit(self) -> None:
        tiling, view, builder = self._tiling, self._tiling.view, self._builder
        part, epilogue = Variable("part", tiling.k_splits), None
        if part.extent > 1:
            order = [*view.batch_axes, *view.m_axes, view.n_axis]
            self._outputs, epilogue = split_reductions(self._computation, part, order, self._module)
        blocks = [tiling.m_block, tiling.n_block]
        if tiling.schedule["divide"] == SPLIT_N:
            blocks.reverse()
        self._module.functions.append(builder.function)
        counts = tiling.live_blocks
        with tasks(builder, [part, *view.batch_axes, *blocks], counts) as axes:
            emitter, share = Emitter(builder, tiling.lanes, axes), Share(axes[part], part.extent)
            live = (ZERO, counts[tiling.k_block]) if counts[tiling.k_block].terms else None
            first, stop = share.of_live(builder, tiling.k_block.extent, live)
            if not tiling.accumulates_in_memory:
                stop = first + 1
            with builder.loop("depth", stop, start=first) as k:
                block = KBlock(emitter.at({tiling.k_block: k}), tiling)
                for _ in builder.when(*tiling.m_span(emitter).is_live):
                    self._macrokernel(block, first - k, k + 1 - stop)
        if epilogue:
            MapReduce(epilogue, tiling.target).build_unsplit(self._module)

    def _macrokernel(self, block: KBlock, is_first: Index, is_last: Index) -> None:
        """One K block. `is_first` and `is_last` are true where they are not negative."""
        builder, tiling, emitter = self._builder, self._tiling, block.emitter
        m_span, n_span = tiling.m_span(emitter), tiling.n_span(emitter)
        half = tiling.schedule["vectors"] // 2 * tiling.lanes
        self._b.pack_block(block)
        for group in m_span.blocks(builder, "group", tiling.group_rows):
            self._a.pack_group(block, group)
            first_row = group.start - m_span.start if tiling.accumulates_in_memory else ZERO
            for m_offset, height in group.strips(builder, "row", tiling.mr):
                m = group.start + m_offset
                is_kept = tiling.accumulates_in_memory or tiling.transposes_c
                sums_row = first_row + m_offset if is_kept else ZERO
                self._a.pack_tile(block, m, height)
                for n_offset, width in n_span.strips_with_tail(builder, "panel", tiling.nr, half):
                    n = n_span.start + n_offset
                    words = self._words(block, is_last, m, height, n, width)
                    sums = self._microkernel(block, words, group, m_offset, height, n_offset, width)
                    if self._sums:
                        corner = sums_row * self._sums_pitch + n_offset
                        self._spill(sums, self._sums, corner, is_first)
                        continue
                    for row, totals in zip(self._rows(emitter, m, height), sums, strict=True):
                        vectors = per_vector(row, [tiling.view.n_axis], n, width)
                        for each, total in zip(vectors, totals, strict=True):
                            self._epilogue(each, builder.snapshot(total))
                if self._sums and not tiling.transposes_c:
                    for _ in builder.when(is_last):
                        self._epilogue_from_memory(emitter, m, height, self._sums, sums_row)
            if self._sums and tiling.transposes_c:
                for _ in builder.when(is_last):
                    self._transposed_epilogue(emitter, group, self._sums, first_row)

    def _rows(self, emitter: Emitter, m: Index, height: int) -> Iterator[Emitter]:
        return (emitter.at(unravel(m + row, self._tiling.view.m_axes)) for row in range(height))

    def _words(
        self, block: KBlock, is_last: Index, m: Index, height: int, n: Index, width: int
    ) -> Iterator[Word]:
        """The steps of K for one tile. Its epilogue's operands can arrive meanwhile, row by row."""
        builder, view, schedule = self._builder, self._tiling.view, self._tiling.schedule
        if not schedule.get("prefetch"):
            return block.words(block.emitter, schedule["unroll"])

        def prefetch(row: Index) -> None:
            for _ in builder.when(is_last, height - 1 - row):
                at_row = block.emitter.at({**unravel(m + row, view.m_axes), view.n_axis: n})
                for each in streamed_by_epilogue(self._computation, view):
                    for offset in range(0, width, CACHE_LINE // each.dtype.itemsize):
                        builder.prefetch(each.buffer, at_row.address(each) + offset)

        return block.words_in_parts(block.emitter, schedule["unroll"], height, prefetch)

    def _microkernel(
        self,
        block: KBlock,
        words: Iterator[Word],
        group: Span,
        m_offset: Index,
        height: int,
        n_offset: Index,
        width: int,
    ) -> list[list[Value]]:
        """Sums one register tile over the K block. Returns its accumulators, row by row."""
        builder, tiling = self._builder, self._tiling
        reduction, dot = tiling.view.reduction, tiling.view.dot
        zero = builder.constant(0, reduction.dtype, tiling.lanes)
        sums = [[builder.mutable(zero) for _ in range(0, width, zero.lanes)] for _ in range(height)]
        into_block = group.start + m_offset - tiling.m_span(block.emitter).start
        for word in words:
            b_vectors = self._b.read(block, word, n_offset, width)
            self._b.prefetch_next_block(block, word[0], into_block, n_offset)
            self._a.prefetch_next_tile(word[0], group.start + m_offset, n_offset)
            for row, totals in enumerate(sums):
                a = self._a.read(block, word, group, m_offset, row)
                for total, b in zip(totals, b_vectors, strict=True):
                    if dot:
                        builder.assign(total, dot.accumulate(builder, total, a, b))
                    else:
                        builder.assign(total, accumulate(builder, reduction, total, [a, b]))
        return sums

    def _spill(self, sums: list[list[Value]], to: Buffer, corner: Index, is_first: Index) -> None:
        builder, lanes = self._builder, self._tiling.lanes
        for starts in builder.branches([is_first]):
            for row, totals in enumerate(sums):
                for at, total in enumerate(totals):
                    access = Access(to, corner + (row * self._sums_pitch + at * lanes), lanes)
                    if not starts:
                        earlier = builder.load(access, lanes)
                        total = builder.apply(self._tiling.view.reduction.combine, earlier, total)
                    builder.store(access, total)

    def _epilogue_from_memory(
        self, emitter: Emitter, m: Index, height: int, sums: Buffer, sums_row: Index
    ) -> None:
        builder, view, lanes = self._builder, self._tiling.view, self._tiling.lanes
        n_span = self._tiling.n_span(emitter)
        with builder.loop("row", height) as row:
            at_row = emitter.at(unravel(m + row, view.m_axes))
            for n_offset, count in n_span.strips(builder, "column", lanes):
                access = Access(sums, (sums_row + row) * self._sums_pitch + n_offset, lanes)
                each = at_row.vectorized([view.n_axis], n_span.start + n_offset, count)
                self._epilogue(each, builder.load(access, lanes))

    def _transposed_epilogue(
        self, emitter: Emitter, group: Span, sums: Buffer, first_row: Index
    ) -> None:
        """Transposes a vector's worth of the group's columns at a time, and runs down each."""
        builder, tiling, lanes = self._builder, self._tiling, self._tiling.lanes
        view, n_span, pitch = tiling.view, tiling.n_span(emitter), tiling.group_rows
        columns = builder.local("columns", sums.dtype, lanes * pitch)
        for n_offset, count in n_span.strips(builder, "columns", lanes):
            with builder.loop("square", (group.length + (lanes - 1)) // lanes) as square:
                corner = (first_row + square * lanes) * self._sums_pitch + n_offset
                rows = (Access(sums, corner + at * self._sums_pitch, lanes) for at in range(lanes))
                turned = builder.transpose([builder.load(row, lanes) for row in rows])
                for at, values in enumerate(turned[:count]):
                    builder.store(Access(columns, square * lanes + at * pitch, lanes), values)
            with builder.loop("column", count) as column:
                at_column = emitter.at({view.n_axis: n_span.start + n_offset + column})
                for m_offset, height in group.strips(builder, "row", lanes):
                    total = builder.load(Access(columns, column * pitch + m_offset, lanes), lanes)
                    each = at_column.vectorized(view.m_axes, group.start + m_offset, height)
                    self._epilogue(each, total)

    def _epilogue(self, emitter: Emitter, total: Value) -> None:
        emitter.known[self._tiling.view.reduction] = total
        emitter.write(self._outputs)
