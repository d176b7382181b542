"""Attention on a GPU, with an online softmax: scores exist only for one block at a time."""

import math
from collections.abc import Sequence
from typing import Any

from zyxc import Kernel
from zyxc.kernel.gpu.target import GpuTarget, Load
from zyxc.rewrites.attention.blocks import ACROSS, DOWN, Blocks, block_sizes
from zyxc.rewrites.attention.operands import Mask, Matrix, Variant

_FIRST_POINT = 2, 64
_SOFTMAX_OPERATIONS = 30


def has_room(match: Any) -> bool:
    return block_sizes(match, *_FIRST_POINT) is not None


def seconds(variant: Variant, match: Any) -> float:
    q, k, v = (each.shape for each in match.inputs[:3])
    (*heads, queries, width), keys, is_backward = q, k[-2], len(match.outputs) > 1
    rows, columns = block_sizes(match, *_FIRST_POINT) or (1, 1)
    ends = range(rows, queries + rows, rows)
    reaches = (min(end, keys) if variant.mask is Mask.CAUSAL else keys for end in ends)
    groups = math.prod(k[:-2]) if is_backward else math.prod(heads) * len(ends)
    turns = math.prod(heads) * sum(math.ceil(reach / columns) for reach in reaches) / groups
    depth = 4 * width + 3 * v[-1] if is_backward else width + v[-1]
    # Each multiply-add needs about one load from the group's memory.
    work = 2 * depth * rows * columns / (DOWN * ACROSS) + _SOFTMAX_OPERATIONS * columns / 4
    traffic = sum(each.nbytes for each in (*match.inputs, *match.outputs))
    load = Load(groups, DOWN * ACROSS, turns * work, turns * (2 + 2 * is_backward), traffic)
    return GpuTarget(match.units, match.threads, match.local_bytes, 1).seconds(load)


def forward(variant: Variant, match: Any, vectors: int, keys_per_block: int) -> Kernel:
    """A group takes one block of queries."""
    blocks = Blocks(match, variant, vectors, keys_per_block)
    kernel, rows, columns = blocks.kernel, blocks.rows, blocks.columns
    queries, weights = blocks.local(rows, blocks.width), blocks.local(rows, columns)
    staged = blocks.local(columns, max(blocks.width, blocks.value_width))  # keys, then values
    peaks, totals, fades = (kernel.local(rows) for _ in range(3))
    for *head, block in kernel.groups(*blocks.heads, math.ceil(blocks.queries / rows)):
        q, k, v, result = (blocks.matrix(x, head) for x in (*blocks.inputs[:3], *blocks.outputs))
        first = block * rows
        stop = blocks.stop(first, blocks.may_skip([v]))
        for _ in blocks.threads():
            blocks.stage(queries, q, first)
            for row in blocks.own_row():
                peaks[row], totals[row] = -math.inf, 0.0
            mixed = blocks.zeros(rows, blocks.value_width)
            for start in kernel.range(0, stop, columns):
                blocks.stage(staged, k, start)
                kernel.barrier()
                for row, key, product in blocks.pairs(queries, staged, blocks.width):
                    weights[row, key] = blocks.score(product, head, first + row, start + key)
                kernel.barrier()
                blocks.stage(staged, v, start)
                for row in blocks.own_row():
                    shift, fades[row] = blocks.raise_peak(weights, row, peaks)
                    total = kernel.variable(0.0)
                    for key in kernel.range(columns):
                        weights[row, key] = power = (weights[row, key] - shift).exp()
                        total += power
                    totals[row] = kernel.fma(totals[row], fades[row], total)
                kernel.barrier()
                for row, _, total in mixed:
                    total *= fades[row]
                blocks.add_product(mixed, weights, staged, columns, blocks.value_width)
                kernel.barrier()
            for row, place, total in blocks.each_inside(mixed, result, first):
                result[place] = total * blocks.share(totals[row])
    return kernel


def backward(variant: Variant, match: Any, vectors: int, keys_per_block: int) -> Kernel:
    """A group owns one head of the keys and values, so it sums their gradients in one order."""
    blocks = Blocks(match, variant, vectors, keys_per_block)
    kernel, owned, gradients = blocks.kernel, blocks.inputs[1].shape[:-2], _Gradients(blocks)
    sharers = blocks.heads[-1] // owned[-1]
    for *batch, owner, _ in kernel.groups(*owned, 1):
        for _ in blocks.threads():
            for gradient in (Matrix(array, (*batch, owner)) for array in blocks.outputs[1:]):
                for cell in blocks.cells(*gradient.shape):
                    gradient[cell] = 0.0
        for head in kernel.range(owner * sharers, (owner + 1) * sharers):
            gradients.add_head((*batch, head))
    return kernel


