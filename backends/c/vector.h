/* Vectors of ZX_LANES (4, 8 or 16) 32-bit values, and what C has no operator for.

   There are no includes: immintrin.h alone takes longer to compile than most kernels. The names
   of builtins differ between compilers and versions, so single instructions are written as asm.
   Every operation also has a portable form. */

#define ZX_INLINE static inline __attribute__((always_inline, unused))

typedef float zx_f32 __attribute__((vector_size(ZX_LANES * 4)));
typedef int zx_i32 __attribute__((vector_size(ZX_LANES * 4)));
typedef unsigned zx_u32 __attribute__((vector_size(ZX_LANES * 4)));

/* The instruction set whose registers hold one whole vector, if there is one. */
#if ZX_LANES == 16 && defined(__AVX512F__)
#define ZX_AVX512
#elif ZX_LANES <= 8 && defined(__AVX__)
#define ZX_AVX
#elif ZX_LANES == 4 && defined(__SSE2__)
#define ZX_SSE
#elif ZX_LANES == 4 && defined(__aarch64__)
#define ZX_NEON
#endif

#if defined(ZX_AVX512) || defined(__FMA__) || defined(__ARM_FEATURE_FMA) || defined(__FP_FAST_FMAF)
#define ZX_HAS_FMA
#endif

/* Subtracting zero keeps the sign of a zero, which adding would not. */
ZX_INLINE zx_f32 zx_splat(float value) { return value - (zx_f32){0}; }

/* Each lane of `mask` is all ones or all zeros, as a comparison gives it. */
ZX_INLINE zx_f32 zx_select(zx_i32 mask, zx_f32 a, zx_f32 b) {
  return (zx_f32)((zx_i32)b ^ (((zx_i32)a ^ (zx_i32)b) & mask));
}

/* Builtins rather than asm, so that the compiler can fold loads and broadcasts into them. */
ZX_INLINE zx_f32 zx_fma(zx_f32 a, zx_f32 b, zx_f32 c) {
#if !defined(ZX_HAS_FMA)
  return a * b + c;
#elif __has_builtin(__builtin_elementwise_fma)
  return __builtin_elementwise_fma(a, b, c);
#elif defined(ZX_AVX512)
  return __builtin_ia32_vfmaddps512_mask(a, b, c, 0xffff, 4);
#elif defined(ZX_AVX) && ZX_LANES == 8
  return __builtin_ia32_vfmaddps256(a, b, c);
#elif defined(ZX_AVX)
  return __builtin_ia32_vfmaddps(a, b, c);
#elif defined(ZX_NEON) && __has_builtin(__builtin_aarch64_fmav4sf)
  return __builtin_aarch64_fmav4sf(a, b, c);
#else
  for (int lane = 0; lane < ZX_LANES; lane++) c[lane] = __builtin_fmaf(a[lane], b[lane], c[lane]);
  return c;
#endif
}

ZX_INLINE zx_f32 zx_magnitude(zx_f32 x) { return (zx_f32)((zx_u32)x & 0x7fffffffu); }

/* `magnitude`, whose sign bit must be clear, with the sign of `x`. */
ZX_INLINE zx_f32 zx_signed_as(zx_f32 magnitude, zx_f32 x) {
  return (zx_f32)((zx_u32)magnitude | ((zx_u32)x & 0x80000000u));
}

