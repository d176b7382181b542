"""A GPU's primary context, which PyTorch and cuBLAS share, and the failures of calls in it."""

from __future__ import annotations

import collections
import functools
import importlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from cuda.bindings import driver as cu

from zyxc.backends.gpu.driver import OutOfMemory, lost
from zyxc.backends.protocol import CompileError
from zyxc.errors import BackendError


@functools.cache
def pycuda() -> Any:
    """The module `pycuda.driver`, which cannot be imported without NVIDIA's driver."""
    try:
        return importlib.import_module("pycuda.driver")
    except ModuleNotFoundError:
        raise
    except ImportError as error:
        raise BackendError(f"pycuda cannot load NVIDIA's driver ({error}); install it") from None


def call(function: Any, *arguments: object) -> Any:
    """A function of cuda-bindings' driver module. Gives its first result, if it has any."""
    status, *results = function(*arguments)
    if status:
        is_memory = status == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY
        raise _failure(f"{function.__name__} failed with {status.name}", is_memory)
    return next(iter(results), None)


@contextmanager
def reported() -> Iterator[None]:
    try:
        yield
    except pycuda().Error as error:
        raise _failure(str(error), isinstance(error, pycuda().MemoryError)) from None


def _failure(text: str, is_memory: bool) -> BackendError:
    return OutOfMemory(f"CUDA could not allocate: {text}") if is_memory else lost("CUDA", text)


class Context:
    """With the one stream that all work goes to, and two events to time it by."""

    def __init__(self, device: Any) -> None:
        self.dropped = collections.deque[Callable[[], object]]()
        with reported():
            self._primary = device.retain_primary_context()
        with self.current():
            self.stream = pycuda().Stream(int(cu.CUstream_flags.CU_STREAM_NON_BLOCKING))
            self.events = pycuda().Event(), pycuda().Event()

    @contextmanager
    def current(self) -> Iterator[None]:
        """Only for the block: pycuda aborts the process if a thread ends with one current."""
        with reported():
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
    def blaming(self, problem: str) -> Iterator[None]:
        """A failure in the block is the code's fault, if the device still works."""
        try:
            yield
        except pycuda().MemoryError:
            raise
        except pycuda().Error as error:
            self.stream.synchronize()
            raise CompileError(f"{problem}: {error}") from None


class Owned:
    """Something of the driver's. Once this is dropped, the context's next user releases it.

    That cannot be done at once: it may be dropped in any thread, and in the midst of a capture.
    """

    def __init__(self, context: Context, value: Any, release: Callable[[Any], object]) -> None:
        self.value, self._dropped = value, context.dropped
        self._release = functools.partial(release, value)

    def __del__(self) -> None:
        self._dropped.append(self._release)
