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
/* A loop returns to the caller this often, so that Python can handle signals. */
#define PAUSE_SECONDS 0.1

#if defined(__x86_64__)
#define RELAX() __builtin_ia32_pause()
#elif defined(__aarch64__)
#define RELAX() __asm__ volatile("yield")
#else
#define RELAX() ((void)0)
#endif

typedef void kernel_function(void **args, int share, int shares);

/* These mirror tables of 64-bit words that runner.py fills. */
typedef struct {
  int64_t number, offset;
} operand;

enum { CHECK, HOST_CALL, JUMP };

typedef struct {
  kernel_function *kernel; /* if null, `kind` says what the step does */
  int64_t threads, shares; /* each thread starts with an equal number of the shares */
  int64_t is_collective; /* all threads must run at once, so no share may be taken over */
  int64_t wave, width; /* so many steps from this one on are independent, for so many threads */
  int64_t buffer_count;
  const operand *buffers;
  int64_t kind, distance, count; /* see `Jump` in executable.py */
} step;

typedef struct {
  const step *steps;
  char **addresses;
  char *scratch;
  int64_t scratch_stride;
  double *seconds; /* if not null, steps run one at a time, and each one's time is added here */
} program;

/* Steps that run side by side, with no barrier between them. */
typedef struct {
  const program *program;
  const step *steps;
  int length, width;
  struct worker *crew;
  int helped; /* the threads that take part, which are fewer than `width` if no more can be had */
} wave;

enum { IDLE, POSTED, RUNNING };

typedef struct worker {
  _Alignas(128) atomic_int state;
  atomic_int is_asleep;
  atomic_int left; /* how many of its shares no thread has begun */
  wave wave;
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

static void run_share(const program *program, const step *step, int share, int thread) {
  void *args[step->buffer_count + 1];
  for (int64_t at = 0; at < step->buffer_count; at++)
    args[at] = program->addresses[step->buffers[at].number] + step->buffers[at].offset;
  args[step->buffer_count] = program->scratch + thread * program->scratch_stride;
  step->kernel(args, share, step->shares);
}

/* How many shares `owner` starts with. If `left` is one of that count, `thread` also runs the share
   that is so far from their end. Steps that need fewer threads than the wave has take turns. */
static int deal(const wave *wave, int owner, int left, int thread) {
  int count = 0, turn = 0;
  for (const step *step = wave->steps + wave->length; step-- > wave->steps;) {
    int place = step->threads < wave->width ? (owner + wave->width - turn) % wave->width : owner;
    int own = place < step->threads ? step->shares / step->threads : 0;
    if (count < left && left <= count + own) {
      run_share(wave->program, step, (place + 1) * own - (left - count), thread);
      break;
    }
    count += own;
    turn = (turn + step->threads) % wave->width;
  }
  return count;
}

static void drain(const wave *wave, int owner, int thread) {
  atomic_int *left = &wave->crew[owner].left;
  for (int seen; (seen = atomic_load_explicit(left, memory_order_relaxed));)
    if (atomic_compare_exchange_weak(left, &seen, seen - 1)) deal(wave, owner, seen, thread);
}

/* A thread runs its own shares, then those that slower ones have not begun. Looking at threads ever
   further away, rather than at all, keeps a large pool from fighting over cache lines. */
static void take_part(const wave *wave, int thread) {
  drain(wave, thread, thread);
  if (wave->length == 1 && wave->steps->shares == wave->steps->threads) return;
  for (int distance = 1; distance < wave->helped; distance *= 2)
    drain(wave, (thread + distance) % wave->helped, thread);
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
    take_part(&self->wave, self - workers);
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
    atomic_store(&fresh->left, 0);
    pthread_mutex_init(&fresh->mutex, 0);
    pthread_cond_init(&fresh->wake, 0);
    if (pthread_create(&thread, &attributes, work, fresh)) break;
  }
  pthread_attr_destroy(&attributes);
  pthread_sigmask(SIG_SETMASK, &before, 0);
}

