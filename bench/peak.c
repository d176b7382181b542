/* Nothing but multiply-adds, in enough independent chains to fill every pipeline. */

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

/* Returns the count of floating-point operations done. */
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
