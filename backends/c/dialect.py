"""The loop IR as C with GCC's vector extensions, which Clang has too."""

import math
from collections.abc import Sequence

from zyxc.backends.c.support import Support, in_memory, in_registers, signed
from zyxc.backends.executable import Code, aligned
from zyxc.backends.printer import LIBM_NAMES, OPERATORS, Printer
from zyxc.errors import BackendError
from zyxc.graph.dtypes import DType, from_bits
from zyxc.graph.ops import COMPARISONS, FLOAT_ONLY, Op
from zyxc.kernel.cpu.target import VECTOR_FUNCTIONS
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
    loops_in,
)

_ROUNDING = frozenset({Op.SQRT, Op.FLOOR, Op.CEIL, Op.ROUND, Op.TRUNC})
_DOTS = frozenset({Intrinsic.DOT_BF16, Intrinsic.DOT_I16, Intrinsic.DOT_U8_I8})


class CPrinter(Printer):
    index_type = "i64"

    def __init__(self, vector_bytes: int, has_avx: bool, has_fma: bool) -> None:
        super().__init__()
        self._support = Support(vector_bytes, has_avx)
        self._native_lanes = vector_bytes // 4
        self._has_avx = has_avx
        self._has_fma = has_fma

    def code(self, function: Function, arguments: Sequence[Buffer]) -> Code:
        """Print `function`. Its scratch memory is passed as one more argument."""
        self._shares = function.shares
        lines = ["void kernel(void **args, int share, int shares) {"]
        touched = function.buffers()
        for at, buffer in enumerate(arguments):
            if buffer in touched:
                lines.append(f"  {self._pointer(buffer)} = args[{at}];")
        used = 0
        for buffer in function.locals:
            start = f"(void *)((char *)args[{len(arguments)}] + {used})"
            lines.append(f"  {self._pointer(buffer)} = {start};")
            used += aligned(buffer.nbytes)
        source = "\n".join([*lines, *self.lines(function.body), "}\n"])
        support = tuple(self._support.definitions.values())
        unused = tuple(at for at, buffer in enumerate(arguments) if buffer not in touched)
        stored = function.written()
        return Code(
            source,
            function.threads,
            support,
            used,
            function.is_invariant,
            unused,
            written=tuple(at for at, buffer in enumerate(arguments) if buffer in stored),
            shares=function.shares,
        )

    def _pointer(self, buffer: Buffer) -> str:
        qualifier = "const " if buffer.space is Space.INPUT else ""
        return f"{qualifier}{self._support.type(in_memory(buffer.dtype))} *{buffer.name}"

    def type(self, value: Value) -> str:
        return self._support.type(value.dtype, value.lanes)

    def loop_header(self, loop: Loop) -> list[str]:
        start, stop = self.index(loop.start), self.index(loop.stop)
        if loop.kind in (Kind.PARALLEL, Kind.GROUP) and self._shares > 1:
            count = self.index(loop.stop - loop.start)
            start, stop = (
                f"{start} + ".removeprefix("0 + ") + f"(i64)({count}) * {part} / {self._shares}"
                for part in ("share", "(share + 1)")
            )
        unroll = loop.variable.extent if loop.kind is Kind.UNROLLED else loop.unroll
        if unroll == 1 and loop.variable.extent == 2 and loops_in(loop.body):
            # GCC takes `unroll 1` as leave to copy the body once, however large it is.
            return [self.counted(loop, start, stop)]
        # Left to itself, the compiler would unroll short loops whatever their size.
        return [f"#pragma GCC unroll {unroll}", self.counted(loop, start, stop)]

    def barrier(self) -> str:
        raise BackendError("a barrier must be turned into separate loops before C is printed")

    def prefetch(self, access: Access) -> str:
        return f"__builtin_prefetch({self._address(access)}, 0, 2)"

    def _address(self, access: Access) -> str:
        return f"{access.buffer.name} + ({self.index(access.index)})"

    def store(self, access: Access, value: Value) -> str:
        dtype, lanes, text = in_memory(value.dtype), value.lanes, self.name(value)
        if value.dtype is DType.Bool:
            text = self._convert(f"({text} & 1)", dtype, lanes)
        if lanes == 1:
            return f"{access.buffer.name}[{self.index(access.index)}] = {text}"
        if access.width == lanes:
            return f"*({self._support.unaligned(dtype, lanes)} *)({self._address(access)}) = {text}"
        function = self._support.store_part(dtype, lanes, access.width)
        return f"{function}({self._address(access)}, {text})"

    def _load(self, access: Access, lanes: int) -> str:
        buffer, support = access.buffer, self._support
        dtype, index = in_memory(buffer.dtype), self.index(access.index)
        if lanes == 1:
            text = f"{buffer.name}[{index}]"
        elif access.is_guarded:
            text = f"{support.load_guarded(dtype, lanes)}({buffer.name}, {index}, {buffer.size})"
        elif access.width == lanes:
            text = f"*(const {support.unaligned(dtype, lanes)} *)({self._address(access)})"
        else:
            text = f"{support.load_part(dtype, lanes, access.width)}({self._address(access)})"
        if buffer.dtype is DType.Bool:
            return self._mask(f"{self._convert(text, DType.I32, lanes)} != 0", DType.I32, lanes)
        return text

    def expression(self, definition: Define) -> str:
        value, op, operands, attr = definition
        dtype, lanes, names = value.dtype, value.lanes, [self.name(x) for x in operands]
        if isinstance(attr, Access) and op is Intrinsic.LOAD_WORDS:
            return f"*(const {self._support.unaligned(dtype, lanes)} *)({self._address(attr)})"
        if isinstance(attr, Access):
            return self._load(attr, lanes)
        if isinstance(attr, Index):
            return self.index(attr)
        if isinstance(attr, tuple):
            return f"__builtin_shufflevector({', '.join([*names, *map(str, attr)])})"
        if attr is not None:
            return self._literal(attr, dtype) if op is Intrinsic.LITERAL else f"{names[0]}[{attr}]"
        if op is Intrinsic.SPLAT:
            return f"{self._support.splat(dtype, lanes)}({names[0]})"
        if op is Intrinsic.PACK:
            return f"{{{', '.join(names)}}}"
        if op is Intrinsic.FMA:
            return self._multiply_add(dtype, lanes, names)
        if op in _DOTS:
            return f"zx_{op.name.lower()}({', '.join(names)})"
        if isinstance(op, Intrinsic):
            return names[0]
        if op is Op.CAST:
            return self._cast(names[0], operands[0].dtype, dtype, lanes)
        if op is Op.BITCAST:
            return self._reinterpret(names[0], operands[0].dtype, dtype, lanes)
        return self._operation(op, operands[-1].dtype, lanes, names)

    def _literal(self, bits: int, dtype: DType) -> str:
        if dtype is DType.Bool:
            return str(-bits)
        number = from_bits(bits, in_registers(dtype)).item()
        if not isinstance(number, float):
            return str(number) if abs(number) < 2**31 else f"{bits:#x}ull"
        if math.isfinite(number):
            return f"{number!r}f" if dtype is DType.F32 else repr(number)
        return self._reinterpret(f"{bits:#x}ull", dtype.unsigned, dtype, 1)

    def _convert(self, text: str, dtype: DType, lanes: int) -> str:
        name = self._support.type(dtype, lanes)
        return f"({name}){text}" if lanes == 1 else f"__builtin_convertvector({text}, {name})"

    def _resize(self, text: str, source: DType, dtype: DType, lanes: int) -> str:
        """`_convert`, with whole vectors of narrow integers going through narrow.h."""
        source, dtype = in_registers(source), in_registers(dtype)
        if lanes != self._native_lanes or source.itemsize == dtype.itemsize:
            return self._convert(text, dtype, lanes)
        if source.itemsize < 4:
            text = f"zx_from_{source.name.lower()}({text})"
        if dtype.itemsize < 4:
            text = f"zx_to_{dtype.unsigned.name.lower()}({self._convert(text, DType.I32, lanes)})"
        return self._convert(text, dtype, lanes)

    def _reinterpret(self, text: str, source: DType, dtype: DType, lanes: int) -> str:
        old, new = self._support.type(source, lanes), self._support.type(dtype, lanes)
        if lanes > 1:
            return f"({new}){text}"
        return f"((union {{ {old} old; {new} new; }}){{{text}}}).new"

    def _mask(self, comparison: str, compared: DType, lanes: int) -> str:
        if lanes == 1:
            return f"-({comparison})"
        is_mask = signed(compared) is DType.I32
        return f"({comparison})" if is_mask else self._convert(comparison, DType.I32, lanes)

    def _select(self, mask: str, then: str, otherwise: str, dtype: DType, lanes: int) -> str:
        if lanes == 1:
            return f"({mask} ? {then} : {otherwise})"
        return f"{self._support.select(in_registers(dtype), lanes)}({mask}, {then}, {otherwise})"

    def _cast(self, text: str, source: DType, dtype: DType, lanes: int) -> str:
        if source.is_half or dtype.is_half:
            return self._cast_half(text, source, dtype, lanes)
        if dtype is DType.Bool:
            return self._mask(f"{text} != 0", source, lanes)
        if source is DType.Bool:
            text = f"({text} & 1)"
        elif source.is_float and dtype.is_integer and dtype not in (DType.I64, DType.U64):
            # Outside I32's range an F32's low byte is zero, as is that of x86's conversion of it.
            is_byte = self._has_avx and source is DType.F32 and dtype.itemsize == 1
            source = DType.I32 if is_byte else DType.I64
            text = self._convert(text, source, lanes)
        return self._resize(text, source, dtype, lanes)

    def _cast_half(self, text: str, source: DType, dtype: DType, lanes: int) -> str:
        name = (f"from_{source.name}" if source.is_half else f"to_{dtype.name}").lower()
        if DType.F16 in (source, dtype) and lanes == self._native_lanes:
            return f"{self._support.whole_f16_conversion(name, lanes)}({text})"
        if source is DType.F16 and lanes == 1:  # as for the scale of a block of weights
            whole = f"{self._support.splat(source, self._native_lanes)}({text})"
            return f"{self._cast_half(whole, source, dtype, self._native_lanes)}[0]"
        width = lanes if lanes > 1 else 4
        given, got = (DType.U32, DType.F32) if source.is_half else (DType.F32, DType.U32)
        text = self._resize(text, source, given, lanes)
        if lanes == 1:
            text = f"{self._support.splat(given, width)}({text})"
        text = f"{self._support.half_conversion(name, width)}({text})"
        return self._resize(f"{text}[0]" if lanes == 1 else text, got, dtype, lanes)

    def _multiply_add(self, dtype: DType, lanes: int, names: list[str]) -> str:
        size, arguments = lanes * dtype.itemsize, ", ".join(names)
        is_fused = self._has_fma and size == 4 * self._native_lanes
        if is_fused and dtype is DType.F32:
            return f"zx_fma({arguments})"
        if is_fused and dtype is DType.F64 and self._has_avx:
            suffix, extra = ("512_mask", ", 0xff, 4") if size == 64 else ("256", "")
            return f"__builtin_ia32_vfmaddpd{suffix}({arguments}{extra})"
        return "{} * {} + {}".format(*names)

    def _operation(self, op: Op, dtype: DType, lanes: int, names: list[str]) -> str:
        a, b = names[0], names[-1]
        is_native = dtype is DType.F32 and lanes == self._native_lanes
        if op is Op.WHERE:
            return self._select(a, names[1], b, dtype, lanes)
        if op in COMPARISONS:
            # True is -1 in a register, so Bool orders the other way round.
            left, right = (b, a) if dtype is DType.Bool else (a, b)
            return self._mask(f"{left} {OPERATORS[op]} {right}", dtype, lanes)
        if op in (Op.MAX, Op.MIN):
            return self._min_max(op, a, b, dtype, lanes)
        if op is Op.NEG:
            return f"-{a}"
        if op is Op.ABS and not dtype.is_float:
            return self._select(self._mask(f"{a} < 0", dtype, lanes), f"-{a}", a, dtype, lanes)
        if op is Op.ABS and is_native:
            return f"zx_magnitude({a})"
        if op in (Op.SHL, Op.SHR):
            return self._shift(op, a, b, dtype, lanes)
        if op in OPERATORS and (dtype.is_float or op is not Op.DIV):
            return f"{a} {OPERATORS[op]} {b}"
        if op in VECTOR_FUNCTIONS | _ROUNDING and is_native:
            return f"zx_{op.name.lower()}({a})"
        lanes_of = [[f"{x}[{lane}]" if lanes > 1 else x for x in names] for lane in range(lanes)]
        calls = [self._scalar_call(op, dtype, ", ".join(arguments)) for arguments in lanes_of]
        return calls[0] if lanes == 1 else f"{{{', '.join(calls)}}}"

    def _scalar_call(self, op: Op, dtype: DType, arguments: str) -> str:
        if not dtype.is_float:
            return f"{self._support.divide(dtype, op is Op.REM)}({arguments})"
        if op in VECTOR_FUNCTIONS and dtype is DType.F32:
            # The same bits as in a vector, so that a value does not depend on the schedule.
            return f"zx_{op.name.lower()}(zx_splat({arguments}))[0]"
        assert op in FLOAT_ONLY or op in LIBM_NAMES
        name = LIBM_NAMES.get(op, op.name.lower())
        return f"__builtin_{name}{'f' if dtype is DType.F32 else ''}({arguments})"

    def _min_max(self, op: Op, a: str, b: str, dtype: DType, lanes: int) -> str:
        if dtype is DType.Bool:
            return f"{a} {'|' if op is Op.MAX else '&'} {b}"
        wins = self._mask(f"{a} {'>' if op is Op.MAX else '<'} {b}", dtype, lanes)
        if not dtype.is_float:
            return self._select(wins, a, b, dtype, lanes)
        is_nan = self._mask(f"{a} != {a}", dtype, lanes)
        if self._has_avx and dtype is DType.F32 and lanes == self._native_lanes:
            clamped = f"zx_at_{'least' if op is Op.MAX else 'most'}({b}, {a})"
            return self._select(is_nan, a, clamped, dtype, lanes)
        return self._select(f"({wins} | {is_nan})", a, b, dtype, lanes)

    def _shift(self, op: Op, a: str, b: str, dtype: DType, lanes: int) -> str:
        last = 8 * dtype.itemsize - 1
        name, unsigned = (self._support.type(each, lanes) for each in (dtype, dtype.unsigned))
        fits = self._mask(f"({unsigned}){b} <= {last}", dtype, lanes)
        if op is Op.SHL:
            shifted = f"({name})(({unsigned}){a} << (({unsigned}){b} & {last}))"
        else:
            shifted = f"{a} >> ({b} & {last})"
        emptied = f"{a} >> {last}" if op is Op.SHR and dtype.is_signed else f"{a} ^ {a}"
        return self._select(fits, shifted, emptied, dtype, lanes)
