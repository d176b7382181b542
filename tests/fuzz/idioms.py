"""Random uses of what models are made of, and of the forms that rules and patterns look for."""

import functools
import itertools
import operator

from tests.fuzz import primitives
from tests.fuzz.graphs import op
from zyxc import DType, Tensor
from zyxc.graph import build
from zyxc.graph.node import ancestors
from zyxc.graph.ops import Op
from zyxc.tensor.handle import node_of, view_of

_WINOGRAD_CHANNELS = 24


def _layer(weight, rank):
    """An op over a float Tensor of `rank` that is not empty."""

    def register(function):
        @op(weight)
        @functools.wraps(function)
        def on_nodes(graph, x):
            if not x.size:
                return None
            return node_of(function(graph, view_of(graph.with_rank(graph.as_float(x), rank))))

        return on_nodes

    return register


@op(5)
def gradient(graph, x):
    sources = [v for v in ancestors([x]) if v in graph.values or v in _leaves(graph)]
    sources = [source for source in sources if source.dtype.is_float and source is not x]
    if not sources or not x.dtype.is_float:
        return None
    target = x * graph.among(x, graph.leaf(x.shape, x.dtype), 1)
    source = graph.among(*sources[::-1])
    return node_of(graph.tape.gradient(view_of(target), [view_of(source)])[0])


def _leaves(graph):
    return set(map(node_of, (*graph.inputs, *graph.state, *graph.held)))


@op(6)
def assign(graph, x):
    """Later steps may read the old value or the new one."""
    alike = [each for each in graph.state if each.numel() == x.size]
    tensor = graph.among(*alike, *alike, None)
    if tensor is None:
        tensor = graph.tensor(x.shape, x.dtype, graph.state)
    old = node_of(tensor)
    given = build.cast(build.reshape(x, old.shape), old.dtype)
    merge = Op.XOR if old.dtype is DType.Bool else graph.among(Op.SUB, Op.ADD, Op.MUL)
    kind = graph.among("replace", "update", "update", "moved", "scatter", "swap")
    if kind == "scatter" and old.size:
        new = build.reshape(primitives.scatter(graph, old), old.shape)
    elif kind == "swap":
        other = graph.tensor(old.shape, old.dtype, graph.state)
        new = node_of(other)
        graph.assign(other, old)
    elif kind == "moved" and old.shape:
        moved = graph.among(build.flip(old, graph.axis(old)), primitives.permute(graph, old))
        new = build.reshape(moved, old.shape).apply(merge, given)
    else:
        new = given if kind == "replace" else old.apply(merge, given)
    graph.assign(tensor, new)
    return graph.among(new, old.apply(merge, given), None)


@op(1)
def sibling_products(graph, x):
    x = graph.with_rank(graph.as_number(x), 2)
    weights = [graph.leaf((x.shape[1], graph.size()), x.dtype) for _ in range(graph.among(2, 3))]
    *others, last = (build.contract(x, "mk", weight, "kn", "mn") for weight in weights)
    for other in others:
        graph.require_room(other.shape)
    graph.values += others
    return last


