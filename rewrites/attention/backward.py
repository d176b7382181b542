"""The gradients of attention. Weights are computed again, for one block of queries at a time.

A group owns one head of the keys and values, so it sums their gradients alone and in one order.
"""

import math
from collections.abc import Sequence
from typing import Any

from zyxc import Kernel
from zyxc.rewrites.attention.operands import Matrix, Variant
from zyxc.rewrites.attention.tiles import Tiles


def backward(variant: Variant, match: Any, vectors: int, keys_per_block: int) -> Kernel:
    tiles = Tiles(match, variant, vectors, keys_per_block)
    kernel, owned = tiles.kernel, tiles.inputs[1].shape[:-2]
    sharers = tiles.heads[-1] // owned[-1]
    for *batch, owner, _ in kernel.groups(*owned, 1):
        for gradient in tiles.outputs[1:]:
            tiles.clear(Matrix(gradient, (*batch, owner)))
        for head in kernel.range(owner * sharers, (owner + 1) * sharers):
            _differentiate(tiles, (*batch, head))
    return kernel


def _differentiate(tiles: Tiles, head: Sequence[Any]) -> None:
    kernel, block = tiles.kernel, tiles.block
    arrays = (*tiles.inputs[:3], tiles.inputs[-1], *tiles.outputs)
    q, k, v, g, q_gradient, k_gradient, v_gradient = (tiles.matrix(x, head) for x in arrays)
    weights, slopes = tiles.local(tiles.keys), tiles.local(tiles.keys)
    upstream, gathered = tiles.local(tiles.value_width), tiles.local(tiles.width)
    is_tame = tiles.may_hide and (
        tiles.is_tame(q) & tiles.is_tame(k) & tiles.is_tame(v) & tiles.is_tame(g)
    )
    for first in kernel.range(0, tiles.queries, block):
        tiles.begin(head, first)
        tiles.transpose_in(upstream, g)
        tiles.clear(gathered)
        stop = tiles.stop(is_tame)
        peaks = tiles.variables(-math.inf)
        tiles.scores(weights, k, 0, stop, peaks)

        # Slopes are the gradients of the weights, and `means` their mean under those weights.
        shifts, totals, means = tiles.shifts(peaks), tiles.variables(0.0), tiles.variables(0.0)
        for start, count in tiles.key_blocks(stop):
            sums = tiles.exponentiate(weights.at(start), count, shifts)
            moments = tiles.variables(0.0)
            for offset, rows in tiles.strips(tiles.keys, tiles.rows, count):
                key = start + offset
                tile = tiles.product(v.at(key), upstream, rows, tiles.value_width, block)
                for row, column, slope in tile:
                    slopes[key + row, column] = slope
                    moments[column] = kernel.fma(weights[key + row, column], slope, moments[column])
            for column in tiles.columns:
                totals[column] += sums[column]
                means[column] += moments[column]
        for column in tiles.columns:
            totals[column] = tiles.share(totals[column])
            means[column] *= totals[column]

        queries = (tiles.queries - first).clamp(0, block)
        for start, count in tiles.key_blocks(stop):
            for key in kernel.range(start, start + count):
                for column in tiles.columns:
                    weights[key, column] = weight = weights[key, column] * totals[column]
                    slope = weight * (slopes[key, column] - means[column])
                    slopes[key, column] = tiles.hidden(slope, key, column, 0.0) * tiles.scale
            for feature, rows in tiles.strips(tiles.width, tiles.rows):
                keys = k.at(start, feature).transposed
                _add_product(
                    tiles, gathered.at(feature), keys, slopes.at(start), rows, count, block
                )
            for target, left, right in ((v_gradient, weights, g), (k_gradient, slopes, q)):
                for offset, rows in tiles.strips(tiles.keys, tiles.rows, count):
                    key = start + offset
                    for feature, width in tiles.strips(target.shape[1], block):
                        operands = left.at(key), right.at(first, feature)
                        _add_product(
                            tiles, target.at(key, feature), *operands, rows, queries, width
                        )
        tiles.transpose_out(q_gradient, gathered)


def _add_product(
    tiles: Tiles, target: Matrix, left: Matrix, right: Matrix, rows: int, depth: Any, width: int
) -> None:
    for row, column, added in tiles.product(left, right, rows, depth, width):
        target[row, column] += added
