"""Layout assignment: the order of each value's axes in memory, on which kernels must agree.

Matmuls and convolutions choose the output layout that suits their register tiles (NHWC for
convolutions). Every other value follows its operands.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence

from zyxc.graph.narrow import is_widening
from zyxc.graph.node import Node
from zyxc.graph.ops import ELEMENTWISE, VIEWS, Op
from zyxc.kernel.ir.index import strides_of
from zyxc.kernel.lower.indexing import Layout, reshape_groups

# For each axis, its stride if the value were a view of stored ones; 0 where any would do.
_Strides = tuple[int, ...]


def choose_layouts(
    values: Iterable[Node],
    row_major: Collection[Node],
    pinned: Mapping[Node, Layout],
    lanes: int = 1,
) -> dict[Node, Layout]:
    """A contraction puts a long axis innermost, if its usual one leaves a third of `lanes` idle."""
    strides: dict[Node, _Strides] = {}
    for node in values:
        if node in pinned:
            given = _strides_for(node, pinned[node])
        else:
            given = _dense(node) if node in row_major else _propagated(node, strides, lanes)
        strides[node] = tuple(
            s if size > 1 else 0 for s, size in zip(given, node.shape, strict=True)
        )
    return {node: _layout(own) for node, own in strides.items()}


def _layout(strides: _Strides) -> Layout:
    decided = iter(sorted((a for a, s in enumerate(strides) if s), key=lambda a: -strides[a]))
    return tuple(next(decided) if stride else axis for axis, stride in enumerate(strides))


def _dense(node: Node, innermost: int | None = None) -> _Strides:
    return _strides_for(node, sorted(range(len(node.shape)), key=lambda axis: axis == innermost))


def _strides_for(node: Node, order: Sequence[int]) -> _Strides:
    by_axis = dict(zip(order, strides_of([node.shape[axis] for axis in order]), strict=True))
    return tuple(by_axis[axis] for axis in range(len(order)))


def _propagated(node: Node, known: dict[Node, _Strides], lanes: int) -> _Strides:
    op = node.op
    if op in (Op.CONSTANT, Op.IOTA) or not node.size:
        return (0,) * len(node.shape)
    if op in ELEMENTWISE or op in (Op.CONCAT, Op.SCAN):
        plain = tuple(range(len(node.shape)))
        options = (known[source] for source in node.inputs)
        return max(options, key=lambda own: (sum(map(bool, own)), _layout(own) != plain))
    if op is Op.CONTRACT:
        usual = _innermost_of_contraction(node, known)
        long = [axis for axis, size in enumerate(node.shape) if size >= 2 * lanes]
        is_short = long and 3 * node.shape[-1 if usual is None else usual] <= 2 * lanes
        return _dense(node, long[-1] if is_short else usual)
    if op not in VIEWS and op is not Op.REDUCE:
        return _dense(node)
    source = known[node.inputs[0]]
    if op is Op.REDUCE:
        return tuple(stride for axis, stride in enumerate(source) if axis not in node.attr.axes)
    if op is Op.PERMUTE:
        return tuple(source[axis] for axis in node.attr)
    if op is Op.WINDOW:
        return *source, source[node.attr.axis]
    if op is Op.RESHAPE:
        reshaped = [0] * len(node.shape)
        for own, theirs in reshape_groups(node.shape, node.inputs[0].shape):
            least = min((source[axis] for axis in theirs if source[axis]), default=0)
            for axis, stride in zip(own, strides_of([node.shape[a] for a in own]), strict=True):
                reshaped[axis] = least * stride
        return tuple(reshaped)
    return source


def _innermost_of_contraction(node: Node, known: dict[Node, _Strides]) -> int | None:
    non_unit = [axis for axis, size in enumerate(node.shape) if size > 1]
    own = [[axis for axis in non_unit if axis in free] for free in node.attr.free]
    windowed = [side for side in (0, 1) if _is_windowed(node.inputs[side])]
    if windowed and non_unit:
        image = max(windowed, key=node.attr.free_sizes(node.shape).__getitem__)
        channels = own[1 - image] or [a for a in non_unit if a not in own[image]] or non_unit[-1:]
        return max(channels, key=lambda axis: node.shape[axis])
    # An operand that is contiguous along an axis of the result can be read with vector loads.
    contiguous = max(
        _innermost_label(known[operand], labels)
        for operand, labels in zip(node.inputs, node.attr, strict=True)
    )
    if contiguous >= 0:
        return contiguous
    few, many = sorted(own, key=len)
    return few[0] if len(few) == 1 < len(many) else None


def _innermost_label(strides: _Strides, labels: Sequence[int]) -> int:
    """The result's axis along which an operand is contiguous. Negative if there is none."""
    decided = ((stride, label) for stride, label in zip(strides, labels, strict=True) if stride)
    _, label = min(decided, default=(0, -1))
    return label


def _is_windowed(node: Node) -> bool:
    while node.op in VIEWS - {Op.WINDOW} | {Op.WHERE} or is_widening(node):
        node = node.inputs[node.op is Op.WHERE]  # the value under a mask
    return node.op is Op.WINDOW
