{% include "banner.h" %}

#ifndef _DEFAULT_SOURCE
#define _DEFAULT_SOURCE // for POSIX, also under -std=c11
#endif
#ifndef __clang__
#pragma GCC optimize("O2", "no-strict-aliasing")
#endif

#include "{{ name }}.h"

// Models in one program share one pool of threads: the linker keeps the first copy.
#pragma weak {{ pool_name }}_run
#pragma weak {{ pool_name }}_time
#define zx_run {{ pool_name }}_run
#define zx_time {{ pool_name }}_time

{{ pool }}
/* The model's memory is one block, which starts with the contents of its weights file. */

#define ZX_MAGIC {{ weights.MAGIC.decode() | string }}
#define ZX_VERSION {{ weights.VERSION }}
#define ZX_DIGEST "{% for pair in digest | batch(2) %}\x{{ pair | join }}{% endfor %}"
#define ZX_WEIGHT_BYTES {{ weight_bytes }}ull
#define ZX_MEMORY_BYTES {{ memory_bytes }}ull
#define ZX_BUFFERS {{ offsets | length }}
#define ZX_SETUP_STEPS {{ prepack_count }}
#define ZX_STEPS {{ steps | length }}

{% include "runtime.c" %}

/* The plan. Each table ends in a spare entry, since C has no empty arrays. */

{% for symbol in symbols %}
kernel_function {{ symbol }};
{% endfor %}

static const int64_t zx_offsets[] = {
{% for row in offsets | batch(8) %}
  {{ row | join(", ") }},
{% endfor %}
  0,
};

__attribute__((unused)) static const operand zx_operands[] = {
{% for row in operands %}
 {% for buffer, offset in row %} {{ "{%d, %d}," | format(buffer, offset) }}{% endfor +%}
{% endfor %}
  {0, 0},
};

static const step zx_steps[] = {
{% for row in steps %}
  {{ row }},
{% endfor %}
  {0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0},
};

static zyxc_status zx_failed_check(int64_t number, char *const *addresses) {
  (void)addresses;
  switch (number) {
{% for number, failure in failures.items() %}
  case {{ number }}:
    return zx_fail({{ failure }});
{% endfor %}
  default:
    return ZYXC_OK;
  }
}

{% include "processor.c" %}

{% if sizes.names %}
{% include "sizes.c" %}

{% endif %}
/* The interface */

struct {{ name }}_instance {
  program program;
  char *memory;
  char *addresses[ZX_BUFFERS + 1];
};

zyxc_status {{ name }}_create(const char *weights_path, {{ name }}_instance **instance) {
  if (instance) *instance = 0;
  if (!instance || !weights_path) return zx_fail(ZYXC_ERROR_ARGUMENT, "%s got a null pointer", __func__);
  const char *missing = zx_missing_feature();
  if (missing)
    return zx_fail(ZYXC_ERROR_CPU, "this CPU lacks %s, which the model uses; export it again on this machine, "
                   "or elsewhere with CC=\"cc -march=...\" naming this CPU", missing);

  {{ name }}_instance *fresh = calloc(1, sizeof *fresh);
  zyxc_status status = ZYXC_OK;
  if (!fresh || !(fresh->memory = zx_allocate(ZX_MEMORY_BYTES)))
    status = zx_fail(ZYXC_ERROR_MEMORY, "the model needs %llu bytes of memory, and did not get them", ZX_MEMORY_BYTES);
  if (status || (status = zx_read_weights(weights_path, fresh->memory))) {
    {{ name }}_free(fresh);
    return status;
  }
  for (int buffer = 0; buffer < ZX_BUFFERS; buffer++) fresh->addresses[buffer] = fresh->memory + zx_offsets[buffer];
  fresh->program = (program){zx_steps, fresh->addresses, fresh->memory + {{ scratch_at }}, {{ scratch_stride }}, 0};
  zx_run(&fresh->program, 0, ZX_SETUP_STEPS);
  *instance = fresh;
  return ZYXC_OK;
}

zyxc_status {{ name }}_run({{ parameters }}) {
  if (!instance) return zx_fail(ZYXC_ERROR_ARGUMENT, "%s got a null instance", __func__);
{% if sizes.names %}
  int64_t counts[{{ arguments | length }}];
  zyxc_status refusal = {{ name }}_counts({{ sizes.names.values() | join(", ") }}, counts);
  if (refusal) return refusal;
{% endif %}
  const zx_array arrays[] = {
{% for argument in arguments %}
{% set bytes = "counts[%d] * %d" | format(loop.index0, argument.type.dtype.itemsize) if argument.layout else argument.type.nbytes %}
    {"{{ argument.name }}", (const char *){{ argument.name }}, {{ bytes }}, {{ (not argument.is_input) | lower }}},
{% endfor %}
    {0, 0, 0, false},
  };
  zyxc_status status = zx_check_arrays(arrays);
  if (status) return status;
{% for argument in arguments if not argument.layout %}
  instance->addresses[{{ argument.buffer }}] = (char *){{ argument.name }};
{% endfor %}
{% for argument in arguments if argument.layout and argument.is_input %}
  zx_copy(instance->addresses[{{ argument.buffer }}], (char *){{ argument.name }}, false, {{ argument.layout }});
{% endfor %}
{% for buffer, type, formula in size_inputs %}
  *({{ type }} *)instance->addresses[{{ buffer }}] = ({{ type }})({{ formula }});
{% endfor %}
  int64_t reached = ~ZX_SETUP_STEPS;
  while (reached < 0) reached = zx_run(&instance->program, ~reached, ZX_STEPS);
  if ((status = zx_failed_check(reached, instance->addresses))) return status;
{% for argument in arguments if argument.layout and not argument.is_input %}
  zx_copy(instance->addresses[{{ argument.buffer }}], (char *){{ argument.name }}, true, {{ argument.layout }});
{% endfor %}
  return ZYXC_OK;
}

zyxc_status {{ name }}_save(const {{ name }}_instance *instance, const char *weights_path) {
  if (!instance || !weights_path) return zx_fail(ZYXC_ERROR_ARGUMENT, "%s got a null pointer", __func__);
  return zx_write_weights(weights_path, instance->memory);
}

void {{ name }}_free({{ name }}_instance *instance) {
  if (instance) free(instance->memory);
  free(instance);
}

const char *{{ name }}_error(void) { return zx_message; }
