"""The C typedefs and helper functions of generated code, emitted on demand."""

from zyxc.graph.dtypes import DType

SCALAR_TYPES = {
    DType.F32: "float",
    DType.F64: "double",
    DType.I8: "__INT8_TYPE__",
    DType.I16: "__INT16_TYPE__",
    DType.I32: "__INT32_TYPE__",
    DType.I64: "__INT64_TYPE__",
    DType.U8: "__UINT8_TYPE__",
    DType.U16: "__UINT16_TYPE__",
    DType.U32: "__UINT32_TYPE__",
    DType.U64: "__UINT64_TYPE__",
}

PRELUDE = "".join(f"typedef {c} {dtype.name.lower()};\n" for dtype, c in SCALAR_TYPES.items())
PRELUDE += """ZX_INLINE i64 zx_clamp(i64 x, i64 low, i64 high) {
  return x < low ? low : x > high ? high : x;
}
"""

# In registers, F16 and BF16 are their bits, and Bool is all ones or all zeros.
_IN_REGISTERS = {DType.F16: DType.U16, DType.BF16: DType.U16, DType.Bool: DType.I32}

# Bodies over the vector `x`, whose lanes are 32 bits wide: U is the unsigned type, F the float.
_HALF_CONVERSIONS = {
    "from_bf16": "return (F)(x << 16);",
    "to_bf16": """U bits = (U)x, is_nan = (U)(x != x);
  U rounded = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
  return (rounded & ~is_nan) | (((bits >> 16) | 0x40) & is_nan);""",
    "from_f16": """U size = x & 0x7fff, sign = (x & 0x8000) << 16;
  U is_small = (U)(size < 0x400), is_special = (U)(size >= 0x7c00);
  U small = (U)((F)(size + 0x3f000000) - 0.5f), normal = (size << 13) + 0x38000000;
  return (F)((small & is_small) | (normal & ~is_small) | (is_special & 0x7f800000) | sign);""",
    "to_f16": """U size = (U)x & 0x7fffffff, sign = (U)x >> 16 & 0x8000;
  U is_small = (U)(size < 0x38800000), is_huge = (U)(size >= 0x47800000);
  U small = (U)((F)size + 0.5f) - 0x3f000000, huge = 0x7c00 | ((U)(x != x) & 0x200);
  U normal = (size - 0x38000000 + 0xfff + ((size >> 13) & 1)) >> 13;
  return (small & is_small) | (huge & is_huge) | (normal & ~(is_small | is_huge)) | sign;""",
}


def in_registers(dtype: DType) -> DType:
    return _IN_REGISTERS.get(dtype, dtype)


def in_memory(dtype: DType) -> DType:
    return DType.U8 if dtype is DType.Bool else in_registers(dtype)


def signed(dtype: DType) -> DType:
    """The type of the mask that comparing two vectors of `dtype` gives."""
    return DType(f"int{8 * in_registers(dtype).itemsize}")


