/* Follows pool.c. Several callers run steps of all widths on it, while its workers sleep and wake. */

#include <stdio.h>
#include <unistd.h>

#define CALLERS 3
#define ROUNDS 60
#define SHARES 6
#define STEPS 7

/* Reads what other shares wrote in the wave before, so a missing fence is a race. */
static void rotate(void **args, int share, int shares) {
  const int64_t *source = args[0];
  int64_t *target = args[1], *scratch = args[2];
  for (int at = share; at < SHARES; at += shares) {
    *scratch = source[(at + 1) % SHARES] + 1;
    sched_yield(); /* Otherwise the caller would take nearly every share over. */
    target[at] = *scratch;
  }
}

/* A share that ran twice, or never, leaves a wrong count. */
static void tally(void **args, int share, int shares) {
  for (int at = share; at < SHARES; at += shares) ((int64_t *)args[0])[at]++;
}

static void *call(void *wrong) {
  int64_t values[5][SHARES] = {{0}}, scratch[SHARES];
  char *addresses[5];
  for (int at = 0; at < 5; at++) addresses[at] = (char *)values[at];
  const operand there[] = {{0, 0}, {1, 0}}, back[] = {{1, 0}, {0, 0}};
  const operand counts[] = {{2, 0}, {3, 0}, {4, 0}};
  /* kernel, threads, shares, is_collective, wave, width, buffer_count, buffers, and no jump */
  const step steps[STEPS] = {
      {rotate, 2, SHARES, 0, 1, 2, 2, there, 0, 0, 0},
      {rotate, SHARES, SHARES, 0, 2, SHARES, 2, back, 0, 0, 0},
      {tally, 3, SHARES, 0, 1, SHARES, 1, counts, 0, 0, 0},
      {rotate, 1, 1, 0, 3, 3, 2, there, 0, 0, 0},
      {tally, 1, 1, 0, 2, 3, 1, counts + 1, 0, 0, 0},
      {tally, 2, SHARES, 0, 1, 3, 1, counts + 2, 0, 0, 0},
      {rotate, 3, 3, 1, 1, 3, 2, back, 0, 0, 0},
  };
  const program program = {.steps = steps,
                           .addresses = addresses,
                           .scratch = (char *)scratch,
                           .scratch_stride = sizeof *scratch};
  for (int round = 0; round < ROUNDS; round++) {
    zx_run(&program, 0, STEPS);
    if (round % 10 == 9) usleep(2e7 * SPIN_SECONDS);
  }
  for (int at = 0; at < SHARES; at++) {
    *(int *)wrong += values[0][at] != ROUNDS * 4;
    for (int buffer = 2; buffer < 5; buffer++) *(int *)wrong += values[buffer][at] != ROUNDS;
  }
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
