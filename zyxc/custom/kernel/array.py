"""A kernel's arrays. Every subscript is bounds-checked at build time."""

from __future__ import annotations

from typing import Any, NoReturn

from zyxc.custom.kernel.draft import Draft
from zyxc.custom.kernel.expression import Expression, Operand, content_of, fitted
from zyxc.errors import ShapeError
from zyxc.graph.node import Shape, type_text
from zyxc.kernel.ir.index import Index, flatten
from zyxc.kernel.ir.loops import Access, Buffer, Kind, Space


class Array:
    """Takes one subscript for each axis. A slice of the last axis is a vector."""

    def __init__(self, draft: Draft, buffer: Buffer, shape: Shape) -> None:
        self._draft, self._block, self._buffer = draft, draft.blocks[-1], buffer
        self.shape, self.dtype = shape, buffer.dtype

    def __repr__(self) -> str:
        return f"{self._buffer.name} {type_text(self.shape, self.dtype)}"

    def __getitem__(self, subscripts: Any) -> Expression:
        draft = self._draft
        if self._buffer.space is not Space.INPUT:
            draft.require_inside(Kind.GROUP, f"reading {self}")
        access, length = self._access(subscripts)
        value = draft.builder.load(access, draft.lanes if length else 1)
        if self.dtype.is_half:
            value = draft.builder.cast(value, self.dtype.accumulator)
        return Expression(draft, value, length)

    def __setitem__(self, subscripts: Any, value: Operand) -> None:
        draft = self._draft
        if self._buffer.space is Space.INPUT:
            raise ValueError(f"Kernel: {self} is read-only; write to an output or a local array")
        draft.require_inside(Kind.GROUP, f"writing {self}")
        access, length = self._access(subscripts)
        dtype = self.dtype.accumulator if self.dtype.is_half else self.dtype
        stored = fitted(draft, value, dtype, length, "place")
        draft.builder.store(access, draft.builder.cast(stored, self.dtype))

    def __iter__(self) -> NoReturn:
        raise TypeError(f"Kernel: Python cannot loop over {self}; subscript it in a kernel.range()")

    def _access(self, subscripts: Any) -> tuple[Access, int | None]:
        draft = self._draft
        draft.require_visible(self._block, repr(self))
        given = list(subscripts) if isinstance(subscripts, tuple) else [subscripts]
        if len(given) != len(self.shape) or any(isinstance(x, slice) for x in given[:-1]):
            raise IndexError(
                f"Kernel: {self} takes {len(self.shape)} subscripts, of which only the last may be "
                f"a slice, but got {len(given)}"
            )
        length = None
        if given and isinstance(given[-1], slice):
            given[-1], length = self._sliced(given[-1])
        position = [index_of(draft, subscript, f"a subscript of {self}") for subscript in given]
        for axis, (index, size) in enumerate(zip(position, self.shape, strict=True)):
            last = index + (length - 1 if length and axis == len(position) - 1 else 0)
            if not (draft.proves(index) and draft.proves(size - 1 - last)):
                raise IndexError(
                    f"Kernel: subscripts from {index.low} to {last.high} may leave axis {axis} of "
                    f"{self}; guard the access with kernel.when(), or clamp the subscript"
                )
        return Access(self._buffer, flatten(position, self.shape), length or 1), length

    def _sliced(self, part: slice) -> tuple[Operand, int]:
        draft, what = self._draft, f"a slice of {self}"
        start = 0 if part.start is None else part.start
        stop = self.shape[-1] if part.stop is None else part.stop
        length = index_of(draft, stop, what) - index_of(draft, start, what)
        if part.step is not None or length.terms or not 1 <= length.offset <= draft.lanes:
            raise ShapeError(
                f"Kernel: {what} needs no step and a fixed length from 1 to kernel.lanes "
                f"({draft.lanes}), got the length {length}; write it as [start : start + n]"
            )
        return start, length.offset


def index_of(draft: Draft, x: Operand, what: str) -> Index:
    index = content_of(draft, x)
    if not isinstance(index, Index):
        got = f"a computed {x.dtype}" if isinstance(x, Expression) else repr(x)
        raise IndexError(
            f"Kernel: {what} must be an integer of known range, got {got}; use loop counters and "
            "constants, or give an integer scalar a range with .clamp(low, high)"
        )
    return index
