"""What a tensor is before it has any ops: a handle on a value, and the ways in and out of it."""

from __future__ import annotations

import math
import numbers
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeVar

import numpy as np

from zyxc.backends.devices import ON_HOST, canonical_device, is_in, moved
from zyxc.errors import DTypeError, ShapeError
from zyxc.graph import build, gradients
from zyxc.graph.dtypes import AnyDType, Array, DType, as_dtype
from zyxc.graph.memory import Contents, copied
from zyxc.graph.node import Node, Shape, form, next_serial
from zyxc.graph.ops import Op
from zyxc.tensor import eager
from zyxc.tensor.recording import Cell, note_op, note_read, repoint, thread

if TYPE_CHECKING:
    from zyxc.tensor.tensor import Tensor

T = TypeVar("T")

# Looking a member up on an enum is slow, and every op passes through here.
_DATA, _ALIAS = Op.DATA, Op.ALIAS


class Handle(Cell):
    """The base of `Tensor`. The op families build on this, and `Tensor` gathers them."""

    __slots__ = ()
    _tensor_class: ClassVar[type[Tensor]]

    def __init__(self, data: Any, dtype: AnyDType | None = None, device: str | None = None) -> None:
        """Copy a scalar, a nested list, an array or another tensor."""
        wanted = None if dtype is None else as_dtype(dtype)
        if isinstance(data, Handle):
            node = build.alias(build.cast(node_of(data), wanted or data.dtype))
        else:
            node = build.data(_to_array(data, wanted))
        if device is not None:
            node = on_device(node, canonical_device(device))
        self._node = node
        self._born = node.serial
        if node.inputs:
            _note_result(self)

    @property
    def shape(self) -> Shape:
        return self._node.shape

    @property
    def dtype(self) -> DType:
        return self._node.dtype

    @property
    def device(self) -> str:
        return canonical_device(self._node.device)

    @property
    def ndim(self) -> int:
        return len(self._node.shape)

    def numel(self) -> int:
        return self._node.size

    def assign(self, value: Any) -> Self:
        """Point this handle at a new value of the same shape and dtype.

        Whatever was derived from it before keeps the old value. A Python scalar fills the tensor.
        """
        if isinstance(value, bool | int | float) and not isinstance(value, np.generic):
            if isinstance(value, float) and not self.dtype.is_float:
                raise DTypeError(f"assign: {value} is not a value of {self.dtype}; give an integer")
            value = from_array(
                copied(np.full(self.shape, _to_array(value, self.dtype)), self.dtype)
            )
        elif not isinstance(value, Handle):
            value = Handle(value, self.dtype if isinstance(value, list | tuple) else None)
        old, new = self._node, value._node
        if new.shape != old.shape or new.dtype is not old.dtype:
            error = ShapeError if value.shape != self.shape else DTypeError
            raise error(
                f"assign keeps shape and dtype, but the tensor is {form(self.shape, self.dtype)} "
                f"and the value is {form(value.shape, value.dtype)}; reshape or cast the value"
            )
        node = node_of(value)
        if old.device not in (None, node.device):
            node = build.alias(node)
            node.device = old.device
        assign(self, node)
        return self

    def realize(self) -> Self:
        """Compute the value now instead of when it is first needed."""
        eager.realize([self])
        return self

    @staticmethod
    def realize_all() -> None:
        """Compute every tensor that is still lazy in this thread."""
        eager.realize_all()

    def numpy(self) -> Array:
        """A copy of the value."""
        return self._read(np.ndarray.copy)

    def item(self) -> Any:
        """The only element, as a Python scalar."""
        if math.prod(self._node.shape) != 1:
            raise ShapeError(
                f"item needs exactly one element, but the shape is {self.shape}; "
                "reduce or index the tensor first, or use tolist()"
            )
        return self._read(np.ndarray.item)

    def tolist(self) -> Any:
        return self.numpy().tolist()

    def _read(self, extract: Callable[[Array], T]) -> T:
        if thread.open:
            note_read(node_of(self))
        return _extracted(self, extract)

    def __bool__(self) -> bool:
        if self._node.size != 1:
            raise ShapeError(
                f"the truth of a tensor of shape {self.shape} is ambiguous; use any() or all()"
            )
        return bool(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __index__(self) -> int:
        if self.dtype.is_float or self._node.size != 1:
            raise DTypeError(f"only one integer is an index, not {form(self.shape, self.dtype)}")
        return int(self.item())

    def __len__(self) -> int:
        if not self.shape:
            raise DTypeError("a scalar tensor has no length; use item() for its value")
        return self.shape[0]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("a tensor is a value and shares no memory; allow a copy")
        return self.numpy() if dtype is None else self.numpy().astype(dtype, copy=False)

    def __dlpack__(self, **options: Any) -> Any:
        return self.numpy().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return np.empty(0).__dlpack_device__()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.numpy(), None, self._node.device)

    def __repr__(self) -> str:
        # Showing a value cannot steer the program, so it does not count as a read on a tape.
        values = np.array2string(value_of(self), separator=", ", prefix="Tensor(")
        return f"Tensor({values}, dtype={self.dtype!r})"

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else repr(self)