class _Gradients:
    """Each block of queries goes through the keys twice: for its sums, then for the gradients."""

    def __init__(self, blocks: Blocks) -> None:
        self._blocks, rows, columns = blocks, blocks.rows, blocks.columns
        self._queries, self._keys = (blocks.local(n, blocks.width) for n in (rows, columns))
        self._upstream, self._values = (
            blocks.local(n, blocks.value_width) for n in (rows, columns)
        )
        # Slopes are the gradients of the weights, and `means` their mean under those weights.
        self._weights, self._slopes = blocks.local(rows, columns), blocks.local(rows, columns)
        self._peaks, self._totals, self._means = (blocks.kernel.local(rows) for _ in range(3))

    def add_head(self, head: Sequence[Any]) -> None:
        blocks, kernel = self._blocks, self._blocks.kernel
        q, k, v, g = (blocks.matrix(x, head) for x in (*blocks.inputs[:3], blocks.inputs[-1]))
        q_gradient, k_gradient, v_gradient = (blocks.matrix(x, head) for x in blocks.outputs)
        may_skip = blocks.may_skip([q, k, v, g])
        for first in kernel.range(0, blocks.queries, blocks.rows):
            stop = blocks.stop(first, may_skip)
            for _ in blocks.threads():
                blocks.stage(self._queries, q, first)
                blocks.stage(self._upstream, g, first)
                for row in blocks.own_row():
                    self._peaks[row], self._totals[row], self._means[row] = -math.inf, 0.0, 0.0
                for start in kernel.range(0, stop, blocks.columns):
                    self._score(head, first, k, v, start)
                    self._add_to_sums()
                gathered = blocks.zeros(blocks.rows, blocks.width)
                for start in kernel.range(0, stop, blocks.columns):
                    self._score(head, first, k, v, start)
                    self._normalize(head, first, start)
                    blocks.add_product(
                        gathered, self._slopes, self._keys, blocks.columns, blocks.width
                    )
                    self._add_for_keys(v_gradient, self._weights, self._upstream, start)
                    self._add_for_keys(k_gradient, self._slopes, self._queries, start)
                    kernel.barrier()
                for _, place, total in blocks.each_inside(gathered, q_gradient, first):
                    q_gradient[place] = total

    def _score(self, head: Sequence[Any], first: Any, k: Matrix, v: Matrix, start: Any) -> None:
        blocks, kernel = self._blocks, self._blocks.kernel
        blocks.stage(self._keys, k, start)
        blocks.stage(self._values, v, start)
        kernel.barrier()
        for row, key, product in blocks.pairs(self._queries, self._keys, blocks.width):
            self._weights[row, key] = blocks.score(product, head, first + row, start + key)
        for row, key, slope in blocks.pairs(self._upstream, self._values, blocks.value_width):
            self._slopes[row, key] = kernel.where(start + key < blocks.keys, slope, 0.0)
        kernel.barrier()

    def _add_to_sums(self) -> None:
        blocks, kernel = self._blocks, self._blocks.kernel
        for row in blocks.own_row():
            shift, fade = blocks.raise_peak(self._weights, row, self._peaks)
            total, moment = kernel.variable(0.0), kernel.variable(0.0)
            for key in kernel.range(blocks.columns):
                total += (power := (self._weights[row, key] - shift).exp())
                moment.assign(kernel.fma(power, self._slopes[row, key], moment))
            self._totals[row] = kernel.fma(self._totals[row], fade, total)
            self._means[row] = kernel.fma(self._means[row], fade, moment)

    def _normalize(self, head: Sequence[Any], first: Any, start: Any) -> None:
        """Scores become weights, and slopes become the gradients of the products."""
        blocks, kernel = self._blocks, self._blocks.kernel
        for row, key in blocks.cells(blocks.rows, blocks.columns):
            share, exists = blocks.share(self._totals[row]), first + row < blocks.queries
            weight = (self._weights[row, key] - blocks.shift(self._peaks[row])).exp() * share
            slope = weight * (self._slopes[row, key] - self._means[row] * share)
            counts = exists & blocks.is_visible(head, first + row, start + key)
            self._weights[row, key] = kernel.where(exists, weight, 0.0)
            self._slopes[row, key] = kernel.where(counts, slope, 0.0) * blocks.scale
        kernel.barrier()

    def _add_for_keys(self, target: Matrix, left: Matrix, right: Matrix, start: Any) -> None:
        blocks, width = self._blocks, target.shape[1]
        for top in blocks.kernel.range(0, blocks.columns, ACROSS):
            tile, part = blocks.zeros(ACROSS, width), left.at(0, top).transposed
            blocks.add_product(tile, part, right, blocks.rows, width)
            for _, place, total in blocks.each_inside(tile, target, start + top):
                target[place] += total
