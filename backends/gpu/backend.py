"""The `Backend` for any GPU, over its `Driver`."""

import hashlib
from collections.abc import Container, Iterable, Iterator, Sequence

from zyxc.backends.cache import Cache
from zyxc.backends.executable import Code, Executable, Routine, Step
from zyxc.backends.gpu import merging
from zyxc.backends.gpu.checks import check_kernel
from zyxc.backends.gpu.memory import Device
from zyxc.backends.gpu.printer import foreign_code
from zyxc.backends.gpu.runner import GpuRunner
from zyxc.backends.protocol import Traits
from zyxc.graph.ops import Failure, Op
from zyxc.kernel.generator import Allowed, Generator
from zyxc.kernel.gpu.f64_emulation import emulate_f64
from zyxc.kernel.gpu.generator import ESSENTIAL, OPTIONAL, GpuGenerator
from zyxc.kernel.ir.loops import Foreign, Function, LoopKernel
from zyxc.kernel.libraries.generators import CublasMatmul, CudnnAttention, CudnnConvolution
from zyxc.kernel.lower.fused_op import FusedOp
from zyxc.kernel.tiled.template import Tiled
from zyxc.kernel.triton.generator import TritonGenerator
from zyxc.kernel.triton.templates import TritonGemm, TritonTiled
from zyxc.kernel.ttlang import generator as ttlang
from zyxc.settings import Settings

# The names that `disable` takes for parts of GPU backends.
PARTS = (
    *ESSENTIAL,
    *OPTIONAL,
    merging.NAME,
    *(each.name for each in (Tiled, TritonGenerator, TritonGemm, TritonTiled)),
    *(each.name for each in (CublasMatmul, CudnnConvolution, CudnnAttention)),
    ttlang.TtLangGenerator.name,
    *ttlang.TEMPLATES,
)


class GpuBackend:
    prelude_digest = ""

    def __init__(self, device: Device, settings: Settings) -> None:
        self.device, self.name = device.name, device.name.partition(":")[0]
        self.target = target = device.target
        self.traits = Traits(False, 1, target.offset_bytes, target.arguments)
        self.description = device.description + ("" if target.has_f64 else "; F64 emulated")
        identity = repr((self.name, self.description, target))
        self.fingerprint = hashlib.sha256(identity.encode()).hexdigest()[:32]
        self.additions = {each.name: each.version for each in device.additions}
        self.is_partial, self._device = device.is_partial, device
        self._cache = Cache(settings.cache, "binaries", settings.cache_limit)

    def generators(self, fused_op: FusedOp, allowed: Allowed) -> Iterator[Generator]:
        if self.is_partial:
            yield from (each.make(fused_op, allowed) for each in self._device.additions)
            return
        yield GpuGenerator(fused_op, self.target, allowed.disable)
        multiplies = any(each.op is Op.CONTRACT for each in fused_op.program.instructions)
        for name, _, make in self._device.additions if multiplies else ():
            if name not in allowed.disable and (found := make(fused_op, allowed)).is_applicable:
                yield found

    def plain(self, fused_op: FusedOp) -> Generator | None:
        return None if self.is_partial else GpuGenerator(fused_op, self.target, OPTIONAL)

    def render(self, kernel: LoopKernel) -> Routine:
        def code(function: Function) -> Code:
            if isinstance(function, Foreign):
                return foreign_code(function, kernel.arguments)
            return self._device.printer().code(function, kernel.arguments)

        kernel = kernel if self.target.has_f64 else emulate_f64(kernel)
        return Routine.of(kernel, kernel.mapped(code))

    def merged(self, steps: Sequence[Step], inputs: Container[int], allowed: Allowed) -> list[Step]:
        if self.is_partial or merging.NAME in allowed.disable:
            return list(steps)
        return list(merging.merged(steps, inputs, self.target, self._device.printer()))

    def adopt(self, binary: bytes) -> str:
        name = f"{hashlib.sha256(binary).hexdigest()[:32]}.{self.name}"
        if self._cache.read(name) is None:
            self._cache.write(name, binary)
        return name

    def compile(self, codes: Iterable[Code]) -> None:
        with self._device.driver() as driver:
            driver.compile(list(dict.fromkeys(codes)), self._cache)

    def load(self, executable: Executable) -> GpuRunner:
        codes = executable.codes
        if any(isinstance(step.action, Failure) for step in executable.steps):
            codes.append(check_kernel(self._device))
        self.compile(codes)
        return GpuRunner(executable, self._device)
