"""The C backend."""

import hashlib
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import replace

from zyxc.backends.c import cpu
from zyxc.backends.c.binaries import Binaries
from zyxc.backends.c.dialect import CPrinter
from zyxc.backends.c.runtime.runner import CRunner
from zyxc.backends.c.toolchain import Toolchain, find_toolchain
from zyxc.backends.executable import Code, Executable, Routine, Step
from zyxc.backends.protocol import Traits
from zyxc.graph.dtypes import DType
from zyxc.kernel.cpu.generator import CpuGenerator
from zyxc.kernel.cpu.target import Target
from zyxc.kernel.generator import Allowed, Generator
from zyxc.kernel.ir.loops import Intrinsic, LoopKernel
from zyxc.kernel.lower.fused_op import FusedOp
from zyxc.settings import Settings


class CBackend:
    name = device = "c"

    def __init__(self, settings: Settings) -> None:
        toolchain = find_toolchain(settings.cc)
        defines = toolchain.defines
        self._has_avx = defines("__AVX2__")
        self._has_fma = defines("__FMA__") or defines("__ARM_FEATURE_FMA")
        has_avx512 = all(defines(f"__AVX512{part}__") for part in ("F", "BW", "DQ", "VL"))
        self.target = target = Target(
            vector_bytes=64 if has_avx512 else 32 if self._has_avx else 16,
            registers=32 if has_avx512 or defines("__aarch64__") else 16,
            level1_bytes=cpu.cache_bytes(1),
            level2_bytes=cpu.cache_bytes(2),
            threads=settings.threads,
            dots=_dots(toolchain, has_avx512),
        )
        self.traits = Traits(has_views=True, lanes=target.vector_bytes // 4)
        self.is_partial, self.additions = False, dict[str, str]()
        self.description = (
            f"{cpu.model()}, {8 * target.vector_bytes}-bit vectors, "
            f"{target.threads} threads, {toolchain.version}"
        )
        identity = repr((self.description, target, toolchain))
        self.fingerprint = hashlib.sha256(identity.encode()).hexdigest()[:32]
        self._binaries = Binaries(toolchain, target.vector_bytes // 4, settings)
        self.prelude_digest = self._binaries.salt

    def generators(self, fused_op: FusedOp, allowed: Allowed) -> Iterator[Generator]:
        has_bf16 = any(step.dtype is DType.BF16 for step in fused_op.program.instructions)
        if has_bf16 and Intrinsic.DOT_BF16 in self.target.dots and not allowed.may_flush_bf16:
            fused_op = replace(fused_op, keeps_subnormals=True)
        yield CpuGenerator(fused_op, self.target)

    def plain(self, fused_op: FusedOp) -> None:
        """NumPy is about as fast as a plain kernel."""

    def merged(self, steps: Sequence[Step], inputs: Container[int], allowed: Allowed) -> list[Step]:
        """A step costs next to nothing, and the pool runs independent ones side by side."""
        return list(steps)

    def render(self, kernel: LoopKernel) -> Routine:
        printer = (self.target.vector_bytes, self._has_avx, self._has_fma)
        codes = kernel.mapped(lambda each: CPrinter(*printer).code(each, kernel.arguments))
        return Routine.of(kernel, codes)

    def adopt(self, binary: bytes) -> str:
        return self._binaries.adopt(binary)

    def compile(self, codes: Iterable[Code]) -> None:
        self._binaries.compile(codes)

    def address_of(self, code: Code) -> int:
        """Of a hand-written function that its caller runs directly, in no plan."""
        return self._binaries.functions([code])[0].address

    def load(self, executable: Executable) -> CRunner:
        return CRunner(executable, self._binaries)


def _dots(toolchain: Toolchain, has_avx512: bool) -> frozenset[Intrinsic]:
    """The dot-product intrinsics for which narrow.h has an instruction on this CPU."""
    defines = toolchain.defines
    present = {
        Intrinsic.DOT_BF16: has_avx512 and defines("__AVX512BF16__"),
        Intrinsic.DOT_U8_I8: defines("__AVX512VNNI__" if has_avx512 else "__AVXVNNI__"),
        Intrinsic.DOT_I16: defines("__AVX2__"),
    }
    return frozenset(dot for dot, is_present in present.items() if is_present)
