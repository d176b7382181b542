/* Elementary functions of zx_f32 (see vector.h), each within 4 ulp for every input.

   tools/fit_polynomials.py fits the coefficients; docs/numerics.md has the measured errors. */

#define ZX_LOG2E 1.442695f
#define ZX_LN2 0.6931472f
#define ZX_INFINITY __builtin_inff()

/* Added to a float below 2^22, this rounds it to an integer and leaves that in the low bits. */
#define ZX_ROUNDER 0x1.8p23f

ZX_INLINE zx_f32 zx_affine(zx_f32 x, float slope, float offset) {
  return zx_fma(x, zx_splat(slope), zx_splat(offset));
}

/* x - n * step */
ZX_INLINE zx_f32 zx_less_steps(zx_f32 x, zx_f32 n, float step) {
  return zx_fma(n, zx_splat(-step), x);
}

/* Polynomials by degree. The highest power's coefficient comes first. */
#define ZX_HORNER(rest, x, last) zx_fma(rest, x, zx_splat(last))
#define ZX_DEGREE2(x, a, b, c) ZX_HORNER(zx_affine(x, a, b), x, c)
#define ZX_DEGREE3(x, a, b, c, d) ZX_HORNER(ZX_DEGREE2(x, a, b, c), x, d)
#define ZX_DEGREE4(x, a, b, c, d, e) ZX_HORNER(ZX_DEGREE3(x, a, b, c, d), x, e)
#define ZX_DEGREE5(x, a, b, c, d, e, f) ZX_HORNER(ZX_DEGREE4(x, a, b, c, d, e), x, f)
#define ZX_DEGREE8(x, a, b, c, d, e, f, g, h, i) \
  ZX_HORNER(ZX_HORNER(ZX_HORNER(ZX_DEGREE5(x, a, b, c, d, e, f), x, g), x, h), x, i)

/* Exponentials */

/* x - n ln 2. The first part of ln 2 is short, so that its product is exact without an FMA. */
ZX_INLINE zx_f32 zx_less_ln2(zx_f32 x, zx_f32 n) {
  return zx_less_steps(zx_less_steps(x, n, 0x1.62e4p-1f), n, 0x1.7f7d1cp-20f);
}

ZX_INLINE zx_f32 zx_exp_near_zero(zx_f32 r) {
  return ZX_DEGREE5(r, 0.008290283f, 0.041898098f, 0.16667637f, 0.49999148f, 0.9999997f, 1.0f);
}

ZX_INLINE zx_f32 zx_exp2_near_zero(zx_f32 r) {
  return ZX_DEGREE5(r, 0.0013264727f, 0.009671513f, 0.055507336f, 0.24022242f, 0.693147f, 1.0f);
}

#if defined(ZX_AVX512) && defined(__AVX512DQ__)
/* value * 2^n. The instruction itself overflows, underflows and passes NaN on as it should. */
ZX_INLINE zx_f32 zx_scale(zx_f32 value, zx_f32 n) {
  __asm__("vscalefps %2, %1, %0" : "=v"(value) : "v"(value), "v"(n));
  return value;
}

ZX_INLINE zx_f32 zx_exp(zx_f32 x) {
  zx_f32 n = zx_affine(x, ZX_LOG2E, ZX_ROUNDER) - ZX_ROUNDER;
  /* For huge x, n decides the result and r is noise or NaN: force it into [-1, 1]. */
  zx_f32 r = zx_less_ln2(x, n);
  __asm__("vrangeps $2, %2, %1, %0" : "=v"(r) : "v"(r), "v"(zx_splat(1.0f)));
  return zx_scale(zx_exp_near_zero(r), n);
}

ZX_INLINE zx_f32 zx_exp2(zx_f32 x) {
  zx_f32 r; /* x less its nearest integer, and zero for an infinity */
  __asm__("vreduceps $8, %1, %0" : "=v"(r) : "v"(x));
  return zx_scale(zx_exp2_near_zero(r), x - r);
}
#else
#define ZX_SCALE_ROUNDER (ZX_ROUNDER + 254.0f)

/* value * 2^n, given n + ZX_SCALE_ROUNDER. 2^n is applied as two normal factors, so no slow
   subnormal appears unless the result is one. */
ZX_INLINE zx_f32 zx_scale(zx_f32 value, zx_f32 rounded) {
  zx_u32 first = (zx_u32)rounded >> 1 << 23;
  return value * (zx_f32)first * (zx_f32)(((zx_u32)rounded << 23) - first);
}

