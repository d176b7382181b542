/* Errors, arrays and the weights file */

#include <errno.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#define ZX_CACHE_LINE 64
#define ZX_HUGE_PAGE (2 << 20)

static _Thread_local char zx_message[1024];

__attribute__((format(printf, 2, 3))) static zyxc_status zx_fail(zyxc_status status, const char *format, ...) {
  va_list values;
  va_start(values, format);
  vsnprintf(zx_message, sizeof zx_message, format, values);
  va_end(values);
  return status;
}

/* For the numbers in the message of a failed check. */
__attribute__((unused)) static double zx_from_half(uint16_t bits, int fraction_bits) {
  int unit = 1 << fraction_bits, highest = 0x7fff / unit;
  int exponent = (bits & 0x7fff) / unit, fraction = bits % unit;
  double size = ldexp(exponent ? unit + fraction : 2 * fraction, exponent - highest / 2 - fraction_bits);
  if (exponent == highest) size = fraction ? NAN : INFINITY;
  return bits >> 15 ? -size : size;
}

#define zx_from_f16(bits) zx_from_half(bits, 10)
#define zx_from_bf16(bits) zx_from_half(bits, 7)

static char *zx_allocate(size_t bytes) {
  void *memory;
  bool is_large = bytes >= 2 * ZX_HUGE_PAGE;
  if (posix_memalign(&memory, is_large ? ZX_HUGE_PAGE : ZX_CACHE_LINE, bytes + ZX_CACHE_LINE)) return 0;
#ifdef MADV_HUGEPAGE
  if (is_large) madvise(memory, bytes, MADV_HUGEPAGE);
#endif
  return memory;
}

typedef struct {
  const char *name, *start;
  size_t bytes;
  bool is_output;
} zx_array;

static bool zx_overlap(const zx_array *a, const zx_array *b) {
  uintptr_t first = (uintptr_t)a->start, second = (uintptr_t)b->start;
  return a->bytes && b->bytes && first < second + b->bytes && second < first + a->bytes;
}

/* The outputs follow the inputs, and an entry with no name follows them. */
static zyxc_status zx_check_arrays(const zx_array *arrays) {
  for (const zx_array *array = arrays; array->name; array++) {
    if (!array->start && array->bytes) return zx_fail(ZYXC_ERROR_ARGUMENT, "%s is a null pointer", array->name);
    for (const zx_array *other = arrays; array->is_output && other < array; other++)
      if (zx_overlap(array, other))
        return zx_fail(ZYXC_ERROR_ARGUMENT, "%s overlaps %s; give it %zu bytes of its own", array->name,
                       other->name, array->bytes);
  }
  return ZYXC_OK;
}

typedef struct {
  char magic[8];
  uint32_t version, checksum;
  uint64_t bytes;
  char digest[32], reserved[8];
} zx_header;

/* zlib's CRC-32, eight bytes a step. The weights fill whole cache lines. */
static uint32_t zx_checksum(const char *weights) {
  uint32_t table[8][256], sum = ~0u;
  for (int shift = 0; shift < 8; shift++)
    for (uint32_t byte = 0; byte < 256; byte++) {
      uint32_t rest = shift ? table[shift - 1][byte] : byte;
      for (int bit = 0; bit < 8; bit++) rest = (rest >> 1) ^ (rest & 1 ? 0xedb88320 : 0);
      table[shift][byte] = rest;
    }
  for (const char *end = weights + ZX_WEIGHT_BYTES; weights < end; weights += 8) {
    uint64_t word = *(const uint64_t *)weights ^ sum;
    sum = 0;
#pragma GCC unroll 8
    for (int at = 0; at < 8; at++) sum ^= table[7 - at][(word >> 8 * at) & 0xff];
  }
  return ~sum;
}

/* What is wrong with the file's contents, or null. */
static const char *zx_read_contents(FILE *file, char *weights) {
  zx_header header = {0};
  size_t got = fread(&header, 1, sizeof header, file);
  if (!memcmp(header.magic, "version ", sizeof header.magic)) return "it is a Git LFS pointer; run `git lfs pull`";
  if (memcmp(header.magic, ZX_MAGIC, sizeof header.magic)) return "`zyxc export` did not write it";
  if (got < sizeof header) return "it is truncated; copy it again";
  if (header.version != ZX_VERSION) return "it has another version of the format; export the code and the weights together";
  if (memcmp(header.digest, ZX_DIGEST, sizeof header.digest))
    return "it holds the weights of another model; export the code and the weights together";
  if (fread(weights, 1, ZX_WEIGHT_BYTES, file) != ZX_WEIGHT_BYTES) return "it is truncated; copy it again";
  if (header.bytes != ZX_WEIGHT_BYTES || getc(file) != EOF || header.checksum != zx_checksum(weights))
    return "it is damaged; copy it again";
  return 0;
}

static zyxc_status zx_read_weights(const char *path, char *weights) {
  FILE *file = fopen(path, "rb");
  const char *problem = file ? zx_read_contents(file, weights) : 0;
  zyxc_status status = ZYXC_OK;
  if (!file || ferror(file))
    status = zx_fail(ZYXC_ERROR_FILE, "cannot read %s: %s", path, strerror(errno));
  else if (problem)
    status = zx_fail(ZYXC_ERROR_FORMAT, "cannot load %s: %s", path, problem);
  if (file) fclose(file);
  return status;
}

/* The error number, or 0. */
static int zx_write_contents(FILE *file, const char *weights) {
  zx_header header = {.version = ZX_VERSION, .checksum = zx_checksum(weights), .bytes = ZX_WEIGHT_BYTES};
  memcpy(header.magic, ZX_MAGIC, sizeof header.magic);
  memcpy(header.digest, ZX_DIGEST, sizeof header.digest);
  bool is_written = fwrite(&header, sizeof header, 1, file) &&
                    fwrite(weights, 1, ZX_WEIGHT_BYTES, file) == ZX_WEIGHT_BYTES && !fflush(file) &&
                    !fsync(fileno(file));
  int error = is_written ? 0 : errno;
  return fclose(file) && !error ? errno : error;
}

/* By way of a file beside it, so that a failure leaves the old one whole. */
static zyxc_status zx_write_weights(const char *path, const char *weights) {
  struct stat old;
  bool exists = !stat(path, &old);
  if (exists && !S_ISREG(old.st_mode))
    return zx_fail(ZYXC_ERROR_FILE, "cannot write %s: it is not a plain file", path);
  char *resolved = realpath(path, 0); /* A link stays a link. */
  const char *final = resolved ? resolved : path;
  char temporary[strlen(final) + 64];
  snprintf(temporary, sizeof temporary, "%s.%ld.%p", final, (long)getpid(), (const void *)weights);
  FILE *file = fopen(temporary, "wbx");
  int error = file ? zx_write_contents(file, weights) : errno;
  if (!error && exists) chmod(temporary, old.st_mode);
  if (!error && rename(temporary, final)) error = errno;
  if (error && file) remove(temporary);
  free(resolved);
  return error ? zx_fail(ZYXC_ERROR_FILE, "cannot write %s: %s", path, strerror(error)) : ZYXC_OK;
}