def on_device(node: Node, device: str) -> Node:
    """The new `node`, on `device`. Off a tape, a value that is at hand goes there at once."""
    source = node.inputs[0] if node.op is _ALIAS else node
    is_at_hand = source.op is _DATA and (source is node or not thread.open)
    if is_at_hand and device not in ON_HOST:
        with eager.state_lock:
            value = build.stored(source)
            if not is_in(value, device):
                return build.data(moved(value, device), device)
    node.device = device
    return node


def node_of(tensor: Cell) -> Node:
    """The node that an op reads for `tensor`. Every op must get its operands through this."""
    recordings = thread.open
    node = tensor._node
    if not recordings or (node.serial > recordings[-1].start and node.op is not _DATA):
        return node
    if node.pending > eager.PENDING_LIMIT and node.serial < recordings[0].start:
        eager.realize([tensor])
        node = tensor._node
    for recording in recordings:
        node = recording.enter(tensor, node)
    return node


def original(tensor: Tensor) -> Tensor:
    """The tensor by whose identity to file state about `tensor`, which under jit is a stand-in."""
    found = thread.open[0].originals.get(id(tensor)) if thread.open else None
    if not isinstance(found, Handle._tensor_class):
        return tensor
    node_of(found)  # The trace now holds for this very tensor alone.
    return found


def assign(tensor: Cell, node: Node) -> None:
    """Point `tensor` at the value of `node`, and let every open tape know."""
    _point(tensor, build.alias(node) if thread.open else node)


def assign_new(tensor: Cell, node: Node) -> None:
    """`Tensor.assign` of a node that nothing else holds, and that so needs no alias."""
    node.device = tensor._node.device or node.device
    _point(tensor, node)


def _point(tensor: Cell, node: Node) -> None:
    if recordings := thread.open:
        node_of(tensor)
        for recording in recordings:
            recording.note_assign(tensor)
        repoint(tensor, node)
        note_op(recordings)
    else:
        with eager.state_lock:
            repoint(tensor, node)
        eager.defer(tensor)


def view_of(node: Node) -> Tensor:
    """A tensor that is `node` itself: no gradient source of its own, and never computed early."""
    tensor = object.__new__(Handle._tensor_class)
    tensor._node = node
    tensor._born = node.serial
    return tensor


def wrap(node: Node) -> Tensor:
    """The tensor that an op returns for `node`."""
    # An op that changed nothing hands back another tensor's source: an older node, or the alias
    # by which that tensor has just entered the tape.
    if thread.open and (next_serial() != node.serial + 1 or node.op is _ALIAS):
        node = build.alias(node)
    tensor = view_of(node)
    _note_result(tensor)
    return tensor