ZX_INLINE zx_f32 zx_exp(zx_f32 x) {
  x = zx_at_most(zx_at_least(x, zx_splat(-150.0f)), zx_splat(150.0f));
  zx_f32 rounded = zx_affine(x, ZX_LOG2E, ZX_SCALE_ROUNDER);
  return zx_scale(zx_exp_near_zero(zx_less_ln2(x, rounded - ZX_SCALE_ROUNDER)), rounded);
}

ZX_INLINE zx_f32 zx_exp2(zx_f32 x) {
  x = zx_at_most(zx_at_least(x, zx_splat(-220.0f)), zx_splat(220.0f));
  zx_f32 rounded = x + ZX_SCALE_ROUNDER;
  return zx_scale(zx_exp2_near_zero(x - (rounded - ZX_SCALE_ROUNDER)), rounded);
}
#endif

/* Shifted left by 23 bits, n + ZX_HALF_ROUNDER becomes 2^n / 2. */
#define ZX_HALF_ROUNDER (ZX_ROUNDER + 126.0f)

/* 2^n expm1(r) + (2^n - 1), in halves because n reaches 128. */
ZX_INLINE zx_f32 zx_expm1(zx_f32 x) {
  zx_f32 bounded = zx_at_most(zx_at_least(x, zx_splat(-20.0f)), zx_splat(89.0f));
  zx_f32 rounded = zx_affine(bounded, ZX_LOG2E, ZX_HALF_ROUNDER);
  zx_f32 r = zx_less_ln2(bounded, rounded - ZX_HALF_ROUNDER);
  zx_f32 small = r * ZX_DEGREE5(r, 0.0013882518f, 0.008366538f, 0.0416672f, 0.16666543f,
                                0.49999997f, 1.0f);
  zx_f32 half_scale = (zx_f32)((zx_u32)rounded << 23);
  zx_f32 half = zx_fma(half_scale, small, half_scale - 0.5f);
  return zx_select(zx_magnitude(x) < 0x1p-25f, x, half + half);
}

/* With |x| = n ln(2) / 2 + r, q = r coth r and h = (2^n - 1) / 2, tanh |x| is
   (h (q + r) + r) / (h (q + r) + q). Nothing cancels near zero, and it cannot pass 1. */
ZX_INLINE zx_f32 zx_tanh(zx_f32 x) {
  zx_f32 size = zx_at_most(zx_magnitude(x), zx_splat(10.0f));
  zx_f32 rounded = zx_affine(size, 2.0f * ZX_LOG2E, ZX_HALF_ROUNDER);
  zx_f32 r = zx_less_steps(size, rounded - ZX_HALF_ROUNDER, 0.5f * ZX_LN2);
  zx_f32 q = ZX_DEGREE2(r * r, -0.022133997f, 0.3333325f, 1.0f);
  zx_f32 h = (zx_f32)((zx_u32)rounded << 23) - 0.5f;
  return zx_signed_as(zx_fma(h, q + r, r) / zx_fma(h, q + r, q), x);
}

/* inside / (inside + outside), where the two are in the ratio of erf to erfc. Their rounding
   errors fade as the result nears 1, unlike those of a plain quotient of polynomials. */
ZX_INLINE zx_f32 zx_erf(zx_f32 x) {
  zx_f32 size = zx_at_most(zx_magnitude(x), zx_splat(3.92f));
  zx_f32 inside = size * ZX_DEGREE4(size * size, 0.0004228669f, 0.0042153257f, 0.0526547f,
                                    0.18326238f, 1.0f);
  zx_f32 outside = ZX_DEGREE8(size, 8.888216e-05f, -0.0016831332f, 0.01286767f, -0.050289143f,
                              0.109534524f, -0.18296897f, 0.4577852f, -0.99999887f, 0.88622695f);
  return zx_signed_as(inside / (inside + outside), x);
}

/* Logarithms */

/* x = 2^exponent (1 + fraction), with fraction in [-0.25, 0.5). For zero, infinity, NaN and
   negative x, one of the two is already the logarithm, and the other cannot change it. */
typedef struct { zx_f32 exponent, fraction; } zx_split;

ZX_INLINE zx_split zx_split_exponent(zx_f32 x) {
#ifdef ZX_AVX512
  zx_f32 mantissa, exponent, excess;
  __asm__("vgetmantps $15, %1, %0" : "=v"(mantissa) : "v"(x));
  __asm__("vgetexpps %1, %0" : "=v"(exponent) : "v"(x));
  __asm__("vgetexpps %1, %0" : "=v"(excess) : "v"(mantissa));
  return (zx_split){exponent - excess, mantissa - 1.0f};
#else
  const unsigned three_quarters = 0x3f400000;
  zx_i32 subnormal = x < 0x1p-126f;
  zx_u32 offset = (zx_u32)zx_select(subnormal, x * 0x1p23f, x) - three_quarters;
  zx_f32 mantissa = (zx_f32)((offset & 0x7fffff) + three_quarters);
  zx_f32 exponent = __builtin_convertvector(((zx_i32)offset >> 23) - (subnormal & 23), zx_f32);
  exponent = zx_select(x < ZX_INFINITY, exponent, x);
  exponent = zx_select(x == 0.0f, zx_splat(-ZX_INFINITY), exponent);
  return (zx_split){(zx_f32)((zx_i32)exponent | (x < 0.0f)), mantissa - 1.0f}; /* all ones: NaN */
#endif
}

