"""The OpenCL runtime."""

from __future__ import annotations

import collections
import functools
import importlib.metadata
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import pyopencl as cl

from zyxc.backends.cache import Cache
from zyxc.backends.executable import Code, join_sources
from zyxc.backends.gpu.driver import (
    MAX_PENDING,
    SPIRV_MAGIC,
    Adapter,
    Addition,
    Launch,
    OutOfMemory,
    adopted_binary,
    default_variable,
    device_lost,
    in_three_dimensions,
)
from zyxc.backends.opencl.dialect import SHUFFLE, SUBGROUP, OpenCLPrinter
from zyxc.backends.protocol import CompileError, GeneratorFailed
from zyxc.errors import BackendError
from zyxc.graph.dtypes import Array
from zyxc.kernel.gpu.generator import SUBGROUPS
from zyxc.kernel.gpu.target import GpuTarget

# A CPU's driver allows far more, but a schedule that is tested on one should fit a GPU.
_MAX_GROUP_THREADS, _MAX_SHARED_BYTES = 1024, 64 << 10
_ONEAPI = "Intel(R) OpenCL"  # the platform of its runtime for CPUs
_FEW_KERNELS, _KERNELS_IN_A_PROGRAM = 8, 64
_OUT_OF_MEMORY = (
    cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE,
    cl.status_code.OUT_OF_HOST_MEMORY,
    cl.status_code.INVALID_BUFFER_SIZE,
)
# Drivers say these of an allocation too, and also after a kernel's fault.
_PERHAPS_OUT_OF_MEMORY = (
    cl.status_code.OUT_OF_RESOURCES,
    cl.status_code.EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST,
)
# On Apple's own chips, events are stamped by a 24 MHz counter and not in nanoseconds.
_IS_APPLE_SILICON = (os.uname().sysname, os.uname().machine) == ("Darwin", "arm64")
_APPLE_TICK_SECONDS = 1 / 24e6


def _oneapi_runtime() -> str | None:
    """Its wheel does not register it with the loader."""
    with suppress(importlib.metadata.PackageNotFoundError):
        for file in importlib.metadata.files("intel-opencl-rt") or ():
            if file.name == "libintelocl.so" and "OCL_ICD_VENDORS" not in os.environ:
                return str(file.locate())
    return None


@functools.cache
def _devices() -> list[cl.Device]:
    found: list[cl.Device] = []
    try:
        with default_variable("OCL_ICD_FILENAMES", _oneapi_runtime()):
            platforms = cl.get_platforms()
    except cl.Error:  # This is how the loader says that there are none.
        return found
    for platform in platforms:
        with suppress(cl.Error):
            found += platform.get_devices()
    usable = [each for each in found if each.available and each.compiler_available]
    usable.sort(key=lambda each: each.platform.name == _ONEAPI)  # Installing it renumbers nothing.
    return sorted(usable, key=lambda device: _adapter(device)[1:], reverse=True)


def _adapter(device: cl.Device) -> Adapter:
    # A simulator claims every type at once.
    is_real = bool(device.type & cl.device_type.GPU and not device.type & cl.device_type.CPU)
    is_real &= "llvmpipe" not in device.name
    description = f"{device.name.strip()}, {device.platform.name} {device.driver_version}"
    return Adapter(description, is_real, is_real and not device.host_unified_memory)


def adapters() -> list[Adapter]:
    if not _devices():
        raise BackendError(
            "no OpenCL driver reports a device; install the one for your GPU, as with `sudo "
            'apt-get install intel-opencl-icd`, or for the CPU run `pip install ".[oneapi]"` in '
            "zyxc's folder"
        )
    return list(map(_adapter, _devices()))


def open_driver(index: int) -> OpenCLDriver:
    with _translate_errors():
        return OpenCLDriver(_devices()[index])


@contextmanager
def _translate_errors(out_of_memory: Sequence[int] = _OUT_OF_MEMORY) -> Iterator[None]:
    try:
        yield
    except cl.Error as error:
        if error.code in out_of_memory:
            raise OutOfMemory(f"OpenCL could not allocate: {error}") from None
        raise device_lost("OpenCL", error) from None


