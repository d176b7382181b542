"""The loop IR as HIP C++, and what each family of AMD's GPUs can do."""

from zyxc.backends.gpu.cuda_cpp import WIDEST_ACCESS, CudaCpp
from zyxc.backends.gpu.scalar_c import held_as
from zyxc.graph.dtypes import DType
from zyxc.kernel.gpu.target import GpuTarget, MatrixUnits

SHARED_BYTES = 64 << 10  # the least that a group has, which AMD calls its LDS
_MAX_POINTERS = 31  # A kernel loads them all into scalar registers, and more would spill.
_MFMA = MatrixUnits(rows=32, has_tf32=False, most_depth=32, most_stages=2)
# Each half of a warp holds all of an operand, which leaves few registers.
_WMMA = _MFMA._replace(rows=16, accumulators=16, most_depth=16, fewest_warps=8)
# By the start of the architecture's name. The MFMA of gfx90a flushes subnormals, so it is left out.
_MATRIX_UNITS = {
    "gfx942": _MFMA._replace(has_tf32=True),
    "gfx950": _MFMA,
    "gfx11": _WMMA,
    "gfx120": _WMMA,
}


def target_of(architecture: str, units: int, warp: int) -> GpuTarget:
    matrix = (each for name, each in _MATRIX_UNITS.items() if architecture.startswith(name))
    return GpuTarget(
        units=units,
        group_threads=1024,
        group_bytes=SHARED_BYTES,
        offset_bytes=WIDEST_ACCESS,
        subgroup=warp,
        arguments=_MAX_POINTERS,
        matrix=next(matrix, None),
    )


class HipPrinter(CudaCpp):
    def from_f16(self, text: str) -> str:
        return f"(f32)__builtin_bit_cast(_Float16, (u16){text})"

    def to_f16(self, text: str) -> str:
        return f"__builtin_bit_cast(u16, (_Float16)(f32){text})"

    def shuffle_xor(self, text: str, dtype: DType, distance: int) -> str:
        widened = "(i32)" if dtype.itemsize < 4 else ""
        return f"({held_as(dtype)})__shfl_xor({widened}{text}, {distance})"
