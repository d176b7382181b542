"""What every attention kernel is given: the kind of mask, and its arguments as matrices."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from zyxc import Kernel

# Two vectors whose squares sum to less than this have a finite product, with room to spare.
_TAME = 1e30


class Mask(enum.Enum):
    NONE = enum.auto()
    CAUSAL = enum.auto()
    KEEP = enum.auto()  # Bool, true where attention is allowed
    FILL = enum.auto()  # Bool, true where it is not
    ADD = enum.auto()

    @property
    def is_input(self) -> bool:
        return self not in (Mask.NONE, Mask.CAUSAL)


class Variant(NamedTuple):
    mask: Mask
    spares_hidden_rows: bool = False  # a query that may attend to nothing gives zeros, not NaN


@dataclass(frozen=True)
class Matrix:
    """The last two axes of an array at one position of the others, from the element `origin`."""

    array: Any
    position: tuple[Any, ...] = ()
    origin: tuple[Any, Any] = (0, 0)
    is_transposed: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.array.shape[-2:])

    @property
    def transposed(self) -> Matrix:
        return replace(self, is_transposed=not self.is_transposed)

    def at(self, row: Any, column: Any = 0) -> Matrix:
        return replace(self, origin=self._subscripts((row, column))[-2:])

    def __getitem__(self, at: tuple[Any, Any]) -> Any:
        return self.array[self._subscripts(at)]

    def __setitem__(self, at: tuple[Any, Any], value: Any) -> None:
        self.array[self._subscripts(at)] = value

    def _subscripts(self, at: tuple[Any, Any]) -> tuple[Any, ...]:
        (row, column), (top, left) = at[::-1] if self.is_transposed else at, self.origin
        if isinstance(column, slice):
            return *self.position, top + row, slice(left + column.start, left + column.stop)
        return *self.position, top + row, left + column


class Operands:
    """Declares the kernel's parameters: q, k, v, any mask, and whatever else the match has."""

    def __init__(self, match: Any, variant: Variant) -> None:
        self.kernel = kernel = Kernel()
        self.inputs = [kernel.input(each.shape, each.dtype) for each in match.inputs]
        self.outputs = [kernel.output(each.shape, each.dtype) for each in match.outputs]
        self.variant, (self.scale,) = variant, match.scalars
        self.may_hide = variant.mask not in (Mask.NONE, Mask.ADD)
        *self.heads, self.queries, self.width = self.inputs[0].shape
        self.keys, self.value_width = self.inputs[2].shape[-2:]

    def matrix(self, array: Any, head: Sequence[Any]) -> Matrix:
        """An axis shorter than that of the queries is shared by neighbouring heads."""
        sizes = zip(head, self.heads, array.shape, strict=False)
        return Matrix(array, tuple(at // (heads // own) for at, heads, own in sizes))

    def are_tame(self, squares: Any) -> Any:
        """Whether elements with this sum of squares are too small for any score to overflow."""
        return squares < _TAME / max(1.0, abs(self.scale))

    def share(self, total: Any) -> Any:
        if self.variant.spares_hidden_rows:
            return self.kernel.where(total == 0, 0.0, 1 / total)
        return 1 / total
