{% include "banner.h" %}
//
// Build:  cc *.c -lm -pthread        (with Clang, add -O2 -fwrapv -fno-strict-aliasing for speed)
// Needs:  {{ processor.description }}

#ifndef ZYXC_MODEL_{{ name }}_H
#define ZYXC_MODEL_{{ name }}_H

#include <stdbool.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

// Every exported model has the same codes.
#ifndef ZYXC_STATUS_DEFINED
#define ZYXC_STATUS_DEFINED
typedef enum zyxc_status {
  ZYXC_OK = 0,
  ZYXC_ERROR_ARGUMENT = 1, // a null pointer, an output that overlaps another array, or a refused size
  ZYXC_ERROR_CPU = 2,      // this CPU lacks instructions that the model uses
  ZYXC_ERROR_MEMORY = 3,
  ZYXC_ERROR_FILE = 4,     // the system could not read or write the weights file
  ZYXC_ERROR_FORMAT = 5,   // that file is damaged, or of another model or version
  ZYXC_ERROR_INDEX = 6,    // an index is out of range
  ZYXC_ERROR_VALUE = 7     // another check on values failed, such as for an integer division by 0
} zyxc_status;
#endif

{% if sizes.names %}
// The range of each size that varies.
{% for symbol, size in sizes.names.items() %}
#define {{ name | upper }}_{{ size | upper }}_MIN {{ symbol.low }} // Dim {{ symbol.name | string }}
#define {{ name | upper }}_{{ size | upper }}_MAX {{ symbol.high }}
{% endfor %}

// Checks these sizes as a run does, and gives the elements of each input and then of each output.
zyxc_status {{ name }}_counts({{ size_parameters }}, int64_t *counts);

{% endif %}
// The {{ "most " if sizes.names else "" }}elements of each array. All are contiguous and row-major.
{% for argument in arguments %}
#define {{ name | upper }}_{{ argument.name | upper }}_COUNT {{ argument.size }} // {{ argument.description }}{{ " " ~ labels[loop.index0] | string if labels else "" }}
{% endfor %}

// The most threads that a run keeps busy, the caller's included.
#define {{ name | upper }}_THREADS {{ threads }}

// Weights, state and working memory: {{ memory_bytes }} bytes. One thread at a time may use each.
typedef struct {{ name }}_instance {{ name }}_instance;

// Checks the CPU and reads the weights file. After a failure, `*instance` is null.
zyxc_status {{ name }}_create(const char *weights_path, {{ name }}_instance **instance);

{% if has_state %}
// One replay. It advances the instance's state, unless it fails.
{% else %}
// One replay.
{% endif %}
// After a failure, the outputs hold nothing of use.
zyxc_status {{ name }}_run({{ parameters }});

// Writes the present weights and state for {{ name }}_create, wholly or not at all.
zyxc_status {{ name }}_save(const {{ name }}_instance *instance, const char *weights_path);

// Takes null too.
void {{ name }}_free({{ name }}_instance *instance);

// Why the calling thread's latest failed call failed. Its next failure overwrites the text.
const char *{{ name }}_error(void);

#ifdef __cplusplus
}
#endif

#endif
