{% include "banner.h" %}
//
// Runs the model once, on files of raw elements such as NumPy's `tofile` writes. It also shows the
// interface in use. This `main` is weak, so one of your own takes its place.

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "{{ name }}.h"

static struct {
  const char *name, *type;
  size_t count, itemsize;
  bool is_input;
} arrays[] = {
{% for argument in arguments %}
  {"{{ argument.name | upper }}", "{{ argument.description }}", {{ argument.size }}, {{ argument.type.dtype.itemsize }}, {{ argument.is_input | lower }}},
{% endfor %}
  {0, 0, 0, 0, false},
};

enum { ARRAYS = {{ arguments | length }}, SIZES = {{ sizes.names | length }} };

static size_t bytes_of(int at) { return arrays[at].count * arrays[at].itemsize; }

static int usage(const char *command) {
  fprintf(stderr, "usage: %s WEIGHTS{% for size in sizes.names.values() %} {{ size | upper }}{% endfor %}", command);
  for (int at = 0; at < ARRAYS; at++) fprintf(stderr, " %s", arrays[at].name);
{% for symbol, size in sizes.names.items() %}
  fprintf(stderr, "\n  {{ size | upper }}: %s, from {{ symbol.low }} to {{ symbol.high }}", {{ symbol.name | string }});
{% endfor %}
  for (int at = 0; at < ARRAYS; at++)
    fprintf(stderr, "\n  %s: a file to %s, of raw %s", arrays[at].name, arrays[at].is_input ? "read" : "write",
            arrays[at].type);
  fputc('\n', stderr);
  return 2;
}

static void require(bool condition, const char *subject) {
  if (condition) return;
  fprintf(stderr, "error: %s: %s\n", subject, strerror(errno));
  exit(1);
}

static void read_input(const char *path, int at, void *array) {
  FILE *file = fopen(path, "rb");
  require(file, path);
  bool fits = fread(array, 1, bytes_of(at), file) == bytes_of(at) && getc(file) == EOF;
  require(!ferror(file), path);
  fclose(file);
  if (fits) return;
  fprintf(stderr, "error: %s must hold %s, which is %zu bytes\n", path, arrays[at].type, bytes_of(at));
  exit(1);
}

static void write_output(const char *path, int at, const void *array) {
  FILE *file = fopen(path, "wb");
  require(file && fwrite(array, 1, bytes_of(at), file) == bytes_of(at) && !fclose(file), path);
}

__attribute__((weak)) int main(int count, char **words) {
  if (count != 2 + SIZES + ARRAYS) return usage(words[0]);
{% if sizes.names %}
  int64_t sizes[SIZES], counts[ARRAYS];
  for (int at = 0; at < SIZES; at++) {
    char *end;
    sizes[at] = strtoll(words[2 + at], &end, 10);
    if (*end || end == words[2 + at]) return usage(words[0]);
  }
  if ({{ name }}_counts({% for _ in sizes.names %}sizes[{{ loop.index0 }}], {% endfor %}counts)) {
    fprintf(stderr, "error: %s\n", {{ name }}_error());
    return 1;
  }
  for (int at = 0; at < ARRAYS; at++) arrays[at].count = counts[at];
{% endif %}
  char **paths = words + 2 + SIZES;
  void *data[ARRAYS + 1];
  for (int at = 0; at < ARRAYS; at++) {
    require((data[at] = malloc(bytes_of(at) + 1)), arrays[at].name);
    if (arrays[at].is_input) read_input(paths[at], at, data[at]);
  }

  {{ name }}_instance *instance;
  zyxc_status status = {{ name }}_create(words[1], &instance);
  if (!status) status = {{ name }}_run(instance{% for _ in sizes.names %}, sizes[{{ loop.index0 }}]{% endfor %}{% for _ in arguments %}, data[{{ loop.index0 }}]{% endfor %});
  if (status) fprintf(stderr, "error: %s\n", {{ name }}_error());
  {{ name }}_free(instance);

  for (int at = 0; at < ARRAYS; at++) {
    if (!status && !arrays[at].is_input) write_output(paths[at], at, data[at]);
    free(data[at]);
  }
  return status != ZYXC_OK;
}
