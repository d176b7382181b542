// What CUDA C++ or HIP gives a kernel, for a host compiler. Each thread is a fiber; see fibers.cpp.

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __builtin_assume(fact) ((fact) ? (void)0 : __builtin_trap())
#define __shared__ static __attribute__((section("shared_memory")))

struct dim3 {
  unsigned x, y, z;
};
extern dim3 gridDim, blockDim, blockIdx, threadIdx;

void __syncthreads();
unsigned long __cvta_generic_to_shared(const void *pointer);
unsigned long shuffle_xor(unsigned long bits, int distance, bool needs_all);

template <class To, class From>
To same_bits(From x) {
  To y = 0;
  __builtin_memcpy(&y, &x, sizeof x < sizeof y ? sizeof x : sizeof y);
  return y;
}

template <class T>
T __shfl_xor_sync(unsigned mask, T x, int distance) {
  if (mask != 0xFFFFFFFF) __builtin_trap();
  return same_bits<T>(shuffle_xor(same_bits<unsigned long>(x), distance, true));
}

template <class T>
T __shfl_xor(T x, int distance) {
  return same_bits<T>(shuffle_xor(same_bits<unsigned long>(x), distance, false));
}

inline unsigned __float_as_uint(float x) { return same_bits<unsigned>(x); }
inline float __uint_as_float(unsigned x) { return same_bits<float>(x); }
inline long long __double_as_longlong(double x) { return same_bits<long long>(x); }
inline double __longlong_as_double(long long x) { return same_bits<double>(x); }

namespace math {
#define OVERLOADS(name, parameters, arguments)                                                \
  namespace single { typedef float T; inline T name parameters { return __builtin_##name##f arguments; } } \
  namespace twice { typedef double T; inline T name parameters { return __builtin_##name arguments; } }    \
  using single::name;                                                                         \
  using twice::name;
#define UNARY(name) OVERLOADS(name, (T x), (x))
#define BINARY(name) OVERLOADS(name, (T x, T y), (x, y))
UNARY(fabs) UNARY(sqrt) UNARY(floor) UNARY(ceil) UNARY(rint) UNARY(trunc) UNARY(erf) UNARY(erfc)
UNARY(exp) UNARY(exp2) UNARY(expm1) UNARY(log) UNARY(log2) UNARY(log10) UNARY(log1p)
UNARY(sin) UNARY(cos) UNARY(tan) UNARY(asin) UNARY(acos) UNARY(atan)
UNARY(sinh) UNARY(cosh) UNARY(tanh) UNARY(asinh) UNARY(acosh) UNARY(atanh)
BINARY(pow) BINARY(atan2) BINARY(fmod) OVERLOADS(fma, (T x, T y, T z), (x, y, z))
}  // namespace math
using namespace math;

// An instruction is the function of its name, with its operands in their order.
namespace ptx {
void cvt_f32_f16(float &y, unsigned short x);
void cvt_rn_f16_f32(unsigned short &y, float x);
void cvt_rn_bf16_f32(unsigned short &y, float x);
void ldmatrix_sync_aligned_m8n8_x4_shared_b16(int &, int &, int &, int &, unsigned address);
void ldmatrix_sync_aligned_m8n8_x4_trans_shared_b16(int &, int &, int &, int &, unsigned address);

typedef void Mma(float &d0, float &d1, float &d2, float &d3, int a0, int a1, int a2, int a3, int b0,
                 int b1, float c0, float c1, float c2, float c3);
Mma mma_sync_aligned_m16n8k16_row_col_f32_f16_f16_f32;
Mma mma_sync_aligned_m16n8k16_row_col_f32_bf16_bf16_f32;
}  // namespace ptx
