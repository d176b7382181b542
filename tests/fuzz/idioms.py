"""Random uses of what models are made of, and of the forms that rules and patterns look for."""

import functools
import itertools
import math
import operator

from tests.fuzz import primitives
from tests.fuzz.graphs import op
from zyxc import DType, TapeError, Tensor
from zyxc.graph import build
from zyxc.graph.node import ancestors
from zyxc.graph.ops import Op
from zyxc.graph.sizes.symbols import bounds, is_zero, maximum, minimum, symbols_in
from zyxc.tensor.handle import node_of, view_of

_WINOGRAD_CHANNELS = 24


def _layer(weight, rank, fixed=()):
    """An op over a float Tensor of `rank` that is not empty. The `fixed` axes do not vary."""

    def register(function):
        @op(weight)
        @functools.wraps(function)
        def on_nodes(graph, x):
            if is_zero(x.size):
                return None
            x = graph.with_rank(graph.as_float(x), rank)
            return node_of(
                function(graph, view_of(functools.reduce(graph.with_fixed_axis, fixed, x)))
            )

        return on_nodes

    return register


@op(5)
def gradient(graph, x):
    leaves = _leaves(graph)
    sources = [v for v in ancestors([x]) if v in graph.values or v in leaves]
    sources = [source for source in sources if source.dtype.is_float and source is not x]
    if not sources or not x.dtype.is_float:
        return None
    target = x * graph.among(x, graph.leaf(x.shape, x.dtype), 1)
    source = graph.among(*sources[::-1])
    return next(iter(gradients(graph, target, [graph.tensor_of(source)])), None)


@op(1)
def train(graph, x):
    """The gradients of all tensors at once. Those that are state take a step."""
    behind = set(ancestors([x]))
    sources = [each for v, each in _leaves(graph).items() if v in behind and v.dtype.is_float]
    if sources and x.dtype.is_float:
        for source, found in zip(sources, gradients(graph, x * x, sources), strict=False):
            if any(source is each for each in graph.state):
                graph.assign(source, node_of(source) - found * 0.5)
            else:
                graph.values.append(found)


def gradients(graph, target, sources):
    graph.require_room_for_gradient(target)
    try:
        return list(map(node_of, graph.tape.gradient(view_of(target), sources)))
    except TapeError as error:
        if "while_loop has no reverse-mode gradient" not in str(error):
            raise
        return []


def _leaves(graph):
    return {node_of(each): each for each in (*graph.inputs, *graph.state, *graph.held)}


@op(6)
def assign(graph, x):
    """Later steps may read the old value or the new one."""
    if varying := [axis for axis, size in enumerate(x.shape) if symbols_in(size)]:
        x = build.reduce(x, Op.MAX if x.dtype is DType.Bool else Op.ADD, varying)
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


@_layer(2, rank=3)
def part_of_product(graph, x):
    """Nothing else reads the product, so the selection may move before it."""
    y = x @ graph.tensor((x.shape[2], columns := graph.size() or 1), x.dtype)
    graph.require_room(y.shape)
    if graph.one_in(2):
        y = graph.among(Tensor.relu, Tensor.tanh)(y + graph.tensor((columns,), x.dtype))
    if graph.one_in(3):
        y = y - y.amax(graph.axis(y), keepdim=True)
    y = view_of(graph.with_rank(node_of(y), graph.among(3, 2, 4)))
    axis, kind = graph.axis(y), graph.among("last", "strided", "rows", "each", "diagonal")
    if kind in ("rows", "each"):
        shape = (graph.among(1, 2),) if kind == "rows" else build.resized(y.shape, axis, 1)
        indices = view_of(graph.indices(shape, y.shape[axis]))
        return y.index_select(axis, indices) if kind == "rows" else y.gather(axis, indices)
    if kind == "diagonal":
        return y.diagonal(graph.among(0, 1), axis, axis - 1)
    return y[(*[slice(None)] * axis, -1 if kind == "last" else slice(None, None, 3))]


