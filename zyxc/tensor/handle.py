"""The base of `Tensor`: a handle on a graph node, with construction, assignment and reading."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeVar

import numpy as np

from zyxc.backends.devices import ON_HOST, canonical_device, copy_to_gpu, is_on_gpu, shared_gpu
from zyxc.errors import DTypeError, ShapeError
from zyxc.graph import build
from zyxc.graph.dtypes import AnyDType, Array, DType, as_dtype
from zyxc.graph.encoded import Encoded
from zyxc.graph.host.memory import Contents, copied
from zyxc.graph.limits import MAX_AXES
from zyxc.graph.node import Node, Shape, constant, next_serial, type_text
from zyxc.graph.ops import Op
from zyxc.graph.sizes import symbols
from zyxc.graph.sizes.symbols import Real, Size
from zyxc.graph.transforms import gradients
from zyxc.tensor import dlpack, eager
from zyxc.tensor.tracing.recording import Cell, Role, note_op, note_read, repoint, thread

if TYPE_CHECKING:
    from zyxc.tensor.tensor import Tensor

T = TypeVar("T")

# Looking a member up on an enum is slow, and every op passes through here.
_DATA, _ALIAS = Op.DATA, Op.ALIAS


class Handle(Cell):
    """A tensor without ops. The op library depends on this class, and `Tensor` adds the ops."""

    __slots__ = ()
    _tensor_class: ClassVar[type[Tensor]]

    def __init__(self, data: Any, dtype: AnyDType | None = None, device: str | None = None) -> None:
        """Copy a scalar, a nested list, an array or another tensor."""
        wanted = None if dtype is None else as_dtype(dtype)
        if isinstance(data, Handle):
            node = build.alias(build.cast(node_of(data), wanted or data.dtype))
        elif Size.is_in_use and _has_sizes(data):
            node = _of_sizes(data, wanted)
        else:
            node = build.data(_to_array(data, wanted))
        if device is not None:
            node = on_device(node, canonical_device(device))
        self._node = node
        self._created_at = node.serial
        self._role = None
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
            exact = tuple(map(symbols.value_of, self.shape))
            filled = copied(np.full(exact, _to_array(value, self.dtype)), self.dtype)
            value = view_of(build.data(filled, None, self.shape))
        elif not isinstance(value, Handle):
            value = Handle(value, self.dtype if isinstance(value, list | tuple) else None)
        old, new = self._node, value._node
        if new.shape != old.shape or new.dtype is not old.dtype:
            error = ShapeError if value.shape != self.shape else DTypeError
            raise error(
                "assign keeps shape and dtype, but the tensor is "
                f"{type_text(self.shape, self.dtype)} and the value is "
                f"{type_text(value.shape, value.dtype)}; reshape or cast the value"
            )
        node = build.reshape(node_of(value), old.shape)  # They may be equal only by a guard.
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
        if symbols.value_of(self._node.size) != 1:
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
        return _read_value(self, extract)

    def __bool__(self) -> bool:
        if symbols.value_of(self._node.size) != 1:
            raise ShapeError(
                f"the truth of a tensor of shape {self.shape} is ambiguous; use any() or all()"
            )
        return bool(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __index__(self) -> int:
        if self.dtype.is_float or symbols.value_of(self._node.size) != 1:
            raise DTypeError(
                f"only one integer is an index, not {type_text(self.shape, self.dtype)}"
            )
        return int(self.item())

    def __len__(self) -> int:
        if not self.shape:
            raise DTypeError("a scalar tensor has no length; use item() for its value")
        return self.shape[0]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("a tensor is a value and shares no memory; allow a copy")
        return self.numpy() if dtype is None else self.numpy().astype(dtype, copy=False)

    def __dlpack__(self, *, copy: bool | None = None, **options: Any) -> Any:
        if copy is False:
            raise BufferError("a tensor is a value and shares no memory; allow a copy")
        # A consumer that names no stream, as NumPy, knows of no GPU.
        wanted = options.get("dl_device") or (dlpack.CUDA if "stream" in options else dlpack.CPU,)
        if wanted[0] == dlpack.CPU or not self.device.startswith("cuda"):
            return dlpack.to_capsule(self.numpy(), **options)
        if thread.open:
            note_read(node_of(self))
        gpu = shared_gpu(self.device)
        with eager.state_lock:
            eager.realize([self])
            own = gpu.copied(*eager.stored_values([self._node]))
        return dlpack.to_device_capsule(gpu, own, options)

    def __dlpack_device__(self) -> tuple[int, int]:
        if self.device.startswith("cuda"):
            return dlpack.CUDA, shared_gpu(self.device).ordinal
        return dlpack.CPU, 0

    def __reduce__(self) -> tuple[Any, ...]:
        arguments = self.numpy(), None, self._node.device
        role = self._role and Role(self._role.requires_grad)
        return type(self), arguments, (None, {"_role": role})

    def __repr__(self) -> str:
        if self._node.pending < 0:
            return f"Tensor(traced {type_text(self.shape, self.dtype)})"
        # Printing cannot affect control flow, so a tape does not count it as a read.
        values = np.array2string(value_of(self), separator=", ", prefix="Tensor(")
        return f"Tensor({values}, dtype={self.dtype!r})"

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else repr(self)


def on_device(node: Node, device: str) -> Node:
    """Place the new `node` on `device`. Outside a tape, a computed value is copied there now."""
    source = node.inputs[0] if node.op is _ALIAS else node
    is_computed = source.op is _DATA and (source is node or not thread.open)
    if is_computed and device not in ON_HOST:
        with eager.state_lock:
            value = build.stored(source)
            if not (is_on_gpu(value, device) or isinstance(value, Encoded)):
                return build.data(copy_to_gpu(value, device), device, node.shape)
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
        node = recording.capture(tensor, node)
    return node


def original(tensor: Tensor) -> Tensor:
    """The real tensor behind a jit proxy, or else `tensor`. Key per-tensor state by its id."""
    found = thread.open[0].originals.get(id(tensor)) if thread.open else None
    if not isinstance(found, Handle._tensor_class):
        return tensor
    node_of(found)  # This specializes the trace to this very tensor.
    return found


def assign(tensor: Cell, node: Node) -> None:
    """Point `tensor` at the value of `node`, and let every open tape know."""
    _set_node(tensor, build.alias(node) if thread.open else node)


def assign_new(tensor: Cell, node: Node) -> None:
    """`Tensor.assign` of a node that nothing else holds, and that so needs no alias."""
    node.device = tensor._node.device or node.device
    _set_node(tensor, node)


def _set_node(tensor: Cell, node: Node) -> None:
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


def view_of(node: Node, cls: type[Tensor] | None = None) -> Tensor:
    """Wrap `node` with no alias or bookkeeping: not a distinct gradient source, and left lazy."""
    tensor = object.__new__(cls or Handle._tensor_class)
    tensor._node = node
    tensor._created_at = node.serial
    tensor._role = None
    return tensor


def as_subclass(tensor: Tensor, cls: type[Tensor]) -> Tensor:
    """`tensor` as the subclass that it had when traced, if that class is one of zyxc's."""
    is_own = cls is not type(tensor) and cls.__module__.startswith("zyxc.")
    return view_of(tensor._node, cls) if is_own else tensor


