"""Packing a CPU GEMM's operands A and B, and loading them, packed or not, in the microkernel."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

from zyxc.graph.host.memory import CACHE_LINE
from zyxc.kernel.cpu.tiling import PER_BLOCK, SPLIT_M, UP_FRONT, Tiling, elements_of, max_stride
from zyxc.kernel.dot_instructions import WORD, narrow_source, pack_word
from zyxc.kernel.emitter import Emitter
from zyxc.kernel.ir.builder import Builder
from zyxc.kernel.ir.computation import Element, Expression
from zyxc.kernel.ir.index import (
    ZERO,
    Index,
    Variable,
    ceil_div,
    fixed,
    flatten,
    ravel,
    unflatten,
    unravel,
    volume,
)
from zyxc.kernel.ir.loops import Access, Buffer, Function, Space, Value
from zyxc.kernel.loop_nests import Span, live_range, loop_nest, per_vector, tasks
from zyxc.kernel.template import LoopModule

_MOST_PREFETCHES = 4  # in a step of the microkernel
# The blocks in which B is packed up front.
_PACKER = {"rows": 1, "vectors": 1, "height": 1 << 40, "width": 128, "depth": 512}
_PACKER |= {"threads": 1, "divide": SPLIT_M}

# The steps of K that one multiply-add covers: one, or all those in a dot instruction's word.
Word: TypeAlias = Sequence[Emitter]


class KBlock:
    """The loops over one K block, for an emitter that has a value for `tiling.k_block`."""

    def __init__(self, emitter: Emitter, tiling: Tiling) -> None:
        k_axes, chunk = tiling.view.k_axes, Variable("chunk", tiling.k_chunks.number)
        outer = unravel(emitter.axes[tiling.k_block], [*k_axes[: tiling.cut], chunk])
        self.emitter = emitter.at(outer)
        self._cut, *self._inner = k_axes[tiling.cut :]
        self._span = tiling.k_chunks.span(emitter.builder, outer[chunk])
        self._is_live = [
            margin
            for axis, at in outer.items()
            if (live := live_range(axis))
            for margin in (at - live[0], live[1] - at - 1)
        ]
        if tiling.cut and (chunks := tiling.k_chunks.live_number).terms:
            self._is_live.append(chunks - outer[chunk] - 1)
        self._step = Variable("k", tiling.k_chunks.size)
        self._view = tiling.view
        self._extents = [axis.extent for axis in (self._step, *self._inner)]
        self._extents[-1] += -self._extents[-1] % tiling.view.per_word
        corner = [
            *(outer[x] for x in k_axes[: tiling.cut]),
            self._span.start,
            *[ZERO] * len(self._inner),
        ]
        self.first_word = flatten(corner, tiling.view.k_padded) // tiling.view.per_word

    def offset(self, emitter: Emitter) -> Index:
        """How many steps into the block `emitter` is, with partial words padded."""
        steps = [axis.index for axis in (self._step, *self._inner)]
        return flatten(steps, self._extents).substitute(emitter.axes)

    def word_offset(self, emitter: Emitter) -> Index:
        return self.offset(emitter) // self._view.per_word

    def value(self, word: Word, operand: Expression) -> Value:
        """The values of `operand` at the steps of `word`, as one operand of a multiply-add."""
        return self.joined([step.value(operand) for step in word])

    def joined(self, values: Sequence[Value]) -> Value:
        return pack_word(self.emitter.builder, values) if self._view.dot else values[0]

    def vectors(
        self, word: Word, operand: Expression, axes: Sequence[Variable], start: Index, count: int
    ) -> Iterator[Value]:
        """`value` for `count` elements along `axes`, a vector at a time."""
        for steps in zip(*(per_vector(step, axes, start, count) for step in word), strict=True):
            yield word[0].builder.splat(self.value(steps, operand), word[0].lanes)

    def _at_step(self, emitter: Emitter, k: Index) -> Emitter:
        return emitter.at({self._step: k, self._cut: self._span.start + k})

    def at(self, emitter: Emitter, offset: Index) -> Emitter:
        """`emitter` at `offset` along the innermost K axis."""
        if self._inner:
            return emitter.at({self._inner[-1]: offset})
        return self._at_step(emitter, offset)

    def along(self, emitter: Emitter, offset: Index, count: int) -> Emitter:
        """`at`, for `count` steps in the lanes of a vector."""
        lane = Variable("lane", count)
        vectorized = self.at(emitter, offset + lane.index)
        vectorized.lane = lane
        return vectorized

    def _outer_loops(self, emitter: Emitter) -> Iterator[tuple[Emitter, Span]]:
        for _ in emitter.builder.when(*self._is_live):
            if not self._inner:
                yield emitter, self._span
                continue
            *middle, innermost = self._inner
            for step, _ in self._span.strips(emitter.builder, "k", 1):
                for outer in loop_nest(self._at_step(emitter, step), middle):
                    yield outer, Span.whole(innermost.extent, live_range(innermost))

    def words(self, emitter: Emitter, unroll: int = 1) -> Iterator[Word]:
        for outer, span in self._outer_loops(emitter):
            for offset, count in span.strips(emitter.builder, "k", self._view.per_word, unroll):
                yield [self.at(outer, offset + step) for step in range(count)]

    def words_in_parts(
        self, emitter: Emitter, unroll: int, parts: int, before: Callable[[Index], None]
    ) -> Iterator[Word]:
        """`words`, calling `before` with the number of each of about `parts` runs of them."""
        builder, per_word = emitter.builder, self._view.per_word
        size = max(1, self._step.extent // parts // (unroll * per_word)) * unroll * per_word
        for outer, span in self._outer_loops(emitter):
            for run in span.blocks(builder, "run", size):
                first = run.start - span.start
                before(first // size)
                for offset, count in run.strips(builder, "k", per_word, unroll):
                    yield [self.at(outer, first + offset + step) for step in range(count)]

    def strips(self, emitter: Emitter) -> Iterator[tuple[Emitter, Index, int]]:
        """The same steps, as an offset and a count along the innermost axis, a vector at a time."""
        for outer, span in self._outer_loops(emitter):
            for offset, count in span.strips(emitter.builder, "k", emitter.lanes):
                yield outer, offset, count


class OperandB:
    """The operand that is loaded in vectors.

    A block is packed into panels of KC × NR. Packed up front, all of B is in strips of K by one
    vector, whatever the schedule, so that plans for different sizes can share a packed weight.
    """

    def __init__(self, tiling: Tiling, builder: Builder, module: LoopModule) -> None:
        self._tiling = tiling
        view, pack, lanes = tiling.view, tiling.schedule["pack"], tiling.lanes
        self._is_whole = pack == UP_FRONT
        self._panels = None
        # Weights come from main memory, so they stay narrow even if the microkernel must widen.
        narrow = narrow_source(view.b) if self._is_whole and view.is_b_invariant else None
        self._packed = narrow or view.b
        dtype = WORD if view.dot else self._packed.dtype
        # An odd number of cache lines, so that the strips fall in different cache sets.
        per_line = max(1, CACHE_LINE // (lanes * dtype.itemsize))
        self._strip_words = (ceil_div(math.prod(view.k_words), per_line) | 1) * per_line
        self._matrix_size = ceil_div(view.n_axis.extent, lanes) * lanes * self._strip_words
        self._batch_axes = [axis for axis in view.batch_axes if axis in view.b.axes]
        if pack == PER_BLOCK:
            self._panels = builder.local("panels", dtype, tiling.n_blocks.size * tiling.kc)
        elif self._is_whole:
            size = volume(self._batch_axes) * self._matrix_size
            self._panels = Buffer("panels", dtype, size, Space.WORKSPACE, view.is_b_invariant)
            module.workspaces.append(self._panels)
            module.functions.append(self._packer(self._panels))

    def _packer(self, panels: Buffer) -> Function:
        view, target, lanes = self._tiling.view, self._tiling.target, self._tiling.lanes
        tiling = Tiling(view, _PACKER, target, lanes)
        threads = self._tiling.schedule["threads"]
        if view.is_b_invariant:
            threads = target.threads if panels.nbytes > target.level1_bytes else 1
        builder = Builder(threads, view.is_b_invariant)
        blocks = [*self._batch_axes, tiling.n_block, tiling.k_block]
        with tasks(builder, blocks, tiling.live_blocks) as task:
            self._pack(tiling, KBlock(Emitter(builder, lanes, task), tiling), panels)
        return builder.function

    def pack_block(self, block: KBlock) -> None:
        if self._panels and not self._is_whole:
            self._pack(self._tiling, block, self._panels)

    def _in_strips(self, emitter: Emitter, n: Index, word: Index) -> Index:
        matrix = ravel(self._batch_axes).substitute(emitter.axes) * self._matrix_size
        return matrix + n * self._strip_words + word * self._tiling.lanes

    def _index(self, block: KBlock, step: Emitter, n: Index, panel: Index, offset: Index) -> Index:
        """Of the vector at `offset` in the panel at `panel` in the block that starts at `n`."""
        word, tiling = block.word_offset(step), self._tiling
        if self._is_whole:
            return self._in_strips(step, n + panel + offset, block.first_word + word)
        return panel * tiling.kc + word * tiling.nr + offset

    def _pack(self, tiling: Tiling, block: KBlock, panels: Buffer) -> None:
        emitter = block.emitter
        builder, view, lanes = emitter.builder, tiling.view, tiling.lanes
        n_span = tiling.n_span(emitter)

        def store(value: Value, step: Emitter, n_offset: Index, offset: Index) -> None:
            index = self._index(block, step, n_span.start, n_offset, offset)
            builder.store(Access(panels, index, lanes), builder.splat(value, lanes))

        if not view.is_b_transposed:
            for word in block.words(emitter):
                for n_offset, width in n_span.strips(builder, "panel", tiling.nr):
                    n = n_span.start + n_offset
                    values = block.vectors(word, self._packed, [view.n_axis], n, width)
                    for at, value in enumerate(values):
                        store(value, word[0], n_offset, fixed(at * lanes))
            return
        for n_offset, width in n_span.strips(builder, "panel", tiling.nr):
            for offset, count in Span.whole(width).strips(builder, "vector", lanes):
                n = n_span.start + n_offset + offset
                for outer, first, length in block.strips(emitter):
                    columns = (outer.at({view.n_axis: n + at}) for at in range(count))
                    rows = [block.along(x, first, length).vector(self._packed) for x in columns]
                    rows += [builder.constant(0, self._packed.dtype, lanes)] * (lanes - count)
                    steps = builder.transpose(rows)[:length]
                    for at in range(0, length, view.per_word):
                        value = block.joined(steps[at : at + view.per_word])
                        store(value, block.at(outer, first + at), n_offset, offset)

    def read(self, block: KBlock, word: Word, n_offset: Index, width: int) -> list[Value]:
        view, lanes, step = self._tiling.view, self._tiling.lanes, word[0]
        n = self._tiling.n_span(block.emitter).start
        if not self._panels:
            return list(block.vectors(word, view.b, [view.n_axis], n + n_offset, width))
        indices = (self._index(block, step, n, n_offset, fixed(x)) for x in range(0, width, lanes))
        values = [step.builder.load(Access(self._panels, at, lanes), lanes) for at in indices]
        return values if view.dot else [step.builder.cast(x, view.reduction.dtype) for x in values]

    def prefetch_next_block(
        self, block: KBlock, step: Emitter, m_offset: Index, n_offset: Index
    ) -> None:
        """Weights come from main memory, so each row of tiles prefetches part of the next block.

        A panel's share of it is some runs along K, which are dealt out to the rows of tiles.
        """
        tiling, view = self._tiling, self._tiling.view
        source = max(elements_of(view.b), key=lambda each: each.buffer.nbytes, default=None)
        buffer = self._panels if self._is_whole else self._panels and source and source.buffer
        if not (buffer and source) or buffer.nbytes <= tiling.target.level2_bytes:
            return
        if not self._is_whole and (source.parts or max_stride(source, view.n_axis) == math.inf):
            return
        run_width = 1 if view.is_b_transposed and not self._is_whole else tiling.lanes
        runs, tile = tiling.nr // run_width, m_offset // tiling.mr
        tiles = ceil_div(tiling.m_blocks.size // (2 if tiling.m_blocks.live else 1), tiling.mr)
        sharing = 1 << max(0, (tiles // runs).bit_length() - 1)  # tiles that prefetch one run
        count = min(ceil_div(runs, max(tiles, 1)), _MOST_PREFETCHES)
        following, blocks = block.emitter.axes[tiling.k_block] + 1, tiling.k_block.extent
        start = KBlock(block.emitter.at({tiling.k_block: following % blocks}), tiling).first_word
        word = start + (tile % sharing * tiling.kc + block.word_offset(step)) // sharing
        n = tiling.n_span(block.emitter).start + following // blocks * tiling.n_blocks.size
        for run in range(count):
            at = n + n_offset + (tile // sharing * count + run) * run_width
            if self._is_whole:
                step.builder.prefetch(buffer, self._in_strips(step, at, word))
            else:
                k = dict(
                    zip(view.k_axes, unflatten(word * view.per_word, view.k_padded), strict=True)
                )
                step.builder.prefetch(
                    buffer, source.index.substitute({**step.axes, **k, view.n_axis: at})
                )


class OperandA:
    """The operand whose elements are broadcast, one for each row of a register tile."""

    def __init__(self, tiling: Tiling, builder: Builder) -> None:
        self._tiling = tiling
        view, is_packed = tiling.view, bool(tiling.schedule["stage"])
        self._is_transposed = is_packed and view.is_a_transposed
        dtype = WORD if view.dot and self._is_transposed else view.a.dtype
        # A transposed A is packed a group of tiles at a time, and any other a tile at a time.
        tiles = tiling.group_rows // tiling.mr
        # An odd number of cache lines, so that the packed strips fall in different cache sets.
        line = CACHE_LINE // dtype.itemsize
        strip = tiling.kc * (tiling.mr if self._is_transposed else view.per_word)
        self._pitch = (ceil_div(strip + tiling.lanes, line) | 1) * line
        size = self._pitch * (tiles if self._is_transposed else tiling.mr)
        self._packed = builder.local("staged", dtype, size) if is_packed else None

    def pack_group(self, block: KBlock, group: Span) -> None:
        """Stores whole vectors: lanes past one step of K are overwritten by the next step."""
        if not (self._packed and self._is_transposed):
            return
        tiling, view, builder = self._tiling, self._tiling.view, block.emitter.builder
        for word in block.words(block.emitter):
            for m_offset, height in group.strips(builder, "row", tiling.mr):
                values = block.vectors(word, view.a, view.m_axes, group.start + m_offset, height)
                for at, value in enumerate(values):
                    index = self._index(block, word[0], m_offset, fixed(at * tiling.lanes))
                    builder.store(Access(self._packed, index, tiling.lanes), value)

    def pack_tile(self, block: KBlock, m: Index, height: int) -> None:
        if not self._packed or self._is_transposed:
            return
        view, builder = self._tiling.view, block.emitter.builder
        with builder.loop("row", height) as row:
            at_row = block.emitter.at(unravel(m + row, view.m_axes))
            for outer, offset, count in block.strips(at_row):
                source = block.along(outer, offset, count)
                index = self._index(block, block.at(outer, offset), m, row)
                value = source.vector(view.a)
                if count % view.per_word:  # The rest of the last word is multiplied too.
                    value = source.mask(value, builder.constant(0, value.dtype))
                builder.store(Access(self._packed, index, outer.lanes), value)

    def _index(self, block: KBlock, step: Emitter, m_offset: Index, row: Index) -> Index:
        mr = self._tiling.mr
        if self._is_transposed:
            return m_offset // mr * self._pitch + block.word_offset(step) * mr + row
        return row * self._pitch + block.offset(step)

    def prefetch_next_tile(self, step: Emitter, m: Index, n_offset: Index) -> None:
        """Only a tile's first panel would read a large A, so all prefetch the next tile's rows."""
        tiling, view, a = self._tiling, self._tiling.view, self._tiling.view.a
        count = ceil_div(tiling.mr, tiling.n_blocks.size // tiling.nr)
        if self._packed or not (view.is_c_transposed and isinstance(a, Element)) or a.parts:
            return
        # Looking up where a row beyond the last one is would read out of bounds.
        is_regular = (
            max_stride(a, view.m_axes[0]) < math.inf and max_stride(a, view.k_axes[-1]) == 1
        )
        if (
            is_regular
            and count <= _MOST_PREFETCHES
            and a.buffer.nbytes > tiling.target.level2_bytes
        ):
            first = m + tiling.mr + n_offset // tiling.nr * count
            for row in range(count):
                at = step.at({view.m_axes[0]: first + row})
                step.builder.prefetch(a.buffer, at.address(a))

    def read(self, block: KBlock, word: Word, group: Span, m_offset: Index, row: int) -> Value:
        """The element or word for `row` of the tile that starts `m_offset` rows into `group`."""
        view, builder = self._tiling.view, word[0].builder
        if self._packed:
            index = self._index(block, word[0], m_offset, fixed(row))
            if view.dot and not self._is_transposed:
                return builder.load_words(Access(self._packed, index, view.per_word))
            return builder.load(Access(self._packed, index))
        a = view.a
        assert isinstance(a, Element)
        word = [step.at(unravel(group.start + m_offset + row, view.m_axes)) for step in word]
        if view.dot and len(word) == view.per_word:
            return builder.load_words(Access(a.buffer, word[0].address(a), view.per_word))
        return block.value(word, a)
