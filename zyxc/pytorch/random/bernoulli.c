/* The draws of PyTorch's `bernoulli_` on a CPU: two words of MT19937 make 53 bits for each. */
#include <stdint.h>
#include <string.h>

#if defined(__GNUC__) && !defined(__clang__)
#pragma GCC optimize("O3") /* to vectorize these loops */
#endif

enum { WORDS = 624, LAG = 397 };

static void twist(uint32_t *state) {
  uint32_t x[2 * WORDS];
  memcpy(x, state, sizeof x / 2);
  for (int i = 0; i < WORDS; i++) {
    uint32_t y = (x[i] & 0x80000000u) | (x[i + 1] & 0x7fffffffu);
    x[i + WORDS] = x[i + LAG] ^ (y >> 1) ^ (-(y & 1) & 0x9908b0dfu);
  }
  memcpy(state, x + WORDS, sizeof x / 2);
}

static inline uint32_t tempered(uint32_t y) {
  y ^= y >> 11;
  y ^= (y << 7) & 0x9d2c5680u;
  y ^= (y << 15) & 0xefc60000u;
  return y ^ (y >> 18);
}

/* `used` words of `state` have been drawn. Returns how many have been afterwards. */
int64_t zx_bernoulli(uint32_t *state, int64_t used, uint8_t *restrict mask, int64_t count,
                     uint64_t limit) {
  const uint32_t high_limit = limit >> 32, low_limit = (uint32_t)limit;
  uint32_t words[WORDS + 1];
  int64_t held = 0; /* A pair of words may straddle two states. */
  while (count) {
    if (used == WORDS) twist(state), used = 0;
    int64_t taken = WORDS - used < 2 * count - held ? WORDS - used : 2 * count - held;
    for (int64_t i = 0; i < taken; i++) words[held + i] = tempered(state[used + i]);
    used += taken, held += taken;
    int64_t pairs = held / 2;
    for (int64_t i = 0; i < pairs; i++) {
      uint32_t high = words[2 * i] & 0x1fffff, low = words[2 * i + 1];
      mask[i] = (high < high_limit) | ((high == high_limit) & (low < low_limit));
    }
    words[0] = words[held - 1];
    mask += pairs, count -= pairs, held %= 2;
  }
  return used;
}
