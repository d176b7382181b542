"""A 3×3 convolution by Winograd's F(2×2, 3×3): 16 multiplications for four outputs, not 36.

Each output still depends on its own window alone, so a NaN spreads no further than it would.
The larger tiles that save more do not have that property, and round far worse.
"""

from collections.abc import Callable, Iterator, Sequence

from zyxc.graph import build
from zyxc.graph.node import Node
from zyxc.graph.ops import Op
from zyxc.rewrites.rules.graph import Graph, Pair

# With fewer channels or pixels, the transforms cost more than the products save.
_MIN_CHANNELS = 24
_MIN_SIDE = 4


def winograd_convolutions(graph: Graph) -> Iterator[Pair]:
    """Each eligible convolution, paired with its Winograd equivalent."""
    for node in (*graph.nodes, *graph.others):
        if node.op is Op.CONTRACT and node.dtype.is_float and not node.dtype.is_half:
            for side in (0, 1):
                if _is_eligible(node, side):
                    yield node, _transformed(node, side)


def _is_eligible(product: Node, side: int) -> bool:
    outer, own, other = product.inputs[side], product.attr[side], product.attr[1 - side]
    if outer.op is not Op.WINDOW or (inner := outer.inputs[0]).op is not Op.WINDOW:
        return False
    axes = inner.attr.axis, outer.attr.axis
    depth = product.attr.summed_size(product.inputs[0].shape)
    filters = product.attr.free_sizes(product.shape)[1 - side]
    return (
        outer.shape[-2:] == (3, 3)
        and max(own[-2:]) < 0
        and all(window.attr.step == window.attr.dilation == 1 for window in (inner, outer))
        and axes[0] != axes[1]
        and all(own[axis] not in other and outer.shape[axis] >= _MIN_SIDE for axis in axes)
        and min(depth // 9, filters) >= _MIN_CHANNELS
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

    pixels = _transform_2d(_input_transform, _grid(tiles, len(own), len(own) + 1))
    taps = _transform_2d(_filter_transform, _grid(weights, other.index(down), other.index(across)))
    products = build.contract(
        _stacked([part for row in pixels for part in row], 0),
        ["part", *own],
        _stacked([part for row in taps for part in row], 0),
        ["part", *(label for label in other if label not in (down, across))],
        ["part", *range(len(product.shape))],
    )
    parts = _unstacked(products, 0)
    outputs = _transform_2d(
        _output_transform, [parts[start : start + 4] for start in range(0, 16, 4)]
    )
    rows, columns = (own[axis] for axis in axes)
    lines = [_interleaved(row, columns, product.shape[columns]) for row in outputs]
    return _interleaved(lines, rows, product.shape[rows])


def _input_transform(a: Node, b: Node, c: Node, d: Node) -> list[Node]:
    return [a - c, b + c, c - b, b - d]


def _filter_transform(a: Node, b: Node, c: Node) -> list[Node]:
    return [a, (a + c + b) * 0.5, (a + c - b) * 0.5, c]


def _output_transform(a: Node, b: Node, c: Node, d: Node) -> list[Node]:
    return [a + b + c, b - c - d]


def _transform_2d(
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
