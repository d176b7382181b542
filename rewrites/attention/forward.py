"""Attention with an online softmax: scores exist only for one block of queries and keys."""

import math
from typing import Any

from zyxc import Kernel
from zyxc.kernel.index import ceil_div
from zyxc.rewrites.attention.operands import Matrix, Variant
from zyxc.rewrites.attention.tiles import Tiles


def forward(variant: Variant, match: Any, vectors: int, keys_per_block: int) -> Kernel:
    tiles = Tiles(match, variant, vectors, keys_per_block)
    kernel = tiles.kernel
    # The parts of a head take its blocks in turn, so that each gets its share of a triangle.
    parts = match.threads // math.gcd(match.threads, math.prod(tiles.heads))
    parts = min(parts, ceil_div(tiles.queries, tiles.block))
    for *head, part in kernel.groups(*tiles.heads, parts):
        k, v, result = (tiles.matrix(x, head) for x in (*tiles.inputs[1:3], *tiles.outputs))
        is_tame = tiles.may_hide and tiles.is_tame(v)
        for first in kernel.range(part * tiles.block, tiles.queries, parts * tiles.block):
            tiles.begin(head, first)
            _attend(tiles, k, v, result, tiles.stop(is_tame))
    return kernel


def _attend(tiles: Tiles, k: Matrix, v: Matrix, result: Matrix, stop: Any) -> None:
    kernel = tiles.kernel
    weights, mixed, shares = map(tiles.local, (tiles.keys_per_block, tiles.value_width, 1))
    tiles.clear(mixed)
    peaks, totals, fades = (tiles.variables(initial) for initial in (-math.inf, 0.0, 0.0))
    for start, count in tiles.key_blocks(stop):
        for column in tiles.columns:
            fades[column] = peaks[column]
        tiles.scores(weights, k, start, count, peaks)
        shifts = tiles.shifts(peaks)
        sums = tiles.exponentiate(weights, count, shifts)
        # What was summed under an earlier, lower peak fades to its weight under this one.
        for column in tiles.columns:
            fades[column] = (fades[column] - shifts[column]).exp()
            totals[column] = kernel.fma(totals[column], fades[column], sums[column])
        for feature, rows in tiles.strips(tiles.value_width, tiles.rows):
            values, part = v.at(start, feature).transposed, mixed.at(feature)
            for row, column, added in tiles.product(values, weights, rows, count, tiles.block):
                part[row, column] = kernel.fma(part[row, column], fades[column], added)
    for column in tiles.columns:
        shares[0, column] = tiles.share(totals[column])
    tiles.transpose_out(result, mixed, shares)
