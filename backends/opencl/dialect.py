"""The loop IR as OpenCL C 1.2."""

from collections.abc import Sequence
from dataclasses import replace

from zyxc.backends.gpu.printer import ENTRY_POINT
from zyxc.backends.gpu.scalar_c import ScalarC, held_as, pointer_to
from zyxc.graph.dtypes import DType
from zyxc.graph.ops import Op
from zyxc.kernel.loops import Access, Barrier, Buffer, Define, Function, Value, walk

_TYPES = {"f32": "float", "f64": "double"} | {
    f"{kind}{8 << power}": sign + name
    for kind, sign in (("i", ""), ("u", "u"))
    for power, name in enumerate(("char", "short", "int", "long"))
}
_PRELUDE = """#pragma OPENCL FP_CONTRACT OFF
#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
typedef double f64;
#endif
""" + " ".join(f"typedef {c} {name};" for name, c in _TYPES.items() if name != "f64")

# From here on the right value is 1. A driver may stay an ulp short, which gradients magnify.
_SATURATION = {
    (Op.TANH, DType.F32): "9.02f",
    (Op.TANH, DType.F64): "19.1",
    (Op.ERF, DType.F32): "3.92f",
    (Op.ERF, DType.F64): "5.93",
}


class OpenCLPrinter(ScalarC):
    group_index, thread_index = "get_group_id(0)", "get_local_id(0)"
    inline, shared, prelude = "static inline", "__local", _PRELUDE

    def signature(self, arguments: Sequence[Buffer], threads: int) -> str:
        pointers = (f"__global {pointer_to(each)}" for each in arguments)
        size = f"__attribute__((reqd_work_group_size({threads}, 1, 1)))"
        return f"__kernel {size}\nvoid {ENTRY_POINT}({', '.join(pointers)})"

    def kernel(self, function: Function, arguments: Sequence[Buffer], groups: int) -> str:
        if any(isinstance(each, Barrier) for each in walk(function.body)):
            # After an early return, PoCL takes branches behind the last barrier to be uniform.
            function = replace(function, body=[*function.body, Barrier()])
        return super().kernel(function, arguments, groups)

    def type(self, value: Value) -> str:
        name = held_as(value.dtype)
        return name if value.lanes == 1 else f"{_TYPES[name]}{value.lanes}"

    def _operation(self, op: Op, dtype: DType, names: list[str]) -> str:
        text = super()._operation(op, dtype, names)
        if edge := _SATURATION.get((op, dtype)):
            return f"{names[0]} > {edge} ? 1 : {names[0]} < -{edge} ? -1 : {text}"
        return text

    def barrier(self) -> str:
        return "barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)"

    def reinterpret(self, text: str, source: DType, dtype: DType) -> str:
        return f"as_{_TYPES[held_as(dtype)]}({text})"

    def from_f16(self, text: str) -> str:
        body = "return vload_half(0, (const half *)&x);"
        return f"{self.function('f32', 'from_f16', 'u16 x', body)}({text})"

    def to_f16(self, text: str) -> str:
        body = "u16 bits; vstore_half_rte(x, 0, (half *)&bits); return bits;"
        return f"{self.function('u16', 'to_f16', 'f32 x', body)}({text})"

    def moves_whole(self, access: Access) -> bool:
        return access.width in (2, 4, 8, 16) and access.buffer.dtype is not DType.Bool

    def vector_expression(self, definition: Define) -> str:
        value, _, operands, attr = definition
        names = [self.name(operand) for operand in operands]
        if isinstance(attr, Access):
            return f"vload{attr.width}(0, &{self.element(attr)})"
        if isinstance(attr, int):
            return f"{names[0]}.s{attr:x}"
        return f"({self.type(value)})({', '.join(names)})"

    def vector_store(self, access: Access, value: Value) -> str:
        return f"vstore{access.width}({self.name(value)}, 0, &{self.element(access)})"

    def exchange(self, text: str, dtype: DType, distance: int) -> str:
        raise AssertionError("OpenCL does not say which threads form a subgroup, so none is used")