@op(1)
def long_sum(graph, x):
    """Of like terms, as in the gradients of an unrolled loop and of a split."""
    x, axis = graph.with_axis(graph.as_number(x))
    size, kind = x.shape[axis], graph.among("parts", "sums", "products")
    if kind == "parts":
        ends = [size * part // 4 for part in range(5)]
        terms = [
            build.pad(-build.narrow(x, axis, start, stop - start), axis, start, size - stop)
            for start, stop in itertools.pairwise(ends)
        ]
    else:
        x = graph.with_rank(x, 2)
        others = [graph.leaf(x.shape, x.dtype) for _ in range(4)]
        terms = [
            build.reduce(x - y, Op.ADD, [0])
            if kind == "sums"
            else build.contract(x, "km", y, "kn", "mn")
            for y in others
        ]
    return functools.reduce(operator.add, graph.order(terms))


@op(1)
def product_and_scale(graph, x):
    """As in a batch norm at inference."""
    x = graph.with_rank(graph.as_float(x), 2)
    columns = graph.size()
    weight = graph.leaf((x.shape[1], columns), x.dtype, graph.held)
    y = build.contract(x, "mk", weight, "kn", "mn")
    mean, scale, shift = (
        build.expand(graph.leaf((1, columns), x.dtype, graph.held), y.shape) for _ in range(3)
    )
    return graph.among(y, y - mean) * scale + shift


@_layer(3, rank=4)
def convolve(graph, x):
    channels = x.shape[1]
    groups = graph.among(1, 1, 1, *(n for n in (2, 3, channels) if channels % n == 0))
    filters = groups * graph.among(2, 1, 3, *(8, 19) * (groups < 4))
    taps = graph.among((3, 3), (1, 1), (1, 3), (2, 3))
    stride, dilation = graph.among(1, 1, 2), graph.among(1, 1, 1, 2)
    weight = graph.tensor((filters, channels // groups, *taps), x.dtype)
    bias = graph.tensor((filters,), x.dtype) if graph.one_in(2) else None
    padding = dilation * graph.among(1, min(x.shape[2:]) < 5)
    return x.conv2d(weight, bias, stride, padding, dilation, groups)


@op(1)
def wide_convolution(graph, x):
    """Seldom, since Winograd's kernels are slow to compile."""
    if not (graph.is_large and graph.one_in(2)):
        return None
    channels, filters = (_WINOGRAD_CHANNELS + graph.below(9) for _ in range(2))
    shape = (graph.among(1, 2), channels, 4 + graph.below(6), 4 + graph.below(6))
    image, weight = (graph.tensor(each, DType.F32) for each in (shape, (filters, channels, 3, 3)))
    return node_of(image.conv2d(weight, padding=1))


@_layer(1, rank=3)
def pool(graph, x):
    function = graph.among(Tensor.max_pool2d, Tensor.avg_pool2d)
    return function(x, graph.among(2, 3), graph.among(2, 1), padding=1)


@_layer(2, rank=2)
def normalize(graph, x):
    if graph.one_in(3):
        return x.layer_norm(x.shape[-1:], graph.tensor(x.shape[-1:], x.dtype))
    function = graph.among(Tensor.softmax, Tensor.log_softmax, Tensor.logsumexp, Tensor.argmax)
    return function(x, graph.axis(x))


@op(2)
def activate(graph, x):
    functions = Tensor.relu, Tensor.relu, Tensor.sigmoid, Tensor.gelu, Tensor.silu, Tensor.softplus
    return node_of(graph.among(*functions)(view_of(graph.as_float(x))))


@op(1)
def noise(graph, x):
    """Each replay draws afresh, from a count that is state."""
    x = view_of(graph.as_float(x))
    kind = graph.among("dropout", "dropout", "uniform", "normal", "whole")
    if kind == "dropout":
        return node_of(x.dropout(graph.among(0.5, 0.1)))
    if kind == "whole":
        return node_of(x + Tensor.randint(-3, 4, x.shape, x.dtype))
    return node_of(x * (x.rand_like() if kind == "uniform" else x.randn_like()))


@_layer(1, rank=2)
def sort(graph, x):
    """It calls a host routine."""
    return x.sort(graph.axis(x))[0]


@_layer(1, rank=2)
def cross_entropy(graph, x):
    labels = view_of(graph.indices(x.shape[:1], x.shape[1], DType.I64))
    loss = x.cross_entropy(labels, reduction=graph.among("none", "mean"))
    return _with_gradients(graph, loss, [x])


@_layer(1, rank=4)
def attention(graph, x):
    length = graph.size() or 1
    graph.require_room((*x.shape[:3], length))
    keys, values = (graph.tensor((*x.shape[:2], length, x.shape[3]), x.dtype) for _ in range(2))
    result = x.scaled_dot_product_attention(keys, values, is_causal=graph.one_in(2))
    return _with_gradients(graph, result, [x, keys, values])


def _with_gradients(graph, result, sources):
    """At times, all of them at once, as a pattern computes them."""
    if graph.one_in(4):
        target = result * graph.tensor(result.shape, result.dtype)
        graph.values += map(node_of, graph.tape.gradient(target.sum(), sources))
    return result
