// Exponentials, logarithms and what is made of them. WGSL has none for f64, and promises little
// for f32. See floats.wgsl for the notation, and series.py for the series.

// high + low as (r, n) with the value r + n ln 2.
fn less_ln2_T(high: T, low: T) -> vec2<T> {
  let sum = hidden_T(high + low);
  let n = round_T(clamp(sum, -EXP_REACH, EXP_REACH) * LOG2_E);
  let r = hidden_T(high - n * LN2_HIGH) + hidden_T(low - n * LN2_LOW);
  return vec2<T>(select(T(0), r, abs(sum) < EXP_REACH), n);
}

fn expm1_near_zero_T(r: T) -> T { return hidden_T(r + r * r * exp_series_T(r)); }

// exp(high + low), without rounding the sum first.
fn exp_of_sum_T(high: T, low: T) -> T {
  let parts = less_ln2_T(high, low);
  return scaled_T(1.0 + expm1_near_zero_T(parts.x), i32(parts.y));
}

fn exp_T(x: T) -> T { return nan_if_T(exp_of_sum_T(x, 0.0), is_nan_T(x)); }

fn exp2_T(x: T) -> T {
  let bounded = clamp(x, -2.0 * EXP_REACH, 2.0 * EXP_REACH);
  let n = round_T(bounded);
  let near_one = 1.0 + expm1_near_zero_T(hidden_T(bounded - n) * LN2);
  return nan_if_T(scaled_T(near_one, i32(n)), is_nan_T(x));
}

// 2^n (expm1(r) + 1 - 2^-n)
fn expm1_T(x: T) -> T {
  let parts = less_ln2_T(max(x, -40.0), 0.0);
  let n = i32(parts.y);
  let sum = expm1_near_zero_T(parts.x) + hidden_T(1.0 - scaled_T(1.0, -n));
  return nan_if_T(signed_as_T(scaled_T(sum, n), x), is_nan_T(x));
}

// |x| as (m, n) with the value m 2^n, where m is within a factor of the root of 2 from 1.
fn near_one_T(x: T) -> vec2<T> {
  let shifted = bitcast<U>(T(significand_T(x))) - ROOT_HALF;
  let n = i32(shifted >> FRACTION_BITS) + exponent_T(x);
  return vec2<T>(bitcast<T>((shifted & FRACTION) + ROOT_HALF), T(n));
}

// 2 atanh(s), arranged so that the rounding of s hardly matters.
fn log_near_one_T(m: T) -> T {
  let f = hidden_T(m - 1.0);
  let s = f / (m + 1.0);
  let bend = s * s * (2.0 / 3.0 + s * s * log_series_T(s * s));
  return hidden_T(f - hidden_T(s * (f - bend)));
}

// `found` if x is positive and finite, and else what any logarithm of x is.
fn log_edges_T(found: T, x: T) -> T {
  let unless_zero = nan_if_T(select(x, found, is_finite_T(x)), has_sign_T(x));
  return select(unless_zero, from_bits_T(SIGN | INFINITY), is_zero_T(x));
}

fn log_T(x: T) -> T {
  let parts = near_one_T(x);
  let small = hidden_T(log_near_one_T(parts.x) + parts.y * LN2_LOW);
  return log_edges_T(parts.y * LN2_HIGH + small, x);
}

fn log2_T(x: T) -> T {
  let parts = near_one_T(x);
  return log_edges_T(parts.y + log_near_one_T(parts.x) * LOG2_E, x);
}

fn log10_T(x: T) -> T {
  let parts = near_one_T(x);
  let small = hidden_T(log_near_one_T(parts.x) * LOG10_E + parts.y * LOG10_2_LOW);
  return log_edges_T(parts.y * LOG10_2_HIGH + small, x);
}

// log(1 + x), corrected to first order for what rounding took from the sum.
fn log1p_T(x: T) -> T {
  let sum = hidden_T(1.0 + x);
  let correction = hidden_T(x - hidden_T(sum - 1.0)) / sum;
  return select(log_edges_T(log_T(sum) + correction, sum), x, eq_T(sum, 1.0));
}

// 2/3 (high + low)^3 as (high, low), where each `high` is an upper half. Rounded to one float, its
// error would be multiplied by the exponent of a power.
fn long_cubic_term_T(high: T, low: T) -> vec2<T> {
  let square = hidden_T(high * high);
  let cube = hidden_T(upper_T(square) * high);
  let cube_low = hidden_T(square - upper_T(square)) * high + 3.0 * high * low * (high + low);
  let term = upper_T(cube * (2.0 / 3.0));
  return vec2<T>(term, hidden_T((hidden_T(cube - 1.5 * term) + cube_low) * (2.0 / 3.0)));
}

