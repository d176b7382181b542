"""The part of CUDA C++ that HIP has too. It needs no headers."""

from collections.abc import Sequence

from zyxc.backends.executable import Code
from zyxc.backends.gpu.printer import ENTRY_POINT, HALT
from zyxc.backends.gpu.scalar_c import ScalarC, held_as, pointer_to
from zyxc.graph.dtypes import DType
from zyxc.kernel.ir.loops import Access, Buffer, Define, Intrinsic, Kind, Loop, Space, Value

WIDEST_ACCESS = 16  # bytes
_MERGED_THREADS = 256  # With more, a part might lack the registers that it has alone.
_TYPES = {"f32": "float", "f64": "double"} | {
    f"{kind}{8 << power}": f"{sign} {name}"
    for kind, sign in (("i", "signed"), ("u", "unsigned"))
    for power, name in enumerate(("char", "short", "int", "long long"))
}
_PRELUDE = f"""{" ".join(f"typedef {c} {name};" for name, c in _TYPES.items())}
template <class T, int N>
struct alignas(N * sizeof(T) < {WIDEST_ACCESS} ? N * sizeof(T) : {WIDEST_ACCESS}) vec {{
  T at[N];
}};"""
_REINTERPRETATIONS = {
    ("f32", False): "__float_as_uint",
    ("f64", False): "__double_as_longlong",
    ("f32", True): "__uint_as_float",
    ("f64", True): "__longlong_as_double",
}


class CudaCpp(ScalarC):
    group_index, thread_index = "blockIdx.x", "threadIdx.x"
    inline, shared, prelude = "static __device__ __forceinline__", "__shared__", _PRELUDE

    def __init__(self, warp: int) -> None:
        super().__init__()
        self._warp = warp

    def signature(self, arguments: Sequence[Buffer], threads: int) -> str:
        pointers = map(pointer_to, arguments)
        bounds = f"__launch_bounds__({threads})"
        return f'extern "C" __global__ void {bounds}\n{ENTRY_POINT}({", ".join(pointers)})'

    def may_merge(self, codes: Sequence[Code]) -> bool:
        """A part's spare threads exit, and a barrier does not wait for warps that have."""
        threads = max(code.threads for code in codes)
        waiting = {code.threads for code in codes if self.barrier() in code.source} - {threads}
        return threads <= _MERGED_THREADS and all(x % self._warp == 0 for x in waiting)

    def merged(self, parts: Sequence[tuple[Code, Sequence[int]]], written: tuple[int, ...]) -> Code:
        names, functions, calls, first = dict[Code, str](), [], [], 0
        for code, numbers in parts:
            parameters, _, body = code.source.partition(f"{ENTRY_POINT}(")[2].partition(") {\n")
            if code not in names:
                names[code], body = f"part{len(names)}", body.replace(self.group_index, "group")
                functions.append(
                    f"{self.inline} void {names[code]}(u32 group, {parameters}) {{\n{body}"
                )
            types = (each.rpartition("*")[0] for each in parameters.split(", "))
            given = [f"({kind}*)a{at}" for kind, at in zip(types, numbers, strict=False)]
            call = f"{names[code]}(blockIdx.x - {first}, {', '.join([*given, HALT.name])})"
            first += code.groups[0]
            calls.append(
                f"if (blockIdx.x < {first}) {{ if (threadIdx.x < {code.threads}) {call}; }}"
            )
        count = 1 + max(at for _, numbers in parts for at in numbers)
        pointers = [Buffer(f"a{at}", DType.U8, 1, Space.OUTPUT) for at in range(count)]
        threads = max(code.threads for code in names)
        entry = f"{self.signature([*pointers, HALT], threads)} {{\n  " + "\n  else ".join(calls)
        return Code(
            "\n".join([*functions, entry, "}\n"]),
            threads,
            tuple(dict.fromkeys(text for code in names for text in code.support or ())),
            symbol=ENTRY_POINT,
            groups=(first,),
            group_shape=(threads,),
            written=written,
        )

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

    def vector_expression(self, definition: Define) -> str:
        value, op, operands, attr = definition
        if isinstance(attr, Access):
            return f"*(const {self.type(value)} *)&{self.element(attr)}"
        names = ", ".join(map(self.name, operands))
        return f"{{{{{names}}}}}" if op is Intrinsic.PACK else f"{names}.at[{attr}]"

    def vector_store(self, access: Access, value: Value) -> str:
        return f"*({self.type(value)} *)&{self.element(access)} = {self.name(value)}"
