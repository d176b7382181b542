/* Measures the vector functions against libm's double precision. FUNCTIONS lists them. */

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* The error in units of the last place, or infinity where a special value is not matched. */
static double error_of(float got, double exact) {
  float nearest = (float)exact;
  if (isnan(exact) || isnan(got)) return isnan(exact) && isnan(got) ? 0 : INFINITY;
  if (isinf(nearest) || isinf(got)) return got == nearest ? 0 : INFINITY;
  if (!signbit(got) != !signbit(exact) || (exact == 0 && got != 0)) return INFINITY;
  union { double value; unsigned long long bits; } power = {exact};
  power.bits &= 0x7ffull << 52;
  return fabs(got - exact) * 0x1p23 / (power.value < 0x1p-126 ? 0x1p-126 : power.value);
}

#define X(name, exact) static zx_f32 call_##name(zx_f32 x) { return zx_##name(x); }
FUNCTIONS
#undef X

static const struct { const char *name; zx_f32 (*vector)(zx_f32); double (*exact)(double); }
#define X(name, exact) {#name, call_##name, exact},
functions[] = {FUNCTIONS};

/* Prints the worst error, its input and the largest magnitude, over every stride-th bit pattern. */
static void sweep(int function, unsigned long long stride) {
  double worst = 0;
  float where = 0, largest = 0;
  zx_u32 bits = {0};
  for (int lane = 0; lane < ZX_LANES; lane++) bits[lane] = lane * stride;
  for (unsigned long long start = 0; start < 1ull << 32; start += stride * ZX_LANES) {
    zx_f32 x = (zx_f32)(bits + (unsigned)start), got = functions[function].vector(x);
    for (int lane = 0; lane < ZX_LANES; lane++) {
      double error = error_of(got[lane], functions[function].exact(x[lane]));
      if (error > worst) worst = error, where = x[lane];
      if (fabsf(got[lane]) > largest) largest = fabsf(got[lane]);
    }
  }
  printf("%f %.9g %.9g\n", worst, where, largest);
}

/* `accuracy NUMBER STRIDE` sweeps; `accuracy NUMBER` maps raw floats from stdin to stdout. */
int main(int count, char **arguments) {
  int function = atoi(arguments[1]);
  if (count > 2) return sweep(function, atoll(arguments[2])), 0;
  for (zx_f32 x; fread(&x, sizeof x, 1, stdin);) {
    x = functions[function].vector(x);
    fwrite(&x, sizeof x, 1, stdout);
  }
}
