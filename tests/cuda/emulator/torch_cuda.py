"""Real CUDA tensors in PyTorch's CPU build, on the emulator's memory. They have only views."""

import ctypes
import functools
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch

from tests.cuda.emulator import gpu, native
from tests.cuda.emulator.hardware import Stream
from tests.cuda.emulator.libcublas import array_at
from zyxc.tensor.dlpack import to_capsule

_GUARD = """
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
using namespace c10;
struct Guard : impl::NoOpDeviceGuardImpl<kCUDA> {
  Device exchangeDevice(Device) const override { return {kCUDA, 0}; }
  Device getDevice() const override { return {kCUDA, 0}; }
  Stream exchangeStream(Stream given) const noexcept override { return given; }
  Stream getStream(Device) const noexcept override { return Stream(Stream::DEFAULT, {kCUDA, 0}); }
};
C10_REGISTER_GUARD_IMPL(CUDA, Guard)

// Autograd asks for an accelerator. The default hooks exist by now, so they change their class.
struct Hooks : at::CUDAHooksInterface {
  bool isBuilt() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return false; }
};
auto *hooks = new (const_cast<at::CUDAHooksInterface *>(&at::detail::getCUDAHooks())) Hooks;
"""


@functools.cache
def install():
    """For the rest of the process. Gives the handle of PyTorch's stream."""
    stream = gpu().driver.new(0, Stream())
    torch.cuda._lazy_init = lambda: None
    torch.cuda.current_stream = lambda device=None: SimpleNamespace(cuda_stream=stream)
    root = Path(torch.__file__).parent
    ctypes.CDLL(
        native.library(
            _GUARD,
            "-std=c++20",
            f"-I{root}/include",
            f"{root}/lib/libc10.so",
            f"{root}/lib/libtorch_cpu.so",
        )
    )
    install.library = library = torch.library.Library("aten", "IMPL")
    library.impl("as_strided", _as_strided, "CUDA")
    library.impl("view", _view, "CUDA")
    library.impl("_reshape_alias", _as_strided, "CUDA")
    library.impl("clone", _clone, "CUDA")
    return stream


def _as_strided(x, shape, strides, offset=None):
    return x.detach().as_strided_(shape, strides, x.storage_offset() if offset is None else offset)


def _view(x, shape):
    like = torch.empty_strided(x.shape, x.stride(), device="meta").view(shape)
    return _as_strided(x, like.shape, like.stride())


def _clone(x, memory_format=None):
    return to_device(_values(x), x.shape)


def _values(x):
    return array_at(x.data_ptr(), str(x.dtype).removeprefix("torch."), x.shape, x.stride())


def to_device(array, shape=None):
    """The copy is only queued on PyTorch's stream."""
    driver = gpu().driver
    memory = array_at(driver.memory.allocate(array.nbytes), array.dtype, (array.size,), (1,))
    driver.enqueue(install(), lambda: np.copyto(memory, array.reshape(-1)))
    return torch.from_dlpack(to_capsule(memory.reshape(shape or array.shape), 0))


def to_host(x):
    """It waits for PyTorch's stream alone."""
    assert x.is_cuda and gpu().driver.objects[install()].drain()
    return _values(x).copy()
