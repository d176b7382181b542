"""The C backend."""

import hashlib
from collections.abc import Iterable

from zyxc.backends.c import cpu
from zyxc.backends.c.binaries import Binaries
from zyxc.backends.c.dialect import CPrinter
from zyxc.backends.c.runner import CRunner
from zyxc.backends.c.toolchain import Toolchain, find_toolchain
from zyxc.backends.executable import Code, Executable, Routine
from zyxc.kernel.loops import Intrinsic, LoopKernel
from zyxc.kernel.target import Target
from zyxc.settings import Settings


class CBackend:
    name = device = "c"

    def __init__(self, settings: Settings) -> None:
        toolchain = find_toolchain(settings.cc)
        defines = toolchain.defines
        self._has_avx = defines("__AVX2__")
        self._has_fma = defines("__FMA__") or defines("__ARM_FEATURE_FMA")
        is_wide = all(defines(f"__AVX512{part}__") for part in ("F", "BW", "DQ", "VL"))
        self.target = target = Target(
            vector_bytes=64 if is_wide else 32 if self._has_avx else 16,
            registers=32 if is_wide or defines("__aarch64__") else 16,
            level1_bytes=cpu.cache_bytes(1),
            level2_bytes=cpu.cache_bytes(2),
            threads=settings.threads,
            dots=_dots(toolchain, is_wide),
        )
        self.description = (
            f"{cpu.model()}, {8 * target.vector_bytes}-bit vectors, "
            f"{target.threads} threads, {toolchain.version}"
        )
        identity = repr((self.description, target, toolchain))
        self.fingerprint = hashlib.sha256(identity.encode()).hexdigest()[:32]
        self._binaries = Binaries(toolchain, target.vector_bytes // 4, settings)

    def render(self, kernel: LoopKernel) -> Routine:
        printer = (self.target.vector_bytes, self._has_avx, self._has_fma)
        codes = (CPrinter(*printer).code(each, kernel.arguments) for each in kernel.functions)
        return Routine.of(kernel, codes)

    def adopt(self, binary: bytes) -> str:
        return self._binaries.adopt(binary)

    def compile(self, codes: Iterable[Code]) -> None:
        self._binaries.compile(codes)

    def load(self, executable: Executable) -> CRunner:
        return CRunner(executable, self._binaries)


def _dots(toolchain: Toolchain, is_wide: bool) -> frozenset[Intrinsic]:
    """Those for which narrow.h has an instruction."""
    defines = toolchain.defines
    present = {
        Intrinsic.DOT_BF16: is_wide and defines("__AVX512BF16__"),
        Intrinsic.DOT_U8_I8: defines("__AVX512VNNI__" if is_wide else "__AVXVNNI__"),
        Intrinsic.DOT_I16: defines("__AVX2__"),
    }
    return frozenset(dot for dot, is_present in present.items() if is_present)
