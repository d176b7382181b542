"""GEMM tiling on a CPU: a contraction's axes as batch, M, N and K, and their cache blocks."""

from __future__ import annotations

import functools
import itertools
import math
from dataclasses import dataclass, replace

from zyxc.kernel.cpu.target import Target, load_balance, stride_along
from zyxc.kernel.dot_instructions import WORD, Dot
from zyxc.kernel.emitter import Emitter
from zyxc.kernel.ir.computation import Computation, Element, Expression, Guarded, Reduce, walk
from zyxc.kernel.ir.index import Index, LiveAxis, Parameter, Variable, ceil_div, volume
from zyxc.kernel.loop_nests import Blocks, Span, live_count, live_range
from zyxc.kernel.template import Schedule

# Values of the schedule key `divide`: what threads split when the batch is too small for them.
SPLIT_M, SPLIT_N, SPLIT_K = range(3)
# Values of the schedule key `pack`: when B is packed into panels.
UNPACKED, PER_BLOCK, UP_FRONT = range(3)
_GROUP_ROWS = 48
_SLACK = 6  # A block may be wider by this part, rather than leave a sliver for another.


def elements_of(operand: Expression) -> list[Element]:
    return [part for part in walk([operand]) if isinstance(part, Element)]


def max_stride(operand: Expression, axis: Variable) -> float:
    """The largest stride along `axis` among the operand's loads; infinite if one varies."""
    strides = [stride_along(element, axis) for element in elements_of(operand)]
    return max((math.inf if stride is None else abs(stride) for stride in strides), default=0)


@dataclass(frozen=True)
class GemmView:
    """A contraction as A[M, K] @ B[K, N]. A's elements are broadcast; B is loaded in vectors."""

    reduction: Reduce
    a: Expression
    b: Expression
    batch_axes: list[Variable]
    m_axes: list[Variable]
    n_axis: Variable
    k_axes: list[Variable]
    is_c_transposed: bool  # The results are contiguous along M, so the epilogue's vectors are too.
    dot: Dot | None = None  # With one, `a` and `b` are the narrow operands.

    @classmethod
    def along(cls, computation: Computation, n_axis: Variable) -> GemmView | None:
        """The view that vectorizes `n_axis`, or None if either operand is then no matrix."""
        (reduction,), parallel = computation.reductions, computation.parallel_axes
        a, b = sorted(reduction.factors, key=lambda factor: n_axis in factor.axes)
        m_axes = [axis for axis in parallel if axis not in b.axes]
        if n_axis not in b.axes - a.axes or not m_axes:
            return None
        m_axes.sort(key=lambda axis: -max_stride(a, axis))
        while any(isinstance(axis, LiveAxis) and not axis.start.high for axis in m_axes[1:]):
            del m_axes[0]  # Rows are numbered without holes, so this becomes a batch axis.
        k_axes = sorted(computation.reduction_axes, key=lambda axis: -max_stride(a, axis))
        if [max_stride(b, axis) for axis in k_axes[-2:]] == [1, 0]:
            k_axes[-2:] = reversed(k_axes[-2:])  # The last one picks a field of B's packed bytes.
        batch_axes = [axis for axis in parallel if axis not in (*m_axes, n_axis)]
        batch_axes.sort(key=lambda axis: axis not in a.axes)
        is_c_transposed = list(map(type, m_axes)) == [Variable] and all(
            stride_along(target, m_axes[0]) == 1 for target, _ in computation.outputs
        )
        return cls(reduction, a, b, batch_axes, m_axes, n_axis, k_axes, is_c_transposed)

    def using(self, dot: Dot) -> GemmView:
        return replace(self, a=dot.a, b=dot.b, dot=dot)

    @functools.cached_property
    def mnk(self) -> tuple[int, int, int]:
        return volume(self.m_axes), self.n_axis.extent, volume(self.k_axes)

    @property
    def per_word(self) -> int:
        """The steps of the innermost K axis that one multiply-add instruction covers."""
        return WORD.itemsize // self.a.dtype.itemsize if self.dot else 1

    @property
    def k_words(self) -> list[int]:
        """The extents of the K axes, with the innermost counted in words."""
        *outer, innermost = (axis.extent for axis in self.k_axes)
        return [*outer, ceil_div(innermost, self.per_word)]

    @property
    def k_padded(self) -> list[int]:
        """The extents of the K axes, with the innermost in whole words."""
        *outer, words = self.k_words
        return [*outer, words * self.per_word]

    @property
    def can_read_a_unpacked(self) -> bool:
        a = self.a
        return isinstance(a, Element) and (not self.dot or stride_along(a, self.k_axes[-1]) == 1)

    @functools.cached_property
    def can_read_b_unpacked(self) -> bool:
        return isinstance(self.b, Element) and max_stride(self.b, self.n_axis) == 1

    @functools.cached_property
    def is_b_invariant(self) -> bool:
        elements = elements_of(self.b)
        variables = (
            x for each in walk([self.b]) for index in each.indices for x in index.variables
        )
        is_static = not any(isinstance(each, LiveAxis | Parameter) for each in variables)
        return is_static and bool(elements) and all(each.buffer.is_invariant for each in elements)

    @functools.cached_property
    def is_b_transposed(self) -> bool:
        """Whether B is contiguous along K and not N, so that packing has to transpose it."""
        return max_stride(self.b, self.n_axis) > 1 == max_stride(self.b, self.k_axes[-1])

    @functools.cached_property
    def is_k_outermost(self) -> bool:
        """In both operands' layouts, as in a weight's gradient, which sums over the batch."""
        return all(
            max_stride(operand, self.k_axes[0]) > max_stride(operand, axis)
            for operand, axis in ((self.a, self.m_axes[0]), (self.b, self.n_axis))
        )

    @functools.cached_property
    def is_a_transposed(self) -> bool:
        """Whether A is contiguous along M and not K."""
        return max_stride(self.a, self.k_axes[-1]) > 1 == max_stride(self.a, self.m_axes[-1])


