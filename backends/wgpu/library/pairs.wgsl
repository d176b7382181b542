// 64-bit integers for a device that has none, as pairs of words with the low one first.

fn add_pair(a: vec2u, b: vec2u) -> vec2u { return a + b + vec2u(0u, u32(a.x + b.x < a.x)); }

fn sub_pair(a: vec2u, b: vec2u) -> vec2u { return a - b - vec2u(0u, u32(a.x < b.x)); }

fn neg_pair(a: vec2u) -> vec2u { return sub_pair(vec2u(), a); }

fn mul_pair(a: vec2u, b: vec2u) -> vec2u {
  let lows = vec2u(a.x, b.x) & vec2u(0xffffu);
  let highs = vec2u(a.x, b.x) >> vec2u(16u);
  let middle = highs.x * lows.y + ((lows.x * lows.y) >> 16u);
  let carry = (middle >> 16u) + ((lows.x * highs.y + (middle & 0xffffu)) >> 16u);
  return vec2u(a.x * b.x, highs.x * highs.y + carry + a.x * b.y + a.y * b.x);
}

fn has_sign_pair(a: vec2u) -> bool { return a.y >= 0x80000000u; }

fn negated_if_pair(a: vec2u, condition: bool) -> vec2u { return select(a, neg_pair(a), condition); }

fn abs_ipair(a: vec2u) -> vec2u { return negated_if_pair(a, has_sign_pair(a)); }

fn abs_upair(a: vec2u) -> vec2u { return a; }

fn lt_upair(a: vec2u, b: vec2u) -> bool { return select((a.y < b.y), (a.x < b.x), a.y == b.y); }

fn lt_ipair(a: vec2u, b: vec2u) -> bool {
  return lt_upair(a, b) != (has_sign_pair(a) != has_sign_pair(b));
}

// A word is shifted by its count modulo 32, so the bits that cross over move in two steps.
fn shl_pair(a: vec2u, count: vec2u) -> vec2u {
  let moved = a << vec2u(count.x % 32u);
  let crossing = (a.x >> 1u) >> (31u - count.x % 32u);
  let shifted = select(vec2u(moved.x, moved.y | crossing), vec2u(0u, moved.x), count.x >= 32u);
  return select(vec2u(), shifted, lt_upair(count, vec2u(64u, 0u)));
}

fn shr_upair(a: vec2u, count: vec2u) -> vec2u {
  return reverseBits(shl_pair(reverseBits(a.yx), count).yx);
}

fn shr_ipair(a: vec2u, count: vec2u) -> vec2u {
  let fill = vec2u(select(0u, 0xffffffffu, has_sign_pair(a)));
  return shr_upair(a ^ fill, count) ^ fill;
}

fn div_upair(a: vec2u, b: vec2u) -> vec2u {
  if all(b == vec2u()) { return b; }
  if (a.y | b.y) == 0u { return vec2u(a.x / b.x, 0u); }
  var rest = vec2u();
  var digits = a; // Those of the dividend leave at the top as those of the quotient enter.
  for (var bit = 0; bit < 64; bit++) {
    rest = add_pair(rest, rest) | vec2u(digits.y >> 31u, 0u);
    let fits = !lt_upair(rest, b);
    rest = select(rest, sub_pair(rest, b), fits);
    digits = add_pair(digits, digits) | vec2u(u32(fits), 0u);
  }
  return digits;
}

fn div_ipair(a: vec2u, b: vec2u) -> vec2u {
  return negated_if_pair(div_upair(abs_ipair(a), abs_ipair(b)), has_sign_pair(a ^ b));
}

fn rem_upair(a: vec2u, b: vec2u) -> vec2u {
  return select(sub_pair(a, mul_pair(div_upair(a, b), b)), b, all(b == vec2u()));
}

fn rem_ipair(a: vec2u, b: vec2u) -> vec2u {
  return negated_if_pair(rem_upair(abs_ipair(a), abs_ipair(b)), has_sign_pair(a));
}

// The first 32 bits, with the last of them set if any later one is, round just as all 64 would.
fn to_f32_upair(a: vec2u) -> f32 {
  let spare = countLeadingZeros(a.y);
  let top = shl_pair(a, vec2u(spare, 0u));
  return scaled_f32(f32(top.y | u32(top.x != 0u)), 32 - i32(spare));
}

fn to_f32_ipair(a: vec2u) -> f32 {
  return negated_if_f32(to_f32_upair(abs_ipair(a)), has_sign_pair(a));
}

fn to_upair_f32(x: f32) -> vec2u {
  let significand = vec2u(significand_f32(x), 0u);
  let raised = shl_pair(significand, vec2u(u32(max(exponent_f32(x), 0)), 0u));
  let size = shr_upair(raised, vec2u(u32(max(-exponent_f32(x), 0)), 0u));
  return negated_if_pair(size, has_sign_f32(x));
}

fn to_ipair_f32(x: f32) -> vec2u {
  return select(vec2u(0u, 0x80000000u), to_upair_f32(x), lt_f32(abs_f32(x), 0x1p63));
}
