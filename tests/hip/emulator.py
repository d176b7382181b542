"""An AMD GPU with 64 lanes on the host, under zyxc's real driver and the real HIP bindings.

It runs each kernel's source on the fibers of the CUDA emulator, so it needs no ROCm.
"""

import collections
import contextlib
import ctypes
import functools
import importlib
import itertools
import math
import os
import shutil
import threading
import time
import traceback
from ctypes import c_char_p, c_int, c_uint
from pathlib import Path

import pytest

from tests.availability import unavailable
from tests.cuda.emulator import hardware, native
from zyxc.backends.gpu.platforms import survey
from zyxc.backends.gpu.rtc import Image
from zyxc.tune.measure.worker import WORKER

WARP = 64
_ERRORS = {
    "InvalidValue": 1,
    "OutOfMemory": 2,
    "InvalidConfiguration": 9,
    "NoDevice": 100,
    "InvalidDevice": 101,
    "InvalidImage": 200,
    "InvalidHandle": 400,
    "NotFound": 500,
    "NotReady": 600,
    "IllegalAddress": 700,
    "Unknown": 999,
}
# The bindings ask this module where their libraries are, and a new process finds it first.
_PATHS = """from tests.hip.emulator import runtime


def get_library_path(name):
    return runtime().library._name.encode()
"""
_ALWAYS_ANSWER = ("hipGet", "hipSetDevice", "hipRuntime")


class Refusal(Exception):
    pass


def require(condition, error="InvalidValue"):
    if not condition:
        raise Refusal(error)


def put(address, value, kind=ctypes.c_uint64):
    kind.from_address(address).value = value


def word(address):
    return ctypes.c_uint64.from_address(address).value


class Runtime:
    """Each method whose name starts with `hip` is a function of libamdhip64, with its rules.

    Device 0 is integrated and cannot be used, so a call that selects no device shows.
    """

    def __init__(self):
        self.memory, self.calls, self.objects = hardware.Memory(), collections.Counter(), {}
        self.count, self.version, self.is_lost = 2, 70_253_210, False
        self._handles, self.thread = itertools.count(0x1000), threading.local()

    def functions(self):
        return {x: self._guarded(getattr(self, x)) for x in dir(self) if x.startswith("hip")}

    def _guarded(self, method):
        @functools.wraps(method)
        def function(*arguments):
            self.calls[name := method.__name__] += 1
            try:
                if not name.startswith(_ALWAYS_ANSWER):
                    require(getattr(self.thread, "device", 0) == 1, "InvalidDevice")
                    require(not self.is_lost, "IllegalAddress")
                return method(*arguments) or 0
            except Refusal as refusal:
                self.thread.error = _ERRORS[str(refusal)]
            except BaseException:  # Nothing can be raised through C.
                traceback.print_exc()
                self.thread.error = _ERRORS["Unknown"]
            return self.thread.error

        return function

    def _new(self, out, thing):
        self.objects[handle := next(self._handles)] = thing
        put(out, handle)

    def _get(self, handle, kind):
        require(isinstance(self.objects.get(handle), kind), "InvalidHandle")
        return self.objects[handle]

    def hipGetLastError(self):
        return vars(self.thread).pop("error", 0)

    def hipGetDeviceCount(self, out):
        put(out, self.count, c_int)
        require(self.count, "NoDevice")

    def hipRuntimeGetVersion(self, out):
        put(out, self.version, c_int)

    def hipGetDevicePropertiesR0600(self, out, device: c_int):
        require(device in range(self.count), "InvalidDevice")
        ctypes.memset(out, 0, 1472)
        architecture = b"gfx942:sramecc+:xnack-" if device else b"gfx1036"
        for offset, text in ((0, b"Fibers"), (1160, architecture)):
            ctypes.memmove(out + offset, text, len(text))
        for offset, number in ((308, WARP), (388, 2), (396, not device)):
            put(out + offset, number, c_int)  # the warp, the units, and whether it is integrated

    def hipGetDevice(self, out):
        put(out, getattr(self.thread, "device", 0), c_int)

    def hipSetDevice(self, device: c_int):
        require(device in range(self.count), "InvalidDevice")
        self.thread.device = device

    def hipMalloc(self, out, nbytes):
        require(sum(self.memory.sizes.values()) + nbytes <= hardware.MEMORY_BYTES, "OutOfMemory")
        put(out, self.memory.allocate(nbytes))

    def hipFree(self, address):
        require(address in self.memory.sizes)
        for handle in [at for at, x in self.objects.items() if isinstance(x, hardware.Stream)]:
            self.hipStreamSynchronize(handle)
        self.memory.free(address)

    def _copy(self, target, source, nbytes, stream, *on_device):
        require(all(self.memory.holds(address, nbytes) for address in on_device))
        queue = self._get(stream, hardware.Stream).queue
        queue.append(lambda: ctypes.memmove(target, source, nbytes))

    def hipMemcpyHtoDAsync(self, target, source, nbytes, stream):
        self._copy(target, source, nbytes, stream, target)

    def hipMemcpyDtoHAsync(self, target, source, nbytes, stream):
        self._copy(target, source, nbytes, stream, source)

    def hipMemcpyDtoDAsync(self, target, source, nbytes, stream):
        self._copy(target, source, nbytes, stream, target, source)

    def hipStreamCreateWithFlags(self, out, flags: c_uint):
        require(flags in (0, 1))
        self._new(out, hardware.Stream())

    def hipStreamSynchronize(self, handle):
        self.is_lost = not self._get(handle, hardware.Stream).drain()
        require(not self.is_lost, "IllegalAddress")

    def hipEventCreate(self, out):
        self._new(out, {})

    def hipEventRecord(self, handle, stream):
        (event := self._get(handle, dict)).update(stream=stream, time=None)
        queue = self._get(stream, hardware.Stream).queue
        queue.append(lambda: event.update(time=time.perf_counter()))

    def hipEventSynchronize(self, handle):
        self.hipStreamSynchronize(self._get(handle, dict)["stream"])

    def hipEventElapsedTime(self, out, start, end):
        start, end = (self._get(each, dict)["time"] for each in (start, end))
        require(start and end, "NotReady")
        put(out, 1e3 * (end - start), ctypes.c_float)

    def hipModuleLoadData(self, out, image: c_char_p):
        require(image.startswith(hardware.SOURCE_MARK), "InvalidImage")
        self._new(out, image.removeprefix(hardware.SOURCE_MARK).decode())

    def hipModuleGetFunction(self, out, module, symbol: c_char_p):
        require(f"{symbol.decode()}(" in (source := self._get(module, str)), "NotFound")
        self._new(out, [hardware.kernel_of(source, WARP)])

    def hipModuleLaunchKernel(
        self, function, gx: c_uint, gy: c_uint, gz: c_uint, x: c_uint, y: c_uint, z: c_uint,
        shared_bytes: c_uint, stream, pointers, extra,
    ):  # fmt: skip
        (kernel,), groups, threads = self._get(function, list), (gx, gy, gz), (x, y, z)
        require(pointers and not extra and shared_bytes <= 64 << 10)
        require(0 < math.prod(threads) <= kernel.most_threads, "InvalidConfiguration")
        sizes = map(math.prod, zip(groups, threads, strict=True))
        require(all(0 < size < 2**32 for size in sizes), "InvalidConfiguration")
        addresses = tuple(word(word(pointers + 8 * at)) for at in range(len(kernel.sizes)))
        launch = hardware.Launch(function, kernel, groups, threads, addresses, shared_bytes)
        self._get(stream, hardware.Stream).queue.append(launch)


