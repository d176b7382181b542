/* Follows pool.c. Several callers run steps of all widths on it, while its workers sleep and wake. */

#include <stdio.h>
#include <unistd.h>

#define CALLERS 3
#define ROUNDS 60
#define SHARES 6
#define STEPS 4

/* Reads what other shares wrote in the step before, so a missing fence is a race. */
static void rotate(void **args, int thread, int threads) {
  const int64_t *source = args[0];
  int64_t *target = args[1], *scratch = args[2];
  for (int at = thread; at < SHARES; at += threads) {
    *scratch = source[(at + 1) % SHARES] + 1;
    sched_yield(); /* Otherwise the caller would take nearly every share over. */
    target[at] = *scratch;
  }
}

static void *call(void *wrong) {
  int64_t values[2][SHARES] = {{0}}, scratch[SHARES];
  char *addresses[] = {(char *)values[0], (char *)values[1]};
  const operand there[] = {{0, 0}, {1, 0}}, back[] = {{1, 0}, {0, 0}};
  const step steps[STEPS] = {
      {.kernel = rotate, .threads = 2, .buffer_count = 2, .buffers = there},
      {.kernel = rotate, .threads = SHARES, .buffer_count = 2, .buffers = back},
      {.kernel = rotate, .threads = 1, .buffer_count = 2, .buffers = there},
      {.kernel = rotate, .threads = 3, .is_collective = 1, .buffer_count = 2, .buffers = back},
  };
  const program program = {.steps = steps,
                           .addresses = addresses,
                           .scratch = (char *)scratch,
                           .scratch_stride = sizeof *scratch};
  for (int round = 0; round < ROUNDS; round++) {
    zx_run(&program, 0, STEPS);
    if (round % 10 == 9) usleep(2e7 * SPIN_SECONDS);
  }
  for (int at = 0; at < SHARES; at++) *(int *)wrong += values[0][at] != ROUNDS * STEPS;
  return 0;
}

int main(void) {
  pthread_t callers[CALLERS];
  int wrong[CALLERS] = {0}, total = 0;
  for (int at = 0; at < CALLERS; at++) pthread_create(&callers[at], 0, call, &wrong[at]);
  for (int at = 0; at < CALLERS; at++) {
    pthread_join(callers[at], 0);
    total += wrong[at];
  }
  printf("%d wrong\n", total);
  return total;
}
