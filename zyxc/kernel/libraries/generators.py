"""The generators that call a library."""

import abc
from dataclasses import replace

from zyxc.graph.ops import Op
from zyxc.kernel.generator import Allowed, Unsupported
from zyxc.kernel.gpu.generator import GpuGenerator
from zyxc.kernel.gpu.target import GpuTarget
from zyxc.kernel.libraries.attention import describe_attention
from zyxc.kernel.libraries.convolution import describe_convolution
from zyxc.kernel.libraries.gemm import describe_gemm
from zyxc.kernel.libraries.staging import LibraryCall
from zyxc.kernel.lower.fused_op import FusedOp, Lowered, Tolerance, lower
from zyxc.kernel.lower.nesting import Nesting
from zyxc.kernel.template import Template
from zyxc.kernel.triton.generator import with_tf32

# It rounds the weights before they are normalized, and its results.
_ATTENTION_TOLERANCE = Tolerance(rtol=2**-5, atol=0.0)


class _Library(GpuGenerator):
    library: str
    is_library = True

    def __init__(
        self, fused_op: FusedOp, allowed: Allowed, target: GpuTarget, version: str
    ) -> None:
        super().__init__(self._with_tolerance(fused_op, allowed), target, allowed.disable)
        self._allowed, self._version = allowed, version

    def _with_tolerance(self, fused_op: FusedOp, allowed: Allowed) -> FusedOp:
        return with_tf32(fused_op) if allowed.is_fast else fused_op

    @abc.abstractmethod
    def _describe(self, call: LibraryCall) -> None: ...

    def _templates(self) -> list[Template]:
        if self.fused_op.program.sizes:
            raise Unsupported
        self._describe(call := LibraryCall(self.library, self._version, self.template_for))
        return [call]


class CublasMatmul(_Library):
    name, library = "cublas-matmul", "cublas"

    def _describe(self, call: LibraryCall) -> None:
        if len(computations := self.lowered.computations) != 1:
            raise Unsupported
        describe_gemm(call, computations[0], self._allowed.is_fast)


class CudnnConvolution(_Library):
    name, library = "cudnn-convolution", "cudnn"

    def _lower(self) -> Lowered:
        return lower(self.fused_op, simplifies=False)  # Merged axes would hide the channels.

    def _describe(self, call: LibraryCall) -> None:
        ops = {each.op for each in self.fused_op.program.instructions}
        if Op.WINDOW not in ops or len(self.lowered.computations) != 1:
            raise Unsupported
        describe_convolution(call, self.lowered.computations[0], self._allowed.is_fast)


class CudnnAttention(_Library):
    name, library = "cudnn-attention", "cudnn"

    def _with_tolerance(self, fused_op: FusedOp, allowed: Allowed) -> FusedOp:
        return replace(fused_op, tolerance=_ATTENTION_TOLERANCE)

    def _describe(self, call: LibraryCall) -> None:
        program, allowed = self.fused_op.program, self._allowed
        is_narrow = all(program.instructions[at].dtype.is_half for at in program.outputs)
        may_round = is_narrow or allowed.is_fast or allowed.has_low_precision
        is_ordered = any(each.op in (Op.SCAN, Op.SCATTER) for each in program.instructions)
        if is_ordered or not (self.fused_op.is_tiled and may_round):
            raise Unsupported
        describe_attention(call, Nesting(self.fused_op, self.lowered.arguments))