@_layer(1, rank=4)
def upsample_and_mix(graph, x):
    size = [length * graph.among(2, 3, 1) + graph.among(0, 0, 1) for length in x.shape[2:]]
    filters = graph.among(2, 1, 5)
    graph.require_room((x.shape[0], maximum(filters, x.shape[1]), *size))
    weight, bias = (
        graph.tensor(each, x.dtype) for each in ((filters, x.shape[1], 1, 1), (filters,))
    )
    return x.interpolate(size, mode=graph.among("nearest", "bilinear")).conv2d(weight, bias)


@_layer(2, rank=3)
def reducible_product(graph, x):
    """The forms that fast math computes with fewer multiply-adds."""
    batch, rows, depth = x.shape
    columns = graph.size() or 1
    graph.require_room((batch, maximum(rows, depth), maximum(columns, depth)))
    w, other = (graph.tensor((depth, columns), x.dtype) for _ in range(2))
    kind = graph.among("sum", "one-hot", "diagonal", "factor", "attention")
    if kind == "sum":
        return (x @ w).sum(graph.among((0, 1, 2), 1, 2, (0, 1)))
    if kind == "one-hot":
        return view_of(graph.indices((rows,), depth)).one_hot(depth).to(x.dtype) @ w
    if kind == "diagonal":
        return x @ graph.tensor((batch, depth), x.dtype).diag_embed()
    if kind == "factor":
        return x @ w + graph.among(1, -1, 0.5) * (x @ other)
    return graph.among(operator.mul, operator.truediv)(x @ w, 3) @ other.T


