/* Walks a table of kernel calls, sharing each among a pool of threads that outlives the call. */

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <time.h>

#define MAX_THREADS 256
#define STACK_BYTES (8 << 20)
#define SPINS_BETWEEN_YIELDS 256
/* Long enough to stay awake from one replay to the next, short enough for an idle pool to rest. */
#define SPIN_SECONDS 1e-3

#if defined(__x86_64__)
#define RELAX() __builtin_ia32_pause()
#elif defined(__aarch64__)
#define RELAX() __asm__ volatile("yield")
#else
#define RELAX() ((void)0)
#endif

typedef void kernel_function(void **args, int thread, int threads);

/* These mirror tables of 64-bit words that runner.py fills. */
typedef struct {
  int64_t number, offset;
} operand;

typedef struct {
  kernel_function *kernel; /* null for a check of the first buffer */
  int64_t threads;
  int64_t is_collective; /* all threads must run at once, so no share may be taken over */
  int64_t buffer_count;
  const operand *buffers;
} step;

typedef struct {
  const step *steps;
  char **addresses;
  char *scratch;
  int64_t scratch_stride;
} program;

enum { IDLE, POSTED, RUNNING };

typedef struct {
  _Alignas(128) atomic_int state;
  atomic_int is_asleep;
  const program *program;
  const step *step;
  pthread_mutex_t mutex;
  pthread_cond_t wake;
} worker;

static worker workers[MAX_THREADS];
static int thread_count = 1; /* the caller is thread 0 */
static pthread_mutex_t pool_mutex = PTHREAD_MUTEX_INITIALIZER;

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + 1e-9 * time.tv_nsec;
}

static void run_share(const program *program, const step *step, int thread) {
  void *args[step->buffer_count + 1];
  for (int64_t at = 0; at < step->buffer_count; at++)
    args[at] = program->addresses[step->buffers[at].number] + step->buffers[at].offset;
  args[step->buffer_count] = program->scratch + thread * program->scratch_stride;
  step->kernel(args, thread, step->threads);
}

static int claim(worker *worker, int next_state) {
  int posted = POSTED;
  return atomic_load_explicit(&worker->state, memory_order_relaxed) == POSTED &&
         atomic_compare_exchange_strong(&worker->state, &posted, next_state);
}

static void sleep_until_posted(worker *self) {
  pthread_mutex_lock(&self->mutex);
  atomic_store(&self->is_asleep, 1);
  if (atomic_load(&self->state) != POSTED) pthread_cond_wait(&self->wake, &self->mutex);
  atomic_store(&self->is_asleep, 0);
  pthread_mutex_unlock(&self->mutex);
}

static void *work(void *argument) {
  worker *self = argument;
  for (;;) {
    double deadline = 0;
    for (unsigned spins = 1; !claim(self, RUNNING); spins++) {
      RELAX();
      if (spins % SPINS_BETWEEN_YIELDS) continue;
      sched_yield();
      if (!deadline) {
        deadline = now() + SPIN_SECONDS;
      } else if (now() > deadline) {
        sleep_until_posted(self);
        deadline = 0;
      }
    }
    run_share(self->program, self->step, self - workers);
    atomic_store_explicit(&self->state, IDLE, memory_order_release);
  }
  return 0;
}

/* If the system refuses a thread, the caller runs that share too. */
static void grow_pool(int wanted) {
  sigset_t all, before;
  pthread_attr_t attributes;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, STACK_BYTES);
  pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
  for (pthread_t thread; thread_count < wanted; thread_count++) {
    worker *fresh = &workers[thread_count];
    atomic_store(&fresh->state, IDLE);
    atomic_store(&fresh->is_asleep, 0);
    pthread_mutex_init(&fresh->mutex, 0);
    pthread_cond_init(&fresh->wake, 0);
    if (pthread_create(&thread, &attributes, work, fresh)) break;
  }
  pthread_attr_destroy(&attributes);
  pthread_sigmask(SIG_SETMASK, &before, 0);
}

static void share_out(const program *program, const step *step, worker *crew, int size) {
  int helped = step->threads < size ? step->threads : size;
  for (int thread = 1; thread < helped; thread++) {
    worker *worker = &crew[thread];
    worker->program = program;
    worker->step = step;
    atomic_store(&worker->state, POSTED);
    if (atomic_load(&worker->is_asleep)) {
      pthread_mutex_lock(&worker->mutex);
      pthread_cond_signal(&worker->wake);
      pthread_mutex_unlock(&worker->mutex);
    }
  }
  run_share(program, step, 0);
  /* A worker that has not started is asleep or has no core, and is not worth waiting for. */
  for (int thread = 1; thread < step->threads; thread++)
    if (thread >= helped || (!step->is_collective && claim(&crew[thread], IDLE)))
      run_share(program, step, thread);
  for (int thread = 1; thread < helped; thread++)
    for (unsigned spins = 1; atomic_load_explicit(&crew[thread].state, memory_order_acquire); spins++) {
      RELAX();
      if (spins % SPINS_BETWEEN_YIELDS == 0) sched_yield();
    }
}

/* Runs the steps from `start` up to `stop`. Returns `stop`, or the first check that failed. */
int64_t zx_run(const program *program, int64_t start, int64_t stop) {
  int holds_pool = 0;
  for (; start < stop; start++) {
    const step *step = &program->steps[start];
    if (!step->kernel) {
      if (*program->addresses[step->buffers[0].number]) break;
    } else if (step->threads == 1) {
      run_share(program, step, 0);
    } else {
      if (!holds_pool) pthread_mutex_lock(&pool_mutex);
      holds_pool = 1;
      if (thread_count < step->threads) grow_pool(step->threads);
      share_out(program, step, workers, thread_count);
    }
  }
  if (holds_pool) pthread_mutex_unlock(&pool_mutex);
  return start;
}

/* The mean time of running those steps, whatever their checks find. */
double zx_time(const program *program, int64_t start, int64_t stop, int64_t repeats) {
  double began = now();
  for (int64_t repeat = 0; repeat < repeats; repeat++)
    for (int64_t next = start; next < stop;) next = zx_run(program, next, stop) + 1;
  return (now() - began) / repeats;
}

/* A child of fork has none of the threads. */
static void forget_workers(void) {
  thread_count = 1;
  pthread_mutex_init(&pool_mutex, 0);
}

__attribute__((constructor)) static void watch_for_forks(void) { pthread_atfork(0, 0, forget_workers); }
