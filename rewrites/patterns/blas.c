/* Each thread of the pool has single-threaded OpenBLAS compute its share of the product, so the
   library's own threads stay asleep. blas.py defines the sizes, the transposes and LIBRARY. */

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

enum { ROW_MAJOR = 101, AS_IT_LIES = 111, TRANSPOSED = 112 };
enum { GRAIN = 16 }; /* floats in a cache line */

static void (*sgemm)(int order, int left, int right, int rows, int columns, int depth, float alpha,
                     const float *a, int a_stride, const float *b, int b_stride, float beta,
                     float *c, int c_stride);

__attribute__((constructor)) static void load(void) {
  void *library = dlopen(LIBRARY, RTLD_NOW | RTLD_LOCAL);
  void (*set_threads)(int) = library ? dlsym(library, "scipy_openblas_set_num_threads") : 0;
  sgemm = set_threads ? dlsym(library, "scipy_cblas_sgemm") : 0;
  if (!sgemm) { /* The tuner's worker loads this first, and reports the crash. */
    fprintf(stderr, "zyxc: %s; reinstall scipy-openblas32\n", dlerror());
    abort();
  }
  set_threads(1);
}

static long boundary(long size, int thread, int threads) {
  long at = (size + GRAIN - 1) / GRAIN * thread / threads * GRAIN;
  return at < size ? at : size;
}

void kernel(void **args, int thread, int threads) {
  const float *a = args[0], *b = args[1];
  float *c = args[2];
  /* Every thread packs all of the operand that is not divided, so that is the smaller one. */
  int by_rows = ROWS >= COLUMNS;
  long size = by_rows ? ROWS : COLUMNS, start = boundary(size, thread, threads);
  long count = boundary(size, thread + 1, threads) - start;
  if (!count) return;
  long row = by_rows ? start : 0, column = by_rows ? 0 : start;
  sgemm(ROW_MAJOR, LEFT_TRANSPOSED ? TRANSPOSED : AS_IT_LIES,
        RIGHT_TRANSPOSED ? TRANSPOSED : AS_IT_LIES, by_rows ? count : ROWS,
        by_rows ? COLUMNS : count, DEPTH, 1,
        a + row * (LEFT_TRANSPOSED ? 1 : DEPTH), LEFT_TRANSPOSED ? ROWS : DEPTH,
        b + column * (RIGHT_TRANSPOSED ? DEPTH : 1), RIGHT_TRANSPOSED ? DEPTH : COLUMNS, 0,
        c + row * COLUMNS + column, COLUMNS);
}
