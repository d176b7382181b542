"""A WebGPU device's limits, and the rejection of kernels that exceed them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from zyxc.backends.protocol import CompileError
from zyxc.backends.wgpu.library.constants import angle_loops
from zyxc.graph.dtypes import DType
from zyxc.graph.ops import Op
from zyxc.kernel.ir.loops import Buffer, Define, Function, If, Kind, Loop, Statement


@dataclass(frozen=True)
class Capabilities:
    """By default, what WebGPU guarantees."""

    has_i64: bool = False
    bindings: int = 8  # storage buffers of one kernel
    binding_bytes: int = 128 << 20
    groups_across: int = 65535  # along one dimension of the grid
    loop_steps: int | None = None  # after which a faulty driver ends a thread's loops

    def require(self, function: Function, arguments: Sequence[Buffer]) -> None:
        self.require_bindings([each.nbytes for each in arguments])
        if self.loop_steps and (steps := self._steps(function.body)) >= self.loop_steps:
            raise CompileError(
                f"a thread of this kernel may take {steps:,} steps through loops, but this WebGPU "
                f"driver silently ends them after {self.loop_steps:,}; install a newer Mesa, such "
                "as conda-forge's mesa-lavapipe, or use device='c'"
            )

    def require_bindings(self, sizes: Sequence[int]) -> None:
        if len(sizes) > self.bindings:
            raise CompileError(
                f"a kernel takes {len(sizes)} tensors, but this WebGPU device binds at most "
                f"{self.bindings}; split the kernel, or use another device"
            )
        if (largest := max(sizes, default=0)) > self.binding_bytes:
            raise CompileError(
                f"a kernel takes a tensor of {largest:,} bytes, but this WebGPU device binds at "
                f"most {self.binding_bytes:,}; use a smaller batch, split the tensor, or use "
                "another device"
            )

    def require_grid(self, groups: Sequence[int]) -> None:
        if max(groups) > self.groups_across:
            raise CompileError(
                f"groups is {tuple(groups)}, but this WebGPU device launches at most "
                f"{self.groups_across:,} along a dimension; spread them over two or three"
            )

    def _steps(self, body: Sequence[Statement]) -> int:
        """An upper bound. Threads in lockstep count both sides of a branch, and loop exits."""
        steps = 0
        for statement in body:
            match statement:
                case Loop(kind=Kind.GROUP | Kind.THREAD, body=inner):
                    steps += self._steps(inner)
                case Loop(start=start, stop=stop, body=inner):
                    steps += (max(0, (stop - start).high) + 1) * (self._steps(inner) + 1)
                case If(_, then, otherwise):
                    steps += self._steps(then) + self._steps(otherwise)
                case Define(value, Op() as op):
                    steps += self._library_steps(op, value.dtype)
        return steps

    def _library_steps(self, op: Op, dtype: DType) -> int:
        if op in (Op.SIN, Op.COS, Op.TAN):
            columns, significand_bytes = angle_loops(dtype)
            return (columns + 1) * (significand_bytes + 2)
        if op is Op.REM and dtype.is_float:
            limits = np.finfo(dtype.numpy)
            return 2 * limits.maxexp // limits.nexp + 2
        is_emulated = dtype.is_integer and dtype.itemsize == 8 and not self.has_i64
        return 65 if op in (Op.DIV, Op.REM) and is_emulated else 0
