"""The CUDA runtime."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

from cuda.bindings import driver as cu

from zyxc.backends.cache import Cache
from zyxc.backends.cuda.compiler import Compiler, architectures, nvrtc_version
from zyxc.backends.cuda.context import Context, Owned, pycuda, reported
from zyxc.backends.cuda.cublas import WORKSPACE_BYTES, Cublas, Gemm
from zyxc.backends.cuda.dialect import CudaPrinter, target_of
from zyxc.backends.cuda.graphs import GraphBatch, KernelNode, LibraryNode, NodeMaker
from zyxc.backends.executable import Code
from zyxc.backends.gpu.driver import Adapter, Launch
from zyxc.errors import BackendError
from zyxc.graph.dtypes import Array


def _devices() -> list[Any]:
    """In CUDA's own order, which has the fastest first, less those too old for NVRTC."""
    cuda = pycuda()
    try:
        # Not by pycuda: the toolkit's stub has no text for errors, so it would read a wild pointer.
        (status,) = cu.cuInit(0)
        problem = status.name if status else None
    except RuntimeError as error:  # The stub gives the bindings no functions.
        problem = str(error)
    if problem:
        raise BackendError(
            f"NVIDIA's driver reports no GPU ({problem}); see what `nvidia-smi` says, and whether "
            "CUDA_VISIBLE_DEVICES hides it"
        )
    (needed, _), (version, _) = nvrtc_version(), _driver_version()
    if version < needed:
        raise BackendError(
            f"NVIDIA's driver runs CUDA {version}, but NVRTC compiles for CUDA {needed}; update "
            "the driver, or use device='opencl'"
        )
    oldest = architectures()[0]
    devices = map(cuda.Device, range(cuda.Device.count()))
    if usable := [device for device in devices if _architecture(device) >= oldest]:
        return usable
    raise BackendError(
        f"no GPU has the compute capability {oldest / 10} that CUDA {needed} needs; use "
        "device='opencl'"
    )


def _driver_version() -> tuple[int, int]:
    number = pycuda().get_driver_version()
    return number // 1000, number % 1000 // 10


def _architecture(device: Any) -> int:
    major, minor = device.compute_capability()
    return int(10 * major + minor)


def _adapter(device: Any) -> Adapter:
    versions = "CUDA {}.{}, NVRTC {}.{}".format(*_driver_version(), *nvrtc_version())
    description = f"{device.name()} (sm_{_architecture(device)}), {versions}"
    is_integrated = device.get_attribute(pycuda().device_attribute.INTEGRATED)
    return Adapter(description, is_real=True, is_discrete=not is_integrated)


def adapters() -> list[Adapter]:
    with reported():
        return list(map(_adapter, _devices()))


def open_driver(index: int) -> CudaDriver:
    with reported():
        driver = CudaDriver(_devices()[index])
    # It is never destroyed. At exit pycuda would release its objects from the wrong thread, from a
    # forked child or on a lost device, with a warning for each; the system frees them anyway.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(driver))
    return driver


class CudaDriver:
    def __init__(self, device: Any) -> None:
        self._architecture = _architecture(device)
        self._compiler = Compiler(self._architecture)
        self._context = Context(device)
        self._stream = self._context.stream
        self._makers: dict[str, NodeMaker] = {}
        self._cublas: tuple[Cublas, Owned] | None = None  # with its workspace
        self.description = _adapter(device).description
        units = device.get_attribute(pycuda().device_attribute.MULTIPROCESSOR_COUNT)
        self.target = target_of(self._architecture, units)

    def printer(self) -> CudaPrinter:
        return CudaPrinter(self._architecture)

    def allocate(self, nbytes: int) -> Owned:
        with self._context.current():
            return Owned(self._context, pycuda().mem_alloc(nbytes), self._free)

    def _free(self, allocation: Any) -> None:
        self._stream.synchronize()
        allocation.free()

    def upload(self, handle: Owned, array: Array) -> None:
        with self._context.current():
            pycuda().memcpy_htod_async(handle.value, array, self._stream)
            self._stream.synchronize()  # If `array` is page-locked, it has not been read yet.

    def download(self, handle: Owned, array: Array) -> None:
        with self._context.current():
            pycuda().memcpy_dtoh_async(array, handle.value, self._stream)
            self._stream.synchronize()

    def copy(self, source: Owned, target: Owned, nbytes: int) -> None:
        with self._context.current():
            pycuda().memcpy_dtod_async(target.value, source.value, nbytes, self._stream)

    def finish(self) -> None:
        with self._context.current():
            self._stream.synchronize()

    def compile(self, codes: Sequence[Code], cache: Cache) -> None:
        for code in codes:
            if gemm := Gemm.of(code):
                enqueue = functools.partial(self._started_cublas(gemm.library).enqueue, gemm)
                self._makers[code.digest] = functools.partial(LibraryNode, self._context, enqueue)
        missing = list({c.digest: c for c in codes if c.digest not in self._makers}.values())
        for code, image in zip(missing, self._compiler.images(missing, cache), strict=True):
            problem = f"{code.symbol} cannot be loaded for sm_{self._architecture}"
            with self._context.current(), self._context.blaming(problem):
                function = pycuda().module_from_buffer(image.contents).get_function(image.symbol)
            self._makers[code.digest] = functools.partial(KernelNode, self._context, function)

    def _started_cublas(self, library: str) -> Cublas:
        if self._cublas is None:
            workspace = self.allocate(WORKSPACE_BYTES)
            with self._context.current():
                self._cublas = Cublas(library, self._stream.handle, int(workspace.value)), workspace
        return self._cublas[0]

    def batch(self, launches: Sequence[Launch]) -> GraphBatch:
        return GraphBatch(self._context, self._makers, launches)
