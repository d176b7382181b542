"""The HIP runtime."""

from __future__ import annotations

import collections
import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from rocm.bindings import hip

from zyxc.backends.cache import Cache
from zyxc.backends.executable import Code
from zyxc.backends.gpu import triton
from zyxc.backends.gpu.driver import (
    Adapter,
    Addition,
    Launch,
    OutOfMemory,
    Owned,
    device_lost,
    in_three_dimensions,
)
from zyxc.backends.gpu.rtc import Image
from zyxc.backends.hip.compiler import Compiler
from zyxc.backends.hip.dialect import SHARED_BYTES, HipPrinter, target_of
from zyxc.backends.protocol import CompileError
from zyxc.errors import BackendError
from zyxc.graph.dtypes import Array
from zyxc.kernel.gpu.target import GpuTarget

_OLDEST_RUNTIME = 60_000_000  # 6.0, which changed the layout of a device's properties
_MAX_THREADS = 2**32 - 1  # along one dimension of a grid
# The runtime reads as many arguments as a kernel takes. Those that it is not given are null.
_POINTERS = GpuTarget.arguments + 8


def _call(function: Any, *arguments: object, fault: str = "") -> Any:
    """Gives the first result, if there is any. With a `fault`, a failure is the code's."""
    status, *results = function(*arguments)
    if not status:
        return next(iter(results), None)
    hip.hipGetLastError()  # Otherwise PyTorch would find it after its own next launch.
    reason = f"{function.__name__} failed with {status.name}"
    if status == hip.hipError_t.hipErrorOutOfMemory:
        raise OutOfMemory(f"HIP could not allocate: {reason}")
    raise CompileError(f"{fault}: {reason}") if fault else device_lost("HIP", reason)


def _device_count() -> int:
    try:
        status, count = hip.hipGetDeviceCount()
    except RuntimeError as error:  # This is how the bindings say that the library is missing.
        raise BackendError(
            f"ROCm could not be loaded ({error}); install it, as with `sudo amdgpu-install "
            "--usecase=hip`, and set ROCM_PATH if it is not in /opt/rocm"
        ) from None
    if status or not count:
        raise BackendError(
            f"AMD's driver reports no GPU ({status.name}); see what `rocminfo` says, and whether "
            "HIP_VISIBLE_DEVICES hides it"
        )
    if _call(hip.hipRuntimeGetVersion) < _OLDEST_RUNTIME:
        raise BackendError("ROCm is older than 6.0; update it, or use device='opencl'")
    return int(count)


def _adapter(properties: Any) -> Adapter:
    version = _call(hip.hipRuntimeGetVersion)
    runtime = f"HIP {version // 10**7}.{version // 10**5 % 100}.{version % 10**5}"
    description = f"{properties.name} ({properties.gcnArchName}), {runtime}"
    return Adapter(description, is_real=True, is_discrete=not properties.integrated)


def _ordinals() -> list[tuple[int, Adapter]]:
    """Discrete GPUs first, since a processor's own may have the lowest number."""
    found = [(x, _adapter(_call(hip.hipGetDeviceProperties, x))) for x in range(_device_count())]
    return sorted(found, key=lambda each: not each[1].is_discrete)


def adapters() -> list[Adapter]:
    return [adapter for _, adapter in _ordinals()]


def open_driver(index: int) -> HipDriver:
    return HipDriver(_ordinals()[index][0])