@contextmanager
def _as_compile_error() -> Iterator[None]:
    try:
        yield
    except cl.Error as error:
        if error.code in _OUT_OF_MEMORY:
            raise OutOfMemory(f"OpenCL could not allocate: {error}") from None
        raise CompileError(f"OpenCL could not compile a kernel: {error}") from None


class OpenCLDriver:
    additions: Sequence[Addition] = ()

    def __init__(self, device: cl.Device) -> None:
        self._device = device
        self._context = cl.Context([device])
        profiling = cl.command_queue_properties.PROFILING_ENABLE
        self.queue = cl.CommandQueue(self._context, properties=profiling)
        self.pending = collections.deque[cl.Event]()  # the ends of the latest runs
        counts_ticks = _IS_APPLE_SILICON and device.platform.name == "Apple"
        self.tick_seconds = _APPLE_TICK_SECONDS if counts_ticks else 1e-9
        self._entries: dict[str, tuple[cl.Program, str]] = {}  # by the digest of the code
        exact = device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
        self._options = ["-cl-fp32-correctly-rounded-divide-sqrt"] if exact else []
        major = int(device.version.split()[1].partition(".")[0])
        has_subgroups = major > 1 and "cl_khr_subgroup_shuffle" in device.extensions.split()
        self._standard = [f"-cl-std=CL{major}.0"] if has_subgroups else []
        self.description = _adapter(device).description
        self.target = GpuTarget(
            units=device.max_compute_units,
            group_threads=min(
                device.max_work_group_size, device.max_work_item_sizes[0], _MAX_GROUP_THREADS
            ),
            # A driver may keep some shared memory for itself.
            group_bytes=min(device.local_mem_size, _MAX_SHARED_BYTES) * 3 // 4,
            offset_bytes=device.mem_base_addr_align // 8,
            subgroup=SUBGROUP if has_subgroups else 1,
            has_f64="cl_khr_fp64" in device.extensions,
        )

    def printer(self) -> OpenCLPrinter:
        return OpenCLPrinter()

    def allocate(self, nbytes: int) -> cl.Buffer:
        # If the device is lost instead, the pool learns that from `finish`.
        with _translate_errors(_OUT_OF_MEMORY + _PERHAPS_OUT_OF_MEMORY):
            buffer = cl.Buffer(self._context, cl.mem_flags.READ_WRITE, nbytes)
            # Drivers allocate at the first use, when the pool could no longer make room.
            cl.enqueue_fill_buffer(self.queue, buffer, np.zeros(1, np.uint32), 0, 4).wait()
            return buffer

    def upload(self, handle: cl.Buffer, array: Array) -> None:
        with _translate_errors():
            cl.enqueue_copy(self.queue, handle, array, is_blocking=True)

    def download(self, handle: cl.Buffer, array: Array) -> None:
        with _translate_errors():
            cl.enqueue_copy(self.queue, array, handle, is_blocking=True)

    def copy(self, source: cl.Buffer, target: cl.Buffer, nbytes: int) -> None:
        with _translate_errors():
            cl.enqueue_copy(self.queue, target, source, byte_count=nbytes)

    def finish(self) -> None:
        with _translate_errors():
            self.queue.finish()

    def compile(self, codes: Sequence[Code], cache: Cache) -> None:
        """Drivers keep their own binaries, or else pyopencl does."""
        missing = {code.digest: code for code in codes if code.digest not in self._entries}.values()
        generated = [code for code in missing if code.support is not None]
        # A build has a fixed cost, so kernels are batched. A few are built singly, so that the
        # tuner's worker finds each in the driver's cache.
        size = _KERNELS_IN_A_PROGRAM if len(generated) > _FEW_KERNELS else 1
        for start in range(0, len(generated), size):
            named = {f"kernel_{code.digest}": code for code in generated[start : start + size]}
            self._build(cl.Program(self._context, join_sources(named)), named)
        for code in missing:
            if code.support is None:
                self._build(self._users_program(code, cache), {code.symbol: code})

    def _users_program(self, code: Code, cache: Cache) -> cl.Program:
        binary = adopted_binary(code, cache) if code.library else None
        with _as_compile_error():
            if binary is None or binary.startswith(SPIRV_MAGIC):
                return cl.Program(self._context, binary or code.source)
            return cl.Program(self._context, [self._device], [binary])

    def _build(self, program: cl.Program, named: Mapping[str, Code]) -> None:
        shuffling = {name for name, x in named.items() if x.support and SHUFFLE in x.source}
        with _as_compile_error():
            with warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
                program.build(self._options + (self._standard if shuffling else []))
            for name, code in named.items():
                kernel = cl.Kernel(program, name)
                if name in shuffling:
                    self._check_subgroups(kernel, code)
                if code.support is not None:
                    self._launch_halted(kernel, code)
                self._entries[code.digest] = program, name

    def _check_subgroups(self, kernel: cl.Kernel, code: Code) -> None:
        """A driver may choose their size for each kernel."""
        query = cl.kernel_sub_group_info.MAX_SUB_GROUP_SIZE_FOR_NDRANGE
        size: Any = kernel.get_sub_group_info(self._device, query, code.group_shape)
        if size % SUBGROUP:
            raise GeneratorFailed([SUBGROUPS], f"the driver gave a kernel subgroups of {size}")

    def _launch_halted(self, kernel: cl.Kernel, code: Code) -> None:
        """Some drivers finish compiling at the first launch, or only then find it too large."""
        flags = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
        halt = cl.Buffer(self._context, flags, hostbuf=np.ones(1, np.int32))
        for position in range(kernel.num_args):
            kernel.set_arg(position, halt)
        cl.enqueue_nd_range_kernel(self.queue, kernel, *_sizes(code)).wait()

    def kernel(self, code: Code) -> cl.Kernel:
        return cl.Kernel(*self._entries[code.digest])

    def batch(self, launches: Sequence[Launch]) -> _Batch:
        with _translate_errors():
            return _Batch(self, launches)


