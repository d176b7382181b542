"""The loop IR as WGSL."""

from collections.abc import Iterator, Sequence

from zyxc.backends.gpu.printer import ENTRY_POINT, GpuPrinter
from zyxc.backends.protocol import CompileError
from zyxc.backends.wgpu import library
from zyxc.backends.wgpu.capabilities import Capabilities
from zyxc.backends.wgpu.scalars import Scalars
from zyxc.backends.wgpu.storage import WORD_BYTES, Storage
from zyxc.graph.dtypes import DType
from zyxc.graph.ops import Op
from zyxc.kernel.ir.index import Index, ceil_div
from zyxc.kernel.ir.loops import (
    Access,
    Bind,
    Buffer,
    Define,
    Function,
    Intrinsic,
    Kind,
    Loop,
    Space,
    Statement,
    Value,
)

_BUILTINS = "@builtin(workgroup_id) place: vec3u, @builtin(local_invocation_index) thread: u32"


class WgslPrinter(GpuPrinter):
    group_index, thread_index = "group", "thread"
    _storage: Storage

    def __init__(self, capabilities: Capabilities) -> None:
        super().__init__()
        self._capabilities = capabilities
        self._scalars = Scalars(capabilities.has_i64)

    def grid(self, groups: int) -> tuple[int, ...]:
        rows = ceil_div(groups, self._capabilities.groups_across)
        return (ceil_div(groups, rows), rows) if rows > 1 else (groups,)

    def has_vector_access(self, access: Access) -> bool:
        itemsize = access.buffer.dtype.itemsize
        return access.width in (2, 4) and itemsize <= WORD_BYTES <= access.width * itemsize

    def kernel(self, function: Function, arguments: Sequence[Buffer], groups: int) -> str:
        *arguments, _ = arguments
        self._capabilities.require(function, arguments)
        if self.index_type == "i64" and not self._capabilities.has_i64:
            raise CompileError(
                "a kernel counts past 2**31, which this WebGPU device cannot; use a smaller batch, "
                "or another device"
            )
        self._storage = storage = Storage(function, arguments, self._scalars, self._subscript)
        lines = [
            *storage.bindings(),
            # As a uniform, it takes none of the few storage bindings.
            f"@group(0) @binding({len(arguments)}) var<uniform> halt: i32;",
            *storage.arrays(Space.SHARED),
            f"@compute @workgroup_size({function.threads})",
            f"fn {ENTRY_POINT}({_BUILTINS}) {{",
            f"  let group = place.x + place.y * {self.grid(groups)[0]}u;",
            f"  if halt > 0 || group >= {groups}u {{ return; }}",
            *(f"  {line}" for line in storage.arrays(Space.PRIVATE)),
            *self.lines(function.body),
            "}\n",
        ]
        source = "\n".join(lines)
        self.support |= library.needed_by(source)
        return source

    def type(self, value: Value) -> str:
        return self._storage.type(value.dtype, value.lanes)

    def index(self, index: Index) -> str:
        return index.format(self.name)

    @property
    def _index_dtype(self) -> DType:
        return DType[self.index_type.upper()]

    def _subscript(self, index: Index) -> str:
        return self.index(index) if self.index_type == "i32" else f"i32({self.index(index)})"

    def barrier(self) -> str:
        storage = "storageBarrier(); " if self._storage.reads_its_results else ""
        return f"{storage}workgroupBarrier()"

    def store(self, access: Access, value: Value) -> str:
        return self._storage.store(access, self.name(value))

    def loop_header(self, loop: Loop) -> list[str]:
        name, kind = self.name(loop.variable), self.index_type
        if loop.kind in (Kind.GROUP, Kind.THREAD):
            place = self.group_index if loop.kind is Kind.GROUP else self.thread_index
            return [f"{{ let {name} = {self._scalars.cast(place, DType.U32, self._index_dtype)};"]
        start, stop = self.index(loop.start), self.index(loop.stop)
        return [f"for (var {name}: {kind} = {start}; {name} < {stop}; {name}++) {{"]

    def _statement(self, statement: Statement) -> Iterator[str]:
        match statement:
            case Define(value):
                variable = f"{'var' if value.is_mutable else 'let'} {self.name(value)}"
                yield f"{variable}: {self.type(value)} = {self.expression(statement)};"
            case Bind(variable, value):
                text = self._scalars.cast(self.name(value), value.dtype, self._index_dtype)
                yield f"let {self.name(variable)} = {text};"
            case Loop(variable, start, stop, Kind.UNROLLED, body) if not (stop - start).terms:
                # WGSL has no unroll pragma, and wgpu's guards against endless loops hinder it.
                lines = list(self.lines(body))
                for step in range((stop - start).offset):
                    value_text = f"{self.index_type}({self.index(start + step)})"
                    yield from (f"{{ let {self.name(variable)} = {value_text};", *lines, "}")
            case _:
                yield from super()._statement(statement)

    def expression(self, definition: Define) -> str:
        value, op, operands, attr = definition
        scalars, dtype, names = self._scalars, value.dtype, list(map(self.name, operands))
        if isinstance(attr, Access):
            return self._storage.load(attr)
        if isinstance(attr, Index):
            return scalars.cast(f"{self.index_type}({self.index(attr)})", self._index_dtype, dtype)
        if isinstance(attr, int):
            if op is Intrinsic.LITERAL:
                return scalars.literal(attr, dtype)
            is_lane = op is Intrinsic.LANE
            return f"{names[0]}[{attr}]" if is_lane else scalars.shuffle_xor(names[0], dtype, attr)
        if op in (Intrinsic.FMA, Intrinsic.PACK):
            return f"{'fma' if op is Intrinsic.FMA else self.type(value)}({', '.join(names)})"
        if isinstance(op, Intrinsic):
            return names[0]
        if op in (Op.CAST, Op.BITCAST):
            convert = scalars.cast if op is Op.CAST else scalars.reinterpret
            return convert(names[0], operands[0].dtype, dtype)
        return scalars.apply(op, operands[-1].dtype, names)