@_layer(3, rank=4, fixed=[1])
def convolve(graph, x):
    channels = x.shape[1]
    groups = graph.among(1, 1, 1, *(n for n in (2, 3, channels) if channels % n == 0))
    filters = groups * graph.among(2, 1, 3, *(8, 19) * (groups < 4))
    taps = graph.among((3, 3), (1, 1), (1, 3), (2, 3))
    stride, dilation = graph.among(1, 1, 2), graph.among(1, 1, 1, 2)
    weight = graph.tensor((filters, channels // groups, *taps), x.dtype)
    bias = graph.tensor((filters,), x.dtype) if graph.one_in(2) else None
    padding = dilation * graph.among(1, min(bounds(size)[0] for size in x.shape[2:]) < 5)
    return x.conv2d(weight, bias, stride, padding, dilation, groups)


@op(1)
def wide_convolution(graph, x):
    """Seldom, since Winograd's kernels are slow to compile."""
    if not (graph.is_large and graph.one_in(2)):
        return None
    channels, filters = (_WINOGRAD_CHANNELS + graph.below(9) for _ in range(2))
    shape = (graph.among(1, 2), channels, 4 + graph.below(6), 4 + graph.below(6))
    if graph.symbols:
        shape = build.resized(shape, graph.among(0, 2, 3), minimum(graph.varying_size(), 9))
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


@_layer(3, rank=4, fixed=[1])
def attention(graph, x):
    batch, heads, queries, width = x.shape
    length = graph.among(queries, graph.size() or 1, 19, 40)
    graph.require_room((batch, heads, maximum(queries, width), length))
    shared = graph.among(heads, heads, *(n for n in (1, 2, 3) if heads % n == 0))
    keys, values = (graph.tensor((batch, shared, length, width), x.dtype) for _ in range(2))
    if graph.one_in(4):
        options = {"is_causal": not graph.one_in(3), "enable_gqa": True}
        result = x.scaled_dot_product_attention(keys, values, **options)
        return _with_gradients(graph, result, [x, keys, values])
    k, v = (each.repeat_interleave(heads // shared, 1) for each in (keys, values))
    scores = x @ k.mT
    for _ in range(graph.among(1, 1, 2, 3)):
        scores = _changed_scores(graph, scores)
    kind = graph.among("softmax", "softmax", "softmax", "written out", "dropout", "relu")
    if kind == "written out":
        weights = (scores - scores.amax(-1, keepdim=True)).exp()
        result = weights @ v / weights.sum(-1, keepdim=True)
    else:
        weights = scores.relu() if kind == "relu" else scores.softmax(-1)
        result = (weights.dropout(0.5) if kind == "dropout" else weights) @ v
    return _with_gradients(graph, result, [x, keys, values])


def _changed_scores(graph, scores):
    *batch, queries, keys = scores.shape
    behind = Tensor.arange(queries)[:, None] - Tensor.arange(keys)
    kind = graph.among(*["fill"] * 4, "add", "multiply", "scale", "cap", "slope", "bias")
    if kind in ("scale", "cap"):
        return scores / 2 if kind == "scale" else (scores / 4).tanh() * 4
    if kind == "slope":
        return scores - behind * graph.tensor((batch[1], 1, 1), scores.dtype)
    shape = (*(graph.among(size, 1) for size in (*batch, queries)), keys)
    if kind == "bias":
        return scores + graph.tensor(shape, scores.dtype)
    hidden = graph.among(behind < 0, behind < 0, behind > 2, behind.abs() > 3, behind < 2, None)
    if hidden is None:
        hidden = graph.tensor(shape, DType.Bool)
    if kind == "multiply":
        return scores * ~hidden
    fill = graph.among(-math.inf, -math.inf, -1e4, -6e4, 0.0)
    if kind == "add":
        return scores + Tensor.zeros(hidden.shape, dtype=scores.dtype).masked_fill(hidden, fill)
    return scores.masked_fill(hidden, fill)


@_layer(1, rank=3)
def linear_and_loss(graph, x):
    classes = graph.size() or 1
    graph.require_room((*x.shape[:2], classes))
    weight, bias = (graph.tensor(each, x.dtype) for each in ((classes, x.shape[2]), (classes,)))
    labels = view_of(graph.indices(x.shape[:2], classes, DType.I64))
    logits = x.linear(weight, bias)
    if graph.one_in(2):
        loss = -logits.log_softmax(-1).gather(2, labels[..., None])
    else:
        reduction = graph.among("mean", "none", "sum")
        loss = logits.flatten(0, 1).cross_entropy(labels.flatten(), reduction=reduction)
    return _with_gradients(graph, loss, [x, weight, bias])


@_layer(1, rank=2)
def pairwise_distances(graph, x):
    y = graph.tensor((graph.size() or 1, x.shape[1]), x.dtype)
    graph.require_room((x.shape[0], *y.shape))
    if graph.one_in(2):
        distances = x.square().sum(1)[:, None] + y.square().sum(1) - 2 * x @ y.T
    else:
        distances = graph.among(Tensor.square, Tensor.abs)(x[:, None] - y).sum(-1)
    function = graph.among(Tensor.amin, Tensor.sum, Tensor.logsumexp, Tensor.argmin)
    result = function(distances, graph.axis(distances))
    if graph.one_in(4):
        result = result.sum() + distances.amin(0).sum()
    return _with_gradients(graph, result, [x, y]) if result.dtype.is_float else result


@_layer(1, rank=3)
def matmul_chain(graph, x):
    width = graph.size() or 1
    graph.require_room((*x.shape[:2], width))
    up, gate, down = (graph.tensor((x.shape[2], width), x.dtype) for _ in range(3))
    hidden = graph.among(Tensor.relu, Tensor.silu)(x @ up)
    result = (hidden * (x @ gate) if graph.one_in(2) else hidden) @ down.T
    return _with_gradients(graph, graph.among(result, result + x), [x, up, down])


@_layer(1, rank=4, fixed=[1])
def convolution_chain(graph, x):
    channels, result, weights = x.shape[1], x, []
    for filters in graph.among((5, 2), (8, 8, 3)):
        graph.require_room((x.shape[0], filters, *x.shape[2:]))
        taps, groups = graph.among(1, 3), graph.among(1, filters) if filters == channels else 1
        weights.append(graph.tensor((filters, channels // groups, taps, taps), x.dtype))
        result = result.conv2d(weights[-1], padding=taps // 2, groups=groups).relu()
        channels = filters
    return _with_gradients(graph, result, [x, *weights])


def _with_gradients(graph, result, sources):
    """At times, all of them at once, as one kernel may compute them."""
    if graph.one_in(3):
        target = result * graph.tensor(result.shape, result.dtype)
        sources = [graph.tensor_of(node_of(each)) for each in sources]
        graph.values += map(node_of, graph.tape.gradient(target.sum(), sources))
    return result
