"""The generator that writes Triton."""

from dataclasses import replace

from zyxc.graph.dtypes import DType
from zyxc.graph.ops import VIEWS, Op
from zyxc.kernel.generator import Allowed, Unsupported
from zyxc.kernel.gpu.generator import GpuGenerator
from zyxc.kernel.gpu.shared_tiles import GpuGemmView
from zyxc.kernel.lower.fused_op import FusedOp, Tolerance
from zyxc.kernel.lower.nesting import Nesting
from zyxc.kernel.template import Template
from zyxc.kernel.triton.templates import TritonGemm, TritonTarget, TritonTiled

# TF32 has 10 bits after the point, and the instruction truncates both operands.
TF32_TOLERANCE = Tolerance(rtol=2**-7, atol=0.0)


class TritonGenerator(GpuGenerator):
    name = "triton"

    def __init__(self, fused_op: FusedOp, allowed: Allowed, target: TritonTarget) -> None:
        may_round = allowed.is_fast and target.matrix.has_tf32
        super().__init__(
            with_tf32(fused_op) if may_round else fused_op, target.gpu, allowed.disable
        )
        self._triton = target._replace(has_tf32=self.fused_op.tolerance is not None)

    def _templates(self) -> list[Template]:
        fused_op, computations = self.fused_op, self.lowered.computations
        if fused_op.program.sizes:
            raise Unsupported
        template: Template
        if fused_op.is_tiled:
            nesting = Nesting(fused_op, self.lowered.arguments)
            template = TritonTiled(nesting, self._triton, self.template_for)
        elif len(computations) == 1 and (view := GpuGemmView.of(computations[0])):
            template = TritonGemm(computations[0], view, self._triton)
        else:
            raise Unsupported
        if template.name in self._left_out:
            raise Unsupported
        return [template]


def with_tf32(fused_op: FusedOp) -> FusedOp:
    """It gets a tolerance unless the operands of all its matmuls are narrow."""
    steps = fused_op.program.instructions

    def is_narrow(at: int) -> bool:
        step = steps[at]
        is_view = step.op is Op.CAST or step.op in VIEWS - {Op.CONCAT}
        return step.dtype.is_half or (is_view and is_narrow(step.operands[0]))

    products = (each for each in steps if each.op is Op.CONTRACT and each.dtype is DType.F32)
    is_exact = all(is_narrow(at) for each in products for at in each.operands)
    return fused_op if is_exact else replace(fused_op, tolerance=TF32_TOLERANCE)
