"""A library call as a template: operands are copied into its layouts, and an epilogue follows."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from zyxc.graph.dtypes import DType
from zyxc.graph.ops import Op
from zyxc.kernel.dot_instructions import narrow_source
from zyxc.kernel.generator import Unsupported
from zyxc.kernel.ir.computation import Apply, Computation, Element, Expression, Output, Reduce
from zyxc.kernel.ir.index import Variable, ravel, volume
from zyxc.kernel.ir.loops import Buffer, Foreign, Space
from zyxc.kernel.lower.fused_op import cast
from zyxc.kernel.lower.simplify_axes import simplify_axes
from zyxc.kernel.template import LoopModule, Schedule, Template

_ALGORITHMS = (0, 1, 2, 3)


class LibraryCall(Template):
    """It has no model, so it is used only once it has been checked and timed.

    algorithm: which of those that the library's heuristics suggest
    """

    name = "library"

    def __init__(
        self, library: str, version: str, template_for: Callable[[Computation], Template]
    ) -> None:
        self._library, self._version, self._template_for = library, version, template_for
        self.call: dict[str, Any] = {}  # what the library is to do, as JSON
        self._before, self._after = list[Computation](), list[Computation]()
        self._read, self._written = dict[str, Buffer](), dict[str, Buffer]()
        self._workspaces: list[Buffer] = []

    def _workspace(self, dtype: DType, size: int) -> Buffer:
        name = f"staged{len(self._workspaces)}"
        self._workspaces.append(Buffer(name, dtype, size, Space.WORKSPACE))
        return self._workspaces[-1]

    def operand(self, role: str, value: Expression, *layouts: Sequence[Variable]) -> int:
        """Returns which of `layouts` it has. It is copied into the first if it has none."""
        for number, axes in enumerate(layouts):
            if isinstance(value, Element) and value.index == ravel(axes):
                self._read[role] = value.buffer
                return number
        self._read[role] = buffer = self._workspace(value.dtype, volume(axes := layouts[0]))
        copy = Output(Element(value.dtype, buffer, ravel(axes)), value)
        self._before.append(Computation(_looped(axes), (), (copy,)))
        return 0

    def scratch(self, role: str, dtype: DType, size: int) -> None:
        self._written[role] = self._workspace(dtype, size)

    def result(
        self,
        role: str,
        value: Expression,
        dtype: DType,
        axes: Sequence[Variable],
        outputs: Sequence[Output],
    ) -> None:
        """The library computes `value` and stores it as `dtype`. `outputs` follow from it."""
        (target, stored), *others = outputs
        is_whole = stored is value or (_is_cast(stored, dtype) and stored.parts[0] is value)
        if is_whole and not others and (target.dtype, target.index) == (dtype, ravel(axes)):
            self._written[role] = target.buffer
            return
        self.scratch(role, dtype, volume(axes))
        element = cast(Element(dtype, self._written[role], ravel(axes)), value.dtype)
        epilogue = Computation(_looped(axes), (), tuple(outputs))
        self._after.append(epilogue.rewritten(_looped(axes), (), {}, {value: element}))

    @property
    def space(self) -> dict[str, tuple[int, ...]]:
        return {"algorithm": _ALGORITHMS}

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(each.size for each in (*self._read.values(), *self._written.values()))

    def _canonicalize(self, schedule: Schedule) -> Schedule:
        return schedule

    def _heuristic_schedules(self) -> Iterable[Schedule]:
        return [{"algorithm": 0}]

    def seconds(self, schedule: Schedule) -> float:
        return math.inf

    def build(self, schedule: Schedule, module: LoopModule) -> None:
        roles: Mapping[str, Buffer] = self._read | self._written

        def source(arguments: Sequence[Buffer]) -> str:
            places = {role: arguments.index(buffer) for role, buffer in roles.items()}
            return json.dumps({**self.call, **schedule, "roles": places, "version": self._version})

        module.workspaces += self._workspaces
        for computation in self._before:
            self._template_for(simplify_axes(computation)).build_default(module)
        call = Foreign(self._library, source, self._read.values(), self._written.values())
        module.functions.append(call)
        for computation in self._after:
            self._template_for(simplify_axes(computation)).build_default(module)


def _looped(axes: Iterable[Variable]) -> tuple[Variable, ...]:
    return tuple(axis for axis in axes if axis.extent > 1)


def _is_cast(value: Expression, dtype: DType) -> bool:
    return isinstance(value, Apply) and value.op is Op.CAST and value.dtype is dtype


def operands_of(product: Reduce) -> tuple[Expression, Expression]:
    """Its two factors, as they were before they were widened if both were of one narrow type."""
    if product.dtype is not DType.F32 or len(product.factors) != 2:
        raise Unsupported
    a, b = product.factors
    narrow_a, narrow_b = narrow_source(a), narrow_source(b)
    is_narrow = narrow_a and narrow_b and narrow_a.dtype is narrow_b.dtype
    return (narrow_a, narrow_b) if narrow_a and narrow_b and is_narrow else (a, b)


def result_dtype(computation: Computation, product: Reduce, operands: DType) -> DType:
    """That of the operands, if the computation rounds the product to it before any other use."""
    users = [each for each in computation.expressions if product in each.parts]
    is_stored = any(value is product for _, value in computation.outputs)
    is_rounded = not is_stored and all(_is_cast(each, operands) for each in users)
    return operands if is_rounded else product.dtype