def wrap(node: Node) -> Tensor:
    """The tensor that an op returns for `node`."""
    # A no-op returns a node that another tensor owns: an older one, or the alias by which that
    # tensor has just entered the tape. A new alias keeps their gradients apart.
    if thread.open and (next_serial() != node.serial + 1 or node.op is _ALIAS):
        node = build.alias(node)
    tensor = view_of(node)
    _note_result(tensor)
    return tensor


def _note_result(tensor: Cell) -> None:
    if recordings := thread.open:
        note_op(recordings)
    else:
        eager.defer(tensor)


def from_array(array: Contents, device: str | None = None) -> Tensor:
    """A tensor that takes ownership of `array`; see `build.data`."""
    return view_of(build.data(array, device))


def tensor_maker(shape: Shape, dtype: DType, device: str | None) -> Callable[[Contents], Tensor]:
    """A faster `from_array` for one shape and dtype, for the outputs of replays."""
    pending = build.data(np.broadcast_to(np.empty((), dtype.numpy), shape)).pending
    new, cls = object.__new__, Handle._tensor_class

    def make(array: Contents) -> Tensor:
        node, tensor = new(Node), new(cls)
        node.op, node.inputs, node.attr = _DATA, (), None
        node.shape, node.dtype, node.device = shape, dtype, device
        node.value, node.is_state, node.pending = array, False, pending
        tensor._node, tensor._role = node, None
        tensor._created_at = node.serial = next_serial()
        return tensor

    return make


def value_of(tensor: Cell) -> Array:
    """A copy of the value that open tapes do not record as a read. No replay may depend on it."""
    return _read_value(tensor, np.ndarray.copy)


def _read_value(tensor: Cell, extract: Callable[[Array], T]) -> T:
    """Apply `extract` to the value, safely while another thread replays into or assigns it."""
    node = tensor._node
    if node.op is _DATA and not node.is_state:
        return extract(node.value if type(node.value) is np.ndarray else build.contents(node))
    del node  # Holding the node would force a concurrent replay to copy the state.
    with eager.state_lock:
        if tensor._node.op is _DATA:
            return extract(build.contents(tensor._node))
    eager.realize([tensor])
    node = tensor._node  # No replay overwrites a node that is held.
    return extract(*eager.arrays_of([node]))


def peek(tensor: Cell) -> Array | None:
    """The value if it is already on the host, for early validation. Do not keep the array."""
    value = tensor._node.value
    return value if isinstance(value, np.ndarray) else None


def as_state(tensor: Tensor) -> Tensor:
    """`tensor` as persistent state, such as a parameter: assigns on an open tape carry over."""
    if thread.open:
        tensor = from_array(value_of(tensor), tensor._node.device)
    tensor._created_at = -1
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


def _has_sizes(data: Any) -> bool:
    """Whether it is a size that varies, or a list with one that is no longer than a shape."""
    is_short = isinstance(data, list | tuple) and len(data) <= MAX_AXES
    return any(isinstance(each, Size | Real) for each in (data if is_short else [data]))


def _of_sizes(data: Any, dtype: DType | None) -> Node:
    if not isinstance(data, list | tuple):
        return constant(data, (), dtype or (DType.F32 if isinstance(data, Real) else DType.I64))
    dtype = dtype or as_dtype(_to_array(list(map(symbols.value_of, data)), None).dtype)
    return build.concat([constant(each, (1,), dtype) for each in data], 0)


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
