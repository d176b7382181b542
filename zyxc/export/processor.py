"""What exported code asks of a CPU, so that it needs no compiler flags and can check for it."""

from __future__ import annotations

import re
from typing import NamedTuple

from zyxc.backends.c.toolchain import Toolchain
from zyxc.errors import BackendError


class Feature(NamedTuple):
    name: str  # in `target(...)` and `__builtin_cpu_supports(...)`
    macro: str
    # A pattern for code that uses it. The compiler is free to use those that have none.
    used_by: str = ""


class Processor(NamedTuple):
    architecture: str  # its macro
    features: list[Feature]
    unused: list[Feature]  # Flags that enable these must not change what the code computes.

    @property
    def description(self) -> str:
        names = ", ".join(feature.name for feature in self.features)
        return _ARCHITECTURES[self.architecture] + (f" with {names}" if names else "")


_ARCHITECTURES = {"__x86_64__": "x86-64", "__aarch64__": "64-bit Arm"}
_X86_FEATURES = (
    Feature("sse4.1", "__SSE4_1__"),
    Feature("avx", "__AVX__"),
    Feature("avx2", "__AVX2__"),
    Feature("fma", "__FMA__"),
    Feature("avx512f", "__AVX512F__"),
    Feature("avx512bw", "__AVX512BW__"),
    Feature("avx512dq", "__AVX512DQ__"),
    Feature("avx512vl", "__AVX512VL__"),
    Feature("f16c", "__F16C__", "cvtph|cvtps2?_?ph"),
    Feature("avx512bf16", "__AVX512BF16__", "dpbf16|cvtne"),
    Feature("avx512vnni", "__AVX512VNNI__", "dpbusd|dpwssd"),
    Feature("avxvnni", "__AVXVNNI__", r"\{vex%?\} *vpdp"),
)


def processor_for(toolchain: Toolchain, source: str) -> Processor:
    """The least that runs `source` as it ran here. This CPU's other extensions are not required."""
    architecture = next(filter(toolchain.defines, _ARCHITECTURES), None)
    if architecture is None:
        raise BackendError(
            f"export writes code for {' and '.join(_ARCHITECTURES.values())}, and this machine is "
            "neither; save the tape, and export it on one that is"
        )
    features = [
        feature
        for feature in _X86_FEATURES
        if toolchain.defines(feature.macro) and re.search(feature.used_by, source)
    ]
    unused = [feature for feature in _X86_FEATURES if feature not in features]
    return Processor(architecture, features, unused if architecture == "__x86_64__" else [])