@functools.cache
def runtime():
    """Loads it as libamdhip64.so, for the rest of the process."""
    from zyxc.backends.hip.compiler import Compiler

    def images(self, codes, cache, original=Compiler.images):
        """Triton's kernels are really compiled, for the shared memory that they ask for."""
        built = iter(original(self, [code for code in codes if code.language], cache))
        found = (next(built) if code.language else Image(code.symbol, b"") for code in codes)
        pairs = zip(found, codes, strict=True)
        return [hardware.with_source(image._replace(contents=b""), code) for image, code in pairs]

    Compiler.images = images
    found = Runtime()
    found.library = native.implement("libamdhip64.so", found.functions())
    return found


def _forget_devices():
    survey.cache_clear()
    WORKER.stop()


@contextlib.contextmanager
def as_default(monkeypatch):
    try:
        paths = importlib.import_module("rocm.bindings.util.paths")
    except ImportError as error:
        unavailable(f"needs HIP's bindings: {error}")
    if not shutil.which("g++"):
        unavailable("needs g++")
    if paths.get_library_path("amdhip64").startswith(b"/"):
        pytest.skip("this process would load AMD's own runtime")
    folder = Path(os.environ["ZYXC_CACHE"]).with_name("emulated-hip")
    (file := folder / "rocm/bindings/util/paths.py").parent.mkdir(parents=True, exist_ok=True)
    (own := file.with_suffix(f".{os.getpid()}")).write_text(_PATHS)
    own.rename(file)
    searched = filter(None, [folder, Path(__file__).parents[2], os.environ.get("PYTHONPATH")])
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, searched)))
    monkeypatch.setenv(native.FOLDER, str(folder))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(folder / "triton"))
    monkeypatch.setenv("ZYXC_CACHE", str(folder / "cache"))
    monkeypatch.setenv("ZYXC_BACKEND", "hip")
    _forget_devices()
    try:
        yield runtime()
    finally:
        _forget_devices()
