"""Operations on scalars in WGSL, which has only types of 32 bits and at best of 64.

A narrower integer is held in a word, and F16 and BF16 as their bits. An operand is a name.
"""

import math
from collections.abc import Sequence

from zyxc.backends.printer import OPERATORS
from zyxc.graph.dtypes import DType, from_bits
from zyxc.graph.ops import COMPARISONS, Op

_PAIR = "vec2u"
_SMALLEST_NORMAL = 2.0**-126


def _word(dtype: DType) -> DType:
    """The integer type of 32 bits with the same sign."""
    return DType.I32 if dtype.is_integer and dtype.is_signed else DType.U32


class Scalars:
    def __init__(self, has_i64: bool) -> None:
        self._has_i64 = has_i64

    def type(self, dtype: DType) -> str:
        if self._is_pair(dtype):
            return _PAIR
        return (dtype if dtype.itemsize >= 4 or dtype is DType.Bool else _word(dtype)).name.lower()

    def _is_pair(self, dtype: DType) -> bool:
        return dtype.is_integer and dtype.itemsize == 8 and not self._has_i64

    def _hidden(self, text: str, dtype: DType) -> str:
        """A float that the compiler cannot reason about; see library/floats.wgsl."""
        return f"hidden_{self.type(dtype)}({text})"

    def _wrapped(self, text: str, dtype: DType) -> str:
        return f"extractBits({text}, 0u, {8 * dtype.itemsize}u)" if dtype.itemsize < 4 else text

    def literal(self, bits: int, dtype: DType) -> str:
        if dtype is DType.Bool:
            return "true" if bits else "false"
        if self._is_pair(dtype):
            return f"{_PAIR}({bits % 2**32:#x}u, {bits >> 32:#x}u)"
        number, kind = bits if dtype.is_half else from_bits(bits, dtype).item(), self.type(dtype)
        pattern = f"{bits:#x}{'lu' if dtype.itemsize == 8 else 'u'}"
        if not isinstance(number, float):
            return f"{kind}({number})" if abs(number) < 2**31 else f"bitcast<{kind}>({pattern})"
        is_plain = not bits or _SMALLEST_NORMAL <= abs(number) < math.inf
        return self._hidden(repr(number), dtype) if is_plain else f"from_bits_{kind}({pattern})"

    def reinterpret(self, text: str, source: DType, dtype: DType) -> str:
        kind = self.type(dtype)
        text = text if kind == self.type(source) else f"bitcast<{kind}>({text})"
        is_float = dtype.is_float and not dtype.is_half
        return self._hidden(text, dtype) if is_float else self._wrapped(text, dtype)

    def cast(self, text: str, source: DType, dtype: DType) -> str:
        if source is dtype:
            return text
        if dtype.is_half:
            return f"to_{dtype.name.lower()}({text})"
        if dtype is DType.Bool:
            return self.apply(Op.NE, source, [text, self.literal(0, source)])
        if source is DType.Bool:
            return self.cast(f"u32({text})", DType.U32, dtype)
        if dtype.is_float:
            function = f"from_{source.name.lower()}" if source.is_half else self.type(dtype)
            function = f"to_f32_{self._suffix(source)}" if self._is_pair(source) else function
            return self._hidden(f"{function}({text})", dtype)
        if source.is_float:
            wide = DType.U64 if dtype is DType.U64 else DType.I64
            return self.cast(f"to_{self._suffix(wide)}_{self.type(source)}({text})", wide, dtype)
        return self.reinterpret(*self._resized(text, source, dtype.itemsize == 8), dtype)

    def _suffix(self, dtype: DType) -> str:
        """Of the library's functions on an integer of 64 bits."""
        return f"{dtype.name[0].lower()}pair" if self._is_pair(dtype) else self.type(dtype)

    def _resized(self, text: str, source: DType, to_wide: bool) -> tuple[str, DType]:
        """An integer in 64 bits or else in 32, and its type there."""
        if to_wide == (source.itemsize == 8):
            return text, source
        dtype = (DType.I64 if source.is_signed else DType.U64) if to_wide else _word(source)
        if self._has_i64:
            # Mesa 22 miscompiles comparing a constant with what it knows to be a widened integer.
            hidden = f" + {self.type(dtype)}(halt)" if to_wide else ""
            return f"({self.type(dtype)}({text}){hidden})", dtype
        if not to_wide:
            return f"{text}.x", DType.U32
        return f"{_PAIR}(u32({text}), {f'u32({text} >> 31u)' if source.is_signed else '0u'})", dtype

    def shuffle_xor(self, name: str, dtype: DType, distance: int) -> str:
        """Only 32-bit words can be relied on to shuffle."""
        moved = f"subgroupShuffleXor({{}}, {distance}u)".format
        if dtype is DType.Bool:
            return f"{moved(f'u32({name})')} != 0u"
        if dtype.itemsize < 8 or self._is_pair(dtype):
            return moved(name)
        low, high = (moved(f"u32(bitcast<u64>({name}) >> {shift}u)") for shift in (0, 32))
        return f"bitcast<{self.type(dtype)}>(u64({low}) | (u64({high}) << 32u))"

    def apply(self, op: Op, dtype: DType, names: Sequence[str]) -> str:
        """`dtype` is that of the operands."""
        if op is Op.WHERE:
            return f"select({names[2]}, {names[1]}, {names[0]})"
        if dtype.is_float:
            return self._on_floats(op, dtype, names)
        if self._is_pair(dtype):
            return self._on_pairs(op, dtype, names)
        if dtype is DType.Bool and op not in (Op.AND, Op.OR, Op.EQ, Op.NE):
            text = self._on_integers(op, DType.U32, [f"u32({name})" for name in names])
            return text if op in COMPARISONS else f"({text}) != 0u"
        return self._on_integers(op, dtype, names)

    def _on_floats(self, op: Op, dtype: DType, names: Sequence[str]) -> str:
        a, b = names[0], names[-1]
        if op in (Op.ADD, Op.MUL):
            return self._hidden(f"{a} {OPERATORS[op]} {b}", dtype)
        if op in (Op.SUB, Op.DIV):  # The two may be one value, which would cancel.
            return self._hidden(f"{a} {OPERATORS[op]} {self._hidden(b, dtype)}", dtype)
        call = f"{op.name.lower()}_{self.type(dtype)}({', '.join(names)})"
        return call if op in COMPARISONS or op in (Op.MAX, Op.MIN) else self._hidden(call, dtype)

    def _on_integers(self, op: Op, dtype: DType, names: Sequence[str]) -> str:
        a, b, zero = names[0], names[-1], f"{self.type(dtype)}()"
        if op in (Op.ADD, Op.SUB, Op.MUL):
            return self._wrapped(f"{a} {OPERATORS[op]} {b}", dtype)
        if op in OPERATORS and op is not Op.DIV:
            return f"{a} {OPERATORS[op]} {b}"
        if op in (Op.SHL, Op.SHR):
            return self._shifted(op, dtype, a, b)
        if op in (Op.DIV, Op.REM):
            # Vulkan leaves the remainder of negative numbers undefined.
            found = f"{a} / {b}" if op is Op.DIV else f"{a} - {a} / {b} * {b}"
            text = f"select({found}, {zero}, {b} == {zero})"
        else:
            text = f"{zero} - {a}" if op is Op.NEG else f"{op.name.lower()}({', '.join(names)})"
        return self._wrapped(text, dtype)

    def _shifted(self, op: Op, dtype: DType, a: str, count: str) -> str:
        """WGSL takes the count modulo the width."""
        last = 8 * dtype.itemsize - 1
        moved = f"({a} {'<<' if op is Op.SHL else '>>'} (u32({count}) & {last}u))"
        keeps_sign = op is Op.SHR and dtype.is_signed
        emptied = f"({a} >> {last}u)" if keeps_sign else f"{self.type(dtype)}()"
        fits = f"({count} & {last}) == {count}"
        return self._wrapped(f"select({emptied}, {moved}, {fits})", dtype)

    def _on_pairs(self, op: Op, dtype: DType, names: Sequence[str]) -> str:
        a, b, suffix = names[0], names[-1], self._suffix(dtype)
        if op in (Op.AND, Op.OR, Op.XOR):
            return f"{a} {OPERATORS[op]} {b}"
        if op in (Op.EQ, Op.NE):
            return f"{'!' if op is Op.NE else ''}all({a} == {b})"
        if op is Op.LE:
            return f"!lt_{suffix}({b}, {a})"
        if op in (Op.MAX, Op.MIN):
            return f"select({a}, {b}, {'!' if op is Op.MIN else ''}lt_{suffix}({a}, {b}))"
        ignores_sign = op in (Op.NEG, Op.ADD, Op.SUB, Op.MUL, Op.SHL)
        return f"{op.name.lower()}_{'pair' if ignores_sign else suffix}({', '.join(names)})"
