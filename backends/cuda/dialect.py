"""The loop IR as CUDA C++ that needs no headers."""

from collections.abc import Sequence

from zyxc.backends.gpu.printer import ENTRY_POINT
from zyxc.backends.gpu.scalar_c import ScalarC, held_as, pointer_to
from zyxc.graph.dtypes import DType
from zyxc.graph.ops import Op
from zyxc.kernel.gpu.target import GpuTarget
from zyxc.kernel.loops import Access, Buffer, Define, Intrinsic, Kind, Loop, Value

_AMPERE = 80  # the first architecture with BF16, and with the tensor core instructions used here
_WIDEST_ACCESS = 16  # bytes
_TYPES = {"f32": "float", "f64": "double"} | {
    f"{kind}{8 << power}": f"{sign} {name}"
    for kind, sign in (("i", "signed"), ("u", "unsigned"))
    for power, name in enumerate(("char", "short", "int", "long long"))
}
_PRELUDE = f"""{" ".join(f"typedef {c} {name};" for name, c in _TYPES.items())}
template <class T, int N>
struct alignas(N * sizeof(T) < {_WIDEST_ACCESS} ? N * sizeof(T) : {_WIDEST_ACCESS}) vec {{
  T at[N];
}};"""
_REINTERPRETATIONS = {
    ("f32", False): "__float_as_uint",
    ("f64", False): "__double_as_longlong",
    ("f32", True): "__uint_as_float",
    ("f64", True): "__longlong_as_double",
}
_LOAD_SQUARES = """vec<i32, 4> x;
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


def target_of(architecture: int, units: int) -> GpuTarget:
    """`architecture` is the compute capability, 80 for 8.0. The limits are those of every GPU."""
    return GpuTarget(
        units=units,
        group_threads=1024,
        group_bytes=48 << 10,
        offset_bytes=_WIDEST_ACCESS,
        subgroup=32,
        has_tensor_cores=architecture >= _AMPERE,
    )


class CudaPrinter(ScalarC):
    group_index, thread_index = "blockIdx.x", "threadIdx.x"
    inline, shared, prelude = "static __device__ __forceinline__", "__shared__", _PRELUDE

    def __init__(self, architecture: int) -> None:
        super().__init__()
        self._has_bf16 = architecture >= _AMPERE

    def signature(self, arguments: Sequence[Buffer], threads: int) -> str:
        pointers = map(pointer_to, arguments)
        bounds = f"__launch_bounds__({threads})"
        return f'extern "C" __global__ void {bounds}\n{ENTRY_POINT}({", ".join(pointers)})'

    def type(self, value: Value) -> str:
        name = held_as(value.dtype)
        return name if value.lanes == 1 else f"vec<{name}, {value.lanes}>"

    def loop_header(self, loop: Loop) -> list[str]:
        header = super().loop_header(loop)
        if loop.kind in (Kind.GROUP, Kind.THREAD):  # With its range, a division is a shift.
            name = self.name(loop.variable)
            header.append(f"  __builtin_assume({name} >= 0 && {name} < {loop.variable.extent});")
        return header

    def barrier(self) -> str:
        return "__syncthreads()"

    def reinterpret(self, text: str, source: DType, dtype: DType) -> str:
        for name, is_result in ((held_as(source), False), (held_as(dtype), True)):
            text = f"{_REINTERPRETATIONS.get((name, is_result), '')}({text})"
        return f"({held_as(dtype)}){text}"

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

    def moves_whole(self, access: Access) -> bool:
        return access.width in (2, 4, 8, 16) and access.buffer.dtype is not DType.Bool

    def vector_expression(self, definition: Define) -> str:
        value, op, operands, attr = definition
        names = ", ".join(map(self.name, operands))
        if op in (Intrinsic.MMA_F16, Intrinsic.MMA_BF16):
            body = _MMA.format(op.name.lower().removeprefix("mma_"))
            mma = self.function(self.type(value), op.name.lower(), _MMA_PARAMETERS, body)
            return f"{mma}({names})"
        if not isinstance(attr, Access):
            return f"{{{{{names}}}}}" if op is Intrinsic.PACK else f"{names}.at[{attr}]"
        if op is Intrinsic.LOAD:
            return f"*(const {self.type(value)} *)&{self.element(attr)}"
        body = _LOAD_SQUARES.format(".trans" * (op is Intrinsic.LOAD_SQUARES_TRANSPOSED))
        load = self.function(self.type(value), op.name.lower(), "const u16 *row", body)
        return f"{load}(&{self.element(attr)})"

    def vector_store(self, access: Access, value: Value) -> str:
        return f"*({self.type(value)} *)&{self.element(access)} = {self.name(value)}"

    def exchange(self, text: str, dtype: DType, distance: int) -> str:
        widened = "(i32)" * (dtype.itemsize < 4)
        return f"({held_as(dtype)})__shfl_xor_sync(0xffffffffu, {widened}{text}, {distance})"
