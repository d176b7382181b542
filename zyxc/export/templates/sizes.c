/* Sizes that vary. The plan works on arrays of the largest sizes, and the caller's are dense. */

__attribute__((unused)) static int64_t zx_least(int64_t a, int64_t b) { return a < b ? a : b; }
__attribute__((unused)) static int64_t zx_most(int64_t a, int64_t b) { return a > b ? a : b; }
__attribute__((unused)) static int64_t zx_quotient(int64_t a, int64_t b) { return b > 0 ? a / b - (a % b < 0) : 0; }

typedef struct {
  int64_t live, bound;
} zx_digit;

/* Copies the live part of `padded` to or from `dense`, and returns its bytes. */
__attribute__((unused)) static int64_t zx_copy(char *padded, char *dense, bool is_output, const zx_digit *digits, int count) {
  int64_t stride = 1, bytes = 1, done = 0;
  for (int at = 1; at < count; at++) stride *= digits[at].bound, bytes *= digits[at].live;
  if (!bytes || !digits->live) return 0;
  if (bytes == stride) {
    memcpy(is_output ? dense : padded, is_output ? padded : dense, bytes * digits->live);
    return bytes * digits->live;
  }
  for (int64_t at = 0; at < digits->live; at++)
    done += zx_copy(padded + at * stride, dense + done, is_output, digits + 1, count - 1);
  return done;
}

zyxc_status {{ name }}_counts({{ size_parameters }}, int64_t *counts) {
  if (!counts) return zx_fail(ZYXC_ERROR_ARGUMENT, "%s got a null pointer", __func__);
{% for condition, failure in sizes.requirements() %}
  if (!({{ condition }})) return zx_fail(ZYXC_ERROR_ARGUMENT, {{ failure }});
{% endfor %}
{% for argument in arguments %}
  counts[{{ loop.index0 }}] = {{ argument.elements }};
{% endfor %}
  return ZYXC_OK;
}
