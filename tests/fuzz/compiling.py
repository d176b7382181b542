"""Compiling the kernels of many plans at once, since a compiler is slow to start."""

import contextlib
import dataclasses
import functools
from unittest import mock

from zyxc import BackendError
from zyxc.backends.c.binaries import joined

# PoCL reads a whole program again for each kernel that it launches.
_OPENCL_KERNELS_AT_ONCE = 12


def compile_together(backend, codes):
    """If that fails, each plan compiles its own when it loads, which shows whose fault it is."""
    if backend.name == "c":
        with contextlib.suppress(BackendError), mock.patch.object(backend._binaries, "_jobs", 1):
            backend.compile(codes)
    elif backend.name == "opencl":
        with backend._device.driver() as driver:
            _opencl_programs(driver).add(codes)


@functools.cache
def _opencl_programs(driver):
    return _SharedPrograms(driver)


class _SharedPrograms:
    """Has an OpenCL driver take its kernels from programs that hold several."""

    def __init__(self, driver):
        import pyopencl

        self._opencl, self._driver, self._names = pyopencl, driver, {}
        self._kernel, driver.kernel = driver.kernel, self._renamed_kernel

    def _renamed_kernel(self, code):
        if name := self._names.get(code.digest):
            return self._opencl.Kernel(self._driver._programs[code.digest], name)
        return self._kernel(code)

    def add(self, codes):
        programs = self._driver._programs
        missing = list({c.digest: c for c in codes if c.digest not in programs}.values())
        for start in range(0, len(missing), _OPENCL_KERNELS_AT_ONCE):
            some = missing[start : start + _OPENCL_KERNELS_AT_ONCE]
            named = {f"kernel_{code.digest}": code for code in some}
            whole = dataclasses.replace(
                some[0], source=joined(named), support=(), symbol=next(iter(named))
            )
            with contextlib.suppress(self._opencl.Error):
                program = self._driver._built(whole, cache=None)
                for name, code in named.items():
                    programs[code.digest], self._names[code.digest] = program, name
