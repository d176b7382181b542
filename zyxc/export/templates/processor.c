/* Nothing in this file is compiled for the model's extensions, so any CPU gets this far. */
{% if processor.features %}

/* Not __builtin_cpu_supports, which some compilers' libraries get wrong on CPUs that they do not know. */
#include <cpuid.h>

typedef struct {
  unsigned eax, ebx, ecx, edx;
} zx_answer;

static zx_answer zx_cpuid(unsigned leaf, unsigned subleaf) {
  zx_answer answer = {0, 0, 0, 0};
  (void)__get_cpuid_count(leaf, subleaf, &answer.eax, &answer.ebx, &answer.ecx, &answer.edx);
  return answer;
}

static bool zx_system_keeps(unsigned registers) {
  unsigned kept = 0, has_xgetbv = zx_cpuid(1, 0).ecx >> 27 & 1;
  if (has_xgetbv) __asm__ volatile("xgetbv" : "=a"(kept) : "c"(0) : "edx");
#ifdef __APPLE__
  kept |= 0xe0; /* It turns on those of AVX-512 at their first use. */
#endif
  return (kept & registers) == registers;
}

{% endif %}
static const char *zx_missing_feature(void) {
{% for feature in processor.features %}
{% set leaf, subleaf, register, bit = feature.cpuid %}
  if (!(zx_cpuid({{ leaf }}, {{ subleaf }}).{{ register }} >> {{ bit }} & 1) || !zx_system_keeps({{ "%#x" | format(feature.registers) }})) return "{{ feature.name }}";
{% endfor %}
  return 0;
}
