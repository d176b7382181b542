"""Stands in for `pycuda.driver`, which needs a toolkit to be installed. It makes the same calls."""

import ctypes
import struct
from types import SimpleNamespace

from cuda.bindings import driver as cu

from tests.cuda.emulator import gpu

gpu()  # as importing pycuda loads the driver
device_attribute = SimpleNamespace(
    INTEGRATED=cu.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_INTEGRATED,
    MULTIPROCESSOR_COUNT=cu.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
)


class Error(Exception):
    pass


class MemoryError(Error):
    pass


def _call(name, *arguments):
    status, *results = getattr(cu, name)(*arguments)
    if status:
        kind = MemoryError if status == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY else Error
        raise kind(f"{name} failed: {status.name}")
    return next(iter(results), None)


def _is_done(name, handle):
    if getattr(cu, name)(handle)[0] == cu.CUresult.CUDA_ERROR_NOT_READY:
        return False
    return _call(name, handle) is None


def get_driver_version():
    return _call("cuDriverGetVersion")


class Device:
    def __init__(self, ordinal):
        self._device = _call("cuDeviceGet", ordinal)

    @staticmethod
    def count():
        return _call("cuDeviceGetCount")

    def name(self):
        return _call("cuDeviceGetName", 1024, self._device).partition(b"\0")[0].decode()

    def get_attribute(self, attribute):
        return _call("cuDeviceGetAttribute", attribute, self._device)

    def compute_capability(self):
        return tuple(cu.cuDeviceComputeCapability(self._device)[1:])

    def retain_primary_context(self):
        return Context(_call("cuDevicePrimaryCtxRetain", self._device))


class Context:
    def __init__(self, handle):
        self._handle = handle

    def push(self):
        _call("cuCtxPushCurrent", self._handle)

    @staticmethod
    def pop():
        _call("cuCtxPopCurrent")


class Stream:
    def __init__(self, flags=0):
        self.handle = int(_call("cuStreamCreate", flags))

    def synchronize(self):
        _call("cuStreamSynchronize", self.handle)

    def is_done(self):
        return _is_done("cuStreamQuery", self.handle)


class Event:
    def __init__(self):
        self._handle = _call("cuEventCreate", 0)

    def record(self, stream):
        _call("cuEventRecord", self._handle, stream.handle)
        return self

    def synchronize(self):
        _call("cuEventSynchronize", self._handle)
        return self

    def query(self):
        return _is_done("cuEventQuery", self._handle)

    def time_since(self, start):
        return _call("cuEventElapsedTime", start._handle, self._handle)


class DeviceAllocation:
    def __init__(self, nbytes):
        self._address = int(_call("cuMemAlloc", nbytes))

    def __int__(self):
        return self._address

    def free(self):
        _call("cuMemFree", self._address)


mem_alloc = DeviceAllocation


def memcpy_htod_async(target, array, stream):
    _call("cuMemcpyHtoDAsync", int(target), array.ctypes.data, array.nbytes, stream.handle)


def memcpy_dtoh_async(array, source, stream):
    assert array.flags.writeable
    _call("cuMemcpyDtoHAsync", array.ctypes.data, int(source), array.nbytes, stream.handle)


def memcpy_dtod_async(target, source, nbytes, stream):
    _call("cuMemcpyDtoDAsync", int(target), int(source), nbytes, stream.handle)


class Module:
    def __init__(self, image):
        self._handle = _call("cuModuleLoadDataEx", image, 0, [], [])

    def get_function(self, name):
        return Function(_call("cuModuleGetFunction", self._handle, name.encode()))


module_from_buffer = Module


class Function:
    def __init__(self, handle):
        self._handle = handle

    def prepare(self, formats):
        self._formats = formats
        return self

    def prepared_async_call(self, grid, block, stream, *arguments):
        _call("cuFuncSetBlockShape", self._handle, *block)
        packed = struct.pack(self._formats, *arguments)
        buffer, size = ctypes.create_string_buffer(packed), ctypes.c_size_t(len(packed))
        extra = (ctypes.c_uint64 * 5)(1, ctypes.addressof(buffer), 2, ctypes.addressof(size), 0)
        launch = self._handle, *grid, *block, 0, stream.handle, 0, ctypes.addressof(extra)
        _call("cuLaunchKernel", *launch)