def _note_result(tensor: Cell) -> None:
    if not (recordings := thread.open):
        eager.defer(tensor)
        return
    note_op(recordings)
    if (returned := recordings[0].returned) is not None:
        returned.append(weakref.ref(tensor))


def from_array(array: Contents, device: str | None = None) -> Tensor:
    """A tensor that takes over `array`, under the terms of `build.data`."""
    return view_of(build.data(array, device))


def value_of(tensor: Cell) -> Array:
    """A copy of the value, for a use that no replay depends on: it is not noted as a read."""
    return _extracted(tensor, np.ndarray.copy)


def _extracted(tensor: Cell, extract: Callable[[Array], T]) -> T:
    """`extract` of the value, which another thread may be replaying into or assigning."""
    node = tensor._node
    if node.op is _DATA and not node.is_state:
        return extract(build.contents(node))
    del node  # A replay that came first would have to copy state that is held.
    with eager.state_lock:
        if tensor._node.op is _DATA:
            return extract(build.contents(tensor._node))
    eager.realize([tensor])
    node = tensor._node  # No replay overwrites a node that is held.
    return extract(*eager.arrays_of([node]))


def peek(tensor: Cell) -> Array | None:
    """The value if it is at hand, so that bad data can be refused early. Do not keep it."""
    value = tensor._node.value
    return value if isinstance(value, np.ndarray) else None


def as_state(tensor: Tensor) -> Tensor:
    """The value of `tensor` as a parameter or moment: what an open tape assigns to it persists."""
    if thread.open:
        tensor = from_array(value_of(tensor), tensor._node.device)
    tensor._born = -1
    return tensor


def with_gradient(
    value: Tensor, sources: Sequence[Tensor], rule: Callable[..., Sequence[Tensor | None]]
) -> Tensor:
    """`value`, with `rule(gradient, result, *sources)` giving each source's gradient.

    The rule is written with tensor ops, and is itself differentiated for higher orders. For those
    to be right it must compute from its arguments, not from tensors it closes over.
    """
    if not thread.open:
        return value

    def on_nodes(*nodes: Node) -> list[Node | None]:
        return [None if part is None else node_of(part) for part in rule(*map(view_of, nodes))]

    return wrap(gradients.with_gradient(node_of(value), list(map(node_of, sources)), on_nodes))


def _to_array(data: Any, dtype: DType | None) -> Array:
    first = data
    while isinstance(first, list | tuple) and first:
        first = first[0]
    is_typed = hasattr(first, "__array__")
    try:
        array = np.asarray(data)
        if not is_typed and dtype and dtype.is_integer:
            array = np.asarray(data, dtype.numpy)
    except OverflowError as error:
        raise DTypeError(f"Tensor: {error}; choose a wider dtype") from None
    except ValueError as error:
        if "inhomogeneous" in str(error):
            raise ShapeError("Tensor needs nested lists of equal lengths; pad the rows") from None
        raise DTypeError(f"Tensor cannot hold this data as {dtype}: {error}") from None
    if array.dtype == object and dtype and all(isinstance(x, numbers.Real) for x in array.flat):
        array = array.astype(np.float64)
    if array.dtype.kind in "OSUcmM":
        raise DTypeError(
            f"Tensor holds booleans, 64-bit integers and floats, got {type(first).__name__} "
            f"data of dtype {array.dtype}; convert it to real numbers first"
        )
    found = as_dtype(array.dtype)
    # NumPy makes floats of integers that lie on both sides of I64's upper bound.
    may_be_rounded = found.is_float and type(first) is int and not dtype
    if may_be_rounded and all(isinstance(x, int) for x in np.asarray(data, object).flat):
        raise DTypeError("Tensor: these integers do not all fit in I64; give U64 or a float dtype")
    return copied(array, dtype or (DType.F32 if found is DType.F64 and not is_typed else found))
