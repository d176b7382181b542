"""The result of `max` or `min` along one axis, where PyTorch returns (values, indices)."""

from __future__ import annotations

import dis
import sys
from collections.abc import Iterator
from typing import Any

from zyxc.errors import DTypeError
from zyxc.graph.sizes.callers import user_frame
from zyxc.tensor import eager
from zyxc.tensor.ops import indexing, views
from zyxc.tensor.tensor import Tensor

_UNPACK_PAIR = bytes([dis.opmap["UNPACK_SEQUENCE"], 2])


class Extremes(Tensor):
    """The tensor of values. Uses that mistake it for a (values, indices) pair raise."""

    _indices: Tensor | None = None
    _has_given_indices = False

    def __init__(self, values: Tensor, indices: Tensor) -> None:
        super().__init__(values)
        self._indices = indices
        # Indices that stayed lazy would keep the input alive after the values were computed.
        eager.defer_together([self, indices])

    @property
    def values(self) -> Tensor:
        return Tensor(self)

    @property
    def indices(self) -> Tensor:
        if self._indices is None:
            raise DTypeError(
                "this result of max or min was assigned, or computed by a tape or jit, without "
                "its indices; take .indices before that"
            )
        self._has_given_indices = True
        return self._indices

    def __setattr__(self, name: str, value: Any) -> None:
        # On assignment, free the graph behind indices that were never requested.
        if (
            name == "_node"
            and self._indices is not None
            and not (self._has_given_indices or self._node.value is not None)
            and not eager.is_known(self._indices._node)
        ):
            self._indices = None
        super().__setattr__(name, value)

    def __getitem__(self, key: Any) -> Tensor:
        if type(key) is int and key in (0, 1) and user_frame() is sys._getframe(1):
            raise _not_a_pair(f"[{key}] would be one row of the values", f".values[{key}]")
        return indexing.getitem(self, key)

    def __iter__(self) -> Iterator[Tensor]:
        # Only the caller's bytecode distinguishes `a, b = result` from a loop over rows.
        caller = sys._getframe(1)
        is_unpacked = caller.f_code.co_code.startswith(_UNPACK_PAIR, caller.f_lasti)
        if is_unpacked and user_frame() is caller:
            raise _not_a_pair("unpacking would give rows of the values", "a, b = result.values")
        return views.iterate(self)

    def __reversed__(self) -> Iterator[Tensor]:
        return reversed(self.values)

    def __reduce__(self) -> tuple[Any, ...]:
        return Tensor, super().__reduce__()[1]


def _not_a_pair(fault: str, for_rows: str) -> DTypeError:
    return DTypeError(
        f"max(dim) and min(dim) return a tensor and not PyTorch's pair, so {fault}; "
        f"use .values and .indices, or for rows write {for_rows}"
    )