class HipDriver:
    def __init__(self, ordinal: int) -> None:
        self._ordinal, self.dropped = ordinal, collections.deque[Callable[[], object]]()
        properties = _call(hip.hipGetDeviceProperties, ordinal)
        architecture, warp = properties.gcnArchName, properties.warpSize
        self.description = _adapter(properties).description
        self.target = target_of(architecture, properties.multiProcessorCount, warp)
        self.additions: Sequence[Addition] = triton.additions(self.target, SHARED_BYTES)
        self._compiler = Compiler(architecture, warp, _call(hip.hipRuntimeGetVersion))
        self.functions: dict[str, tuple[Any, Image]] = {}  # by the digest of the code
        with self.current():
            self.stream = _call(hip.hipStreamCreateWithFlags, hip.hipStreamNonBlocking)
            self.events = _call(hip.hipEventCreate), _call(hip.hipEventCreate)

    @contextmanager
    def current(self) -> Iterator[None]:
        """Only for the block: the thread's current device is PyTorch's too."""
        earlier = _call(hip.hipGetDevice)
        _call(hip.hipSetDevice, self._ordinal)
        try:
            while self.dropped:
                self.dropped.popleft()()
            yield
        finally:
            hip.hipSetDevice(earlier)

    def printer(self) -> HipPrinter:
        return HipPrinter(self.target.subgroup)

    def allocate(self, nbytes: int) -> Owned:
        with self.current():  # `hipFree` waits for the device.
            return Owned(self, int(_call(hip.hipMalloc, nbytes)), hip.hipFree)

    def upload(self, handle: Owned, array: Array) -> None:
        self._copy(hip.hipMemcpyHtoDAsync, handle.value, array.ctypes.data, array.nbytes)
        self.finish()  # If `array` is page-locked, it has not been read yet.

    def download(self, handle: Owned, array: Array) -> None:
        self._copy(hip.hipMemcpyDtoHAsync, array.ctypes.data, handle.value, array.nbytes)
        self.finish()

    def copy(self, source: Owned, target: Owned, nbytes: int) -> None:
        self._copy(hip.hipMemcpyDtoDAsync, target.value, source.value, nbytes)

    def _copy(self, function: Any, target: int, source: int, nbytes: int) -> None:
        with self.current():
            _call(function, target, source, nbytes, self.stream)

    def finish(self) -> None:
        with self.current():
            _call(hip.hipStreamSynchronize, self.stream)

    def compile(self, codes: Sequence[Code], cache: Cache) -> None:
        missing = list({c.digest: c for c in codes if c.digest not in self.functions}.values())
        for code, image in zip(missing, self._compiler.images(missing, cache), strict=True):
            fault, symbol = f"{code.symbol} cannot be loaded", image.symbol.encode()
            with self.current():  # The runtime may read `image` later, so that is kept.
                module = _call(hip.hipModuleLoadData, image.contents, fault=fault)
                function = _call(hip.hipModuleGetFunction, module, symbol, fault=fault)
            self.functions[code.digest] = function, image

    def batch(self, launches: Sequence[Launch]) -> _Batch:
        return _Batch(self, launches)


class _Batch:
    """Launches one by one. A HIP graph would leak device memory whenever an argument moved."""

    def __init__(self, driver: HipDriver, launches: Sequence[Launch]) -> None:
        self._driver = driver
        self._addresses = np.zeros((len(launches), _POINTERS), np.uint64)
        places = np.arange(self._addresses.size, dtype=np.uint64) * self._addresses.itemsize
        self._pointers = (places + self._addresses.ctypes.data).reshape(self._addresses.shape)
        self._calls = [self._call_of(at, each.code) for at, each in enumerate(launches)]
        for at, launch in enumerate(launches):
            self.replace(at, launch)

    def _call_of(self, at: int, code: Code) -> tuple[object, ...]:
        function, image = self._driver.functions[code.digest]
        groups, shape = map(in_three_dimensions, (code.groups, code.group_shape))
        if any(count * size > _MAX_THREADS for count, size in zip(groups, shape, strict=True)):
            raise CompileError(
                f"HIP cannot launch {groups} groups of {shape} threads; use smaller tensors"
            )
        pointers = ctypes.c_void_p(self._pointers[at].ctypes.data)
        return function, *groups, *shape, image.shared_bytes, self._driver.stream, pointers, None

    def replace(self, at: int, launch: Launch) -> None:
        addresses = [each.handle.value + each.offset for each in launch.arguments]
        self._addresses[at, : len(addresses)] = addresses

    def _enqueue(self) -> None:
        for arguments in self._calls:
            _call(hip.hipModuleLaunchKernel, *arguments)

    def submit(self) -> None:
        with self._driver.current():
            self._enqueue()

    def seconds(self, repeats: int) -> float:
        stream, (start, end) = self._driver.stream, self._driver.events
        with self._driver.current():
            _call(hip.hipEventRecord, start, stream)
            for _ in range(repeats):
                self._enqueue()
            _call(hip.hipEventRecord, end, stream)
            _call(hip.hipEventSynchronize, end)
            return 1e-3 * float(_call(hip.hipEventElapsedTime, start, end)) / repeats