static void share_out(wave wave, worker *crew, int size) {
  int helped = wave.helped = wave.width < size ? wave.width : size;
  wave.crew = crew;
  for (int thread = 0; thread < helped; thread++) {
    worker *worker = &crew[thread];
    worker->wave = wave;
    atomic_store_explicit(&worker->left, deal(&wave, thread, 0, 0), memory_order_relaxed);
    if (!thread) continue;
    atomic_store(&worker->state, POSTED);
    if (atomic_load(&worker->is_asleep)) {
      pthread_mutex_lock(&worker->mutex);
      pthread_cond_signal(&worker->wake);
      pthread_mutex_unlock(&worker->mutex);
    }
  }
  take_part(&wave, 0);
  for (int thread = helped; thread < wave.width; thread++)
    for (int left = deal(&wave, thread, 0, 0); left; left--) deal(&wave, thread, left, 0);
  /* A worker that has not started is asleep or has no core, and is not worth waiting for. */
  for (int thread = 1; thread < helped; thread++)
    if (!wave.steps->is_collective && claim(&crew[thread], IDLE)) drain(&wave, thread, 0);
  for (int thread = 1; thread < helped; thread++)
    for (unsigned spins = 1; atomic_load_explicit(&crew[thread].state, memory_order_acquire); spins++) {
      RELAX();
      if (spins % SPINS_BETWEEN_YIELDS == 0) sched_yield();
    }
}

static int takes_jump(const program *program, const step *step) {
  const operand *buffers = step->buffers;
  char **addresses = program->addresses;
  if (!step->count) return !step->buffer_count || !*addresses[buffers[0].number];
  int64_t *counter = (int64_t *)addresses[buffers[0].number];
  *counter = step->distance ? *counter + 1 : 0;
  if (*counter == step->count) return 0;
  for (const operand *view = buffers + 1; view < buffers + step->buffer_count; view += 2)
    addresses[view->number] = addresses[view[1].number] + view[1].offset + *counter * view->offset;
  return 1;
}

/* As zx_run. A `team` of another library's threads takes the place of the pool where it can. */
static int64_t walk(const program *program, int64_t next, int64_t stop, worker *team, int size) {
  int holds_pool = 0;
  for (double pause_at = 0, began = program->seconds ? now() : 0; next < stop; next++) {
    const step *step = &program->steps[next];
    if (!step->kernel) {
      if (step->kind == HOST_CALL) break;
      if (step->kind == CHECK && *program->addresses[step->buffers[0].number]) break;
      if (step->kind != JUMP || !takes_jump(program, step)) continue;
      next += step->distance;
      if (step->distance >= 0) continue;
      if (!pause_at) {
        pause_at = now() + PAUSE_SECONDS;
      } else if (now() > pause_at) {
        next = ~(next + 1);
        break;
      }
      continue;
    }
    wave wave = {program, step, step->wave, step->width, 0, 0};
    if (program->seconds || wave.width == 1) wave.length = 1, wave.width = step->threads;
    if (wave.width == 1) {
      run_share(program, step, 0, 0);
    } else if (team && !step->is_collective) { /* OpenMP may give fewer threads than were asked for. */
      share_out(wave, team, size);
    } else {
      if (!holds_pool) pthread_mutex_lock(&pool_mutex);
      holds_pool = 1;
      if (thread_count < wave.width) grow_pool(wave.width);
      share_out(wave, workers, thread_count);
    }
    if (program->seconds) {
      double ended = now();
      program->seconds[next] += ended - began;
      began = ended;
    }
    next += wave.length - 1;
  }
  if (holds_pool) pthread_mutex_unlock(&pool_mutex);
  return next;
}

/* Runs the steps from `start` up to `stop`. Returns `stop`, or the first failed check or host call.
   A long loop pauses instead, and returns the complement of the step to go on from. */
int64_t zx_run(const program *program, int64_t start, int64_t stop) {
  return walk(program, start, stop, 0, 0);
}

/* The mean time of running those steps, whatever their checks find, and without host calls. */
double zx_time(const program *program, int64_t start, int64_t stop, int64_t repeats) {
  double began = now();
  for (int64_t repeat = 0; repeat < repeats; repeat++)
    for (int64_t next = start; next < stop; next = next < 0 ? ~next : next + 1)
      next = zx_run(program, next, stop);
  return (now() - began) / repeats;
}

/* A child of fork has none of the threads. */
static void forget_workers(void) {
  thread_count = 1;
  atomic_store(&workers[0].left, 0);
  pthread_mutex_init(&pool_mutex, 0);
}

__attribute__((constructor)) static void watch_for_forks(void) { pthread_atfork(0, 0, forget_workers); }
