// Floats with IEEE's meaning. T is f32 or f64, U is the unsigned type of its size, and the other
// capitals come from constants.py.
//
// A WGSL compiler may reorder arithmetic, and assume that nothing is NaN, infinite or -0. So such
// values are told by their bits, and a result is hidden from the compiler by adding `halt` to its
// bits: that word is zero whenever a kernel runs, which no compiler can know.

fn from_bits_T(bits: U) -> T { return bitcast<T>(bits + U(halt)); }

fn hidden_T(x: T) -> T { return from_bits_T(bitcast<U>(x)); }

fn size_bits_T(x: T) -> U { return bitcast<U>(x) & MAGNITUDE; }

fn is_nan_T(x: T) -> bool { return size_bits_T(x) > INFINITY; }

fn is_finite_T(x: T) -> bool { return size_bits_T(x) < INFINITY; }

fn is_zero_T(x: T) -> bool { return size_bits_T(x) == U(0); }

fn has_sign_T(x: T) -> bool { return bitcast<U>(x) >= SIGN; }

fn are_ordered_T(a: T, b: T) -> bool { return max(size_bits_T(a), size_bits_T(b)) <= INFINITY; }

fn nan_if_T(x: T, condition: bool) -> T { return select(x, from_bits_T(NAN), condition); }

fn negated_if_T(x: T, condition: bool) -> T {
  return bitcast<T>(bitcast<U>(x) ^ select(U(0), SIGN, condition));
}

fn signed_as_T(x: T, like: T) -> T {
  return bitcast<T>(size_bits_T(x) | (bitcast<U>(like) & SIGN));
}

// The first half of the digits. A product of two such halves is exact.
fn upper_T(x: T) -> T { return bitcast<T>(bitcast<U>(x) & UPPER); }

// x * 2^n in two steps, since 2^n itself may be out of range.
fn scaled_T(x: T, n: i32) -> T {
  let first = bitcast<T>(U((n >> 1u) + BIAS) << FRACTION_BITS);
  let second = bitcast<T>(U(n - (n >> 1u) + BIAS) << FRACTION_BITS);
  return hidden_T(hidden_T(x) * first) * second;
}

// For a finite x, |x| is significand * 2^exponent.
fn significand_T(x: T) -> U {
  return select((bitcast<U>(x) & FRACTION) | LEADING, size_bits_T(x), size_bits_T(x) < LEADING);
}

fn exponent_T(x: T) -> i32 {
  return max(i32(size_bits_T(x) >> FRACTION_BITS), 1) - BIAS - i32(FRACTION_BITS);
}

fn neg_T(x: T) -> T { return bitcast<T>(bitcast<U>(x) ^ SIGN); }

fn abs_T(x: T) -> T { return bitcast<T>(size_bits_T(x)); }

fn sqrt_T(x: T) -> T { return select(nan_if_T(sqrt(x), has_sign_T(x)), x, is_zero_T(x)); }

fn floor_f32(x: f32) -> f32 { return signed_as_f32(floor(x), x); }

fn ceil_f32(x: f32) -> f32 { return signed_as_f32(ceil(x), x); }

fn round_f32(x: f32) -> f32 { return signed_as_f32(round(x), x); }

fn trunc_f32(x: f32) -> f32 { return signed_as_f32(trunc(x), x); }

// WGSL specifies no rounding of an f64, and some drivers get ties and large values wrong.

fn trunc_f64(x: f64) -> f64 {
  let fraction_bits = u32(max(-exponent_f64(x), 0));
  let dropped = select(fraction_bits, 63u, fraction_bits > 52u);
  return bitcast<f64>((bitcast<u64>(x) >> dropped) << dropped);
}

fn floor_f64(x: f64) -> f64 {
  let whole = trunc_f64(x);
  return select(whole, whole - 1.0, has_sign_f64(x) & (bitcast<u64>(whole) != bitcast<u64>(x)));
}

fn ceil_f64(x: f64) -> f64 { return neg_f64(floor_f64(neg_f64(x))); }

// From 2^52 on there is no fraction, so adding that rounds to the nearest even number.
fn round_f64(x: f64) -> f64 {
  let nearest = hidden_f64(hidden_f64(abs_f64(x) + 0x1p52) - 0x1p52);
  return select(x, signed_as_f64(nearest, x), exponent_f64(x) < 0);
}

fn lt_T(a: T, b: T) -> bool { return (a < b) & are_ordered_T(a, b); }

fn le_T(a: T, b: T) -> bool { return (a <= b) & are_ordered_T(a, b); }

fn eq_T(a: T, b: T) -> bool { return (a == b) & are_ordered_T(a, b); }

fn ne_T(a: T, b: T) -> bool { return !eq_T(a, b); }

fn max_T(a: T, b: T) -> T { return select(b, a, lt_T(b, a) | is_nan_T(a)); }

fn min_T(a: T, b: T) -> T { return select(b, a, lt_T(a, b) | is_nan_T(a)); }

// Exact, by long division of the significands.
fn rem_T(a: T, b: T) -> T {
  let divisor = max(significand_T(b), U(1));
  var rest = significand_T(a) % divisor;
  for (var gap = exponent_T(a) - exponent_T(b); gap > 0; gap -= SPARE_BITS) {
    rest = (rest << u32(min(gap, SPARE_BITS))) % divisor;
  }
  let found = signed_as_T(scaled_T(T(rest), exponent_T(b)), a);
  let is_undefined = !is_finite_T(a) | is_nan_T(b) | is_zero_T(b);
  return nan_if_T(select(found, a, size_bits_T(a) < size_bits_T(b)), is_undefined);
}

// What is out of range becomes the lowest integer, as in NumPy.
fn to_i64_T(x: T) -> i64 {
  return select(bitcast<i64>(0x8000000000000000lu), i64(x), lt_T(abs_T(x), 0x1p63));
}

fn to_u64_T(x: T) -> u64 { return select(u64(x), bitcast<u64>(to_i64_T(x)), has_sign_T(x)); }

// F16 and BF16 are held as their bits. WGSL's own conversions may round either way.

fn from_f16(bits: u32) -> f32 {
  let size = bits & 0x7fffu;
  let normal = (size << 13u) + select(0x38000000u, 0x70000000u, size >= 0x7c00u);
  let subnormal = bitcast<u32>(f32(size) * 0x1p-24);
  return bitcast<f32>(select(normal, subnormal, size < 0x400u) | ((bits & 0x8000u) << 16u));
}

fn to_f16(x: f32) -> u32 {
  let size = size_bits_f32(x);
  let normal = min((size - 0x38000000u + 0xfffu + ((size >> 13u) & 1u)) >> 13u, 0x7c00u);
  let subnormal = u32(round(abs_f32(x) * 0x1p24));
  let rounded = select(normal, subnormal, size < 0x38800000u);
  return select(rounded, 0x7e00u, is_nan_f32(x)) | ((bitcast<u32>(x) >> 16u) & 0x8000u);
}

fn from_bf16(bits: u32) -> f32 { return bitcast<f32>(bits << 16u); }

fn to_bf16(x: f32) -> u32 {
  let bits = bitcast<u32>(x);
  let rounded = (bits + 0x7fffu + ((bits >> 16u) & 1u)) >> 16u;
  return select(rounded, (bits >> 16u) | 0x40u, is_nan_f32(x));
}
