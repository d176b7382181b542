"""Views, joins and padding, and the ops that write through a view."""

import itertools
from collections.abc import Sequence

from zyxc.graph import build
from zyxc.graph.dtypes import Scalar
from zyxc.graph.sizes.symbols import is_zero
from zyxc.pytorch.ops.table import as_methods, aten, lowers, prims, pulled_back
from zyxc.tensor.handle import node_of, wrap
from zyxc.tensor.strides import strided
from zyxc.tensor.tensor import Tensor

as_methods("""
    permute transpose t unsqueeze select unbind unfold diagonal flip repeat roll tril triu
    pixel_shuffle pixel_unshuffle
""")

lowers(aten.view.default, aten.view_copy.default, aten._unsafe_view)(Tensor.reshape)
lowers(aten.clone, aten.alias, aten.detach, aten.detach_copy, aten.lift_fresh_copy)(Tensor.clone)
lowers(aten.split.Tensor, aten.split_with_sizes)(Tensor.split)
lowers(aten.flatten.using_ints)(Tensor.flatten)
lowers(aten.unflatten.int)(Tensor.unflatten)
lowers(aten.squeeze)(Tensor.squeeze)
lowers(aten.permute_copy)(Tensor.permute)
lowers(aten.narrow_copy)(Tensor.narrow)
lowers(aten.unbind_copy)(Tensor.unbind)
lowers(prims.rev)(Tensor.flip)


@lowers(prims.copy_strided)
def _copy_strided(x: Tensor, strides: Sequence[int]) -> Tensor:
    return x.clone()


@lowers(aten.expand)
def _expand(x: Tensor, shape: Sequence[int], *, implicit: bool) -> Tensor:
    return x.expand(tuple(shape))


@lowers(prims.broadcast_in_dim)
def _broadcast(x: Tensor, shape: Sequence[int], axes: Sequence[int]) -> Tensor:
    sizes = dict(zip(axes, x.shape, strict=True))
    return x.reshape([sizes.get(axis, 1) for axis in range(len(shape))]).expand(tuple(shape))


@lowers(aten.copy.default)
def _copy(target: Tensor, source: Tensor, non_blocking: bool) -> Tensor:
    return source.to(target.dtype).expand(target.shape)


@lowers(aten.cat)
def _cat(parts: Sequence[Tensor], dim: int) -> Tensor:
    # PyTorch lets an empty vector join tensors of any rank.
    joined = [part for part in parts if part.shape != (0,)]
    return Tensor.cat(joined or parts, dim)


@lowers(aten.constant_pad_nd)
def _pad(x: Tensor, margins: Sequence[int], value: Scalar) -> Tensor:
    return x.pad(margins, "constant", value)


def _enter_padding(name: str, mode: str) -> None:
    def padded(x: Tensor, margins: Sequence[int]) -> Tensor:
        return x.pad(margins, mode)

    def gradient_of(gradient: Tensor, x: Tensor, margins: Sequence[int]) -> Tensor:
        return pulled_back(gradient, lambda x: padded(x, margins), x)[0]

    lowers(getattr(aten, name))(padded)
    lowers(getattr(aten, f"{name}_backward"))(gradient_of)


for _rank in (1, 2, 3):
    _enter_padding(f"reflection_pad{_rank}d", "reflect")
    _enter_padding(f"replication_pad{_rank}d", "replicate")


@lowers(aten.slice.Tensor)
def _slice(x: Tensor, dim: int, start: int | None, end: int | None, step: int) -> Tensor:
    return x[(*itertools.repeat(slice(None), dim % x.ndim), slice(start, end, step))]


@lowers(aten.slice_backward)
def _slice_backward(gradient: Tensor, shape: Sequence[int], *where: int) -> Tensor:
    return pulled_back(gradient, lambda x: _slice(x, *where), gradient.new_zeros(shape))[0]


@lowers(aten.select_backward)
def _select_backward(gradient: Tensor, shape: Sequence[int], dim: int, index: int) -> Tensor:
    return pulled_back(gradient, lambda x: x.select(dim, index), gradient.new_zeros(shape))[0]


@lowers(aten.unfold_backward)
def _unfold_backward(gradient: Tensor, shape: Sequence[int], *windows: int) -> Tensor:
    return pulled_back(gradient, lambda x: x.unfold(*windows), gradient.new_zeros(shape))[0]


@lowers(aten.slice_scatter)
def _slice_scatter(
    x: Tensor, source: Tensor, dim: int, start: int | None, end: int | None, step: int
) -> Tensor:
    axis = dim % x.ndim
    size = x.shape[axis]
    count = _slice(x, axis, start, end, step).shape[axis]
    if is_zero(count):
        return x
    before = size - _slice(x, axis, start, None, 1).shape[axis]
    after = size - 1 - before - (count - 1) * step
    source = source.to(x.dtype)
    if step == 1:
        parts = [x.narrow(axis, 0, before), source, x.narrow(axis, size - after, after)]
        return Tensor.cat(parts, axis)
    is_written, spread = (
        wrap(build.pad(node_of(part), axis, before, after, step=step))
        for part in (source.ones_like(bool), source)
    )
    return Tensor.where(is_written, spread, x)


@lowers(aten.select_scatter)
def _select_scatter(x: Tensor, source: Tensor, dim: int, index: int) -> Tensor:
    start = index + x.shape[dim] if index < 0 else index
    return _slice_scatter(x, source.unsqueeze(dim), dim, start, start + 1, 1)


@lowers(aten.diagonal_scatter)
def _diagonal_scatter(x: Tensor, source: Tensor, *diagonal: int) -> Tensor:
    return _written(x, _places(x).diagonal(*diagonal), source)


@lowers(aten.as_strided)
def _as_strided(
    memory: Tensor, shape: Sequence[int], strides: Sequence[int], offset: int | None
) -> Tensor:
    """`rewriting.address_memory` has seen to it that `memory` is row-major and whole."""
    return strided(memory.flatten()[offset or 0 :], shape, strides)


@lowers(aten.as_strided_scatter)
def _as_strided_scatter(
    memory: Tensor, source: Tensor, shape: Sequence[int], strides: Sequence[int], offset: int | None
) -> Tensor:
    return _written(memory, _as_strided(_places(memory), shape, strides, offset), source)


def _places(x: Tensor) -> Tensor:
    return Tensor.arange(x.numel()).reshape(x.shape)


def _written(x: Tensor, places: Tensor, source: Tensor) -> Tensor:
    return x.flatten().index_put((places,), source.to(x.dtype)).reshape(x.shape)
