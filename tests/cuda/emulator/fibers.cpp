// Runs a grid on one core, for CUDA or HIP. A warp runs as far as it can before the next starts, so
// a missing barrier gives wrong values. The instructions follow the PTX manual, and know nothing of
// zyxc's templates.

#include <setjmp.h>
#include <signal.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>

#include "fibers.h"

dim3 gridDim, blockDim, blockIdx, threadIdx;

namespace {

const int MOST_THREADS = 1024, STACK_BYTES = 1 << 18;
const int FAULTS[] = {SIGSEGV, SIGBUS, SIGILL, SIGTRAP};

enum State { READY, AT_BARRIER, AT_WARP, EXITED };

struct Fiber {
  State state;
  bool is_started;
  jmp_buf resume;
  unsigned long posted[6];  // for the rest of its warp to read
} fibers[MOST_THREADS];

int running, warp_size;
jmp_buf scheduler;
sigjmp_buf faulted;
void (*kernel)(void **);
void **arguments;
char *shared_start, *shared_stop;

void fault(int) { siglongjmp(faulted, 1); }

void wait(State state) {
  fibers[running].state = state;
  if (!_setjmp(fibers[running].resume)) _longjmp(scheduler, 1);
}

void fiber_main() {
  for (;;) {
    kernel(arguments);
    wait(EXITED);
  }
}

void resume(int thread) {
  static char *stacks = (char *)mmap(0, MOST_THREADS * STACK_BYTES, PROT_READ | PROT_WRITE,
                                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  running = thread;
  threadIdx = {thread % blockDim.x, thread / blockDim.x % blockDim.y,
               thread / blockDim.x / blockDim.y};
  if (_setjmp(scheduler)) return;
  if (fibers[thread].is_started) _longjmp(fibers[thread].resume, 1);
  fibers[thread].is_started = true;
  ucontext_t start;
  getcontext(&start);
  start.uc_stack = {stacks + thread * STACK_BYTES, 0, STACK_BYTES};
  makecontext(&start, fiber_main, 0);
  setcontext(&start);
}

// Gives the number of its threads that then wait at the group's barrier.
int run_warp(int first, int stop) {
  for (;;) {
    int counts[4] = {};
    for (int thread = first; thread < stop; thread++) {
      if (fibers[thread].state != EXITED) resume(thread);
      counts[fibers[thread].state]++;
    }
    if (!counts[AT_WARP]) return counts[AT_BARRIER];
    if (counts[AT_BARRIER]) fault(0);
  }
}

void run_group() {
  int threads = blockDim.x * blockDim.y * blockDim.z, waiting = 1;
  memset(shared_start, 0xFF, shared_stop - shared_start);
  for (int thread = 0; thread < (threads + warp_size - 1) / warp_size * warp_size; thread++)
    fibers[thread].state = thread < threads ? READY : EXITED;
  while (waiting) {
    waiting = 0;
    for (int first = 0; first < threads; first += warp_size) {
      int stop = first + warp_size < threads ? first + warp_size : threads;
      int own = run_warp(first, stop);
      // A barrier does not wait for a warp that has exited, but all of the others must reach it.
      if (own && own != stop - first) fault(0);
      waiting += own;
    }
  }
}

// While it lasts, every thread of the warp can read what the others have posted.
struct Meeting {
  int lane = running % warp_size;
  Fiber *warp = fibers + running - lane;

  template <class... T>
  Meeting(T... values) {
    int at = 0;
    ((warp[lane].posted[at++] = values), ...);
    wait(AT_WARP);
  }
  ~Meeting() { wait(AT_WARP); }

  // NVIDIA's instructions need the whole warp. On AMD, an absent lane's value is undefined.
  void require(int other) {
    if (other >= warp_size || warp[other].state == EXITED) fault(0);
  }
  void require_all() {
    for (int other = 0; other < warp_size && lane == 0; other++) require(other);
    require(0);
  }
};

void load_matrices(int *registers[4], unsigned address, bool transposed) {
  if (address % 16 || address + 16 > shared_stop - shared_start) fault(0);
  Meeting meeting(address);
  meeting.require_all();
  for (int matrix = 0; matrix < 4; matrix++) {
    unsigned short halves[2];
    for (int i = 0; i < 2; i++) {
      // Threads 8m to 8m + 7 give the rows of matrix m, and four threads receive each row.
      int row = meeting.lane / 4, column = meeting.lane % 4 * 2 + i;
      char *line = shared_start + meeting.warp[8 * matrix + (transposed ? column : row)].posted[0];
      memcpy(&halves[i], line + 2 * (transposed ? row : column), 2);
    }
    *registers[matrix] = halves[0] | unsigned(halves[1]) << 16;
  }
}

float from_f16(unsigned short x) { return same_bits<_Float16>(x); }
float from_bf16(unsigned short x) { return same_bits<float>(unsigned(x) << 16); }

// "Matrix Fragments for mma.m16n8k16 with floating point type".
template <float widened(unsigned short), class... Words>
void multiply(float *d[4], const float c[4], Words... words) {
  Meeting meeting{unsigned(words)...};
  meeting.require_all();
  static float a[16][16], b[16][8];
  for (int lane = 0; lane < 32 && meeting.lane == 0; lane++) {  // It is the first to go on.
    int group = lane >> 2, in_group = lane % 4;
    auto element = [&](int i) { return widened(meeting.warp[lane].posted[i / 2] >> i % 2 * 16); };
    for (int i = 0; i < 8; i++) {
      int row = i < 2 || (4 <= i && i < 6) ? group : group + 8;
      a[row][in_group * 2 + (i & 1) + (i >= 4 ? 8 : 0)] = element(i);
    }
    for (int i = 0; i < 4; i++) b[in_group * 2 + (i & 1) + (i >= 2 ? 8 : 0)][group] = element(8 + i);
  }
  for (int i = 0; i < 4; i++) {
    int row = (meeting.lane >> 2) + (i >= 2 ? 8 : 0), column = meeting.lane % 4 * 2 + (i & 1);
    float sum = c[i];
    for (int k = 0; k < 16; k++) sum += a[row][k] * b[k][column];
    *d[i] = sum;
  }
}

}  // namespace

void __syncthreads() { wait(AT_BARRIER); }

unsigned long __cvta_generic_to_shared(const void *pointer) {
  return (const char *)pointer - shared_start;
}

unsigned long shuffle_xor(unsigned long bits, int distance, bool needs_all) {
  Meeting meeting(bits);
  if (needs_all) meeting.require_all();
  meeting.require(meeting.lane ^ distance);
  return meeting.warp[meeting.lane ^ distance].posted[0];
}

namespace ptx {

void cvt_f32_f16(float &y, unsigned short x) { y = from_f16(x); }
void cvt_rn_f16_f32(unsigned short &y, float x) { y = same_bits<unsigned short>(_Float16(x)); }

void cvt_rn_bf16_f32(unsigned short &y, float x) {
  unsigned bits = __float_as_uint(x), rest = bits & 0xFFFF;
  y = x != x ? 0x7FFF : (bits >> 16) + (rest > 0x8000 || (rest == 0x8000 && bits >> 16 & 1));
}

#define LDMATRIX(name, transposed)                                   \
  void name(int &r0, int &r1, int &r2, int &r3, unsigned address) { \
    int *registers[] = {&r0, &r1, &r2, &r3};                         \
    load_matrices(registers, address, transposed);                   \
  }
LDMATRIX(ldmatrix_sync_aligned_m8n8_x4_shared_b16, false)
LDMATRIX(ldmatrix_sync_aligned_m8n8_x4_trans_shared_b16, true)

#define MMA(type)                                                                                 \
  void mma_sync_aligned_m16n8k16_row_col_f32_##type##_##type##_f32(                               \
      float &d0, float &d1, float &d2, float &d3, int a0, int a1, int a2, int a3, int b0, int b1, \
      float c0, float c1, float c2, float c3) {                                                   \
    float *d[] = {&d0, &d1, &d2, &d3}, c[] = {c0, c1, c2, c3};                                    \
    multiply<from_##type>(d, c, a0, a1, a2, a3, b0, b1);                                          \
  }
MMA(f16)
MMA(bf16)

}  // namespace ptx

// Gives false after a fault: a bad address, a failed check, or threads that wait for nobody.
extern "C" bool run_grid(void (*function)(void **), void **given, dim3 sizes[2], char *shared[2],
                         int lanes) {
  warp_size = lanes, kernel = function, arguments = given, gridDim = sizes[0], blockDim = sizes[1];
  shared_start = shared[0], shared_stop = shared[1];
  struct sigaction ours = {}, theirs[4];
  ours.sa_handler = fault;
  for (int at = 0; at < 4; at++) sigaction(FAULTS[at], &ours, &theirs[at]);
  bool has_faulted = sigsetjmp(faulted, true);
  if (has_faulted)
    for (Fiber &fiber : fibers) fiber.is_started = false;
  else
    for (blockIdx.z = 0; blockIdx.z < gridDim.z; blockIdx.z++)
      for (blockIdx.y = 0; blockIdx.y < gridDim.y; blockIdx.y++)
        for (blockIdx.x = 0; blockIdx.x < gridDim.x; blockIdx.x++) run_group();
  for (int at = 0; at < 4; at++) sigaction(FAULTS[at], &theirs[at], 0);
  return !has_faulted;
}
