"""The `freezing` option: work on weights alone is kept until their memory is written.

Version counters miss writes through `.data`, by fused optimizers and in inference mode. So each
storage is marked copy-on-write, which PyTorch undoes before it gives anyone write access. Nothing
shares the storage, so nothing is ever copied: the mark only serves as a dirty bit.
"""

import warnings
import weakref
from collections.abc import Callable, Hashable

import torch
from torch import fx
from torch._guards import TracingContext

from zyxc.errors import ZyxcWarning
from zyxc.graph.dtypes import Array
from zyxc.locks import fork_safe_lock
from zyxc.pytorch.nodes import FROZEN
from zyxc.tensor.handle import from_array
from zyxc.tensor.tensor import Tensor

_SHARED = (
    "freezing packs some weights on every call, since they share memory with NumPy, a file or "
    "another process, whose writes PyTorch cannot see. Give each its own: p.data = p.data.clone()"
)

# Several plans may follow one storage, so a write that one of them sees gives it a new token.
_tokens = weakref.WeakKeyDictionary[torch.UntypedStorage, "_Token"]()
_lock = fork_safe_lock()


class _Token:
    """Plans that bind the very same array share what they pack of it."""

    def __init__(self) -> None:
        self.arrays = weakref.WeakValueDictionary[Hashable, Array]()


def mark_weights(graph: fx.Graph) -> None:
    """Mark the parameters and buffers among the inputs of the graph that is being compiled."""
    inputs = graph.find_nodes(op="placeholder")
    for at in TracingContext.get().fw_metadata.static_input_indices:
        inputs[at].meta[FROZEN] = True


class Weight:
    """A tensor that a plan holds, in step with one of PyTorch's."""

    def __init__(self, held: Tensor, array_of: Callable[[torch.Tensor], Array]) -> None:
        self._held, self._array_of = held, array_of
        self._stamp: tuple[_Token, int] | None = None

    def follow(self, weight: torch.Tensor) -> None:
        storage = weight.untyped_storage()
        # PyTorch forbids resizing exactly where others may have the address.
        is_private = storage.resizable()
        with _lock:
            if not (is_private and torch._C._is_cow_tensor(weight) and storage in _tokens):
                _tokens[storage] = _Token()
            stamp = _tokens[storage], weight.storage_offset()
            if stamp == self._stamp:
                return
            array = self._array_of(weight)
            view = array.ctypes.data, array.shape, array.dtype
            self._held.assign(from_array(stamp[0].arrays.setdefault(view, array)))
            if is_private:
                torch._lazy_clone(weight)  # This comes last, since taking the array is an access.
            else:
                warnings.warn(_SHARED, ZyxcWarning, stacklevel=1)
            self._stamp = stamp