class Support:
    """Each method returns a name, and records its definition after those that it depends on."""

    def __init__(self, vector_bytes: int, has_masked_loads: bool) -> None:
        self.definitions: dict[str, str] = {}
        self._vector_bytes = vector_bytes
        self._has_masked_loads = has_masked_loads

    def _define(self, name: str, text: str) -> str:
        self.definitions.setdefault(name, text)
        return name

    def _function(self, result: str, name: str, parameters: str, body: str) -> str:
        return self._define(name, f"ZX_INLINE {result} {name}({parameters}) {{\n  {body}\n}}")

    def type(self, dtype: DType, lanes: int = 1) -> str:
        dtype = in_registers(dtype)
        scalar = dtype.name.lower()
        if lanes == 1:
            return scalar
        name, size = f"{scalar}x{lanes}", lanes * dtype.itemsize
        return self._define(name, f"typedef {scalar} {name} __attribute__((vector_size({size})));")

    def unaligned(self, dtype: DType, lanes: int) -> str:
        vector = self.type(dtype, lanes)
        attributes = "__attribute__((aligned(1), may_alias))"
        return self._define(f"{vector}u", f"typedef {vector} {vector}u {attributes};")

    def splat(self, dtype: DType, lanes: int) -> str:
        vector = self.type(dtype, lanes)
        body = f"return ({vector}){{{', '.join('x' * lanes)}}};"
        return self._function(vector, f"splat_{vector}", f"{self.type(dtype)} x", body)

    def select(self, dtype: DType, lanes: int) -> str:
        vector, mask = self.type(dtype, lanes), self.type(signed(dtype), lanes)
        body = f"{mask} m = __builtin_convertvector(mask, {mask});\n  "
        body += f"return ({vector})((({mask})a & m) | (({mask})b & ~m));"
        if self._has_masked_loads and dtype is DType.F32 and lanes == 8:
            # Given the builtin, GCC 12 takes exponential time to fold a chain of selects.
            body = '__asm__("vblendvps %3, %2, %1, %0" : "=x"(a) : "x"(b), "x"(a), "x"(mask));'
            body += "\n  return a;"
        parameters = f"{self.type(DType.Bool, lanes)} mask, {vector} a, {vector} b"
        return self._function(vector, f"select_{vector}", parameters, body)

    def load_part(self, dtype: DType, lanes: int, width: int) -> str:
        vector, scalar = self.type(dtype, lanes), self.type(dtype)
        body = f"return ({vector}){{{', '.join(f'p[{lane}]' for lane in range(width))}}};"
        size = lanes * dtype.itemsize
        if self._has_masked_loads and dtype.itemsize == 4 and size == self._vector_bytes:
            floats, mask = self.type(DType.F32, lanes), self.type(DType.I32, lanes)
            if size == 64:
                call = f"loadups512_mask((const float *)p, ({floats}){{0}}, {(1 << width) - 1})"
            else:
                ones = ", ".join(["-1"] * width)
                call = f"maskloadps256((const {floats} *)p, ({mask}){{{ones}}})"
            body = f"return ({vector})__builtin_ia32_{call};"
        return self._function(vector, f"load{width}_{vector}", f"const {scalar} *p", body)

    def store_part(self, dtype: DType, lanes: int, width: int) -> str:
        """In chunks that are powers of two, since masked stores are slow on some CPUs."""
        vector, stores, done = self.type(dtype, lanes), [], 0
        while done < width:
            size = 1 << (width - done).bit_length() - 1
            if size == 1:
                stores.append(f"p[{done}] = x[{done}];")
            else:
                taken = ", ".join(map(str, range(done, done + size)))
                target = f"*({self.unaligned(dtype, size)} *)(p + {done})"
                stores.append(f"{target} = __builtin_shufflevector(x, x, {taken});")
            done += size
        parameters = f"{self.type(dtype)} *p, {vector} x"
        return self._function("void", f"store{width}_{vector}", parameters, "\n  ".join(stores))

    def load_guarded(self, dtype: DType, lanes: int) -> str:
        vector, scalar = self.type(dtype, lanes), self.type(dtype)
        body = f"""if (__builtin_expect(at >= 0 && at + {lanes} <= size, 1))
    return *(const {self.unaligned(dtype, lanes)} *)(p + at);
  {scalar} lanes[{lanes}];
  for (int lane = 0; lane < {lanes}; lane++) lanes[lane] = p[zx_clamp(at + lane, 0, size - 1)];
  return *(const {vector}u *)lanes;"""
        parameters = f"const {scalar} *p, i64 at, i64 size"
        return self._function(vector, f"load_guarded_{vector}", parameters, body)

    def divide(self, dtype: DType, is_remainder: bool) -> str:
        """C's own division traps on a zero divisor, and on the lowest value over -1."""
        scalar, sign = self.type(dtype), "%" if is_remainder else "/"
        by_minus_one = f"b == -1 ? {0 if is_remainder else '-a'} : " if dtype.is_signed else ""
        name = f"{'remainder' if is_remainder else 'divide'}_{scalar}"
        body = f"return b == 0 ? 0 : {by_minus_one}a {sign} b;"
        return self._function(scalar, name, f"{scalar} a, {scalar} b", body)

    def half_conversion(self, name: str, lanes: int) -> str:
        """Between vectors of F32 and of U32 that hold the bits of an F16 or a BF16."""
        floats, bits = self.type(DType.F32, lanes), self.type(DType.U32, lanes)
        body = f"typedef {floats} F;\n  typedef {bits} U;\n  {_HALF_CONVERSIONS[name]}"
        source, result = (bits, floats) if name.startswith("from") else (floats, bits)
        return self._function(result, f"{name}_x{lanes}", f"{source} x", body)

    def whole_f16_conversion(self, name: str, lanes: int) -> str:
        """Between whole vectors of F32 and of F16, in one instruction where there is one."""
        floats, halves = self.type(DType.F32, lanes), self.type(DType.F16, lanes)
        portable = self.half_conversion(name, lanes)
        if name.startswith("from"):
            source, result, call = halves, floats, f"{portable}((zx_u32)zx_from_u16(x))"
        else:
            source, result, call = floats, halves, f"zx_to_u16((zx_i32){portable}(x))"
        body = f"#ifdef ZX_HAS_F16\n  return zx_{name}(x);\n  #else\n  return {call};\n  #endif"
        return self._function(result, f"whole_{name}", f"{source} x", body)
