"""The loop IR as CUDA C++, with NVIDIA's own instructions in PTX."""

from zyxc.backends.gpu.cuda_cpp import WIDEST_ACCESS, CudaCpp
from zyxc.backends.gpu.scalar_c import held_as
from zyxc.graph.dtypes import DType
from zyxc.graph.ops import Op
from zyxc.kernel.gpu.target import GpuTarget, MatrixUnits
from zyxc.kernel.ir.loops import Access, Define, Intrinsic

_AMPERE = 80  # the first architecture with BF16, and with the tensor core instructions used here
WARP = 32
_MATRIX_UNITS = MatrixUnits(rows=64, has_tf32=True)  # sm_90's `wgmma` takes four warps.
_LDMATRIX = """vec<i32, 4> x;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4{}.shared.b16 {{%0, %1, %2, %3}}, [%4];"
    : "=r"(x.at[0]), "=r"(x.at[1]), "=r"(x.at[2]), "=r"(x.at[3])
    : "r"((u32)__cvta_generic_to_shared(row)) : "memory");
  return x;"""
_MMA_PARAMETERS = "i32 a0, i32 a1, i32 a2, i32 a3, i32 b0, i32 b1, f32 c0, f32 c1, f32 c2, f32 c3"
_MMA = """asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.{0}.{0}.f32 "
    "{{%0, %1, %2, %3}}, {{%4, %5, %6, %7}}, {{%8, %9}}, {{%0, %1, %2, %3}};"
    : "+f"(c0), "+f"(c1), "+f"(c2), "+f"(c3)
    : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
  return {{{{c0, c1, c2, c3}}}};"""


def shared_bytes_of(architecture: int) -> int:
    """What a launch can ask for, from sm_80 on. A kernel may declare only 48 KiB."""
    return {80: 163, 87: 163, 90: 227, 100: 227, 103: 227, 110: 227}.get(architecture, 99) << 10


def target_of(architecture: int, units: int) -> GpuTarget:
    """`architecture` is the compute capability, 80 for 8.0. The limits are those of every GPU."""
    return GpuTarget(
        units=units,
        group_threads=1024,
        group_bytes=48 << 10,
        offset_bytes=WIDEST_ACCESS,
        subgroup=WARP,
        has_tensor_cores=architecture >= _AMPERE,
        matrix=_MATRIX_UNITS if architecture >= _AMPERE else None,
    )


class CudaPrinter(CudaCpp):
    def __init__(self, architecture: int) -> None:
        super().__init__(WARP)
        self._has_bf16 = architecture >= _AMPERE

    def from_f16(self, text: str) -> str:
        body = 'f32 y; asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x)); return y;'
        return f"{self.function('f32', 'from_f16', 'u16 x', body)}({text})"

    def to_f16(self, text: str) -> str:
        return self._narrowed(text, "f16")

    def _narrowed(self, text: str, kind: str) -> str:
        body = f'u16 y; asm("cvt.rn.{kind}.f32 %0, %1;" : "=h"(y) : "f"(x)); return y;'
        return f"{self.function('u16', f'to_{kind}', 'f32 x', body)}({text})"

    def expression(self, definition: Define) -> str:
        value, op, operands, _ = definition
        if op is Op.CAST and value.dtype is DType.BF16 and self._has_bf16:
            return self._narrowed(self.name(operands[0]), "bf16")
        return super().expression(definition)

    def vector_expression(self, definition: Define) -> str:
        value, op, operands, attr = definition
        names = ", ".join(map(self.name, operands))
        if op in (Intrinsic.MMA_F16, Intrinsic.MMA_BF16):
            body = _MMA.format(op.name.lower().removeprefix("mma_"))
            mma = self.function(self.type(value), op.name.lower(), _MMA_PARAMETERS, body)
            return f"{mma}({names})"
        if op is Intrinsic.LOAD or not isinstance(attr, Access):
            return super().vector_expression(definition)
        is_plain = op is Intrinsic.LOAD_FRAGMENTS
        name = "load_squares" if is_plain else "load_squares_transposed"
        body = _LDMATRIX.format("" if is_plain else ".trans")
        load = self.function(self.type(value), name, "const u16 *row", body)
        return f"{load}(&{self.element(attr)})"

    def shuffle_xor(self, text: str, dtype: DType, distance: int) -> str:
        widened = "(i32)" if dtype.itemsize < 4 else ""
        return f"({held_as(dtype)})__shfl_xor_sync(0xffffffffu, {widened}{text}, {distance})"
