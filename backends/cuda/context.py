"""A GPU's primary context, which PyTorch and cuBLAS share, and CUDA error handling."""

import collections
import functools
import importlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from cuda import pathfinder
from cuda.bindings import driver as cu

from zyxc.backends.gpu.driver import OutOfMemory, device_lost
from zyxc.backends.protocol import CompileError
from zyxc.errors import BackendError


def preload(*libraries: str) -> None:
    """Load NVIDIA's libraries from their wheels, where the system's loader would not look."""
    for name in libraries:
        with suppress(pathfinder.DynamicLibNotFoundError):  # What needs it will say so.
            pathfinder.load_nvidia_dynamic_lib(name)


@functools.cache
def pycuda() -> Any:
    """The module `pycuda.driver`, which cannot be imported without NVIDIA's driver."""
    preload("curand")  # which it is linked with by default
    try:
        return importlib.import_module("pycuda.driver")
    except ImportError as error:
        if "libcuda." in str(error):
            raise BackendError(
                f"pycuda cannot load NVIDIA's driver ({error}); install it"
            ) from None
        raise


def call(function: Any, *arguments: object) -> Any:
    """A function of cuda-bindings' driver module. Gives its first result, if it has any."""
    status, *results = function(*arguments)
    if status:
        is_memory = status == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY
        raise _failure(f"{function.__name__} failed with {status.name}", is_memory)
    return next(iter(results), None)


@contextmanager
def translate_errors() -> Iterator[None]:
    try:
        yield
    except pycuda().Error as error:
        raise _failure(str(error), isinstance(error, pycuda().MemoryError)) from None


def _failure(text: str, is_memory: bool) -> BackendError:
    if is_memory:
        return OutOfMemory(f"CUDA could not allocate: {text}")
    return device_lost("CUDA", text)


class Context:
    """The context, the one stream that all kernels go to, and two events for timing."""

    def __init__(self, device: Any) -> None:
        self.dropped = collections.deque[Callable[[], object]]()
        with translate_errors():
            self._primary = device.retain_primary_context()
        with self.current():
            self.stream = pycuda().Stream(int(cu.CUstream_flags.CU_STREAM_NON_BLOCKING))
            self.events = pycuda().Event(), pycuda().Event()

    @contextmanager
    def current(self) -> Iterator[None]:
        """Only for the block: pycuda aborts the process if a thread ends with one current."""
        with translate_errors():
            self._primary.push()
            try:
                while self.dropped:
                    self.dropped.popleft()()
                yield
            finally:
                self._pop()

    def _pop(self) -> None:
        try:
            pycuda().Context.pop()
        except pycuda().Error:
            self._primary.detach()  # The only other way to take it off pycuda's stack.
            raise

    @contextmanager
    def as_compile_error(self, problem: str) -> Iterator[None]:
        """Raise CompileError for a failure in the block, if the device still works."""
        try:
            yield
        except pycuda().MemoryError:
            raise
        except pycuda().Error as error:
            self.stream.synchronize()
            raise CompileError(f"{problem}: {error}") from None
