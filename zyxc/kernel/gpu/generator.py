"""The generator that every GPU has."""

from collections.abc import Container
from dataclasses import replace

from zyxc.graph.dtypes import DType
from zyxc.kernel.generator import Generator, Unsupported
from zyxc.kernel.gpu.gemm import GpuGemm
from zyxc.kernel.gpu.map_reduce import GpuMapReduce
from zyxc.kernel.gpu.scan_scatter import GpuScan, GpuScatter
from zyxc.kernel.gpu.shared_tiles import GpuGemmView
from zyxc.kernel.gpu.target import GpuTarget
from zyxc.kernel.ir.computation import Computation
from zyxc.kernel.lower.fused_op import FusedOp, Lowered, lower
from zyxc.kernel.template import Template
from zyxc.kernel.tiled.lowering import TiledOp
from zyxc.kernel.tiled.template import Tiled

SUBGROUPS, TENSOR_CORES = "subgroups", "tensor-cores"
OPTIONAL = (SUBGROUPS, TENSOR_CORES, GpuGemm.name)  # Other templates can do their work.
ESSENTIAL = (GpuMapReduce.name, GpuScan.name, GpuScatter.name)


class LeftOut(Exception):
    """A fused op needs a template that is not to be used."""


class GpuGenerator(Generator):
    def __init__(self, fused_op: FusedOp, target: GpuTarget, left_out: Container[str] = ()) -> None:
        super().__init__(fused_op)
        if SUBGROUPS in left_out:
            target = replace(target, subgroup=1)
        if TENSOR_CORES in left_out:
            target = replace(target, has_tensor_cores=False)
        self.target, self._left_out = target, left_out
        self._scan_dtype = DType.F64 if target.has_f64 else DType.F32

    def _lower(self) -> Lowered:
        return lower(self.fused_op, self._scan_dtype, self.target.arguments)

    def _templates(self) -> list[Template]:
        if self.fused_op.is_tiled:
            if Tiled.name in self._left_out:
                raise Unsupported
            op = TiledOp(self.fused_op, self.lowered.arguments, self._scan_dtype)
            return [Tiled(op, self.target, lambda each, _: self.template_for(each))]
        return list(map(self.template_for, self.lowered.computations))

    def template_for(self, computation: Computation) -> Template:
        template: Template
        if computation.is_ordered:
            template = (GpuScan if computation.reductions else GpuScatter)(computation, self.target)
        elif GpuGemm.name not in self._left_out and (view := GpuGemmView.of(computation)):
            template = GpuGemm(computation, self.target, view)
        else:
            template = GpuMapReduce(computation, self.target)
        # The others finish their work with the map-reduce.
        if name := next((x for x in (GpuMapReduce.name, template.name) if x in self._left_out), ""):
            raise LeftOut(name)
        return template
