"""What exported code asks of a CPU, so that it needs no compiler flags and can check for it."""

import re
from typing import NamedTuple

from zyxc.backends.c.toolchain import Toolchain
from zyxc.errors import BackendError


class Feature(NamedTuple):
    name: str  # in `target(...)`
    macro: str
    cpuid: tuple[int, int, str, int]  # the leaf, subleaf, register and bit that announce it
    # A pattern for code that uses it. The compiler is free to use those that have none.
    used_by: str = ""

    @property
    def registers(self) -> int:
        """The bits of XCR0 for the registers that the operating system must keep."""
        return 0 if self.name.startswith("sse") else 0xE6 if "512" in self.name else 0x6


class Processor(NamedTuple):
    architecture: str  # its macro
    features: list[Feature]
    unused: list[Feature]  # Flags that enable these must not change what the code computes.

    @property
    def description(self) -> str:
        names = ", ".join(feature.name for feature in self.features)
        return _ARCHITECTURES[self.architecture] + (f" with {names}" if names else "")


_ARCHITECTURES = {"__x86_64__": "x86-64", "__aarch64__": "64-bit Arm"}
_INTEGER_DOTS = "zx_dot_[iu]"
_X86_FEATURES = (
    Feature("sse4.1", "__SSE4_1__", (1, 0, "ecx", 19)),
    Feature("avx", "__AVX__", (1, 0, "ecx", 28)),
    Feature("avx2", "__AVX2__", (7, 0, "ebx", 5)),
    Feature("fma", "__FMA__", (1, 0, "ecx", 12)),
    Feature("avx512f", "__AVX512F__", (7, 0, "ebx", 16)),
    Feature("avx512bw", "__AVX512BW__", (7, 0, "ebx", 30)),
    Feature("avx512dq", "__AVX512DQ__", (7, 0, "ebx", 17)),
    Feature("avx512vl", "__AVX512VL__", (7, 0, "ebx", 31)),
    Feature("f16c", "__F16C__", (1, 0, "ecx", 29), "zx_(from|to)_f16"),
    Feature("avx512bf16", "__AVX512BF16__", (7, 1, "eax", 5), "zx_dot_bf16"),
    Feature("avx512vnni", "__AVX512VNNI__", (7, 0, "ecx", 11), _INTEGER_DOTS),
    Feature("avxvnni", "__AVXVNNI__", (7, 1, "eax", 4), _INTEGER_DOTS),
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
    if any(feature.name == "avx512vnni" for feature in features):
        features = [feature for feature in features if feature.name != "avxvnni"]
    unused = [feature for feature in _X86_FEATURES if feature not in features]
    return Processor(architecture, features, unused if architecture == "__x86_64__" else [])
