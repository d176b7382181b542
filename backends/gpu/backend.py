"""A GPU as the planner and the tuner see it."""

import hashlib
from collections.abc import Iterable

from zyxc.backends.cache import Cache
from zyxc.backends.executable import Code, Executable, Routine
from zyxc.backends.gpu.alarms import checking_code
from zyxc.backends.gpu.memory import Device
from zyxc.backends.gpu.runner import GpuRunner
from zyxc.graph.ops import Failure
from zyxc.kernel.gpu.doubles import without_doubles
from zyxc.kernel.loops import LoopKernel
from zyxc.settings import Settings


class GpuBackend:
    def __init__(self, device: Device, settings: Settings) -> None:
        self.device, self.name = device.name, device.name.partition(":")[0]
        self.target = device.target
        self.description = device.description + "; F64 emulated" * (not self.target.has_f64)
        identity = repr((self.name, self.description, self.target))
        self.fingerprint = hashlib.sha256(identity.encode()).hexdigest()[:32]
        self._device = device
        self._cache = Cache(settings.cache, "binaries", settings.cache_limit)

    def render(self, kernel: LoopKernel) -> Routine:
        kernel = kernel if self.target.has_f64 else without_doubles(kernel)
        codes = (self._device.printer().code(each, kernel.arguments) for each in kernel.functions)
        return Routine.of(kernel, codes)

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
            codes.append(checking_code(self._device))
        self.compile(codes)
        return GpuRunner(executable, self._device)
