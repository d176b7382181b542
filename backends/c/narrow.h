/* Elements of 8 and 16 bits: conversions of whole vectors, and dot products. */

#define ZX_VECTOR_OF(name, element) \
  typedef element name __attribute__((vector_size(ZX_LANES * sizeof(element))));
ZX_VECTOR_OF(zx_i8, signed char)
ZX_VECTOR_OF(zx_u8, unsigned char)
ZX_VECTOR_OF(zx_i16, short)
ZX_VECTOR_OF(zx_u16, unsigned short)

#if defined(ZX_AVX512) || (ZX_LANES == 8 && defined(__AVX2__))
#define ZX_WIDE_X86
#endif

#define ZX_INSTRUCTION(name) __asm__(name " %1, %0" : "=" ZX_REGISTER(result) : ZX_REGISTER(x))

/* GCC converts half a vector at a time, and bytes one by one unless they stop at 16 bits. */
#define ZX_BY_WAY_OF(middle) \
  result = __builtin_convertvector(__builtin_convertvector(x, middle), __typeof__(result))

#if defined(ZX_WIDE_X86) && !defined(__clang__)
#define ZX_WIDEN(instruction, middle) ZX_INSTRUCTION(instruction)
#else
#define ZX_WIDEN(instruction, middle) ZX_BY_WAY_OF(middle)
#endif

#ifdef ZX_AVX512
#define ZX_TRUNCATE(instruction) ZX_INSTRUCTION(instruction)
#else
#define ZX_TRUNCATE(instruction) ZX_BY_WAY_OF(zx_u16)
#endif

#define ZX_CONVERSION(name, source, target, statement) \
  ZX_INLINE target name(source x) {                    \
    target result;                                     \
    statement;                                         \
    return result;                                     \
  }

ZX_CONVERSION(zx_from_i8, zx_i8, zx_i32, ZX_WIDEN("vpmovsxbd", zx_i16))
ZX_CONVERSION(zx_from_u8, zx_u8, zx_i32, ZX_WIDEN("vpmovzxbd", zx_u16))
ZX_CONVERSION(zx_from_i16, zx_i16, zx_i32, ZX_WIDEN("vpmovsxwd", zx_i16))
ZX_CONVERSION(zx_from_u16, zx_u16, zx_i32, ZX_WIDEN("vpmovzxwd", zx_u16))
ZX_CONVERSION(zx_to_u8, zx_i32, zx_u8, ZX_TRUNCATE("vpmovdb"))
ZX_CONVERSION(zx_to_u16, zx_i32, zx_u16, ZX_TRUNCATE("vpmovdw"))

/* Without these instructions, generated code converts F16 by arithmetic on its bits. */
#if defined(ZX_WIDE_X86) && defined(__F16C__)
#define ZX_HAS_F16
ZX_CONVERSION(zx_from_f16, zx_u16, zx_f32, ZX_INSTRUCTION("vcvtph2ps"))
ZX_CONVERSION(zx_to_f16, zx_f32, zx_u16, ZX_INSTRUCTION("vcvtps2ph $0,"))
#elif defined(ZX_NEON)
#define ZX_HAS_F16
ZX_CONVERSION(zx_from_f16, zx_u16, zx_f32, __asm__("fcvtl %0.4s, %1.4h" : "=w"(result) : "w"(x)))
ZX_CONVERSION(zx_to_f16, zx_f32, zx_u16, __asm__("fcvtn %0.4h, %1.4s" : "=w"(result) : "w"(x)))
#endif

/* Each lane of `a` and of `b` holds two or four elements, whose products are added to `total`. */
#define ZX_DOT(name) \
  __asm__(name " %2, %1, %0" : "+" ZX_REGISTER(total) : ZX_REGISTER(a), ZX_REGISTER(b))

#if defined(ZX_AVX512) && defined(__AVX512VNNI__)
#define ZX_VNNI ""
#elif defined(ZX_AVX) && defined(__AVXVNNI__)
#define ZX_VNNI "%{vex%} "
#endif

/* The instruction takes subnormal operands and results for zero. */
ZX_INLINE zx_f32 zx_dot_bf16(zx_i32 a, zx_i32 b, zx_f32 total) {
#if defined(ZX_AVX512) && defined(__AVX512BF16__)
  ZX_DOT("vdpbf16ps");
  return total;
#else
  total = zx_fma((zx_f32)(a & ~0xffff), (zx_f32)(b & ~0xffff), total);
  return zx_fma((zx_f32)((zx_u32)a << 16), (zx_f32)((zx_u32)b << 16), total);
#endif
}

/* The signed element of `bits` that starts `at` bits into each lane. */
ZX_INLINE zx_i32 zx_element(zx_i32 x, int at, int bits) {
  return (zx_i32)((zx_u32)x << (32 - at - bits)) >> (32 - bits);
}

ZX_INLINE zx_i32 zx_dot_i16(zx_i32 a, zx_i32 b, zx_i32 total) {
#if defined(ZX_VNNI)
  ZX_DOT(ZX_VNNI "vpdpwssd");
#elif defined(ZX_WIDE_X86)
  /* As one piece, or the compiler would start all the products first and run out of registers. */
  zx_i32 pairs;
  __asm__("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0"
          : "+" ZX_REGISTER(total), "=&" ZX_REGISTER(pairs)
          : ZX_REGISTER(a), ZX_REGISTER(b));
#else
  for (int at = 0; at < 32; at += 16) total += zx_element(a, at, 16) * zx_element(b, at, 16);
#endif
  return total;
}

/* Never vpmaddubsw, which saturates. */
ZX_INLINE zx_i32 zx_dot_u8_i8(zx_i32 a, zx_i32 b, zx_i32 total) {
#ifdef ZX_VNNI
  ZX_DOT(ZX_VNNI "vpdpbusd");
#else
  for (int at = 0; at < 32; at += 8) total += (a >> at & 0xff) * zx_element(b, at, 8);
#endif
  return total;
}