/* Defines zx_at_most and zx_at_least, which clamp `x` to a limit. A NaN stays NaN. */
#if defined(ZX_AVX512) || defined(ZX_AVX)
#define ZX_CLAMP(extreme, beyond) \
  __asm__("v" #extreme "ps %1, %2, %0" : "=" ZX_REGISTER(x) : ZX_REGISTER(x), ZX_REGISTER(limit))
#elif defined(ZX_SSE)
#define ZX_CLAMP(extreme, beyond) __asm__(#extreme "ps %2, %0" : "=x"(x) : "0"(limit), "x"(x))
#elif defined(ZX_NEON)
#define ZX_CLAMP(extreme, beyond) \
  __asm__("f" #extreme " %0.4s, %1.4s, %2.4s" : "=w"(x) : "w"(x), "w"(limit))
#else
#define ZX_CLAMP(extreme, beyond) x = zx_select(x beyond limit, limit, x)
#endif

#ifdef ZX_AVX512
#define ZX_REGISTER "v"
#else
#define ZX_REGISTER "x"
#endif

ZX_INLINE zx_f32 zx_at_most(zx_f32 x, zx_f32 limit) { ZX_CLAMP(min, >); return x; }
ZX_INLINE zx_f32 zx_at_least(zx_f32 x, zx_f32 limit) { ZX_CLAMP(max, <); return x; }

ZX_INLINE int zx_any_lane(zx_i32 mask) {
#if defined(ZX_AVX512)
  return __builtin_ia32_cmpd512_mask(mask, (zx_i32){0}, 4, 0xffff) != 0;
#elif defined(ZX_AVX) && ZX_LANES == 8
  return __builtin_ia32_movmskps256((zx_f32)mask) != 0;
#elif defined(ZX_AVX) || defined(ZX_SSE)
  return __builtin_ia32_movmskps((zx_f32)mask) != 0;
#else
  int any = 0;
  for (int lane = 0; lane < ZX_LANES; lane++) any |= mask[lane];
  return any != 0;
#endif
}

ZX_INLINE zx_f32 zx_sqrt(zx_f32 x) {
#if defined(ZX_AVX512) || defined(ZX_AVX)
  __asm__("vsqrtps %1, %0" : "=" ZX_REGISTER(x) : ZX_REGISTER(x));
#elif defined(ZX_SSE)
  __asm__("sqrtps %1, %0" : "=x"(x) : "x"(x));
#elif defined(ZX_NEON)
  __asm__("fsqrt %0.4s, %1.4s" : "=w"(x) : "w"(x));
#else
  for (int lane = 0; lane < ZX_LANES; lane++) x[lane] = __builtin_sqrtf(x[lane]);
#endif
  return x;
}

/* Rounds `x` in place, in the mode that x86 numbers and Arm names with a letter. */
#if defined(ZX_AVX512)
#define ZX_ROUND(number, letter) __asm__("vrndscaleps $" #number ", %1, %0" : "=v"(x) : "v"(x))
#elif defined(ZX_AVX)
#define ZX_ROUND(number, letter) __asm__("vroundps $" #number ", %1, %0" : "=x"(x) : "x"(x))
#elif defined(ZX_SSE) && defined(__SSE4_1__)
#define ZX_ROUND(number, letter) __asm__("roundps $" #number ", %1, %0" : "=x"(x) : "x"(x))
#elif defined(ZX_NEON)
#define ZX_ROUND(number, letter) __asm__("frint" #letter " %0.4s, %1.4s" : "=w"(x) : "w"(x))
#endif

#ifdef ZX_ROUND
ZX_INLINE zx_f32 zx_round(zx_f32 x) { ZX_ROUND(8, n); return x; }
ZX_INLINE zx_f32 zx_floor(zx_f32 x) { ZX_ROUND(9, m); return x; }
ZX_INLINE zx_f32 zx_ceil(zx_f32 x) { ZX_ROUND(10, p); return x; }
ZX_INLINE zx_f32 zx_trunc(zx_f32 x) { ZX_ROUND(11, z); return x; }
#else
/* From 2^23 on every float is whole, so adding that much rounds a smaller one, half to even. */
ZX_INLINE zx_f32 zx_round(zx_f32 x) {
  zx_f32 size = zx_magnitude(x);
  return zx_select(size < 0x1p23f, zx_signed_as(size + 0x1p23f - 0x1p23f, x), x);
}

ZX_INLINE zx_f32 zx_floor(zx_f32 x) {
  zx_f32 nearest = zx_round(x);
  return zx_select(nearest > x, nearest - 1.0f, nearest);
}

ZX_INLINE zx_f32 zx_ceil(zx_f32 x) { return -zx_floor(-x); }
ZX_INLINE zx_f32 zx_trunc(zx_f32 x) { return zx_signed_as(zx_floor(zx_magnitude(x)), x); }
#endif
