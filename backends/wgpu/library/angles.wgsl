// Trigonometry. WGSL's own is good to 11 bits, within one turn. See floats.wgsl for the notation.

// The eight bits of 2 / pi that end `place` bits after the point.
fn two_over_pi_T(place: i32) -> u32 {
  var words = TWO_OVER_PI;
  let start = u32(place + 24);
  let shift = start % 32u;
  let following = (words[start / 32u + 1u] >> 1u) >> (31u - shift);
  return ((words[start / 32u] << shift) | following) >> 24u;
}

// Long multiplication by 2 / pi, a byte at a time, leaving out whatever only adds whole turns.
fn many_quarter_turns_T(size: T) -> vec2<T> {
  var rest = T(0);
  var turns = T(0);
  var weight = T(0x1p-6);
  for (var column = 0; column < ANGLE_COLUMNS; column++) {
    var sum = 0u;
    for (var byte = 0; byte < SIGNIFICAND_BYTES; byte++) {
      let digit = u32((significand_T(size) >> u32(8 * byte)) & U(255));
      sum += digit * two_over_pi_T(exponent_T(size) + 6 + 8 * (column + byte));
    }
    rest = hidden_T(rest + T(sum) * weight);
    turns += round_T(rest);
    rest = hidden_T(rest - round_T(rest));
    weight *= 0x1p-8;
  }
  return vec2<T>(rest * HALF_PI, turns);
}

// `size` as (r, n) with the value r + n pi / 2, give or take whole turns.
fn quarter_turns_T(size: T) -> vec2<T> {
  if size >= MANY_TURNS { return many_quarter_turns_T(size); }
  let n = round_T(size * (1.0 / HALF_PI));
  let r = hidden_T(hidden_T(size - n * HALF_PI_0) - n * HALF_PI_1);
  return vec2<T>(hidden_T(hidden_T(r - n * HALF_PI_2) - n * HALF_PI_3), n);
}

// sin(r + n pi / 2)
fn wave_T(r: T, n: i32) -> T {
  let odd = r + r * (r * r * sin_series_T(r * r));
  let even = 1.0 + r * r * cos_series_T(r * r);
  return negated_if_T(select(odd, even, (n & 1) != 0), (n & 2) != 0);
}

fn sin_T(x: T) -> T {
  let parts = quarter_turns_T(abs_T(x));
  return nan_if_T(negated_if_T(wave_T(parts.x, i32(parts.y)), has_sign_T(x)), !is_finite_T(x));
}

fn cos_T(x: T) -> T {
  let parts = quarter_turns_T(abs_T(x));
  return nan_if_T(wave_T(parts.x, i32(parts.y) + 1), !is_finite_T(x));
}

fn tan_T(x: T) -> T {
  let parts = quarter_turns_T(abs_T(x));
  let ratio = wave_T(parts.x, i32(parts.y)) / wave_T(parts.x, i32(parts.y) + 1);
  return nan_if_T(negated_if_T(ratio, has_sign_T(x)), !is_finite_T(x));
}

// For a slope from 0 to 1.
fn shallow_angle_T(slope: T) -> T {
  let is_turned = slope > 0.41421356;
  let t = select(slope, (slope - 1.0) / (slope + 1.0), is_turned);
  let angle = hidden_T(t + t * (t * t * atan_series_T(t * t)));
  return angle + select(T(0), T(0.5 * HALF_PI), is_turned);
}

fn atan2_T(y: T, x: T) -> T {
  let least = min(size_bits_T(x), size_bits_T(y));
  let most = max(size_bits_T(x), size_bits_T(y));
  // A device may take subnormals for zero, but their bits are in the same ratio.
  let ratio = select(bitcast<T>(least) / bitcast<T>(most), T(least) / T(most), most < LEADING);
  let slope = select(ratio, T(1), least == most);
  var angle = hidden_T(shallow_angle_T(select(slope, T(0), least == U(0))));
  angle = hidden_T(select(angle, HALF_PI - angle, most != size_bits_T(x)));
  angle = select(angle, 2.0 * HALF_PI - angle, has_sign_T(x));
  return nan_if_T(signed_as_T(angle, y), most > INFINITY);
}

fn atan_T(x: T) -> T { return atan2_T(x, 1.0); }

// The other leg of a right triangle whose hypotenuse is 1.
fn other_leg_T(x: T) -> T { return sqrt_T(hidden_T(1.0 - x) * hidden_T(1.0 + x)); }

fn asin_T(x: T) -> T { return atan2_T(x, other_leg_T(x)); }

fn acos_T(x: T) -> T { return atan2_T(other_leg_T(x), x); }
