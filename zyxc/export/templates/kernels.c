{% include "banner.h" %}

#ifndef {{ processor.architecture }}
#error "This model needs {{ processor.description }}. Export it again on the machine that you build for."
#endif
#if defined(__FAST_MATH__) || __FINITE_MATH_ONLY__
#error "Build this file without -ffast-math, -ffinite-math-only and -Ofast, which change its values."
#endif

/* These stand in for the flags that zyxc compiled and measured the kernels with. */
{% set target = processor.features | map(attribute="name") | join(",") %}
#ifdef __clang__
#pragma STDC FP_CONTRACT OFF
#pragma clang diagnostic ignored "-Weverything"
{% if target %}
#pragma clang attribute push(__attribute__((target("{{ target }}"))), apply_to = function)
{% endif %}
#else
#pragma GCC optimize("O2", "inline", "fp-contract=off", "no-math-errno", "wrapv", "no-strict-aliasing", "no-tree-pre"{{ "" if is_custom else ', "no-tree-vectorize"' }})
{% for warning in ["psabi", "unused-parameter", "unused-variable", "unused-but-set-variable", "unused-local-typedefs", "maybe-uninitialized", "array-bounds", "parentheses"] %}
#pragma GCC diagnostic ignored "-W{{ warning }}"
{% endfor %}
{% if target %}
#pragma GCC target("{{ target }}")
{% endif %}
#endif

/* The code chooses its instructions by these, and must choose as it did then. */
{% for feature in processor.features %}
#undef {{ feature.macro }}
#define {{ feature.macro }} 1
{% endfor %}
{% for feature in processor.unused %}
#undef {{ feature.macro }}
{% endfor %}
{% if processor.unused and "fma" not in target %}
#undef __FP_FAST_FMAF
{% endif %}

{{ code }}
{% if target %}

#ifdef __clang__
#pragma clang attribute pop
#endif
{% endif %}
