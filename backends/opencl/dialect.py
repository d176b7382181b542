"""The loop IR as OpenCL C. It keeps to version 1.2, but for subgroups."""

from collections.abc import Sequence
from dataclasses import replace

from zyxc.backends.gpu.printer import ENTRY_POINT
from zyxc.backends.gpu.scalar_c import ScalarC, held_as, pointer_to
from zyxc.graph.dtypes import DType
from zyxc.graph.ops import Op
from zyxc.kernel.ir.loops import (
    Access,
    Barrier,
    Buffer,
    Define,
    Function,
    If,
    Statement,
    Value,
    has_barrier,
    map_bodies,
)

_TYPES = {"f32": "float", "f64": "double"} | {
    f"{kind}{8 << power}": sign + name
    for kind, sign in (("i", ""), ("u", "u"))
    for power, name in enumerate(("char", "short", "int", "long"))
}
SUBGROUP = 16  # threads. Every device of Intel's has this size, and most others have a multiple.
SHUFFLE = "sub_group_shuffle_xor"
# OpenCL does not say which threads form a subgroup, so they are numbered by their subgroups.
_IN_SUBGROUP_ORDER = "get_sub_group_id() * get_max_sub_group_size() + get_sub_group_local_id()"
_SUBGROUPS = f"""#ifdef cl_intel_required_subgroup_size
#define SUBGROUPS __attribute__((intel_reqd_sub_group_size({SUBGROUP})))
#else
#define SUBGROUPS
#endif"""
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


def _closed(body: list[Statement]) -> list[Statement]:
    """If a group may skip its last barrier, PoCL takes the branches behind that to be uniform."""

    def inside(statements: list[Statement]) -> list[Statement]:
        return [map_bodies(x, _closed if isinstance(x, If) else inside) for x in statements]

    return [*inside(body), Barrier()] if has_barrier(*body) else body


class OpenCLPrinter(ScalarC):
    # oneAPI's CPU compiler turns tests of a bare thread index into loop bounds, and some wrongly.
    group_index, thread_index = "get_group_id(0)", "get_local_id(0) & 0xffff"
    inline, shared, prelude = "static inline", "__local", _PRELUDE

    def signature(self, arguments: Sequence[Buffer], threads: int) -> str:
        pointers = (f"__global {pointer_to(each)}" for each in arguments)
        size = f"__attribute__((reqd_work_group_size({threads}, 1, 1)))"
        return f"__kernel {size}\nvoid {ENTRY_POINT}({', '.join(pointers)})"

    def kernel(self, function: Function, arguments: Sequence[Buffer], groups: int) -> str:
        source = super().kernel(replace(function, body=_closed(function.body)), arguments, groups)
        if SHUFFLE not in source:
            return source
        self.support["subgroups"] = _SUBGROUPS
        return "SUBGROUPS " + source.replace(self.thread_index, _IN_SUBGROUP_ORDER)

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

    def shuffle_xor(self, text: str, dtype: DType, distance: int) -> str:
        widened = "(i32)" if dtype.itemsize < 4 else ""
        return f"({held_as(dtype)}){SHUFFLE}({widened}{text}, {distance})"
