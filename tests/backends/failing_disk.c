// For LD_PRELOAD: within FOLDER, writes fail with WRITE_ERROR, and locks with LOCK_ERROR.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

static int fails(int descriptor, int error) {
  char link[64], path[4096] = {0};
  snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
  if (readlink(link, path, sizeof path - 1) < 0 || strncmp(path, FOLDER, strlen(FOLDER))) return 0;
  errno = error;
  return 1;
}

#define NEXT(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

#ifdef WRITE_ERROR
ssize_t write(int descriptor, const void *bytes, size_t count) {
  return fails(descriptor, WRITE_ERROR) ? -1 : NEXT(write)(descriptor, bytes, count);
}

ssize_t pwrite64(int descriptor, const void *bytes, size_t count, off64_t at) {
  return fails(descriptor, WRITE_ERROR) ? -1 : NEXT(pwrite64)(descriptor, bytes, count, at);
}
#endif

#ifdef LOCK_ERROR
int fcntl64(int descriptor, int command, void *argument) {
  int is_lock = command >= 5 && command <= 7;  // F_GETLK, F_SETLK and F_SETLKW
  if (is_lock && fails(descriptor, LOCK_ERROR)) return -1;
  return NEXT(fcntl64)(descriptor, command, argument);
}

int fcntl(int, int, void *) __attribute__((alias("fcntl64")));
#endif
