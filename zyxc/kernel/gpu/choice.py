"""Which GPU template a computation gets."""

from zyxc.kernel.computation import Computation
from zyxc.kernel.gpu.contraction import GpuContraction
from zyxc.kernel.gpu.ordered import GpuScan, GpuScatter
from zyxc.kernel.gpu.panels import Matrices
from zyxc.kernel.gpu.rows import GpuRows
from zyxc.kernel.gpu.target import GpuTarget
from zyxc.kernel.gpu.template import GpuTemplate


def gpu_template(computation: Computation, target: GpuTarget) -> GpuTemplate:
    if computation.is_ordered:
        return (GpuScan if computation.folds else GpuScatter)(computation, target)
    if matrices := Matrices.of(computation):
        return GpuContraction(computation, target, matrices)
    return GpuRows(computation, target)
