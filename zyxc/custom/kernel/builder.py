"""The public builder for the loop IR."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from zyxc.backends.c.toolchain import MissingCompiler
from zyxc.backends.protocol import Backend
from zyxc.custom.implementation import Implementation, Match
from zyxc.custom.kernel.array import Array, index_of
from zyxc.custom.kernel.compiled import Compiled, host
from zyxc.custom.kernel.draft import Block, Draft, unfinished
from zyxc.custom.kernel.expression import (
    Expression,
    Operand,
    Variable,
    aligned,
    apply,
    content_of,
    dtype_of,
    fitted,
    whole_number,
)
from zyxc.custom.kernel.portable import Portable
from zyxc.custom.kernel.tunable import TunableKernel
from zyxc.errors import ShapeError
from zyxc.graph.dtypes import AnyDType, DType, as_dtype
from zyxc.graph.node import Shape, type_text
from zyxc.graph.ops import Op
from zyxc.kernel.ir.index import Index, unflatten
from zyxc.kernel.ir.loops import Barrier, Buffer, Intrinsic, Kind, Space

_MIN_LANES = 4


class Kernel:
    """Portable code, recorded as Python runs through it once.

    >>> from zyxc import Kernel, Tensor
    >>> kernel = Kernel()
    >>> x, sums = kernel.input((2, 3)), kernel.output((2,))
    >>> for row in kernel.groups(2):
    ...     total = kernel.variable(0.0)
    ...     for column in kernel.range(3):
    ...         total += x[row, column]
    ...     sums[row] = total
    >>> kernel.compile()(Tensor([[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]])).tolist()
    [6.0, 15.0]
    """

    def __init__(self) -> None:
        self._draft = Draft(_lanes())
        self._parameters: dict[Buffer, Shape] = {}
        self._has_groups = False

    @property
    def lanes(self) -> int:
        """The most elements that a vector can have: as many F32 as the CPU computes at once."""
        return self._draft.lanes

    def input(self, shape: int | Sequence[int], dtype: AnyDType = DType.F32) -> Array:
        """The next input, which is read-only."""
        return self._parameter(Space.INPUT, shape, dtype)

    def output(self, shape: int | Sequence[int], dtype: AnyDType = DType.F32) -> Array:
        """The next output. The kernel must write all of it."""
        return self._parameter(Space.OUTPUT, shape, dtype)

    def local(self, shape: int | Sequence[int], dtype: AnyDType = DType.F32) -> Array:
        """Shared memory, for the threads of one group. It is uninitialized."""
        sizes, builder = _sizes("local", shape), self._draft.builder
        buffer = builder.local("local", as_dtype(dtype), math.prod(sizes), Space.SHARED)
        return Array(self._draft, buffer, sizes)

    def groups(self, *counts: int) -> Iterator[Any]:
        """Runs its body once for each group, in any order. A kernel has one such loop."""
        if self._has_groups or len(self._draft.blocks) > 1:
            raise ValueError("Kernel: a kernel has one loop over groups(), around all other blocks")
        self._has_groups = True
        sizes = _sizes("groups", counts or 1)
        count, draft = math.prod(sizes), self._draft
        with (
            draft.builder.loop("group", count, Kind.GROUP) as flat,
            draft.inside(Block(Kind.GROUP, [count - 1 - flat], list(flat.variables))),
        ):
            yield self._counters(unflatten(flat, [max(size, 1) for size in sizes]))

    def threads(self, *counts: int) -> Iterator[Any]:
        """Runs its body once for each thread of the group, and then waits for them all."""
        draft, sizes = self._draft, _sizes("threads", counts or 1)
        draft.require_inside(Kind.GROUP, "threads()")
        if draft.innermost(Kind.THREAD):
            raise ValueError("Kernel: threads() do not nest; give one of them several counts")
        with ExitStack() as loops:
            counters = [
                loops.enter_context(draft.builder.loop("member", size, Kind.THREAD))
                for size in sizes
            ]
            facts = [size - 1 - counter for size, counter in zip(sizes, counters, strict=True)]
            with draft.inside(Block(Kind.THREAD, facts)):
                yield self._counters(counters)

    def range(self, start: Operand, stop: Operand | None = None, step: int = 1) -> Iterator[Any]:
        """A loop, like Python's. The bounds may depend on counters; the step is positive."""
        draft = self._draft
        draft.require_inside(Kind.GROUP, "range()")
        if (stride := whole_number(step) or 0) < 1:
            raise ValueError(f"Kernel: range needs a positive integer as its step, got {step!r}")
        bounds = (0, start) if stop is None else (start, stop)
        first, end = (index_of(draft, bound, "a bound of range") for bound in bounds)
        count = (end - first + (stride - 1)) // stride
        with draft.builder.loop("step", count) as counter:
            position = first + counter * stride
            facts = [end - 1 - position]
            with draft.inside(Block(Kind.SERIAL, facts, list(counter.variables), (first, end))):
                yield Expression(draft, position)

    @contextmanager
    def when(self, condition: Operand) -> Iterator[None]:
        """Runs its body only if the Bool scalar `condition` holds."""
        draft, builder = self._draft, self._draft.builder
        draft.require_inside(Kind.GROUP, "when()")
        content = content_of(draft, condition)
        facts = content if isinstance(content, tuple) else ()
        controls = facts
        # The builder leaves out a branch that is never taken, but Python still runs through it.
        if not facts or any(fact.high < 0 for fact in facts):
            holds = fitted(draft, condition, DType.Bool, None, "condition")
            controls = (draft.bind(holds, 2) - 1,)
        for is_taken in builder.branches(controls):
            if is_taken:
                with draft.inside(Block(None, list(facts), [], controls)):
                    yield

    def barrier(self) -> None:
        """Waits for the group's other threads, whose writes can be read from then on."""
        draft = self._draft
        draft.require_inside(Kind.THREAD, "barrier()")
        within = draft.blocks[[block.kind for block in draft.blocks].index(Kind.THREAD) :]
        controls = {v for block in within for index in block.controls for v in index.variables}
        if not controls <= {variable for block in draft.blocks for variable in block.uniform}:
            raise ValueError(
                "Kernel: every thread of a group must reach a barrier, but this one is in a loop "
                "or branch that may differ between threads; move the barrier out of it"
            )
        draft.builder.emit(Barrier())

    def variable(self, initial: Operand, length: int | None = None) -> Variable:
        """A value that can change, of the dtype of `initial`. With `length` it is a vector."""
        draft = self._draft
        draft.require_inside(Kind.GROUP, "variable()")
        if length is None and isinstance(initial, Expression):
            length = initial.length
        if length is not None:
            self._require_length("variable", length)
        value = fitted(draft, initial, dtype_of([initial]), length, "variable")
        return Variable(draft, draft.builder.mutable(value), length)

    def where(self, condition: Operand, then: Operand, otherwise: Operand) -> Expression:
        """Chooses element by element. Both sides are computed."""
        return apply(self._draft, Op.WHERE, condition, then, otherwise)

    def fma(self, a: Operand, b: Operand, c: Operand) -> Expression:
        """`a * b + c`, rounded once where that is faster."""
        return apply(self._draft, Intrinsic.FMA, a, b, c)

    def arange(self, length: int) -> Expression:
        """The I32 vector 0, 1, 2 and so on."""
        self._require_length("arange", length)
        builder = self._draft.builder
        numbers = [builder.constant(lane, DType.I32) for lane in range(length)]
        return Expression(self._draft, builder.pack(numbers, self.lanes), length)

    def transpose(self, rows: Sequence[Expression]) -> list[Expression]:
        """The columns of the matrix that has these vectors as rows."""
        draft = self._draft
        self._require_length("transpose", len(rows))
        values, length = aligned(draft, Intrinsic.SHUFFLE, rows)
        if not all(isinstance(row, Expression) and row.length for row in rows):
            raise ShapeError("Kernel: transpose needs vectors as rows, got a scalar; load slices")
        columns = draft.builder.transpose(values + values[-1:] * (self.lanes - len(rows)))
        return [Expression(draft, column, len(rows)) for column in columns[:length]]

    def compile(self) -> Compiled:
        """A function from the input tensors to the output tensor, or to a tuple of several."""
        return Compiled(finished(self))

    def _implement(self, match: Match, backend: Backend) -> Implementation:
        kernel = finished(self)
        for role, own, wanted in (
            ("inputs", kernel.inputs, match.inputs),
            ("outputs", kernel.outputs, match.outputs),
        ):
            if own != list(wanted):
                declared, found = (", ".join(type_text(*x) for x in xs) for xs in (own, wanted))
                raise ShapeError(
                    f"the Kernel's {role} are ({declared}), but the match has ({found}); "
                    f"declare them in order, with the shapes and dtypes of match.{role}"
                )
        return TunableKernel(kernel, backend)

    def _parameter(self, space: Space, shape: int | Sequence[int], dtype: AnyDType) -> Array:
        if len(self._draft.blocks) > 1:
            raise ValueError(f"Kernel: {space.value}() belongs before the loop over groups()")
        sizes = _sizes(space.value, shape)
        number = sum(buffer.space is space for buffer in self._parameters)
        buffer = Buffer(f"{space.value}{number}", as_dtype(dtype), math.prod(sizes), space)
        self._parameters[buffer] = sizes
        return Array(self._draft, buffer, sizes)

    def _counters(self, indices: Sequence[Index]) -> Expression | tuple[Expression, ...]:
        counters = tuple(Expression(self._draft, index) for index in indices)
        return counters[0] if len(counters) == 1 else counters

    def _require_length(self, name: str, length: int) -> None:
        if not 1 <= (whole_number(length) or 0) <= self.lanes:
            raise ShapeError(
                f"Kernel: {name} needs a length from 1 to kernel.lanes ({self.lanes}), "
                f"got {length!r}"
            )


def finished(kernel: Kernel) -> Portable:
    """The kernel's loop IR. Raises if a block is still open."""
    if len(kernel._draft.blocks) > 1:
        raise unfinished()
    return Portable(kernel._parameters, kernel._draft.builder.function, kernel.lanes)


def _lanes() -> int:
    try:
        return host().target.vector_bytes // DType.F32.itemsize
    except MissingCompiler:  # A GPU needs none.
        return _MIN_LANES


def _sizes(name: str, shape: int | Sequence[int]) -> Shape:
    given = shape if isinstance(shape, Sequence) else [shape]
    sizes = [whole_number(size) for size in given]
    if any(size is None or size < 0 for size in sizes):
        raise ShapeError(f"Kernel: {name} needs Python integers that are not negative, got {shape}")
    return tuple(size or 0 for size in sizes)
