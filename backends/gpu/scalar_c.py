"""The scalar C that OpenCL and CUDA have in common."""

import abc
import math
from collections.abc import Sequence
from typing import ClassVar

from zyxc.backends.gpu.printer import HALT, GpuPrinter
from zyxc.backends.printer import LIBM_NAMES, OPERATORS
from zyxc.graph.dtypes import DType, from_bits
from zyxc.graph.ops import COMPARISONS, Op
from zyxc.kernel.ir.index import Index
from zyxc.kernel.ir.loops import (
    Access,
    Buffer,
    Define,
    Function,
    Intrinsic,
    Kind,
    Loop,
    Space,
    Value,
)


def held_as(dtype: DType) -> str:
    """The type in a register. F16 and BF16 are their bits."""
    return "u16" if dtype.is_half else dtype.name.lower()


def stored_as(dtype: DType) -> str:
    return "u8" if dtype is DType.Bool else held_as(dtype)


def pointer_to(argument: Buffer) -> str:
    """An output may be an input too, so it is not `restrict`."""
    qualifier = "const " if argument.space is Space.INPUT else ""
    return f"{qualifier}{stored_as(argument.dtype)} *{argument.name}"


class ScalarC(GpuPrinter):
    inline: ClassVar[str]  # what goes before a small function
    shared: ClassVar[str]  # what goes before an array in shared memory
    prelude: ClassVar[str]  # defines `i8` to `u64`, `f32` and `f64`

    @abc.abstractmethod
    def signature(self, arguments: Sequence[Buffer], threads: int) -> str: ...

    @abc.abstractmethod
    def reinterpret(self, text: str, source: DType, dtype: DType) -> str:
        """The same bits as another type of the same size."""

    @abc.abstractmethod
    def from_f16(self, text: str) -> str: ...

    @abc.abstractmethod
    def to_f16(self, text: str) -> str: ...

    @abc.abstractmethod
    def vector_expression(self, definition: Define) -> str:
        """A vector load, a pack, or the extraction of a lane."""

    @abc.abstractmethod
    def vector_store(self, access: Access, value: Value) -> str: ...

    @abc.abstractmethod
    def shuffle_xor(self, text: str, dtype: DType, distance: int) -> str: ...

    def function(self, result: str, name: str, parameters: str, body: str) -> str:
        """Define a helper function, and return its name."""
        self.support.setdefault(name, f"{self.inline} {result} {name}({parameters}) {{ {body} }}")
        return name

    def kernel(self, function: Function, arguments: Sequence[Buffer], groups: int) -> str:
        self.support["prelude"] = self.prelude
        lines = [f"{self.signature(arguments, function.threads)} {{"]
        lines += [f"  {self._declaration(buffer)};" for buffer in function.locals]
        return "\n".join(
            [*lines, f"  if (*{HALT.name}) return;", *self.lines(function.body), "}\n"]
        )

    def _declaration(self, buffer: Buffer) -> str:
        space = f"{self.shared} " if buffer.space is Space.SHARED else ""
        array = f"{stored_as(buffer.dtype)} {buffer.name}[{buffer.size}]"
        return f"{space}{array} __attribute__((aligned(16)))"

    def type(self, value: Value) -> str:
        return held_as(value.dtype)

    def index(self, index: Index) -> str:
        text, kind = super().index(index), self.index_type
        if "zx_clamp" not in text:
            return text
        body = "return x < low ? low : x > high ? high : x;"
        name = self.function(kind, f"clamp_{kind}", f"{kind} x, {kind} low, {kind} high", body)
        return text.replace("zx_clamp", name)

    def loop_header(self, loop: Loop) -> list[str]:
        if loop.kind in (Kind.GROUP, Kind.THREAD):
            place = self.group_index if loop.kind is Kind.GROUP else self.thread_index
            return [f"{{ const {self.index_type} {self.name(loop.variable)} = {place};"]
        unroll = loop.variable.extent if loop.kind is Kind.UNROLLED else loop.unroll
        header = self.counted(loop, self.index(loop.start), self.index(loop.stop))
        return [f"#pragma unroll {unroll}", header] if unroll > 1 else [header]

    def has_vector_access(self, access: Access) -> bool:
        return access.width in (2, 4, 8, 16) and access.buffer.dtype is not DType.Bool

    def element(self, access: Access) -> str:
        return f"{access.buffer.name}[{self.index(access.index)}]"

    def store(self, access: Access, value: Value) -> str:
        if value.lanes > 1:
            return self.vector_store(access, value)
        return f"{self.element(access)} = {self.name(value)}"

    def expression(self, definition: Define) -> str:
        value, op, operands, attr = definition
        dtype, names = value.dtype, [self.name(operand) for operand in operands]
        if value.lanes > 1 or op is Intrinsic.LANE:
            return self.vector_expression(definition)
        if isinstance(attr, Access):
            return f"{self.element(attr)} != 0" if dtype is DType.Bool else self.element(attr)
        if isinstance(attr, Index):
            return self.index(attr)
        if isinstance(attr, int):
            return self.shuffle_xor(names[0], dtype, attr) if names else self._literal(attr, dtype)
        if op is Intrinsic.FMA:
            return f"fma({', '.join(names)})"
        if isinstance(op, Intrinsic):
            return names[0]
        if op is Op.CAST:
            return self._cast(names[0], operands[0].dtype, dtype)
        if op is Op.BITCAST:
            return self.reinterpret(names[0], operands[0].dtype, dtype)
        return self._operation(op, operands[-1].dtype, names)

    def _literal(self, bits: int, dtype: DType) -> str:
        if dtype is DType.Bool or dtype.is_half:
            return str(bits)
        number = from_bits(bits, dtype).item()
        if not isinstance(number, float):
            return str(number) if abs(number) < 2**31 else f"({held_as(dtype)}){bits:#x}u"
        if math.isfinite(number):
            return f"{number!r}f" if dtype is DType.F32 else repr(number)
        return self.reinterpret(f"({held_as(dtype.unsigned)}){bits:#x}u", dtype.unsigned, dtype)

    def _cast(self, text: str, source: DType, dtype: DType) -> str:
        if DType.F16 in (source, dtype):
            return self.from_f16(text) if source.is_half else self.to_f16(text)
        if source is DType.BF16:
            return self.reinterpret(f"(u32){text} << 16", DType.U32, DType.F32)
        if dtype is DType.BF16:
            body = (
                f"u32 bits = {self.reinterpret('x', DType.F32, DType.U32)}; "
                "return x != x ? bits >> 16 | 0x40 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;"
            )
            return f"{self.function('u16', 'to_bf16', 'f32 x', body)}({text})"
        if dtype is DType.Bool:
            return f"{text} != 0"
        is_narrow = source.is_float and dtype.is_integer and dtype.itemsize < 8
        return f"({held_as(dtype)}){'(i64)' if is_narrow else ''}{text}"

    def _operation(self, op: Op, dtype: DType, names: list[str]) -> str:
        a, b = names[0], names[-1]
        if op is Op.WHERE:
            return f"{a} ? {names[1]} : {b}"
        if op in COMPARISONS or op in (Op.AND, Op.OR, Op.XOR):
            return f"{a} {OPERATORS[op]} {b}"
        if op in (Op.MAX, Op.MIN):
            is_nan = f" || {a} != {a}" if dtype.is_float else ""
            return f"{a} {'>' if op is Op.MAX else '<'} {b}{is_nan} ? {a} : {b}"
        if not dtype.is_float:
            return self._on_integers(op, dtype, a, b)
        if op in OPERATORS or op is Op.NEG:
            return f"-{a}" if op is Op.NEG else f"{a} {OPERATORS[op]} {b}"
        return f"{LIBM_NAMES.get(op, op.name.lower())}({', '.join(names)})"

    def _on_integers(self, op: Op, dtype: DType, a: str, b: str) -> str:
        """Signed overflow is undefined in C, so whatever may wrap is computed unsigned."""
        name, wide = held_as(dtype), "u64" if dtype.itemsize == 8 else "u32"
        negated = f"({name})(0 - ({wide}){{}})".format
        if op is Op.NEG:
            return negated(a)
        if op is Op.ABS:
            return f"{a} < 0 ? {negated(a)} : {a}" if dtype.is_signed else a
        if op in (Op.DIV, Op.REM):
            sign, by_minus_one = ("/", negated("a")) if op is Op.DIV else ("%", "0")
            special = f"b == -1 ? {by_minus_one} : " if dtype.is_signed else ""
            body = f"return b == 0 ? 0 : {special}a {sign} b;"
            function = self.function(name, f"{op.name.lower()}_{name}", f"{name} a, {name} b", body)
            return f"{function}({a}, {b})"
        if op in (Op.SHL, Op.SHR):
            last = 8 * dtype.itemsize - 1
            shifted = f"({name})(({wide}){a} << {b})" if op is Op.SHL else f"{a} >> {b}"
            emptied = f"{a} >> {last}" if op is Op.SHR and dtype.is_signed else "0"
            return f"({held_as(dtype.unsigned)}){b} <= {last} ? {shifted} : {emptied}"
        return f"({name})(({wide}){a} {OPERATORS[op]} ({wide}){b})"