// log |x| as (high, low), with more digits than one float has. `high` is an upper half.
fn long_log_T(x: T) -> vec2<T> {
  let parts = near_one_T(x);
  let above = hidden_T(parts.x - 1.0);
  let below = hidden_T(parts.x + 1.0);
  let s = above / below;
  let below_low = hidden_T(parts.x - hidden_T(upper_T(below) - 1.0));
  let s_low = (hidden_T(above - upper_T(s) * upper_T(below)) - upper_T(s) * below_low) / below;
  let cubic = long_cubic_term_T(upper_T(s), s_low);
  let higher_terms = s * s * s * s * s * log_series_T(s * s);
  let tail = hidden_T(2.0 * s_low + cubic.y + higher_terms + parts.y * LN2_LOW);
  let high = upper_T(parts.y * LN2_HIGH + 2.0 * upper_T(s) + cubic.x + tail);
  let rest = hidden_T(hidden_T(parts.y * LN2_HIGH - high) + 2.0 * upper_T(s));
  return vec2<T>(high, hidden_T(hidden_T(rest + cubic.x) + tail));
}

fn pow_T(x: T, y: T) -> T {
  let logarithm = long_log_T(x);
  let power = clamp(y, -1e25, 1e25);
  let low = hidden_T(power - upper_T(power)) * logarithm.x + power * logarithm.y;
  var size = exp_of_sum_T(hidden_T(upper_T(power) * logarithm.x), hidden_T(low));
  let is_whole = trunc_T(y) == y;
  let is_odd = is_whole & (trunc_T(0.5 * y) != 0.5 * y);
  // Whole numbers have whole powers, which should not be a rounding error short.
  size = select(size, round_T(size), is_whole & (y > 0.0) & (trunc_T(x) == x));
  let is_extreme = is_zero_T(x) | !is_finite_T(x);
  let extreme = select(T(0), from_bits_T(INFINITY), is_zero_T(x) == has_sign_T(y));
  let found = negated_if_T(select(size, extreme, is_extreme), has_sign_T(x) & is_odd);
  let is_undefined = !are_ordered_T(x, y) | (has_sign_T(x) & !is_extreme & !is_whole);
  return select(nan_if_T(found, is_undefined), T(1), is_zero_T(y) | eq_T(x, 1.0));
}

fn sinh_T(x: T) -> T {
  let grown = hidden_T(expm1_T(abs_T(x)));
  let modest = 0.5 * (grown + grown / (grown + 1.0));
  return signed_as_T(select(modest, exp_of_sum_T(abs_T(x), -LN2), lt_T(20.0, abs_T(x))), x);
}

fn cosh_T(x: T) -> T {
  let half = hidden_T(exp_of_sum_T(abs_T(x), -LN2));
  return nan_if_T(half + 0.25 / half, is_nan_T(x));
}

fn tanh_T(x: T) -> T {
  let grown = hidden_T(expm1_T(2.0 * min_T(abs_T(x), 20.0)));
  return signed_as_T(grown / (grown + 2.0), x);
}

// log(1 + modest), or log(2 x) where the square of x could overflow.
fn inverse_hyperbolic_T(x: T, modest: T) -> T {
  let is_large = lt_T(1e18, x);
  return log1p_T(select(modest, x, is_large)) + select(T(0), T(LN2), is_large);
}

fn asinh_T(x: T) -> T {
  let size = abs_T(x);
  return signed_as_T(inverse_hyperbolic_T(size, size + x * x / (1.0 + sqrt(1.0 + x * x))), x);
}

fn acosh_T(x: T) -> T {
  let excess = hidden_T(x - 1.0);
  return nan_if_T(inverse_hyperbolic_T(x, excess + sqrt(excess * (x + 1.0))), !le_T(1.0, x));
}

fn atanh_T(x: T) -> T {
  let size = abs_T(x);
  return signed_as_T(0.5 * log1p_T(2.0 * size / hidden_T(1.0 - size)), x);
}

fn erf_below_one_T(x: T) -> T { return hidden_T(x * erf_series_T(x * x)); }

fn erfc_from_one_T(x: T) -> T {
  let size = min_T(x, 30.0);
  let high = upper_T(size);
  let bell = exp_of_sum_T(hidden_T(-high * high), hidden_T(high - size) * (high + size));
  return hidden_T(bell * (erfc_series_T((size - 5.0) / (size + 3.0)) / (size + 3.0)));
}

fn erf_T(x: T) -> T {
  let size = abs_T(x);
  let found = select(erf_below_one_T(size), 1.0 - erfc_from_one_T(size), le_T(1.0, size));
  return signed_as_T(found, x);
}

fn erfc_T(x: T) -> T {
  let tail = erfc_from_one_T(abs_T(x));
  let outside = select(tail, 2.0 - tail, has_sign_T(x));
  return select(1.0 - erf_below_one_T(x), outside, le_T(1.0, abs_T(x)));
}
