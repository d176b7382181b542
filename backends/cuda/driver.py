"""The CUDA runtime."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

from cuda.bindings import driver as cu

from zyxc.backends.cache import Cache
from zyxc.backends.cuda.compiler import Compiler, architectures, nvrtc_version
from zyxc.backends.cuda.context import Context, pycuda, translate_errors
from zyxc.backends.cuda.dialect import CudaPrinter, target_of
from zyxc.backends.cuda.graphs import GraphBatch, KernelNode, LibraryNode, NodeBuilder, captured
from zyxc.backends.cuda.libraries import Libraries, additions, is_library_call
from zyxc.backends.cuda.uploads import Uploads
from zyxc.backends.executable import Code
from zyxc.backends.gpu.driver import Adapter, Addition, Launch, Owned
from zyxc.errors import BackendError
from zyxc.graph.dtypes import Array


def ordinals() -> list[int]:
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
    every = range(cuda.Device.count())
    if usable := [at for at in every if _architecture(cuda.Device(at)) >= oldest]:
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
    with translate_errors():
        return [_adapter(pycuda().Device(ordinal)) for ordinal in ordinals()]


def open_driver(index: int) -> CudaDriver:
    with translate_errors():
        driver = CudaDriver(ordinals()[index])
    # It is never destroyed. At exit pycuda would release its objects from the wrong thread, from a
    # forked child or on a lost device, with a warning for each; the system frees them anyway.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(driver))
    return driver


class CudaDriver:
    def __init__(self, ordinal: int) -> None:
        self.ordinal, device = ordinal, pycuda().Device(ordinal)
        self._architecture = _architecture(device)
        self._compiler = Compiler(self._architecture)
        self.context = Context(device)
        self._stream = self.context.stream
        self._builders: dict[str, NodeBuilder] = {}
        self._libraries = Libraries(self.context, self.allocate)
        self._uploads = Uploads(self.context)
        self.description = _adapter(device).description
        units = device.get_attribute(pycuda().device_attribute.MULTIPROCESSOR_COUNT)
        self.target = target_of(self._architecture, units)
        self.additions: Sequence[Addition] = list(additions(self._architecture, self.target))

    def printer(self) -> CudaPrinter:
        return CudaPrinter(self._architecture)

    def allocate(self, nbytes: int) -> Owned:
        with self.context.current():
            return Owned(self.context, pycuda().mem_alloc(nbytes), self._free)

    def _free(self, allocation: Any) -> None:
        self._stream.synchronize()
        allocation.free()

    def upload(self, handle: Owned, array: Array) -> None:
        with self.context.current():
            self._uploads.upload(handle.value, array)

    def download(self, handle: Owned, array: Array) -> None:
        with self.context.current():
            pycuda().memcpy_dtoh_async(array, handle.value, self._stream)
            self._stream.synchronize()

    def copy(self, source: Owned, target: Owned, nbytes: int) -> None:
        with self.context.current():
            pycuda().memcpy_dtod_async(target.value, source.value, nbytes, self._stream)

    def finish(self) -> None:
        with self.context.current():
            self._stream.synchronize()
            self._uploads.free()

    def compile(self, codes: Sequence[Code], cache: Cache) -> None:
        for code in filter(is_library_call, codes):
            if code.digest not in self._builders:
                self._builders[code.digest] = self._library_node(code)
        missing = list({c.digest: c for c in codes if c.digest not in self._builders}.values())
        for code, image in zip(missing, self._compiler.images(missing, cache), strict=True):
            problem = f"{code.symbol} cannot be loaded for sm_{self._architecture}"
            with self.context.current(), self.context.as_compile_error(problem):
                function = pycuda().module_from_buffer(image.contents).get_function(image.symbol)
            self._builders[code.digest] = functools.partial(
                KernelNode, self.context, function, image
            )

    def _library_node(self, code: Code) -> NodeBuilder:
        """The call is captured once and never run, so that it fails now and not in a replay."""
        enqueue, anywhere = self._libraries.prepared(code), self._libraries.workspace_of(code)
        with self.context.current():
            captured(self.context, lambda: enqueue((anywhere,) * self.target.arguments))
        return functools.partial(LibraryNode, self.context, enqueue)

    def batch(self, launches: Sequence[Launch]) -> GraphBatch:
        return GraphBatch(self.context, self._builders, launches)