class _Batch:
    """Each launch has a kernel object of its own, which remembers its arguments."""

    def __init__(self, driver: OpenCLDriver, launches: Sequence[Launch]) -> None:
        self._driver, self._queue = driver, driver.queue
        self._kernels = [driver.kernel(code) for code, _, _ in launches]
        self._sizes = [_sizes(code) for code, _, _ in launches]
        self._arguments: dict[int, list[Any]] = {}  # A kernel object does not keep them alive.
        for at, launch in enumerate(launches):
            self.replace(at, launch)

    def replace(self, at: int, launch: Launch) -> None:
        kernel = self._kernels[at]
        if kernel.num_args != len(launch.arguments):
            raise CompileError(
                f"{launch.code.symbol} takes {kernel.num_args} arguments, but is given "
                f"{len(launch.arguments)}; declare one buffer for each input and each output"
            )
        with _translate_errors():
            self._arguments[at] = [
                handle.get_sub_region(offset, max(1, nbytes)) if offset else handle
                for handle, offset, nbytes in launch.arguments
            ]
            for position, buffer in enumerate(self._arguments[at]):
                kernel.set_arg(position, buffer)

    def _enqueue(self) -> list[cl.Event]:
        launches = zip(self._kernels, self._sizes, strict=True)
        return [cl.enqueue_nd_range_kernel(self._queue, each, *sizes) for each, sizes in launches]

    def submit(self) -> None:
        pending = self._driver.pending
        with _translate_errors():
            if len(pending) >= MAX_PENDING:
                pending.popleft().wait()
            pending.append(self._enqueue()[-1])
            self._queue.flush()

    def seconds(self, repeats: int) -> float:
        with _translate_errors():
            events = [event for _ in range(repeats) for event in self._enqueue()]
            events[-1].wait()
            ticks = events[-1].profile.end - events[0].profile.start
        return ticks * self._driver.tick_seconds / repeats


def _sizes(code: Code) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Of the whole grid and of a group, in threads."""
    groups, shape = map(in_three_dimensions, (code.groups, code.group_shape))
    return tuple(count * size for count, size in zip(groups, shape, strict=True)), shape
