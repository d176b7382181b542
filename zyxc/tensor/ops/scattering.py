"""Writing elements by position. Each op returns a new tensor."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NoReturn

from zyxc.errors import DTypeError, ShapeError
from zyxc.graph import build
from zyxc.graph.dtypes import DType, Scalar
from zyxc.graph.node import Node, constant
from zyxc.graph.ops import Op, identity
from zyxc.tensor.axes import along
from zyxc.tensor.handle import Handle, node_of, wrap
from zyxc.tensor.ops.creation import positions
from zyxc.tensor.ops.indexing import Indices, corner, index_vector, slice_indices, valid_indices
from zyxc.tensor.promotion import Operand, Term, conformed, in_range, term_of

if TYPE_CHECKING:
    from zyxc.tensor.tensor import Tensor

_REDUCTIONS = {"sum": Op.ADD, "mean": Op.ADD, "amax": Op.MAX, "amin": Op.MIN}


def refuse_setitem(self: Tensor, key: Any, value: Any) -> NoReturn:
    raise DTypeError(
        "tensors are values, so x[key] = value cannot change one; "
        "write x = x.index_put(key, value), or use Tensor.where"
    )


def _source(name: str, given: Operand, dtype: DType) -> Term:
    source = term_of(name, given)
    if not isinstance(source, Node):
        return in_range(name, source, dtype)
    if source.dtype is not dtype and source.shape:
        raise DTypeError(f"{name} cannot write {source.dtype} into {dtype}; cast one with .to()")
    return source


def _scattered(base: Node, indices: Node, updates: Node, axis: int, combine: Op | None) -> Node:
    combine = Op.MAX if combine is Op.ADD and base.dtype is DType.Bool else combine
    return build.scatter(base, indices, updates, axis, combine)


def _addressed(
    name: str, self: Tensor, dim: int, index: Indices, src: Operand
) -> tuple[Node, Node, Node, int]:
    """The base, indices, updates and axis of a scatter, as the primitive takes them."""
    x, axis = along(name, node_of(self), dim)
    indices, _ = along(name, valid_indices(name, index, x.shape[axis]), 0)
    source = _source(name, src, x.dtype)
    if isinstance(source, Node) and source.shape:
        source = corner(name, source, indices.shape, None)
    updates = conformed(source, indices.shape, x.dtype)
    return corner(name, x, indices.shape, axis), indices, updates, axis


def _with_corner(self: Tensor, changed: Node) -> Tensor:
    """`self` with `changed` written over its start."""
    x = build.reshape(node_of(self), self.shape or (1,))
    if changed.shape != x.shape:
        inside = constant(True, changed.shape, DType.Bool)
        for axis, (whole, part) in enumerate(zip(x.shape, changed.shape, strict=True)):
            inside, changed = (build.pad(n, axis, 0, whole - part) for n in (inside, changed))
        changed = build.where(inside, changed, x)
    return wrap(build.reshape(changed, self.shape))


def scatter(
    self: Tensor,
    dim: int,
    index: Indices,
    src: Operand | None = None,
    *,
    value: Scalar | None = None,
) -> Tensor:
    """Of several writes to one element, the last along `dim` wins."""
    source = value if src is None else src
    if source is None or (src is not None and value is not None):
        raise DTypeError("scatter needs something to write; give either src or value")
    return _with_corner(self, _scattered(*_addressed("scatter", self, dim, index, source), None))


def scatter_add(self: Tensor, dim: int, index: Indices, src: Operand) -> Tensor:
    return _with_corner(self, _scattered(*_addressed("scatter_add", self, dim, index, src), Op.ADD))


def scatter_reduce(
    self: Tensor, dim: int, index: Indices, src: Operand, reduce: str, *, include_self: bool = True
) -> Tensor:
    if reduce not in _REDUCTIONS:
        raise ValueError(f"scatter_reduce got reduce={reduce!r}; use one of {tuple(_REDUCTIONS)}")
    base, indices, updates, axis = _addressed("scatter_reduce", self, dim, index, src)
    combine = _REDUCTIONS[reduce]
    unwritten = constant(0, base.shape, indices.dtype)
    counts = build.scatter(unwritten, indices, indices.like(1), axis, Op.ADD)
    if not include_self:
        base = build.where(counts > 0, identity(combine, base.dtype), base)
    result = _scattered(base, indices, updates, axis, combine)
    if reduce == "mean":
        terms = wrap(build.cast((counts + int(include_self)).apply(Op.MAX, 1), base.dtype))
        result = node_of(wrap(result) / terms if base.dtype.is_float else wrap(result) // terms)
    return _with_corner(self, result)


def _slabs_written(
    table: Node, indices: Node, updates: Node, axis: int, combine: Op | None
) -> Node:
    indices = slice_indices(table.shape, indices, axis)
    return _scattered(table, indices, build.reshape(updates, indices.shape), axis, combine)


def _by_index(
    name: str, self: Tensor, dim: int, index: Indices, source: Operand, combine: Op | None
) -> Tensor:
    x, axis = along(name, node_of(self), dim)
    indices = index_vector(name, index, x.shape[axis], from_end=name == "index_fill")
    shape, updates = build.resized(x.shape, axis, indices.size), _source(name, source, x.dtype)
    if isinstance(updates, Node) and updates.shape not in (shape, ()):
        raise ShapeError(
            f"{name} got {indices.size} indices into dim {dim} of {self.shape} and a source of "
            f"shape {updates.shape}; give it the shape {shape}"
        )
    written = _slabs_written(x, indices, conformed(updates, shape, x.dtype), axis, combine)
    return wrap(build.reshape(written, self.shape))


def index_add(
    self: Tensor, dim: int, index: Indices, source: Tensor, *, alpha: Scalar = 1
) -> Tensor:
    scaled = source if alpha == 1 else source * alpha
    return _by_index("index_add", self, dim, index, scaled, Op.ADD)


def index_copy(self: Tensor, dim: int, index: Indices, source: Tensor) -> Tensor:
    return _by_index("index_copy", self, dim, index, source, None)


def index_fill(self: Tensor, dim: int, index: Indices, value: Operand) -> Tensor:
    return _by_index("index_fill", self, dim, index, value, None)


def index_put(self: Tensor, indices: Any, values: Operand, accumulate: bool = False) -> Tensor:
    """This tensor with `values` written at, or added to, `self[indices]`: any subscript."""
    x, combine = node_of(self), Op.ADD if accumulate else None
    source = _source("index_put", values, x.dtype)
    is_tensor_list = isinstance(indices, list) and all(isinstance(i, Handle) for i in indices)
    key = tuple(indices) if is_tensor_list and indices else indices
    # Subscripting each element's own position says where each value goes, for every kind of key.
    flat = build.reshape(x, (x.size,))
    targets = node_of(wrap(build.reshape(positions(flat.shape, 0), x.shape))[key])
    if isinstance(source, Node):
        surplus = max(0, len(source.shape) - len(targets.shape))
        if set(source.shape[:surplus]) == {1}:
            source = build.reshape(source, source.shape[surplus:])
    updates = conformed(source, targets.shape, x.dtype)
    return wrap(build.reshape(_slabs_written(flat, targets, updates, 0, combine), x.shape))