ZX_INLINE zx_f32 zx_log(zx_f32 x) {
  zx_split parts = zx_split_exponent(x);
  zx_f32 f = parts.fraction;
  zx_f32 slope = ZX_DEGREE8(f, 0.054132488f, -0.120673686f, 0.14983916f, -0.16822812f, 0.19977078f,
                            -0.24993442f, 0.3333355f, -0.5000006f, 1.0f);
  return zx_fma(f, slope, parts.exponent * ZX_LN2);
}

ZX_INLINE zx_f32 zx_log2(zx_f32 x) {
  zx_split parts = zx_split_exponent(x);
  zx_f32 f = parts.fraction;
  zx_f32 slope = ZX_DEGREE8(f, 0.07861496f, -0.17461751f, 0.21621998f, -0.24261338f, 0.28818935f,
                            -0.3605838f, 0.4809026f, -0.72134835f, 1.442695f);
  return zx_fma(f, slope, parts.exponent);
}

/* log(1 + x), corrected to first order for what rounding took from the sum. */
ZX_INLINE zx_f32 zx_log1p(zx_f32 x) {
  zx_f32 sum = x + 1.0f;
  zx_f32 correction = (x - (sum - 1.0f)) / zx_at_least(sum, zx_splat(0x1p-24f));
  return zx_select((sum == 1.0f) | (sum == ZX_INFINITY), x, zx_log(sum) + correction);
}

/* Sine and cosine */

/* x - n pi/2, accurate even where nearly all of x cancels. Every part of pi/2 is positive,
   which keeps the sign of a zero. */
ZX_INLINE zx_f32 zx_less_quarter_turns(zx_f32 x, zx_f32 n) {
#ifdef ZX_HAS_FMA
  x = zx_less_steps(x, n, 0x1.921fb4p0f);
  return zx_less_steps(zx_less_steps(x, n, 0x1.4442d0p-24f), n, 0x1.846988p-48f);
#else
  typedef double doubles __attribute__((vector_size(ZX_LANES * 8)));
  doubles turns = __builtin_convertvector(n, doubles);
  doubles rest = __builtin_convertvector(x, doubles) - turns * 0x1.921fb544p0;
  return __builtin_convertvector(rest - turns * 0x1.0b4611a626331p-34, zx_f32);
#endif
}

#define ZX_HUGE_ANGLE 0x1p17f

/* Arguments beyond ZX_HUGE_ANGLE need many more bits of pi: libm has them. */
static __attribute__((noinline, cold, unused)) zx_f32 zx_redo_huge_angles(
    zx_f32 result, zx_f32 x, unsigned cosine) {
  for (int lane = 0; lane < ZX_LANES; lane++)
    if (__builtin_fabsf(x[lane]) > ZX_HUGE_ANGLE)
      result[lane] = cosine ? __builtin_cosf(x[lane]) : __builtin_sinf(x[lane]);
  return result;
}

/* The cosine is the sine one quadrant later. */
ZX_INLINE zx_f32 zx_wave(zx_f32 x, unsigned cosine) {
  zx_f32 rounded = zx_affine(x, 0.63661975f, ZX_ROUNDER);
  zx_f32 r = zx_less_quarter_turns(x, rounded - ZX_ROUNDER);
  zx_f32 odd = r * ZX_DEGREE3(r * r, -0.00019503069f, 0.008332071f, -0.16666654f, 1.0f);
  zx_f32 even = ZX_DEGREE3(r * r, -0.0013580554f, 0.041654926f, -0.49999872f, 1.0f);
  zx_u32 quadrant = (zx_u32)rounded + cosine;
  zx_f32 result = zx_select((quadrant & 1) == 0, odd, even);
  result = (zx_f32)((zx_u32)result ^ (quadrant >> 1 << 31));
  if (zx_any_lane(zx_magnitude(x) > ZX_HUGE_ANGLE)) return zx_redo_huge_angles(result, x, cosine);
  return result;
}

ZX_INLINE zx_f32 zx_sin(zx_f32 x) { return zx_wave(x, 0); }
ZX_INLINE zx_f32 zx_cos(zx_f32 x) { return zx_wave(x, 1); }
