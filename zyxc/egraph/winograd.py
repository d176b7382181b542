"""A 3×3 convolution by Winograd's F(2×2, 3×3): 16 multiplications for four outputs, not 36.

Each output still depends on its own window alone, so a NaN spreads no further than it would.
The larger tiles that save more do not have that property, and round far worse.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence

from zyxc.graph import build
from zyxc.graph.node import Node
from zyxc.graph.ops import Op

# With fewer channels or pixels, the transforms cost more than the products save.
_FEWEST_CHANNELS = 24
_SHORTEST_SIDE = 4


def winograd_convolutions(nodes: Iterable[Node]) -> Iterator[tuple[Node, Node]]:
    """Each convolution that it suits, with the form that equals it."""
    for node in nodes:
        if node.op is Op.CONTRACT and node.dtype.is_float and not node.dtype.is_half:
            for side in (0, 1):
                if _suits(node, side):
                    yield node, _transformed(node, side)


def _suits(product: Node, side: int) -> bool:
    outer, own, other = product.inputs[side], product.attr[side], product.attr[1 - side]
    if outer.op is not Op.WINDOW or (inner := outer.inputs[0]).op is not Op.WINDOW:
        return False
    axes = inner.attr.axis, outer.attr.axis
    depth = math.prod(size for label, size in zip(own, outer.shape, strict=True) if label < 0)
    filters = math.prod(product.shape[label] for label in other if label not in own)
    return (
        outer.shape[-2:] == (3, 3)
        and max(own[-2:]) < 0
        and all(window.attr.step == window.attr.dilation == 1 for window in (inner, outer))
        and axes[0] != axes[1]
        and all(own[axis] not in other and outer.shape[axis] >= _SHORTEST_SIDE for axis in axes)
        and min(depth // 9, filters) >= _FEWEST_CHANNELS
    )


def _transformed(product: Node, side: int) -> Node:
    windows, weights = product.inputs[side], product.inputs[1 - side]
    (*own, down, across), other = product.attr[side], product.attr[1 - side]
    axes = windows.inputs[0].attr.axis, windows.attr.axis
    tiles = windows.inputs[0].inputs[0]
    for axis in axes:
        tiles = build.pad(tiles, axis, 0, tiles.shape[axis] % 2)
    for axis in axes:
        tiles = build.window(tiles, axis, 4, step=2)

    pixels = _both_ways(_of_pixels, _grid(tiles, len(own), len(own) + 1))
    taps = _both_ways(_of_taps, _grid(weights, other.index(down), other.index(across)))
    products = build.contract(
        _stacked([part for row in pixels for part in row], 0),
        ["part", *own],
        _stacked([part for row in taps for part in row], 0),
        ["part", *(label for label in other if label not in (down, across))],
        ["part", *range(len(product.shape))],
    )
    parts = _unstacked(products, 0)
    outputs = _both_ways(_of_products, [parts[start : start + 4] for start in range(0, 16, 4)])
    rows, columns = (own[axis] for axis in axes)
    lines = [_interleaved(row, columns, product.shape[columns]) for row in outputs]
    return _interleaved(lines, rows, product.shape[rows])


def _of_pixels(a: Node, b: Node, c: Node, d: Node) -> list[Node]:
    return [a - c, b + c, c - b, b - d]


def _of_taps(a: Node, b: Node, c: Node) -> list[Node]:
    return [a, (a + c + b) * 0.5, (a + c - b) * 0.5, c]


def _of_products(a: Node, b: Node, c: Node, d: Node) -> list[Node]:
    return [a + b + c, b - c - d]


def _both_ways(
    transform: Callable[..., list[Node]], grid: Sequence[Sequence[Node]]
) -> list[list[Node]]:
    columns = [transform(*column) for column in zip(*grid, strict=True)]
    return [transform(*row) for row in zip(*columns, strict=True)]


def _grid(x: Node, down: int, across: int) -> list[list[Node]]:
    return [_unstacked(row, across - (across > down)) for row in _unstacked(x, down)]


def _unstacked(x: Node, axis: int) -> list[Node]:
    shape = x.shape[:axis] + x.shape[axis + 1 :]
    return [build.reshape(build.narrow(x, axis, at, 1), shape) for at in range(x.shape[axis])]


def _stacked(parts: Sequence[Node], axis: int) -> Node:
    shape = (*parts[0].shape[:axis], 1, *parts[0].shape[axis:])
    return build.concat([build.reshape(part, shape) for part in parts], axis)


def _interleaved(pair: Sequence[Node], axis: int, length: int) -> Node:
    shape = build.resized(pair[0].shape, axis, 2 * pair[0].shape[axis])
    return build.narrow(build.reshape(_stacked(pair, axis + 1), shape), axis, 0, length)
