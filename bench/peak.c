/* The most that a core can compute, and the most that it can read. */

#if defined(__AVX512F__)
enum { LANES = 16, CHAINS = 24 };
#elif defined(__AVX__)
enum { LANES = 8, CHAINS = 12 };
#elif defined(__aarch64__)
enum { LANES = 4, CHAINS = 24 };
#else
enum { LANES = 4, CHAINS = 12 };
#endif

typedef float vector __attribute__((vector_size(LANES * 4), aligned(4)));

/* In enough independent chains to fill every pipeline. Returns the count of operations done. */
double multiply_add(long repeats) {
  static volatile vector opaque;
  vector factor = opaque + 0.5f, sums[CHAINS];
#pragma GCC unroll 24
  for (int chain = 0; chain < CHAINS; chain++) sums[chain] = opaque;
  for (long repeat = 0; repeat < repeats; repeat++) {
#pragma GCC unroll 24
    for (int chain = 0; chain < CHAINS; chain++) sums[chain] += sums[chain] * factor;
  }
#pragma GCC unroll 24
  for (int chain = 0; chain < CHAINS; chain++) opaque = sums[chain];
  return 2.0 * LANES * CHAINS * repeats;
}

/* Reads `count` floats once, in several streams, which is how one core gets the most from memory. */
float read_all(const float *data, long count) {
  enum { STREAMS = 4 };
  const long length = count / STREAMS;
  vector sums[STREAMS] = {0};
  for (long at = 0; at + LANES <= length; at += LANES) {
#pragma GCC unroll 4
    for (int stream = 0; stream < STREAMS; stream++) {
      __builtin_prefetch(data + stream * length + at + 256, 0, 2);
      sums[stream] += *(const vector *)(data + stream * length + at);
    }
  }
  return (sums[0] + sums[1] + sums[2] + sums[3])[0];
}