def streamed_by_epilogue(computation: Computation, view: GemmView) -> list[Element]:
    """The matrices that it reads or writes a row at a time."""
    values = walk((x.value for x in computation.outputs), lambda x: isinstance(x, Reduce | Guarded))
    targets = (output.target for output in computation.outputs)
    return [
        each
        for each in (*(x for x in values if isinstance(x, Element)), *targets)
        if not each.parts and stride_along(each, view.n_axis) == 1 and each.axes >= {*view.m_axes}
    ]


class Tiling:
    """A task is one M block by one N block, summed a K block at a time in `mr` × `nr` tiles."""

    def __init__(self, view: GemmView, schedule: Schedule, target: Target, lanes: int) -> None:
        self.view, self.schedule, self.target, self.lanes = view, schedule, target, lanes
        self.mr, self.nr = schedule["rows"], schedule["vectors"] * lanes
        threads, divide, batch = schedule["threads"], schedule["divide"], volume(view.batch_axes)

        # The K axis numbered `cut` is split into `k_chunks`. A K block has the later axes whole.
        k_axes, words, cut = view.k_axes, view.k_words, 0
        while cut + 1 < len(k_axes) and math.prod(words[cut + 1 :]) > schedule["depth"]:
            cut += 1
        count = ceil_div(words[cut], schedule["depth"] // math.prod(words[cut + 1 :]))
        splits = threads if divide == SPLIT_K else 1
        count = ceil_div(count, splits) * splits if cut == 0 else count
        self.cut = cut
        multiple, per_word = (lanes, view.per_word) if cut + 1 == len(k_axes) else (1, 1)
        live, group = live_range(k_axes[cut]), splits if cut == 0 else 1
        self.k_chunks = Blocks.even(k_axes[cut].extent, count, multiple * per_word, live, group)
        self.kc = self.k_chunks.size // per_word * math.prod(words[cut + 1 :])  # words in a K block
        self.k_block = Variable("k", volume(k_axes[:cut]) * self.k_chunks.number)
        self.k_splits = min(splits, self.k_block.extent)  # the threads of a split-K, or 1
        self.accumulates_in_memory = self.k_block.extent > self.k_splits
        self.transposes_c = view.is_c_transposed and self.k_splits == 1
        self.m_step = math.lcm(self.mr, lanes) if self.transposes_c else self.mr

        # An M block needs a bound only if its partial sums are stored between K blocks.
        m, n, _ = view.mnk
        m_count = ceil_div(m, schedule["height"]) if self.accumulates_in_memory else 1
        width = max(schedule["width"], self.nr)
        counts = [m_count, ceil_div(n, width + width // _SLACK // self.nr * self.nr)]
        tiles = ceil_div(m, self.m_step), ceil_div(n, self.nr)
        # Sizes that vary may leave just one block, or one matrix of the batch.
        lives = live_range(view.m_axes[0], volume(view.m_axes[1:])), live_range(view.n_axis)
        sure = volume(axis for axis in view.batch_axes if not isinstance(axis, LiveAxis))
        groups = [1, 1]
        if (
            divide != SPLIT_K
            and (any(lives) or sure < batch)
            and load_balance(sure, threads) < 0.97
        ):
            groups[divide] = min(threads, tiles[divide])
            counts[divide] += -counts[divide] % groups[divide]
        while divide != SPLIT_K and load_balance(batch * counts[divide], threads) < 0.97:
            if counts[divide] >= tiles[divide]:  # Every tile is a task, so the other is split too.
                counts[1 - divide] = max(
                    counts[1 - divide], ceil_div(threads, batch * tiles[divide])
                )
                break
            counts[divide] += 1
        self.m_blocks = Blocks.even(
            m, counts[SPLIT_M], self.m_step, lives[SPLIT_M], groups[SPLIT_M]
        )
        self.n_blocks = Blocks.even(n, counts[SPLIT_N], self.nr, lives[SPLIT_N], groups[SPLIT_N])
        self.m_block = Variable("m", self.m_blocks.number)
        self.n_block = Variable("n", self.n_blocks.number)
        self.tasks = self.k_splits * batch * self.m_blocks.number * self.n_blocks.number

    @property
    def group_rows(self) -> int:
        """A transposed A or C is handled for a group of tiles at once, to use whole cache lines."""
        if self.transposes_c or (self.schedule["stage"] and self.view.is_a_transposed):
            return ceil_div(min(_GROUP_ROWS, self.m_blocks.size), self.m_step) * self.m_step
        return self.m_blocks.size

    def m_span(self, emitter: Emitter) -> Span:
        return self.m_blocks.span(emitter.builder, emitter.axes[self.m_block])

    def n_span(self, emitter: Emitter) -> Span:
        return self.n_blocks.span(emitter.builder, emitter.axes[self.n_block])

    @property
    def live_blocks(self) -> dict[Variable, Index]:
        """How many blocks of M, N and K there are at the present sizes."""
        k_blocks, outermost = self.k_chunks.live_number, self.view.k_axes[0]
        if self.cut:
            steps = live_count(outermost) * (self.k_block.extent // outermost.extent)
            k_blocks = steps.clamped(self.k_splits, self.k_block.extent)
        m_blocks, n_blocks = self.m_blocks.live_number, self.n_blocks.live_number
        return {self.m_block: m_blocks, self.n_block: n_blocks, self.k_block: k_blocks}

    @property
    def utilization(self) -> float:
        """The fraction of the threads' time that the tasks fill."""
        threads, blocks = self.schedule["threads"], self.k_block.extent
        outer, inner = (
            [min(cut.size, cut.extent - start) for start in range(0, cut.extent, cut.size)]
            for cut in (self.m_blocks, self.n_blocks)
        )
        if self.schedule["divide"] == SPLIT_N:
            outer, inner = inner, outer
        if self.k_splits > 1:
            steps = self.k_chunks.extent * volume(self.view.k_axes[: self.cut])
            return steps / (threads * ceil_div(blocks, self.k_splits) * self.k_chunks.size)
        if self.tasks > 64 * threads:
            return 1.0
        sizes = [one * other for one in outer for other in inner] * volume(self.view.batch_axes)
        ends = [len(sizes) * part // threads for part in range(threads + 1)]
        fullest = max(sum(sizes[start:stop]) for start, stop in itertools.pairwise(ends))
        return sum(sizes) / (threads * fullest)
