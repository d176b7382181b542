/* Follows pool.c. Walks the same table on the threads of another library's OpenMP runtime. */

/* GOMP_parallel: calls a function on each thread of a team, the caller among them. */
typedef void parallel_function(void (*function)(void *), void *data, unsigned threads, unsigned flags);

typedef struct {
  const program *program;
  int64_t next, stop;
  pthread_t caller;
  worker *crew;
  int size;
  atomic_int arrivals, is_over;
} visit;

static void attend(void *argument) {
  visit *visit = argument;
  if (pthread_equal(pthread_self(), visit->caller)) {
    visit->next = walk(visit->program, visit->next, visit->stop, visit->crew, visit->size);
    atomic_store(&visit->is_over, 1);
    return;
  }
  int thread = 1 + atomic_fetch_add(&visit->arrivals, 1);
  worker *self = &visit->crew[thread];
  for (unsigned spins = 1; !atomic_load(&visit->is_over); spins++) {
    if (claim(self, RUNNING)) {
      take_part(&self->wave, thread);
      atomic_store_explicit(&self->state, IDLE, memory_order_release);
    }
    RELAX();
    if (spins % SPINS_BETWEEN_YIELDS == 0) sched_yield();
  }
}

/* As zx_run, on a team of `size` threads. */
int64_t zx_run_on_team(parallel_function *parallel, int size, const program *program, int64_t start,
                       int64_t stop) {
  worker crew[size];
  for (int thread = 0; thread < size; thread++) {
    atomic_init(&crew[thread].state, IDLE);
    atomic_init(&crew[thread].is_asleep, 0);
    atomic_init(&crew[thread].left, 0);
  }
  visit visit = {program, start, stop, pthread_self(), crew, size, 0, 0};
  parallel(attend, &visit, size, 0);
  return visit.next;
}
